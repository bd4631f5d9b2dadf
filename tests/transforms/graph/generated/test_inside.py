"""The lab sees into native code: time by module, FLOPs, conversions, memory and the error of each layer."""

import pytest
import torch
import torch.nn.functional as F
from generated_models import Function
from guard_pages import needs_kernels
from helpers import distance
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from bf16lab import Recipe, Workload, compare, optimize

pytestmark = needs_kernels
RECIPE = Recipe(
    precision="bf16", layout="channels_last", fusion="graph", kernels="generated", keep_fp32="kept"
)


def forward(self, x):
    y = self.act(self.conv(x)).flatten(2).transpose(1, 2)
    y = self.norm(self.kept(y))
    heads = y.unflatten(2, (2, 8)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
    return (self.out(mixed) + y + self.side(y)).cumsum(1)


@pytest.fixture(scope="module")
def measured():
    torch.manual_seed(0)
    linears = {name: nn.Linear(16, 16) for name in ("kept", "out", "side")}
    model = Function(forward, conv=nn.Conv2d(16, 16, 3), act=nn.GELU(), norm=nn.LayerNorm(16), **linears)
    x = torch.randn(2, 16, 6, 7)
    study = compare(Workload(model, x), RECIPE, time_limit=0.05, progress=False)
    tables = {name: getattr(study, name) for name in ("ops", "conversions", "errors")}
    return model, x, {name: table[table["recipe"] == RECIPE.label] for name, table in tables.items()}


def test_time_and_flops_by_module_and_kind(measured):
    model, x, tables = measured
    ops = tables["ops"][~tables["ops"]["kind"].isin(["view", "conversion"])]
    assert list(zip(ops["module"], ops["op"], ops["kind"], ops["dtype"], strict=True)) == [
        ("conv", "conv+gelu", "conv", "bf16"),
        ("kept", "linear", "matmul", "fp32"),
        ("norm", "layer_norm", "norm", "fp32"),
        ("", "attention", "attention", "bf16"),
        ("out", "linear+add", "matmul", "bf16"),
        ("side", "linear+add", "matmul", "bf16"),
        ("", "cumsum", "elementwise", "fp32"),
    ]
    assert (ops["self_ms"] > 0).all()
    with FlopCounterMode(display=False) as counter, nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        model(x)
    assert ops["flops"].sum() == counter.get_total_flops()


def test_every_cast_and_pack_is_counted(measured):
    rows = measured[2]["conversions"]
    activation = 2 * 20 * 16 * 2
    assert sorted(zip(rows["module"], rows["kind"], rows["bytes"], strict=True)) == [
        ("", "reorder", 2 * activation),  # Keys and values.
        ("conv", "cast", 2 * 16 * 6 * 7 * 2),
        ("norm", "cast", activation),  # The residual stays in FP32, and a linear reads it too.
    ]


def test_the_error_of_each_layer(measured):
    model, x, tables = measured
    errors = tables["errors"].set_index("module")
    real = distance(model(x), optimize(model, (x,), RECIPE)(x))
    assert errors.loc["", "accumulated_error"] == pytest.approx(real, rel=1e-3)
    assert list(errors.index) == ["conv", "act", "kept", "norm", "out", "side", ""]
    assert errors["accumulated_error"].between(1e-4, 0.02).all()
    assert (errors.loc[["act", "kept", "norm"], "local_error"] < 1e-6).all()
    assert errors.loc[["conv", "out", "side"], "local_error"].between(1e-4, 0.01).all()
