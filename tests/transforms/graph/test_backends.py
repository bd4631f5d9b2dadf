"""The seam between the graph and the kernels."""

import pytest
import torch
from helpers import BF16_GRAPH, GRAPH, assert_agrees, cnn, dispatched, images

from bf16lab import optimize
from bf16lab.transforms.graph import building
from bf16lab.transforms.graph.backends.cuda import Cuda
from bf16lab.transforms.graph.program import step_through
from bf16lab.transforms.inference.assembly import regions_of


@pytest.mark.parametrize("recipe", [GRAPH, BF16_GRAPH], ids=str)
def test_the_cuda_back_end_uses_stock_kernels_alone(recipe, monkeypatch):
    monkeypatch.setattr(Cuda, "serves", lambda *_: True)
    monkeypatch.setattr(building, "BACKENDS", [Cuda()])
    model, x = cnn(), images()
    fast = optimize(model, (x,), type(recipe)(**vars(recipe) | {"skip_passes": "cuda_graph"}))
    assert_agrees(model, fast, x)
    assert set(fast.optimization.counts) == {"fold_batch_norm", "channels_last"}
    assert not dispatched(fast, x).named("mkldnn")
    assert (fast.optimization.eager_calls, fast.optimization.left) == (0, [])


def test_a_program_gives_the_same_step_by_step():
    fast, x = optimize(cnn(), (images(),), GRAPH), images()
    (region,) = regions_of(fast).attached
    program = region.graphs.entries[0].built.lowered.program
    (result,) = step_through(program, [x], lambda step, values: step.run(values.__getitem__))
    assert torch.equal(result, fast(x))
    assert {"conv1", "conv2", "head"} <= {step.module for step in program.steps}
