"""Building a graph, which can happen while a server runs, is invisible to the rest of the process."""

import functools
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import BF16, GRAPH, Net, assert_agrees, cnn, distance, images, mlp
from torch import nn

from bf16lab import optimize
from bf16lab.core.modes import Float32Math

WAIT = 60


class Paused(nn.Module):
    """While it is traced or observed, it has another thread run `Paused.meanwhile`."""

    def __init__(self):
        super().__init__()
        self.layer = mlp()

    def forward(self, x):
        _pause()
        return self.layer(x) + torch.rand(4)


def _pause():
    pass


@pytest.fixture
def while_building():
    """Runs a function in another thread, at a moment when this one is in the middle of a trace."""

    def run(function):
        fast, results = optimize(Paused(), (torch.randn(3, 16),), GRAPH), []

        def trace(frame, event, _):
            if frame.f_code is _pause.__code__:
                thread = threading.Thread(target=lambda: results.append(function()))
                thread.start()
                thread.join(WAIT)

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            fast(torch.randn(5, 16))
        finally:
            sys.settrace(earlier)
        assert len(results) >= 2
        return results

    return run


def process_state():
    backends = torch.backends
    return (
        *(
            backends.mkldnn.enabled,
            backends.mkldnn.matmul.fp32_precision,
            backends.mha.get_fastpath_enabled(),
        ),
        *(torch.compiler.is_compiling(), torch.compiler.is_exporting(), logging.root.manager.disable),
        *(sys.stderr, sys.stdout, warnings.showwarning, nn.Module.__call__, nn.Module.__getattr__),
        warnings.filters[:1],
    )


def test_other_threads_see_no_flag_change(while_building):
    optimize(mlp(), (torch.randn(3, 16),), GRAPH)(torch.randn(4, 16))  # Imports add warning filters.
    before = process_state()
    assert all(state == before for state in while_building(process_state))


def test_other_threads_keep_their_random_numbers(while_building):
    draws = while_building(lambda: torch.randint(2**60, ()).item())
    draws.append(torch.randint(2**60, ()).item())
    assert len(set(draws)) == len(draws)


def test_other_threads_keep_their_logs(while_building, caplog):
    sent = while_building(lambda: logging.getLogger("server").error("disk full"))
    assert caplog.messages.count("disk full") == len(sent)


def _answer(fast, x, expected):
    torch.set_num_threads(1)
    sys.exit(0 if distance(expected, fast(x)) < 0.03 else 1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_in_the_middle_of_a_trace_can_build_its_own_graphs(while_building):
    model, x = mlp(), torch.randn(7, 16)
    fast = optimize(model, (x[:2],), GRAPH)

    def fork():
        child = multiprocessing.get_context("fork").Process(
            target=_answer, args=(fast, x, model(x)), daemon=True
        )
        child.start()
        child.join(WAIT / 2)
        return child.exitcode

    assert set(while_building(fork)) == {0}


def test_it_can_be_sent_to_a_spawned_process():
    model, x = nn.Linear(256, 256), torch.randn(3, 256)
    call = optimize(model, (x,)), x, model(x).detach()
    child = torch.multiprocessing.get_context("spawn").Process(target=_answer, args=call, daemon=True)
    child.start()
    child.join(WAIT)
    assert child.exitcode == 0


@pytest.fixture
def _flags_put_back():
    yield
    for flags in (torch.backends, torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv):
        flags.fp32_precision = "none"


@pytest.mark.usefixtures("_flags_put_back")
def test_fp32_stays_true_until_the_last_thread_leaves():
    flags = torch.backends.mkldnn.matmul
    flags.fp32_precision = "bf16"
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with Float32Math("cpu"):
            entered.set()
            may_leave.wait(WAIT)

    with Float32Math("cpu"):
        (thread := threading.Thread(target=other)).start()
        entered.wait(WAIT)
    during = flags.fp32_precision
    may_leave.set()
    thread.join(WAIT)
    assert (during, flags.fp32_precision) == ("ieee", "bf16")


@pytest.mark.usefixtures("_flags_put_back")
def test_a_general_precision_flag_stays_in_charge():
    torch.backends.fp32_precision = "tf32"
    fast = optimize(cnn(), (images(),), GRAPH)
    torch.backends.fp32_precision = "ieee"
    fast(images(3))
    assert (fast.optimization.graphs, torch.backends.mkldnn.conv.fp32_precision) == (2, "ieee")


def test_a_profiler_of_the_users_goes_on():
    events = []
    sys.setprofile(profile := lambda *event: events.append(1))
    try:
        optimize(mlp(), (torch.randn(3, 16),), BF16)
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)


def test_no_traced_tensor_stays_in_a_cache():
    ramp = functools.lru_cache(1)(lambda size: torch.arange(float(size)))
    model = Net(lambda m, x: m.layer(x + ramp(16)) + ramp(4), layer=mlp())
    assert_agrees(model, optimize(model, (torch.randn(3, 16),), GRAPH), torch.randn(3, 16))
    assert ramp(4).tolist() == [0, 1, 2, 3]


_SHORT_OF_THREADS = """
import torch, bf16lab
from torch import nn
model = nn.Sequential(*[layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.LayerNorm(256))])
x = torch.randn(32, 256)
for recipe in (None, bf16lab.Recipe(fusion="graph"), bf16lab.Recipe(precision="bf16")):
    actual, expected = bf16lab.optimize(model, (torch.randn(32, 256),), recipe)(x), model(x)
    assert (actual - expected).norm() < 0.04 * expected.norm()
"""


def test_openmp_may_be_short_of_threads():
    limits = {"OMP_THREAD_LIMIT": "1", "OMP_DYNAMIC": "true", "OMP_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", _SHORT_OF_THREADS], env=os.environ | limits, timeout=120)
    assert done.returncode == 0


def test_other_threads_keep_their_writes_to_what_the_model_reads():
    counts, made = {"gain": 2.0, "requests": 0}, []

    def count():
        counts["requests"] += 1
        made.append(1)

    def trace(frame, event, _):
        if frame.f_code is _pause.__code__:
            pool.submit(count).result(WAIT)

    model = Net(lambda m, x: _pause() or m.layer(x) * counts["gain"], layer=mlp())
    earlier = sys.gettrace()
    with ThreadPoolExecutor(1) as pool:
        sys.settrace(trace)
        try:
            optimize(model, (torch.randn(3, 16),), GRAPH)
        finally:
            sys.settrace(earlier)
    assert counts["requests"] == len(made) > 0


def test_the_originals_buffers_can_still_be_resized():
    model = nn.Sequential(nn.Linear(4, 4), torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1))
    fast = optimize(model, (torch.randn(3, 4),))
    for each in (model, fast):
        each(torch.randn(3, 4))
        assert each[1].min_val.shape == (4,)
