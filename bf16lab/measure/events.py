"""Run torch's profiler and return its events as a tree."""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from bf16lab import onednn_log

#: The profiler's names for dtypes, as ours and a size in bytes.
DTYPES = {
    "float": ("fp32", 4),
    "c10::BFloat16": ("bf16", 2),
    "c10::Half": ("fp16", 2),
    "double": ("fp64", 8),
    "long int": ("int64", 8),
    "int": ("int32", 4),
    "bool": ("bool", 1),
}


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


def record(work: Callable[[], object], **options: Any) -> list[dict[str, Any]]:
    """The raw events of `work`, in order of time."""
    with (
        onednn_log.captured(2),
        profile(activities=[ProfilerActivity.CPU], acc_events=False, **options) as profiler,
    ):
        work()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text(encoding="utf-8"))["traceEvents"]
    timed = [
        event for event in events if event.get("cat") in ("cpu_op", "user_annotation", "cpu_instant_event")
    ]
    return sorted(timed, key=lambda event: (event["ts"], -event.get("dur", 0)))


def as_trees(raw: list[dict[str, Any]]) -> list[Event]:
    roots: list[Event] = []
    stacks: dict[object, list[Event]] = {}
    for entry in raw:
        event = Event(entry["name"], entry["ts"], entry.get("dur", 0), entry.get("args", {}))
        stack = stacks.setdefault(entry["tid"], [])
        while stack and event.start_us >= stack[-1].start_us + stack[-1].duration_us:
            stack.pop()
        (stack[-1].children if stack else roots).append(event)
        stack.append(event)
    return roots
