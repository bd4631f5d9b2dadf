"""What `_torch` and `_onednn` assume of PyTorch. After an upgrade, look here first."""

import pytest
import torch
import torch.nn.functional as F
from helpers import distance, needs_onednn, scripted
from torch import nn

from bf16lab import _onednn, _torch

aten = torch.ops.aten


def test_module_internals():
    module = nn.BatchNorm1d(2)
    module.register_forward_pre_hook(print)
    assert [sorted(table) for table in _torch.registries(module)][::2] == [["bias", "weight"], []]
    assert [list(table.values()) for table in _torch.forward_hooks(module)] == [[print], []]
    assert {"training", "_parameters"} <= _torch.MODULE_INTERNALS


def test_tensor_internals():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    tensor = torch.zeros(1)
    loud = tensor.as_subclass(Loud)
    with _torch.plain_dispatch():
        loud.add_(1)
    assert _torch.version(tensor) == 1
    assert _torch.traceable_map(torch.neg, {"a": [tensor, 2]}) == {"a": [-1, 2]}


def test_operator_internals():
    assert [_torch.is_operator(target) for target in (aten.add.Tensor, torch.add)] == [True, False]
    assert _torch.is_higher_order(torch.ops.higher_order.cond)
    assert [_torch.writes_arguments(op) for op in (aten.add_.Tensor, aten.add.Tensor)] == [True, False]
    assert [_torch.returns_alias(op) for op in (aten.reshape.default, aten.add.Tensor)] == [True, False]
    assert _torch.named_arguments(aten.add.Tensor, (1, 2), {}) == {"self": 1, "other": 2, "alpha": 1}
    assert [_torch.has_autocast_rule(op, "cpu") for op in (aten.fft_fft.default, aten.relu.default)] == [
        True,
        False,
    ]


def test_size_guards():
    class Picky(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] > 4 else x

    with _torch.quick_quiet_tracing():
        program = torch.export.export(
            Picky(), (torch.ones(3, 2),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
        )
    accepts = _torch.size_guard([next(iter(program.graph.nodes)).meta["val"]])
    assert [accepts([torch.ones(shape)]) for shape in [(4, 2), (5, 2), (1, 2), (3, 3)]] == [
        True,
        False,
        False,
        False,
    ]


def test_compiler_internals():
    graphs, breaks = _torch.compiler_counts()
    with _torch.compiling_frozen():
        assert torch._inductor.config.freezing
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert _torch.compiler_counts() == (graphs + 1, breaks)
    assert isinstance(_torch.generated_namespaces(), list)


def test_wide_matmuls_round_once():
    a, b = torch.randn(2, 9, 9).bfloat16()
    with _torch.WideMatmuls():
        product = a @ b
    assert torch.equal(product, (a.float() @ b.float()).bfloat16())


@needs_onednn
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_onednn_operators(dtype):
    if not _onednn.has_kernels(dtype):
        pytest.skip(f"this CPU has no oneDNN kernels for {dtype}")
    op = _onednn.operator
    x, weight, other = (torch.randn(shape).to(dtype) for shape in [(3, 8), (4, 8), (3, 4)])
    packed, expected = op("pack_linear")(weight, 3), F.linear(x.double(), weight.double())
    assert _onednn.packed_bytes(packed) >= weight.nbytes
    assert distance(expected.relu(), op("linear")(x, packed, None, "relu", [], "")) < 0.01
    assert distance(expected + other, op("linear_add")(x, other, packed, None, "add")) < 0.01

    shapes = [(2, 4, 5, 5), (6, 4, 3, 3), (2, 6, 3, 3)]
    x, weight, other = (torch.randn(s).to(dtype, memory_format=torch.channels_last) for s in shapes)
    geometry = [1, 1], [2, 2], [1, 1], 1
    packed = op("pack_conv")(weight, *geometry, x.shape)
    expected = F.conv2d(x.double(), weight.double(), stride=2, padding=1)
    assert distance(expected, op("conv")(x, packed, None, *geometry, "none", [], "")) < 0.01
    expected, rest = (expected + other).relu(), (packed, None, *geometry, "add", 1.0, "relu", [], None)
    assert distance(expected, op("conv_add")(x, other, *rest)) < 0.01
    op("conv_add_")(other, x, *rest)
    assert distance(expected, other) < 0.01


def test_autograd_and_storage_internals():
    weight = torch.ones(2, requires_grad=True)
    assert not _torch.is_aliased(weight)
    view = weight.data[:1]
    assert _torch.is_aliased(weight)
    del view
    assert not _torch.is_aliased(weight)
    number, seen = _torch.next_node_number(), []
    loss = weight.sum()
    assert _torch.node_number(loss.grad_fn) == number
    weight.register_hook(lambda _: seen.append(_torch.in_backward()))
    loss.backward()
    assert [*seen, _torch.in_backward()] == [True, False]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_scripted_attributes():
    attributes = dict(_torch.scripted_attributes(scripted(nn.Sequential(nn.Linear(1, 1)).eval())))
    assert attributes["0.training"] is False
    assert attributes["0.weight"].shape == (1, 1)


def test_what_the_training_shortcuts_ask():
    x = torch.ones(2, requires_grad=True) * 2
    assert (_torch.saving_is_hooked(), _torch.is_watched(x)) == (False, False)
    x.register_hook(lambda _: None)
    with torch.autograd.graph.save_on_cpu():
        assert _torch.saving_is_hooked()
    assert _torch.is_watched(x)


def test_no_writes():
    kept, other = torch.ones(2), torch.ones(2)
    with _torch.NoWrites(lambda tensor: tensor.data_ptr() == kept.data_ptr()):
        other.add_(kept)
        with pytest.raises(_torch.ForbiddenWrite):
            torch._foreach_add_([other, kept], 1)
    assert (kept.tolist(), other.tolist()) == ([1, 1], [2, 2])


def test_storage_internals():
    weight, value = nn.Parameter(torch.zeros(3)), torch.ones(3)
    _torch.become(weight, value.to("meta"))
    assert (weight.is_meta, weight.requires_grad, _torch.address(weight)) == (True, True, None)
    _torch.become(weight, value)
    assert _torch.address(weight) == _torch.address(value[1:]) == value.data_ptr()
    plain = [_torch.is_plain(value), _torch.is_plain(value.to_sparse())]
    torch.vmap(lambda row: plain.append(_torch.is_plain(row)) or row)(value)
    assert plain == [True, False, False]


def test_hooks_of_all_modules():
    with nn.modules.module.register_module_forward_pre_hook(print):
        assert _torch.hooks_of_all_modules() == [print]
    assert _torch.hooks_of_all_modules() == []
