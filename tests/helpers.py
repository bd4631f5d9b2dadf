"""Small models and independent checks that the tests share."""

import copy
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bf16lab import Recipe
from bf16lab.core import _onednn
from bf16lab.kernels.launch import Workspace

GRAPH = Recipe(layout="channels_last", fusion="graph")
BF16 = Recipe(precision="bf16")
BF16_GRAPH = Recipe(precision="bf16", layout="channels_last", fusion="graph")
ONEDNN = Recipe(layout="channels_last", fusion="graph", kernels="onednn")
BF16_ONEDNN = Recipe(precision="bf16", layout="channels_last", fusion="graph", kernels="onednn")
#: Each casting, and each fusion level but `compile`, which is slow.
RECIPES = [
    GRAPH,
    Recipe(layout="channels_last"),
    BF16,
    Recipe(precision="bf16", casting="autocast"),
    Recipe(precision="bf16", casting="full", layout="channels_last"),
    Recipe(precision="bf16", fusion="fold"),
    BF16_GRAPH,
    BF16_ONEDNN,
    Recipe(precision="bf16", casting="full", layout="channels_last", fusion="graph"),
    Recipe(precision="bf16", casting="autocast", fusion="graph"),
]
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.label)
needs_onednn = pytest.mark.skipif(
    _onednn.why_unavailable(torch.device("cpu"), torch.float32) is not None,
    reason="needs oneDNN's x86 operators",
)


def eventually(condition, seconds=60):
    """Whether the condition comes true within the time."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(model)


class Net(nn.Module):
    """A module from a function of (self, *inputs) and named parts. Its batch norms are not the identity."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                    if tensor is not None:
                        tensor.data.uniform_(0.5, 1.5)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def cnn():
    def forward(m, x):
        x = m.act(m.bn1(m.conv1(x)))
        y = m.bn2(m.conv2(x))
        y += x
        return m.head(torch.relu(y).mean((2, 3)))

    convs = {"conv1": nn.Conv2d(3, 8, 3, padding=1), "conv2": nn.Conv2d(8, 8, 3, padding=1, bias=False)}
    return Net(
        forward, **convs, bn1=nn.BatchNorm2d(8), bn2=nn.BatchNorm2d(8), act=nn.ReLU(), head=nn.Linear(8, 5)
    )


def images(batch=2, size=8):
    return torch.randn(batch, 3, size, size)


def mlp(width=16):
    return nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, 4)).eval()


def distance(expected, actual):
    return float(
        (actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm()
    )


def assert_agrees(model, fast, *args, **kwargs):
    """Same structure, dtypes and shapes as the original, and values as close as the precision allows."""
    with torch.no_grad():
        expected = model(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    actual = fast(*args, **kwargs)
    assert type(actual) is type(expected)
    tolerance = 2e-5 if fast.optimization.recipe.precision == "fp32" else 0.04
    for before, after in zip(tree_leaves(expected), tree_leaves(actual), strict=True):
        if isinstance(before, torch.Tensor):
            assert (after.dtype, after.shape) == (before.dtype, before.shape)
            assert (
                distance(before, after) < tolerance
                if before.is_floating_point()
                else torch.equal(before, after)
            )
    return actual


class Dispatched(TorchDispatchMode):
    """Records what really reaches PyTorch's kernels, or generated ones."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __enter__(self):
        """Generated products count as linears, each with an empty tensor of the dtype that it multiplies in."""
        run = Workspace.run

        def recorded(workspace, schedule, first, end):
            for entry in schedule.library.entries[first:end]:
                if entry.kernel.flops != 0:
                    dtype = torch.bfloat16 if entry.kernel.primitive.low else torch.float32
                    self.calls.append(("generated linear", [torch.empty(0, dtype=dtype)]))
            run(workspace, schedule, first, end)

        self.patch = mock.patch.object(Workspace, "run", recorded)
        self.patch.start()
        return super().__enter__()

    def __exit__(self, *details):
        self.patch.stop()
        return super().__exit__(*details)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((str(func), [arg for arg in args if isinstance(arg, torch.Tensor)]))
        return func(*args, **(kwargs or {}))

    def named(self, *words):
        return [tensors for name, tensors in self.calls if any(word in name for word in words)]

    @property
    def matmul_dtypes(self):
        return [tensors[0].dtype for tensors in self.named("mm.", "linear", "convolution")]


def dispatched(function, *args, **kwargs):
    with Dispatched() as log:
        function(*args, **kwargs)
    return log
