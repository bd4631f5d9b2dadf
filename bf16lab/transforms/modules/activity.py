"""Follow a forward through Python's profiler: which functions run, and which calls reach outside the model."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FrameType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any

import torch

from bf16lab.transforms.modules.origins import Origin, origin_of
from bf16lab.transforms.modules.reach import Code

#: The native modules whose functions only compute. Any other, such as `time`, may differ from call to call.
_COMPUTING = {
    *("builtins", "torch", "numpy", "math", "cmath", "operator", "itertools", "functools", "collections"),
    *("abc", "re", "sre", "sys", "contextvars", "weakref", "thread", "warnings", "struct", "bisect", "heapq"),
    *("string", "typing", "json", "pickle", "array", "codecs", "unicodedata", "statistics", "decimal"),
}
_OUTSIDE_BUILTINS = frozenset({"print", "open", "input"})
#: What these do is no part of the model's result.
_MUTED = ("importlib", "_frozen_importlib", "warnings", "logging", "inspect", "linecache")
_NATIVE_METHODS = (MethodDescriptorType, ClassMethodDescriptorType, BuiltinFunctionType)


@contextmanager
def profiled_by(function: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Inside, `function` is this thread's profiler. The user's own goes on afterwards."""
    earlier = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(earlier if callable(earlier) else None)
        if hasattr(earlier, "enable"):  # cProfile is not a Python function.
            earlier.enable()  # type: ignore[union-attr]


class Activity:
    """Inside, each function that this thread starts for the first time is handed to `on_code`."""

    def __init__(self, on_code: Callable[[Code], None]) -> None:
        self.on_code = on_code
        self.code: dict[CodeType, Code] = {}
        #: The names of the functions called that read or write something outside the model.
        self.outside: list[str] = []
        #: Each of torch's generators that was reseeded, with its state before.
        self.reseeded: dict[torch.Generator, torch.Tensor] = {}
        self._muted: FrameType | None = None
        self._thread, self._collecting = threading.get_ident(), False

    def __enter__(self) -> "Activity":
        gc.callbacks.append(self._collection)
        self._profiling = profiled_by(self._event)
        self._profiling.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._profiling.__exit__(None, None, None)
        gc.callbacks.remove(self._collection)

    def _collection(self, phase: str, _: object) -> None:
        """The finalizers that the garbage collector runs, such as those of compiled code, are not the model's."""
        if threading.get_ident() == self._thread:
            self._collecting = phase == "start"

    def _event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._collecting or frame.f_code is self._collection.__code__:
            return
        if self._muted is not None:
            if event == "return" and frame is self._muted:
                self._muted = None
            elif event == "call" and frame.f_code.co_name == "_log" and _is_users(self._muted.f_back):
                self.outside.append("a logger")
        elif event == "call" and frame.f_code not in self.code:
            name = str(frame.f_globals.get("__name__"))
            if name.partition(".")[0] in _MUTED or frame.f_code.co_name == "__torch_dispatch__":
                self._muted = frame
            else:
                self.code[frame.f_code] = ran = Code(frame.f_code, frame.f_globals)
                self.on_code(ran)
        elif event == "c_call":
            self._native_call(frame, function)

    def _native_call(self, frame: FrameType, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        if issubclass(type(owner), torch.Tensor):
            return
        if type(owner) is torch.Generator and name in ("manual_seed", "seed", "set_state"):
            self.reseeded.setdefault(owner, owner.get_state())
            self.outside.append(f"Generator.{name}")
            return
        package = _package_of(function, owner)
        reaches_outside = package not in _COMPUTING or (package == "builtins" and name in _OUTSIDE_BUILTINS)
        if reaches_outside and not str(frame.f_globals.get("__name__")).startswith("bf16lab."):
            self.outside.append(name if package == "builtins" else f"{package}.{name}")


def _is_users(frame: FrameType | None) -> bool:
    return frame is not None and origin_of(frame.f_globals.get("__name__")) is Origin.USER


def _package_of(function: Any, owner: Any) -> str:
    """The package that defines a native function or method."""
    if owner is None or issubclass(type(owner), ModuleType):
        module = function.__module__ or "builtins"
    else:
        classes = (*owner.__mro__, type) if issubclass(type(owner), type) else type(owner).__mro__
        native = (kind for kind in classes if isinstance(vars(kind).get(function.__name__), _NATIVE_METHODS))
        module = next(native, object).__module__
    package = str(module).partition(".")[0].lstrip("_")
    # pybind11 wraps each of torch's functions in an object of its own.
    return (
        "torch"
        if package.startswith("pybind11") and str(function.__module__).startswith("torch")
        else package
    )
