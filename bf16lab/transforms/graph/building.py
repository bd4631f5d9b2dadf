"""Build one runnable graph for one kind of call, and prove it first."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from bf16lab import metrics
from bf16lab.core import trees
from bf16lab.core.allocation import keep_freed_memory
from bf16lab.core.messages import brief
from bf16lab.core.modes import true_fp32
from bf16lab.core.recipe import PASS_NAMES
from bf16lab.core.trees import Call
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.graph import nodes
from bf16lab.transforms.graph.backend import Backend, Lowered, Store
from bf16lab.transforms.graph.backends import BACKENDS
from bf16lab.transforms.graph.errors import CaptureError
from bf16lab.transforms.graph.flops import GraphFlops
from bf16lab.transforms.graph.nodes import NodeInfo, info
from bf16lab.transforms.graph.passes import PASSES
from bf16lab.transforms.graph.simplify import mark_module_results, restore_layouts, simplify
from bf16lab.transforms.graph.tracing.capture import TRACING, capture
from bf16lab.transforms.modules.observe import Observation
from bf16lab.transforms.modules.randomness import PrivateRandomness
from bf16lab.transforms.report import Fired, Left

#: Reordered FP32 arithmetic differs by about 1e-6; a wrong rewrite differs by far more than this.
PROOF_TOLERANCE = 2e-4


@dataclass(frozen=True)
class BuiltGraph:
    """A proved graph and its program."""

    #: The rewritten graph. Run as written, it is the FP32 reference.
    source: Graph
    lowered: Lowered
    #: As in `Capture`.
    accepts: Callable[[Sequence[Tensor]], bool]
    assemble: Callable[[Sequence[Any]], Any]
    minds_layout: bool
    #: Its error against FP32 on the call that it was built on, where the plan has a budget.
    error: float
    passes: list[Fired]
    left: list[Left]
    flops: GraphFlops


def build(
    seen: Observation,
    call: Call,
    inputs: list[Tensor],
    dynamic: Sequence[Collection[int]],
    *,
    path: str,
    plan: Plan,
    store: Store,
) -> BuiltGraph:
    """Trace, rewrite, prove and lower a module, or raise `CaptureError`.

    Args:
        seen: The module's run on `call`.
        call: Its arguments, in FP32.
        inputs: That call's tensors, in the dtypes in which they will arrive.
        dynamic: For each tensor, the dimensions that may have other sizes.
        path: The module's path in the model.
        plan: The model's plan.
        store: The module's packed weights so far.
    """
    keep_freed_memory()
    with true_fp32(plan.device), TRACING:
        captured = capture(seen, call, dynamic, path=path, kept=plan.kept, device=plan.device)
        graph, error = captured.graph, 0.0
        try:
            backend = _rewrite(graph, plan)
            if path:
                restore_layouts(graph)
            prove(graph, captured.assemble, seen, call, plan.device)
            with _same_draws(seen):
                lowered = backend.lower(graph, inputs, plan, store)
            flops = GraphFlops(graph)
            if plan.low is None:
                _require_same(seen.output, captured.assemble(lowered.results))
            if plan.budget is not None:
                error = metrics.worst_error(seen.output, captured.assemble(lowered.results), call[1])
        except CaptureError:
            raise
        except Exception as failure:
            raise CaptureError(f"its graph failed with {brief(failure)}") from failure
    records = [*map(info, graph.nodes), NodeInfo(path, fired=lowered.fired, left=lowered.left)]
    return BuiltGraph(
        source=graph,
        lowered=replace(lowered, results=[]),
        accepts=captured.accepts,
        assemble=captured.assemble,
        minds_layout=captured.minds_layout,
        error=error,
        passes=[Fired(name, record.module) for record in records for name in record.fired],
        left=[Left(record.module, reason) for record in records for reason in record.left],
        flops=flops,
    )


def _rewrite(graph: Graph, plan: Plan) -> Backend:
    """Run the passes, and return the back end that the graph was rewritten for."""
    mark_module_results(graph)
    # Simplifying needs to know which matmuls have a constant weight, so folding comes first.
    if plan.runs("fold_constants"):
        PASSES["fold_constants"](graph)
    simplify(graph)
    backend = next(backend for backend in BACKENDS if backend.serves(graph, plan))
    passes = {**PASSES, **backend.passes}
    for name in dict.fromkeys([*PASS_NAMES, *passes]):
        if name in passes and name != "fold_constants" and plan.runs(name):
            passes[name](graph)
    return backend


def _same_draws(seen: Observation) -> AbstractContextManager[Any]:
    return PrivateRandomness() if seen.draws else nullcontext()


def prove(
    graph: Graph,
    assemble: Callable[[Sequence[Any]], Any],
    seen: Observation,
    call: Call,
    device: torch.device,
) -> None:
    """Raise `CaptureError` unless `graph`, run in FP32 on `call`, gives what the module gave."""
    with true_fp32(device), _same_draws(seen):
        results = nodes.run(graph, trees.tensors_of(call))
    _require_same(seen.output, assemble(results))


def _require_same(expected: Any, actual: Any) -> None:
    for _, before, after in metrics.paired(expected, actual):
        if metrics.is_inexact(before):
            same = metrics.relative_l2(before, after) <= PROOF_TOLERANCE
        else:
            same = torch.equal(before, after)
        if not same:
            raise CaptureError("its graph gives another result than the module")
