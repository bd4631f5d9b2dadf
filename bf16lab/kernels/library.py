"""Compile kernels together, with one function for all that differ only in their buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bf16lab.kernels.attention import write_attention
from bf16lab.kernels.code import KernelCode, Module
from bf16lab.kernels.compiler import MachineCode
from bf16lab.kernels.contraction import write_contraction
from bf16lab.kernels.isa import InstructionSet, supported
from bf16lab.kernels.kernel import Attention, Contraction, Kernel, Matmul
from bf16lab.kernels.matmul import write_matmul
from bf16lab.kernels.rows import write_rows
from bf16lab.kernels.sizes import Size
from bf16lab.kernels.views import View

_WRITERS: dict[type, Callable[[KernelCode, Kernel], None]] = {
    Contraction: write_contraction,
    Matmul: write_matmul,
    Attention: write_attention,
}


@dataclass(frozen=True)
class Entry:
    """How to call one kernel."""

    kernel: Kernel
    address: int
    #: A view that starts where each argument points.
    arguments: list[View]


class Library:
    """The machine code of some kernels, for any sizes and buffers. It is freed with this object."""

    def __init__(self, kernels: Sequence[Kernel], isa: InstructionSet) -> None:
        if isa not in supported():
            raise ValueError(f"This CPU cannot run code for {isa.name}.")
        self.isa = isa
        module = Module(isa)
        functions: dict[Kernel, KernelCode] = {}
        calls = []
        for kernel in kernels:
            anonymous, arguments = kernel.anonymous()
            if anonymous not in functions:
                functions[anonymous] = KernelCode(module, len(arguments))
                _WRITERS.get(type(kernel.primitive), write_rows)(functions[anonymous], anonymous)
            calls.append((kernel, functions[anonymous].name, arguments))
        self._code = MachineCode(str(module), isa.features)
        self.entries = [
            Entry(kernel, self._code.address(name), arguments) for kernel, name, arguments in calls
        ]
        #: The sizes that the code reads from a table, in the table's order.
        self.sizes: list[Size] = list(module.sizes)
        #: Each function's need of scratch memory for one thread.
        self.scratch_bytes = {function.scratch_bytes for function in functions.values()}
