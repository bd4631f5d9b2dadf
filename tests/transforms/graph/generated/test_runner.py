import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from generated_models import Function, assert_near, generated, in_fp64, in_pytorch, runners, titles
from guard_pages import needs_kernels
from torch import nn

from bf16lab.kernels import compiler, launch
from bf16lab.transforms.modules.activity import Activity

pytestmark = needs_kernels


def mlp():
    return nn.Sequential(nn.Linear(24, 200), nn.ReLU(), nn.Linear(200, 200), nn.LayerNorm(200)).eval()


def test_a_forward_is_one_native_call_and_other_operators_part_it(monkeypatch):
    def forward(self, x, ids):
        y = self.first(x)
        return self.second(y.cumsum(0) * ids.cumsum(0)[:, None]).relu() + y

    model = Function(forward, first=nn.Linear(5, 5), second=nn.Linear(5, 5))
    inputs = torch.randn(3, 5), torch.arange(3)
    fast, calls, run = generated(model, inputs), [], launch.Workspace.run
    monkeypatch.setattr(launch.Workspace, "run", lambda *args: calls.append(args[2:]) or run(*args))
    assert_near(fast(*inputs), in_fp64(model, inputs), 1e-6)
    assert titles(fast) == ["cumsum", "linear", "cumsum", "mul", "linear+relu+add"]
    assert calls == [(0, 1), (1, 3)]


def test_several_callers_at_once_with_their_own_sizes():
    model, batches = mlp(), [torch.randn(rows, 24) for rows in (150, 31, 90, 7)]
    fast = generated(model, (batches[0],))
    expected = [fast(batch) for batch in batches]

    def agrees(index):
        return all(torch.equal(fast(batches[index]), expected[index]) for _ in range(40))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(4), timeout=60))
    assert fast.optimization.eager_calls == 0


def test_outputs_are_laid_out_as_the_model_gives_them_and_belong_to_the_caller():
    def forward(self, x):
        y = self.conv(x)
        return y, y.flatten(2).transpose(1, 2), self.table[: x.shape[0]], x.to(torch.float32, copy=True)

    model, x = Function(forward, conv=nn.Conv2d(3, 4, 1), table=torch.randn(9, 2)), torch.randn(2, 3, 5, 5)
    fast = generated(model, (x,))
    for batch in (x, torch.randn(4, 3, 5, 5)):
        expected = [output.detach().clone() for output in model(batch)]
        first, second = fast(batch), fast(batch)
        assert [output.stride() for output in first] == [output.stride() for output in model(batch)]
        for output in second:
            output.zero_()
        assert_near(first, expected, 1e-6)
        assert_near(fast(batch), expected, 1e-6)


def test_inputs_at_any_strides():
    model = mlp()
    fast = generated(model, (torch.randn(6, 24),))
    for x in (torch.randn(24, 6).t(), torch.randn(7, 50)[1:, 2::2], torch.randn(1, 24).expand(6, 24)):
        assert_near(fast(x), in_fp64(model, (x,)), 1e-6)
    assert fast.optimization.eager_calls == 0


def test_a_bad_id_raises_an_index_error():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 3)).eval()
    ids = torch.tensor([1, 9, 0])
    fast = generated(model, (ids,), "bf16")
    assert in_pytorch(fast) == []
    for bad in (10, -1):
        for call in (fast, runners(fast)[0]):
            with pytest.raises(IndexError):
                call(torch.tensor([1, bad, 0]))
    assert_near(fast(ids), in_fp64(model, (ids,)), 0.02)


def test_nan_in_a_weight_or_an_input_stays_nan_through_relu():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU()).eval(), torch.randn(3, 4)
    model[0].weight.data[2, 1] = torch.nan
    fast = generated(model, (x,), "bf16")
    x[1, 0] = torch.nan
    assert torch.equal(fast(x).isnan(), model(x).isnan())
    assert fast.optimization.eager_calls == 0


def test_sizes_that_leave_a_tensor_empty_or_that_follow_from_values():
    def forward(self, x):
        y = self.layer(x)
        return y[3:].exp(), y[y[:, 0] > 0].tanh().sum(0) + y[0]

    model = Function(forward, layer=nn.Linear(4, 4))
    fast = generated(model, (torch.randn(6, 4),))
    for rows in (7, 3, 2, 9):
        x = torch.randn(rows, 4)
        assert_near(fast(x), in_fp64(model, (x,)), 1e-6)


def test_memory_stays_flat_over_many_sizes_and_attention_needs_no_square():
    def forward(self, x):
        return F.scaled_dot_product_attention(self.layer(x), x, x, is_causal=True)

    model = Function(forward, layer=nn.Linear(8, 8))
    fast = generated(model, (torch.randn(2, 5, 8),))
    longest = torch.randn(2, 4096, 8)
    assert_near(fast(longest)[:, :300], in_fp64(model, (longest[:, :300],)), 1e-5)
    runner = runners(fast)[-1]
    held = sum(tensor.nbytes for tensor in runner.workspace())
    for length in range(6, 150):
        fast(longest[:, :length])
    assert fast.optimization.graphs == 2
    assert sum(tensor.nbytes for tensor in runner.workspace()) == held < torch.get_num_threads() * 3 * 2**20
    assert runner.bind.cache_info().currsize < 100


def test_code_that_the_collector_frees_during_a_forward_is_not_taken_for_the_models():
    cycle, ran = [compiler.MachineCode("", ())], []
    cycle.append(cycle)
    freed = weakref.ref(cycle[0])
    with Activity(ran.append):
        del cycle
        gc.collect()
    assert freed() is None
    assert not any("llvmlite" in code.code.co_filename for code in ran)


def test_code_is_freed_with_its_model(monkeypatch):
    launch.launcher()
    made, compile_module = weakref.WeakSet(), compiler.MachineCode.__init__
    monkeypatch.setattr(
        compiler.MachineCode, "__init__", lambda code, *args: made.add(code) or compile_module(code, *args)
    )
    fast = generated(mlp(), (torch.randn(2, 24),))
    assert len(made) == 1
    del fast
    gc.collect()
    assert not made
