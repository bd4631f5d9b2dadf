"""Linears and convs: blocks of rows times panels of packed weights, each tile followed by the epilogue."""

from bf16lab.kernels.code import CACHE_LINE, KernelCode
from bf16lab.kernels.epilogue import prefetch_row, sums_at, write_row
from bf16lab.kernels.ir import Value
from bf16lab.kernels.kernel import Contraction, Kernel, Window
from bf16lab.kernels.packing import Panels, plan_panels
from bf16lab.kernels.sizes import product, round_up
from bf16lab.kernels.team import WORD
from bf16lab.kernels.tile import STEP, TileArguments, multiply
from bf16lab.kernels.views import collapse

#: Weights up to this size stay in a core's cache, so a block has few rows, and its results stay there too.
#: Larger ones are read anew for each block, which then needs many rows to hide that.
_CACHED_BYTES, _FEW_ROWS, _MANY_ROWS = 384 << 10, 48, 264
#: A longer panel is used in parts, so that one part and the next fit in the cache together.
_PART_BYTES = 192 << 10
#: A tile of this many steps takes long enough to fetch its epilogue's memory meanwhile.
_LONG_TILE = 256


def block_rows(panels: Panels) -> int:
    """The most rows that pass over one panel before the next panel is taken."""
    return _FEW_ROWS if panels.size_in_bytes <= _CACHED_BYTES else _MANY_ROWS


def write_contraction(code: KernelCode, kernel: Kernel) -> None:
    assert isinstance(kernel.primitive, Contraction)
    _Writer(code, kernel, kernel.primitive).write()


class _Writer:
    def __init__(self, code: KernelCode, kernel: Kernel, layer: Contraction) -> None:
        self.code, self.kernel, self.layer = code, kernel, layer
        self.input, weight = kernel.operands
        self.panels = panels = plan_panels(code.isa, layer)
        if self.input.strides[-1] != 1 and self.input.shape[-1] != 1:
            raise ValueError("A contraction's input must have adjacent channels.")
        if (
            self.input.dtype != ("bf16" if layer.low else "fp32")
            or weight.span * weight.itemsize != panels.size_in_bytes
        ):
            raise ValueError("A contraction's operands do not fit it.")
        self.weights, self.tile = code.pointer(weight), panels.tile
        self.rows = product(kernel.shape[:-1])
        self.block_rows = block_rows(panels)
        divisible = layer.taps == 1 and self.tile.steps is None and not self.tile.odd
        self.parts = -(-panels.panel_bytes // _PART_BYTES) if divisible else 1
        self.table = code.scratch(self.block_rows * layer.taps * WORD)
        self.pitch = panels.width * STEP
        # The last narrow panel starts its epilogue in the middle of a vector, and reads beyond the sums.
        self.sums = code.scratch(
            (self.block_rows if self.parts > 1 else self.tile.height) * self.pitch + CACHE_LINE
        )

    def write(self) -> None:
        """A task is one block times one panel. With one block, threads thus share the panels."""
        code, count, height = self.code, self.panels.count, self.tile.height
        tiles = code.size(self.rows).ceil_divide(height)
        blocks = tiles.ceil_divide(self.block_rows // height)
        even_blocks = (blocks.ceil_divide(code.threads) * code.threads).at_most(tiles)
        few_panels = (code.constant(count) % code.threads > 0) & (code.threads * 8 > count)
        blocks = few_panels.select(even_blocks, blocks)
        first_task, end_task = code.share(blocks * count)
        zeros = self._zeros() if self.layer.window else None
        with code.loop(first_task // count, end_task.ceil_divide(count)) as block:
            first_row, end_row = (index * tiles // blocks * height for index in (block, block + 1))
            self._fill_table(first_row, end_row, zeros)
            tasks_before = block * count
            with code.loop(
                (first_task - tasks_before).at_least(0), (end_task - tasks_before).at_most(count)
            ) as panel:
                following = self.weights + (panel + 1) % count * self.panels.panel_bytes
                is_last = (tasks_before + panel + 1).equals(end_task)
                self._panel(panel, first_row, end_row, is_last.select(code.upcoming_weights(), following))

    def _zeros(self) -> Value:
        """The pixel that stands for padding."""
        code = self.code
        size = round_up(self.layer.depth * self.layer.groups * self.input.itemsize, CACHE_LINE)
        zeros = code.scratch(size)
        with code.loop(0, code.size(size), code.lanes * STEP) as offset:
            (zeros + offset).store(code.vector(0))
        return zeros

    def _fill_table(self, first_row: Value, end_row: Value, zeros: Value | None) -> None:
        """Rows that only fill up the last tile repeat the last real one."""
        code = self.code
        with code.loop(first_row, end_row) as row:
            entries = self.table + (row - first_row) * (self.layer.taps * WORD)
            real_row = row.at_most(code.size(self.rows - 1))
            if self.layer.window and zeros:
                self._fill_taps(entries, real_row, self.layer.window, zeros)
            else:
                shape, (strides,) = collapse(self.input.shape[:-1], [self.input.strides[:-1]])
                entries.store(code.address(self.input, code.coordinates(real_row, shape), strides))

    def _fill_taps(self, entries: Value, row: Value, window: Window, zeros: Value) -> None:
        code, image = self.code, self.input
        sample, *pixel = code.coordinates(row, self.kernel.shape[:-1])
        top, left = (pixel[axis] * window.stride[axis] - window.padding[axis] for axis in (0, 1))
        with code.loop(0, window.size[0]) as down:
            line = top + down * window.dilation[0]
            start = code.address(image, [sample, line])
            # A line outside the image has no columns.
            width = line.indexes(code.size(image.shape[1])).select(code.size(image.shape[2]), 0)
            with code.loop(0, window.size[1]) as across:
                column = left + across * window.dilation[1]
                address = start + column * code.size(image.strides[2] * image.itemsize)
                entry = entries + (down * window.size[1] + across) * WORD
                entry.store(column.indexes(width).select(address, zeros))

    def _columns(self, panel: Value) -> tuple[Value, Value | int, Value, Value | int]:
        """A panel's first column and number of them, its first input channel, and the sums that it skips."""
        panels, width = self.panels, self.panels.width
        per_group = self.layer.columns // panels.groups
        group, within = panel // panels.per_group, panel % panels.per_group * width
        length: Value | int = min(width, per_group)
        if panels.per_group > 1 and per_group % width:
            length = (per_group - within).at_most(width)
        if self.tile.group:
            return within, length, within + length - width, width - length
        return group * per_group + within, length, group * self.layer.depth, 0

    def _panel(self, panel: Value, first_row: Value, end_row: Value, following: Value) -> None:
        code, tile, panels = self.code, self.tile, self.panels
        first_column, length, channel, skipped = self._columns(panel)
        steps = panels.steps - tile.odd
        # While the tiles pass over one part, they prefetch the next, each of them a stretch.
        ahead_step = (
            code.constant(self.pitch).ceil_divide((end_row - first_row) // tile.height).at_most(CACHE_LINE)
        )
        with code.loop(0, self.parts) as part:
            first_step, end_step = (index * steps // self.parts for index in (part, part + 1))
            words = self.weights + panel * panels.panel_bytes + first_step * self.pitch
            is_last = part.equals(self.parts - 1)
            ahead = is_last.select(following, words + (end_step - first_step) * self.pitch)
            with code.loop(first_row, end_row, tile.height) as row:
                within = row - first_row
                rows = (code.size(self.rows) - row).at_most(tile.height)
                sums = self.sums + within * self.pitch if self.parts > 1 else self.sums
                arguments = TileArguments(
                    table=self.table + within * (tile.taps * WORD),
                    shift=channel * self.input.itemsize + first_step * STEP,
                    panel=words,
                    steps=end_step - first_step,
                    sums=sums,
                    pitch=self.pitch,
                    resume=part,
                    ahead=ahead
                    + within // tile.height * ahead_step * (tile.taps * panels.steps // self.parts),
                    ahead_step=ahead_step,
                )
                if tile.taps * panels.steps >= _LONG_TILE:
                    with code.when(is_last), code.loop(0, rows) as line:
                        prefetch_row(code, self.kernel, row + line, first_column, panels.width)
                multiply(code, tile, self.rows, rows, arguments)
                with code.when(is_last), code.loop(0, rows) as line:
                    source = sums_at(code, sums + line * self.pitch + skipped * STEP)
                    write_row(code, self.kernel, row + line, first_column, length, source)
