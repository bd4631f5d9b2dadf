"""Channels-last and mixed dtypes change no result, in training and under the three-step switch."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, dispatched, distance, images, scripted
from torch import nn
from torch.utils.checkpoint import checkpoint

from bf16lab import Recipe, enable_auto_mixed_precision, optimize_training

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*", "ignore:To copy construct", "ignore::torch.jit.TracerWarning"
)

WAYS = {
    "fp32": Recipe(layout="channels_last"),
    "master": Recipe(precision="bf16", layout="channels_last"),
    "split": Recipe(precision="bf16", layout="channels_last", update="split"),
    "fp16": Recipe(precision="fp16", layout="channels_last"),
    "switch": None,
}
each_way = pytest.mark.parametrize("way", WAYS)


def converted(model, recipe):
    model = copy.deepcopy(model)
    if recipe is None:
        enable_auto_mixed_precision()
        return model
    return optimize_training(model, torch.optim.SGD(model.parameters()), recipe)[0]


def results(model, x):
    """The output, and the gradients of the input and of every weight."""
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    output = model(x)
    (output * torch.linspace(1, 2, output.numel()).view(output.shape)).sum().backward()
    return [output, x.grad, *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_same(expected, actual, way):
    for stock, ours in zip(expected, actual, strict=True):
        assert (type(ours), ours.dtype, strides(ours)) == (torch.Tensor, stock.dtype, strides(stock))
        assert distance(stock, ours) < (1e-5 if way == "fp32" else 0.03)


def two_convs(function):
    return Net(function, a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(4, 4, 1)).train()


def written(view):
    def use(m, y):
        view(y).mul_(-2)
        return m.b(y)

    return use


def written_after(m, y):
    flat = y.flatten(1)
    y.add_(1)
    return flat


def assigned_data(m, y):
    other = torch.zeros(1)
    other.data = y
    return other.view(-1) * y.sum()


class Flattening(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return (gradient.view(-1) * 2).view(gradient.shape)


class Passing(Flattening):
    @staticmethod
    def forward(ctx, x):
        return x


def checkpointed(reentrant):
    def part(m, y):
        z = F.conv2d(y, m.b.weight, m.b.bias)
        z.flatten(1)[:, :50] = 0
        return F.dropout(z.view(2, -1).tanh() @ torch.ones(144, 3).tril(), 0.2)

    return lambda m, y: checkpoint(part, m, y, use_reentrant=reentrant)


USES = {
    "view": written(lambda y: y.view(-1)[:99]),
    "view of a slice": written(lambda y: y[1].view(-1)[:50]),
    "flatten": written(lambda y: y.flatten(1)[:, :50]),
    "reshape": written(lambda y: torch.reshape(y, (8, -1))[:3]),
    "contiguous": written(lambda y: y.contiguous()),
    "ravel": written(lambda y: y.narrow(0, 0, 1).ravel()),
    "a reshape that copies": written(lambda y: y.permute(0, 2, 3, 1).reshape(-1, 4)),
    "write to the base": written_after,
    "strides": lambda m, y: y * y.stride(1) * (1 + y.is_contiguous()),
    "as_strided": lambda m, y: y.as_strided((5, 7), (7, 1)) + 1,
    "complex": lambda m, y: torch.view_as_complex(y.float().unflatten(3, (3, 2))).abs(),
    "like": lambda m, y: y * torch.rand_like(y, dtype=torch.float32),
    "dropout": lambda m, y: F.dropout(y),
    "permuted output": lambda m, y: y.permute(0, 2, 3, 1),
    "the model's own layout": lambda m, y: m.b(y.contiguous(memory_format=torch.channels_last)),
    "a permuted operand": lambda m, y: torch.ones(2, 6, 6, 4).permute(0, 3, 1, 2) + y,
    "cat and pool": lambda m, y: F.avg_pool2d(torch.cat([y, m.b(y)], 1), 2).view(2, -1),
    "custom function": lambda m, y: m.b(Flattening.apply(y)),
    "custom identity": lambda m, y: m.b(Passing.apply(y)).view(-1),
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "nested checkpoints": lambda m, y: checkpoint(checkpointed(False), m, y.tanh(), use_reentrant=False),
    "a checkpoint's output": lambda m, y: written(torch.ravel)(m, checkpoint(m.b, y, use_reentrant=False)),
    "data": written(lambda y: y.data.view(-1)[:20]),
    "a copy": lambda m, y: torch.tensor(y).view(-1) * y.sum(),
    "assigned data": assigned_data,
    "as_subclass": written(lambda y: y.as_subclass(torch.Tensor).flatten(1)),
    "a gradient inside": lambda m, y: torch.autograd.grad(m.b(y).sin().sum(), y, create_graph=True)[0].view(
        -1
    ),
}


@each_way
@pytest.mark.parametrize("use", USES)
def test_the_model_cannot_tell(use, way):
    stock, x = two_convs(lambda m, x: USES[use](m, F.silu(m.a(x)) + 1)), images()
    expected = results(stock, x)
    assert_same(expected, results(converted(stock, WAYS[way]), x), way)


@each_way
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_whole_model(reentrant, way):
    stock, x = two_convs(lambda m, x: m.b(m.a(x).tanh()).view(2, -1).sin()), images()
    expected, model = results(stock, x), converted(stock, WAYS[way])
    outer = Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=reentrant), inner=model)
    assert_same(expected, results(outer, x), way)


def test_a_recipe_inside_the_switch_keeps_its_layout():
    inner, x = converted(nn.Conv2d(3, 4, 3), Recipe()), images()
    expected = inner(x)
    enable_auto_mixed_precision()
    ((given, *_),) = dispatched(nn.Sequential(inner), x).named("convolution")
    assert given.is_contiguous()
    assert torch.equal(nn.Sequential(inner)(x), expected)


@each_way
def test_convs_follow_each_other_with_no_change_of_layout(way):
    layers = (
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 3, padding=1),
    )
    log = dispatched(converted(nn.Sequential(*layers), WAYS[way]), images())
    assert len(log.named("clone")) == 1  # The output's.


@each_way
def test_features_and_gradients_that_the_user_takes(way):
    def taken(model):
        seen, x = [], given.clone().requires_grad_()
        model.a.register_forward_hook(lambda *call: seen.append(call[2]))
        loss = model(x).square().sum()
        first = torch.autograd.grad(loss, [x, seen[0], model.a.weight], create_graph=True)
        second = torch.autograd.grad(first[0].view(2, -1).square().sum() + loss, [x, model.b.weight])
        file = io.BytesIO()
        torch.save(seen[0], file)
        assert b"bf16lab" not in file.getvalue()
        return [tensor.float() for tensor in (seen[0].view(2, -1), *first, second[0], second[1].flatten())]

    stock, given = two_convs(lambda m, x: m.b(m.a(x).tanh()) + x[:, :1, 2:, 2:].contiguous()), images()
    expected = taken(copy.deepcopy(stock))
    assert_same(expected, taken(converted(stock, WAYS[way])), way)


@each_way
def test_backward_hooks_and_inference_mode(way):
    def taken(model):
        seen = []
        model.b.register_full_backward_hook(lambda _, before, after: seen.extend([*before, *after]))
        results(model, x)
        with torch.inference_mode():
            return [model(x), *(gradient.float() for gradient in seen)]

    stock, x = two_convs(lambda m, x: m.b(m.a(x)).tanh()), images()
    expected = taken(copy.deepcopy(stock))
    assert_same(expected, taken(converted(stock, WAYS[way])), way)


@each_way
def test_function_transforms(way):
    def derivatives(model):
        def loss(weights, one):
            return torch.func.functional_call(model, weights, one[None]).square().sum()

        each = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x)))
        batched = torch.autograd.functional.jacobian(model, x, vectorize=True)
        return [
            torch.autograd.functional.hessian(lambda x: model(x).square().sum(), x, vectorize=True),
            torch.func.jacrev(model)(x),
            torch.func.jvp(model, (x,), (x,))[1],
            dual[1],
            batched,
            *each.values(),
        ]

    stock, x = two_convs(lambda m, x: m.b(m.a(x).tanh()).view(len(x), -1)), images(size=4)
    expected = derivatives(stock)
    assert max(map(distance, expected, derivatives(converted(stock, WAYS[way])))) < 0.03


@each_way
def test_a_trace_gives_the_models_answer(way):
    stock, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten()).eval(), images()
    scripted(stock)
    expected = stock(x)
    with torch.no_grad():
        traced = torch.jit.trace(converted(stock, WAYS[way]), images(), check_trace=False)
        assert distance(expected, traced(x)) < 0.03


class Tail(nn.Module):
    def forward(self, y):
        y.flatten(1)[:, :50] = 0
        return y.view(2, -1)


@each_way
@pytest.mark.parametrize("kind", ["module", "function"])
def test_scripted_parts(kind, way):
    def function(y):
        y.flatten(1)[:, :50] = 0
        return y.view(2, -1)

    tail = scripted(Tail() if kind == "module" else function)
    stock, x = two_convs(lambda m, x: tail(m.a(x))), images()
    expected = results(stock, x)
    assert_same(expected, results(converted(stock, WAYS[way]), x), way)


class Observant(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        y = self.a(x).relu_()
        z = self.b(y) + y
        y.reshape(-1)[:50] = 7
        w = self.b(z.permute(0, 1, 3, 2))
        return y, z.as_strided((5, 7), (7, 1)), z * z.stride(1), w, z.permute(0, 2, 3, 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_frozen_scripted_model_cannot_tell(layout):
    stock, x = Observant().eval(), images().to(memory_format=layout)
    expected, model = stock(x), scripted(stock)
    enable_auto_mixed_precision()
    with torch.no_grad():
        for _ in range(3):  # TorchScript optimizes after the first calls.
            assert_same(expected, model(x), "switch")


ROWS = torch.tensor([2, 0, 3, 1])
EACH = ROWS[:, None].expand(4, 8)


def assigned(target, values):
    target[ROWS] = values
    return target


WRITES = {
    "index_add_": lambda t, v: t.index_add_(0, ROWS, v),
    "index_add": lambda t, v: torch.index_add(t, 0, ROWS, source=v),
    "index_put_": lambda t, v: t.index_put_((ROWS,), v, accumulate=True),
    "assignment": assigned,
    "index_copy_": lambda t, v: t.index_copy_(0, ROWS, v),
    "scatter_": lambda t, v: t.scatter_(0, EACH, v),
    "scatter_add_": lambda t, v: t.scatter_add_(0, EACH, v),
    "scatter_reduce_": lambda t, v: t.scatter_reduce_(0, EACH, v, "mean"),
    "masked_scatter_": lambda t, v: t.masked_scatter_(EACH >= 0, v),
    "addmm_": lambda t, v: t.addmm_(torch.eye(4), v),
    "lerp_": lambda t, v: t.lerp_(v, 0.5),
    "into 16 bits": lambda t, v: v.clone().index_add_(0, ROWS, t),
    "checkpoint": lambda t, v: checkpoint(lambda v: assigned(t * 2, v).sin(), v, use_reentrant=False),
    "reentrant": lambda t, v: checkpoint(lambda t, v: assigned(t * 2, v).sin(), t, v, use_reentrant=True),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "recipe",
    [None, WAYS["master"], *map(Recipe.parse, ("bf16 autocast", "bf16 full", "fp16", "fp16 unscaled"))],
    ids=str,
)
def test_mixed_dtype_writes(recipe, write):
    stock, x = Net(lambda m, x: WRITES[write](x * 2, m.a(x)), a=nn.Linear(8, 8)), torch.randn(4, 8)
    expected = results(stock, x)
    assert_same(expected, results(converted(stock, recipe), x), "low")


NODES = torch.arange(3000) % 4
SUMS = {
    "index_put_": lambda h: torch.zeros_like(h).index_put_((NODES,), h.repeat(750, 1), accumulate=True),
    "index_put of FP32": lambda h: torch.index_put(h, (NODES,), h.float().repeat(750, 1), True),
    "index_add_": lambda h: torch.zeros_like(h).index_add_(0, NODES, h.repeat(750, 1)),
    "gradient of indexing": lambda h: h[NODES],
    "gradient of indexing a column": lambda h: h[:, NODES],
}


@pytest.mark.parametrize("way", ["master", "switch"])
@pytest.mark.parametrize("name", SUMS)
def test_sums_over_repeated_indices_keep_their_small_terms(name, way):
    stock, x = Net(lambda m, x: SUMS[name](m.a(x)), a=nn.Linear(8, 8)), torch.randn(4, 8)
    expected = results(stock, x)
    assert max(map(distance, expected, results(converted(stock, WAYS[way]), x))) < 0.01


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_dtype_writes_in_one_compiled_graph(precision):
    stock, x = (
        Net(lambda m, x: assigned(x * 2, m.a(x)).index_add_(0, ROWS, m.a(x)[NODES][:4]), a=nn.Linear(8, 8)),
        torch.randn(4, 8),
    )
    model = converted(stock, Recipe(precision=precision, fusion="compile", backend="aot_eager"))
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_same(results(stock, x), results(model, x), precision)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)

    def forward(self, x):
        rows, total = torch.tensor([2, 0, 3, 1]), x * 2
        total[rows] = self.a(x)
        return total.index_add_(0, rows, self.a(x))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_mixed_dtype_writes_in_a_scripted_model(training, inside):
    stock, x = Messages().train(training), torch.randn(4, 8)
    model, expected = scripted(copy.deepcopy(stock)), results(stock, x)
    model = nn.Sequential(model) if inside else model
    enable_auto_mixed_precision()
    for _ in range(3):
        model.zero_grad()
        assert_same(expected, results(model, x), "switch")


def test_group_norm_of_a_large_flat_image_stays_accurate():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.GroupNorm(4, 4)), torch.ones(1, 3, 768, 768)
    x[..., :384, :384] = torch.rand(3, 384, 384)
    expected = model(x)
    optimize_training(model, torch.optim.SGD(model.parameters()), WAYS["fp32"])
    assert distance(expected, model(x)) < 1e-4
