"""A strided view of a named buffer, and the ways to look at the same memory without a copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from bf16lab.kernels.sizes import Size, estimate, product

DType = Literal["fp32", "bf16", "bool", "int32", "int64"]
ITEMSIZES: dict[DType, int] = {"fp32": 4, "bf16": 2, "bool": 1, "int32": 4, "int64": 8}


@dataclass(frozen=True)
class View:
    """Strides and the offset count elements. A dimension of size 1 has stride 0, so equal views compare equal."""

    buffer: str
    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def span(self) -> Size:
        """The number of elements from the first to the last."""
        total: Size = 1
        for size, stride in zip(self.shape, self.strides, strict=True):
            total = total + (size - 1) * stride
        return total

    def restrided(self, shape: Sequence[Size], strides: Sequence[Size], shift: Size = 0) -> "View":
        strides = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def permuted(self, order: Sequence[int]) -> "View":
        """With the dimensions in `order`. Of one that is left out, the first element remains."""
        return self.restrided([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def expanded(self, shape: Sequence[Size]) -> "View":
        """Broadcast to `shape`."""
        return self.restrided(shape, [*[0] * (len(shape) - self.rank), *self.strides])

    def sliced(self, dim: int, start: Size, length: Size, step: Size = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.restrided(shape, strides, start * self.strides[dim])

    def selected(self, dim: int, index: Size) -> "View":
        others = [other for other in range(self.rank) if other != dim % self.rank]
        return self.sliced(dim, index, 1).permuted(others)

    def unsqueezed(self, dim: int) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(dim % (self.rank + 1), 1)
        strides.insert(dim % (self.rank + 1), 0)
        return self.restrided(shape, strides)

    def reshaped(self, shape: Sequence[Size]) -> "View | None":
        """The same elements in `shape`, or None if that takes a copy."""
        run_sizes, (run_strides,) = collapse(self.shape, [self.strides])
        runs = list(zip(run_sizes, run_strides, strict=True))
        strides: list[Size] = []
        covered: Size = 1
        for size in reversed(shape):
            if len(runs) > 1 and covered == runs[-1][0]:
                runs.pop()
                covered = 1
            strides.insert(0, covered * runs[-1][1])
            covered = covered * size
        return self.restrided(shape, strides) if len(runs) == 1 else None


def collapse(shape: Sequence[Size], strides: Sequence[Sequence[Size]]) -> tuple[list[Size], list[list[Size]]]:
    """Merge the neighbouring dimensions that every one of several views walks evenly. At least one remains."""
    sizes: list[Size] = []
    merged: list[list[Size]] = [[] for _ in strides]
    for dim, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(new[-1] == old[dim] * size for new, old in zip(merged, strides, strict=True)):
            size = size * sizes.pop()
            for new in merged:
                new.pop()
        sizes.append(size)
        for new, old in zip(merged, strides, strict=True):
            new.append(old[dim])
    return (sizes, merged) if sizes else ([1], [[0] for _ in strides])


def dense_strides(shape: Sequence[Size], order: Sequence[int]) -> tuple[Size, ...]:
    """The strides of a tensor without gaps whose dimensions lie in `order`, outermost first."""
    return tuple(
        product(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))
    )


def memory_order(strides: Sequence[Size]) -> list[int]:
    """The dimensions from outermost to innermost. One with stride 0 keeps its place."""
    moving = [dim for dim, stride in enumerate(strides) if stride != 0]
    by_stride = iter(sorted(moving, key=lambda dim: -estimate(strides[dim])))
    return [next(by_stride) if dim in moving else dim for dim in range(len(strides))]
