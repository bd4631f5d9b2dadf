"""The register tile: the one loop that multiplies, for linears, convs, matmuls and attention.

It works on words of 32 bits, each one FP32 number or a pair of BF16. At each step it multiplies one word of each
left row by a few vectors of words from a packed panel. The left rows are given by a table of addresses, with one
for each row and tap, so a conv needs no copy of its input and its padding is a row of zeros.
"""

from dataclasses import dataclass, replace
from functools import partial

from bf16lab.kernels.code import Code
from bf16lab.kernels.ir import POINTER, Scalar, Type, Value, Variable
from bf16lab.kernels.isa import InstructionSet
from bf16lab.kernels.sizes import Size
from bf16lab.kernels.team import WORD

#: The bytes of a word.
STEP = 4
#: Every tile's height divides this.
COMMON_HEIGHT = 24
#: The relative time for a column, by the vectors in a tile. Narrow tiles load more for each multiplication.
_COSTS = {1: 1.3, 2: 1.06, 3: 1.02, 4: 1.0}


@dataclass(frozen=True)
class Tile:
    height: int
    vectors: int
    low: bool
    taps: int = 1
    #: If given, the steps of a tap are this many and unrolled.
    steps: int | None = None
    #: Whether a last step follows in which the left rows have half a word.
    odd: bool = False
    #: If not 0, each group of this many lanes reads its own channels, as in a depthwise conv.
    group: int = 0


@dataclass(frozen=True)
class TileArguments:
    #: Addresses by row, then by tap. `shift` bytes are added to each.
    table: Value
    shift: Scalar
    panel: Value
    #: Whole steps in each tap.
    steps: Scalar
    #: Where the FP32 sums go, and the bytes from one row of them to the next.
    sums: Value
    pitch: Scalar
    #: 1 to add to the sums that are there, and 0 to start from zero.
    resume: Scalar
    #: Memory to prefetch meanwhile, and by how many bytes that moves on at each step.
    ahead: Value
    ahead_step: Scalar


def choose_tile(isa: InstructionSet, columns: Size, low: bool, most_vectors: int = 4) -> Tile:
    """The tile that covers `columns` in the least time."""
    vectors = min(isa.tile_vectors, most_vectors)
    if isinstance(columns, int):
        needed = -(-columns // isa.lanes)
        vectors = min(range(1, vectors + 1), key=lambda count: -(-needed // count) * count * _COSTS[count])
    # Widening pairs takes registers. So does each row's address, of which there is room for 12.
    accumulators = isa.accumulators * 2 // 3 if low and not isa.native_bf16 else isa.accumulators
    tallest = min(accumulators // vectors, 12 if vectors == 1 else 8)
    return Tile(max(height for height in range(1, tallest + 1) if COMMON_HEIGHT % height == 0), vectors, low)


def multiply(code: Code, tile: Tile, all_rows: Size, rows: Value, arguments: TileArguments) -> None:
    """Call the lowest tile that has `rows` rows, which are one tile's part of `all_rows`.

    The table and the sums must have room for a tile of full height.
    """
    if isinstance(all_rows, int):
        heights = {min(all_rows, tile.height), all_rows % tile.height}
    else:
        heights = {1, tile.height // 3, tile.height * 2 // 3, tile.height}
    below = 0
    for height in sorted(heights - {0}):
        with code.when((rows > below) & (rows <= height)):
            lower = replace(tile, height=height)
            code.module.call_shared(code, lower, partial(_write, lower), *vars(arguments).values())
        below = height


def _write(tile: Tile, code: Code) -> None:
    table, shift, first_words, steps, sums, pitch, resume, first_ahead, ahead_step = code.parameters
    vector_bytes = code.lanes * STEP
    totals = [[Variable(code.vector(0)) for _ in range(tile.vectors)] for _ in range(tile.height)]
    places = [
        (total, sums + pitch * row + vector * vector_bytes)
        for row, line in enumerate(totals)
        for vector, total in enumerate(line)
    ]
    panel, ahead = Variable(first_words), Variable(first_ahead)

    def step(rows: list[Value], index: Value | int, half: bool = False) -> None:
        code.prefetch(ahead.get())
        right = [(panel.get() + vector * vector_bytes).load(code.words) for vector in range(tile.vectors)]
        for row, line in zip(rows, totals, strict=True):
            for total, left, words in zip(line, _left(code, tile, row, index, half), right, strict=True):
                total.set(_multiply_add(code, tile.low, total.get(), left, words))
        panel.set(panel.get() + tile.vectors * vector_bytes)
        ahead.set(ahead.get() + ahead_step)

    with code.when(resume.differs(0)):
        for total, place in places:
            total.set(place.load(code.floats))
    with code.loop(0, tile.taps) as tap:
        rows = [(table + (tap + row * tile.taps) * WORD).load(POINTER) + shift for row in range(tile.height)]
        if tile.steps is None:
            with code.loop(0, steps) as index:
                step(rows, index)
        for fixed_index in range(tile.steps or 0):
            step(rows, fixed_index)
        if tile.odd:
            step(rows, steps, half=True)
    for total, place in places:
        place.store(total.get())


def _left(code: Code, tile: Tile, row: Value, index: Value | int, half: bool) -> list[Value]:
    """A left row's words at one step, for each vector of the tile."""
    if not tile.group:
        address = row + index * STEP
        word = address.load(Type("i16")).convert("zext", "i32") if half else address.load(Type("i32"))
        return [word.broadcast(code.lanes)] * tile.vectors
    per_word = 2 if tile.low else 1
    starts = [row + vector * code.lanes * STEP // per_word for vector in range(tile.vectors)]
    if half:
        return [start.load(code.words.of("i16")).convert("zext", "i32") for start in starts]
    assert isinstance(index, int), "The steps of narrow groups are unrolled."
    order = [lane // tile.group * tile.group // per_word + index for lane in range(code.lanes)]
    return [start.load(Type("i32", code.lanes // per_word)).shuffle(order) for start in starts]


def _multiply_add(code: Code, low: bool, total: Value, left: Value, right: Value) -> Value:
    if low and code.isa.native_bf16:
        pairs = [words.convert("bitcast", Type("bfloat", 2 * code.lanes)) for words in (right, left)]
        return code.call("llvm.x86.avx512bf16.dpbf16ps.512", code.floats, total, *pairs)
    factors = [(left << 16, right << 16), (left & -0x10000, right & -0x10000)] if low else [(left, right)]
    for first, second in factors:
        total = first.convert("bitcast", "float").intrinsic("fma", second.convert("bitcast", "float"), total)
    return total
