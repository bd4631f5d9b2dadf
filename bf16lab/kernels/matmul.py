"""Products of two activations, which are packed into scratch memory as the kernel runs."""

from bf16lab.kernels import vectors
from bf16lab.kernels.code import CACHE_LINE, Code, KernelCode
from bf16lab.kernels.epilogue import sums_at, write_row
from bf16lab.kernels.ir import POINTER, Value, Variable
from bf16lab.kernels.kernel import Kernel, Matmul
from bf16lab.kernels.sizes import Size, ceil_divide, product, round_up
from bf16lab.kernels.team import WORD
from bf16lab.kernels.tile import COMMON_HEIGHT, STEP, TileArguments, choose_tile, multiply
from bf16lab.kernels.vectors import Count
from bf16lab.kernels.views import DType, View

#: The left rows that are multiplied at a time.
BLOCK_ROWS = 2 * COMMON_HEIGHT


class BlockProduct:
    """Scratch memory for a block of left rows, a whole right matrix in panels, and the block's FP32 sums."""

    def __init__(self, code: KernelCode, rows: Size, depth: Size, columns: Size, low: bool) -> None:
        self.code, self.rows, self.depth, self.columns = code, rows, depth, columns
        self.dtype: DType = "bf16" if low else "fp32"
        self.per_word = 2 if low else 1
        self.tile = choose_tile(code.isa, columns, low)
        self.width = self.tile.vectors * code.lanes
        # Room for whole vectors of words. The extra line keeps rows from falling on the same cache sets.
        steps = round_up(ceil_divide(depth, self.per_word), code.lanes)
        self.left_pitch = steps * STEP + CACHE_LINE
        self.sums_pitch = round_up(columns, self.width) * STEP + CACHE_LINE
        self.panel_bytes = steps * self.width * STEP
        self._left = code.scratch(self.left_pitch * BLOCK_ROWS)
        self._sums = code.scratch(self.sums_pitch * BLOCK_ROWS)
        self._panels = code.scratch(self.panel_bytes * ceil_divide(columns, self.width))
        self._table = code.scratch(BLOCK_ROWS * WORD)
        self._packed = Variable(code.constant(0, POINTER))

    def left(self, row: Value) -> Value:
        return self._left + row * self.code.size(self.left_pitch)

    def sums(self, row: Value) -> Value:
        return self._sums + row * self.code.size(self.sums_pitch)

    def take_left(self, view: View, start: Value, rows: Value) -> None:
        """Make `rows` rows of `view`, from `start` on, the left ones. If need be they are copied, and padded."""
        code, pitch = self.code, self.code.size(view.strides[-2] * view.itemsize)
        whole_vectors = round_up(self.depth, code.lanes * self.per_word) == self.depth
        if whole_vectors and view.dtype == self.dtype and view.strides[-1] == 1:
            with code.loop(0, BLOCK_ROWS) as row:
                (self._table + row * WORD).store(start + row.at_most(rows - 1) * pitch)
            return
        self.use_own_left()
        with code.loop(0, rows) as row:

            def copy(first: Value, count: Count) -> None:
                vector = vectors.load(code, start + row * pitch, view.dtype, first, count, view.strides[-1])
                vectors.store(code, vector, self.left(row), self.dtype, first, None)

            vectors.each_vector(code, vectors.length_of(code, self.depth), copy, unroll=4)

    def use_own_left(self) -> None:
        with self.code.loop(0, BLOCK_ROWS) as row:
            (self._table + row * WORD).store(self.left(row))

    def pack_right(self, view: View, start: Value) -> None:
        """Pack the last two dimensions of `view`, unless they are packed already. The left rows are lost."""
        with self.code.when(start.differs(self._packed.get())):
            self._packed.set(start)
            if view.strides[-2] == 1:
                self._pack_by_columns(view.permuted([view.rank - 1, view.rank - 2]), start)
            else:
                self._pack_by_rows(view, start)

    def _place(self, step: Value, column: Value) -> Value:
        panel = self._panels + column // self.width * self.code.size(self.panel_bytes)
        return panel + (step * self.width + column % self.width) * STEP

    def _pack_by_columns(self, transposed: View, start: Value) -> None:
        code, columns = self.code, self.code.size(self.columns)
        with code.loop(0, columns, code.lanes) as column:
            source = start + column * code.size(transposed.strides[0] * transposed.itemsize)
            self.take_left(transposed, source, (columns - column).at_most(code.lanes))
            with code.loop(0, code.size(ceil_divide(self.depth, self.per_word)), code.lanes) as step:
                square = self._table, step * STEP
                target = self._place(step, column), self.width * STEP
                code.module.call_shared(code, _write_transpose, _write_transpose, *square, *target)

    def _pack_by_rows(self, view: View, start: Value) -> None:
        code, depth = self.code, self.code.size(self.depth)
        with code.loop(0, depth, self.per_word) as row:

            def pack(column: Value, count: Count) -> None:
                def load(row: Value) -> Value:
                    source = start + row * code.size(view.strides[-2] * view.itemsize)
                    return vectors.load(code, source, view.dtype, column, count, view.strides[-1])

                words = load(row)
                if self.per_word == 2:
                    halves = words, load((row + 1).at_most(depth - 1))
                    lower, upper = (
                        vectors.narrow(code, half, "bf16").convert("zext", "i32") for half in halves
                    )
                    words = lower | (row + 1 < depth).select(upper << 16, 0)
                self._place(row // self.per_word, column).store(words)

            vectors.each_vector(code, vectors.length_of(code, self.columns), pack, unroll=4)

    def multiply(self, rows: Value, depth: Value, columns: Value) -> None:
        """Compute the sums of the first `rows` and `columns`, over the first `depth` elements."""
        code = self.code
        with code.loop(0, columns, self.width) as column, code.loop(0, rows, self.tile.height) as row:
            panel = self._place(code.constant(0), column)
            arguments = TileArguments(
                table=self._table + row * WORD,
                shift=0,
                panel=panel,
                steps=depth.ceil_divide(self.per_word),
                sums=self.sums(row) + column * STEP,
                pitch=code.size(self.sums_pitch),
                resume=0,
                ahead=panel,
                ahead_step=0,
            )
            multiply(code, self.tile, self.rows, (rows - row).at_most(self.tile.height), arguments)


def _write_transpose(code: Code) -> None:
    """A square of words, as wide as a vector. Each round interleaves the upper rows with the lower ones."""
    table, shift, target, target_pitch = code.parameters
    half = code.lanes // 2
    rows = [((table + row * WORD).load(POINTER) + shift).load(code.words) for row in range(code.lanes)]
    orders = [
        [first + lane // 2 + lane % 2 * code.lanes for lane in range(code.lanes)] for first in (0, half)
    ]
    for _ in range(half.bit_length()):
        rows = [rows[row].shuffle(order, rows[row + half]) for row in range(half) for order in orders]
    for row, words in enumerate(rows):
        (target + target_pitch * row).store(words)


def write_matmul(code: KernelCode, kernel: Kernel) -> None:
    assert isinstance(kernel.primitive, Matmul)
    (left, right), (*batch, rows, columns) = kernel.operands, kernel.shape
    block = BlockProduct(code, rows, left.shape[-1], columns, kernel.primitive.low)
    blocks = code.size(ceil_divide(rows, BLOCK_ROWS))
    with code.loop(*code.share(code.size(product(batch)) * blocks)) as task:
        matrix, first_row = task // blocks, task % blocks * BLOCK_ROWS
        coordinates = code.coordinates(matrix, batch)
        count = (code.size(rows) - first_row).at_most(BLOCK_ROWS)
        block.pack_right(right, code.address(right, coordinates))
        block.take_left(left, code.address(left, [*coordinates, first_row]), count)
        block.multiply(count, code.size(left.shape[-1]), code.size(columns))
        with code.loop(0, count) as row:
            flat_row, length = matrix * code.size(rows) + first_row + row, vectors.length_of(code, columns)
            write_row(code, kernel, flat_row, code.constant(0), length, sums_at(code, block.sums(row)))
