"""The instruction sets that code is generated for. All else is shared between them."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class InstructionSet:
    name: str
    #: FP32 numbers in a vector register.
    lanes: int
    #: How many registers a tile may fill with sums, and how many of those lie side by side.
    accumulators: int
    tile_vectors: int
    #: Whether instructions multiply pairs of BF16 and round to it. If not, integer shifts widen and round.
    native_bf16: bool
    #: What the CPU must have, by LLVM's names. The code uses nothing more.
    features: tuple[str, ...]


_AVX512_FEATURES = ("avx2", "fma", "bmi2", "avx512f", "avx512bw", "avx512dq", "avx512vl")
AVX2 = InstructionSet("avx2", 8, 12, 2, False, ("avx2", "fma", "bmi2"))
AVX512 = InstructionSet("avx512", 16, 24, 4, False, _AVX512_FEATURES)
AVX512_BF16 = InstructionSet("avx512_bf16", 16, 24, 4, True, (*_AVX512_FEATURES, "avx512bf16"))
#: From the least capable to the most.
INSTRUCTION_SETS = {isa.name: isa for isa in (AVX2, AVX512, AVX512_BF16)}


@cache
def supported() -> tuple[InstructionSet, ...]:
    """The instruction sets that this CPU runs, the most capable last. None, if it is not x86."""
    if not llvm.get_process_triple().startswith("x86_64"):
        return ()
    present = llvm.get_host_cpu_features()
    return tuple(isa for isa in INSTRUCTION_SETS.values() if all(map(present.get, isa.features)))
