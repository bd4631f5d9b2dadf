"""`enable_auto_mixed_precision`: mixed precision inside every module call, for programs written for IPEX 1.1.

It wraps `nn.Module.__call__`. Global hooks would do as much, but a keyboard interrupt skips the closing hook,
and would leave autocast on for the rest of a notebook.
"""

import threading
from functools import partial
from typing import Any

import torch
from torch import nn

from bf16lab.core import _torch
from bf16lab.core.modes import LOW_DTYPES, precision_is_set
from bf16lab.core.openmp import FullTeams, is_restricted
from bf16lab.transforms.eager.operators import OperatorMode, call_in_mode
from bf16lab.transforms.modules.boundary import Boundary, Entry
from bf16lab.transforms.modules.casting import Forward
from bf16lab.transforms.modules.inspection import native_dtype
from bf16lab.transforms.training import scripted
from bf16lab.transforms.training.calls import call_for_training
from bf16lab.transforms.training.scaling import LossScale, ScaledProducts

#: No optimizer skips a step here, so FP16 gradients are scaled with more room for their sums.
_FIXED_SCALE = 2.0**4


class _Switch:
    lock = threading.Lock()
    dtype: torch.dtype | None = None
    #: `nn.Module.__call__` as it was.
    plain_call: Any = None


def enable_auto_mixed_precision(
    mixed_dtype: torch.dtype | None = torch.bfloat16, train: bool = False
) -> None:
    """From now on, on every thread, run convs and matmuls inside module calls on the CPU in 16 bits.

    Weights and outputs stay FP32.

    Args:
        mixed_dtype: `torch.bfloat16`, `torch.float16`, or None to turn it off.
        train: Ignored, and there for IPEX's callers. Training needs no flag.
    """
    if mixed_dtype not in (None, *LOW_DTYPES.values()):
        raise ValueError(f"mixed_dtype must be torch.bfloat16, torch.float16 or None, not {mixed_dtype!r}.")
    with _Switch.lock:
        if _Switch.dtype is None and mixed_dtype is not None:
            _Switch.plain_call = nn.Module.__call__
            nn.Module.__call__ = _call  # type: ignore[method-assign]
        elif _Switch.dtype is not None and mixed_dtype is None:
            nn.Module.__call__ = _Switch.plain_call  # type: ignore[method-assign]
        _Switch.dtype = mixed_dtype
        scripted.forget()


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    low = _Switch.dtype
    # A trace records the FP32 model. The switch applies when that is called.
    if low is None or torch.compiler.is_compiling() or precision_is_set() or _torch.is_jit_tracing():
        return _Switch.plain_call(module, *args, **kwargs)
    forward: Forward = partial(_Switch.plain_call, module)
    if isinstance(vars(module).get("forward"), Entry):  # It has a recipe of its own.
        return forward(*args, **kwargs)
    is_native = next(module.parameters(), torch.empty(0)).dtype == low and native_dtype(module) == low
    mode = OperatorMode(channels_last=True)
    if low == torch.float16 and torch.is_grad_enabled() and not is_native:
        mode = ScaledProducts(True, LossScale(_FIXED_SCALE), "cpu")
    forward = partial(call_in_mode, mode, forward)
    if isinstance(module, torch.jit.ScriptModule) and not _torch.in_backward():
        forward = scripted.frozen_forward(module, forward, low)
    boundary = Boundary(device_type="cpu", autocast=low, tf32=None, low=None if is_native else low)
    return call_for_training(boundary, mode, forward, (args, kwargs), [FullTeams] if is_restricted() else [])
