"""An optimized model stands in for the original, and the original is untouched."""

import copy
import dataclasses
import inspect
import io
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from helpers import (
    BF16,
    BF16_GRAPH,
    GRAPH,
    Net,
    assert_agrees,
    cnn,
    dispatched,
    each_recipe,
    images,
    mlp,
    scripted,
)
from torch import nn

from bf16lab import Recipe, optimize
from bf16lab.core.allocation import converted
from bf16lab.transforms.graph.cache import MAX_TRACES
from bf16lab.transforms.inference.assembly import regions_of


@each_recipe
def test_the_users_things_stay_untouched(recipe):
    model, x = cnn().train(), images()
    model.bn1.eval()
    model.lock = threading.Lock()
    before = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    facts = lambda: [(m.training, sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()]  # noqa: E731
    modes = facts()
    optimize(model, (x,), recipe)(x)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert facts() == modes
    assert all(p.requires_grad and p.is_contiguous() and type(p) is nn.Parameter for p in model.parameters())
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


@each_recipe
def test_later_changes_to_the_original_do_not_reach_it(recipe):
    model, x = cnn(), images()
    fast = optimize(model, (x,), recipe)
    frozen = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert_agrees(frozen, fast, x)
    assert_agrees(frozen, fast, images(3))


@each_recipe
def test_other_sizes_get_the_right_answer(recipe):
    model = cnn()
    fast = optimize(model, (images(1),), recipe)
    for batch, size in [(1, 8), (4, 8), (7, 8), (1, 8), (3, 11), (5, 6), (1, 1)]:
        assert_agrees(model, fast, images(batch, size))
    assert fast(images(0)).shape == (0, 5)


def test_new_sizes_share_one_more_graph_and_the_packed_weights():
    fast = optimize(cnn(), (images(1),), GRAPH)
    (region,) = regions_of(fast).attached
    packed = dict(region.graphs.store)
    for batch in range(2, 20):
        fast(images(batch))
    assert (fast.optimization.graphs, fast.optimization.graph_calls, fast.optimization.eager_calls) == (
        2,
        18,
        0,
    )
    assert region.graphs.store.keys() == packed.keys()


def test_python_that_depends_on_sizes_is_guarded():
    def forward(m, x):
        y = m.layer(x) * (2 if x.shape[0] > 4 else -1)
        return y.flip(0) if x.shape[0] % 2 else y, x.shape[0]

    model = Net(forward, layer=nn.Linear(4, 4))
    fast = optimize(model, (torch.randn(2, 4),), GRAPH)
    for batch in (2, 4, 6, 3, 8, 5, 1, 7, 10):
        assert assert_agrees(model, fast, torch.randn(batch, 4))[1] == batch
    assert fast.optimization.eager_calls == 0


def test_flags_are_never_replayed_and_endless_ones_run_eagerly():
    model = Net(
        lambda m, x, *, scale=1, extra=None: m.layer(x) * scale + (0 if extra is None else extra), layer=mlp()
    )
    x = torch.randn(3, 16)
    fast = optimize(model, (x,), BF16_GRAPH, kwargs={"scale": 2})
    assert_agrees(model, fast, x, extra=torch.ones(4))
    for scale in range(1, MAX_TRACES + 3):
        assert_agrees(model, fast, x, scale=scale)
    assert fast.optimization.eager_calls == 3
    assert set(dispatched(fast, x, scale=-1).matmul_dtypes) == {torch.bfloat16}


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    scores: torch.Tensor
    extras: dict


class Box:
    def __init__(self, value):
        self.value = value


@each_recipe
def test_output_structure_is_kept(recipe):
    def forward(m, *, inputs):
        y = m.layer(inputs["x"])
        return Result(y, {"none": None, "n": 3, "pair": Pair(y.sum(), y > 99), "box": Box(y * 2), "list": []})

    model, inputs = Net(forward, layer=mlp()), {"x": torch.randn(3, 16)}
    fast = optimize(model, recipe=recipe, kwargs={"inputs": inputs})
    fast(inputs=inputs).extras["list"].append(1)
    result = fast(inputs=inputs)
    torch.testing.assert_close(
        result.extras["box"].value, model(inputs=inputs).scores * 2, atol=0.03, rtol=0.03
    )
    assert (result.extras["none"], result.extras["n"], result.extras["list"]) == (None, 3, [])
    assert [t.dtype for t in (result.scores, *result.extras["pair"])] == [
        torch.float32,
        torch.float32,
        torch.bool,
    ]
    assert fast.optimization.eager_calls == 0


@each_recipe
def test_outputs_alias_nothing_and_keep_their_layout(recipe):
    model = Net(
        lambda m, x: (m.conv(x), m.table[: len(x)], m.table * 2), conv=nn.Conv2d(3, 4, 3), table=torch.rand(9)
    )
    x = images()
    fast = optimize(model, (x,), recipe)
    first = fast(x)
    assert first[0].is_contiguous()
    for output in first if recipe.fusion != "none" else first[::2]:
        output.zero_()
    assert_agrees(model, fast, x)


class Documented(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.encoder = Box(2.0), mlp()

    def forward(self, x, *, shift: float = 0.0):
        return self.encoder(x) * self.config.value + shift

    def predict(self, x):
        return self(x).argmax(-1)

    def encode(self, x):
        return self.encoder(x)


@each_recipe
def test_attributes_methods_and_signature(recipe):
    model, x = Documented().eval(), torch.randn(3, 16)
    fast = optimize(model, (x,), recipe)
    assert type(fast) is Documented
    assert fast.eval() is fast.to("cpu") is fast
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert fast.state_dict().keys() == model.state_dict().keys()
    for method in (fast.predict, fast.encode):
        assert dispatched(method, x).matmul_dtypes == dispatched(fast, x).matmul_dtypes
    assert fast.encode(x).dtype == torch.float32


@each_recipe
def test_changes_to_the_optimized_model_take_effect(recipe):
    model, x = Documented().eval(), torch.randn(3, 16)
    fast = optimize(model, (x,), recipe)
    model = Documented().eval()
    fast.load_state_dict(model.state_dict())
    assert_agrees(model, fast, x)
    fast.config.value = model.config.value = -5.0
    assert_agrees(model, fast, x)
    for either in (model, fast):
        either.encoder[1] = nn.Tanh()
    assert_agrees(model, fast, x)
    seen = []
    handle = fast.encoder[0].register_forward_hook(lambda *_: seen.append(1))
    assert_agrees(model, fast, x)
    handle.remove()
    assert_agrees(model, fast, x)
    assert seen == [1]


@each_recipe
def test_it_can_be_copied_and_saved(recipe):
    model, x = Documented().eval(), torch.full((3, 16), 1.2345)
    fast = optimize(model, (x,), recipe)
    file = io.BytesIO()
    torch.save(fast, file)
    assert x.numpy().tobytes()[:16] not in file.getvalue()
    for other in (copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(other(x), fast(x))
        assert other.optimization.counts == fast.optimization.counts
        nn.init.zeros_(other.encoder[0].weight)
    assert_agrees(model, fast, x)
    assert copy.deepcopy(fast.encoder)[0].weight.shape == (32, 16)


@each_recipe
def test_it_is_for_inference(recipe):
    x = torch.randn(3, 16)
    fast = optimize(mlp(), (x,), recipe)
    with pytest.raises(RuntimeError, match="inference only"):
        fast.train()
    with pytest.raises(RuntimeError, match="does not require grad"):
        fast(x).sum().backward()
    with pytest.raises(RuntimeError, match="inference only"):
        (fast(x.requires_grad_()).sum() + x.sum()).backward()
    with pytest.raises(RuntimeError, match="cannot change device or dtype"):
        fast.half()


@each_recipe
def test_inference_mode(recipe):
    model = cnn()
    with torch.inference_mode():
        fast = optimize(model, (images(),), recipe)
        assert_agrees(model, fast, images(3))
    assert_agrees(model, fast, images(3))
    assert fast.optimization.eager_calls == 0


@pytest.mark.parametrize("recipe", [BF16, GRAPH], ids=["eager", "graph"])
def test_threads(recipe):
    model = cnn()
    fast = optimize(model, (images(),), recipe)
    inputs = [images(1 + n % 4) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(fast, inputs))
    assert all(torch.equal(output, fast(x)) for x, output in zip(inputs, outputs, strict=True))
    assert fast.optimization.eager_calls == 0


def test_bad_inputs_raise_the_models_own_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        optimize(mlp(), (torch.randn(3, 15),), GRAPH)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        optimize(mlp(), (torch.randn(3, 16),), GRAPH)(torch.randn(3, 15))
    with pytest.raises(TypeError, match="kwargs="):
        optimize(mlp(), {"input": torch.randn(3, 16)}, GRAPH)


@each_recipe
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["weight_norm", "parametrized", "scripted", "optimized"])
def test_models_that_resist_copying(recipe, kind):
    wrap = {"weight_norm": nn.utils.weight_norm, "parametrized": nn.utils.parametrizations.weight_norm}
    model = nn.Sequential(
        wrap.get(kind, lambda layer: layer)(nn.Linear(16, 16)), nn.ReLU(), nn.Linear(16, 4)
    ).eval()
    x = torch.randn(3, 16)
    given = {"scripted": scripted, "optimized": lambda m: optimize(m, (x,), GRAPH)}.get(kind, lambda m: m)
    fast = optimize(given(model), (x,), recipe)
    for _ in range(2):
        assert_agrees(model, fast, x)
    if kind != "scripted" and recipe.fusion != "none":
        assert (fast.optimization.graphs, fast.optimization.eager_calls) == (1, 0)


def test_lazy_modules_stay_lazy():
    model, x = nn.Sequential(nn.LazyLinear(4)), torch.randn(3, 16)
    torch.testing.assert_close(optimize(model, (x,), GRAPH)(x), optimize(model, (x,), Recipe())(x))
    assert model[0].has_uninitialized_params()


@each_recipe
def test_state_advances_as_in_the_original(recipe):
    def forward(m, x):
        m.steps += 1
        m.total.add_(1)
        return m.layer(x) * m.steps + m.total

    model, x = Net(forward, layer=mlp(), steps=0, total=torch.zeros(1)), torch.randn(3, 16)
    fast = optimize(model, (x,), recipe)
    assert (model.steps, model.total.item()) == (0, 0)
    for _ in range(3):
        assert_agrees(model, fast, x)
    assert recipe.fusion == "none" or fast.optimization.graph_calls == 3


@pytest.mark.parametrize("recipe", [BF16, GRAPH], ids=["eager", "graph"])
def test_a_write_to_an_input_still_happens(recipe):
    model, x = Net(lambda m, x: m.layer(x.mul_(2)), layer=mlp()), torch.ones(3, 16)
    fast = optimize(model, (x,), recipe)
    assert x.max() == 1
    assert_agrees(model, fast, x)
    assert x.max() == 2


def test_compile_gives_each_variant_its_own_graph():
    model, x = mlp(), torch.randn(3, 16)
    for _ in range(10):
        fast = optimize(model, (x,), replace(BF16, fusion="compile", backend="eager", keep_fp32="2"))
        assert fast.optimization.graphs == 1
    assert_agrees(model, fast, torch.randn(5, 16))


@pytest.mark.parametrize("shape", [(3, 5), (3, 700_001), (4, 1 << 19)])
def test_a_large_output_is_converted_like_a_small_one(shape):
    low = torch.randn(shape).bfloat16().t()
    wide = converted(low, torch.float32)
    assert torch.equal(wide, low.float())
    assert wide.stride() == low.stride()


def test_under_the_callers_torch_compile_the_graph_still_serves():
    model, x = mlp(), torch.randn(3, 16)
    fast = optimize(model, (x,), GRAPH)
    torch.testing.assert_close(torch.compile(lambda x: fast(x * 2) + 1, backend="eager")(x), model(x * 2) + 1)
    assert (fast.optimization.graph_calls, fast.optimization.eager_calls) == (1, 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        getattr(torch.jit, "trace", lambda m, x: scripted(m)),
        lambda m, x: scripted(m),
        lambda m, x: torch.export.export(m, (x,)),
    ],
)
def test_exporting_says_what_to_do(convert):
    x = torch.randn(3, 16)
    with pytest.raises((AttributeError, RuntimeError), match="Use the plain model"):
        convert(optimize(mlp(), (x,), GRAPH), x)
