"""`optimize_training`, against stock PyTorch in FP32 and under autocast."""

import copy
import gc
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, Net, cnn, dispatched, distance, images, mlp
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from bf16lab import Recipe, optimize, optimize_training

MASTER = Recipe(precision="bf16", layout="channels_last")
SPLIT = Recipe(precision="bf16", layout="channels_last", update="split")
PLAIN = Recipe(precision="bf16", update="plain")
FP16 = Recipe(precision="fp16")
exact_updates = pytest.mark.parametrize("recipe", [MASTER, SPLIT], ids=["master", "split"])


def set_up(model, recipe, kind=optim.SGD, **options):
    return optimize_training(model, kind(model.parameters(), **{"lr": 0.05, **options}), recipe)


def step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def gradients(model):
    return torch.cat([w.grad.to_dense().flatten() for w in model.parameters() if w.grad is not None])


def same_state(a, b):
    return list(a) == list(b) and all(a[k].dtype == b[k].dtype and torch.equal(a[k], b[k]) for k in a)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9, "dampening": 0.1},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
        {"weight_decay": 0.1, "maximize": True},
    ],
    ids=str,
)
def test_split_matches_sgd_bit_for_bit(options):
    stock = cnn()
    model, optimizer = set_up(copy.deepcopy(stock), SPLIT, **options)
    reference = optim.SGD(stock.parameters(), lr=0.05, **options)
    for _ in range(6):
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            theirs.grad = torch.randn_like(theirs) * 1e-3
            ours.grad = theirs.grad.clone()
        optimizer.step()
        reference.step()
    assert same_state(model.state_dict(), stock.state_dict())
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert same_state(optimizer.state[ours], reference.state[theirs])
        assert torch.equal(ours.grad, theirs.grad)


@pytest.mark.parametrize(("recipe", "size"), [(MASTER, 6), (SPLIT, 4), (PLAIN, 4)], ids=str)
def test_bytes_a_weight(recipe, size):
    def live():
        gc.collect()
        with torch._C.DisableTorchFunctionSubclass():
            dense = [t for t in gc.get_objects() if type(t) in kinds and t.layout == torch.strided]
            return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in dense}.values())

    kinds = torch.Tensor, nn.Parameter, type(set_up(mlp(), recipe)[0][0].weight)
    before = live()
    model, optimizer = set_up(nn.Linear(500, 200), recipe)
    model.state_dict()
    for _ in range(2):
        step(model, optimizer, torch.randn(2, 500))
    assert (live() - before) / 100_200 == pytest.approx(size, abs=0.01)


@exact_updates
def test_compute_is_bf16_channels_last_and_only_split_casts_weights(recipe):
    model, optimizer = set_up(cnn().train(), recipe)
    step(model, optimizer, images())
    log = dispatched(lambda: model(images()).sum().backward())
    assert set(log.matmul_dtypes) == {torch.bfloat16}
    for tensors in log.named("convolution.default"):
        with torch._C.DisableTorchFunctionSubclass():  # Asking a marked tensor would change its layout.
            assert all(t.is_contiguous(memory_format=torch.channels_last) for t in tensors[:2])
    shapes = {weight.shape for weight in model.parameters()}
    cast = [t for tensors in dispatched(model, images()).named("copy") for t in tensors]
    assert bool(shapes & {tensor.shape for tensor in cast}) == (recipe is SPLIT)
    assert model(images()).dtype == torch.float32
    assert all(w.grad.dtype == torch.float32 and w.grad.is_contiguous() for w in model.parameters())


@pytest.mark.parametrize(("recipe", "end"), [(MASTER, 1.1), (SPLIT, 1.1), (FP16, 1.1), (PLAIN, 1.0)], ids=str)
def test_small_updates_add_up(recipe, end):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.LayerNorm(1))
    nn.init.ones_(model[0].weight)
    model, optimizer = set_up(model, recipe, lr=0.001)
    for _ in range(100):
        model[0].weight.grad, model[1].weight.grad = -torch.ones(1, 1), -torch.ones(1)
        optimizer.step()
    assert [model[0].weight.item(), model[1].weight.item()] == pytest.approx([end, end], abs=1e-5)
    assert model[0](torch.ones(1, 1)).item() == pytest.approx(end, abs=0.004)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("recipe", [MASTER, SPLIT, Recipe(precision="bf16", casting="full")], ids=str)
def test_gradients_are_summed_in_fp32(recipe, sparse):
    model = nn.Sequential(nn.Embedding(4, 1, sparse=sparse), nn.Linear(1, 1, bias=False))
    for weight in model.parameters():
        nn.init.ones_(weight)
    model, optimizer = set_up(model, recipe, lr=1.0)
    model(torch.zeros(3072, dtype=torch.int64)).sum().backward()
    assert model[0].weight.grad.is_sparse == sparse
    assert model[0].weight.grad.to_dense()[0].item() == 3072
    for _ in range(64):
        model(torch.ones(1, dtype=torch.int64)).sum().backward()
    assert model[1].weight.grad.item() == 3072 + 64
    optimizer.step()
    assert model[0].weight.flatten().tolist() == [-3071, -63, 1, 1]


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    table, head = nn.Embedding(20, 16), nn.Linear(16, 20, bias=False)
    head.weight = table.weight
    return nn.Sequential(table, layer, head), torch.randint(20, (3, 5))


def viewed():
    def forward(m, x):
        y = m.conv(x)
        y.view(len(y), -1).mul_(2)
        return m.head(m.head(y.view(-1, 6)))

    return Net(forward, conv=nn.Conv2d(3, 4, 3), head=nn.Linear(6, 6)), images()


def checkpointed(reentrant):
    def forward(m, x):
        return m.head(checkpoint(lambda y: m.body(y) * y[:, :4], m.first(x), use_reentrant=reentrant))

    return Net(forward, first=nn.Linear(16, 16), body=mlp(), head=nn.Linear(4, 3)), torch.randn(5, 16)


def normed():
    layers = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.utils.spectral_norm(nn.Linear(8, 8))
    return nn.Sequential(*layers), torch.randn(4, 8)


MODELS = {
    "cnn": lambda: (cnn(), images(4)),
    "tied transformer": transformer,
    "view after conv": viewed,
    "checkpoint": lambda: checkpointed(False),
    "reentrant checkpoint": lambda: checkpointed(True),
    "weight norm": normed,
    "gru": lambda: (
        Net(lambda m, x: m.out(m.rnn(x)[0]), rnn=nn.GRU(4, 8), out=nn.Linear(8, 2)),
        torch.randn(3, 2, 4),
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "recipe",
    [MASTER, SPLIT, FP16, Recipe(layout="channels_last"), Recipe(precision="bf16", casting="autocast")],
    ids=lambda recipe: recipe.label,
)
def test_gradients_are_as_close_as_autocasts(name, recipe):
    stock, x = MODELS[name]()
    cast, ours = copy.deepcopy(stock.train()), copy.deepcopy(stock)
    model, optimizer = set_up(ours, recipe)
    assert model is ours
    stock(x).square().mean().mul(1e-3).backward()
    with torch.autocast("cpu", torch.bfloat16):
        output = cast(x)
    output.float().square().mean().mul(1e-3).backward()
    model(x).square().mean().mul(1e-3).backward()
    allowed = 1e-5 if recipe.precision == "fp32" else 1.2 * distance(gradients(stock), gradients(cast))
    assert distance(gradients(stock), gradients(model)) <= allowed
    losses = [step(model, optimizer, x) for _ in range(8)]
    assert losses[-1] < losses[0]
    plain = copy.deepcopy(model) if name != "weight norm" else stock
    plain.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert distance(plain.eval()(x), model.eval()(x)) < 0.03


WRITES = {
    "load_state_dict": lambda m: m.load_state_dict({k: v * 0.3 for k, v in m.state_dict().items()}),
    "clamp": lambda m: m[0].weight.clamp_(-0.01, 0.01),
    "data": lambda m: m[0].weight.data.mul_(0.3),
    "new data": lambda m: setattr(m[0].weight, "data", torch.randn(32, 16, generator=torch.manual_seed(1))),
    "row": lambda m: m[2].weight[0].zero_(),
    "numpy": lambda m: m[2].bias.detach().numpy().fill(3),
    "init": lambda m: nn.init.eye_(m[0].weight),
    "foreach": lambda m: torch._foreach_mul_(list(m.parameters()), 0.3),
    "out": lambda m: torch.mm(torch.ones(4, 1), torch.ones(1, 32), out=m[2].weight),
}


@exact_updates
@pytest.mark.parametrize("write", WRITES)
def test_later_writes_take_effect(recipe, write):
    model, optimizer = set_up(mlp(), recipe)
    x = torch.randn(4, 16)
    step(model, optimizer, x)
    plain = copy.deepcopy(model)
    with torch.no_grad():
        WRITES[write](model), WRITES[write](plain)
    assert distance(plain(x), model(x)) < 0.02
    assert same_state(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("recipe", [MASTER, SPLIT, PLAIN, FP16], ids=str)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_readers_that_bypass_torch_function_get_the_weight(recipe):
    model, optimizer = set_up(mlp(), recipe)
    step(model, optimizer, torch.randn(4, 16))
    weight, other = model[0].weight, torch.zeros(1)
    copied, other.data = torch.tensor(weight), weight
    with torch._C.DisableTorchFunctionSubclass():
        raw = weight.clone()
    assert all(torch.equal(value, model.state_dict()["0.weight"]) for value in (copied, other, raw))


@pytest.mark.parametrize("fails", [False, True])
def test_fp32_math_is_set_for_both_backwards_and_put_back(fails, request):
    """On a GPU the same switch turns TF32 on and off."""

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(switch.fp32_precision)
            if fails and len(seen) == 2:
                raise KeyError
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return Noting.apply(gradient)

    switch = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "bf16"
    seen, x = [], torch.randn(4, 16, requires_grad=True)
    model, _ = set_up(Net(lambda m, x: m.a(Noting.apply(x)), a=mlp()), Recipe())
    loss = model(x).sum()
    if fails:
        with pytest.raises(KeyError):
            loss.backward()
    else:
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()
    assert seen == ["ieee"] * (2 if fails else 4)
    assert switch.fp32_precision == "bf16"


@exact_updates
def test_a_view_that_is_kept_stays_live(recipe):
    model, optimizer = set_up(nn.Linear(2, 1, bias=False), recipe)
    view, x = model.weight.data, torch.ones(1, 2)
    step(model, optimizer, x)
    assert torch.equal(view, model.weight)
    for value in (1.0, 2.0):
        view.fill_(value)
        assert model(x).item() == 2 * value


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        (MASTER, optim.AdamW),
        (MASTER, optim.RMSprop),
        (SPLIT, optim.SGD),
        (FP16, optim.Adam),
        (PLAIN, optim.Adam),
    ],
)
def test_a_resumed_run_continues_exactly(recipe, kind):
    options = {"momentum": 0.9} if kind is optim.SGD else {"lr": 0.01}
    model, optimizer = set_up(cnn().train(), recipe, kind, **options)
    x, file = images(), io.BytesIO()
    for _ in range(5):
        step(model, optimizer, x)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    assert list(weights) == list(cnn().state_dict())
    assert {t.dtype for entry in state["state"].values() for t in entry.values()} == {torch.float32}
    assert state["param_groups"][0].get("fused") is None
    resumed, again = set_up(cnn().train(), recipe, kind, **options)
    resumed.load_state_dict(weights)
    again.load_state_dict(state)
    assert [step(resumed, again, x) for _ in range(4)] == [step(model, optimizer, x) for _ in range(4)]
    assert same_state(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad])
def test_the_fused_step_runs_where_it_is_right(kind):
    stock = cnn().to(memory_format=torch.channels_last)
    options = {"lr": 0.05} | ({"momentum": 0.9} if kind is optim.SGD else {})
    model, optimizer = set_up(copy.deepcopy(stock), MASTER, kind, **options)
    reference, fused = kind(stock.parameters(), **options), []
    # First without one layer, then with it, then with gradients in another layout than their weights.
    for skipped, layout in [
        (2, torch.preserve_format),
        (0, torch.preserve_format),
        (0, torch.contiguous_format),
    ]:
        for ours, theirs in list(zip(model.parameters(), stock.parameters(), strict=True))[skipped:]:
            theirs.grad = torch.randn_like(theirs, memory_format=layout)
            ours.grad = theirs.grad.clone()
        fused.append(bool(dispatched(optimizer.step).named("_fused_")))
        reference.step()
    assert fused == [True, kind is not optim.SGD, False]
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


@exact_updates
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.filterwarnings("error")
def test_groups_schedulers_clipping_and_frozen_weights(recipe, early):
    def train(model, recipe):
        model[0].bias.requires_grad_(False)
        groups = [{"params": model[0].parameters(), "lr": 0.3}, {"params": model[2].parameters()}]
        optimizer = optim.SGD(groups, lr=0.1, momentum=0.5)
        schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.1) if early else None
        if recipe:
            optimize_training(model, optimizer, recipe)
        schedule = schedule or optim.lr_scheduler.StepLR(optimizer, 2, 0.1)
        for _ in range(6):
            for part in x.split(4):
                model(part).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            model.zero_grad()
        return model.state_dict()

    x, start = torch.randn(8, 16), mlp()
    ours, theirs = train(copy.deepcopy(start), recipe), train(copy.deepcopy(start), None)
    assert torch.equal(ours["0.bias"], start[0].bias)
    for name in ("0.weight", "2.weight", "2.bias"):
        before = start.get_parameter(name)
        assert distance(theirs[name] - before, ours[name] - before) < 0.02


@pytest.mark.parametrize(("recipe", "kind"), [(SPLIT, optim.SGD), (MASTER, optim.LBFGS), (FP16, optim.SGD)])
def test_closures(recipe, kind):
    model, optimizer = set_up(mlp(), recipe, kind)
    x = torch.randn(4, 16)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(8)]
    assert losses[-1] < 0.8 * losses[0]


def test_loss_scaling_saves_small_gradients_and_treats_all_terms_alike():
    def grads(recipe):
        torch.manual_seed(0)
        model, outside, seen = mlp(), nn.Linear(4, 1), []
        model[0].register_forward_hook(lambda *call: seen.append(call[2]))
        x = torch.randn(4, 16, requires_grad=True)
        if recipe:
            set_up(model, recipe)
        loss = (
            outside(model(x)).mean() + seen[0].float().square().mean() + model[2].weight.square().sum() / 100
        )
        assert f"{loss:.1f}" == f"{loss.item():.1f}"
        (loss * 1e-7).backward()
        return model[0].weight.grad, model[2].weight.grad, outside.weight.grad, x.grad

    assert max(map(distance, grads(None), grads(FP16))) < 0.01
    assert distance(grads(None)[0], grads(Recipe(precision="fp16", loss_scaling=False))[0]) > 0.9


def test_an_overflow_skips_the_step_even_when_clipped():
    model, optimizer = set_up(nn.Linear(16, 1), FP16, optim.Adam)
    before, x = copy.deepcopy(model.state_dict()), torch.zeros(65536, 16)
    x[:, 0] = 100
    for count in range(1, 30):
        optimizer.zero_grad()
        model(x).sum().mul(100).backward()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        optimizer.step()
        if model.optimization.skipped_steps < count:
            break
        assert same_state(model.state_dict(), before)
    assert 0 < model.optimization.skipped_steps < 15
    assert all(w.isfinite().all() and not torch.equal(w, before[k]) for k, w in model.state_dict().items())


def test_kept_modules_and_full_casting():
    model, _ = set_up(mlp(), Recipe(precision="bf16", keep_fp32="2", update="split"))
    assert dispatched(model, torch.randn(2, 16)).matmul_dtypes == [torch.bfloat16, torch.float32]
    for casting, dtype in (("precast", torch.float32), ("full", torch.bfloat16)):
        model, x = transformer()
        set_up(model, Recipe(precision="bf16", casting=casting))
        assert {tensors[0].dtype for tensors in dispatched(model, x).named("layer_norm")} == {dtype}


def test_compile():
    stock, x = cnn().train(), images()
    model, optimizer = set_up(
        copy.deepcopy(stock),
        Recipe(precision="bf16", fusion="compile", backend="aot_eager", keep_fp32="head"),
    )
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for net in (stock, model):
        net(x).square().mean().backward()
    assert 1e-4 < distance(gradients(stock), gradients(model)) < 0.1
    losses = [step(model, optimizer, x) for _ in range(4)]
    assert losses[-1] < losses[0]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1


@exact_updates
def test_copies_and_the_inference_model_are_plain_fp32(recipe):
    model, optimizer = set_up(mlp(), recipe)
    x, file = torch.randn(4, 16), io.BytesIO()
    with torch.inference_mode():
        model(x)
    step(model, optimizer, x)
    torch.save(model, file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    state = model.state_dict()
    expected = F.linear(
        F.gelu(F.linear(x, state["0.weight"], state["0.bias"])), state["2.weight"], state["2.bias"]
    )
    for plain in [*copies, optimize(model, (x,), Recipe())]:
        assert torch.equal(plain(x), expected)
    assert b"bf16lab" not in file.getvalue()


def test_a_bf16_model_gets_fp32_weights_and_a_second_optimizer_can_join():
    model = mlp().bfloat16()
    first, second = (optim.Adam(layer.parameters()) for layer in model[::2])
    x = torch.randn(4, 16).bfloat16()
    step(model, first, x)
    optimize_training(model, first, BF16)
    optimize_training(model, second)
    step(model, first, x)
    assert model[0].weight.dtype == first.state[model[0].weight]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"fusion": "graph"}, "for inference"),
        ({"fusion": "fold"}, "for inference"),
        ({"skip_passes": "conv_add"}, "skip_passes"),
        ({"backend": "eager"}, "backend"),
        ({"backend": "inducter", "fusion": "compile"}, "inductor"),
        ({"update": "split", "precision": "fp32"}, "16 bits"),
        ({"update": "split", "precision": "fp16"}, "upper half"),
        ({"update": "plain", "casting": "autocast"}, "does not keep"),
        ({"update": "split"}, "not Adam"),
        ({"precision": "tf32"}, "CUDA"),
        ({"keep_fp32": "9"}, "Unknown module"),
    ],
)
def test_a_refusal_gives_the_reason_and_changes_nothing(fields, reason):
    model = mlp()
    with pytest.raises(ValueError, match=reason):
        set_up(model, Recipe(**{"precision": "bf16", **fields}), optim.Adam)
    assert vars(model).keys() == vars(mlp()).keys()
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_other_mistakes():
    with pytest.raises(ValueError, match="none of this model"):
        optimize_training(mlp(), optim.SGD(mlp().parameters()))
    with pytest.raises(ValueError, match="already trains"):
        set_up(set_up(mlp(), MASTER)[0], SPLIT)
    with pytest.raises(ValueError, match="inference only"):
        set_up(optimize(mlp(), torch.ones(1, 16), BF16), MASTER)


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.seen = nn.Embedding(50, 16), []

    def forward(self, ids, watch=False):
        features = self.table(ids)
        flipped = features.transpose(1, 2)
        if watch:
            flipped.register_hook(self.seen.append)
        return torch.bmm(features, flipped)


@pytest.mark.parametrize("watch", [False, True])
def test_dot_interactions_take_one_product_in_backward_unless_watched(watch):
    model, ids, slope = Pairs(), torch.randint(50, (8, 6)), torch.randn(8, 6, 6)
    exact, stock = copy.deepcopy(model).double(), copy.deepcopy(model)
    (exact(ids) * slope).sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        (stock(ids) * slope).sum().backward()
    optimize_training(model, torch.optim.SGD(model.parameters()), BF16)
    loss = (model(ids, watch) * slope).sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    assert sum(event.name == "aten::bmm" for event in profile.events()) == 1 + watch
    assert len(model.seen) == watch
    ours, theirs = (distance(exact.table.weight.grad, m.table.weight.grad) for m in (model, stock))
    assert ours < 1.25 * theirs


@pytest.mark.parametrize(("i", "j"), [([1, 5, 5], [0, 2, 2]), ([1, -1], [0, 2]), ([3], [0, 1])])
def test_picked_pairs_get_the_gradients_of_plain_indexing(i, j):
    model = Net(lambda m, ids: m.pairs(ids)[:, torch.tensor(i), torch.tensor(j)], pairs=Pairs())
    ids, exact = torch.randint(50, (8, 6)), copy.deepcopy(model).double()
    optimize_training(model, torch.optim.SGD(model.parameters()), BF16)
    for one in (model, exact):
        one(ids).square().sum().backward()
    assert distance(exact.pairs.table.weight.grad, model.pairs.table.weight.grad) < 0.01
