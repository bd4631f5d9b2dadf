"""Read, compare and put back what one mutable Python object holds."""

import gc
from collections import OrderedDict, deque
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from torch import Tensor

from bf16lab.core.trees import slot_names

MISSING: Any = object()
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


def class_namespace(kind: type) -> dict[str, Any]:
    """The dict behind a class's read-only `__dict__`. It must not be written to."""
    return gc.get_referents(vars(kind))[0]  # type: ignore[no-any-return]


def contents_of(holder: Any) -> dict[Any, Any]:
    """A shallow copy of what `holder` refers to, by key, index or attribute name."""
    if isinstance(holder, type):
        return dict(vars(holder))
    if isinstance(holder, dict):
        return dict(OrderedDict.items(holder) if isinstance(holder, OrderedDict) else dict.items(holder))
    if isinstance(holder, (list, deque)):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return {item: item for item in holder}
    if isinstance(holder, CellType):
        names = ["cell_contents"]
    elif isinstance(holder, FunctionType):
        names = ["__code__", "__defaults__", "__kwdefaults__"]
    else:
        names = ["__class__", *slot_names(holder)]
    found = {}
    for name in names:
        with suppress(AttributeError, ValueError):  # An empty slot or cell.
            found[name] = object.__getattribute__(holder, name)
    return found


def is_same(before: Any, after: Any) -> bool:
    """Whether code cannot tell two values apart: one object, or equal immutable values of one type."""
    if before is after:
        return True
    if type(before) is not type(after):
        return False
    if type(before) is tuple:
        return len(before) == len(after) and all(map(is_same, before, after))
    return type(before) in SCALARS and repr(before) == repr(after)


def changed_keys(before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
    return [key for key in before | after if not is_same(before.get(key, MISSING), after.get(key, MISSING))]


def put_back(holder: Any, before: dict[Any, Any], keys: list[Any]) -> None:
    """Make `holder` hold again under `keys` what it held `before`. A sequence or set is put back whole."""
    if isinstance(holder, (list, deque, set)):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(before.values())
    elif isinstance(holder, dict):
        kind: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
        whole = {key: value for key, value in contents_of(holder).items() if key not in keys}
        whole = {key: whole.get(key, value) for key, value in before.items()} | whole
        for key in set(keys) - whole.keys():
            kind.__delitem__(holder, key)
        reordered = list(whole) != list(holder)
        for key, value in whole.items():
            if reordered:
                kind.pop(holder, key, None)
            kind.__setitem__(holder, key, value)
    else:
        kind = type if isinstance(holder, type) else object
        for key in keys:
            if key in before:
                kind.__setattr__(holder, key, before[key])
            else:
                kind.__delattr__(holder, key)


def users_attributes(tensor: Tensor) -> dict[str, Any]:
    """What the user's code has set on a tensor."""
    if type(tensor).__module__.startswith("bf16lab") and not hasattr(tensor, "_conversion"):
        return {}  # A weight in training holds its other forms.
    return {name: value for name, value in vars(tensor).items() if name not in ("_conversion", "_copies")}
