"""Recognise the activation that follows a node, whether it is one operator or spelled out in several."""

import torch
from torch.fx import Node

from bf16lab.transforms.graph.nodes import arguments, aten, calls, evaluate, info, only_user
from bf16lab.transforms.graph.ops import Activation, activate

_NAMED: dict[object, str] = {
    aten.relu: "relu",
    aten.sigmoid: "sigmoid",
    aten.tanh: "tanh",
    aten.silu: "swish",
    aten.hardswish: "hardswish",
    aten.hardsigmoid: "hardsigmoid",
}
_SMOOTH = (aten.mul, aten.add, aten.div, aten.pow, aten.tanh, aten.erf, aten.sigmoid)
_SPELLED_OUT: list[Activation] = [("gelu", (), "tanh"), ("gelu", (), "none"), ("swish", (), "")]


def activation_after(node: Node) -> tuple[Activation, list[Node]] | None:
    """The activation that is the only reader of `node`, and the nodes that compute it, in order."""
    user = only_user(node)
    if user is not None and (activation := _single(user)):
        return activation, [user]
    return _spelled_out(node)


def _single(node: Node) -> Activation | None:
    if name := _NAMED.get(getattr(node.target, "overloadpacket", None)):
        return name, (), ""
    if calls(node, aten.gelu):
        return "gelu", (), arguments(node)["approximate"]
    if calls(node, aten.relu6):
        return "hardtanh", (0.0, 6.0), ""
    if calls(node, aten.hardtanh, aten.leaky_relu):
        scalars = list(arguments(node).values())[1:]
        if all(isinstance(scalar, (int, float)) for scalar in scalars):
            return "hardtanh" if len(scalars) == 2 else "leaky_relu", tuple(map(float, scalars)), ""
    return None


def _spelled_out(source: Node) -> tuple[Activation, list[Node]] | None:
    """Match by value, since there are many ways to write a GELU.

    Only smooth operators with scalar constants take part, so agreeing on a grid means being the same curve.
    """
    grid = torch.linspace(-12, 12, 97, dtype=torch.float64)
    values = {source: grid}
    waiting = list(source.users)
    while waiting and len(values) < 12:
        ready = [node for node in waiting if all(arg in values for arg in node.all_input_nodes)]
        node = next((node for node in ready if calls(node, *_SMOOTH)), None)
        if node is None or info(node).kept != info(source).kept:
            return None
        waiting = [other for other in waiting if other is not node]
        result = evaluate(node, values)
        if not waiting:
            for activation in _SPELLED_OUT:
                if torch.allclose(result, activate(grid, activation), rtol=0, atol=1e-7):
                    return activation, list(values)[1:]
        waiting += node.users
    return None
