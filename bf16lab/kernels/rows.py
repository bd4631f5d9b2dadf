"""The kernels that go row by row: formulas alone, lookups, bags, picked columns and pooling."""

from collections.abc import Callable
from typing import Any

from bf16lab.kernels import vectors
from bf16lab.kernels.code import CACHE_LINE, KernelCode
from bf16lab.kernels.epilogue import BLOCK, COMBINE, Source, Total, write_row
from bf16lab.kernels.ir import Value, Variable
from bf16lab.kernels.kernel import Bags, Kernel, Lookup, Pick, Pool
from bf16lab.kernels.sizes import estimate, product
from bf16lab.kernels.vectors import Count
from bf16lab.kernels.views import View, collapse

#: Longer rows are cut into pieces of this many columns, so that threads can share them.
_PIECE = 1024
#: A lookup asks memory for the row that it will need this many rows later, and for so many bytes of it.
_ROWS_AHEAD, _BYTES_AHEAD = 12, 512


def write_rows(code: KernelCode, kernel: Kernel) -> None:
    if kernel.primitive is None and not kernel.reduces:
        kernel = _with_long_rows(kernel)
    rows, columns = code.size(product(kernel.shape[:-1])), vectors.length_of(code, kernel.shape[-1])
    # What a row stores only once must be stored by one thread.
    whole = kernel.reduces or any(view.strides[-1] == 0 for view in kernel.writes)
    whole |= isinstance(columns, int) and columns <= _PIECE
    pieces = code.constant(1) if whole else code.constant(columns).ceil_divide(_PIECE)
    with code.loop(*code.share(rows * pieces)) as task:
        row, first = task // pieces, task % pieces * _PIECE
        length = columns if whole else (columns - first).at_most(_PIECE)
        primitive = kernel.primitive
        source = _SOURCES[type(primitive)](code, kernel, primitive, row, first) if primitive else None
        write_row(code, kernel, row, first, length, source)


def _with_long_rows(kernel: Kernel) -> Kernel:
    views = [*kernel.loads, *kernel.writes]
    shape, strides = collapse(kernel.shape, [view.strides for view in views])
    merged = dict(zip(views, strides, strict=True))
    return kernel.with_views(
        lambda view: View(view.buffer, view.dtype, tuple(shape), tuple(merged[view])), tuple(shape)
    )


def _prefetch_row(code: KernelCode, table: View, address: Value) -> None:
    for offset in range(0, min(estimate(table.shape[1]) * table.itemsize, _BYTES_AHEAD), CACHE_LINE):
        code.prefetch(address + offset)


def _lookup(code: KernelCode, kernel: Kernel, _: Lookup, row: Value, first: Value) -> Source:
    table, *per_row = kernel.operands
    table_rows = code.size(table.shape[0])

    def table_row(row: Value) -> tuple[Value, Value]:
        coordinates = code.coordinates(row, kernel.shape[:-1])
        index, *bounds = (vectors.load_index(code.address(view, coordinates), view.dtype) for view in per_row)
        start, length = bounds or (code.constant(0), table_rows)
        valid = index.indexes(length) & (start + index).indexes(table_rows)
        return code.address(table, [valid.select(start + index, 0), first]), valid

    later, _valid = table_row((row + _ROWS_AHEAD).at_most(code.size(product(kernel.shape[:-1]) - 1)))
    _prefetch_row(code, table, later)
    address, valid = table_row(row)
    code.require(valid)
    return lambda start, count: vectors.load(code, address, table.dtype, start, count, table.strides[1])


def _bags(code: KernelCode, kernel: Kernel, bags: Bags, bag: Value, first: Value) -> Source:
    table, ids, offsets = kernel.operands
    total_ids, last_offset = code.size(ids.shape[0]), code.size(offsets.shape[0] - 1)

    def index(view: View, position: Value) -> Value:
        return vectors.load_index(code.address(view, [position]), view.dtype)

    begin = index(offsets, bag)
    end = (bag < last_offset).select(index(offsets, (bag + 1).at_most(last_offset)), total_ids)
    ordered = (begin >= 0) & (begin <= end) & (end <= total_ids) & ((bag > 0) | begin.equals(0))
    code.require(ordered)
    end = ordered.select(end, begin)
    with code.loop(begin, end) as position:
        later = index(ids, (position + _ROWS_AHEAD).at_most(total_ids - 1))
        _prefetch_row(code, table, code.address(table, [later, first]))
    combine, neutral = COMBINE["row_max" if bags.mode == "max" else "row_sum"]

    def pooled(start: Value, count: Count) -> Value:
        total = Variable(code.vector(neutral))
        with code.loop(begin, end) as position:
            chosen = index(ids, position)
            valid = chosen.indexes(code.size(table.shape[0]))
            code.require(valid)
            address = code.address(table, [valid.select(chosen, 0), first])
            total.set(
                combine(total.get(), vectors.load(code, address, table.dtype, start, count, table.strides[1]))
            )
        result = total.get() / _as_vector(code, end - begin) if bags.mode == "mean" else total.get()
        return (begin < end).select(result, 0)

    return pooled


def _pick(code: KernelCode, kernel: Kernel, _: Pick, row: Value, first: Value) -> Source:
    """A column outside the row reads the row's nearest end. Whoever makes the kernel checks the columns."""
    rows, columns = kernel.operands
    address = code.address(rows, code.coordinates(row, kernel.shape[:-1]))
    step, last = code.size(rows.strides[-1] * rows.itemsize), code.size(rows.shape[-1] - 1)

    def address_of(position: Value) -> Value:
        column = vectors.load_index(code.address(columns, [position]), columns.dtype)
        return address + column.intrinsic("umin", last) * step

    return lambda start, count: vectors.gather(
        code, lambda lane: address_of(first + start + lane), rows.dtype, count
    )


def _pool_range(
    code: KernelCode, kernel: Kernel, pool: Pool, axis: int, position: Value
) -> tuple[Value, Value, Value]:
    """Along one axis: the first input pixel, the end, and how many pixels a mean divides by."""
    inputs, outputs = code.size(kernel.operands[0].shape[1 + axis]), code.size(kernel.shape[1 + axis])
    if (window := pool.window) is None:
        begin, end = position * inputs // outputs, ((position + 1) * inputs).ceil_divide(outputs)
        return begin, end, end - begin
    padding, dilation = window.padding[axis], window.dilation[axis]
    origin = position * window.stride[axis] - padding
    reach = origin + ((window.size[axis] - 1) * dilation + 1)
    begin = origin + (0 - origin).at_least(0).ceil_divide(dilation) * dilation
    end = reach.at_most(inputs)
    return begin, end, reach.at_most(inputs + padding) - origin if pool.counts_padding else end - begin


def _pool(code: KernelCode, kernel: Kernel, pool: Pool, row: Value, first: Value) -> Source:
    (image,) = kernel.operands
    sample, *pixel = code.coordinates(row, kernel.shape[:-1])
    (top, bottom, height), (left, right, width) = (
        _pool_range(code, kernel, pool, axis, pixel[axis]) for axis in (0, 1)
    )
    down, across = pool.window.dilation if pool.window else (1, 1)
    is_short = pool.window is not None and pool.window.size[0] * pool.window.size[1] <= BLOCK

    def pooled(start: Value, count: Count) -> Value:
        total = Total(code, "row_max" if pool.mode == "max" else "row_sum", long=not is_short)
        with code.loop(top, bottom, down) as line, code.loop(left, right, across) as column:
            address = code.address(image, [sample, line, column, first])
            total.add(vectors.load(code, address, image.dtype, start, count, image.strides[3]))
        return total.get() / _as_vector(code, height * width) if pool.mode == "mean" else total.get()

    return pooled


def _as_vector(code: KernelCode, integer: Value) -> Value:
    return integer.convert("sitofp", "float").broadcast(code.lanes)


_SOURCES: dict[type, Callable[[KernelCode, Kernel, Any, Value, Value], Source]] = {
    Lookup: _lookup,
    Bags: _bags,
    Pick: _pick,
    Pool: _pool,
}
