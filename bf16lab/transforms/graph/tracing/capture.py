"""Trace a module to a flat FX graph: tensors in, tensors out, each node tagged with its module."""

import logging
import operator
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph

from bf16lab.core import _torch, trees
from bf16lab.core.locks import ForkSafeLock
from bf16lab.core.messages import brief
from bf16lab.core.modes import Autocast
from bf16lab.core.trees import Call
from bf16lab.transforms.eager.padding import blank_padding
from bf16lab.transforms.graph.errors import CaptureError
from bf16lab.transforms.graph.nodes import info
from bf16lab.transforms.graph.tracing.free_sizes import refusing_sizes_as_text
from bf16lab.transforms.graph.tracing.recorder import SYMBOLIC, Recorder
from bf16lab.transforms.graph.tracing.tracer import CallConditions, Tracer
from bf16lab.transforms.modules.casting import Forward
from bf16lab.transforms.modules.copying import copy_module_tree
from bf16lab.transforms.modules.inspection import python_modules
from bf16lab.transforms.modules.installing import current_forward, install
from bf16lab.transforms.modules.observe import Observation
from bf16lab.transforms.modules.snapshot import Snapshot

#: Fake tensors share one cache, so one thread works with them at a time.
TRACING = ForkSafeLock()
_RESULTS = (Tensor, *SYMBOLIC)


@dataclass(frozen=True)
class Capture:
    graph: Graph
    #: Whether the graph is right for tensors of these sizes.
    accepts: Callable[[Sequence[Tensor]], bool]
    #: The graph's results in the structure that the module returns.
    assemble: Callable[[Sequence[Any]], Any]
    #: Whether the graph is right only for inputs that are laid out as they were.
    minds_layout: bool


def with_tensors(call: Call, tensors: Sequence[Tensor]) -> Call:
    """A copy of `call` with other tensors, given in the order of `trees.signature`."""
    remaining = iter(tensors)
    return trees.map_tensors(lambda _: next(remaining), call, fresh=True)  # type: ignore[no-any-return]


def capture(
    seen: Observation,
    call: Call,
    dynamic: Sequence[Collection[int]],
    *,
    path: str,
    kept: Collection[str],
    device: torch.device,
) -> Capture:
    """Trace the module that was observed on `call`. `dynamic` lists the free dimensions of each tensor."""
    module, recorder = copy_module_tree(seen.module), Recorder(path, kept)
    blank_padding(module)
    _note_module_calls(module, recorder)
    weights = (*module.named_parameters(), *module.named_buffers())
    tracer = Tracer(recorder, {id(tensor): name for name, tensor in weights})
    snapshot = Snapshot(module, seen.code)
    with TRACING, _leaving_no_fakes(snapshot), _quietly():
        try:
            examples = trees.tensors_of(call)
            inputs: dict[int, Tensor] = {}
            for index, example in enumerate(examples):
                inputs.setdefault(id(example), tracer.input(example, index, dynamic[index]))
            args, kwargs = with_tensors(call, [inputs[id(example)] for example in examples])
            # With autocast on, blocks that turn it off are seen even if they first ask whether it is on.
            with Autocast(device.type, torch.float32), _torch.whole_operators():  # noqa: SIM117
                with CallConditions(tracer, device.type), tracer, refusing_sizes_as_text(tracer, seen.code):
                    output = _torch.call_with_hooks(module, *args, **kwargs)
            if tracer.failure is not None:
                raise tracer.failure
            _require_plain(output)
            results = [part for part in trees.parts(output) if isinstance(part, _RESULTS)]
            graph = recorder.finish(list(map(tracer.current, results)))
        except CaptureError:
            raise
        except Exception as error:
            branches = "DataDependent" in type(error).__name__
            reason = "it branches on a tensor's value" if branches else f"tracing failed with {brief(error)}"
            raise CaptureError(reason) from error
    fakes = [info(node).traced for node in graph.nodes if info(node).input is not None]
    return Capture(graph, _torch.size_guard(fakes), _assembler(output), tracer.minds_layout)


def _note_module_calls(root: nn.Module, recorder: Recorder) -> None:
    calls = count()

    def noted(path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        recorder.stack.append((f"{path}@{next(calls)}", path))
        try:
            return forward(*args, **kwargs)
        finally:
            recorder.stack.pop()

    for path, module in python_modules(root, recorder.path).items():
        if module is not root:
            wrapper = partial(noted, path, current_forward(module))
            vars(wrapper)["__wrapped__"] = module.forward
            install(module, "forward", wrapper)


@contextmanager
def _leaving_no_fakes(snapshot: Snapshot) -> Iterator[None]:
    """Code may store a tensor while it is traced, though it stored none when it ran."""
    misses = [cache.cache_info().misses for cache in snapshot.caches]
    try:
        yield
    finally:
        for cache, before in zip(snapshot.caches, misses, strict=True):
            if cache.cache_info().misses != before:
                cache.cache_clear()
        for change in snapshot.changes():
            parts = trees.parts(change.target)
            if any(isinstance(part, _RESULTS) and type(part) not in (Tensor, nn.Parameter) for part in parts):
                change.undo()


@contextmanager
def _quietly() -> Iterator[None]:
    """torch logs each failure to trace, which the notes already say. Other threads' records pass."""
    tracing = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != tracing

    names = (
        "torch._subclasses.fake_tensor",
        "torch.fx.experimental.symbolic_shapes",
        "torch.fx.experimental.recording",
    )
    for name in names:
        logging.getLogger(name).addFilter(from_another_thread)
    try:
        yield
    finally:
        for name in names:
            logging.getLogger(name).removeFilter(from_another_thread)


def _require_plain(output: Any) -> None:
    """Each call gets a copy of the traced output, so that must hold nothing that a copy would share."""
    for part in trees.parts(output):
        if isinstance(part, FunctionType) and not (part.__closure__ or part.__defaults__):
            continue
        if not (isinstance(part, (*_RESULTS, *trees.PLAIN, type)) or trees.can_rebuild(part)):
            raise CaptureError(f"it returns a {type(part).__name__}")


def _assembler(traced: Any) -> Callable[[Sequence[Any]], Any]:
    if isinstance(traced, Tensor):
        return operator.itemgetter(0)

    def assemble(results: Sequence[Any]) -> Any:
        remaining = iter(results)
        return trees.map_tensors(lambda _: next(remaining), traced, kinds=_RESULTS, fresh=True)

    return assemble
