"""Build one runnable graph for one kind of call, and prove it first."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from bf16lab import metrics, trees
from bf16lab.allocation import keep_freed_memory
from bf16lab.messages import brief
from bf16lab.modes import Float32Math, exact
from bf16lab.transforms.eager import Plan
from bf16lab.transforms.graph import nodes
from bf16lab.transforms.graph.capture import CaptureError, capture
from bf16lab.transforms.graph.lowering import lower
from bf16lab.transforms.graph.passes import PASSES
from bf16lab.transforms.graph.replay import Replay
from bf16lab.transforms.graph.simplify import mark_module_results, simplify
from bf16lab.transforms.observe import Observation
from bf16lab.transforms.report import Fired, Left
from bf16lab.trees import Call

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
    wide: list[Tensor] = []
    trees.signature(call, wide)
    with exact(plan.device):
        captured = capture(seen.module, call, wide, dynamic, path=path, kept=plan.kept, device=plan.device)
    graph, names = captured.graph, list(filter(plan.runs, PASSES))
    try:
        with exact(plan.device):
            mark_module_results(graph)
            # Simplifying needs to know which matmuls have a constant weight, so folding comes first.
            for rewrite in [*(PASSES[name] for name in names if name == "fold_constants"), simplify]:
                rewrite(graph)
            for name in names:
                if name != "fold_constants":
                    PASSES[name](graph)
            _prove(seen.output, captured.assemble(nodes.run(graph, wide)))
        with exact(plan.device):
            module, results = lower(graph, inputs, plan, store)
        if plan.low is None:
            _prove(seen.output, captured.assemble(results))
    except CaptureError:
        raise
    except Exception as error:
        raise CaptureError(f"its graph failed with {brief(error)}") from error
    passes = [Fired(name, node.meta["module"]) for node in graph.nodes for name in node.meta.get("fired", [])]
    left = [Left(node.meta["module"], reason) for node in graph.nodes for reason in node.meta.get("left", [])]
    run: Callable[..., Any] = module.forward
    if plan.device.type == "cuda" and plan.runs("cuda_graph"):
        run = Replay(module.forward, plan.device)
        with exact(plan.device), Float32Math("cuda", plan.recipe.precision == "tf32"):
            run(*inputs)
        if run.refusal:
            left.append(Left(path, f"it is not replayed as a CUDA graph: {run.refusal}"))
        else:
            passes.append(Fired("cuda_graph", path))
    return Program(module, run, graph, captured.accepts, captured.assemble, passes, left)


def _prove(expected: Any, actual: Any) -> None:
    def plain_values(output: Any) -> list[Any]:
        return [repr(part) for part in trees.parts(output) if isinstance(part, (int, float, str))]

    for _, before, after in metrics.paired(expected, actual):
        if metrics.is_inexact(before):
            same = metrics.relative_l2(before, after) <= PROOF_TOLERANCE
        else:
            same = torch.equal(before, after)
        if not same or plain_values(expected) != plain_values(actual):
            raise CaptureError("its graph gives another result than the module")
