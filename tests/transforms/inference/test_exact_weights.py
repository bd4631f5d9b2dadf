"""An optimized model gives back its exact weights, shares their memory, and follows every write to them."""

import copy
import gc
import io
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, BF16_GRAPH, GRAPH, RECIPES, Net, assert_agrees, cnn, distance, each_recipe, images
from safetensors.torch import load, load_file, save, save_file
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from bf16lab import Recipe, optimize
from bf16lab.core import _torch

pytestmark = pytest.mark.usefixtures("bf16_kernels")
WIDTH = 256
FULL = Recipe(precision="bf16", casting="full")


def mixed():
    """Weights that are merged, transposed, tied to a table, and also read as they are."""

    def forward(m, ids):
        x = m.table(ids)
        x = (m.q(x) * m.k(x)) @ m.plain + m.twice(x) * m.twice.weight.mean(0)
        return F.linear(x * m.gain, m.table.weight)

    layers = {name: nn.Linear(WIDTH, WIDTH) for name in ("q", "k", "twice")}
    parts = {"plain": nn.Parameter(torch.randn(WIDTH, WIDTH) / 16), "gain": torch.rand(WIDTH)}
    return Net(forward, table=nn.Embedding(300, WIDTH), **parts, **layers), torch.randint(300, (2, 5))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


READERS = [
    lambda weight: weight,
    lambda weight: weight.data,
    lambda weight: weight.clone(),
    lambda weight: torch.from_numpy(weight.detach().numpy().copy()),
    lambda weight: torch.tensor(weight.tolist()),
    lambda weight: torch.empty(weight.shape).copy_(weight),
    lambda weight: F.linear(torch.eye(WIDTH), weight).T if weight.ndim == 2 else weight,
    nn.Parameter,
    copy.deepcopy,
    saved_and_loaded,
]


@each_recipe
def test_every_reader_gets_the_exact_weights_after_the_original_is_gone(recipe):
    model, ids = mixed()
    expected = copy.deepcopy(model.state_dict())
    model = optimize(model, ids, recipe)
    gc.collect()
    model(ids)
    for state in (model.state_dict(), load(save(model.state_dict())), copy.deepcopy(model).state_dict()):
        torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=0)
    for name, weight in model.state_dict(keep_vars=True).items():
        for read in READERS:
            assert torch.equal(read(weight), expected[name])


@pytest.mark.parametrize("recipe", [GRAPH, BF16, BF16_GRAPH, FULL], ids=str)
def test_fp64_weights_come_back_whole(recipe):
    model, x = nn.Linear(8, 8, dtype=torch.float64), torch.randn(3, 8, dtype=torch.float64)
    fast = optimize(model, (x,), recipe)
    for each in (fast, saved_and_loaded(fast)):
        assert distance(model(x), each(x)) < 0.02
        assert torch.equal(each.state_dict()["weight"], model.weight)


@each_recipe
def test_the_large_weights_are_shared_until_one_side_writes(recipe):
    model, ids = mixed()
    fast = optimize(model, ids, recipe)
    before = fast(ids)
    for ours, theirs in zip(fast.parameters(), model.parameters(), strict=True):
        assert ours.ndim < 2 or _torch.read_address(ours) == _torch.read_address(theirs)
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    assert torch.equal(fast(ids), before)


def test_writes_to_the_copy_leave_the_original_alone():
    model, ids = mixed()
    expected = copy.deepcopy(model.state_dict())
    for weight in optimize(model, ids, BF16_GRAPH).parameters():
        weight.detach().numpy().fill(0)
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["numpy", "mapped", "shared"])
def test_memory_that_can_be_written_from_elsewhere_is_not_shared(kind, tmp_path):
    model, x = nn.Linear(8, 8), torch.randn(3, 8)
    if kind == "mapped":
        save_file(model.state_dict(), tmp_path / "weights")
        model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    if kind == "shared":
        model.share_memory()
    array = model.weight.detach().numpy()
    fast = optimize(model, (x,), GRAPH)
    expected = model(x)
    array += 1
    assert distance(expected, fast(x)) < 1e-5
    assert np.array_equal(array, model.weight.detach().numpy())


def _through_numpy(weight):
    weight.detach().numpy()[0] += 1


def _new_data(weight):
    weight.data = weight.data * 2


def _through_storage(weight):
    weight.untyped_storage().copy_((weight.detach() * 3).untyped_storage())


def _in_inference_mode(weight):
    with torch.inference_mode():
        weight.mul_(2)


WRITES = [
    lambda weight: weight.data.add_(0.5),
    lambda weight: weight.data[1].zero_(),
    lambda weight: vector_to_parameters(parameters_to_vector([weight]) - 0.3, [weight]),
    lambda weight: torch.neg(weight.data, out=weight.data),
    *(_through_numpy, _new_data, _through_storage, _in_inference_mode),
]


@each_recipe
def test_every_route_to_a_weight_takes_effect(recipe):
    model, x = cnn(), images()
    fast = optimize(model, (x,), recipe)
    for write in WRITES:
        for each in (model, fast):
            write(each.conv2.weight)
            write(each.bn1.running_mean)
        assert_agrees(model, fast, x)


@each_recipe
def test_an_array_that_is_kept_goes_on_reaching_the_weight(recipe):
    model, x = nn.Linear(8, 8), torch.randn(3, 8)
    fast = optimize(model, (x,), recipe)
    arrays = [each.weight.detach().numpy() for each in (model, fast)]
    for _ in range(3):
        assert_agrees(model, fast, x)
        for array in arrays:
            array += 1


def test_reading_the_weights_does_not_rebuild_the_graph():
    fast = optimize(cnn(), (images(),), GRAPH)
    saved_and_loaded(fast.state_dict())
    fast(images())
    assert (fast.optimization.graphs, fast.optimization.graph_calls) == (1, 1)


@each_recipe
@pytest.mark.parametrize("name", ["conv1.weight", "conv2.weight", "bn1.bias", "bn2.running_var"])
def test_nan_in_a_weight_reaches_the_output(recipe, name):
    model, x = cnn(), images()
    fast = optimize(model, (x,), recipe)
    fast.state_dict()[name].view(-1)[0] = torch.nan
    assert fast(x).isnan().all()


def test_a_write_through_a_view_of_a_fully_cast_buffer_reaches_the_buffer():
    def forward(m, x):
        m.history[0].add_(1)
        return m.layer(x) + m.history[0]

    model, x = Net(forward, layer=nn.Linear(4, 4), history=torch.tensor([0.0, 0.1234567])), torch.randn(2, 4)
    fast = optimize(model, (x,), FULL)
    for _ in range(3):
        assert_agrees(model, fast, x)
    assert torch.equal(fast.history, model.history)


@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if recipe.casting == "full"], ids=str)
def test_a_tied_weight_stays_one_weight_beside_a_kept_module(recipe):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    fast = optimize(model, (torch.randn(2, 8),), Recipe(**vars(recipe) | {"keep_fp32": "1"}))
    assert fast[0].weight is fast[1].weight


@pytest.mark.parametrize("name", ["optimized-0.3.0.pt", "optimized-1.pt"])
def test_saved_models_of_every_format_load(name):
    saved = torch.load(Path(__file__).parents[2] / "saved" / name, weights_only=False)
    labels = [fast.optimization.recipe.label for fast in saved["models"]]
    assert [label.split()[0] for label in labels] == ["bf16", "bf16", "fp32"]
    for fast in saved["models"]:
        assert distance(saved["output"], fast(saved["input"])) < 0.02
        torch.testing.assert_close(dict(fast.state_dict()), dict(saved["weights"]), rtol=0, atol=0)
        assert fast.optimization.graph_calls == (fast.optimization.recipe.fusion == "graph")


def test_a_saved_model_names_one_function_of_the_package():
    fast = optimize(nn.Sequential(nn.Linear(4, 4)), (torch.zeros(2, 4),), BF16_GRAPH)
    assert re.findall(rb"bf16lab[\w.]*\n\w+", pickle.dumps(fast, 2)) == [b"bf16lab\nrestore_optimized"]
