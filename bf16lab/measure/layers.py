"""The error of each module call, measured on the model as it really runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from bf16lab.core import trees
from bf16lab.core.modes import exact
from bf16lab.core.trees import Call
from bf16lab.measure import activations
from bf16lab.measure.lockstep import PausedRun, in_lockstep
from bf16lab.measure.taps import run_node, tapped_graphs, tapped_modules
from bf16lab.transforms.graph import nodes
from bf16lab.transforms.graph.building import Program
from bf16lab.transforms.inference.assembly import ObservedModel, regions_of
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

    def graph(self, program: Program, inputs: list[Tensor]) -> Any:
        exact_inputs = self.open[-1][1]
        if self.rerunning or exact_inputs is None:
            return program.module.forward(*inputs)
        wide = trees.tensors_of(exact_inputs)
        if [tensor.shape for tensor in wide] != [tensor.shape for tensor in inputs]:
            return program.module.forward(*inputs)
        run, done = _GraphRun(program, inputs), len(self.rows)
        try:
            for node, exact_values in nodes.steps(program.source, wide):
                self.check()
                self._measure(node, run, exact_values)
        except ArithmeticError:  # The call will run eagerly, and be measured then.
            del self.rows[done:]
            self.first_nonfinite = None
            raise
        return run.outputs()

    def _measure(self, node: Node, run: "_GraphRun", exact_values: dict[Node, Any]) -> None:
        calls = {module: call for call, module in node.meta.get("stack") or []}
        ends = {module: calls.get(module) for module in node.meta.get("ends", [])}
        # A module that a fusion absorbed is not on the node's stack. It is measured from the node's inputs.
        result, local = run.step(node, exact_values, {*calls.values(), *ends.values()})
        if result is None:
            return
        expected = exact_values[node]
        fused = [node.meta["module"], *covers] if (covers := node.meta.get("covers")) else []
        for module, call in ends.items():
            others = [other for other in dict.fromkeys(fused) if other != module] if module in fused else []
            row = {"module": module, "fused_with": ", ".join(others)}
            self._finish(row | {"local_error": activations.error(expected, local[call])}, expected, result)
        if self.first_nonfinite is None and activations.new_nonfinite(expected, result):
            self.first_nonfinite = {"module": node.meta["module"]}


class _GraphRun:
    """The final graph, run for real and, for each open module call, again from that call's FP32 inputs."""

    def __init__(self, program: Program, inputs: list[Tensor]) -> None:
        self.module, graph = program.module, program.module.graph
        self.freed = nodes.last_uses(graph)
        self.real: dict[Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.scopes: dict[str | None, dict[Node, Any]] = defaultdict(dict)
        self.lowered: dict[Node, list[Node]] = defaultdict(list)
        self.results: dict[Node, Node] = {}
        for node in graph.nodes:
            if node.op.startswith("call"):
                self.lowered[node.meta["source"]].append(node)
            self.results.update(dict.fromkeys(node.meta.get("stands_for", []), node))

    def _real(self, node: Node) -> Any:
        return getattr(self.module, str(node.target)) if node.op == "get_attr" else self.real[node]

    def _local(self, node: Node, scope: dict[Node, Any], exact_values: dict[Node, Any]) -> Any:
        if node in scope:
            return scope[node]
        real = self._real(node)
        sources = [source for source in node.meta.get("stands_for", []) if source in exact_values]
        if not sources and node.target == "to":  # A cast that an earlier reader made.
            sources = [s for s in node.all_input_nodes[0].meta.get("stands_for", []) if s in exact_values]
        if not sources:
            return real
        dtypes = trees.named_tensors(real)
        return trees.map_named(lambda name, t: t.to(dtypes[name].dtype, copy=True), exact_values[sources[0]])

    def step(
        self, source: Node, exact_values: dict[Node, Any], calls: set[str | None]
    ) -> tuple[Any, dict[Any, Any]]:
        """Run what `source` was lowered to. Returns its real result, and its result within each of `calls`."""
        self.scopes.pop(None, None)
        steps = self.lowered[source]
        for node in steps:
            for scope in (self.scopes[call] for call in calls):
                scope[node] = run_node(node, lambda arg: self._local(arg, scope, exact_values))  # noqa: B023
            self.real[node] = run_node(node, self._real)
        result, local = None, {}
        if (last := self.results.get(source)) in self.real:
            result = self.real[last]
            local = {call: self._local(last, self.scopes[call], exact_values) for call in calls}
        for dead in (dead for node in steps for dead in self.freed[node]):
            self.real.pop(dead, None)
            for scope in self.scopes.values():
                scope.pop(dead, None)
        self.scopes = defaultdict(dict, {call: scope for call, scope in self.scopes.items() if scope})
        return result, local

    def outputs(self) -> Any:
        return torch.fx.map_arg(self.module.graph.output_node().args[0], self._real)
