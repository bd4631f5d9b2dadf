"""The code generator: it writes LLVM IR for kernels, compiles it in the process, and runs it.

It knows sizes, strides and instruction sets, and nothing of modules, FX or recipes. docs/kernels.md has a map.
"""
