"""The oneDNN back end: the fused, weight-prepacked operators inside PyTorch, called one by one."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.backend import Lowered, Pass, Store
from bf16lab.transforms.graph.backends.onednn import epilogues
from bf16lab.transforms.graph.backends.onednn.attention import lower_attention
from bf16lab.transforms.graph.backends.onednn.layers import lower_layer, may_hide_nan
from bf16lab.transforms.graph.lowering.casts import Lowering
from bf16lab.transforms.graph.lowering.emitter import Value
from bf16lab.transforms.graph.lowering.layers import Layer
from bf16lab.transforms.graph.nodes import find


class OneDnn:
    """It serves any graph. Where oneDNN has no kernel, the stock operator runs and `left` says why."""

    @property
    def passes(self) -> Mapping[str, Pass]:
        return epilogues.PASSES

    def serves(self, graph: Graph, plan: Plan) -> bool:
        return True

    def lower(self, graph: Graph, inputs: list[Tensor], plan: Plan, store: Store) -> Lowered:
        tracks_finite = any(map(may_hide_nan, find(graph, ops.conv, ops.linear)))
        return _OneDnnLowering(graph, plan, store, tracks_finite=tracks_finite).run(inputs)


class _OneDnnLowering(Lowering):
    def layer(self, layer: Layer) -> Value:
        return lower_layer(self.emit, layer, self.plan)

    def attention(self, node: Node, args: Any, kwargs: Any) -> Value | None:
        return lower_attention(self.emit, node, args, kwargs) if self.plan.runs("attention_matmuls") else None
