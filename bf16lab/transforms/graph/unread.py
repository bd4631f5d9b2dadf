"""Find out whether a model ever looks at some of its plain inputs, such as the ids beside a batch's tensors."""

import enum
from collections.abc import Collection
from itertools import count
from typing import Any, NoReturn

import torch
from torch import nn

from bf16lab.core import trees
from bf16lab.core.trees import Call
from bf16lab.transforms.modules.observe import Observation, observe
from bf16lab.transforms.modules.origins import Origin

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift divmod"
_OTHER = (
    "eq ne lt le gt ge hash bool len iter reversed contains getitem setitem delitem call repr str format bytes "
    "int float complex index round neg pos abs invert fspath"
)


class _Read(BaseException):
    """Not an `Exception`, so that the model's own handlers let it through."""


def _read(*_: object) -> NoReturn:
    raise _Read


class _StandIn:
    """It passes for a value's type, and stops the run at any other use."""

    __slots__ = ()
    index: int
    kind: type

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return type(self).kind
        return _read()


for _name in (*_OTHER.split(), *(side + name for name in _BINARY.split() for side in ("", "r"))):
    setattr(_StandIn, f"__{_name}__", _read)


def _is_value(_: str, value: Any) -> bool:
    return trees.is_value(value)


def _is_stand_in(_: str, value: Any) -> bool:
    return issubclass(type(value), _StandIn)


def passed_through(
    module: nn.Module, call: Call, indices: Collection[int], device: torch.device, seen: Observation
) -> dict[str, int] | None:
    """Where in its output a module returns some values of a call without having looked at them.

    Args:
        module: The module.
        call: Its arguments, in FP32.
        indices: The values in question, by their order in `trees.signature`.
        device: Where it runs.
        seen: Its run on `call`.

    Returns:
        The index of the value at each such path of the output, or None if the module may read one of them.
    """
    # `type(value)` cannot be answered for a stand-in, and `value is True` cannot be seen.
    if any("type" in ran.code.co_names and ran.origin is Origin.USER for ran in seen.code):
        return None
    numbers, found = count(), {}

    def replaced(_: str, value: Any) -> Any:
        if (index := next(numbers)) not in indices:
            return value
        if isinstance(value, (bool, enum.Enum)):
            raise _Read
        return type("StandIn", (_StandIn,), {"__slots__": (), "index": index, "kind": type(value)})()

    def noted(path: str, stand_in: Any) -> None:
        found[path] = type(stand_in).index

    def disguise(inputs: Call) -> Call:
        args, kwargs = inputs
        # The arguments are the values, not the tuple that holds them.
        args = tuple(trees.map_leaves(replaced, arg, _is_value) for arg in args)
        return args, {name: trees.map_leaves(replaced, arg, _is_value) for name, arg in kwargs.items()}

    try:
        blind = observe(module, call, device, root_hooks=False, prepare=disguise)
        output = trees.map_leaves(noted, blind.output, _is_stand_in)
    except (_Read, Exception):
        return None
    before, after = trees.tensors_of(seen.output), trees.tensors_of(output)
    same = len(before) == len(after) and all(map(torch.equal, before, after))
    return found if same and not blind.has_effects else None
