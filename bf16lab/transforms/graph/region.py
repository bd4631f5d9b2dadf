"""Decide, call by call, which graph serves a module, and keep what no graph can serve eager."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab import trees
from bf16lab.messages import brief, listing, place
from bf16lab.modes import Autocast
from bf16lab.transforms.boundary import NOT_EXPORTABLE, Entry
from bf16lab.transforms.casting import Forward, cast_floats
from bf16lab.transforms.eager import Plan
from bf16lab.transforms.graph.capture import CaptureError, with_tensors
from bf16lab.transforms.graph.program import Program, build
from bf16lab.transforms.observe import Observation, has_user_hooks, observe
from bf16lab.transforms.padding import blank_padding
from bf16lab.transforms.report import Left, Optimization
from bf16lab.transforms.twin import has_scripted, python_modules
from bf16lab.transforms.watch import Watch
from bf16lab.trees import Call

#: How many times one module may be exported. A model whose calls keep changing runs the rest eagerly.
MAX_EXPORTS = 8
#: A module that keeps being changed gets a new graph only after this many calls without a change.
_STEADY_CALLS = 20


class Regions:
    """The parts of one model that run as graphs: the root or, where that fails, the largest parts that can."""

    def __init__(self, plan: Plan, report: Optimization, split: dict[str, str]) -> None:
        self.plan, self.report = plan, report
        #: The modules that stay eager around their children, with the reason.
        self.split = split
        self.attached: list[Region] = []
        self.example: tuple[Observation, Call] | None = None
        #: Whether a program keeps the FP32 weights that it was made from, which only measuring needs.
        self.keeps_weights = True
        #: Set by measuring code, to step through each graph in place of calling it.
        self.interpreter: Callable[[Program, list[Tensor]], Any] | None = None

    @contextmanager
    def first_call(self, seen: Observation, call: Call) -> Iterator[None]:
        """Only the example may split a module: a later call that cannot be served just runs eagerly."""
        self.example = seen, call
        try:
            yield
        finally:
            self.example = None

    def forget_weights(self) -> None:
        self.keeps_weights = False
        for program in (program for region in self.attached for program in region.programs):
            for node in program.source.nodes:
                node.meta.pop("weight", None)

    def attach(self, path: str, module: nn.Module) -> None:
        entry = module.forward
        if not isinstance(entry, Entry) or isinstance(entry.inner, Region):
            return
        if path in self.split or type(module).forward is nn.Module.forward:
            self.attach_children(path, module)
        if type(module).forward is not nn.Module.forward or not path:
            entry.inner = Region(self, path, module, entry.inner)
            self.attached.append(entry.inner)

    def attach_children(self, path: str, module: nn.Module) -> None:
        if reason := self.split.get(path):
            self.report.left.append(Left(path, reason))
            self.report.note(f"The code of {place(path)} runs eagerly, as {reason}.")
        for name, child in module.named_children():
            if name != "parametrizations" and any(weight.ndim > 1 for weight in child.parameters()):
                self.attach(f"{path}.{name}".lstrip("."), child)


@dataclass
class _Family:
    """The calls that differ only in their tensors' sizes."""

    first: list[torch.Size]
    programs: list[Program] = field(default_factory=list)
    refusal: str | None = None


class Region:
    """Stands in for one module's forward."""

    def __init__(self, owner: Regions, path: str, module: nn.Module, eager: Forward) -> None:
        self.owner, self.path, self.module, self.eager = owner, path, module, eager
        self.plan, self.report = owner.plan, owner.report
        self.lock = threading.RLock()
        self.watch: Watch | None = None
        self.store: dict[Hashable, Any] = {}
        self.families: dict[Hashable, _Family] = {}
        self.steady_calls = self.quick_changes = 0

    @property
    def programs(self) -> list[Program]:
        return [program for family in self.families.values() for program in family.programs]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs: list[Tensor] = []
        found = self.owner.split.get(self.path) or self._find((args, kwargs), inputs)
        if isinstance(found, Program):
            try:
                output = self._run(found, inputs)
            except Exception as error:
                # The graph changed nothing, so the module can answer, or raise its own error.
                found = f"the graph raised {brief(error)}"
            else:
                self.report.graph_calls += 1
                return output
        self.report.fallbacks[found] += 1
        return self.eager(*args, **kwargs)

    def _run(self, program: Program, inputs: list[Tensor]) -> Any:
        plan, interpreter = self.plan, self.owner.interpreter
        with Autocast(plan.device.type, None):
            results = interpreter(program, inputs) if interpreter else program.run(*inputs)
        if self.path and plan.low is not None and plan.full and not plan.kept:
            results = cast_floats(results, torch.float32, plan.low)  # The eager code around expects it.
        return program.assemble(results)

    def _find(self, call: Call, inputs: list[Tensor]) -> Program | str:
        """A graph that is right for this call, or the reason why there is none."""
        plan = self.plan
        if plan.autocast and self.path not in plan.kept and not torch.is_autocast_enabled(plan.device.type):
            return "its caller turned autocast off"
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise RuntimeError(NOT_EXPORTABLE)
        try:
            kind = trees.signature(call, inputs)
        except trees.OpaqueValueError as error:
            return self._refuse(f"one of its inputs is {error}")
        key = kind, *[tensor.shape for tensor in inputs]
        with self.lock:
            if self.watch is None or self.watch.changed():
                self.watch, self.store, self.exports = Watch(self.module), {}, 0
                self.families = {}
                self.answers: dict[Hashable, Program] = {}
                self.quick_changes = self.quick_changes + 1 if self.steady_calls < _STEADY_CALLS else 0
                self.steady_calls = 0
            self.steady_calls += 1
            if self.quick_changes > MAX_EXPORTS and self.steady_calls < _STEADY_CALLS:
                return "it keeps being changed"
            if (answer := self.answers.get(key)) is not None:
                return answer
            with torch.inference_mode(False):
                found = self._search(kind, call, inputs)
            if isinstance(found, Program) and len(self.answers) < 4096:
                self.answers[key] = found
            return found

    def _search(self, kind: Hashable, call: Call, inputs: list[Tensor]) -> Program | str:
        family = self.families.get(kind) or _Family([tensor.shape for tensor in inputs])
        for program in family.programs:
            if program.accepts(inputs):
                return program
        if family.refusal:
            return family.refusal
        if any(tensor.numel() == 0 for tensor in inputs):
            return "an input is empty"
        if self.exports >= MAX_EXPORTS:
            return f"it has been exported {MAX_EXPORTS} times already"
        try:
            program = self._build(family, call, inputs)
        except CaptureError as error:
            family.refusal = str(error)
        except Exception as error:
            reason = f"preparing its graph raised {brief(error)}"  # Most often the inputs do not fit.
            return self._refuse(reason)
        else:
            family.programs.append(program)
            self._record(program)
        self.exports += 1
        self.families[kind] = family
        if not self.owner.keeps_weights:
            self.owner.forget_weights()
        return self._refuse(family.refusal) if family.refusal else program

    def _build(self, family: _Family, call: Call, inputs: list[Tensor]) -> Program:
        if has_scripted(self.module):
            raise CaptureError("it holds a scripted module")
        inside = python_modules(self.module, self.path).items()
        if hooked := [path for path, module in inside if path != self.path and has_user_hooks(module)]:
            raise CaptureError(f"there are hooks on {listing(hooked)}")
        inputs = [tensor.detach().clone() for tensor in inputs]
        wide = with_tensors(call, [t.float() if t.dtype == self.plan.low else t for t in inputs])
        seen = self._known(wide) or observe(self.module, wide, self.plan.device, root_hooks=False)
        if seen.writes_inputs:
            raise CaptureError("it writes to its inputs")
        if seen.stateful:
            names = [place(f"{self.path}.{path}".strip(".")) for path in seen.stateful]
            raise CaptureError(f"{listing(names)} keeps state from call to call")
        blank_padding(seen.module)
        # The first graph is for the example's sizes alone, which is quickest to make and to run.
        dynamic = [
            [
                dim
                for dim, size in enumerate(tensor.shape)
                if family.programs and (dim == 0 or size != first[dim])
            ]
            for tensor, first in zip(inputs, family.first, strict=True)
        ]
        try:
            return build(seen, wide, inputs, dynamic, path=self.path, plan=self.plan, store=self.store)
        except CaptureError:
            if not any(dynamic):
                raise
        fixed: list[list[int]] = [[] for _ in inputs]
        return build(seen, wide, inputs, fixed, path=self.path, plan=self.plan, store=self.store)

    def _known(self, call: Call) -> Observation | None:
        """The run that `optimize` already made, if it was of this very call."""
        if self.path or self.owner.example is None or has_user_hooks(self.module):
            return None
        seen, example = self.owner.example
        given = trees.named_tensors(example)
        tensors = trees.named_tensors(call).items()
        same = all(t.dtype == given[name].dtype and torch.equal(t, given[name]) for name, t in tensors)
        return seen if same else None

    def _refuse(self, reason: str) -> str:
        if self.owner.example is not None and not getattr(self, "answers", None):
            self.owner.split[self.path] = reason
            self.owner.attach_children(self.path, self.module)
        return reason

    def _record(self, program: Program) -> None:
        self.report.graphs += 1
        records: list[tuple[list[Any], list[Any]]] = [
            (self.report.passes, program.passes),
            (self.report.left, program.left),
        ]
        for known, new in records:
            known.extend((Counter(new) - Counter(known)).elements())
