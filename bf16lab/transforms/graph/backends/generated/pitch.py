"""Lengthen the rows of arena buffers by a cache line where their length is a multiple of a large power of two.

A contraction writes a narrow strip of many rows. Such rows would all fall on the same few sets of the cache.
"""

from collections import defaultdict
from dataclasses import replace

from bf16lab.kernels.code import CACHE_LINE
from bf16lab.kernels.sizes import Size
from bf16lab.kernels.views import View
from bf16lab.transforms.graph.backends.generated.program import Home, Program

_ALIASING_BYTES = 1024


def pad_rows(program: Program) -> Program:
    views = defaultdict(set)
    for kernel in program.kernels:
        for view in (*kernel.reads, *kernel.writes):
            views[view.buffer].add(view)
    buffers, moved = dict(program.buffers), {}
    for name, buffer in program.buffers.items():
        whole = buffer.whole(name)
        lengths = [stride for stride in whole.strides if isinstance(stride, int) and stride]
        length = min((size for size in lengths if size * whole.itemsize % _ALIASING_BYTES == 0), default=0)
        if buffer.home is Home.ARENA and length:
            padded = {view: new for view in {whole, *views[name]} if (new := _padded(view, length))}
            if padded.keys() == {whole, *views[name]}:
                buffers[name] = replace(buffer, strides=padded[whole].strides)
                moved.update(padded)
    return replace(program.with_views(lambda view: moved.get(view, view)), buffers=buffers)


def _padded(view: View, length: int) -> View | None:
    """The view on rows of `length` that are followed by a gap. None if it runs from one row into the next."""
    pitch = length + CACHE_LINE // view.itemsize
    if not isinstance(view.offset, int):
        return None
    row, column = divmod(view.offset, length)
    reach: Size = column
    strides = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if stride // length * length == stride:
            strides.append(stride // length * pitch)
        else:
            strides.append(stride)
            reach = reach + (size - 1) * stride
    if not isinstance(reach, int) or reach >= length:
        return None
    return replace(view, strides=tuple(strides), offset=row * pitch + column)
