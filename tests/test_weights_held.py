"""A fused model holds its large weights once, and is still independent of the original."""

import copy
import gc
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16_GRAPH, GRAPH, Net, assert_agrees, distance
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from bf16lab import Workload, compare, optimize
from bf16lab.measure.memory import held_bytes
from bf16lab.workloads.dlrm import DLRM

WIDTH = 256
pytestmark = pytest.mark.usefixtures("bf16_kernels")
each_graph = pytest.mark.parametrize(
    "recipe",
    [GRAPH, BF16_GRAPH, *(replace(BF16_GRAPH, casting=name) for name in ("full", "autocast")), None],
    ids=lambda recipe: recipe.label if recipe else "default",
)


def mixed():
    """Weights that are merged, transposed, tied to a table, and also read as they are."""

    def forward(m, ids, scaled=False):
        x = m.table(ids)
        x = (m.q(x) * m.k(x)) @ m.plain + m.twice(x) * m.twice.weight.mean(0)
        return F.linear(x * m.q.weight[0] if scaled else x, m.table.weight)

    layers = {name: nn.Linear(WIDTH, WIDTH) for name in ("q", "k", "twice")}
    plain = nn.Parameter(torch.randn(WIDTH, WIDTH) / 16)
    return Net(forward, table=nn.Embedding(300, WIDTH), plain=plain, **layers), torch.randint(300, (2, 5))


def stack():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).eval(), torch.randn(3, WIDTH)


def size(model):
    return sum(weight.nbytes for weight in model.parameters())


@each_graph
def test_the_result_shares_no_memory_with_the_original(recipe):
    model, ids = mixed()
    reference, fast = copy.deepcopy(model), optimize(model, ids, recipe)
    before = fast(ids)
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    assert torch.equal(fast(ids), before)
    memory = [StorageWeakRef(weight.untyped_storage()) for weight in model.parameters()]
    del model, weight
    gc.collect()
    assert all(storage.expired() for storage in memory)
    assert_agrees(reference, fast, ids[:1, :3])
    assert_agrees(reference, fast, ids, scaled=True)
    assert fast.optimization.eager_calls == 0


@each_graph
def test_readers_find_the_exact_weights_while_the_original_is_there(recipe):
    model, ids = mixed()
    fast, stream = optimize(model, ids, recipe), io.BytesIO()
    torch.save(copy.deepcopy(fast).state_dict(), stream)
    stream.seek(0)
    for found in (torch.load(stream), fast.state_dict()):
        assert all(
            torch.equal(found[name], value.to(found[name].dtype))
            for name, value in model.state_dict().items()
        )
    assert_agrees(model, fast, ids)


def test_without_the_original_only_weights_that_every_reader_rounds_are_rounded():
    model, ids = mixed()
    expected, fast = copy.deepcopy(model.state_dict()), optimize(model, ids, BF16_GRAPH)
    del model
    gc.collect()
    for name, value in fast.state_dict().items():
        rounded = name in ("q.weight", "k.weight", "plain")
        assert torch.equal(value, expected[name].bfloat16().float() if rounded else expected[name]), name


@pytest.mark.parametrize(
    ("recipe", "share"), [(GRAPH, 1.0), (BF16_GRAPH, 0.5), (replace(BF16_GRAPH, casting="full"), 0.5)]
)
def test_memory_held(recipe, share):
    dlrm = DLRM(4000).eval(), (torch.rand(4, 13), torch.randint(4000, (4, 26)))
    for model, x in (stack(), dlrm):
        fast = optimize(model, x, recipe)
        assert size(fast) <= size(model)  # Asking for sizes fills nothing, and neither does another shape.
        fast(*(t[:2] for t in (x if isinstance(x, tuple) else (x,))))
        assert held_bytes(fast) == pytest.approx(share * size(model), rel=0.06)


def test_a_study_reports_what_optimize_holds():
    model, x = stack()
    study = compare(Workload(model, x), GRAPH, tables=["ops"], time_limit=0.05)
    assert study.summary["peak_mb"][1] * 2**20 == pytest.approx(
        held_bytes(optimize(model, x, GRAPH)), rel=0.05
    )


@each_graph
def test_writes_take_effect(recipe):
    (model, x), (other, _) = stack(), stack()
    fast = optimize(model, x, recipe)
    with torch.no_grad():
        for one in (model, fast):
            one[1].weight[:7].mul_(30)
    assert_agrees(model, fast, x)
    fast.load_state_dict(other.state_dict())
    assert_agrees(other, fast, x)


@pytest.mark.parametrize(
    "write", [lambda w: w.mul_(2), lambda w: w.data[0].zero_(), lambda w: torch.neg(w, out=w)]
)
def test_a_forward_that_writes_to_its_weights_leaves_the_original_alone(write):
    def forward(m, x):
        write(m.layer.weight)
        return m.layer(x)

    model = Net(forward, layer=nn.Linear(WIDTH, WIDTH))
    before = model.layer.weight.detach().clone()
    optimize(model, torch.randn(2, WIDTH), BF16_GRAPH)
    assert torch.equal(model.layer.weight, before)


def test_eager_code_around_a_graph_keeps_the_weights_that_it_reads():
    def forward(m, x):
        return m.layer(x) if x.sum() > 1e9 else (m.layer(x), m.layer.weight.sum(0))

    model, x = Net(forward, layer=nn.Linear(WIDTH, WIDTH)), torch.randn(2, WIDTH)
    expected, fast = model(x)[1].detach(), optimize(model, x, BF16_GRAPH)
    del model
    gc.collect()
    assert torch.equal(fast(x)[1], expected)


def test_threads_may_ask_for_new_shapes_and_for_weights_at_once():
    model, x = stack()
    fast = optimize(model, x, BF16_GRAPH)

    def use(rows):
        inputs = torch.full((rows, WIDTH), 0.5)
        return distance(model(inputs), fast(inputs)), distance(
            model[rows % 4](inputs), fast[rows % 4](inputs)
        )

    with ThreadPoolExecutor(6) as pool:
        assert max(map(max, pool.map(use, range(1, 25)))) < 0.02


def test_a_hollow_weight_is_filled_wherever_it_stands_among_the_arguments():
    weights = {"w": nn.Parameter(torch.randn(WIDTH, WIDTH)), "b": nn.Parameter(torch.randn(WIDTH))}
    model, x = Net(lambda m, x, _=None: torch.addmm(m.b, x, m.w), **weights), torch.randn(2, WIDTH)
    fast = optimize(model, x, BF16_GRAPH)
    assert_agrees(model, fast, x, object())
    assert fast.optimization.eager_calls == 1


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_reader_that_gets_past_the_parameter_raises_and_is_never_given_nan():
    model, x = stack()
    weight = optimize(model, x, BF16_GRAPH)[0].weight
    assert (weight.device.type, weight.is_meta, weight.shape) == ("cpu", False, (WIDTH, WIDTH))
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        model[1].weight.data = weight
    with pytest.raises(RuntimeError, match="meta"):
        torch.tensor(weight).sum().item()
    assert torch.equal(weight.detach(), model[0].weight)
