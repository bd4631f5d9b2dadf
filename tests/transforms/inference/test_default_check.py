"""The default recipe's check rests on inputs that exercise the model, and on every kind of output."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from helpers import BF16, GRAPH, Net, assert_agrees, each_recipe, mlp
from torch import nn

from bf16lab import hardware, metrics, optimize
from bf16lab.transforms.graph.passes import PASSES

HARD = torch.tensor([[2021.0, 2019.0], [1.0, 1.0]])


@pytest.fixture(autouse=True)
def _as_if_bf16_were_native(monkeypatch, bf16_kernels):
    monkeypatch.setattr(hardware, "support", lambda *_: "native")


def subtracting(forward=lambda m, x: m.layer(x)):
    """BF16 rounds 2021 and 2019 to one number, so their difference is lost."""
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, -1.0]])
    return Net(forward, layer=layer)


@pytest.mark.parametrize("example", [torch.zeros(2, 2), torch.ones(2, 2), torch.full((2, 2), 0.5)])
@pytest.mark.parametrize("copied", [False, True])
def test_a_constant_example_leaves_the_check_to_real_calls(example, copied):
    model = subtracting()
    fast = optimize(model, (example,))
    fast = copy.deepcopy(fast) if copied else fast
    for _ in range(100):
        fast(example)
    assert fast.optimization.recipe.precision == "bf16"
    assert torch.equal(fast(HARD), model(HARD))
    assert fast.optimization.recipe.precision == "fp32"
    assert "now runs in FP32" in repr(fast.optimization)
    assert (fast.optimization.graph_calls, fast.optimization.eager_calls) == (101, 0)


def test_one_constant_input_among_others_is_enough_for_doubt():
    model = subtracting(lambda m, x, noise: m.layer(x) + noise)
    fast = optimize(model, (torch.zeros(2, 2), torch.randn(2, 1)))
    assert_agrees(model, fast, HARD, torch.randn(2, 1))


def test_a_sound_model_stays_in_bf16_and_its_state_advances_once_a_call():
    def forward(m, x):
        m.calls += 1
        return m.layer(x) * m.calls

    model = Net(forward, layer=mlp(), calls=0)
    fast = optimize(model, (torch.zeros(8, 16),))
    for _ in range(5):
        assert_agrees(model, fast, torch.randn(8, 16))
    assert (fast.optimization.recipe.precision, fast.calls, fast.forward.check.due) == ("bf16", 5, 0)


def test_new_weights_are_held_to_the_budget_too():
    model = subtracting()
    benign = copy.deepcopy(model)
    benign.layer.weight.data.abs_()
    fast = optimize(benign, (HARD,))
    assert fast.optimization.recipe.precision == "bf16"
    fast.load_state_dict(model.state_dict())
    assert torch.equal(fast(HARD), model(HARD))


def test_an_explicit_recipe_is_still_obeyed():
    assert optimize(subtracting(), (torch.zeros(2, 2),), BF16)(HARD)[0] != 2


def test_a_wrong_rewrite_that_zeros_hide_is_caught_on_the_first_real_call(monkeypatch):
    def negate(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.neg.default

    monkeypatch.setitem(PASSES, "share_repeats", negate)
    model = subtracting(lambda m, x: m.layer(x).sin())
    fast = optimize(model, (torch.zeros(2, 2),), GRAPH)
    assert_agrees(model, fast, HARD)
    assert "another result" in repr(fast.optimization)


@pytest.mark.parametrize(
    "present",
    [
        lambda y: y.tolist(),
        lambda y: y.float().numpy(),
        lambda y: {"score": y[0].item(), "rows": 2},
        lambda y: [{"label": "high" if value > 1 else "low"} for value in y],
        lambda y: int(y[0]),
        lambda y: dataclasses.make_dataclass("Result", ["value"], slots=True)(float(y[0])),
    ],
)
def test_outputs_that_are_not_tensors_are_checked(present):
    model = subtracting(lambda m, x: present(m.layer(x)[:, 0]))
    with torch.no_grad():
        assert repr(optimize(model, (HARD,))(HARD)) == repr(model(HARD))


def test_the_error_of_plain_values():
    assert metrics.worst_error([3.0, 4.0], [3.0, 5.0]) == pytest.approx(0.2)
    assert metrics.worst_error(np.array([3.0, 4.0]), np.array([3.0, 5.0])) == pytest.approx(0.2)
    assert metrics.worst_error(["cat", "dog"], ["cat", "cow"]) == 0.5
    assert metrics.worst_error({"a": None, "b": "text"}, {"a": None, "b": "text"}) == 0


def _assigned(x, to, values):
    x = x.clone()
    x[to] = values
    return x


@each_recipe
@pytest.mark.parametrize(
    "write",
    [
        lambda x, to, values: torch.zeros(x.shape).index_add_(0, to, values),
        lambda x, to, values: x.clone().index_put_((to,), values, accumulate=True),
        lambda x, to, values: x.index_copy(0, to, values),
        lambda x, to, values: torch.zeros(x.shape).scatter_add_(0, to[:, None].expand_as(x), values),
        lambda x, to, values: values.scatter_reduce(0, to[:, None].expand_as(x), x, "amax"),
        lambda x, to, values: x.masked_scatter(to[:, None] > 2, values),
        lambda x, to, values: torch.lerp(x, values, 0.5),
        _assigned,
    ],
)
def test_writes_that_mix_dtypes_work(write, recipe):
    model = Net(lambda m, x, to: write(x, to, m.layer(x)), layer=nn.Linear(8, 8))
    call = torch.randn(6, 8), torch.randperm(6)
    assert_agrees(model, optimize(model, call, recipe), *call)


def test_new_weights_are_checked_in_a_model_that_runs_eagerly():
    model = subtracting(lambda m, x: m.layer(x + m.shift) if x.sum() < 1e9 else x)
    model.shift, x = nn.Parameter(torch.zeros(())), torch.tensor([[3.0, 1.0], [0.0, 1.0]])
    fast = optimize(model, (x,))
    assert_agrees(model, fast, x)
    assert fast.optimization.recipe.precision == "bf16"
    for each in (model, fast):
        each.shift.data.fill_(2018)
    assert torch.equal(fast(x), model(x))


def test_a_part_that_is_called_by_itself_is_checked():
    model = subtracting()
    assert torch.equal(optimize(model, (torch.randn(9, 2),)).layer(HARD), model.layer(HARD))
