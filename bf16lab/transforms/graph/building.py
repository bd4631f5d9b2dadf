"""Build one runnable graph for one kind of call, and prove it first."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from bf16lab import metrics
from bf16lab.core import trees
from bf16lab.core.allocation import keep_freed_memory
from bf16lab.core.messages import brief
from bf16lab.core.modes import Float32Math, true_fp32
from bf16lab.core.trees import Call
from bf16lab.transforms.eager.conversion import Plan
from bf16lab.transforms.graph import nodes
from bf16lab.transforms.graph.backends.cuda.replay import Replay
from bf16lab.transforms.graph.errors import CaptureError
from bf16lab.transforms.graph.lowering.casts import lower
from bf16lab.transforms.graph.passes import PASSES
from bf16lab.transforms.graph.simplify import mark_module_results, restore_layouts, simplify
from bf16lab.transforms.graph.tracing.capture import TRACING, capture
from bf16lab.transforms.modules.observe import Observation
from bf16lab.transforms.modules.randomness import PrivateRandomness
from bf16lab.transforms.report import Fired, Left

#: Reordered FP32 arithmetic differs by about 1e-6; a wrong rewrite differs by far more than this.
PROOF_TOLERANCE = 2e-4


@dataclass(frozen=True)
class Program:
    module: GraphModule
    #: The module's forward or, on CUDA, a replay of it.
    run: Callable[..., Any]
    #: The rewritten graph that `module` was lowered from. Run as written, it is the FP32 reference.
    source: Graph
    accepts: Callable[[Sequence[Tensor]], bool]
    assemble: Callable[[Sequence[Any]], Any]
    minds_layout: bool
    #: Its error against FP32 on the call that it was built on, where the plan has a budget.
    error: float
    passes: list[Fired]
    left: list[Left]


def build(
    seen: Observation,
    call: Call,
    inputs: list[Tensor],
    dynamic: Sequence[Collection[int]],
    *,
    path: str,
    plan: Plan,
    store: dict[Hashable, Any],
) -> Program:
    """`seen` is the module's run on `call`, in FP32. `inputs` are that call's tensors, as they will arrive."""
    keep_freed_memory()
    with true_fp32(plan.device):
        captured = capture(seen, call, dynamic, path=path, kept=plan.kept, device=plan.device)
    graph, names = captured.graph, list(filter(plan.runs, PASSES))
    try:
        with true_fp32(plan.device), TRACING:
            mark_module_results(graph)
            # Simplifying needs to know which matmuls have a constant weight, so folding comes first.
            for rewrite in [*(PASSES[name] for name in names if name == "fold_constants"), simplify]:
                rewrite(graph)
            for name in names:
                if name != "fold_constants":
                    PASSES[name](graph)
            if path:
                restore_layouts(graph)
            prove(graph, captured.assemble, seen, call, plan.device)
            with _same_draws(seen):
                module, results = lower(graph, inputs, plan, store)
        if plan.low is None:
            _require_same(seen.output, captured.assemble(results))
        error = 0.0
        if plan.budget is not None:
            error = metrics.worst_error(seen.output, captured.assemble(results), call[1])
    except CaptureError:
        raise
    except Exception as failure:
        raise CaptureError(f"its graph failed with {brief(failure)}") from failure
    passes = [Fired(name, node.meta["module"]) for node in graph.nodes for name in node.meta.get("fired", [])]
    left = [Left(node.meta["module"], reason) for node in graph.nodes for reason in node.meta.get("left", [])]
    run: Callable[..., Any] = module.forward
    if plan.device.type == "cuda" and plan.runs("cuda_graph"):
        run = Replay(module.forward, plan.device)
        with true_fp32(plan.device), _same_draws(seen), Float32Math("cuda", plan.recipe.precision == "tf32"):
            run(*inputs)
        if run.refusal:
            left.append(Left(path, f"it is not replayed as a CUDA graph: {run.refusal}"))
        else:
            passes.append(Fired("cuda_graph", path))
    return Program(
        module, run, graph, captured.accepts, captured.assemble, captured.minds_layout, error, passes, left
    )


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
