"""The CUDA back end: PyTorch's stock kernels, replayed as a CUDA graph."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor
from torch.fx import Graph

from bf16lab.core.modes import Float32Math
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.graph.backend import Lowered, Pass, Store
from bf16lab.transforms.graph.backends.cuda.replay import Replay
from bf16lab.transforms.graph.lowering.casts import Lowering
from bf16lab.transforms.report import Shortfall


class Cuda:
    @property
    def passes(self) -> Mapping[str, Pass]:
        return {}

    def serves(self, graph: Graph, plan: Plan) -> bool:
        return plan.device.type == "cuda"

    def lower(self, graph: Graph, inputs: list[Tensor], plan: Plan, store: Store) -> Lowered:
        lowered = Lowering(graph, plan, store).run(inputs)
        if not plan.runs("cuda_graph"):
            return lowered
        replay = Replay(lowered.run, plan.device)
        with Float32Math("cuda", plan.recipe.precision == "tf32"):
            replay(*inputs)
        if not replay.refusal:
            return replace(lowered, run=replay, fired=["cuda_graph"])
        why = f"not replayed as a CUDA graph: {replay.refusal}"
        return replace(lowered, left=[Shortfall(f"it is {why}", note=f"It is {why}.")])
