import itertools
import math
import random

import pytest
import torch
from guard_pages import needs_kernels
from kernel_bench import Kernels

from bf16lab.kernels.isa import AVX2
from bf16lab.kernels.launch import SizeError
from bf16lab.kernels.memory import Lifetime, Pool, plan_arena
from bf16lab.kernels.sizes import Evaluator, ceil_divide, derived, input_size
from bf16lab.kernels.terms import as_term
from bf16lab.kernels.views import View

ALLOCATE = Pool.allocate


def test_sizes_that_are_always_equal_compare_equal():
    batch, length = input_size(0, 0), input_size(0, 1)
    assert (batch + 1) * (batch - 1) == batch * batch - 1
    assert (batch * length * 6 + 3) // 3 == 2 * length * batch + 1
    assert batch - batch == 0
    assert batch // 2 * 2 != batch
    size = ceil_divide(length, 4) * batch + derived("slice_start", -3, length)
    assert [Evaluator([(5, length)])(size) for length in (2, 9)] == [5, 21]


def test_a_view_is_reshaped_exactly_when_pytorch_can():
    chance = random.Random(0)
    for _ in range(500):
        tensor = torch.empty([chance.choice([1, 2, 3, 4]) for _ in range(4)])
        order = chance.sample(range(4), 4) if chance.random() < 0.5 else range(4)
        tensor = tensor.permute(*order)[:, :: chance.choice([1, 1, 2])]
        cuts = [0, *sorted(chance.sample(range(5), 2)), 4]
        shape = [math.prod(tensor.shape[start:end]) for start, end in itertools.pairwise(cuts)]
        shape = shape[::-1] if chance.random() < 0.3 else shape
        view = View("x", "fp32", (), ()).restrided(tensor.shape, tensor.stride())
        try:
            expected = view.restrided(shape, tensor.view(shape).stride())
        except RuntimeError:
            expected = None
        assert view.reshaped(shape) == expected


def test_buffers_share_the_arena_only_if_they_never_live_together():
    draw = random.Random(0).randint
    lifetimes = [Lifetime(str(step), draw(1, 5000), step, step + draw(0, 6)) for step in range(200)]
    offsets, total = plan_arena(lifetimes)
    for one, other in itertools.combinations(lifetimes, 2):
        lower, upper = sorted((one, other), key=lambda lifetime: offsets[lifetime.buffer])
        assert one.last < other.first or offsets[lower.buffer] + lower.size_in_bytes <= offsets[upper.buffer]
    assert max(offsets[buffer] + size for buffer, size, _, _ in lifetimes) == total < 10 * 5000


def test_a_pool_hands_out_aligned_pieces_that_do_not_overlap():
    pool = Pool(chunk=4 << 20)
    pieces = [ALLOCATE(pool, size).fill_(number) for number, size in enumerate([3, 1 << 20, 77, 5 << 20, 9])]
    assert all(piece.data_ptr() % 64 == 0 and (piece == number).all() for number, piece in enumerate(pieces))


@needs_kernels
@pytest.mark.parametrize(("start", "length"), [(1, 4), (-1, 4), (0, 0)])
def test_a_view_that_leaves_its_buffer_is_refused_before_anything_runs(start, length):
    kernels = Kernels(AVX2)
    kernels.add((4,), as_term(kernels.view(torch.zeros(4))))
    (kernel,) = kernels.kernels
    kernels.kernels = [kernel.with_views(lambda view: view.sliced(0, start, length), (length,))]
    with pytest.raises(SizeError):
        kernels.compile()
