"""What `_torch` and `_onednn` assume of PyTorch. After an upgrade, look here first."""

import pytest
import torch
import torch.nn.functional as F
from helpers import distance, needs_onednn, scripted
from torch import nn

from bf16lab.core import _onednn, _torch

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
    assert [_torch.writes_arguments(op) for op in (aten.add_.Tensor, aten.add.Tensor)] == [True, False]
    assert [_torch.returns_alias(op) for op in (aten.reshape.default, aten.add.Tensor)] == [True, False]
    assert _torch.named_arguments(aten.add.Tensor, (1, 2), {}) == {"self": 1, "other": 2, "alpha": 1}
    assert [_torch.has_autocast_rule(op, "cpu") for op in (aten.fft_fft.default, aten.relu.default)] == [
        True,
        False,
    ]


def test_size_guards():
    fakes = _torch.FakeTensors()
    fake = fakes.call(aten.empty.memory_format, [fakes.symbol(3), 2])
    assert not fake.shape[0] > 4
    accepts = _torch.size_guard([fake])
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


def test_copy_on_write():
    first = torch.arange(4.0)
    second = _torch.lazy_clone(first)
    assert _torch.read_address(first) == _torch.read_address(second) == _torch.storage_address(second[1:])
    assert _torch.read_address(second[1:]) == _torch._read_address(second[1:])
    second.data.add_(1)
    assert (first.tolist(), second.tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4])
    assert _torch.read_address(first) != _torch.read_address(second)


def test_tracing_internals():
    seen = []

    class Log(_torch.ThreadDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2, 2)
    with _torch.whole_operators(), Log():
        F.linear(x, x)
        with _torch.without_dispatch_modes():
            x.neg()
    assert seen == [aten.linear.default]
    assert _torch.written_parameters(aten.add_.Tensor) == ["self"]
    assert list(_torch.parameters_of(aten.add.Tensor)) == ["self", "other", "alpha"]
    fakes = _torch.FakeTensors()
    size = fakes.symbol(3)
    fake = fakes.call(aten.empty.memory_format, [size])
    assert _torch.storage_identity(fake) == _torch.storage_identity(fakes.call(aten.alias.default, fake))
    assert (
        _torch.interpret_expression(_torch.expression_of(size * 2 + 1), {_torch.expression_of(size): 5}) == 11
    )
    torch._check(fakes.call(aten.nonzero.default, fake).shape[0] != 2)
    assert len(fakes.assumptions()) == 1


def test_function_transforms_are_noticed():
    found = []

    def note(x):
        found.append((_torch.under_function_transform(), _torch.under_derivative_transform()))
        return x.sum()

    for function in (note, torch.vmap(note), torch.func.grad(note)):
        function(torch.ones(2))
    assert found == [(False, False), (True, False), (True, True)]


def test_fp32_precision_flags():
    backends = torch.backends
    for library, flags in [("mkldnn", backends.mkldnn.matmul), ("cuda", backends.cuda.matmul)]:
        _torch.set_fp32_precision(library, "matmul", "tf32")
        found = flags.fp32_precision, _torch.get_fp32_precision(library, "matmul")
        flags.fp32_precision = "none"
        assert found == ("tf32", "tf32")


def test_global_hooks():
    with nn.modules.module.register_module_forward_hook(print):
        assert [list(table.values()) for table in _torch.global_forward_hooks()] == [[], [print]]


def test_storage_internals():
    value = torch.ones(3)
    assert [_torch.is_dense(t) for t in (nn.Parameter(value), value.to_sparse(), value.to("meta"))] == [
        True,
        False,
        False,
    ]
    plain = [_torch.is_plain(value), _torch.is_plain(value.to_sparse())]
    torch.vmap(lambda row: plain.append(_torch.is_plain(row)) or row)(value)
    assert plain == [True, False, False]


def test_transforms_and_custom_functions_are_noticed():
    def state():
        with _torch.outside_transforms():
            assert _torch.is_plain(plain + 1)
        seen.append((_torch.under_function_transform(), _torch.in_custom_function()))

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            state()
            return x + 1

    seen, plain = [], torch.ones(2)
    with torch.inference_mode():
        state()
    torch.func.grad(lambda x: state() or x.sum())(plain)
    with torch.autograd.forward_ad.dual_level():
        state()
    Custom.apply(plain)
    assert seen == [(False, False), (True, False), (True, False), (False, True)]


def test_backward_internals():
    def note(_):
        seen.append((_torch.running_node(), _torch.backward_number()))
        _torch.after_backward(lambda: seen.append(weight.grad.item()))

    seen, weight = [], torch.ones(1, requires_grad=True)
    doubled = weight * 2
    assert (_torch.view_base(doubled[:]) is doubled, _torch.view_base(doubled)) == (True, None)
    doubled.grad_fn.register_prehook(note)
    for _ in range(2):
        doubled.backward(retain_graph=True)
    assert seen[1::2] == [2, 4]
    assert seen[0][0] is doubled.grad_fn
    assert seen[0][1] != seen[2][1]


def test_function_modes():
    with torch.overrides.BaseTorchFunctionMode() as outer, torch.overrides.BaseTorchFunctionMode() as inner:
        assert _torch.function_modes() == [outer, inner]
    assert _torch.function_modes() == []


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_script_callables():
    def double(x):
        return x * 2

    kinds = [type(scripted(double)), type(scripted(nn.Linear(1, 1)).forward)]
    assert _torch.script_callables() == kinds


def test_hooks_of_all_modules():
    with nn.modules.module.register_module_forward_pre_hook(print):
        assert _torch.hooks_of_all_modules() == [print]
    assert _torch.hooks_of_all_modules() == []
