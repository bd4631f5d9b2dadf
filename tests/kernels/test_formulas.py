import itertools

import torch
import torch.nn.functional as F
from guard_pages import every_isa, needs_kernels
from kernel_bench import Kernels

from bf16lab.kernels.formulas import FORMULAS
from bf16lab.kernels.terms import apply, as_term

pytestmark = needs_kernels
FP32 = torch.finfo(torch.float32)
EVERY_BF16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
MAGNITUDES = [
    0,
    1e-45,
    1e-40,
    FP32.tiny,
    1e-20,
    0.3,
    1,
    1 + FP32.eps,
    87.5,
    88.72,
    88.73,
    103.9,
    FP32.max,
    torch.inf,
]
EXTREMES = torch.tensor([torch.nan, *MAGNITUDES, *(-float(magnitude) for magnitude in MAGNITUDES)])
BINARY = ("add", "sub", "mul", "div", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge")
UNARY = sorted(set(FORMULAS) - {*BINARY, "where", "decay"})
#: GELU's tail comes from a formula whose error is absolute. In the other, the reference itself cancels.
ABSOLUTE_ERRORS = {"gelu": 5e-7, "gelu_tanh": 1e-14}


def reference(name):
    if name == "gelu_tanh":
        return lambda x: F.gelu(x, approximate="tanh")
    return getattr(torch, name, None) or getattr(F, name)


@every_isa
def test_each_formula_on_every_bf16_number_and_on_the_extremes_of_fp32(isa):
    x = torch.cat([EVERY_BF16.float(), EXTREMES, torch.randn(9999) * 3])
    kernels = Kernels(isa)
    view = kernels.view(x)
    results = {name: kernels.add(x.shape, apply(name, view)) for name in UNARY}
    decayed = kernels.add(x.shape, apply("decay", apply("neg", apply("abs", view))))
    kernels.run()
    torch.testing.assert_close(decayed, (-x.abs()).exp(), equal_nan=True, rtol=2e-6, atol=1e-35)
    for name, result in results.items():
        expected = reference(name)(x.double()).float()
        tolerance = {"rtol": 2e-5 if "gelu" in name else 2e-6, "atol": ABSOLUTE_ERRORS.get(name, 1e-35)}
        torch.testing.assert_close(result, expected, equal_nan=True, msg=f"{name}: {{}}".format, **tolerance)


@every_isa
def test_formulas_of_several_arguments_are_exact(isa):
    pairs = torch.tensor(list(itertools.product(EXTREMES.tolist(), repeat=2)))
    left = torch.cat([pairs[:, 0], EVERY_BF16.float()])
    right = torch.cat([pairs[:, 1], EVERY_BF16[torch.randperm(2**16)].float()])
    kernels = Kernels(isa)
    views = kernels.view(left), kernels.view(right)
    results = {name: kernels.add(left.shape, apply(name, *views)) for name in BINARY}
    chosen = kernels.add(left.shape, apply("where", kernels.view(left > 1), *views))
    kernels.run()
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    for name, result in results.items():
        torch.testing.assert_close(result, getattr(torch, name)(left, right).float(), **exactly)
    torch.testing.assert_close(chosen, torch.where(left > 1, left, right), **exactly)


@every_isa
def test_bf16_is_widened_exactly_and_rounded_to_nearest_even(isa):
    low_halves = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    x = (EVERY_BF16.float().view(torch.int32)[:, None] | low_halves).view(torch.float32).flatten()
    x = x[~(x.abs() < FP32.tiny)]  # The instruction for it rounds subnormal numbers to zero.
    kernels = Kernels(isa)
    widened = kernels.add(EVERY_BF16.shape, as_term(kernels.view(EVERY_BF16)))
    rounded = kernels.add(x.shape, as_term(kernels.view(x)), dtype=torch.bfloat16)
    kernels.run()
    assert torch.equal(widened.view(torch.int32), EVERY_BF16.float().view(torch.int32))
    torch.testing.assert_close(rounded, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@every_isa
def test_reductions_pass_nan_and_inf_on_from_any_column(isa):
    x = torch.randn(3, 19, 19)
    for special, rows in zip((torch.nan, torch.inf, -torch.inf), x, strict=True):
        rows.fill_diagonal_(special)
    kernels = Kernels(isa)
    sums, maxima = (kernels.add(x.shape, apply(name, kernels.view(x))) for name in ("row_sum", "row_max"))
    kernels.run()
    torch.testing.assert_close(sums, x.sum(-1, keepdim=True).expand_as(x), equal_nan=True)
    torch.testing.assert_close(maxima, x.amax(-1, keepdim=True).expand_as(x), equal_nan=True)
