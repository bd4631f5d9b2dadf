"""Operators that only move values. Most become views. The rest become copies that their producers can absorb."""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from bf16lab.kernels.sizes import Size, derived, product
from bf16lab.kernels.terms import as_term
from bf16lab.kernels.views import DType, View, memory_order
from bf16lab.transforms.graph.backends.generated.builder import FLOATS, Builder
from bf16lab.transforms.graph.backends.generated.errors import require
from bf16lab.transforms.graph.nodes import DROPOUTS, aten, traced


def _reshape(builder: Builder, x: Any, *_: Any) -> View:
    return builder.reshape(builder.view(x), builder.traced_shape())


def _flatten(builder: Builder, x: Any, first: int, last: int) -> View:
    view = builder.view(x)
    require(view.rank)
    first, end = first % view.rank, last % view.rank + 1
    return builder.reshape(view, [*view.shape[:first], product(view.shape[first:end]), *view.shape[end:]])


def _transpose(builder: Builder, x: Any, first: int = -2, second: int = -1) -> View:
    view = builder.view(x)
    require(view.rank > 1)
    order = list(range(view.rank))
    order[first], order[second] = order[second], order[first]
    return view.permuted(order)


def _slice(builder: Builder, x: Any, dim: int, start: Any, _end: Any, step: Any) -> View:
    view = builder.view(x)
    start = 0 if start is None else builder.number(start)
    if not isinstance(start, int) or start < 0:
        start = derived("slice_start", start, view.shape[dim])
    length = builder.traced_shape()[dim]
    require(length != 0)
    return view.sliced(dim, start, length, builder.number(step))


def _position(builder: Builder, index: Any, length: Size) -> Size:
    position: Size = builder.number(index)
    return position if isinstance(position, int) and position >= 0 else derived("position", position, length)


def _select(builder: Builder, x: Any, dim: int, index: Any) -> View:
    view = builder.view(x)
    return view.selected(dim, _position(builder, index, view.shape[dim]))


def _narrow(builder: Builder, x: Any, dim: int, start: Any, length: Any) -> View:
    view = builder.view(x)
    require(length != 0)
    return view.sliced(dim, _position(builder, start, view.shape[dim]), builder.number(length))


def _pieces(view: View, lengths: Sequence[Size], dim: int) -> list[View]:
    require(0 not in lengths)
    starts = accumulate(lengths, operator.add, initial=0)
    return [view.sliced(dim, start, length) for start, length in zip(starts, lengths, strict=False)]


def _split(builder: Builder, x: Any, lengths: Any, dim: int) -> list[View]:
    if isinstance(lengths, (list, tuple)):
        return _pieces(builder.view(x), [builder.number(length) for length in lengths], dim)
    fakes = traced(builder.node)
    require(fakes)
    return _pieces(builder.view(x), [builder.shapes.size(fake.shape[dim]) for fake in fakes], dim)


def _unbind(builder: Builder, x: Any, dim: int) -> list[View]:
    view = builder.view(x)
    count = view.shape[dim]
    require(isinstance(count, int))
    return [view.selected(dim, index) for index in range(builder.number(count))]


def _item(builder: Builder, sequence: Any, index: Any) -> Any:
    views = builder.values.get(sequence)
    require(isinstance(views, list) and isinstance(index, int))
    return builder.values[sequence][index]


def _same(builder: Builder, x: Any, *_: Any) -> View:
    """Kernels take any strides, and PyTorch gets a tensor of its own with the strides that were traced."""
    view = builder.view(x)
    require(view.dtype in (*FLOATS, "bool"))
    return view


def _clone(builder: Builder, x: Any, *_: Any) -> View:
    return builder.pointwise(as_term(builder.floats(x)))


def _dropout(builder: Builder, x: Any, probability: float, training: bool) -> View:
    require(not training or not probability)
    return builder.view(x)


def _joined(builder: Builder, views: Sequence[View], dim: int) -> View:
    require(len({view.rank for view in views}) == 1)
    lengths = [view.shape[dim] for view in views]
    shape = list(views[0].shape)
    shape[dim] = sum(lengths[1:], lengths[0])
    fullest = min(views, key=lambda view: view.strides.count(0))
    result = builder.allocate(builder.result_dtype(views), shape, memory_order(fullest.strides))
    for piece, view in zip(_pieces(result, lengths, dim), views, strict=True):
        builder.assign(piece, view)
    return result


def _cat(builder: Builder, parts: Sequence[Any], dim: int) -> View:
    return _joined(builder, [builder.floats(part) for part in parts], dim)


def _stack(builder: Builder, parts: Sequence[Any], dim: int) -> View:
    return _joined(builder, [builder.floats(part).unsqueezed(dim) for part in parts], dim)


def padded(
    builder: Builder, view: View, amounts: Sequence[int], filling: float, dtype: DType, order: Sequence[int]
) -> View:
    """A copy with borders. `amounts` is as for `F.pad`: before and after each dimension, from the last."""
    borders = list(zip(reversed(range(view.rank)), amounts[::2], amounts[1::2], strict=False))
    shape = list(view.shape)
    for dim, before, after in borders:
        shape[dim] = shape[dim] + before + after
    inside = result = builder.allocate(dtype, shape, order)
    for dim, before, after in borders:
        for start, length in ((0, before), (before + view.shape[dim], after)):
            if length:
                builder.assign(inside.sliced(dim, start, length), filling, ("pad",))
        inside = inside.sliced(dim, before, view.shape[dim])
    builder.assign(inside, view, ())
    return result


def _pad(builder: Builder, x: Any, amounts: Sequence[Any], mode: str, value: Any) -> View:
    require(mode == "constant" and all(isinstance(amount, int) and amount >= 0 for amount in amounts))
    view, filling = builder.floats(x), value or 0
    require(isinstance(filling, (int, float)))
    dtype = builder.result_dtype([view]) if abs(filling) <= torch.finfo(torch.bfloat16).max else "fp32"
    return padded(builder, view, amounts, filling, dtype, memory_order(view.strides))


def _upsample_nearest(builder: Builder, x: Any, size: Any, factors: Any) -> View:
    """By whole factors, each pixel is repeated along two new dimensions."""
    view = builder.floats(x)
    (batch, channels, height, width), shape = view.shape, builder.traced_shape()
    if size is not None:
        factors = [shape[2] // height, shape[3] // width]
    require(all(isinstance(factor, (int, float)) and factor == int(factor) for factor in factors))
    down, across = map(int, factors)
    require(shape[2:] == (height * down, width * across))
    result = builder.allocate(builder.result_dtype([view]), shape, memory_order(view.strides))
    blocks = builder.reshape(result, [batch, channels, height, down, width, across])
    builder.assign(blocks, view.unsqueezed(3).unsqueezed(5))
    return result


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.reshape, aten.reshape_as, aten.unflatten, aten.squeeze), _reshape),
    **dict.fromkeys((aten.transpose.int, aten.t, aten.mT), _transpose),
    **dict.fromkeys((aten.split, aten.split_with_sizes, aten.chunk), _split),
    **dict.fromkeys(DROPOUTS, _dropout),
    **dict.fromkeys(
        (aten.expand, aten.expand_as), lambda builder, x, *_: builder.view(x).expanded(builder.traced_shape())
    ),
    aten.flatten.using_ints: _flatten,
    aten.permute: lambda builder, x, order: builder.view(x).permuted(order),
    aten.unsqueeze: lambda builder, x, dim: builder.view(x).unsqueezed(dim),
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.narrow.default: _narrow,
    aten.unbind.int: _unbind,
    operator.getitem: _item,
    aten.contiguous: _same,
    aten.clone: _clone,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.pad: _pad,
    aten.upsample_nearest2d.vec: _upsample_nearest,
}
