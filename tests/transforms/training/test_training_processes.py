"""Training in several processes, and in one whose OpenMP starts fewer threads than it is asked for.

Each test runs this file as a program.
"""

import copy
import os
import subprocess
import sys
from contextlib import ExitStack
from datetime import timedelta

import pytest
import torch
from helpers import Net, distance
from torch import distributed, nn, optim
from torch.nn.parallel import DistributedDataParallel

from bf16lab import Recipe, enable_auto_mixed_precision, optimize_training

MASTER = Recipe(precision="bf16", layout="channels_last")
SPLIT = Recipe(precision="bf16", layout="channels_last", update="split")
FP16 = Recipe(precision="fp16", layout="channels_last")


def run(function, each_process, **environment):
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with ExitStack() as stack:
        processes = []
        for arguments in each_process:
            command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
            process = subprocess.Popen(
                command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            errors = process.communicate(timeout=180)[1]
            assert process.returncode == 0, errors


def converted(model, recipe, optimizer):
    enable_auto_mixed_precision(torch.bfloat16 if recipe == "switch" else None)
    return model if recipe == "switch" else optimize_training(model, optimizer, recipe)[0]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def one_rank(rank, store):
    rank = int(rank)
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    settings = [
        {},
        {"find_unused_parameters": True},
        {"static_graph": True},
        {"gradient_as_bucket_view": True},
    ]
    for recipe in (MASTER, SPLIT, FP16, "switch"):
        for options in settings:
            for wrap_first in (False, True):
                train_two_ways(rank, recipe, options, wrap_first)
    distributed.destroy_process_group()


def train_two_ways(rank, recipe, options, wrap_first):
    """Half of each batch on this rank, against the whole batch in FP64. The loss underflows in FP16."""

    def build(seed):
        torch.manual_seed(seed)
        parts = {"conv": nn.Conv2d(3, 4, 3), "head": nn.Linear(16, 2)}
        if options.keys() & {"find_unused_parameters", "static_graph"}:
            parts["unused"] = nn.Linear(2, 2)
        return Net(lambda m, x: m.head(m.conv(x).tanh().view(len(x), -1)), **parts).train()

    def train(model, optimizer, batches):
        for x in batches:
            optimizer.zero_grad()
            (model(x) - 1).square().mean().mul(1e-8).backward()
            optimizer.step()
        return flat(model.parameters()) - start

    enable_auto_mixed_precision(None)
    exact, batches = build(0).double(), torch.randn(3, 8, 3, 4, 4)
    start = flat(exact.parameters())
    expected = train(exact, optim.SGD(exact.parameters(), 1e7), batches.double())
    model = build(rank)  # The wrapper sends rank 0's weights.
    optimizer = optim.SGD(model.parameters(), 1e7)
    if wrap_first:
        model = converted(DistributedDataParallel(model, **options), recipe, optimizer)
    else:
        converted(model, recipe, optimizer)(batches[0])
        model = DistributedDataParallel(model, **options)
    actual = train(model, optimizer, batches[:, rank::2])
    assert distance(expected, actual) < 0.02, (recipe, options, wrap_first)
    both = [torch.empty_like(actual) for _ in range(2)]
    distributed.all_gather(both, actual)
    assert torch.equal(*both)


@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
def test_distributed_data_parallel(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run(
        one_rank,
        [(rank, tmp_path / "store") for rank in (0, 1)],
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME=loopback,
    )


def train_in_a_fork():
    for recipe in (MASTER, SPLIT, Recipe(precision="bf16", update="plain")):
        model, x = nn.Linear(8, 8), torch.randn(4, 8)
        optimizer = optim.SGD(model.parameters(), 1.0)
        before = converted(model, recipe, optimizer)(x)
        model.share_memory()
        model(x)
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        child = torch.multiprocessing.get_context("fork").Process(target=optimizer.step, daemon=True)
        child.start()
        child.join(60)
        assert distance(before - x.sum(1, keepdim=True) - 1, model(x)) < 0.02


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_steps_of_another_process_reach_shared_weights():
    run(train_in_a_fork, [()], OMP_NUM_THREADS="1")


def train_on_four_threads():
    def results(model, x):
        """The output, a gradient from inside the model, and a first and a second derivative."""
        seen = []
        model[2].register_forward_hook(lambda *call: seen.append(call[2]))
        output = model(x.requires_grad_())
        inner = torch.autograd.grad(seen[0].to(x.dtype).square().sum(), model[0].weight, retain_graph=True)
        slopes = torch.autograd.grad(output.square().sum(), [x, *model.parameters()], create_graph=True)
        slopes[0].square().sum().backward()
        transformed = torch.func.grad(lambda x: model(x).square().sum())(x.detach())
        return output, *inner, *slopes, model[0].weight.grad, transformed

    convs = nn.Conv2d(8, 16, 3), nn.Tanh(), nn.Conv2d(16, 16, 3)
    stock, x = nn.Sequential(*convs, nn.Flatten(), nn.Linear(1024, 64)), torch.randn(8, 8, 12, 12)
    torch.set_num_threads(1)
    expected = results(copy.deepcopy(stock).double(), x.double())
    gradient = torch.randn(256, 256)

    def muon_step(recipe):
        model = nn.Linear(256, 256, bias=False)
        nn.init.zeros_(model.weight).grad = gradient.clone()
        optimizer = optim.Muon(model.parameters())
        if recipe is not None:
            converted(model, recipe, optimizer)
        optimizer.step()
        return model.weight

    stepped = muon_step(None)
    torch.set_num_threads(4)
    for recipe in (Recipe(), Recipe(layout="channels_last"), MASTER, "switch"):
        model = copy.deepcopy(stock)
        actual = results(converted(model, recipe, optim.SGD(model.parameters())), x.clone())
        errors = list(map(distance, expected, actual))
        assert all(error < 0.03 for error in errors), (recipe, errors)
        assert torch.get_num_threads() == 4
    for recipe in (Recipe(), MASTER):
        assert distance(stepped, muon_step(recipe)) < 0.05
        assert torch.get_num_threads() == 4


@pytest.mark.parametrize("setting", [{"OMP_THREAD_LIMIT": "2"}, {"OMP_DYNAMIC": "true"}], ids=str)
def test_fewer_threads_than_asked_for(setting):
    run(train_on_four_threads, [()], OMP_WAIT_POLICY="passive", **setting)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
