"""Write a kernel's terms for one row, or a part of one. Every primitive ends in this."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

from bf16lab.kernels import vectors
from bf16lab.kernels.code import CACHE_LINE, KernelCode
from bf16lab.kernels.formulas import FORMULAS, maximum
from bf16lab.kernels.ir import Value, Variable
from bf16lab.kernels.kernel import Kernel
from bf16lab.kernels.sizes import Symbolic
from bf16lab.kernels.terms import REDUCTIONS, RESULT, Term
from bf16lab.kernels.vectors import Count
from bf16lab.kernels.views import View, collapse

#: Gives the primitive's result for the vector that starts at a column, counted from the part's first.
Source: TypeAlias = Callable[[Value, Count], Value]
#: How each reduction combines two values, and the value that changes nothing.
COMBINE: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "row_sum": (operator.add, 0.0),
    "row_max": (maximum, -math.inf),
}
#: A kernel with at most this many terms has short rows unrolled.
_FEW_TERMS = 10
#: A long sum has this many levels, and each passes its total on after this many terms.
_LEVELS, BLOCK = 3, 256


class Total:
    """A running reduction. A long sum is taken in blocks, since one FP32 total would lose its later terms."""

    def __init__(self, code: KernelCode, operation: str, *, long: bool) -> None:
        self.code = code
        self.combine, neutral = COMBINE[operation]
        levels = _LEVELS if long and operation == "row_sum" else 1
        self.levels = [Variable(code.vector(neutral)) for _ in range(levels)]
        self.terms = Variable(code.constant(0))

    def add(self, value: Value) -> None:
        self.levels[0].set(self.combine(self.levels[0].get(), value))
        if len(self.levels) > 1:
            self.terms.set(self.terms.get() + 1)
            self._carry(0)

    def _carry(self, level: int) -> None:
        with self.code.when((self.terms.get() & (BLOCK ** (level + 1) - 1)).equals(0)):
            block, above = self.levels[level : level + 2]
            above.set(above.get() + block.get())
            block.set(0.0)
            if level + 2 < len(self.levels):
                self._carry(level + 1)

    def get(self) -> Value:
        return reduce(self.combine, [level.get() for level in self.levels])


def write_row(
    code: KernelCode, kernel: Kernel, row: Value, first: Value, length: Value | int, source: Source | None
) -> None:
    """Compute and store `length` columns from `first` on. A kernel that reduces must be given whole rows."""
    _Row(code, kernel, row, first, length, source).write()


def prefetch_row(code: KernelCode, kernel: Kernel, row: Value, first: Value, length: int) -> None:
    """Ask for the memory that `write_row` will use, apart from what all rows share."""
    for view, start in _starts(code, kernel, row, first).items():
        if view.strides[-1] == 1 and any(stride != 0 for stride in view.strides[:-1]):
            for offset in range(0, length * view.itemsize, CACHE_LINE):
                code.prefetch(start + offset)


def _starts(code: KernelCode, kernel: Kernel, row: Value, first: Value) -> dict[View, Value]:
    views = [*kernel.loads, *kernel.writes]
    shape, strides = collapse(kernel.shape[:-1], [view.strides[:-1] for view in views])
    coordinates = [*code.coordinates(row, shape), first]
    return {
        view: code.address(view, coordinates, [*outer, view.strides[-1]])
        for view, outer in zip(views, strides, strict=True)
    }


def sums_at(code: KernelCode, sums: Value) -> Source:
    """The source that reads FP32 scratch memory, which is padded to whole vectors."""
    return lambda start, _: vectors.load(code, sums, "fp32", start, None)


class _Row:
    def __init__(
        self,
        code: KernelCode,
        kernel: Kernel,
        row: Value,
        first: Value,
        length: Value | int,
        source: Source | None,
    ) -> None:
        self.code, self.kernel, self.length, self.source = code, kernel, length, source
        self.starts = _starts(code, kernel, row, first)
        #: The terms that are the same all along the row, computed once.
        self.uniform: dict[Term, Value] = {}

    def write(self) -> None:
        code, start = self.code, self.code.constant(0)
        for term in self.kernel.terms:
            if term not in self.uniform and self._is_uniform(term):
                reduces = term.operation in REDUCTIONS
                self.uniform[term] = self._reduce(term) if reduces else self._value(term, start, None, {})
        along = []
        for view, term in self.kernel.stores:
            if view.strides[-1] == 0 and term in self.uniform:
                vectors.store(code, self.uniform[term], self.starts[view], view.dtype, start, 1)
            else:
                along.append((view, term))

        def store_vector(start: Value, count: Count) -> None:
            known: dict[Term, Value] = {}
            values = [self._value(term, start, count, known) for _, term in along]
            for (view, _), value in zip(along, values, strict=True):
                vectors.store(code, value, self.starts[view], view.dtype, start, count, view.strides[-1])

        unroll = code.isa.tile_vectors if len(self.kernel.terms) <= _FEW_TERMS else 1
        vectors.each_vector(code, self.length, store_vector, unroll)

    def _is_uniform(self, term: Term) -> bool:
        if term.view is not None:
            return term.view.strides[-1] == 0
        if term.operation in REDUCTIONS:
            return True
        return term != RESULT and all(argument in self.uniform for argument in term.arguments)

    def _reduce(self, term: Term) -> Value:
        combine, neutral = COMBINE[term.operation]
        is_short = isinstance(self.length, int) and self.length <= BLOCK * self.code.lanes
        total = Total(self.code, term.operation, long=not is_short)

        def add_vector(start: Value, count: Count) -> None:
            value = self._value(term.arguments[0], start, count, {})
            if count is not None:
                value = vectors.first_lanes(self.code, count).select(value, neutral)
            total.add(value)

        vectors.each_vector(self.code, self.length, add_vector)
        return vectors.across_lanes(total.get(), combine)

    def _value(self, term: Term, start: Value, count: Count, known: dict[Term, Value]) -> Value:
        code = self.code
        if (value := self.uniform.get(term) or known.get(term)) is not None:
            return value
        if (view := term.view) is not None:
            value = vectors.load(code, self.starts[view], view.dtype, start, count, view.strides[-1])
        elif term == RESULT:
            assert self.source is not None, "Only a kernel with a primitive has a result."
            value = self.source(start, count)
        elif term.arguments:
            arguments = [self._value(argument, start, count, known) for argument in term.arguments]
            value = FORMULAS[term.operation](*arguments)
        elif isinstance(term.number, Symbolic):
            value = code.size(term.number).convert("sitofp", "float").broadcast(code.lanes)
        else:
            value = code.vector(term.number)
        known[term] = value
        return value
