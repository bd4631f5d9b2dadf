"""Kinds of model that break tools like this one, through `optimize` and `compare`, at each fusion level.

Compiled recipes trace with Dynamo and run eagerly. BF16LAB_BACKEND=inductor compiles them for real.
"""

import copy
import math
import os
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, distance, images, mlp
from torch import nn

from bf16lab import Recipe, Workload, compare, optimize
from bf16lab.core import trees

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
LEVELS = [
    *({"fusion": name} for name in ("none", "fold", "graph")),
    {"fusion": "compile", "backend": os.environ.get("BF16LAB_BACKEND", "eager")},
]
QUICK = {"time_limit": 0.01, "tables": ["errors"]}
CASES = {}


def case(tolerance=0.03, **fields):
    """Register a function that returns a model and its inputs. `fields` change the BF16 recipe."""
    return lambda make: CASES.update({make.__name__: (make, tolerance, fields)})


def each_level(**fields):
    return [Recipe(**{"precision": "bf16", "layout": "channels_last", **fields, **level}) for level in LEVELS]


@case(keep_fp32="rope")
def rotary_positions():
    rope = Net(lambda _, p: (p[:, None] @ torch.logspace(0, -3, 16)[None]).sin())
    return Net(lambda m, p: m.layer(m.rope(p)), rope=rope, layer=mlp()), torch.arange(65530.0, 65536.0)


@case(casting="full", keep_fp32="positions")
def positions_in_a_buffers_dtype():
    positions = Net(
        lambda m, x: (torch.arange(250, 266, dtype=m.rate.dtype) * m.rate).sin() + x, rate=torch.tensor(1.001)
    )
    return Net(lambda m, x: m.layer(m.positions(x)), positions=positions, layer=mlp()), torch.randn(3, 16)


@case()
def a_timestep_and_integer_ids():
    model = Net(lambda m, t, ids: m.layer(t.sin() + m.table(ids)), table=nn.Embedding(2000, 16), layer=mlp())
    return model, (torch.full((2, 16), 998.39), torch.tensor([1001, 1999]))


@case(casting="full")
def a_huge_running_variance():
    model = Net(lambda m, x: m.norm(m.conv(x)), conv=nn.Conv2d(3, 4, 1), norm=nn.BatchNorm2d(4))
    model.norm.running_var.fill_(1e5)
    return model, images() * 300


@case()
def a_conv_called_twice_and_skipped_over():
    def forward(m, x):
        y = m.conv(x)
        return m.norm(m.conv(y)) + m.norm(y) + y

    return Net(forward, conv=nn.Conv2d(3, 3, 1), norm=nn.BatchNorm2d(3)), images()


@case()
def grouped_and_transposed_convs_and_a_norm_without_statistics():
    layers = [
        nn.Conv2d(3, 6, 3, groups=3),
        nn.BatchNorm2d(6),
        nn.ConvTranspose2d(6, 4, 3, groups=2),
        nn.BatchNorm2d(4),
    ]
    layers += [nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False)]
    return Net(lambda m, x: m.layers(x), layers=nn.Sequential(*layers)), images()


@case()
def in_place_writes_to_what_is_read_later():
    def forward(m, x):
        y = m.a(x)
        z = m.b(y).add_(y).relu_()
        return z * y, y.relu_()

    return Net(forward, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(4, 4, 1)), images()


@case()
def a_branch_on_a_value():
    return Net(lambda m, x: m.a(x) if x.sum() > 0 else m.b(x), a=mlp(), b=mlp()), torch.rand(3, 16)


@case()
def views_after_convs_of_two_ranks():
    def forward(m, x):
        return m.deep(m.flat(x).view(len(x), 2, 2, 8, 8)).view(len(x), -1)

    return Net(forward, flat=nn.Conv2d(3, 4, 1), deep=nn.Conv3d(2, 3, 1)), images()


@case(keep_fp32="b")
def tied_weights_with_one_user_kept():
    model = Net(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    model.b.weight = model.a.weight
    return model, torch.randn(3, 16)


@case()
def weight_norms():
    layers = nn.utils.weight_norm(nn.Linear(16, 8)), nn.utils.parametrizations.weight_norm(nn.Linear(8, 4))
    return nn.Sequential(*layers).eval(), torch.randn(3, 16)


@dataclass
class Answer:
    logits: torch.Tensor
    extra: dict


@case()
def structured_outputs():
    return Net(
        lambda m, x: Answer(y := m.layer(x), {"none": None, "n": 3, "y": [y * 2]}), layer=mlp()
    ), torch.randn(3, 16)


@case()
def a_write_to_the_input():
    return Net(lambda m, x: m.layer(x.mul_(2)), layer=mlp()), torch.randn(3, 16)


@case()
def the_encoders_fast_path():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)


@case()
def an_lstm_and_an_fft():
    model = Net(lambda m, x: torch.fft.rfft(m.head(m.lstm(x)[0])).abs(), lstm=nn.LSTM(16, 16), head=mlp())
    return model, torch.randn(5, 2, 16)


@case()
def a_frozen_norm_under_a_training_parent():
    model = Net(lambda m, x: m.norm(m.conv(x)), conv=nn.Conv2d(3, 4, 1), norm=nn.BatchNorm2d(4)).train()
    model.norm.eval()
    return model, images()


@case()
def a_model_in_bf16():
    return mlp().bfloat16(), torch.randn(3, 16).bfloat16()


def tensors(output):
    return list(trees.named_tensors(output).values())


@pytest.mark.parametrize("name", CASES)
def test_the_model_works(name):
    make, tolerance, fields = CASES[name]
    model, args = make()
    args, recipes = args if isinstance(args, tuple) else (args,), each_level(**fields)
    before = copy.deepcopy((model.state_dict(), args, [module.training for module in model.modules()]))
    negated = tuple(-x if x.is_floating_point() else x for x in args)
    for recipe in recipes:
        fast = optimize(model, args, recipe)
        for given in (args, negated):
            with torch.no_grad():
                expected, actual = (one(*copy.deepcopy(given)) for one in (model, fast))
            assert list(map(type, trees.parts(actual))) == list(map(type, trees.parts(expected)))
            for wanted, found in zip(tensors(expected), tensors(actual), strict=True):
                assert found.dtype == wanted.dtype
                assert distance(wanted, found) < tolerance, recipe
    study = compare(Workload(model, args), recipes, time_limit=0.01)
    assert list(study.summary["status"]) == ["ok"] * 5, study
    assert study.summary["error"].between(0, tolerance).all()
    assert set(study.ops["recipe"]) == set(study.labels), study
    assert set(study.errors["recipe"]) == set(study.labels[1:]), study
    torch.testing.assert_close(
        before, (model.state_dict(), args, [m.training for m in model.modules()]), rtol=0, atol=0
    )


def test_an_overflow_is_named_though_the_output_is_finite():
    model = Net(lambda m, x: m.norm(m.big(x)).nan_to_num(), big=nn.Linear(4, 4), norm=nn.LayerNorm(4))
    model.big.bias.data[0] = 7e4
    study = compare(Workload(model, torch.randn(3, 4)), each_level(precision="fp16"), **QUICK)
    assert study.outputs["nonfinite"].sum() == 0
    assert study.errors[study.errors["first_nonfinite"]]["module"].tolist() == ["big"] * 3


def test_a_mask_of_the_least_fp32_number_fails_by_name_or_is_right():
    mask = Net(lambda _, y: y.masked_fill(torch.eye(3, 4) > 0, torch.finfo(torch.float32).min).softmax(-1))
    model = Net(lambda m, x: m.mask(m.layer(x)), layer=mlp(), mask=mask)
    summary = compare(Workload(model, torch.randn(3, 16)), each_level(), **QUICK).summary
    assert "Raised in mask" in summary["notes"][1]
    assert ((summary["error"] < 0.02) | summary["notes"].str.contains("Raised in mask")).all(), summary[
        "notes"
    ].tolist()


def test_ties_and_changed_shapes_are_shown():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.eye_(layer.weight)
    x = torch.tensor([[1.0, 1.001]])
    outputs = compare(Workload(layer, x), each_level(), **QUICK).outputs.iloc[1:]
    assert (outputs["top1"] == 1).all()
    assert (outputs["relative"] < 1e-3).all()
    model = Net(lambda m, x: x[m.layer(x) > 1], layer=layer)
    summary = compare(Workload(model, x), each_level(), **QUICK).summary.iloc[1:]
    assert (summary["error"] == math.inf).all()
    assert summary["notes"].str.contains("Mismatch").all()


def test_dropout_and_state_are_not_blamed_on_bf16():
    def forward(m, x):
        m.calls.add_(1)
        return F.dropout(m.layer(x), 0.5) + m.calls * 1e-4

    study = compare(
        Workload(Net(forward, layer=mlp(), calls=torch.zeros(())), torch.randn(30, 16)), each_level(), **QUICK
    )
    assert set(study.summary["status"]) == {"ok"}
    assert study.workload.noise > 0.5
    assert "Two FP32 runs differ" in study.summary["notes"][0]


def test_lazy_modules_and_keyword_only_inputs():
    model = Net(lambda m, *, x: m.layer(x), layer=nn.LazyLinear(4))
    study = compare(Workload(model, kwargs={"x": torch.randn(3, 16)}), each_level(), **QUICK)
    assert study.summary["error"].max() < 0.02
    assert set(study.summary["status"]) == {"ok"}
    assert model.layer.has_uninitialized_params()


def test_nine_compiled_variants_are_each_compiled():
    recipes = [replace(each_level()[-1], keep_fp32=str(index)) for index in range(9)]
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(9))).eval()
    summary = compare(Workload(model, torch.randn(3, 4)), recipes, time_limit=0.01, tables=()).summary
    assert set(summary["status"]) == {"ok"}
    assert [note for note in summary["notes"] if "compile" in note or "eager" in note] == []


def test_a_model_that_dynamo_gives_up_on_does_not_spoil_the_next():
    branch, x = Net(lambda m, x: x * 2 if x.sum() > 0 else x), torch.randn(3, 4)
    for middle in (branch, nn.ReLU()):
        fast = optimize(nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 4)), (x,), Recipe(**LEVELS[-1]))
    assert (fast.optimization.graphs, fast.optimization.notes) == (1, [])


def test_one_small_graph_is_not_reported_as_the_whole_model():
    model = nn.Sequential(nn.Linear(4, 4), Net(lambda m, x: x if x.sum() < 1e9 else -x), nn.Linear(4, 4))
    (note,) = optimize(model, (torch.randn(3, 4),), Recipe(**LEVELS[-1])).optimization.notes
    assert "runs eagerly" in note
