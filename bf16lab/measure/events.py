"""Run torch's profiler and return its events as a tree."""

import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from bf16lab.hardware import onednn_log

#: The profiler's names for dtypes, as ours and a size in bytes.
DTYPES = {
    "float": ("fp32", 4),
    "c10::BFloat16": ("bf16", 2),
    "c10::Half": ("fp16", 2),
    "double": ("fp64", 8),
    # The name of int64 is the compiler's: GCC's, Clang's on Linux, and Clang's on macOS.
    "long int": ("int64", 8),
    "long": ("int64", 8),
    "long long": ("int64", 8),
    "int": ("int32", 4),
    "bool": ("bool", 1),
}
#: The variable that names a folder for temporary files, which goes with the worker however that ends.
SCRATCH = "BF16LAB_SCRATCH"
_OPERATORS = ("cpu_op", "user_annotation")
_LAUNCHES, _KERNELS = ("cuda_runtime", "cuda_driver"), ("kernel", "gpu_memcpy", "gpu_memset")


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    itemsize: int


@dataclass
class Event:
    name: str
    start_us: float
    duration_us: float
    details: dict[str, Any]
    children: list["Event"] = field(default_factory=list)
    #: The GPU kernels that it launched itself, each with its microseconds.
    kernels: list[tuple[str, float]] = field(default_factory=list)

    @property
    def tensors(self) -> list[Input]:
        """The tensor arguments. Those passed in a list are taken to be FP32: the profiler omits their dtype."""
        found = []
        columns = (self.details.get(key, []) for key in ("Input type", "Input Dims", "Input Strides"))
        for kind, shape, strides in zip(*columns, strict=False):
            if kind in DTYPES:
                found.append(Input(tuple(shape), tuple(strides), *DTYPES[kind]))
            elif kind == "TensorList":
                found += [Input(tuple(part), (), "", 4) for part in shape if isinstance(part, list)]
        if self.name == "mkl::_mkl_linear":
            del found[1]  # The packed weight, which is passed beside the plain one.
        return found

    @property
    def literals(self) -> list[Any]:
        """The arguments that are numbers or lists of numbers."""
        texts = self.details.get("Concrete Inputs", [])
        return [json.loads(text) for text in texts if text.strip("[]").replace(", ", "").isdigit()]

    def descendants(self) -> Iterator["Event"]:
        for child in self.children:
            yield child
            yield from child.descendants()


def record(work: Callable[[], object], *, gpu: bool = False, **options: Any) -> list[dict[str, Any]]:
    """The raw events of `work`. With `gpu`, also its kernels, and the calls that launched them."""
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if gpu else [ProfilerActivity.CPU]
    # A GPU's backward would run on a thread of its own, outside the ranges that name the modules.
    with onednn_log.captured(2), torch.autograd.set_multithreading_enabled(False):  # noqa: SIM117
        with profile(activities=activities, acc_events=False, **options) as profiler:
            work()
    with tempfile.NamedTemporaryFile(suffix=".json", dir=os.environ.get(SCRATCH)) as file:
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text(encoding="utf-8"))["traceEvents"]
    return sorted((event for event in events if "ts" in event), key=lambda e: (e["ts"], -e.get("dur", 0)))


def as_trees(raw: list[dict[str, Any]]) -> list[Event]:
    """If any kernel ran on a GPU, each event lasts as long as the kernels that were launched inside it."""
    kernels = defaultdict(list)
    for entry in raw:
        if entry.get("cat") in _KERNELS:
            kernels[entry["args"]["correlation"]].append(entry)
    roots: list[Event] = []
    stacks: dict[object, list[Event]] = {}
    for entry in (entry for entry in raw if entry.get("cat") in (*_OPERATORS, *_LAUNCHES)):
        event = Event(entry["name"], entry["ts"], entry.get("dur", 0), entry.get("args", {}))
        stack = stacks.setdefault(entry["tid"], [])
        while stack and event.start_us >= stack[-1].start_us + stack[-1].duration_us:
            stack.pop()
        if entry["cat"] in _OPERATORS:
            (stack[-1].children if stack else roots).append(event)
            stack.append(event)
        elif stack:
            stack[-1].kernels += [
                (k["name"], k["dur"]) for k in kernels.pop(event.details.get("correlation"), [])
            ]
    if any(entry.get("cat") in _KERNELS for entry in raw):
        for root in roots:
            _time_by_kernels(root)
    return roots


def _time_by_kernels(event: Event) -> float:
    event.duration_us = sum(us for _, us in event.kernels) + sum(map(_time_by_kernels, event.children))
    return event.duration_us
