"""A call into a model that may be trained: under `optimize_training`, or under the three-step switch."""

from typing import Any

import torch

from bf16lab.core import _torch
from bf16lab.core.modes import Autocast
from bf16lab.core.trees import Call
from bf16lab.transforms.eager.backward import Setting, cover_backward
from bf16lab.transforms.eager.operators import OperatorMode
from bf16lab.transforms.eager.relayout import restore_all
from bf16lab.transforms.modules.boundary import Boundary
from bf16lab.transforms.modules.casting import Forward


def call_for_training(
    boundary: Boundary,
    mode: OperatorMode | None,
    forward: Forward,
    call: Call,
    backward_settings: list[Setting],
) -> Any:
    """Cross the boundary, and have the call's backward run under the same conditions.

    Args:
        boundary: The modes of the call.
        mode: The mode that `forward` runs its operators in.
        forward: What to call.
        call: Its arguments.
        backward_settings: What must hold during its backward too.

    Returns:
        Its output, in FP32 and in the layout that the plain model gives.
    """
    device, (args, kwargs) = boundary.device_type, call
    if _torch.in_backward() and torch.is_autocast_enabled(device):
        # Checkpointing runs a part again, and needs just what it gave before.
        with Autocast(device, torch.get_autocast_dtype(device)):
            return forward(*args, **kwargs)

    def in_plain_layout(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if mode is not None and mode.channels_last:
            restore_all(output)
        return output

    first_node = _torch.next_node_number()
    output = boundary.call(in_plain_layout, args, kwargs)
    if backward_settings or (mode is not None and mode.recomputes):
        cover_backward(output, first_node, backward_settings, mode)
    return output
