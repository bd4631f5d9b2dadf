"""Small models, and a way to run their programs with guard pages around every buffer."""

import copy
from dataclasses import replace

import pytest
import torch
from guard_pages import guard_allocations, guarded, guarded_empty
from torch import nn

from bf16lab import Recipe, optimize
from bf16lab.transforms.graph.backends.generated.binding import Layout
from bf16lab.transforms.graph.backends.generated.program import Home, TorchStep
from bf16lab.transforms.graph.backends.generated.runner import Runner
from bf16lab.transforms.inference.assembly import regions_of


class Function(nn.Module):
    """`function(self, *inputs)`, with layers and parameters by name."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def generated(model, inputs, precision="fp32", **options):
    fast = optimize(
        model,
        inputs,
        Recipe(precision=precision, layout="channels_last", fusion="graph", kernels="generated", **options),
    )
    assert fast.optimization.graphs == 1, fast.optimization
    return fast


def runners(fast):
    (region,) = regions_of(fast).attached
    return [entry.built.lowered.run for entry in region.graphs.entries]


def titles(fast):
    """What each step of the newest program does."""
    return ["+".join(step.origin.operations) for step in runners(fast)[-1].program.steps]


def in_pytorch(fast):
    steps = runners(fast)[-1].program.steps
    return [step.origin.operations[0] for step in steps if isinstance(step, TorchStep)]


def in_fp64(model, inputs):
    with torch.no_grad():
        return copy.deepcopy(model).double()(*(x.double() if x.is_floating_point() else x for x in inputs))


def assert_near(actual, expected, tolerance):
    """By relative error, for each of several outputs."""
    actual, expected = ([part] if isinstance(part, torch.Tensor) else part for part in (actual, expected))
    for index, (result, exact) in enumerate(zip(actual, expected, strict=True)):
        assert result.shape == exact.shape, index
        assert (result.double() - exact.double()).norm() <= tolerance * exact.double().norm(), index


def run_guarded(fast, inputs, at_end=True):
    """The newest program's outputs, with each buffer in memory of its own that starts out as NaN."""
    program = runners(fast)[-1].program
    buffers = {
        name: replace(buffer, home=Home.FRESH) if buffer.home is Home.ARENA else buffer
        for name, buffer in program.buffers.items()
    }
    constants = {
        name: guarded(value, at_end) if name in buffers else value
        for name, value in program.constants.items()
    }
    conform = Layout.conform
    # A fully cast model gets its inputs in BF16.
    rounded = [name in buffers and buffers[name].dtype == "bf16" for name in program.inputs]
    inputs = [x.bfloat16() if low else x for x, low in zip(inputs, rounded, strict=True)]
    with pytest.MonkeyPatch.context() as patch:
        guard_allocations(patch, at_end)
        patch.setattr(
            Layout, "allocate", lambda self: guarded_empty(self.shape, self.strides, self.dtype, at_end)
        )
        patch.setattr(Layout, "conform", lambda self, tensor: self.allocate().copy_(conform(self, tensor)))
        return Runner(replace(program, buffers=buffers, constants=constants))(*inputs)
