"""Norms, softmax, sums and pooling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch

from bf16lab.kernels.kernel import Pool, Window
from bf16lab.kernels.sizes import Size, product
from bf16lab.kernels.terms import RESULT, Term, apply, as_term
from bf16lab.kernels.views import View, memory_order
from bf16lab.transforms.graph.backends.generated.builder import Builder
from bf16lab.transforms.graph.backends.generated.errors import require
from bf16lab.transforms.graph.backends.generated.rules.layers import allocate_image, pair, pixels
from bf16lab.transforms.graph.backends.generated.rules.pointwise import affine, per_channel
from bf16lab.transforms.graph.nodes import aten

Mode = Literal["max", "mean", "sum"]


def _reduced(mode: Mode, term: Term, length: Size) -> Term:
    if length == 1:  # Its kernel may later be broadcast along the row.
        return term
    total = apply("row_max" if mode == "max" else "row_sum", term)
    return total / length if mode == "mean" else total


def _as_rows(builder: Builder, view: View, dims: Sequence[int]) -> tuple[View, list[int]]:
    """`view` with `dims` merged into the last dimension, and the order of dimensions that this makes."""
    require(view.rank)
    dims = sorted(dim % view.rank for dim in dims)
    others = [dim for dim in memory_order(view.strides) if dim not in dims]
    shape = [*(view.shape[dim] for dim in others), product(view.shape[dim] for dim in dims)]
    return builder.reshape(view.permuted([*others, *dims]), shape), [*others, *dims]


def _along_rows(
    builder: Builder, view: View, dims: Sequence[int], formula: Callable[[Term, Size], Term]
) -> View:
    """A result of the same shape, in which each row is `formula(row, length)`."""
    rows, order = _as_rows(builder, view, dims)
    result = builder.allocate(builder.result_dtype([view]), view.shape, order)
    builder.emit(builder.reshape(result.permuted(order), rows.shape), formula(as_term(rows), rows.shape[-1]))
    return result


def _normalized(x: Term, length: Size, eps: float, centred: bool = True) -> Term:
    if centred:
        x = x - _reduced("mean", x, length)
    return x * apply("rsqrt", _reduced("mean", x * x, length) + eps)


def _layer_norm(
    builder: Builder,
    x: Any,
    shape: Sequence[Any],
    gamma: Any,
    beta: Any,
    eps: float,
    *_: Any,
    centred: bool = True,
) -> View:
    def formula(row: Term, length: Size) -> Term:
        scale, shift = (given and builder.reshape(builder.floats(given), [length]) for given in (gamma, beta))
        return affine(_normalized(row, length, eps, centred), scale, shift)

    return _along_rows(builder, builder.floats(x), range(-len(shape), 0), formula)


def _rms_norm(builder: Builder, x: Any, shape: Sequence[Any], gamma: Any, eps: float | None) -> View:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _layer_norm(builder, x, shape, gamma, None, eps, centred=False)


def _group_norm(
    builder: Builder, x: Any, groups: int, gamma: Any, beta: Any, eps: float, _cudnn: bool
) -> View:
    """Means are taken for each channel first, so that a channels-last image is read as it lies."""
    view = builder.floats(x)
    batch, channels, *area = view.shape

    def group_mean(values: View) -> View:
        """For each channel, the mean of its group."""
        means = _reduce(
            builder, builder.reshape(values, [batch, channels, product(area)]), [2], "mean", "fp32"
        )
        by_group = builder.reshape(means, [batch, groups, channels // groups])
        repeated = _reduce(builder, by_group, [2], "mean", "fp32").expanded(by_group.shape)
        return builder.reshape(repeated, [batch, channels, *[1] * len(area)])

    centred = as_term(view) - group_mean(view)
    variance = group_mean(builder.pointwise(centred * centred, "fp32"))
    scale = builder.pointwise(apply("rsqrt", as_term(variance) + eps), "fp32", variance.shape)
    weights = (given and per_channel(builder, given, view.rank) for given in (gamma, beta))
    return builder.pointwise(affine(centred * scale, *weights), builder.result_dtype([view]))


def _softmax(builder: Builder, x: Any, dim: int, dtype: Any, logarithm: bool = False) -> View:
    require(dtype in (None, torch.float32))

    def formula(row: Term, length: Size) -> Term:
        shifted = row - _reduced("max", row, length)
        total = _reduced("sum", apply("decay", shifted), length)
        return (
            shifted - apply("log", total)
            if logarithm
            else apply("decay", shifted) * apply("reciprocal", total)
        )

    return _along_rows(builder, builder.floats(x), [dim], formula)


def _reduce(builder: Builder, view: View, dims: Sequence[int], mode: Mode, dtype: Any) -> View:
    """The result keeps the reduced dimensions, with size 1."""
    rows, order = _as_rows(builder, view, dims)
    kept = order[: rows.rank - 1]
    result = builder.allocate(
        dtype, [size if dim in kept else 1 for dim, size in enumerate(view.shape)], order
    )
    target, length = result.permuted(kept), rows.shape[-1]
    if kept and rows.strides[-2] == 1:
        # The neighbours in memory belong to different results, as in a mean over the pixels of an image.
        outer, inner = product(rows.shape[:-2]), rows.shape[-2]
        lines = rows.permuted([*range(rows.rank - 2), -1, -2]).reshaped([outer, 1, length, inner])
        if lines is not None:
            builder.emit(builder.reshape(target, [outer, 1, 1, inner]), RESULT, Pool(mode), [lines])
            return result
    builder.emit(target.unsqueezed(-1).expanded(rows.shape), _reduced(mode, as_term(rows), length))
    return result


def _reduction(mode: Mode, builder: Builder, x: Any, dims: Any, _keep: bool, dtype: Any = None) -> View:
    require(dims and dtype in (None, torch.float32))
    view = builder.floats(x)
    return builder.reshape(
        _reduce(builder, view, dims, mode, builder.result_dtype([view])), builder.traced_shape()
    )


def _pool(builder: Builder, x: Any, rank: int, pool: Pool) -> View:
    view = builder.floats(x)
    require(view.rank == rank + 2)
    result = allocate_image(builder, builder.result_dtype([view]))
    builder.emit(pixels(result), RESULT, pool, [builder.with_adjacent_rows(pixels(view), view.dtype)])
    return result


def _window(rank: int, size: Any, stride: Any, padding: Any, dilation: Any = (1,)) -> Window:
    return Window(
        pair(size, rank, 1), pair(stride or size, rank, 1), pair(padding, rank, 0), pair(dilation, rank, 1)
    )


def _max_pool(rank: int, builder: Builder, x: Any, *settings: Any) -> View:
    return _pool(builder, x, rank, Pool("max", _window(rank, *settings[:4])))


def _mean_pool(rank: int, builder: Builder, x: Any, *settings: Any) -> View:
    size, stride, padding, _ceil_mode, counts_padding, *divisor = settings
    require(not any(divisor))
    return _pool(builder, x, rank, Pool("mean", _window(rank, size, stride, padding), counts_padding))


RULES: dict[Any, Callable[..., Any]] = {
    aten.layer_norm: _layer_norm,
    aten.rms_norm: _rms_norm,
    aten.group_norm: _group_norm,
    aten.softmax.int: _softmax,
    aten.log_softmax.int: partial(_softmax, logarithm=True),
    aten.mean.dim: partial(_reduction, "mean"),
    aten.sum.dim_IntList: partial(_reduction, "sum"),
    aten.amax: partial(_reduction, "max"),
    aten.max_pool1d: partial(_max_pool, 1),
    aten.max_pool2d: partial(_max_pool, 2),
    aten.avg_pool1d: partial(_mean_pool, 1),
    aten.avg_pool2d: partial(_mean_pool, 2),
    aten.adaptive_avg_pool1d: lambda builder, x, _: _pool(builder, x, 1, Pool("mean")),
    aten.adaptive_avg_pool2d: lambda builder, x, _: _pool(builder, x, 2, Pool("mean")),
}
