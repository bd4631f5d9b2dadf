"""Decide, call by call, which graph serves a module, and keep what no graph can serve eager."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab.core import _torch, trees
from bf16lab.core.locks import ForkSafeLock
from bf16lab.core.messages import brief, place
from bf16lab.core.modes import Autocast, Float32Math
from bf16lab.core.openmp import FullTeams
from bf16lab.core.trees import Call
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.graph.building import BuiltGraph
from bf16lab.transforms.graph.cache import MAX_TRACES, Arguments, CachedGraph, GraphCache
from bf16lab.transforms.inference.eager_calls import without_leniency
from bf16lab.transforms.inference.entry import Fused, InferenceCalls
from bf16lab.transforms.modules.boundary import NOT_EXPORTABLE, Entry
from bf16lab.transforms.modules.casting import Forward, cast_floats
from bf16lab.transforms.modules.observe import Observation
from bf16lab.transforms.report import Left

#: A module that keeps being changed gets a new graph only after this many calls without a change.
_STEADY_CALLS = 20
_requires_grad = attrgetter("requires_grad")


class Regions:
    """The parts of one model that run as graphs: the root or, where that fails, the largest parts that can."""

    def __init__(self, calls: InferenceCalls, split: dict[str, str]) -> None:
        self.calls, self.report = calls, calls.report
        #: The modules that stay eager around their children, with the reason.
        self.split = split
        self.attached: list[Region] = []
        self.example: tuple[Observation, Call] | None = None
        #: Set by measuring code, to step through each graph in place of calling it.
        self.interpreter: Callable[[BuiltGraph, list[Tensor]], Any] | None = None

    @property
    def plan(self) -> Plan:
        return self.calls.plan

    @contextmanager
    def first_call(self, seen: Observation, call: Call) -> Iterator[None]:
        """Only the example may split a module: a later call that cannot be served just runs eagerly."""
        self.example = seen, call
        try:
            yield
        finally:
            self.example = None

    def turn_to_fp32(self, error: float) -> None:
        """Give up the low precision that was chosen for the user, which has just erred by `error`."""
        recipe = replace(self.plan.recipe, precision="fp32", keep_fp32=())
        self.calls.follow(replace(self.plan, recipe=recipe, kept=frozenset(), budget=None))
        self.report.recipe = recipe
        fault = f"erred by {error:.0%}" if error < 1e6 else "failed"
        self.report.note(
            f"The model now runs in FP32, because BF16 {fault} on a later call. "
            "With that call as the example, optimize looks for the modules at fault."
        )
        for region in self.attached:
            region.graphs = None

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


class Region(Fused):
    """Stands in for one module's forward."""

    def __init__(self, owner: Regions, path: str, module: nn.Module, eager: Forward) -> None:
        self.owner, self.path, self.module, self.eager = owner, path, module, eager
        self.report, self.entry = owner.report, module.forward
        self.lock = ForkSafeLock()
        #: The graphs of the module as it is now.
        self.graphs: GraphCache | None = None
        self.steady_calls = self.quick_changes = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = None
        found = self.owner.split.get(self.path) or self._why_not_now()
        if not found:
            try:
                arguments = Arguments((args, kwargs))
            except trees.OpaqueValueError as error:
                found = self._refuse(f"one of its inputs is {error}")
        if arguments is not None:
            match = self._find(arguments)
            if isinstance(match, str):
                found = match
            else:
                try:
                    output = self._run(match, arguments)
                except Exception as error:
                    # The graph changed nothing, so the module can answer, or raise its own error.
                    found = f"the graph raised {brief(error)}"
                else:
                    self._count(match, arguments)
                    return output
        self.report.fallbacks[found] += 1
        # A call that a graph could have served may meet code that has not run yet, such as a new hook.
        return self.owner.calls.run_eagerly(self.eager, args, kwargs, watch=arguments is not None)

    def answer_directly(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Serve a call like an earlier one. A graph has its casts in it, so it needs no autocast."""
        graphs, owner = self.graphs, self.owner
        calls, device = owner.calls, owner.calls.boundary.device_type
        if graphs is None or owner.interpreter or calls.plan.full or calls.native != torch.float32:
            return NotImplemented
        if torch.is_autocast_enabled(device) or _torch.under_function_transform() or _torch.is_jit_tracing():
            return NotImplemented
        try:
            arguments = Arguments((args, kwargs))
            match = graphs.known(arguments)
            if match is None or any(map(_requires_grad, arguments.tensors)) or graphs.snapshot.changed():
                return NotImplemented
            with FullTeams(), Float32Math(device, bool(calls.boundary.tf32)), _torch.plain_functions():
                results = match.built.lowered.run(*arguments.tensors)
        except Exception:
            return NotImplemented  # The usual way meets the same, and counts it.
        self.steady_calls += 1
        self._count(match, arguments)
        return match.output(results, arguments)

    def _count(self, match: CachedGraph, arguments: Arguments) -> None:
        self.report.count_graph_call(*match.built.flops(arguments.tensors))

    def _why_not_now(self) -> str:
        """Why the modes that this call runs under rule out a graph, or nothing."""
        plan = self.owner.calls.plan
        if plan.autocast and self.path not in plan.kept and not torch.is_autocast_enabled(plan.device.type):
            return "its caller turned autocast off"
        if _torch.is_jit_tracing():
            raise RuntimeError(NOT_EXPORTABLE)
        if torch.is_grad_enabled():
            return "its caller computes gradients"
        if _torch.under_function_transform():
            return "it is called under a function transform"
        return ""

    def _run(self, match: CachedGraph, arguments: Arguments) -> Any:
        calls, interpreter, built = self.owner.calls, self.owner.interpreter, match.built
        plan, inputs = calls.plan, arguments.tensors
        with Autocast(plan.device.type, None), _torch.plain_functions():
            results = interpreter(built, inputs) if interpreter else built.lowered.run(*inputs)
        if self.path and plan.low is not None and plan.full and not plan.kept:
            results = cast_floats(results, torch.float32, plan.low)  # The eager code around expects it.
        return match.output(results, arguments)

    def _find(self, arguments: Arguments) -> CachedGraph | str:
        """A graph that is right for this call, or the reason why there is none."""
        graphs = self.graphs
        if graphs is None or graphs.snapshot.changed():
            with self.lock:
                if graphs is self.graphs or self.graphs is None:
                    self.graphs = GraphCache(self.module, self.path, graphs.snapshot.code if graphs else ())
                    self.quick_changes = self.quick_changes + 1 if self.steady_calls < _STEADY_CALLS else 0
                    self.steady_calls = 0
                graphs = self.graphs
        self.steady_calls += 1
        if (match := graphs.known(arguments)) is not None:
            return match
        if self.quick_changes > MAX_TRACES and self.steady_calls < _STEADY_CALLS:
            return "it keeps being changed"
        if self.module.forward is not self.entry:
            return "its forward was replaced"
        with (
            self.lock,
            torch.inference_mode(False),
            torch.no_grad(),
            _torch.without_dispatch_modes(),
            without_leniency(),
        ):
            count = len(graphs.entries)
            plan = self.owner.plan
            found = graphs.search(arguments, plan, None if self.path else self.owner.example)
        if isinstance(found, str):
            return self._refuse(found) if arguments.has_values else found
        if len(graphs.entries) > count:
            self._record(found.built)
        if plan.budget is not None and found.built.error > plan.budget:
            if self.owner.plan.budget is not None:
                self.owner.turn_to_fp32(found.built.error)
            self.graphs = None
            return self._find(arguments)
        return found

    def _refuse(self, reason: str) -> str:
        if self.owner.example is not None and not (self.graphs and self.graphs.entries):
            self.owner.split[self.path] = reason
            self.owner.attach_children(self.path, self.module)
        return reason

    def _record(self, built: BuiltGraph) -> None:
        self.report.graphs += 1
        records: list[tuple[list[Any], list[Any]]] = [
            (self.report.passes, built.passes),
            (self.report.left, built.left),
        ]
        for known, new in records:
            known.extend((Counter(new) - Counter(known)).elements())
