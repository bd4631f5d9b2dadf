"""Products of two activations: matmuls, einsums that are one, and attention."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch.fx import Node

from bf16lab.kernels.kernel import Attention, Matmul
from bf16lab.kernels.sizes import Size, estimate, product
from bf16lab.kernels.terms import RESULT, Term
from bf16lab.kernels.views import View
from bf16lab.transforms.graph.backends.generated.builder import FLOATS, Builder
from bf16lab.transforms.graph.backends.generated.errors import UnsupportedError, require
from bf16lab.transforms.graph.nodes import aten, evaluate, is_constant

#: Each thread packs the whole right matrix for itself. A single one with more elements is left to PyTorch.
_LARGE_MATRIX = 1 << 20


def _multiply(builder: Builder, left: View, right: View, term: Term = RESULT) -> View:
    """`left @ right`, with PyTorch's rules for vectors and for broadcasting."""
    if right.rank == 1:
        return _multiply(builder, left, right.unsqueezed(1), term).selected(-1, 0)
    if left.rank == 1:
        return _multiply(builder, left.unsqueezed(0), right, term).selected(-2, 0)
    pairs = zip_longest(reversed(left.shape[:-2]), reversed(right.shape[:-2]), fillvalue=1)
    batch = [second if first == 1 else first for first, second in pairs][::-1]
    rows, depth, columns = *left.shape[-2:], right.shape[-1]
    require(product(batch) != 1 or estimate(depth * columns) <= _LARGE_MATRIX)
    result = builder.allocate("bf16" if builder.low else "fp32", [*batch, rows, columns])
    operands = left.expanded([*batch, rows, depth]), right.expanded([*batch, depth, columns])
    builder.emit(result, term, Matmul(builder.low), operands)
    return result


def _matmul(builder: Builder, left: Any, right: Any) -> View:
    return _multiply(builder, builder.floats(left, builder.low), builder.floats(right, builder.low))


def _add_matmul(builder: Builder, addend: Any, left: Any, right: Any, beta: Any, alpha: Any) -> View:
    term = RESULT * builder.term(alpha)
    if beta != 0:  # With a factor of zero, PyTorch ignores even NaN in the addend.
        term = term + builder.term(addend) * builder.term(beta)
    return _multiply(builder, builder.floats(left, builder.low), builder.floats(right, builder.low), term)


def _linear(builder: Builder, x: Any, weight: Any, bias: Any) -> View:
    matrix = builder.floats(weight, builder.low)
    require(matrix.rank == 2)
    term = RESULT if bias is None else RESULT + builder.floats(bias)
    return _multiply(builder, builder.floats(x), matrix.permuted([1, 0]), term)


def einsum_indices(equation: str) -> tuple[str, str, str] | None:
    """The indices of two tensors and of the result, if the equation is a matmul of them."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    first, _, second = inputs.partition(",")
    plain = all(letters.isalpha() and len(set(letters)) == len(letters) for letters in (first, second))
    summed = set(first) - set(output)
    return (
        (first, second, output)
        if arrow and plain and summed and summed == set(second) - set(output)
        else None
    )


def _einsum(builder: Builder, equation: str, tensors: Sequence[Any], _path: Any) -> View:
    if (indices := einsum_indices(equation)) is None:
        raise UnsupportedError
    first, second, output = indices
    batch, rows, columns = (
        [letter for letter in output if (letter in first, letter in second) == where]
        for where in ((True, True), (True, False), (False, True))
    )
    summed = [letter for letter in first if letter not in output]
    views = [builder.floats(tensor, builder.low) for tensor in tensors]
    sizes = dict(zip(first, views[0].shape, strict=True))
    require(
        all(
            sizes.setdefault(letter, size) == size
            for letter, size in zip(second, views[1].shape, strict=True)
        )
    )

    def matrix(view: View, letters: str, *sides: list[str]) -> View:
        ordered = view.permuted([letters.index(letter) for group in (batch, *sides) for letter in group])
        sides_shape = [product(sizes[letter] for letter in side) for side in sides]
        return builder.reshape(ordered, [*ordered.shape[: len(batch)], *sides_shape])

    result = _multiply(
        builder, matrix(views[0], first, rows, summed), matrix(views[1], second, summed, columns)
    )
    letters = [*batch, *rows, *columns]
    return builder.reshape(result, [sizes[letter] for letter in letters]).permuted(
        list(map(letters.index, output))
    )


def _is_lower_triangle(mask: Any, rows: Size, length: Size) -> bool:
    """Whether a mask is the constant causal one, with which the kernel can skip half of the scores."""
    if mask is None or not is_constant(mask):
        return False
    value = evaluate(mask, {})
    fits = value.dtype == torch.bool and value.shape[-2:] == (rows, length)
    return bool(fits and torch.equal(value, torch.ones_like(value).tril()))


def _attention(builder: Builder, *arguments: Any) -> View:
    *tensors, mask, dropout, causal, scale, _grouped = arguments
    require(not dropout and not isinstance(causal, Node))
    views = [builder.floats(tensor) for tensor in tensors]
    rank = views[0].rank
    require(rank in (3, 4) and all(view.rank == rank for view in views))
    queries, keys, values = (view if rank == 4 else view.unsqueezed(0) for view in views)
    (batch, heads, rows, width), (_, shared_heads, length, _) = queries.shape, keys.shape
    # Keys and values may be broadcast to the queries, but not the other way round.
    require(values.shape[1] == shared_heads and builder.traced_shape()[:-1] == views[0].shape[:-1])
    scale = builder.number(scale) if scale is not None else isinstance(width, int) and width**-0.5
    require(isinstance(scale, float))
    operands = [
        queries,
        keys.expanded([batch, shared_heads, length, width]),
        values.expanded([batch, shared_heads, length, values.shape[3]]),
    ]
    if _is_lower_triangle(mask, rows, length):
        causal = True
    elif mask is not None:
        operands.append(builder.view(mask).expanded([batch, heads, rows, length]))
        require(operands[-1].dtype in (*FLOATS, "bool"))
    result = builder.allocate("bf16" if builder.low else "fp32", [batch, rows, heads, values.shape[3]])
    builder.emit(result, RESULT, Attention(builder.low, scale, causal), operands, ("attention",))
    by_head = result.permuted([0, 2, 1, 3])
    return by_head if rank == 4 else by_head.selected(0, 0)


RULES: dict[Any, Callable[..., Any]] = {
    aten.matmul.default: _matmul,
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.addmm.default: _add_matmul,
    aten.baddbmm.default: _add_matmul,
    aten.linear.default: _linear,
    aten.einsum: _einsum,
    aten.scaled_dot_product_attention: _attention,
}
