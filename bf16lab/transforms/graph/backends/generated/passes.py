"""The names under which `skip_passes` and the report know this back end's fusions."""

from torch.fx import Graph, Node

from bf16lab.kernels.kernel import Contraction
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.backends.generated.program import NativeStep
from bf16lab.transforms.graph.backends.generated.rules.pointwise import ARITHMETIC
from bf16lab.transforms.graph.nodes import calls, info


def has_no_epilogue(linear: Node) -> bool:
    """Merged with others, a linear could no longer apply what follows it while its sums are at hand."""
    return not any(calls(user, *ARITHMETIC) for user in linear.users)


class FusionLog:
    """Allows each fusion whose pass is on, and logs it on the producer's node."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._nodes, self._plan = {node.name: node for node in graph.nodes}, plan

    def __call__(self, producer: NativeStep, consumer: NativeStep) -> bool:
        if not consumer.origin.operations:  # A cast or a copy is only a way to store the result.
            return True
        node = self._nodes[producer.origin.node]
        name = _pass_name(node, producer, consumer)
        if self._plan.runs(name) and name not in info(node).fired:
            info(node).fired.append(name)
        return self._plan.runs(name)


def _pass_name(node: Node, producer: NativeStep, consumer: NativeStep) -> str:
    if not isinstance(producer.kernel.primitive, Contraction):
        return "fuse_pointwise"
    layer = "linear" if calls(node, ops.linear) else "conv"
    others = set(consumer.reads) - set(producer.writes)
    adds = any(term.operation == "add" for _, term in consumer.kernel.stores)
    computes = any(term.view is None for _, term in consumer.kernel.stores)
    if others and adds:
        return f"{layer}_add"
    return f"{layer}_activation" if computes and not others else "fuse_pointwise"
