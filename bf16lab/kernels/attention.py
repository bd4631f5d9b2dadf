"""Attention, for a block of queries at a time, so that its memory grows with the length and not its square."""

import math
import operator

from bf16lab.kernels import vectors
from bf16lab.kernels.code import KernelCode
from bf16lab.kernels.epilogue import write_row
from bf16lab.kernels.formulas import decay
from bf16lab.kernels.ir import Value, Variable
from bf16lab.kernels.kernel import Attention, Kernel
from bf16lab.kernels.matmul import BLOCK_ROWS, BlockProduct
from bf16lab.kernels.sizes import ceil_divide
from bf16lab.kernels.tile import STEP
from bf16lab.kernels.vectors import Count


def write_attention(code: KernelCode, kernel: Kernel) -> None:
    assert isinstance(kernel.primitive, Attention)
    _Writer(code, kernel, kernel.primitive).write()


class _Writer:
    def __init__(self, code: KernelCode, kernel: Kernel, attention: Attention) -> None:
        self.code, self.kernel, self.attention = code, kernel, attention
        self.queries, self.keys, self.values, *masks = kernel.operands
        self.mask = masks[0] if masks else None
        _, rows, _, value_width = kernel.shape
        _, _, self.length, self.width = self.keys.shape
        self.scores = BlockProduct(code, rows, self.width, self.length, attention.low)
        #: Its left rows are the weights of the softmax, before they are divided by their sum.
        self.mixture = BlockProduct(code, rows, self.length, value_width, attention.low)
        self.statistics = code.scratch(BLOCK_ROWS * code.lanes * STEP)

    def write(self) -> None:
        code, scores, mixture = self.code, self.scores, self.mixture
        batch, rows, heads, value_width = self.kernel.shape
        blocks = ceil_divide(rows, BLOCK_ROWS)
        with code.loop(*code.share(code.size(batch * heads * blocks))) as task:
            sample, head, block = code.coordinates(task, [batch, heads, blocks])
            first_row = block * BLOCK_ROWS
            count = (code.size(rows) - first_row).at_most(BLOCK_ROWS)
            shared = [sample, head * code.size(self.keys.shape[1]) // code.size(heads)]
            scores.pack_right(self.keys.permuted([0, 1, 3, 2]), code.address(self.keys, shared))
            mixture.pack_right(self.values, code.address(self.values, shared))
            scores.take_left(self.queries, code.address(self.queries, [sample, head, first_row]), count)
            seen = vectors.length_of(code, self.length)
            if self.attention.causal:
                seen = (first_row + count).at_most(seen)
            scores.multiply(count, code.size(self.width), code.constant(seen))
            # In two loops, the rows' chains of dependent instructions are short enough to overlap.
            with code.loop(0, count) as row:
                self._mask_scores(row, [sample, head, first_row + row], seen)
            with code.loop(0, count) as row:
                self._weigh_scores(row, seen)
            mixture.use_own_left()
            mixture.multiply(count, code.constant(seen), code.size(value_width))
            with code.loop(0, count) as row:
                sums, reciprocal = mixture.sums(row), self._statistic(row).load(code.floats)
                write_row(
                    code,
                    self.kernel,
                    (sample * code.size(rows) + first_row + row) * code.size(heads) + head,
                    code.constant(0),
                    vectors.length_of(code, value_width),
                    lambda start, _: vectors.load(code, sums, "fp32", start, None) * reciprocal,
                )

    def _statistic(self, row: Value) -> Value:
        """Where a row's highest score is kept, and later the reciprocal of its weights' sum."""
        return self.statistics + row * (self.code.lanes * STEP)

    def _mask_scores(self, row: Value, coordinates: list[Value], seen: Value | int) -> None:
        """Scale and mask a row of scores in place, up to the end of a vector, and find the highest."""
        code, mask, scores = self.code, self.mask, self.scores.sums(row)
        highest = Variable(code.vector(-math.inf))

        def mask_vector(start: Value, count: Count) -> None:
            score = vectors.load(code, scores, "fp32", start, None) * self.attention.scale
            if mask is not None:
                given = vectors.load(
                    code, code.address(mask, coordinates), mask.dtype, start, count, mask.strides[3]
                )
                score = score + (
                    given.differs(0).select(code.vector(0), -math.inf) if mask.dtype == "bool" else given
                )
            if self.attention.causal:
                score = vectors.first_lanes(code, coordinates[2] + 1 - start).select(score, -math.inf)
            if count is not None:
                score = vectors.first_lanes(code, count).select(score, -math.inf)
            vectors.store(code, score, scores, "fp32", start, None)
            highest.set(highest.get().at_least(score))

        vectors.each_vector(code, seen, mask_vector)
        top = vectors.across_lanes(highest.get(), Value.at_least)
        # A row that sees no key gets weights of zero. A NaN among the scores reaches the sum by itself.
        self._statistic(row).store(top.equals(-math.inf).select(0, top))

    def _weigh_scores(self, row: Value, seen: Value | int) -> None:
        code, scores, weights = self.code, self.scores.sums(row), self.mixture.left(row)
        top, total = self._statistic(row).load(code.floats), Variable(code.vector(0))
        with code.loop(0, seen, code.lanes) as start:
            weight = decay(vectors.load(code, scores, "fp32", start, None) - top)
            vectors.store(code, weight, weights, self.mixture.dtype, start, None)
            total.set(total.get() + weight)
        weight_sum = vectors.across_lanes(total.get(), operator.add)
        self._statistic(row).store(weight_sum.equals(0).select(0, 1 / weight_sum))
