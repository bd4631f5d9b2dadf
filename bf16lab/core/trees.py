"""Find and replace the tensors inside a model's inputs and outputs.

Unlike pytree, this needs no registration: it also enters dataclasses and plain objects, such as a
key-value cache.
"""

import copy
import dataclasses
import datetime
import enum
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from pathlib import PurePath
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor

#: A call's positional and keyword arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]

#: Immutable values with nothing inside.
PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, enum.Enum, range, type(...)),
    *(torch.dtype, torch.device, np.number, np.bool_, PurePath, UUID, datetime.date, datetime.timedelta),
)
_CLOSED = (*PLAIN, Tensor, type, ModuleType, torch.SymInt, torch.SymFloat, torch.SymBool)
#: Two of CPython's flags on a class.
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


class _Attribute(str):
    """A key that is read with getattr."""


def slot_names(value: Any) -> list[str]:
    """The attributes that an object of a Python class keeps in `__slots__`."""
    kind: type = type(value)
    return _slot_names(kind)


@cache
def _slot_names(kind: type) -> list[str]:
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = (item for base in classes for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _children(value: Any) -> list[tuple[Any, Any]]:
    if issubclass(type(value), (tuple, list, deque)):
        return list(enumerate(value))
    if type(value) is dict:
        return list(value.items())
    if callable(value) or isinstance(value, _CLOSED):
        return []
    items = dict(value) if isinstance(value, dict) else {}
    names = list(getattr(value, "__dict__", ()))
    names += [name for name in slot_names(value) if hasattr(value, name)]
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


def is_python_class(kind: type) -> bool:
    """Whether a `class` statement made it, so that its objects have no state in C."""
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and "__new__" not in vars(kind)


def can_rebuild(value: Any) -> bool:
    """Whether all that `value` holds is in its items and attributes, so that a copy of those is a whole copy."""
    if isinstance(value, (tuple, list, dict, deque, SimpleNamespace)):
        return True
    in_python = all(kind is object or is_python_class(kind) for kind in type(value).__mro__)
    return in_python and type(value) is not object and not (callable(value) or isinstance(value, _CLOSED))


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
        if isinstance(part, PLAIN) or id(part) in parents or (enter and not enter(part)):
            return part
        parents.add(id(part))
        old = _children(part)
        new = [(key, visit(f"{path}.{key}" if path else str(key), child)) for key, child in old]
        parents.remove(id(part))
        changed = any(a[1] is not b[1] for a, b in zip(old, new, strict=True))
        return (
            _rebuild(part, new)
            if changed or (fresh and can_rebuild(part) and not isinstance(part, tuple))
            else part
        )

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
    for tensor in tensors_of(value):
        if type(tensor) is Tensor:
            vars(copies[id(tensor)]).update(vars(tensor))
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


def is_value(value: Any) -> bool:
    """Whether `value` is plain, or a list of plain values of one type, such as the names of a batch's rows."""
    if type(value) in (list, tuple):
        return len(set(map(type, value))) == 1 and isinstance(value[0], PLAIN)
    return isinstance(value, PLAIN)


def signature(value: Any, tensors: list[Tensor], values: list[Any], depth: int = 0) -> Any:
    """The structure of `value`. Appends its tensors to `tensors`, and what `is_value` accepts to `values`."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise OpaqueValueError("a sparse or nested tensor")
        if type(value) is not Tensor and not isinstance(value, torch.nn.Parameter):
            raise OpaqueValueError(f"a {type(value).__name__}")
        if value.__dict__:
            raise OpaqueValueError("a tensor with attributes of its own")
        tensors.append(value)
        return value.dtype, value.device, value.ndim
    if is_value(value):
        values.append(value)
        return type(value)
    if isinstance(value, type):
        return value
    if depth > 32 or not is_container(value):
        raise OpaqueValueError(f"a {type(value).__name__}")
    return type(value), *[
        (key, signature(child, tensors, values, depth + 1)) for key, child in _children(value)
    ]


def call_signature(call: Call, tensors: list[Tensor], values: list[Any]) -> Any:
    """As `signature`, for the arguments of a call."""
    args, kwargs = call
    inner = [signature(value, tensors, values) for value in (*args, *kwargs.values())]
    return *inner, *kwargs


def call_parts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Each argument of a call, and everything inside it."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        else:
            found += parts(value)
    return found


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors in `value`, in the order of `signature`."""
    return [part for part in parts(value) if isinstance(part, Tensor)]


def map_leaves(function: Callable[[str, Any], Any], value: Any, is_leaf: Callable[[str, Any], bool]) -> Any:
    """`value` with each part that `is_leaf(path, part)` accepts replaced by `function(path, part)`."""

    def visit(path: str, part: Any, parents: tuple[int, ...]) -> Any:
        if is_leaf(path, part):
            return function(path, part)
        old = [] if id(part) in parents else _children(part)
        inner = (*parents, id(part))
        new = [(key, visit(f"{path}.{key}" if path else str(key), child, inner)) for key, child in old]
        changed = any(a[1] is not b[1] for a, b in zip(old, new, strict=True))
        return _rebuild(part, new) if changed else part

    return visit("", value, ())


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
