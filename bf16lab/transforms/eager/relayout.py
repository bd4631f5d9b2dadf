"""Run convs in channels-last without the model being able to tell.

A conv's result is marked as `Relaid`. Operators that ignore layout take it as it is, and pass the mark on.
Before anything else sees it, the tensor gets the strides that stock PyTorch would have given it. So no
view of a marked tensor ever exists, and its memory can be replaced.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from bf16lab.core import _torch, trees
from bf16lab.transforms.eager.layout import channels_last_format, suggests_channels_last, suits_group_norm
from bf16lab.transforms.eager.promotion import tensors_in, written_by

#: Calls an operator, given it, its arguments and its keyword arguments.
Run = Callable[[Any, Any, dict[str, Any]], Any]

CONV_RANKS = {
    getattr(torch, f"{name}{rank}d"): rank + 2 for name in ("conv", "conv_transpose") for rank in (2, 3)
}

#: Operators whose values do not depend on strides, and whose result is no view. Any other costs a copy.
LAYOUT_BLIND_NAMES = frozenset(
    """add sub rsub mul div true_divide neg abs pow square sqrt rsqrt exp log erf clamp clip clamp_min clamp_max
    maximum minimum addcmul relu relu6 leaky_relu prelu elu selu celu gelu silu mish sigmoid tanh softplus hardtanh
    hardswish hardsigmoid threshold batch_norm max_pool2d max_pool3d avg_pool2d avg_pool3d
    adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d interpolate upsample_nearest2d
    upsample_bilinear2d pad pixel_shuffle pixel_unshuffle cat concat mean sum amax""".split()  # noqa: SIM905
)
_ONLY_IN_PYTHON = ("truediv", "group_norm", "dropout2d", "dropout3d", "to", "float", "bfloat16", "half")
_SPELLINGS = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
_LAYOUT_BLIND = {
    getattr(owner, spelling.format(name), None)
    for name in (*LAYOUT_BLIND_NAMES, *_ONLY_IN_PYTHON)
    for owner in (torch, Tensor, F)
    for spelling in _SPELLINGS
}
GROUP_NORMS = (F.group_norm, torch.group_norm)
_NORMS = (F.batch_norm, F.group_norm)
_DECIDE_LAYOUT = (Tensor, torch.memory_format)
_PROPERTIES = "shape dtype device ndim layout requires_grad is_cpu is_cuda is_nested is_sparse is_quantized"
_QUESTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__, Tensor.__hash__),
}


class Relaid(Tensor):
    """A tensor that may be channels-last, where stock PyTorch would have made it contiguous."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return call_relaid(func, args, kwargs or {}, _call)

    def as_subclass(self, cls: type[Any]) -> Any:
        return restored(self).as_subclass(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restored(self).__reduce_ex__(protocol)


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def is_eager() -> bool:
    """Whether operators simply run, with no tracer or transform following the tensors."""
    return not (torch.compiler.is_compiling() or _torch.is_jit_tracing() or _torch.under_function_transform())


def restored(tensor: Tensor) -> Tensor:
    """The same object, as a plain tensor with stock PyTorch's strides. Its gradient will have them too."""
    if type(tensor) is Relaid:
        tensor.__class__ = Tensor  # type: ignore[assignment]
        with _torch.outside_transforms(), torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)
        if tensor.requires_grad:
            tensor.register_hook(_contiguous_gradient)  # type: ignore[no-untyped-call]
        if tensor.grad_fn is not None and not _torch.in_custom_function():
            tensor.grad_fn.register_prehook(_channels_last_gradients)
    return tensor


def restore_all(value: Any) -> None:
    for part in trees.parts(value):
        if type(part) is Relaid:
            restored(part)


def call_relaid(func: Any, args: Any, kwargs: dict[str, Any], run: Run) -> Any:
    """`run` a conv, or an operator that is given a `Relaid` tensor, in channels-last if nobody can tell."""
    # A custom function's backward may read the strides of its gradient.
    hidden = not _torch.in_custom_function()
    if hidden and (func in _QUESTIONS or _is_autograds_own(func)):
        with _torch.plain_dispatch():
            return func(*args, **kwargs)
    tensors = tensors_in(args, kwargs)
    marked = [tensor for tensor in tensors if type(tensor) is Relaid]
    with _torch.plain_dispatch():
        hidden = hidden and is_eager() and _can_hide(func, args, kwargs, tensors)
        needs_shield = hidden and any(map(_needs_shield, tensors))
    if not hidden:
        for tensor in marked:
            restored(tensor)
        result = run(func, args, kwargs)
        if func is torch.autograd.grad:  # It takes an inner tensor's gradient before that tensor's hooks run.
            pairs = zip(args[1], result, strict=True)
            return tuple(_contiguous_gradient(g) if any(x is t for t in marked) else g for x, g in pairs)
        return result
    given = list(args)
    if needs_shield and func is not Tensor.to:
        target = written_by(func, args, kwargs)
        given = [arg if arg is target else _shielded(arg) for arg in args]
    try:
        for tensor in marked:  # So that other subclasses among the arguments get their turn.
            tensor.__class__ = Tensor  # type: ignore[assignment]
        if func in CONV_RANKS:
            given[0] = given[0].to(memory_format=channels_last_format(given[0]))
        result = run(func, given, kwargs)
    finally:
        for tensor in marked:
            tensor.__class__ = Relaid
    known = {*map(id, tensors), *map(id, given)}
    if isinstance(result, tuple):
        return tuple(_marked(part, known) for part in result)
    return _marked(result, known)


def _is_autograds_own(func: Any) -> bool:
    """Whether this is an operator of a backward formula, which shows up here under a dispatch mode."""
    return _torch.is_operator(func) and _torch.in_backward() and not torch.is_grad_enabled()


def _can_hide(func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
    """Whether the operator ignores layout, and stock PyTorch's result would be contiguous."""
    if func is F.dropout:  # Its mask is drawn in memory order.
        return not kwargs.get("training", True)
    is_conv = func in CONV_RANKS
    if is_conv:
        if len(args) < 2 or args[0].ndim != CONV_RANKS[func]:
            return False
    elif func not in _LAYOUT_BLIND or (func in GROUP_NORMS and not suits_group_norm(tensors[0])):
        return False
    if not is_conv and func not in _NORMS and any(isinstance(v, _DECIDE_LAYOUT) for v in kwargs.values()):
        return False
    for tensor in tensors:
        kind = type(tensor)
        if kind is Relaid:
            continue
        if not (kind is Tensor or issubclass(kind, nn.Parameter)):
            return False
        if tensor.layout != torch.strided or tensor.is_nested or not (is_conv or tensor.is_contiguous()):
            return False
        if tensor.ndim > 3 and suggests_channels_last(tensor):
            return False
    return True


def _needs_shield(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter)
    return plain and value.ndim > 2 and value.requires_grad and torch.is_grad_enabled()


def _shielded(value: Any) -> Any:
    """For a plain tensor, an alias through which its gradient comes back contiguous."""
    if type(value) in (list, tuple):
        return type(value)(map(_shielded, value))
    if _needs_shield(value):
        value = value.view_as(value)
        value.register_hook(_contiguous_gradient)
    return value


@unserializable_hook  # type: ignore[untyped-decorator]
def _contiguous_gradient(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.layout != torch.strided:
        return gradient
    # An expanded gradient, as that of a sum, is the same in either layout.
    relaid = not gradient.is_contiguous() and 0 not in gradient.stride()
    return _shielded(gradient.contiguous() if relaid else gradient)  # type: ignore[no-any-return]


def _channels_last_gradients(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
    """The node saved channels-last tensors, and is several times slower on a mix of layouts."""
    gradient = gradients[0]
    if (
        gradient is None
        or not _torch.is_plain(gradient)
        or gradient.requires_grad
        or not gradient.is_contiguous()
    ):
        return None
    return gradient.to(memory_format=channels_last_format(gradient)), *gradients[1:]


def _marked(result: Any, known: set[int]) -> Any:
    if type(result) is not Tensor or id(result) in known:
        return result
    if _torch.view_base(result) is not None:
        return result.contiguous()
    if result.ndim > 3 or not result.is_contiguous():
        result.__class__ = Relaid
    return result
