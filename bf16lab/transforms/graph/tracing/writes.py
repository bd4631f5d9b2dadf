"""Express an in-place write, also one through a view, with operators that write to nothing."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bf16lab.core import _torch
from bf16lab.transforms.graph.errors import CaptureError
from bf16lab.transforms.graph.nodes import aten

#: These views keep the order of the elements, so a reshape undoes them.
_RESHAPES = (
    *(aten.view, aten.view_as, aten.reshape, aten.reshape_as, aten.flatten, aten.unflatten, aten.squeeze),
    *(aten.unsqueeze, aten.alias, aten.detach, aten.contiguous, aten.to, aten.type_as),
)


@cache
def without_write(operator: Any) -> Any:
    """The operator that returns what an in-place one, such as `add_`, writes to its first argument."""
    name, parameters = operator.overloadpacket.__name__, _torch.parameters_of(operator)
    pure = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    if operator.namespace == "aten" and _torch.written_parameters(operator) == list(parameters)[:1]:
        packet = getattr(aten, pure, None)
        for overload in (getattr(packet, key) for key in (packet.overloads() if packet else ())):
            same = list(_torch.parameters_of(overload).values()) == list(parameters.values())
            if same and not _torch.writes_arguments(overload):
                return overload
    raise CaptureError(f"it writes to a tensor with {name}")


def written_into(
    parent: Tensor,
    value: Tensor,
    view: Any,
    args: Any,
    take: Callable[[Tensor], Tensor],
    call: Callable[..., Tensor],
) -> Tensor:
    """`parent` as it is after `value` is written to one of its views.

    Args:
        parent: The tensor that the view was taken of.
        value: The view's new values.
        view: The operator that took the view.
        args: Its arguments after `parent`.
        take: Takes the same view of another tensor.
        call: Records an operator, given with its arguments.
    """
    if view is aten.slice.Tensor:
        return call(aten.slice_scatter.default, parent, value, *args)
    if view is aten.select.int:
        return call(aten.select_scatter.default, parent, value, *args)
    if view is aten.transpose.int:
        return take(value)
    if value.dtype != parent.dtype:
        raise CaptureError("it writes to a tensor through a view of another dtype")
    shape = list(parent.shape)
    if view.overloadpacket in _RESHAPES:
        return call(aten.reshape.default, value, shape)
    # The same view of the elements' positions says where each value goes.
    positions = call(aten.arange.default, math.prod(shape), dtype=torch.int64, device=parent.device)
    targets = take(call(aten.reshape.default, positions, shape))
    flat = call(aten.index_put.default, call(aten.reshape.default, parent, [-1]), [targets], value)
    return call(aten.reshape.default, flat, shape)
