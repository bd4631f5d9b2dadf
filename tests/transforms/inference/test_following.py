"""An optimized model follows whatever its forward reads, writes or draws, wherever that lives."""

import collections
import contextvars
import copy
import dataclasses
import functools
import itertools
import logging
import os
import random
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from helpers import BF16, BF16_GRAPH, GRAPH, Net, assert_agrees, distance, mlp
from torch import nn

from bf16lab import optimize

pytestmark = pytest.mark.usefixtures("bf16_kernels")
GAIN = 1.0
SETTINGS = {"gain": 1.0}
LOG = []


@pytest.fixture
def _no_other_threads(monkeypatch):
    """A write to shared state is undone only where no other thread can have made it."""
    monkeypatch.setattr(threading, "enumerate", list)


def rows(count=3):
    return torch.randn(count, 16)


def scaled_by(read, **parts):
    return Net(lambda m, x: m.layer(x) * read(m), layer=mlp(), **parts)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Callable:
    gain = 1.0

    def __call__(self):
        return self.gain


def _a_global(patch):
    return scaled_by(lambda m: GAIN), lambda _: patch.setitem(globals(), "GAIN", 3.0)


def _a_global_dict(patch):
    return scaled_by(lambda m: SETTINGS["gain"]), lambda _: patch.setitem(SETTINGS, "gain", 3.0)


def _a_closure(patch):
    gain = 1.0

    def change(_):
        nonlocal gain
        gain = 3.0

    return scaled_by(lambda m: gain), change


def _a_class(patch):
    return scaled_by(lambda m: m.helper(), helper=Callable()), lambda _: patch.setattr(Callable, "gain", 3.0)


def _a_method(patch):
    change = lambda _: patch.setattr(Callable, "__call__", lambda self: 3.0)  # noqa: E731
    return scaled_by(lambda m: m.helper(), helper=Callable()), change


def _a_layer_class(patch):
    return scaled_by(lambda m: 1), lambda _: patch.setattr(nn.GELU, "forward", lambda self, x: x * 3)


def _a_torch_function(patch):
    model = scaled_by(lambda m: torch.special.expit(torch.zeros(())))
    return model, lambda _: patch.setattr(torch.special, "expit", lambda x: x + 3)


def _the_environment(patch):
    return scaled_by(lambda m: float(os.environ.get("GAIN", 1))), lambda _: patch.setenv("GAIN", "3")


def _a_python_module(patch):
    config = types.ModuleType("config")
    config.gain = 1.0
    return scaled_by(lambda m: config.gain), lambda _: setattr(config, "gain", 3.0)


def _a_context_variable(patch):
    variable = contextvars.ContextVar("gain", default=1.0)
    return scaled_by(lambda m: variable.get()), lambda _: variable.set(3.0)


def _a_thread_local(patch):
    local = threading.local()
    return scaled_by(lambda m: getattr(local, "gain", 1.0)), lambda _: setattr(local, "gain", 3.0)


def _a_default(patch):
    def gain(value=1.0):
        return value

    return scaled_by(lambda m: gain()), lambda _: setattr(gain, "__defaults__", (3.0,))


def _a_tensor_in_a_closure(patch):
    gain = torch.ones(())
    return scaled_by(lambda m: gain), lambda _: gain.data.fill_(3)


def _a_cached_object(patch):
    settings = functools.cache(Slotted)
    return scaled_by(lambda m: settings().gain), lambda _: setattr(settings(), "gain", 3.0)


def _a_cache_that_is_cleared(patch):
    stored = [1.0]
    gain = functools.lru_cache(lambda: stored[0])
    return scaled_by(lambda m: gain()), lambda _: (stored.insert(0, 3.0), gain.cache_clear())


def _an_attribute_of_a_weight(patch):
    model = scaled_by(lambda m: m.layer[0].weight._gain)
    model.layer[0].weight._gain = 1.0
    return model, lambda m: setattr(m.layer[0].weight, "_gain", 3.0)


def _requires_grad(patch):
    return scaled_by(lambda m: 1 if m.layer[0].weight.requires_grad else 3), lambda m: m.requires_grad_(False)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def _a_dict_of_attributes(patch):
    return scaled_by(lambda m: m.held.gain, held=Attributes(gain=1.0)), lambda m: m.held.update(gain=3.0)


def _held(value, read, change):
    def make(patch):
        return scaled_by(lambda m: read(m.held), held=copy.deepcopy(value)), lambda m: change(m.held)

    make.__name__ = type(value).__name__
    return make


PLACES = [
    _requires_grad,
    *(_a_cached_object, _a_cache_that_is_cleared, _an_attribute_of_a_weight, _a_dict_of_attributes),
    _held(nn.ParameterList([1.0]), lambda held: held[0], lambda held: held.__setitem__(0, 3.0)),
    *(_a_global, _a_global_dict, _a_closure, _a_class, _a_method, _a_layer_class, _a_torch_function),
    *(
        _the_environment,
        _a_python_module,
        _a_context_variable,
        _a_thread_local,
        _a_default,
        _a_tensor_in_a_closure,
    ),
    _held(Slotted(), lambda held: held.gain, lambda held: setattr(held, "gain", 3.0)),
    _held(Callable(), lambda held: held(), lambda held: setattr(held, "gain", 3.0)),
    _held(np.ones(4), lambda held: torch.from_numpy(held).float(), lambda held: held.fill(3)),
    _held(bytearray([1]), lambda held: held[0], lambda held: held.insert(0, 3)),
    _held({1}, len, lambda held: held.add(2)),
    _held(collections.deque([1]), sum, lambda held: held.append(2)),
    _held(([{"a": [1]}],), lambda held: held[0][0]["a"][0], lambda held: held[0][0]["a"].insert(0, 3)),
    _held(
        collections.OrderedDict(a=1, b=3),
        lambda held: next(iter(held.values())),
        lambda held: held.move_to_end("a"),
    ),
    _held([1], lambda held: 1 if isinstance(held[0], int) else 3, lambda held: held.__setitem__(0, 1.0)),
    _held(
        functools.partial(dict, gain=1),
        lambda held: held()["gain"],
        lambda held: held.keywords.update(gain=3),
    ),
    _held(torch.ones(()), lambda held: held.item(), lambda held: held.data.fill_(3)),
]


@pytest.mark.parametrize("place", PLACES, ids=lambda place: place.__name__)
def test_a_value_that_the_forward_reads_is_guarded(place, monkeypatch):
    (model, change), x = place(monkeypatch), rows()
    fast = optimize(model, (x,), GRAPH)
    before = assert_agrees(model, fast, x)
    change(model)
    change(fast)
    assert distance(before, assert_agrees(model, fast, x)) > 0.5
    assert (fast.optimization.graphs, fast.optimization.eager_calls) == (2, 0)


def test_a_value_that_is_never_read_costs_no_graph():
    fast = optimize(scaled_by(lambda m: 1, served=0, log=[]), (rows(),), GRAPH)
    for _ in range(3):
        fast.served += 1
        fast.log.append(1)
        fast(rows())
    assert (fast.optimization.graphs, fast.optimization.graph_calls) == (1, 3)


def _count_in_slots(m):
    m.held.gain += 1
    return m.held.gain


def _count_in_an_array(m):
    m.held += 1
    return float(m.held[0])


def _count_in_a_flag(m):
    first, m._warm = not m._warm, True
    return 5 if first else 1


def _count_through_data(m):
    m.held.data += 1
    return m.held


STATES = [
    (_count_in_slots, {"held": Slotted()}),
    (_count_in_an_array, {"held": np.zeros(1)}),
    (_count_in_a_flag, {"_warm": False}),
    (_count_through_data, {"held": nn.Parameter(torch.zeros(1))}),
    (lambda m: m.held.add(len(m.held)) or len(m.held), {"held": set()}),
    (lambda m: m.held.append(1) or len(m.held), {"held": collections.deque(maxlen=3)}),
    (lambda m: next(m.held), {"held": itertools.count(1)}),
    (lambda m: m.held.random(), {"held": random.Random(0)}),
    (lambda m: m.held.random(), {"held": np.random.default_rng(0)}),
    (lambda m: torch.rand((), generator=m.held), {"held": torch.Generator().manual_seed(0)}),
]


@pytest.mark.parametrize("recipe", [None, BF16, GRAPH], ids=str)
@pytest.mark.parametrize(("step", "parts"), STATES)
def test_state_advances_from_where_the_original_stood(step, parts, recipe):
    model = scaled_by(step, **copy.deepcopy(parts))
    fast = optimize(model, (rows(),), recipe)
    for _ in range(4):
        assert_agrees(model, fast, rows())
    assert recipe is BF16 or fast.optimization.graph_calls == 4  # The layers inside are still fused.


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: np.random.randint(1, 1000)])
@pytest.mark.usefixtures("_no_other_threads")
def test_the_process_generators_are_drawn_from_on_each_call_and_not_by_optimize(draw):
    def seed():
        random.seed(1)
        np.random.seed(1)

    model, x = scaled_by(lambda m: draw()), rows()
    seed()
    expected = [model(x) for _ in range(3)]
    seed()
    fast = optimize(model, (x,), GRAPH)
    torch.testing.assert_close([fast(x) for _ in range(3)], expected)


def test_the_clock_and_files_are_read_on_each_call(tmp_path):
    (path := tmp_path / "gain").write_text("1")
    x = rows()
    timed = optimize(scaled_by(lambda m: time.perf_counter_ns() % 99991), (x,), GRAPH)
    assert not torch.equal(timed(x), timed(x))
    model = scaled_by(lambda m: float(path.read_text()))
    fast = optimize(model, (x,), GRAPH)
    path.write_text("3")
    assert_agrees(model, fast, x)


@pytest.mark.usefixtures("_no_other_threads")
def test_what_the_forward_logs_and_collects_arrives_once_a_call(caplog):
    LOG.clear()
    collecting = optimize(scaled_by(lambda m: LOG.append(1) or 1), (rows(),))
    logging_ = optimize(scaled_by(lambda m: logging.getLogger("mine").warning("called") or 1), (rows(),))
    assert not LOG
    caplog.clear()
    for size in (3, 3, 5):
        collecting(rows(size))
        logging_(rows(size))
    assert len(LOG) == caplog.messages.count("called") == 3


def test_a_log_that_is_turned_on_later_is_written(caplog):
    log = logging.getLogger("quiet")
    fast = optimize(scaled_by(lambda m: log.debug("called") or 1), (rows(),), GRAPH)
    fast(rows())
    assert fast.optimization.graph_calls == 1
    with caplog.at_level(logging.DEBUG, "quiet"):
        fast(rows())
    assert "called" in caplog.messages


def test_a_model_that_reseeds_torch_does_so_on_each_call():
    model, x = scaled_by(lambda m: torch.manual_seed(7) and torch.rand(())), rows()
    state = torch.get_rng_state()
    fast = optimize(model, (x,), GRAPH)
    assert torch.equal(torch.get_rng_state(), state)
    assert_agrees(model, fast, x)


def test_a_graph_draws_from_torch_as_the_original_does():
    model, x = scaled_by(lambda m: torch.rand(4) + torch.randn_like(m.layer[2].bias)), rows()
    state = torch.get_rng_state()
    fast = optimize(model, (x,), GRAPH)
    actual = fast(x)
    torch.set_rng_state(state)
    torch.testing.assert_close(actual, model(x))
    assert fast.optimization.graph_calls == 1


class Indirect(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.steps = {"all": [route(self)]}

    def forward(self, x):
        return self.steps["all"][0](x)


@pytest.mark.parametrize("recipe", [GRAPH, BF16], ids=str)
@pytest.mark.parametrize(
    "route",
    [
        lambda m: lambda x: m.layer(x),
        lambda m: lambda x, layer=m.layer: layer(x),
        lambda m: (lambda inner: lambda x: inner(x))(lambda x: m.layer(x)),
        lambda m: (lambda weight: lambda x: x @ weight)(m.layer.weight),
        lambda m: (lambda ref: lambda x: ref().layer(x))(weakref.ref(m)),
        lambda m: m.layer.forward,
        lambda m: m.layer.weight.__rmatmul__,
        lambda m: functools.partial(nn.functional.linear, weight=m.layer.weight),
        lambda m: functools.partial(lambda layer, x: layer(x), m.layer),
    ],
)
def test_functions_in_the_copy_reach_the_copys_layers(route, recipe):
    model, other, x = Indirect(route), Indirect(route), rows()
    fast = optimize(model, (x,), recipe)
    fast.load_state_dict(other.state_dict())
    assert_agrees(other, fast, x)


def test_a_hook_that_fills_the_model_fills_the_copy():
    def forward(m, x):
        m.layer(x)
        return m.features["hidden"]

    model = Net(forward, layer=mlp(), features={})
    model.layer[1].register_forward_hook(lambda _, __, output: model.features.update(hidden=output))
    fast = optimize(model, (rows(),), BF16_GRAPH)
    assert model.features == fast.features == {}
    assert_agrees(model, fast, rows())


def test_a_forward_that_is_wrapped_afterwards_is_wrapped_once():
    model, x = mlp(), rows()
    fast = optimize(model, (x,), GRAPH)
    for each in (model, fast):
        each.forward = functools.partial(lambda forward, x: forward(x) * 2, each.forward)
    assert_agrees(model, fast, x)
    assert_agrees(model, fast, rows(5))


def _forces(m, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(m.layer(x).square().sum(), x)[0]


def _weight_gradient(m, x):
    with torch.enable_grad():
        return torch.autograd.grad(m.layer(x).square().sum(), m.layer[0].weight)[0]


@pytest.mark.parametrize("recipe", [None, BF16, GRAPH, dataclasses.replace(BF16, casting="full")], ids=str)
@pytest.mark.parametrize(
    "forward",
    [_forces, torch.enable_grad()(_forces), _weight_gradient, lambda m, x: torch.func.jacrev(m.layer)(x)],
)
def test_autograd_inside_a_forward_works(forward, recipe):
    model, x = Net(forward, layer=mlp()), rows()
    assert distance(model(x), optimize(model, (rows(),), recipe)(x)) < 0.03


@pytest.mark.parametrize("recipe", [GRAPH, BF16], ids=str)
def test_differentiating_from_outside_is_right_or_refused(recipe):
    model, x = mlp(), rows()
    fast = optimize(model, (x,), recipe)
    for differentiate in (
        lambda: torch.func.jvp(fast, (x,), (x,)),
        lambda: torch.func.jacrev(fast)(x),
        lambda: torch.autograd.functional.jacobian(fast, x),
    ):
        with pytest.raises(RuntimeError, match="inference only"):
            differentiate()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        tangents = [torch.autograd.forward_ad.unpack_dual(each(dual)).tangent for each in (model, fast)]
    assert distance(*tangents) < 0.03
    assert distance(model(x), torch.vmap(fast)(x)) < 0.03


def test_inputs_that_are_never_read_need_no_new_graph():
    def forward(m, batch, request):
        tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
        return {"y": m.layer(tensors["x"]) * len(batch["mode"]), "ids": batch["ids"], "request": request}

    def batch(number, size=3, mode="a"):
        return {"x": rows(size), "ids": [f"{number}-{row}" for row in range(size)], "mode": mode}, number

    model = Net(forward, layer=mlp())
    fast = optimize(model, batch(0), GRAPH)
    calls = [batch(number, 2 + number % 5) for number in range(1, 30)] + [batch(30, mode="abc")]
    for call in calls:
        actual = assert_agrees(model, fast, *call)
        assert (actual["ids"], actual["request"]) == (call[0]["ids"], call[1])
    assert (fast.optimization.graphs, fast.optimization.eager_calls) == (3, 0)


@pytest.mark.parametrize(
    "read",
    [len, lambda text: 1 + (text == "abc"), lambda text: {"a": 1}.get(text, 2), lambda text: len(f"{text}")],
)
def test_inputs_that_are_read_are_not_taken_for_unread(read):
    model = Net(lambda m, x, text: m.layer(x) * read(text), layer=mlp())
    fast = optimize(model, (rows(), "a"), GRAPH)
    for text in ("b", "abc", "a"):
        assert_agrees(model, fast, rows(), text)


def test_a_graph_for_one_tensor_given_twice_does_not_serve_two():
    model, x = Net(lambda m, a, b: m.layer(a) if a is b else m.layer(a + b), layer=mlp()), rows()
    fast = optimize(model, (x, x), GRAPH)
    assert_agrees(model, fast, x, x)
    assert_agrees(model, fast, x, rows())
    assert fast.optimization.eager_calls == 0


class Changeable(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)
        self.config, self.scales, self.history = Slotted(), np.ones(2), collections.deque(maxlen=2)
        self.after, self.remembers = [lambda x: self.norm(x).relu()], False
        self.eval()

    def forward(self, x, twice=False):
        x = self.first(x) * self.config.gain + self.shift
        for step in self.after:
            x = step(x)
        if self.remembers:
            self.history.append(x.mean())
        return self.last(x + sum(self.history)) * float(self.scales[int(twice)])


CHANGES = [
    lambda m, value: m.first.weight.data.add_(value / 10),
    lambda m, value: m.norm.running_mean.data.fill_(value / 4),
    lambda m, value: setattr(m.last.bias, "data", torch.full((4,), value)),
    lambda m, value: m.load_state_dict(
        {"norm.weight": torch.full((16,), value)}, strict=False, assign=value > 1
    ),
    lambda m, value: setattr(m.config, "gain", value),
    lambda m, value: m.scales.put(value > 1, value),
    lambda m, value: setattr(Changeable, "shift", value),
    lambda m, value: setattr(m, "shift", value),
    lambda m, value: setattr(m, "remembers", value > 1),
    lambda m, value: m.after.append(torch.tanh),
    lambda m, value: setattr(m, "norm", nn.BatchNorm1d(16, value).eval()),
    lambda m, value: m.first.register_forward_hook(lambda _, __, output: output * value),
    lambda m, value: m.first._forward_hooks.clear(),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_sequences_of_calls_and_changes_agree_with_the_original(seed, monkeypatch):
    monkeypatch.setattr(Changeable, "shift", 0.0)
    rng, model = random.Random(seed), Changeable()
    fast = optimize(model, (rows(),), [GRAPH, BF16_GRAPH, None, BF16][seed % 4])
    for _ in range(25):
        if rng.random() < 0.4:
            change, value = rng.choice(CHANGES), rng.uniform(0.5, 1.5)
            change(model, value)
            change(fast, value)
        elif rng.random() < 0.1:
            fast = copy.deepcopy(fast)
        else:
            assert_agrees(model, fast, rows(rng.choice([1, 3, 3, 8])), twice=rng.random() < 0.3)
