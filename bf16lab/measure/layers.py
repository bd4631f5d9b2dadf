"""The error of each module call, measured on the model as it really runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from bf16lab.core import trees
from bf16lab.core.modes import exact
from bf16lab.core.trees import Call
from bf16lab.measure import activations
from bf16lab.measure.lockstep import PausedRun, in_lockstep
from bf16lab.measure.taps import tapped_graphs, tapped_modules
from bf16lab.transforms.graph import nodes
from bf16lab.transforms.graph.building import BuiltGraph
from bf16lab.transforms.graph.nodes import info
from bf16lab.transforms.graph.program import Step, freed_after, resolved
from bf16lab.transforms.inference.assembly import regions_of
from bf16lab.transforms.inference.source import ObservedModel
from bf16lab.transforms.modules.casting import Forward, cast_floats
from bf16lab.transforms.modules.copying import copy_module_tree


def layer_errors(
    fast: nn.Module, source: ObservedModel, check: Callable[[], None] = lambda: None
) -> list[dict[str, Any]]:
    """The rows of `study.errors`, in the order in which the calls end. `check` may raise to stop."""
    with exact(source.device):
        wide = trees.clone(source.widened().call)
        with in_lockstep(copy_module_tree(source.model), wide, source.device) as reference:
            walk = _Walk(fast, reference, check)
            args, kwargs = trees.clone(source.call)
            with tapped_modules(fast, walk.module), tapped_graphs(fast, walk.graph):
                fast(*args, **kwargs)
    calls: Counter[str] = Counter()
    culprit = walk.first_nonfinite
    if culprit is not None and "nonfinite" not in culprit:  # It arose between the module ends of a graph.
        named = [row for row in walk.rows if row["module"] == culprit["module"]]
        culprit = next((row for row in named if row["nonfinite"]), named[0] if named else walk.rows[-1])
    for row in walk.rows:
        row |= {"call": calls[row["module"]], "first_nonfinite": row is culprit}
        calls[row["module"]] += 1
    return walk.rows


class _Walk:
    def __init__(self, fast: nn.Module, reference: PausedRun, check: Callable[[], None]) -> None:
        self.reference, self.check, self.plan = reference, check, regions_of(fast).plan
        self.rows: list[dict[str, Any]] = []
        #: The open calls: each one's row, and its inputs in FP32 if the FP32 model makes the same call.
        self.open: list[tuple[dict[str, Any], Call | None]] = []
        self.first_nonfinite: dict[str, Any] | None = None
        self.rerunning = False

    def _finish(self, row: dict[str, Any], expected: Any, output: Any) -> None:
        row |= activations.summarize(expected, output)
        row.setdefault("local_error", row["accumulated_error"])
        if row["nonfinite"] and self.first_nonfinite is None:
            self.first_nonfinite = row
        self.rows.append(row)

    def module(self, path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.rerunning:
            return forward(*args, **kwargs)
        self.check()
        exact_inputs = self.reference.enter(path) if not self.open or self.open[-1][1] else None
        if (
            self.open
            and self.first_nonfinite is None
            and activations.new_nonfinite(exact_inputs, (args, kwargs))
        ):
            self.first_nonfinite = self.open[-1][0]  # It arose in the caller's own code.
        row: dict[str, Any] = {"module": path, "fused_with": ""}
        self.open.append((row, exact_inputs))
        output = forward(*args, **kwargs)
        self.open.pop()
        expected = self.reference.leave() if exact_inputs else None
        if self.open:
            row["local_error"] = math.nan
        if self.open and exact_inputs:
            row["local_error"] = activations.error(expected, self._rerun(path, forward, exact_inputs))
        self._finish(row, expected, output)
        return output

    def _rerun(self, path: str, forward: Forward, call: Call) -> Any:
        if self.plan.low is not None and self.plan.full and path not in self.plan.kept:
            call = cast_floats(call, torch.float32, self.plan.low)
        self.rerunning = True
        try:
            return forward(*call[0], **call[1])
        except (RuntimeError, TypeError):  # It may need its inputs in the dtypes that it really gets.
            return None
        finally:
            self.rerunning = False

    def graph(self, built: BuiltGraph, inputs: list[Tensor]) -> Any:
        exact_inputs = self.open[-1][1]
        if self.rerunning or exact_inputs is None:
            return built.lowered.run(*inputs)
        wide = trees.tensors_of(exact_inputs)
        if [tensor.shape for tensor in wide] != [tensor.shape for tensor in inputs]:
            return built.lowered.run(*inputs)
        run, done = _ProgramRun(built, inputs), len(self.rows)
        try:
            for node, exact_values in nodes.steps(built.source, wide):
                self.check()
                self._measure(node, run, exact_values)
        except ArithmeticError:  # The call will run eagerly, and be measured then.
            del self.rows[done:]
            self.first_nonfinite = None
            raise
        return run.outputs()

    def _measure(self, node: Node, run: "_ProgramRun", exact_values: dict[Node, Any]) -> None:
        calls = {module: call for call, module in info(node).stack}
        ends = {module: calls.get(module) for module in info(node).ends}
        # A module that a fusion absorbed is not on the node's stack. It is measured from the node's inputs.
        result, local = run.step(node, exact_values, {*calls.values(), *ends.values()})
        if result is None:
            return
        expected = exact_values[node]
        fused = [info(node).module, *covers] if (covers := info(node).covers) else []
        for module, call in ends.items():
            others = [other for other in dict.fromkeys(fused) if other != module] if module in fused else []
            row = {"module": module, "fused_with": ", ".join(others)}
            self._finish(row | {"local_error": activations.error(expected, local[call])}, expected, result)
        if self.first_nonfinite is None and activations.new_nonfinite(expected, result):
            self.first_nonfinite = {"module": info(node).module}


class _ProgramRun:
    """A program, run for real and, for each open module call, again from that call's FP32 inputs."""

    def __init__(self, built: BuiltGraph, inputs: list[Tensor]) -> None:
        self.program = program = built.lowered.program
        self.freed = freed_after(program)
        self.real = program.constants | dict(zip(program.inputs, inputs, strict=True))
        self.scopes: dict[str | None, dict[str, Any]] = defaultdict(dict)
        self.steps_for: dict[str, list[Step]] = defaultdict(list)
        for step in program.steps:
            self.steps_for[step.source].append(step)
        #: The value that each graph node became, and the nodes that each value stands for.
        self.results = {node: name for name, names in program.stands_for.items() for node in names}
        by_name = {node.name: node for node in built.source.nodes}
        self.stands_for = {
            name: [by_name[node] for node in names] for name, names in program.stands_for.items()
        }
        self.cast_from = {step.name: step.reads[0] for step in program.steps if step.function == "to"}

    def _local(self, name: str, scope: dict[str, Any], exact_values: dict[Node, Any]) -> Any:
        if name in scope:
            return scope[name]
        real = self.real[name]
        # A cast that an earlier reader made stands for what it was cast from.
        candidates = [*self.stands_for.get(name, []), *self.stands_for.get(self.cast_from.get(name, ""), [])]
        source = next((node for node in candidates if node in exact_values), None)
        if source is None:
            return real
        dtypes = trees.named_tensors(real)
        return trees.map_named(lambda path, t: t.to(dtypes[path].dtype, copy=True), exact_values[source])

    def step(
        self, source: Node, exact_values: dict[Node, Any], calls: set[str | None]
    ) -> tuple[Any, dict[Any, Any]]:
        """Run what `source` was lowered to. Returns its real result, and its result within each of `calls`."""
        self.scopes.pop(None, None)
        steps = self.steps_for[source.name]
        for step in steps:
            for scope in (self.scopes[call] for call in calls):
                scope[step.name] = step.run(partial(self._local, scope=scope, exact_values=exact_values))
            self.real[step.name] = step.run(self.real.__getitem__)
        result, local = None, {}
        if (last := self.results.get(source.name, "")) in self.real:
            result = self.real[last]
            local = {call: self._local(last, self.scopes[call], exact_values) for call in calls}
        for dead in (dead for step in steps for dead in self.freed[step]):
            self.real.pop(dead, None)
            for scope in self.scopes.values():
                scope.pop(dead, None)
        self.scopes = defaultdict(dict, {call: scope for call, scope in self.scopes.items() if scope})
        return result, local

    def outputs(self) -> Any:
        return resolved(self.program.outputs, self.real.__getitem__)
