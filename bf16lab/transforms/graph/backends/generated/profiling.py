"""Tell the lab what each kernel does, since PyTorch's profiler cannot see into native code."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from bf16lab.kernels.kernel import Attention, Bags, Contraction, Kernel, Lookup, Matmul
from bf16lab.kernels.sizes import Evaluator
from bf16lab.kernels.terms import Term
from bf16lab.kernels.views import View
from bf16lab.transforms.graph.backends.generated.program import NativeStep, Step
from bf16lab.transforms.graph.backends.generated.runner import Runner
from bf16lab.transforms.graph.native import Around, KernelWork, NativeSite, Strided


class Profiled:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def workspace(self) -> list[Tensor]:
        return self._runner.workspace()

    def step_through(self, inputs: Sequence[Tensor], around: Around) -> list[Any]:
        # Worked out beforehand, so that little but the kernels runs between two of them.
        evaluate = Evaluator([tensor.shape for tensor in inputs])
        sites = {id(step): _site(step, evaluate) for step in self._runner.program.steps}
        return self._runner.step_through(inputs, lambda step, run: around(sites[id(step)], run))


def _site(step: Step, evaluate: Evaluator) -> NativeSite:
    origin = step.origin
    if not isinstance(step, NativeStep):
        return NativeSite(origin.module, origin.covers, None)
    return NativeSite(origin.module, origin.covers, _work(step.kernel, origin.operations, evaluate))


def _work(kernel: Kernel, operations: tuple[str, ...], evaluate: Evaluator) -> KernelWork:
    def strided(view: View) -> Strided:
        return Strided(evaluate.each(view.shape), evaluate.each(view.strides), view.dtype, view.itemsize)

    def size_in_bytes(view: View) -> int:
        distinct = (size for size, stride in zip(view.shape, view.strides, strict=True) if stride != 0)
        return math.prod(evaluate.each(distinct)) * view.itemsize

    primitive, reads = kernel.primitive, kernel.reads
    shapes = [evaluate.each(view.shape) for view in reads or kernel.writes]
    dtype = (reads or kernel.writes)[0].dtype
    moved = sum(map(size_in_bytes, (*reads, *kernel.writes)))
    if isinstance(primitive, (Contraction, Matmul, Attention)):
        dtype = "bf16" if primitive.low else "fp32"
    if isinstance(primitive, Contraction):
        shapes[1] = primitive.columns, primitive.depth, *(primitive.window.size if primitive.window else ())
        del shapes[2:]
    if isinstance(primitive, (Lookup, Bags)):
        table, ids = kernel.operands[:2]
        moved += size_in_bytes(table.selected(0, 0)) * math.prod(evaluate.each(ids.shape)) - size_in_bytes(
            table
        )
    packed = kernel.operands[1:3] if isinstance(primitive, (Matmul, Attention)) else ()
    return KernelWork(
        operations=operations,
        shapes=tuple(shapes),
        dtype=dtype,
        flops=evaluate(kernel.flops),
        moved_bytes=moved,
        copies=tuple((strided(source), strided(target)) for source, target in _copies(kernel, operations)),
        packed=tuple(map(strided, packed)),
    )


def _copies(kernel: Kernel, operations: tuple[str, ...]) -> Iterator[tuple[View, View]]:
    """All stores of a kernel that only converts. Of any other, those that repeat a value in another dtype."""
    first_stores: dict[Term, View] = {}
    for target, term in kernel.stores:
        if not operations and term.view is not None:
            yield term.view, target
        elif first_stores.setdefault(term, target).dtype != target.dtype:
            yield first_stores[term], target
