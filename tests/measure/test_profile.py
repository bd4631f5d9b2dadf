"""`study.ops` and `study.conversions`, against FLOP counts and oneDNN's own log."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch
from helpers import BF16, GRAPH, Net, cnn, images, mlp, needs_onednn
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from bf16lab import Recipe, Workload, compare, optimize
from bf16lab.hardware import onednn_log
from bf16lab.measure import memory
from bf16lab.measure.profile import profile

AUTOCAST = Recipe(precision="bf16", casting="autocast")


@pytest.fixture(scope="module")
def study():
    return compare(Workload(cnn(), images(4, 16)), [AUTOCAST, BF16, GRAPH], tables=["ops"], time_limit=0.05)


def profiled(model, x, recipe):
    fast = optimize(model, (x,), recipe)
    return profile(fast, lambda: fast(x), 2)


def test_ops_name_their_module_shape_and_dtype(study):
    ops = study.ops.set_index(["recipe", "module", "op"]).sort_index()
    assert ops.loc[("fp32", "conv1", "conv2d"), ["shapes", "dtype", "calls"]].tolist() == [
        "4x3x16x16, 8x3x3x3, 8",
        "fp32",
        1,
    ]
    assert ops.loc[("bf16 autocast", "conv1", "conv2d"), "dtype"] == "bf16"
    assert set(study.ops["phase"]) == {"forward"}


@pytest.mark.parametrize("recipe", [Recipe(), AUTOCAST, GRAPH], ids=lambda recipe: recipe.label)
def test_flops_match_torchs_counter(recipe):
    def forward(m, x):
        y = m.up(m.cnn.conv2(z := m.grouped(x)) + z).flatten(2)
        return m.head(y @ y.transpose(1, 2))

    grouped = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, stride=2, padding=2, dilation=2, groups=4))
    model, x = (
        Net(forward, cnn=cnn(), grouped=grouped, up=nn.ConvTranspose2d(8, 4, 2, 2), head=nn.Linear(4, 3)),
        images(2, 9),
    )
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert sum(row["flops"] for row in profiled(model, x, recipe)["ops"]) == counter.get_total_flops()


@needs_onednn
def test_a_fused_op_stands_against_those_it_replaced(study):
    table = study.line_up(Recipe(), GRAPH)
    eager = study.ops.query("recipe == 'fp32' and module in ('conv1', 'bn1', 'act')")["self_ms"].sum()
    assert table.loc["conv1 + bn1 + act", "fp32"] == pytest.approx(eager)
    assert "conv+add+relu" in set(study.ops.query("module == 'conv2'")["op"])
    totals = study.ops.groupby("recipe")["self_ms"].sum()
    for by in ("module", "kind"):
        assert study.line_up(by=by).sum().to_dict() == pytest.approx(totals.to_dict())


def test_casts_are_counted_once_and_weights_told_from_activations():
    # The input has the very shape of the first weight.
    rows = profiled(mlp(), torch.randn(32, 16), AUTOCAST)["conversions"]
    counts = Counter()
    for row in (row for row in rows if row["kind"] == "cast"):
        counts[row["module"], row["tensor"], row["target"][:4]] += row["count"]
    assert counts == {
        ("0", "weight", "bf16"): 2,
        ("0", "activation", "bf16"): 1,
        ("2", "weight", "bf16"): 2,
        ("", "activation", "fp32"): 1,
    }
    assert sum(row["bytes"] for row in rows if row["module"] == "2" and row["kind"] == "cast") == 2 * (
        4 * 32 + 4
    )


def test_a_fall_out_of_channels_last_is_placed():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(288, 2)).eval()
    table = compare(Workload(model, images()), [Recipe(layout="channels_last")], time_limit=0.05).conversions
    exits = table.query("channels_last == 'leaves' and recipe != 'fp32'")
    assert exits[["module", "source_tag", "target"]].values.tolist() == [["1", "acdb", "fp32 contiguous"]]


@needs_onednn
def test_reorder_counts_equal_onednns_own_log(study, capfd):
    script = (
        "import helpers, os, torch; m = helpers.cnn(); x = helpers.images(4, 16)\nwith torch.no_grad(): m(x)"
    )
    environment = os.environ | {"ONEDNN_VERBOSE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    log = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    ).stdout
    reorders = study.conversions.query("kind == 'reorder'")
    assert reorders.query("recipe == 'fp32'")["count"].sum() == log.count(",exec,cpu,reorder,") > 0
    weights = reorders.query("tensor == 'weight'")
    assert list(weights.query("recipe == 'fp32'")["module"]) == ["conv1", "conv2"]
    assert GRAPH.label not in set(weights["recipe"])
    profiled(cnn(), images(), Recipe())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("tag", "words"),
    [
        ("abcd", "contiguous"),
        ("acdb", "channels_last"),
        ("acdeb", "channels_last"),
        ("ba", "transposed"),
        ("ABcd8b8a", "blocked"),
        ("acbd", "permuted"),
    ],
)
def test_layout_words(tag, words):
    assert onednn_log.layout_in_words(tag) == words


def test_an_interrupt_leaves_no_profiler_and_no_taps():
    x = images()
    fast = optimize(cnn(), (x,), Recipe())
    before = [dict(vars(module)) for module in fast.modules()], fast.forward.inner

    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        profile(fast, interrupted, 1)
    assert ([dict(vars(module)) for module in fast.modules()], fast.forward.inner) == before
    assert not torch.autograd._profiler_enabled()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.long
def test_compiled_kernels_have_readable_names():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)).eval(), torch.randn(8, 16)
    fast = optimize(model, (x,), Recipe(fusion="compile"))
    torch.testing.assert_close(fast(x), model(x))
    names = {row["op"] for row in profile(fast, lambda: fast(x), 1)["ops"]}
    assert any(name.startswith("fused") and name.endswith("layer_norm") for name in names)


def test_the_trace_nests_ops_in_their_modules(study, tmp_path):
    events = json.loads(study.export_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["ph"] == "M"] == study.labels
    module, op = (
        next(e for e in events if e["name"] == name and e["pid"] == 1) for name in ("conv1", "conv2d")
    )
    assert module["ts"] <= op["ts"] <= op["ts"] + op["dur"] <= module["ts"] + module["dur"]


def test_memory_counts_every_form_of_the_weights_and_the_peak_of_a_call():
    model, x = nn.Linear(1024, 1024, bias=False), torch.randn(1, 1024)
    recipes = [Recipe(), BF16, Recipe(precision="bf16", casting="full"), AUTOCAST]
    assert [memory.held_bytes(optimize(model, (x,), recipe)) / 2**20 for recipe in recipes] == [4, 6, 6, 4]
    assert memory.transient_bytes(lambda: x.neg().neg().neg(), x.device) == 2 * x.nbytes
