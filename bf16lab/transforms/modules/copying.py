"""Copy a module tree so that nothing in the copy leads back to the original."""

import copyreg
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache
from io import IOBase
from types import BuiltinMethodType, CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from bf16lab.core import _torch
from bf16lab.core.trees import is_python_class, slot_names
from bf16lab.transforms.modules.closures import ReboundGlobals, globals_read, references
from bf16lab.transforms.modules.contents import SCALARS, users_attributes
from bf16lab.transforms.modules.installing import Wrapper, own_attributes
from bf16lab.transforms.modules.origins import Origin, origin_of
from bf16lab.transforms.modules.sharing import lazy_copy

#: How many objects are searched for a way from a function back to the model.
_SEARCH_LIMIT = 2000
_CHANNELS = ("queue", "threading", "multiprocessing", "asyncio", "concurrent", "socket")


def copy_module_tree(
    model: nn.Module, convert: Callable[[Tensor], Tensor] = lazy_copy, *, for_pickling: bool = False
) -> nn.Module:
    """A copy of `model` in which each tensor is `convert(tensor)`.

    Tied tensors stay tied, and closures, bound methods and hooks reach the copy's layers. It works where
    `copy.deepcopy` does not: tensors with a gradient history are detached, and a value that cannot be copied,
    such as a lock, is shared. torch.compile's wrappers are left out. A module's `__del__` could close what the copy
    shares, so only a copy that is `for_pickling` keeps it.
    """
    with _torch.plain_functions(), torch.inference_mode(False), torch.no_grad():
        return _Copier(convert, for_pickling).run(model)  # type: ignore[no-any-return]


def fp32_copy(model: nn.Module) -> nn.Module:
    """A plain copy of an optimized model or of a part of one, with its weights as its FP32 calls read them."""

    def in_fp32(tensor: Tensor) -> Tensor:
        narrows = tensor.dtype == torch.float64 and hasattr(tensor, "_conversion")  # A `ConvertedTensor`.
        return tensor.data.float() if narrows else lazy_copy(tensor)

    return copy_module_tree(model, in_fp32)


class _Copier:
    def __init__(self, convert: Callable[[Tensor], Tensor], for_pickling: bool) -> None:
        self.convert, self.for_pickling = convert, for_pickling
        #: The copy of each object by its id, as `copy.deepcopy` keeps it, and the originals, so that no id is reused.
        self.memo: dict[int, Any] = {}
        self.originals: list[Any] = []
        self.storages: dict[Any, Any] = {}
        #: Functions whose closures are filled last, when it is known what belongs to the model.
        self.functions: list[tuple[FunctionType, FunctionType]] = []
        self.hooks: set[int] = set()

    def run(self, model: nn.Module) -> Any:
        modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        plain = [module for module in modules if _torch.uncompiled(module) is module]
        for module in plain:
            self._start_module(module)
        for module in plain:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self.copy(tensor)
        for module in plain:
            self._fill_module(module, hooks=False)
        for module in plain:
            self._fill_module(module, hooks=True)
        copied = self.copy(model)
        while self.functions:
            self._fill_function(*self.functions.pop())
        return copied

    def _note(self, original: Any, copied: Any) -> Any:
        self.memo[id(original)] = copied
        self.originals.append(original)
        return copied

    def _start_module(self, module: nn.Module) -> Any:
        for table in _torch.forward_hooks(module):  # A hook's handle refers to its table.
            self._note(table, type(table)())
        return self._note(module, object.__new__(_own_class(module, self.for_pickling)))

    def _fill_module(self, module: nn.Module, *, hooks: bool) -> None:
        copied, tables = self.memo[id(module)], _torch.forward_hooks(module)
        for name, value in own_attributes(module).items():
            if any(value is table for table in tables):
                if hooks:
                    vars(copied)[name] = self.memo[id(value)]
                    vars(copied)[name].update({key: self._hook(hook) for key, hook in value.items()})
            elif isinstance(value, (MethodType, BuiltinMethodType)):
                # Only on the second pass is it known whether a method's object belongs to the model.
                vars(copied)[name] = self.copy(value) if hooks else value
            elif not hooks and name != "_compiled_call_impl":
                empty = name in _torch.MODULE_INTERNALS and isinstance(value, (dict, set)) and not value
                vars(copied)[name] = type(value)() if empty else self.copy(value)
        if not hooks:
            self._copy_slots(module, copied)

    def _copy_slots(self, original: Any, copied: Any) -> None:
        for name in slot_names(original):
            if hasattr(original, name):
                object.__setattr__(copied, name, self.copy(getattr(original, name)))

    def _hook(self, hook: Any) -> Any:
        """An object in which the user collects a hook's results stays the user's, unless the model holds it too."""
        owner = getattr(hook, "__self__", hook)
        is_collector = origin_of(type(owner).__module__) is not Origin.RUNTIME and not isinstance(
            owner, nn.Module
        )
        if is_collector and id(owner) not in self.memo:
            return hook
        self.hooks.add(id(hook))
        return self._if_it_reaches_the_model(hook) if hasattr(hook, "keywords") else self.copy(hook)

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if id(value) in self.memo:
            return self.memo[id(value)]
        if kind in weakref.ProxyTypes:
            return weakref.proxy(self._if_it_reaches_the_model(value.__repr__.__self__))
        if isinstance(value, (type, ModuleType, property)):
            return value
        if isinstance(value, nn.Module) and _torch.uncompiled(value) is not value:
            return self.copy(_torch.uncompiled(value))
        if isinstance(value, Wrapper):
            return self.copy(value.__wrapped__)
        if isinstance(value, Tensor) and not is_lazy(value):
            return self._note(value, self._tensor(value))
        if kind is dict:
            copied = self._note(value, {})
            copied.update((self.copy(key), self.copy(item)) for key, item in list(value.items()))
            return copied
        if kind is list:
            copied = self._note(value, [])
            copied.extend(map(self.copy, list(value)))
            return copied
        if kind in (tuple, set, frozenset):
            return self._note(value, kind(map(self.copy, value)))
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            return MethodType(self.copy(value.__func__), self._receiver(value.__self__))
        if kind is BuiltinMethodType:
            owner = self._receiver(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if kind is weakref.ref:
            target = self._if_it_reaches_the_model(value())
            return value if target is value() else weakref.ref(target)
        if hasattr(kind, "cache_info"):
            wrapped = self._if_it_reaches_the_model(value.__wrapped__)
            return value if wrapped is value.__wrapped__ else lru_cache(**value.cache_parameters())(wrapped)
        if _is_shared(value):
            return value
        if kind is GeneratorType:
            return _UncopiedGenerator(value.__qualname__)
        try:
            return self._object(value)
        except Exception:
            return self._note(value, value)

    def _receiver(self, owner: Any) -> Any:
        """The object of a bound method. One that the model does not hold is the user's, as a callback's is."""
        return self.copy(owner) if isinstance(owner, nn.Module) else self._if_it_reaches_the_model(owner)

    def _tensor(self, tensor: Tensor) -> Tensor:
        value = self.convert(tensor)
        if _torch.is_dense(tensor) and tensor.numel() and _torch.is_dense(value):
            # Views of one storage stay so, where converting copied all of that storage.
            storage = tensor.untyped_storage()
            geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
            whole = value.untyped_storage().nbytes() == storage.nbytes() and value.dtype == tensor.dtype
            if whole and geometry == (value.storage_offset(), value.shape, value.stride()):
                first = self.storages.setdefault(storage, value)
                if first is not value:
                    value = value.new_empty(0).set_(first.untyped_storage(), *geometry)
        # `requires_grad` stays, since PyTorch picks kernels by it.
        copied = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
        self._note(tensor, copied)
        if not type(tensor).__module__.startswith("bf16lab") and _torch.is_dense(tensor):
            copied.__class__ = type(tensor)
        vars(copied).update({name: self.copy(item) for name, item in users_attributes(tensor).items()})
        return copied

    def _object(self, value: Any) -> Any:
        """What `copy.deepcopy` does, with this class's rules for the parts."""
        if isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule):
            copied = self._start_module(value)
            self._fill_module(value, hooks=False)
            self._fill_module(value, hooks=True)
            return copied
        if hasattr(type(value), "__deepcopy__"):
            return self._note(value, value.__deepcopy__(self.memo))
        if origin_of(type(value).__module__) is Origin.USER and _has_only_attributes(value):
            # Its `__getstate__` is for files, and may leave out what the forward reads.
            copied = self._note(value, object.__new__(type(value)))
            for name, item in getattr(value, "__dict__", {}).items():
                vars(copied)[name] = self.copy(item)
            self._copy_slots(value, copied)
            return copied
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return value
        make, args = reduced[:2]
        state, items, pairs = [*reduced[2:], None, None, None][:3]
        copied = self._note(value, make(*map(self.copy, args)))
        if copied is value:
            return value
        if getattr(value, "__dict__", None) is value:  # A dict whose items are its attributes.
            copied.__dict__ = copied
        elif state is not None and hasattr(type(copied), "__setstate__"):
            copied.__setstate__(self.copy(state))
        elif state is not None:
            attributes = state[0] if isinstance(state, tuple) else state
            if attributes:
                vars(copied).update({name: self.copy(item) for name, item in attributes.items()})
            self._copy_slots(value, copied)
        for item in items or ():
            copied.append(self.copy(item))
        for key, item in pairs or ():
            copied[self.copy(key)] = self.copy(item)
        return copied

    def _function(self, function: FunctionType) -> FunctionType:
        """A function with a closure of its own. Its cells are the original's, but for those that reach the model."""
        named = globals_read(function)
        bound = function.__closure__ or function.__defaults__ or function.__kwdefaults__ or named
        if not bound or not self._reaches_the_model(function, hook=id(function) in self.hooks):
            return function
        hook = id(function) in self.hooks
        cells = tuple(
            self.memo.get(id(cell)) or self._note(cell, CellType())
            if self._reaches_the_model(cell, hook)
            else cell
            for cell in function.__closure__ or ()
        )
        rebinds = any(map(self._is_part, named.values()))
        namespace = ReboundGlobals(function.__globals__) if rebinds else function.__globals__
        copied = FunctionType(function.__code__, namespace, function.__name__, None, cells)
        vars(copied).update(vars(function))
        copied.__qualname__, copied.__module__ = function.__qualname__, function.__module__
        self.functions.append((function, copied))
        return self._note(function, copied)  # type: ignore[no-any-return]

    def _fill_function(self, function: FunctionType, copied: FunctionType) -> None:
        for old, new in zip(function.__closure__ or (), copied.__closure__ or (), strict=True):
            if new is not old:
                new.cell_contents = self.copy(old.cell_contents)
        rebind = self._if_it_reaches_the_model
        copied.__defaults__ = function.__defaults__ and tuple(map(rebind, function.__defaults__))
        copied.__kwdefaults__ = {
            name: rebind(value) for name, value in (function.__kwdefaults__ or {}).items()
        }
        if copied.__globals__ is not function.__globals__:
            for name, value in globals_read(function).items():
                if self._is_part(value):
                    copied.__globals__[name] = self.copy(value)

    def _is_part(self, value: Any) -> bool:
        return type(value) not in SCALARS and self.memo.get(id(value), value) is not value

    def _if_it_reaches_the_model(self, value: Any) -> Any:
        return self.copy(value) if self._reaches_the_model(value, hook=False) else value

    def _reaches_the_model(self, start: Any, hook: bool) -> bool:
        waiting, seen = [start], set[int]()
        while waiting and len(seen) < _SEARCH_LIMIT:
            value = waiting.pop()
            if self._is_part(value) and not isinstance(value, (CellType, FunctionType)):
                return True
            if type(value) not in SCALARS and id(value) not in seen:
                seen.add(id(value))
                waiting += references(value, from_hook=hook)
        return False


class _UncopiedGenerator:
    """It stands where the original has a running generator, which can be neither copied nor shared."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __iter__(self) -> "_UncopiedGenerator":
        return self

    def __next__(self) -> Any:
        raise ValueError(
            f"The model draws from the generator {self.name}, and a running generator cannot be copied. "
            "Keep that state in an attribute."
        )


def _has_only_attributes(value: Any) -> bool:
    return all(kind is object or is_python_class(kind) for kind in type(value).__mro__)


def _is_shared(value: Any) -> bool:
    """Whether a copy of a value would not stand for it: a channel, a resource, or a marker that is compared by `is`."""
    kind = type(value)
    if isinstance(value, nn.Module):
        return False
    if kind is object or kind.__module__.partition(".")[0] in _CHANNELS or hasattr(kind, "__del__"):
        return not isinstance(value, Iterator) or isinstance(value, IOBase)
    is_empty = _has_only_attributes(value) and not getattr(value, "__dict__", None) and not slot_names(value)
    return is_empty and any(
        value is other for other in getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()
    )


def _own_class(module: nn.Module, for_pickling: bool) -> type:
    """The module's class, or a copy of it where torch made that class for this one module and goes on editing it."""
    kind: type = vars(type(module)).get("_bf16lab_plain_class", type(module))
    if is_parametrized(module):
        return type(kind.__name__, kind.__bases__, dict(vars(kind)))
    if isinstance(module, torch.fx.GraphModule):
        return type(kind.__name__, (kind,), {"forward": type(module).forward})
    if hasattr(kind, "__del__") and not for_pickling:
        return type(kind.__name__, (kind,), {"__del__": lambda _: None, "_bf16lab_plain_class": kind})
    return kind
