"""A program with its sizes filled in, for the shapes of one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from bf16lab.core.allocation import on_huge_pages
from bf16lab.kernels.launch import ARENA, Place, Schedule, SizeError
from bf16lab.kernels.library import Library
from bf16lab.kernels.memory import Lifetime, plan_arena
from bf16lab.kernels.sizes import Evaluator, Symbolic
from bf16lab.kernels.views import View
from bf16lab.transforms.graph.backends.generated.program import TORCH_DTYPES, Home, Named, Program


@dataclass(frozen=True)
class Layout:
    """The tensor that a buffer outside the arena must be."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def allocate(self) -> Tensor:
        return on_huge_pages(torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu"))

    def conform(self, tensor: Tensor) -> Tensor:
        """`tensor`, or a copy of it with these strides. Kernels trust a tensor that has passed through here."""
        if tensor.shape != self.shape or tensor.dtype is not self.dtype or not tensor.is_cpu:
            raise SizeError("a tensor has another shape, dtype or device than was traced")
        strides = tensor.stride()
        if strides != self.strides:
            strides = tuple(
                wanted if size == 1 else given
                for size, given, wanted in zip(self.shape, strides, self.strides, strict=True)
            )
        return tensor if strides == self.strides and not tensor.is_neg() else self.allocate().copy_(tensor)


class Binding:
    def __init__(
        self, program: Program, library: Library, numbers: Mapping[str, int], shapes: Sequence[Sequence[int]]
    ) -> None:
        """`numbers` has each buffer outside the arena, with its number in a workspace."""
        self._program = program
        self.evaluate = evaluate = Evaluator(shapes)
        self.layouts: dict[str, Layout] = {}
        sizes = {}
        for name, buffer in program.buffers.items():
            shape, dtype = evaluate.each(buffer.shape), TORCH_DTYPES[buffer.dtype]
            if min(shape, default=1) < 1:
                raise SizeError("a tensor is empty")
            strides = evaluate.each(buffer.strides)
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            sizes[name] = span * dtype.itemsize
            if buffer.home in (Home.FRESH, Home.GIVEN):
                self.layouts[name] = Layout(shape, strides, dtype)
        offsets, arena_bytes = plan_arena(_lifetimes(program, sizes))
        places = {
            name: Place(numbers.get(name, ARENA), offsets.get(name, 0), size) for name, size in sizes.items()
        }
        self.schedule = Schedule(library, evaluate, places, arena_bytes)

    def resolve(self, arguments: Any, values: Mapping[str, Any]) -> Any:
        """Nested arguments, with real values in place of names, views and sizes."""
        return map_aggregate(arguments, lambda leaf: self.value_of(leaf, values))

    def value_of(self, leaf: Any, values: Mapping[str, Any]) -> Any:
        if isinstance(leaf, Symbolic):
            return self.evaluate(leaf)
        if not isinstance(leaf, (View, Named)):
            return leaf
        name = leaf.buffer if isinstance(leaf, View) else leaf.name
        value = values[name] if name in values else self._program.constants[name]
        if isinstance(leaf, Named):
            return value
        shape, strides = self.evaluate.each(leaf.shape), self.evaluate.each(leaf.strides)
        return value.as_strided(shape, strides, value.storage_offset() + self.evaluate(leaf.offset))


def _lifetimes(program: Program, sizes: Mapping[str, int]) -> list[Lifetime]:
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for index, kernel in enumerate(program.kernels):
        for view in (*kernel.reads, *kernel.writes):
            first.setdefault(view.buffer, index)
            last[view.buffer] = index
    in_arena = [name for name in first if program.buffers[name].home is Home.ARENA]
    return [Lifetime(name, sizes[name], first[name], last[name]) for name in in_arena]
