"""Each primitive against FP64, on operands that BF16 holds exactly, so that one tight tolerance serves."""

import random

import pytest
import torch
import torch.nn.functional as F
from guard_pages import every_isa, needs_kernels
from kernel_bench import Kernels

from bf16lab.kernels.kernel import Attention, Bags, Contraction, Lookup, Matmul, Pick, Pool, Window
from bf16lab.kernels.terms import RESULT

pytestmark = needs_kernels
both_precisions = pytest.mark.parametrize("low", [False, True], ids=["fp32", "bf16"])


def exact(*shape):
    return torch.randn(*shape).bfloat16().float()


def check(kernels, pairs, tolerance=2e-6):
    """With one thread, and with three, which divide nothing evenly."""
    run, before = kernels.compile(), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            run()
            for result, expected in pairs:
                largest = expected.nan_to_num(0, 0, 0).abs().max().item()
                torch.testing.assert_close(
                    result.double(), expected, rtol=0, atol=tolerance * largest, equal_nan=True
                )
                result.fill_(torch.nan)
    finally:
        torch.set_num_threads(before)


@every_isa
@both_precisions
def test_linears_of_awkward_sizes(isa, low):
    kernels, pairs = Kernels(isa), []
    # The last ones need several blocks of rows, and several parts of a panel.
    for rows, depth, columns in [
        (1, 1, 1),
        (7, 13, 17),
        (5, 2, 48),
        (101, 33, 130),
        (271, 130, 1530),
        (13, 6402, 65),
    ]:
        x, weight, bias = exact(rows, depth), exact(columns, depth), torch.randn(columns)
        layer = Contraction(depth, columns, low)
        operands = kernels.view(x.bfloat16() if low else x), kernels.packed(weight, layer)
        result = kernels.add((rows, columns), RESULT + kernels.view(bias), layer, operands)
        pairs.append((result, F.linear(x.double(), weight.double(), bias.double())))
    check(kernels, pairs, 5e-6)


def add_conv(kernels, low, x, weight, groups, window):
    expected = F.conv2d(
        x.double(), weight.double(), None, window.stride, window.padding, window.dilation, groups
    )
    layer = Contraction(weight.shape[1], weight.shape[0], low, groups, window)
    image = x.permute(0, 2, 3, 1).contiguous()
    operands = kernels.view(image.bfloat16() if low else image), kernels.packed(weight, layer)
    expected = expected.permute(0, 2, 3, 1)
    return kernels.add(expected.shape, RESULT, layer, operands), expected


@every_isa
@both_precisions
def test_convs_with_any_window_and_groups(isa, low):
    kernels, pairs, draw = Kernels(isa, at_end=low), [], random.Random(isa.name).randint
    for groups, depth, columns in [
        (1, 3, 20),
        (3, 5, 7),
        (2, 16, 16),
        (37, 1, 1),
        (11, 4, 4),
        (5, 8, 8),
        (3, 1, 2),
    ]:
        window = Window(*((draw(lowest, 3), draw(lowest, 3)) for lowest in (1, 1, 0, 1)))
        x, weight = (
            exact(2, groups * depth, draw(7, 19), draw(7, 19)),
            exact(groups * columns, depth, *window.size),
        )
        pairs.append(add_conv(kernels, low, x, weight, groups, window))
    check(kernels, pairs)


@every_isa
@both_precisions
def test_nan_and_inf_reach_only_their_own_rows_and_groups(isa, low):
    kernels, pairs = Kernels(isa), []
    for groups, depth in [(1, 3), (17, 1), (9, 4), (4, 3)]:
        x, weight = exact(1, groups * depth, 6, 7), exact(groups * depth, depth, 3, 3)
        x[0, 0, 2, 3], x[0, -1, 5, 6], weight[1, 0, 1, 1] = torch.nan, torch.inf, torch.nan
        pairs.append(add_conv(kernels, low, x, weight, groups, Window((3, 3), padding=(1, 1))))
    check(kernels, pairs)


@every_isa
@both_precisions
def test_matmuls_at_any_strides(isa, low):
    kernels, pairs, dtype = Kernels(isa), [], torch.bfloat16 if low else torch.float32
    for left, right in [
        (exact(3, 27, 35), exact(3, 27, 35).mT),
        (exact(2, 101, 7).bfloat16(), exact(2, 7, 70).bfloat16()),
        (exact(1, 19, 5).mT, exact(1, 19, 6)[..., ::2]),
        (exact(2, 1, 1), exact(2, 1, 1)),
        (exact(2, 27, 64).to(dtype), exact(2, 19, 64).to(dtype).mT),  # These are read where they lie.
    ]:
        expected = left.double() @ right.double()
        operands = kernels.view(left), kernels.view(right)
        pairs.append((kernels.add(expected.shape, RESULT, Matmul(low), operands), expected))
    check(kernels, pairs)


@every_isa
@both_precisions
def test_attention_with_masks_and_grouped_heads(isa, low):
    kernels, pairs = Kernels(isa), []
    hidden, bias = torch.rand(2, 1, 5, 21) > 0.4, torch.randn(1, 4, 1, 67)
    hidden[0, 0, 3], bias[0, 1], bias[0, 2, 0, :60] = False, -torch.inf, torch.finfo(torch.float32).min
    for rows, length, width, shared, mask, causal in [
        (5, 21, 7, 4, hidden, False),
        (50, 67, 16, 2, bias, False),
        (99, 71, 40, 1, None, True),
    ]:
        queries, keys, values = (
            exact(2, 4, rows, width),
            exact(2, shared, length, width),
            exact(2, shared, length, 9),
        )
        queries[1, 0, 2, 0] = torch.nan
        wide_mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
        expected = F.scaled_dot_product_attention(
            queries.double(),
            keys.double(),
            values.double(),
            wide_mask,
            is_causal=causal,
            scale=0.3,
            enable_gqa=True,
        ).transpose(1, 2)
        operands = [kernels.view(tensor) for tensor in (queries, keys, values)]
        if mask is not None:
            operands.append(kernels.view(mask).expanded((2, 4, rows, length)))
        pairs.append((kernels.add(expected.shape, RESULT, Attention(low, 0.3, causal), operands), expected))
    check(kernels, pairs, 4e-3 if low else 2e-6)  # The softmax's weights are rounded.


@every_isa
def test_pooling(isa):
    kernels, pairs, x = Kernels(isa), [], torch.randn(2, 19, 11, 8)
    x[0, 3, 4, 5] = torch.nan
    wide, window = x.double(), Window((3, 2), (2, 3), (1, 1))
    for pool, expected in [
        (
            Pool("max", Window((3, 2), (2, 1), (1, 1), (2, 3))),
            F.max_pool2d(wide, (3, 2), (2, 1), 1, (2, 3), True),
        ),
        (Pool("mean", window, True), F.avg_pool2d(wide, (3, 2), (2, 3), 1, True, True)),
        (Pool("mean", window, False), F.avg_pool2d(wide, (3, 2), (2, 3), 1, True, False)),
        (Pool("mean"), F.adaptive_avg_pool2d(wide, (4, 13))),
    ]:
        image, pixels = kernels.view(x.permute(0, 2, 3, 1).contiguous()), expected.permute(0, 2, 3, 1)
        pairs.append((kernels.add(pixels.shape, RESULT, pool, [image]), pixels))
    check(kernels, pairs)


@every_isa
def test_lookups_bags_and_picked_columns(isa):
    kernels, table = Kernels(isa), exact(11, 1043)
    ids, offsets, columns = (
        torch.randint(11, (30,)),
        torch.tensor([0, 4, 4, 29], dtype=torch.int32),
        torch.randint(1043, (21,)),
    )
    stored, wide = kernels.view(table.bfloat16()), table.double()
    pairs = [
        (kernels.add((30, 1043), RESULT, Lookup(), [stored, kernels.view(ids)]), wide[ids]),
        (kernels.add((11, 21), RESULT, Pick(), [stored, kernels.view(columns)]), wide[:, columns]),
    ]
    for mode in ("sum", "mean", "max"):
        result = kernels.add(
            (4, 1043), RESULT, Bags(mode), [stored, kernels.view(ids), kernels.view(offsets)]
        )
        pairs.append((result, F.embedding_bag(ids, wide, offsets.long(), mode=mode)))
    check(kernels, pairs)


@every_isa
@pytest.mark.parametrize("primitive", [Lookup(), Bags("sum")], ids=["lookup", "bags"])
def test_a_bad_id_or_offset_raises_and_the_next_call_is_right(isa, primitive):
    kernels, table = Kernels(isa), torch.randn(5, 3)
    operands = [kernels.view(tensor) for tensor in (table, torch.arange(4), torch.arange(4))]
    operands = operands if isinstance(primitive, Bags) else operands[:2]
    result = kernels.add((4, 3), RESULT, primitive, operands)
    run = kernels.compile()
    for indices in (kernels.tensors[view.buffer] for view in operands[1:]):
        for bad in (-1, 5, 2**62, -(2**63)):
            indices[2] = bad
            with pytest.raises(IndexError):
                run()
        indices[2] = 2
    run()
    assert torch.equal(result, table[:4])
