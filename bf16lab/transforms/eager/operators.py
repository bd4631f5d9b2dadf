"""The mode in which a model's operators run, in training and under `enable_auto_mixed_precision`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from itertools import takewhile
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from bf16lab.core import _torch
from bf16lab.transforms.eager import promotion
from bf16lab.transforms.eager.promotion import tensors_in
from bf16lab.transforms.eager.relayout import CONV_RANKS, Relaid, call_relaid, restore_all

_HAS_WRITES = "_bf16lab_has_writes"
#: These take over a tensor's strides, but do not list its class among the `types` of the call.
_COPYING = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.data.__set__}  # type: ignore[attr-defined]


def call_script(script: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The operator as which a mode sees a TorchScript function or method. It sees nothing inside."""
    return script(*args, **kwargs)


class OperatorMode(TorchFunctionMode):
    """Accepts mixed dtypes, and runs convs in channels-last if asked.

    It is one mode, as each costs every call. Any function mode also turns off the attention fast path,
    which mishandles autocast.
    """

    #: The operators that go through `handle`, beside those that are given a `Relaid` tensor.
    handled: ClassVar[set[Any]] = {
        *CONV_RANKS,
        *promotion.WRITES,
        *_COPYING,
        Tensor.__getitem__,
        torch.lstm,
        call_script,
    }

    def __init__(self, channels_last: bool) -> None:
        super().__init__()
        _watch_torchscript()
        self.channels_last = channels_last
        #: Whether code that needs this mode may run again in backward, as a checkpoint's does.
        self.recomputes = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (torch.compiler.is_dynamo_compiling() or func in self.handled or Relaid in types):
            try:
                return func(*args, **kwargs)
            except (RuntimeError, ValueError) as error:
                if not promotion.refused_dtypes(error, func, args, kwargs):
                    raise
        return self.handle(func, types, args, kwargs)

    def handle(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Decide the layout of an operator that may need more than a plain call, and run it."""
        if torch.compiler.is_dynamo_compiling():
            return self.run(func, args, kwargs)
        if _torch.saving_is_hooked() or _torch.in_custom_function():
            self.recomputes = True
        if func in _COPYING:
            restore_all([value for value in (*args, *kwargs.values()) if type(value) is Relaid])
        if Relaid in types or (self.channels_last and func in CONV_RANKS):
            return call_relaid(func, args, kwargs, self.run)
        return self.run(func, args, kwargs)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call one operator, whose layout is already decided."""
        if func == Tensor.__getitem__:
            return promotion.indexed(*args)
        if func is torch.lstm:
            return _lstm(args, kwargs)
        if func is not call_script:
            return promotion.call_promoting(func, args, kwargs)
        # A script that fails may be half done, so it gets no second try.
        if _has_writes(args[0]):
            return promotion.call_in_fp32(func, args, kwargs)
        return func(*args, **kwargs)


def call_in_mode(mode: OperatorMode | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` under `mode` alone. The mode of an enclosing model, or of a backward, waits meanwhile."""
    waiting = list(
        takewhile(lambda other: isinstance(other, OperatorMode), reversed(_torch.function_modes()))
    )
    for other in waiting:
        other.__exit__(None, None, None)
    try:
        with mode or nullcontext():
            return forward(*args, **kwargs)
    finally:
        for other in reversed(waiting):
            other.__enter__()


def _lstm(args: Any, kwargs: dict[str, Any]) -> Any:
    """Autocast hands an LSTM to oneDNN without asking whether this CPU has the kernel."""
    try:
        return promotion.call_promoting(torch.lstm, args, kwargs)
    except RuntimeError as error:
        if "primitive descriptor" not in str(error):
            raise
    return promotion.call_in_fp32(torch.lstm, args, kwargs)


def _has_writes(script: Any) -> bool:
    if _HAS_WRITES not in vars(script):
        graph = str(script.inlined_graph)
        found = any(f"aten::{name}{end}(" in graph for name in promotion.WRITE_NAMES for end in ("", "_"))
        setattr(script, _HAS_WRITES, found)
    return bool(getattr(script, _HAS_WRITES))


@cache
def _watch_torchscript() -> None:
    """Tell this mode and `Relaid` of calls into TorchScript, which PyTorch does not. Nobody else sees a change."""
    for kind in _torch.script_callables():
        kind.__call__ = _watched(kind.__call__)


def _watched(plain_call: Callable[..., Any]) -> Callable[..., Any]:
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(mode, OperatorMode) for mode in _torch.function_modes()):
            return handle_torch_function(call_script, tensors_in(args, kwargs), script, *args, **kwargs)
        restore_all(tensors_in(args, kwargs))
        return plain_call(script, *args, **kwargs)

    return call
