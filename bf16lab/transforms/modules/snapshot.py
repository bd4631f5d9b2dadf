"""All that a module's code can read, as it was at one moment. It can tell what changed since, and put that back."""

import copy
import ctypes
import gc
import logging
import pickle
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from bf16lab.core import _torch
from bf16lab.core.locks import ForkSafeLock
from bf16lab.transforms.modules.contents import (
    MISSING,
    changed_keys,
    class_namespace,
    contents_of,
    is_same,
    put_back,
)
from bf16lab.transforms.modules.hooks import is_capturing_hook, library_attributes
from bf16lab.transforms.modules.origins import Origin, origin_of
from bf16lab.transforms.modules.reach import Code, Reach, Route
from bf16lab.transforms.modules.sharing import TensorSnapshot

#: It stands between two holders, so that an item that moves from one to the next is a change.
_SEPARATOR = (MISSING,)
_COMPARING = ForkSafeLock()


@dataclass
class _Holder:
    value: Any
    route: Route
    #: The object, class or Python module whose attributes it holds, if it is such a namespace.
    owner: Any
    before: dict[Any, Any]


class _Opaque(NamedTuple):
    value: Any
    route: Route
    read: Callable[[Any], Any]
    before: Any


class Change(NamedTuple):
    route: Route
    #: The object that was changed, and a function that undoes that.
    target: Any
    undo: Callable[[], object]
    #: The values that it holds now and did not before.
    added: Sequence[Any] = ()


class Snapshot(Reach):
    """Give it the code that the module runs, here or with `add_code`."""

    def __init__(self, root: nn.Module, code: Iterable[Code] = ()) -> None:
        self.holders: list[_Holder] = []
        self.globals: list[tuple[dict[str, Any], str, Any]] = []
        self.tensors, self.tensor_routes = TensorSnapshot(), dict[int, Route]()
        self.opaque: list[_Opaque] = []
        #: Random generators, which a forward may draw from. They are no setting, so they are not guarded.
        self.generators: list[_Opaque] = []
        self.iterators: list[Route] = []
        #: Further things that the code depends on, each as a function and its result then.
        self.settings: list[tuple[Callable[[], Any], Any]] = []
        #: Functions under `functools.cache`.
        self.caches: list[Any] = []
        self.cached: list[tuple[Any, dict[int, Any]]] = []
        self._quick: _QuickCheck | None = None
        super().__init__(root)
        self.add_all(code)

    def add_all(self, code: Iterable[Code]) -> None:
        """Take in what these functions can read, while other threads may be asking what changed."""
        with _COMPARING:
            known = {ran.code for ran in self.code}
            for ran in code:
                if ran.code not in known:
                    self.add_code(ran)
            self._read_caches()

    def _read_caches(self) -> None:
        """Follow what the user's cached functions have returned so far, which the forward reads in their place."""
        own = [cache for cache in self.caches if origin_of(cache.__module__) is Origin.USER]
        self.cached = [(cache, _results_of(cache)) for cache in own]
        for cache, results in self.cached:
            self._queue += [(result, Route(cache.__name__, True)) for result in results.values()]
        self._walk()
        self._quick = None

    def add_code(self, ran: Code) -> None:
        super().add_code(ran)
        if ran.origin is Origin.USER and "requires_grad" in ran.names:
            flags = partial(_requires_grad, list(self.tensors.tensors))
            self.settings.append((flags, flags()))
        self._quick = None

    def found_holder(self, holder: Any, route: Route, owner: Any = None) -> None:
        self.holders.append(_Holder(holder, route, owner, contents_of(holder)))

    def found_global(self, namespace: dict[str, Any], name: str) -> None:
        self.globals.append((namespace, name, namespace[name]))

    def found_tensor(self, tensor: Tensor, route: Route) -> None:
        self.tensors.add(tensor)
        self.tensor_routes[id(tensor)] = route

    def found_opaque(self, value: Any, route: Route) -> None:
        if isinstance(value, (random.Random, np.random.RandomState, np.random.BitGenerator)):
            if not isinstance(value, random.SystemRandom):
                self.generators.append(_Opaque(value, route, _random_state, _random_state(value)))
        elif hasattr(type(value), "cache_info"):
            self.caches.append(value)
        elif isinstance(value, logging.Logger):
            if origin_of(value.name) is Origin.USER:  # A library's messages are not followed.
                self.settings.append((value.getEffectiveLevel, value.getEffectiveLevel()))
        elif isinstance(value, Iterator):
            self.iterators.append(route)
        else:
            read = _per_thread_values if isinstance(value, (ContextVar, threading.local)) else _memory
            self.opaque.append(_Opaque(value, route, read, read(value)))

    def changed(self) -> bool:
        """Whether the module could now compute something else. Where nothing changed, it takes microseconds."""
        quick = self._quick
        if quick is None or not quick.holds():
            with _COMPARING:
                quick = _QuickCheck(self)  # First, so that a change from now on is seen by one or the other.
                if any(self._changed_references(only_read=True)):
                    return True
                self._quick = quick
        for entry in self.opaque:
            if not is_same(entry.before, entry.read(entry.value)):
                return True
        for read, before in self.settings:
            if read() != before:
                return True
        for cache, results in self.cached:
            if not results.keys() <= _results_of(cache).keys():
                return True
        return self.tensors.changed()

    def stand_in_for_iterators(self) -> None:
        """Put a copy in the place of each iterator, which cannot be wound back. `changes` undoes that."""
        for holder in self.holders:
            if holder.route.shared or isinstance(holder.value, set):
                continue
            for key, value in holder.before.items():
                if isinstance(value, Iterator):
                    with suppress(TypeError):  # It cannot be copied.
                        put_back(holder.value, contents_of(holder.value) | {key: copy.deepcopy(value)}, [key])

    def changes(self) -> list[Change]:
        """Everything that was written since, whether or not the module reads it."""
        found = list(self._changed_references(only_read=False))
        for entry in (*self.opaque, *self.generators):
            if not is_same(entry.before, entry.read(entry.value)):
                found.append(Change(entry.route, entry.value, _undo_opaque(entry)))
        for tensor, _ in self.tensors.written():
            found.append(Change(self.tensor_routes[id(tensor)], tensor, self.tensors.restore))
        return found

    def _changed_references(self, *, only_read: bool) -> Iterator[Change]:
        for namespace, name, before in self.globals:
            if not is_same(before, namespace.get(name, MISSING)):
                undo = partial(namespace.__setitem__, name, before)
                yield Change(Route(name, True), namespace, undo, [namespace.get(name)])
        for holder in self.holders:
            now = contents_of(holder.value)
            keys = changed_keys(holder.before, now)
            if not keys and holder.owner is None and isinstance(holder.value, dict):
                keys = [] if list(now) == list(holder.before) else list(now)
            keys = [key for key in keys if self._matters(holder, key, now.get(key), only_read)]
            if keys:
                undo = partial(put_back, holder.value, holder.before, keys)
                yield Change(holder.route, holder.value, undo, [now.get(key) for key in keys])

    def _matters(self, holder: _Holder, key: Any, value: Any, only_read: bool) -> bool:
        if holder.owner is None:
            return key in holder.before or not is_capturing_hook(value)
        if isinstance(holder.owner, nn.Module) and key in library_attributes(holder.owner):
            return False
        if isinstance(holder.owner, (nn.ParameterList, nn.ParameterDict)):
            return True
        if key in self.names or key in _torch.MODULE_INTERNALS:
            return True
        return not str(key).startswith("__") and (self.computes_names or not only_read)


class _QuickCheck:
    """Every reference that a snapshot's holders have now, compared by address in a few calls into C."""

    def __init__(self, snapshot: Snapshot) -> None:
        values = [
            class_namespace(holder.value) if isinstance(holder.value, type) else holder.value
            for holder in snapshot.holders
        ]
        self.empty = [value for value in values if _is_empty(value)]
        self.holders = [part for value in values if not _is_empty(value) for part in (value, _SEPARATOR)]
        # The collector does not list a dict's keys if they are all strings.
        self.dicts = [
            h.value for h in snapshot.holders if h.owner is None and isinstance(h.value, dict) and h.value
        ]
        self.namespaces = [namespace for namespace, _, _ in snapshot.globals]
        self.names = [name for _, name, _ in snapshot.globals]
        #: Kept alive, so that no new object can take the address of one of them.
        self.references = self._references()
        self.addresses = _addresses(self.references)

    def _references(self) -> tuple[Any, ...]:
        return (
            *gc.get_referents(*self.holders),
            *chain.from_iterable(self.dicts),
            *map(dict.get, self.namespaces, self.names),
        )

    def holds(self) -> bool:
        try:
            return _addresses(self._references()) == self.addresses and not any(self.empty)
        except RuntimeError:  # Another thread is changing one of the dicts.
            return False


def _is_empty(value: Any) -> bool:
    return (
        type(value).__module__ in ("builtins", "collections")
        and isinstance(value, (dict, list, set, deque))
        and not value
    )


def _addresses(items: tuple[Any, ...]) -> bytes:
    """The pointers inside a tuple. Comparing these is twenty times as quick as `all(map(is_, ...))`."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def _requires_grad(tensors: list[Tensor]) -> list[bool]:
    return [tensor.requires_grad for tensor in tensors]


def _results_of(cache: Any) -> dict[int, Any]:
    """The results that a `functools.cache` holds, by id. A bounded one lists its keys among them."""
    if cache.cache_parameters()["maxsize"] is None:
        table = next(
            part for part in gc.get_referents(cache) if type(part) is dict and part is not vars(cache)
        )
        return {id(result): result for result in list(table.values())}
    parts = (part for part in gc.get_referents(cache) if not callable(part) and part is not vars(cache))
    return {id(part): part for part in parts if not _is_table_of_links(part)}


def _is_table_of_links(value: Any) -> bool:
    return type(value) is dict and all(type(link).__name__ == "_lru_list_elem" for link in value.values())


def _random_state(generator: Any) -> bytes:
    return pickle.dumps(generator.__getstate__())


def _per_thread_values(holder: Any) -> Any:
    if isinstance(holder, ContextVar):
        return holder.get(None)
    return tuple(vars(holder).items())


def _memory(value: Any) -> Any:
    array = np.asarray(value)
    return array.shape, array.dtype.str, array.tobytes()


def _undo_opaque(entry: _Opaque) -> Callable[[], object]:
    value, before = entry.value, entry.before
    if entry.read is _random_state:
        return lambda: value.__setstate__(pickle.loads(before))
    if isinstance(value, ContextVar):
        return lambda: value.set(before)
    if isinstance(value, threading.local):
        return lambda: put_back(vars(value), dict(before), list(vars(value)))
    if isinstance(value, bytearray):
        return lambda: value.__setitem__(slice(None), before[2])
    array = np.asarray(value)
    if array.dtype == object or array.shape != before[0]:
        return lambda: None
    return lambda: np.copyto(np.asarray(value), np.frombuffer(before[2], array.dtype).reshape(before[0]))
