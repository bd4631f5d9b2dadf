"""The mode in which a model's operators run, in training and under `enable_auto_mixed_precision`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from bf16lab import _torch
from bf16lab.transforms.promotion import call_promoting, tensors_in
from bf16lab.transforms.relayout import CONV_RANKS, Relaid, call_relaid, restore_all


class OperatorMode(TorchFunctionMode):
    """Accepts mixed dtypes, and runs convs in channels-last if asked. It is one mode, as each costs every call.

    Any function mode also turns off the attention fast path, which mishandles autocast.
    """

    def __init__(self, channels_last: bool) -> None:
        super().__init__()
        _watch_torchscript()
        self.channels_last = channels_last
        #: Whether some code may run again in backward, as a checkpoint's does.
        self.recomputes = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.run(func, args, kwargs or {})
        if _torch.saving_is_hooked() or _torch.in_custom_function():
            self.recomputes = True
        if Relaid in types or (self.channels_last and func in CONV_RANKS):
            return call_relaid(func, args, kwargs or {}, self.run)
        return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call one operator, whose layout is already decided."""
        return call_promoting(func, args, kwargs)


@cache
def _watch_torchscript() -> None:
    """Tell this mode and `Relaid` of calls into TorchScript, which PyTorch does not. Nobody else sees a change."""
    for kind in _torch.script_callables():
        kind.__call__ = _watched(kind.__call__)


def _watched(plain_call: Callable[..., Any]) -> Callable[..., Any]:
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(_torch.innermost_function_mode(), OperatorMode):
            return handle_torch_function(script, tensors_in(args, kwargs), *args, **kwargs)
        restore_all(tensors_in(args, kwargs))
        return plain_call(script, *args, **kwargs)

    return call
