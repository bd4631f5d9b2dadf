"""One call's inputs with their labels, and how to read them from what a `DataLoader` yields."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bf16lab.core import trees
from bf16lab.hardware.limits import free_bytes

_LABEL_KEYS = ("label", "labels", "target", "targets", "y")
#: About what a batch's Python objects take, beside its values.
_OVERHEAD_BYTES = 4096


@dataclass(repr=False, eq=False)
class Batch:
    """The inputs of one call, `model(*args, **kwargs)`, and the labels if there are any.

    Args:
        args: The positional inputs, or one tensor.
        kwargs: The keyword inputs.
        target: The labels.
    """

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    target: Any = None

    def __post_init__(self) -> None:
        self.args, self.kwargs = trees.as_call(self.args, self.kwargs)

    @property
    def samples(self) -> int:
        """The first dimension of the first tensor. With no tensor, the length of the first list, or else 1."""
        tensors = trees.named_tensors((self.args, self.kwargs)).values()
        lengths = [len(tensor) for tensor in tensors if tensor.ndim]
        lists = [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, list)]
        return next(iter(lengths or map(len, lists)), 1)


class _UnclearError(ValueError):
    """An item does not say which of its parts are inputs and which are labels."""


def read_batches(
    name: str, items: Iterable[Any], example: Batch, model: nn.Module, scored: bool
) -> list[Batch]:
    """Read each item as a batch, with the example as the pattern.

    Args:
        name: The option that gave the items, for error messages.
        items: Any iterable. It is read once, to its end.
        example: Tells how many inputs the model gets, and whether by position or by keyword.
        model: Its `forward` tells which keys of a dict are inputs.
        scored: Whether the workload has a metric or a loss, and so a use for labels.
    """
    if isinstance(items, (Mapping, Batch, str)) or not hasattr(items, "__iter__"):
        raise TypeError(f"{name} must be a list of batches or a DataLoader, not a {type(items).__name__}.")
    reader, batches = _Reader(example, model, scored or example.target is not None), []
    for index, item in enumerate(items if isinstance(items, (list, tuple, Tensor)) else _copies(name, items)):
        try:
            batches.append(item if isinstance(item, Batch) else reader.read(item))
        except _UnclearError as error:
            raise ValueError(
                f"{name}[{index}] {error}. Give Batch(args, kwargs, target) to say what each part is."
            ) from None
    if isinstance(items, Iterator) and not batches:
        raise ValueError(f"{name} is an iterator that yields nothing. It may have been used up already.")
    return batches


def _copies(name: str, items: Iterable[Any]) -> Iterator[Any]:
    """A copy of each item, for as long as they fit in memory twice: the worker holds them too.

    A generator may fill one buffer again and again, and each tensor from a loader's workers holds a file open.
    """
    room, held = free_bytes() // 2, 0

    def copy(_: str, array: Any) -> Any:
        nonlocal held
        if isinstance(array, np.ndarray):
            held += array.nbytes
            return array.copy()
        if array.is_cpu and array.layout == torch.strided:
            held += array.nbytes
        return array.detach().clone()

    for index, item in enumerate(items):
        yield trees.map_named(copy, item, kinds=(Tensor, np.ndarray), fresh=True)
        held += _OVERHEAD_BYTES
        if held > room:
            raise ValueError(
                f"{name} is too large to keep: its first {index + 1:,} batches take {held / 2**30:.2g} GB, "
                "half of the free memory. Give fewer, as with itertools.islice."
            )


class _Reader:
    def __init__(self, example: Batch, model: nn.Module, wants_labels: bool) -> None:
        self.example, self.wants_labels = example, wants_labels
        #: The example's keywords that hold no data, such as `use_cache=False`. They apply to every batch.
        self.options = {key: value for key, value in example.kwargs.items() if not trees.named_tensors(value)}
        self.keywords = [key for key in example.kwargs if key not in self.options]
        try:
            parameters = list(inspect.signature(model.forward).parameters.values())
        except ValueError:  # A traced model has no signature.
            parameters = []
        self.names = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.takes_any_keyword = any(p.kind == p.VAR_KEYWORD for p in parameters)
        positional = [p for p in parameters if p.kind != p.KEYWORD_ONLY and p.kind != p.VAR_KEYWORD]
        #: The names of the arguments that the example gives by position.
        self.positional = [p.name for p in positional if p.name in self.names][: len(example.args)]
        self.takes_more = len(positional) > self._count or any(p.kind == p.VAR_POSITIONAL for p in positional)

    @property
    def _count(self) -> int:
        """How many inputs a tuple must hold."""
        return len(self.example.args) or len(self.keywords)

    def read(self, item: Any) -> Batch:
        batch = self._mapping(dict(item)) if hasattr(item, "keys") else self._sequence(item)
        if batch.target is None and isinstance(self.example.target, Tensor):
            # An autoencoder's target is its input, and a transformers model takes its labels as one.
            inputs = dict[Any, Any]([*enumerate(batch.args), *batch.kwargs.items()])
            for key, value in [*enumerate(self.example.args), *self.example.kwargs.items()]:
                if value is self.example.target:
                    batch.target = inputs.get(key)
        return Batch(batch.args, self.options | batch.kwargs, batch.target)

    def _sequence(self, item: Any) -> Batch:
        parts, args = list(item) if isinstance(item, (tuple, list)) else [item], self.example.args
        takes_one_list = len(args) == 1 and isinstance(args[0], (tuple, list))
        if takes_one_list and parts and all(isinstance(part, Tensor) for part in parts):
            return Batch((item,))
        if len(parts) == 2 and self._holds_all_inputs(parts[0]):
            inputs = self.read(parts[0])
            return Batch(inputs.args, inputs.kwargs, parts[1])
        target = None
        if len(parts) == self._count + 1 and self._count:
            if self.takes_more and not self.wants_labels:
                raise _UnclearError(
                    "has one part more than the example has inputs, which could be labels or another input"
                )
            target = parts.pop()
        elif len(parts) > self._count or (len(parts) < self._count and self.example.target is not None):
            raise _UnclearError(f"has {len(parts)} parts, where the example's inputs are {self._count}")
        if not args and len(self.keywords) == 1:
            return Batch(kwargs={self.keywords[0]: parts[0]}, target=target)
        return Batch(tuple(parts), target=target)

    def _holds_all_inputs(self, part: Any) -> bool:
        """Whether `part` is the inputs in a pair such as `((a, b), labels)` or `({"x": x}, labels)`."""
        first = next(iter(self.example.args), None)
        if hasattr(part, "keys"):
            return not hasattr(first, "keys")
        return isinstance(part, (tuple, list)) and len(part) == self._count and isinstance(first, Tensor)

    def _mapping(self, item: dict[str, Any]) -> Batch:
        args = self.example.args
        as_one_argument = len(args) == 1 and hasattr(args[0], "keys") and set(args[0].keys()) <= item.keys()
        known = args[0] if as_one_argument else self.example.kwargs
        labels = [key for key in item if str(key).lower() in _LABEL_KEYS]
        # A key such as `y` is an input if the example gives the model an argument in its place.
        unnamed = [key for key in labels if key not in known and key not in self.positional]
        if not self.wants_labels:
            unnamed = [key for key in unnamed if key not in self.names]
        if len(unnamed) > 1:
            raise _UnclearError(f"has the keys {unnamed}, and each could be the labels")
        target = item.pop(unnamed[0]) if unnamed else None
        if target is None and self.example.target is not None:
            same = [key for key in known if key in item and _equal(known[key], self.example.target)]
            target = item[same[0]] if same else None
        if as_one_argument:
            return Batch((item,), target=target)
        strangers = [key for key in item if key not in known and key not in self.names]
        if len(args) == 1 and len(strangers) == 1 and not item.keys() & self.positional:
            return Batch((item.pop(strangers[0]),), item, target)
        if strangers and (not self.takes_any_keyword or (target is None and self.example.target is not None)):
            raise _UnclearError(
                f"has the keys {strangers}, which are neither the model's arguments nor one of {_LABEL_KEYS}"
            )
        return Batch(kwargs=item, target=target)


def _equal(one: Any, other: Any) -> bool:
    return isinstance(one, Tensor) and isinstance(other, Tensor) and one.to(other.device).equal(other)
