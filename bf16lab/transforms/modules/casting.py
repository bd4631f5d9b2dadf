"""Convert a call's tensors without hiding what the call does to them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bf16lab.core import _torch, trees

Forward = Callable[..., Any]


def cast_floats(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    """Cast inside containers. Other objects, such as a cache that the model updates, keep their identity."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(target) if tensor.dtype == source else tensor

    if torch.compiler.is_dynamo_compiling():
        return _torch.traceable_map(cast, value)
    return trees.map_tensors(cast, value, enter=trees.is_container)


def with_cast_inputs(forward: Forward, source: torch.dtype, target: torch.dtype) -> Forward:
    """What `forward` writes to a converted tensor, or to a list or dict around one, reaches the caller's."""

    def converted(*args: Any, **kwargs: Any) -> Any:
        given = args, kwargs
        if torch.compiler.is_dynamo_compiling():
            args, kwargs = cast_floats(given, source, target)
            return forward(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # A tensor made in that mode does not count its writes.
            with torch.inference_mode(False), torch.no_grad():
                cast = cast_floats(given, source, target)
        else:
            cast = cast_floats(given, source, target)
        if cast is given:
            return forward(*args, **kwargs)
        pairs = [
            (old, new)
            for old, new in zip(trees.parts(given), trees.parts(cast), strict=True)
            if old is not new
        ]
        marks = [_mark(new) for _, new in pairs]
        output = forward(*cast[0], **cast[1])
        for (old, new), mark in zip(pairs, marks, strict=True):
            if _mark(new) == mark:
                continue
            if isinstance(old, Tensor):
                old.copy_(new)
            else:
                old.clear()
                (old.extend if isinstance(old, list) else old.update)(new)
        return output

    return converted


def in_fp32(forward: Forward, low: torch.dtype, device_type: str) -> Forward:
    """`forward` as a module in `keep_fp32` runs it."""

    def kept(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, enabled=False):
            return forward(*args, **kwargs)

    return with_cast_inputs(kept, low, torch.float32)


def _mark(value: Any) -> object:
    if isinstance(value, Tensor):
        return _torch.version(value)
    if isinstance(value, dict):
        return [(key, id(item)) for key, item in value.items()]
    return list(map(id, value)) if isinstance(value, list) else None
