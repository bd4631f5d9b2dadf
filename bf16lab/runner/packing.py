"""A workload as it is sent, and what tells that it has changed."""

import contextvars
import pickle
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from bf16lab.core import _torch
from bf16lab.runner import module_state, transport
from bf16lab.runner.libraries import is_installed, is_users, is_users_function
from bf16lab.workloads import Workload


@dataclass(frozen=True)
class Packed:
    pickled: transport.Pickled
    #: The state of each name that the code reads in the user's modules, such as "config.GAIN".
    settings: dict[str, str]


class _Assignments:
    """Stands for the assignments in the user's modules. They are known only once all before it is pickled."""


def _first(value: Any, *_: object) -> Any:
    return value


def _assigned(assignments: list[Any], rest: list[Any]) -> list[Any]:
    return assignments + rest


class _WorkloadPickler(transport.Pickler):
    """Also sends the settings that the pickled code reads from modules which the worker imports."""

    def __init__(self) -> None:
        super().__init__()
        self.reads = module_state.Reads()
        self.settings: dict[str, str] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _Assignments):
            found = self.reads.new_assignments()
            sendable = [assignment for assignment in found if self._record(assignment)]
            return (_assigned, (sendable, _Assignments())) if found else (list, ())
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            self.reads.add_module(value.__name__)
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType):
            self.reads.add_function(value)
        if reduced is NotImplemented and (isinstance(value, (type, FunctionType)) or _is_wrapper(value)):
            self.reads.add_imported(value)
        return reduced

    def _record(self, assignment: module_state.Assignment) -> bool:
        """Note a setting's digest, and return whether it can be sent.

        For a value that cannot, such as a lock, the worker keeps what its own import made.
        """
        name = ".".join([assignment.module, *assignment.path])
        try:
            self.settings[name] = transport.pack(assignment.value).digest()
        except Exception:
            if _holds_settings(assignment.value):
                raise pickle.PicklingError(f"{name} holds something that cannot be pickled") from None
            return False
        return True


def _holds_settings(value: Any) -> bool:
    """Whether an object that cannot be pickled may hold values that a fresh import would lack."""
    if isinstance(value, threading.local):
        return bool(vars(value))
    if isinstance(value, contextvars.ContextVar):
        return value in contextvars.copy_context()
    return isinstance(value, (dict, list, tuple, SimpleNamespace)) or is_users(type(value).__module__)


def _is_wrapper(value: Any) -> bool:
    """Whether it is a decorated function, such as one under `functools.cache`, which is pickled by name."""
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", ())


class _LenientPickler(_WorkloadPickler):
    """For a digest only: what cannot be pickled counts by its type."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        known = type(value) in self.dispatch_table or isinstance(value, (type, FunctionType))
        if reduced is not NotImplemented or known:
            return reduced
        try:
            return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            return str, (type(value).__name__,)

    def _record(self, assignment: module_state.Assignment) -> bool:
        return True


class _Call:
    """Unpickles as the result of a call. The arguments are pickled in order."""

    def __init__(self, function: Any, *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> Any:
        return self.function, self.args


def _with_settings(value: Any, *more: Any) -> _Call:
    """Unpickles as `value`, and makes the assignments that its code depends on."""
    return _Call(_first, value, more, _Call(module_state.apply, _Assignments(), module_state.this_process()))


def _kinds(workload: Workload) -> list[Any]:
    return list(dict.fromkeys(type(module) for module in workload.model.modules()))


def _pack(pickler: _WorkloadPickler, workload: Workload, *more: Any) -> transport.Pickled:
    for kind in _kinds(workload):
        pickler.reads.add_layer_class(kind)
    names = {kind.__module__ for kind in _kinds(workload) if is_users(kind.__module__)}
    by_value = [sys.modules[name] for name in names if name in sys.modules]
    return pickler.pack(_with_settings(workload, *more), by_value)


def _patched(workload: Workload) -> list[tuple[str, Any]]:
    """What the user has put into torch or the layers' libraries, which the worker would import unpatched."""
    bases = [base for kind in _kinds(workload) for base in kind.__mro__ if not is_users(base.__module__)]
    homes = [sys.modules[base.__module__] for base in bases if base.__module__ in sys.modules]
    patches = [
        (f"{owner.__name__}.{name} has been patched", value)
        for owner in dict.fromkeys([*bases, *homes, torch, torch.Tensor, torch.nn.functional])
        for name, value in list(vars(owner).items())
        if is_users_function(value)
    ]
    return patches + [
        ("a hook is registered for all modules", hook) for hook in _torch.hooks_of_all_modules()
    ]


def pack_workload(workload: Workload) -> Packed:
    """Pickle a workload for the worker, with the settings that its code reads.

    The user's own layers go by value: importing them again would lose what was patched or set since.
    """
    if patches := _patched(workload):
        raise pickle.PicklingError(patches[0][0])
    pickler = _WorkloadPickler()
    return Packed(_pack(pickler, workload), pickler.settings | pickler.reads.definitions)


def pack_request(request: Any) -> transport.Pickled:
    """Pickle a request, which may hold the user's code too, such as the metric of `tune`."""
    return _WorkloadPickler().pack(_with_settings(request))


def fingerprint(workload: Workload) -> str:
    """A digest that changes with the data, and with the model's weights, attributes, code and settings."""
    try:
        return _pack(_LenientPickler(), workload, _patched(workload)).digest()
    except Exception:
        return transport.content_digest([list(workload.model.state_dict().items()), workload.all_batches])


def source_times() -> dict[str, float]:
    """When each of the user's own imported files was changed. The worker cannot reload them."""
    times = {}
    for module in list(sys.modules.values()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and not is_installed(path):
            with suppress(OSError):
                times[path] = Path(path).stat().st_mtime
    return times


def require_workload(workload: object) -> Workload:
    if not isinstance(workload, Workload):
        raise TypeError(
            f"Expected a Workload, not {type(workload).__name__}. "
            "Make one with load_workload(name) or Workload(model, args=(x,))."
        )
    return workload
