"""The copy keeps its links to the user's own objects, and puts no 16-bit tensor in them."""

import functools
import gc
import io
import queue
from dataclasses import replace

import pytest
import torch
from helpers import BF16, BF16_GRAPH, GRAPH, Net, assert_agrees, distance, mlp
from torch import nn

from bf16lab import optimize

pytestmark = pytest.mark.usefixtures("bf16_kernels")
each_low = pytest.mark.parametrize("recipe", [BF16, BF16_GRAPH], ids=str)


def rows(count=3):
    return torch.randn(count, 16)


class Unset:
    pass


UNSET = Unset()


def test_eval_reaches_layers_that_were_added_or_switched():
    model, x = nn.Sequential(mlp(), nn.Dropout(0.5)).eval(), rows()
    fast = optimize(model, (x,), GRAPH)
    for each in (model, fast):
        each[1].train()
        each.append(nn.BatchNorm1d(4)).eval()
    assert_agrees(model, fast, x)


@pytest.mark.parametrize("recipe", [None, GRAPH], ids=str)
def test_a_class_that_overrides_call_has_it_applied_once(recipe):
    class Centred(nn.Linear):
        def __call__(self, x):
            return super().__call__(x - 1) * 2

    model = Centred(16, 4)
    fast = optimize(model, (rows(),), recipe)
    for count in (3, 5):
        assert_agrees(model, fast, rows(count))
    assert fast.optimization.graph_calls == 2


def test_callbacks_and_queues_stay_the_users():
    class Collector(list):
        def add(self, item):
            self.append(item)

    appended, added, sent = [], Collector(), queue.Queue()
    parts = {"first": appended.append, "second": added.add, "third": sent}
    fast = optimize(Net(lambda m, x: (m.first(1), m.second(1), m.third.put(1), x + 1), **parts), (rows(),))
    fast(rows())
    assert (appended, added, sent.qsize()) == ([1], [1], 1)


def test_a_marker_keeps_its_identity_and_a_helper_all_its_state():
    class Helper:
        def __init__(self):
            self.gain = 2

        def __getstate__(self):
            return {"gain": 0}

    model = Net(
        lambda m, x: m.layer(x) * (m.helper.gain if m.mode is UNSET else 1), layer=mlp(), helper=Helper()
    )
    model.mode = UNSET
    assert_agrees(model, optimize(model, (rows(),)), rows())


def test_a_hook_can_look_its_module_up():
    model, found = mlp(), {}
    names = {module: name for name, module in model.named_modules()}
    model[1].register_forward_hook(lambda module, _, output: found.update({names[module]: output}))
    optimize(model, (rows(),))(rows(7))
    assert len(found["1"]) == 7


def test_no_copy_closes_the_originals_file():
    class Closing(nn.Linear):
        def __del__(self):
            self.file.close()

    model = Closing(16, 4)
    model.file = io.StringIO()
    assert isinstance(optimize(model, (rows(),)), Closing)
    gc.collect()
    assert not model.file.closed


def test_a_cached_method_reads_the_copys_weights():
    def forward(m, x):
        return x @ m.table()

    model = Net(forward, weight=nn.Parameter(torch.randn(16, 4)))
    model.table = functools.cache(lambda: model.weight * 2)
    fast, x = optimize(model, (rows(),), GRAPH), rows()
    expected = model(x).detach()
    model.weight.data.zero_()
    assert distance(expected, fast(x)) < 1e-5


def test_subclasses_of_parameter_and_attributes_of_inputs_are_kept():
    class Scaled(nn.Parameter):
        def value(self):
            return self * 3

    model = Net(lambda m, x: x * m.gain.value() * getattr(x, "gain", 1), gain=Scaled(torch.ones(16)))
    fast, x = optimize(model, (rows(),), GRAPH), rows()
    x.gain = 2
    assert torch.equal(fast(x), x * 6)


@each_low
def test_a_hook_may_hand_its_tensor_to_numpy(recipe):
    fast, arrays = optimize(mlp(), (rows(),), recipe), []
    fast[0].register_forward_hook(lambda _, __, output: arrays.append(output.numpy()))
    fast(rows())
    assert [array.dtype for array in arrays] == ["float32"]


@each_low
def test_state_is_left_in_fp32(recipe):
    shared = {}

    def forward(m, x):
        m.last = m.layer(x)
        return shared.setdefault(len(x), x @ x.T) @ m.last

    model = Net(forward, layer=mlp())
    fast, x = optimize(model, (rows(),), recipe), rows(5)
    fast(x)
    assert fast.last.dtype == shared[5].dtype == torch.float32
    assert_agrees(model, fast, x)


@each_low
def test_outputs_have_the_dtype_that_this_call_would_give(recipe):
    model = Net(lambda m, x, dtype=None: m.layer(x.float()).to(dtype or x.dtype), layer=mlp())
    fast = optimize(model, (rows(),), recipe)
    assert_agrees(model, fast, rows().bfloat16())
    fast = optimize(model, (rows(), torch.bfloat16), recipe)
    assert_agrees(model, fast, rows())


@pytest.mark.parametrize(
    "recipe", [BF16, BF16_GRAPH, replace(BF16, fusion="compile", backend="eager")], ids=str
)
def test_a_branch_that_the_example_missed_runs_once(recipe):
    def forward(m, x, pooled=False):
        if not pooled:
            return m.layer(x)
        m.calls += 1
        return torch.zeros(3, 4).index_add_(0, torch.arange(3), m.layer(x))

    model = Net(forward, layer=mlp(), calls=0)
    fast = optimize(model, (rows(),), recipe)
    for _ in range(2):
        assert_agrees(model, fast, rows(), pooled=True)
    assert fast.calls == 2


def test_the_gradient_of_a_hooks_tensor_is_refused_and_never_zero():
    fast, steering = optimize(mlp(), (rows(),), BF16_GRAPH), torch.zeros(32, requires_grad=True)
    fast[0].register_forward_hook(lambda _, __, output: output + steering)
    with pytest.raises(RuntimeError, match="inference only"):
        (fast(rows()).sum() + steering.sum()).backward()


def test_an_fp32_copy_takes_what_the_callers_autocast_hands_it():
    model, x = mlp(), rows()
    fast = optimize(model, (x,), GRAPH)
    with torch.autocast("cpu"):
        assert distance(model(x.bfloat16()), fast(x.bfloat16())) < 0.03


def test_share_memory_shares_and_writes_still_take_effect():
    model, x = mlp(), rows()
    fast = optimize(model, (x,), GRAPH).share_memory()
    assert all(weight.is_shared() for weight in fast.parameters())
    assert_agrees(model, fast, x)
    for each in (model, fast):
        each[0].weight.data += 1
    assert_agrees(model, fast, x)
