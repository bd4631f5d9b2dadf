"""Which graphs get generated kernels, and what the report says of them."""

import pickle
from dataclasses import replace

import pytest
import torch
from generated_models import Function, assert_near, generated, in_fp64, runners, titles
from guard_pages import needs_kernels
from helpers import BF16_GRAPH, GRAPH, ONEDNN, assert_agrees, cnn, images, mlp
from torch import nn

from bf16lab import Recipe, optimize
from bf16lab.kernels import isa, team
from bf16lab.transforms.graph.backends.generated import choice

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def _without_amx(monkeypatch):
    monkeypatch.setattr(choice, "native_flags", lambda _: [])


def is_generated(fast):
    return "generate_kernels" in fast.optimization.counts


def test_the_label_names_the_kernels_unless_they_are_left_open():
    recipe = replace(BF16_GRAPH, kernels="generated")
    assert recipe.label == "bf16 channels_last graph generated"
    assert Recipe.parse(recipe.label) == recipe == pickle.loads(pickle.dumps(recipe))
    assert BF16_GRAPH.label == "bf16 channels_last graph"


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (GRAPH, True),
        (BF16_GRAPH, True),
        (ONEDNN, False),
        (replace(GRAPH, layout="native"), False),
        (replace(GRAPH, layout="native", kernels="generated"), True),
        (replace(GRAPH, skip_passes="generate_kernels"), False),
        (replace(GRAPH, skip_passes="prepack_weights"), False),
        (replace(BF16_GRAPH, casting="autocast"), False),
    ],
    ids=str,
)
def test_auto_takes_generated_kernels_where_they_can_follow_the_recipe(recipe, expected):
    model, x = nn.Conv2d(3, 4, 1).eval(), images()
    fast = optimize(model, (x,), recipe)
    assert_agrees(model, fast, x)
    assert is_generated(fast) == expected


@pytest.mark.parametrize(
    "change", [{"precision": "fp16"}, {"casting": "autocast"}, {"fusion": "fold"}], ids=str
)
def test_generated_kernels_are_refused_where_the_label_would_be_false(change):
    with pytest.raises(ValueError, match="Generated kernels"):
        optimize(mlp(), (torch.randn(2, 16),), replace(BF16_GRAPH, kernels="generated", **change))


def test_a_conv_without_a_kernel_goes_to_onednn_or_runs_in_pytorch_and_is_counted():
    model, x = nn.Sequential(nn.Conv3d(2, 3, 1), nn.Linear(4, 2)).eval(), torch.randn(1, 2, 4, 4, 4)
    assert not is_generated(optimize(model, (x,), GRAPH))
    fast = generated(model, (x,), "bf16")
    assert_agrees(model, fast, x)
    assert fast.optimization.left == [
        ("0", "no kernel is generated for this conv, so PyTorch runs it in BF16")
    ]
    assert fast.optimization.fused_share == 0.5


def test_on_amx_auto_stays_with_onednn_unless_that_is_capped(monkeypatch):
    monkeypatch.setattr(choice, "native_flags", lambda _: ["amx_bf16"])
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    for cap, expected in [(None, False), ("AVX512_CORE_AMX", False), ("AVX512_CORE_BF16", True)]:
        monkeypatch.setattr(choice, "isa_cap", lambda cap=cap: cap)
        assert is_generated(optimize(model, (x,), GRAPH)) == expected


def test_a_cap_on_the_instruction_set_holds_for_generated_kernels_too(monkeypatch):
    monkeypatch.setattr(choice, "isa_cap", lambda: "AVX2")
    model, x = cnn(), images()
    fast = generated(model, (x,), "bf16")
    assert runners(fast)[0].program.isa == "avx2"
    assert_agrees(model, fast, x)


@pytest.mark.parametrize(("owner", "name", "word"), [(isa, "supported", "x86"), (team, "openmp", "OpenMP")])
def test_another_machine_gets_onednn_and_a_note(monkeypatch, owner, name, word):
    monkeypatch.setattr(owner, name, {"supported": tuple, "openmp": lambda: None}[name])
    model, x = mlp(), torch.randn(2, 16)
    fast = optimize(model, (x,), GRAPH)
    assert_agrees(model, fast, x)
    assert not is_generated(fast)
    assert [word in note for note in fast.optimization.notes] == [True]


@pytest.mark.parametrize(
    ("skipped", "expected"),
    [
        ((), ["linear+gelu", "linear+add", "layer_norm+mul"]),
        ("linear_activation", ["linear", "gelu", "linear+add", "layer_norm+mul"]),
        ("linear_add", ["linear+gelu", "linear", "add+layer_norm+mul"]),
        ("fuse_pointwise", ["linear+gelu", "linear+add", "layer_norm", "mul"]),
    ],
)
def test_each_fusion_can_be_skipped_and_is_reported_otherwise(skipped, expected):
    model, x = (
        Function(lambda m, x: m.norm(m.mlp(x) + x) * 2, mlp=mlp(4), norm=nn.LayerNorm(4)),
        torch.randn(3, 4),
    )
    fast = generated(model, (x,), skip_passes=skipped)
    assert_near(fast(x), in_fp64(model, (x,)), 1e-5)
    assert titles(fast) == expected
    every = {"generate_kernels", "linear_activation", "linear_add", "fuse_pointwise"}
    assert set(fast.optimization.counts) == every - {skipped}


def test_a_kept_module_multiplies_its_exact_weights_in_fp32():
    model, x = Function(lambda m, x: (m.low(x), m.kept(x)), low=mlp(), kept=mlp()), torch.randn(5, 16)
    outputs = generated(model, (x,), "bf16", keep_fp32="kept")(x)
    low, kept = (
        (output - exact).norm() / exact.norm()
        for output, exact in zip(outputs, in_fp64(model, (x,)), strict=True)
    )
    assert kept < 1e-6 < 1e-4 < low < 0.02


@pytest.mark.parametrize("recipe", [GRAPH, ONEDNN], ids=str)
def test_the_fused_share_counts_every_call_at_its_own_size(recipe):
    model, x = mlp(), torch.randn(2, 16)
    fast, per_row = optimize(model, (x,), recipe), 2 * (16 * 32 + 32 * 4)
    report = fast.optimization
    for rows in (2, 5, 23):
        fast(torch.randn(rows, 16))
    assert (report.flops, report.fused_share) == (30 * per_row, 1)
    fast[2](torch.randn(150, 32))  # A layer that is called by itself runs eagerly.
    assert (report.flops, report.fused_share) == (60 * per_row, 0.5)
