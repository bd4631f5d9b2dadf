"""Find and replace the tensors inside a model's inputs and outputs.

Unlike pytree, this needs no registration: it also enters dataclasses and plain objects, such as a
key-value cache.
"""

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator
from itertools import chain
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

#: A call's positional and keyword arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, enum.Enum, range)
_CLOSED = (*_PLAIN, Tensor, type, ModuleType, torch.SymInt, torch.SymFloat, torch.SymBool)


class _Attribute(str):
    """A key that is read with getattr."""


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, _CLOSED) or callable(value):
        return []
    items = dict(value) if isinstance(value, dict) else {}
    names = list(getattr(value, "__dict__", ()))
    if not names and dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    return [*items.items(), *((_Attribute(n), getattr(value, n)) for n in names if n not in items)]


def _rebuild(value: Any, children: list[tuple[Any, Any]]) -> Any:
    if isinstance(value, tuple):
        items = [child for _, child in children]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    new = copy.copy(value)
    for key, child in children:
        if isinstance(key, _Attribute):
            object.__setattr__(new, key, child)
        else:
            new[key] = child
    return new


def is_container(value: Any) -> bool:
    """Whether `value` only carries data, so that a copy can stand in for it."""
    return isinstance(value, (tuple, list, dict)) or dataclasses.is_dataclass(value)


def map_named(
    function: Callable[[str, Any], Any],
    value: Any,
    *,
    kinds: type | tuple[type, ...] = Tensor,
    enter: Callable[[Any], bool] | None = None,
    fresh: bool = False,
) -> Any:
    """`value` with each tensor replaced by `function(path, tensor)`; `value` itself is not changed.

    What `enter` refuses is left whole. A part in which nothing changed keeps its identity, unless `fresh`.
    """
    if isinstance(value, kinds):
        return function("", value)
    parents: set[int] = set()

    def visit(path: str, part: Any) -> Any:
        if isinstance(part, kinds):
            return function(path, part)
        if isinstance(part, _PLAIN) or id(part) in parents or (enter and not enter(part)):
            return part
        parents.add(id(part))
        old = _children(part)
        new = [(key, visit(f"{path}.{key}" if path else str(key), child)) for key, child in old]
        parents.remove(id(part))
        changed = any(a[1] is not b[1] for a, b in zip(old, new, strict=True))
        return _rebuild(part, new) if changed or (fresh and isinstance(part, (list, dict))) else part

    return visit("", value)


def map_tensors(function: Callable[[Tensor], Any], value: Any, **options: Any) -> Any:
    return map_named(lambda _, tensor: function(tensor), value, **options)


def named_tensors(value: Any, enter: Callable[[Any], bool] | None = None) -> dict[str, Tensor]:
    """Each tensor in `value` under its dotted path. A bare tensor's path is empty."""
    found: dict[str, Tensor] = {}

    def record(path: str, tensor: Tensor) -> Tensor:
        found[path] = tensor
        return tensor

    map_named(record, value, enter=enter)
    return found


def parts(value: Any, parents: tuple[int, ...] = ()) -> Iterator[Any]:
    """`value` and everything inside it, depth first."""
    yield value
    if not isinstance(value, Tensor) and id(value) not in parents:
        for _, child in _children(value):
            yield from parts(child, (*parents, id(value)))


def clone(value: Any) -> Any:
    """A copy that a forward may write to. A tensor that appears twice is copied once."""
    copies = {id(t): t.detach().clone() for t in parts(value) if isinstance(t, Tensor)}
    return copy.deepcopy(value, {**{id(p): p for p in parts(value) if callable(p)}, **copies})


def stored_bytes(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The values as bytes on the CPU, without a copy where they are dense, and the order of their dimensions."""
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])
    stored = tensor.detach().resolve_conj().permute(order).cpu().contiguous()
    return stored.as_strided([stored.numel()], [1]).view(torch.uint8), order


def backward_nodes(*roots: Tensor) -> Iterator[Any]:
    """Each autograd node that a backward from `roots` would run."""
    seen, waiting = {None}, [root.grad_fn for root in roots]
    while waiting:
        node: Any = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


class OpaqueValueError(Exception):
    """A value that is more than data, such as a cache that the model updates."""


def signature(value: Any, tensors: list[Tensor], depth: int = 0) -> Any:
    """Everything about `value` but its tensors' sizes and contents. Appends the tensors to `tensors`."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise OpaqueValueError("a sparse or nested tensor")
        tensors.append(value)
        return value.dtype, value.device, value.ndim
    if isinstance(value, _PLAIN):
        return type(value), repr(value) if isinstance(value, float) else value
    if isinstance(value, type):
        return value
    if depth > 32 or not is_container(value):
        raise OpaqueValueError(f"a {type(value).__name__}")
    return type(value), *[(key, signature(child, tensors, depth + 1)) for key, child in _children(value)]


def as_call(args: Any, kwargs: Any) -> Call:
    """A user's `args` and `kwargs`, checked. A bare tensor is taken as the only argument."""
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, (tuple, list)):
        raise TypeError(
            f"args must be a tuple of the model's inputs, such as (x,), not {type(args).__name__}. "
            "Pass keyword inputs as kwargs={...}."
        )
    return tuple(args), dict(kwargs or {})


def device_of(model: torch.nn.Module, call: Any) -> torch.device:
    tensors = chain(model.parameters(), model.buffers(), named_tensors(call).values())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))
