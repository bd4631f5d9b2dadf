"""The vocabulary that passes use to read and edit an FX graph."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from bf16lab.core import _torch

aten = torch.ops.aten
DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
# These may return their argument, although their schemas do not say so.
_UNDECLARED_ALIASES = (
    *(aten.type_as, aten.einsum, aten.broadcast_tensors, aten.meshgrid),
    *(aten.atleast_1d, aten.atleast_2d, aten.atleast_3d, *DROPOUTS),
)


@dataclass
class NodeInfo:
    """All that bf16lab knows of a node."""

    #: The path of the module that ran it, and every module call that was open then, each with a key of its own.
    module: str = ""
    stack: list[tuple[str, str]] = field(default_factory=list)
    #: Its value in the trace: a fake tensor, a symbolic number, or a list of those.
    traced: Any = None
    #: Whether it computes in FP32 under any recipe.
    kept: bool = False
    #: Whether it is known before the inputs are.
    constant: bool = False
    #: For an input, its position.
    input: int | None = None
    #: For a weight, its value. A parameter or buffer has its name too, which is the same in every trace.
    weight: torch.Tensor | None = None
    name: str | None = None
    #: Whether it was written in place, so that its result has the dtype of its first argument.
    keeps_dtype: bool = False
    #: Whether the back end runs it on a fused kernel of its own.
    fused: bool = False
    #: The modules whose result it is, and the other modules whose work it has absorbed.
    ends: list[str] = field(default_factory=list)
    covers: list[str] = field(default_factory=list)
    #: The log: the passes that applied to it, and the reasons why others did not.
    fired: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)


def info(node: Node) -> NodeInfo:
    """The node's record, which passes edit in place."""
    if "info" not in node.meta:
        node.meta["info"] = NodeInfo()
    return node.meta["info"]  # type: ignore[no-any-return]


def calls(node: Any, *targets: Any) -> TypeGuard[Node]:
    """Whether `node` calls one of the functions, operators, or overloads of the operators, in `targets`."""
    if not isinstance(node, Node) or node.op != "call_function":
        return False
    packet = getattr(node.target, "overloadpacket", None)
    return any(target is node.target or target is packet for target in targets)


def find(graph: Graph, *targets: Any) -> Iterator[Node]:
    """The nodes that call `targets` and depend on the inputs. The graph may be edited meanwhile."""
    for node in graph.nodes:
        if calls(node, *targets) and not is_constant(node):
            yield node


def arguments(node: Node) -> dict[str, Any]:
    return _torch.named_arguments(node.target, node.args, dict(node.kwargs))


def operands(node: Node) -> tuple[Any, ...]:
    return node.args


def substituted(node: Node, value_of: Callable[[Node], Any]) -> tuple[Any, Any]:
    """A node's args and kwargs, with a value in place of each node."""
    return torch.fx.map_arg((node.args, node.kwargs), value_of)


def is_constant(value: Any) -> bool:
    return not isinstance(value, Node) or info(value).constant


def is_pure(node: Node) -> bool:
    """Whether a node that is read gives the same result for the same arguments."""
    target = node.target
    if not _torch.is_operator(target):
        return target is operator.getitem
    random = torch.Tag.nondeterministic_seeded in target.tags  # type: ignore[union-attr]
    return target.namespace == "aten" and not random and bool(node.users)  # type: ignore[union-attr]


def may_be_view(node: Node) -> bool:
    if node.target is operator.getitem or calls(node, *_UNDECLARED_ALIASES):
        return True
    return _torch.is_operator(node.target) and _torch.returns_alias(node.target)


def traced(node: Any) -> Any:
    return info(node).traced if isinstance(node, Node) else None


def is_fp32(node: Any) -> bool:
    return isinstance(traced(node), torch.Tensor) and traced(node).dtype == torch.float32


def same_sizes(a: Any, b: Any) -> bool:
    """Whether two shapes are equal for every input that the graph accepts."""
    return len(a) == len(b) and bool(statically_known_true(sym_eq(tuple(a), tuple(b))))


def known_contiguous(fake: Any) -> bool:
    expected = [1]
    for size in reversed(fake.shape):
        expected.insert(0, expected[0] * size)
    return same_sizes(fake.stride(), expected[1:])


def only_user(node: Node) -> Node | None:
    """The one node that reads `node`, if it computes in the same precision."""
    user = next(iter(node.users)) if len(node.users) == 1 else None
    return user if user is not None and info(user).kept == info(node).kept else None


def insert(before: Node, target: Callable[..., Any], *args: Any, val: Any = None, **kwargs: Any) -> Node:
    """A new call, ahead of `before` and of the same module. With constant arguments it is constant."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    origin, constant = info(before), all(map(is_constant, node.all_input_nodes))
    node.meta["info"] = NodeInfo(origin.module, origin.stack, val, origin.kept, constant)
    return node


def replace(old: Node, new: Node) -> None:
    """Make `new` stand for `old`, also as the result of the modules that `old` ended."""
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
    info(new).ends.extend(info(old).ends)
    if not old.users:
        old.graph.erase_node(old)


def absorb(node: Node, user: Node) -> None:
    """Record that `node` now does the work of `user` too, and remove `user`."""
    info(node).covers.append(info(user).module)
    replace(user, node)


def fired(node: Node, name: str) -> None:
    """Log that a pass applied to a node."""
    info(node).fired.append(name)


def leave(node: Node, reason: str) -> None:
    """Log why a node was not rewritten, in words that complete "left, as"."""
    info(node).left.append(reason)


def evaluate(node: Node, values: dict[Node, Any]) -> Any:
    """Run `node` as written, after whichever of its inputs are not yet in `values`."""
    if node not in values:
        if info(node).weight is not None:
            return info(node).weight
        args, kwargs = substituted(node, lambda arg: evaluate(arg, values))
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[node]


def last_uses(graph: Graph) -> dict[Node, list[Node]]:
    """For each node, the nodes whose values can be freed once it has run."""
    last = {source: node for node in graph.nodes for source in node.all_input_nodes}
    freed: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    for source, node in last.items():
        freed[node].append(source)
    return freed


def steps(graph: Graph, inputs: list[torch.Tensor]) -> Iterator[tuple[Node, dict[Node, Any]]]:
    """Interpret a captured graph as written. Yields each node with the live values, its own among them."""
    values: dict[Node, Any] = {}
    for node, freed in last_uses(graph).items():
        if node.op == "output":
            values[node] = list(torch.fx.map_arg(operands(node)[0], values.__getitem__))
        else:
            values[node] = evaluate(node, values) if (index := info(node).input) is None else inputs[index]
        yield node, values
        for source in freed:
            del values[source]


def run(graph: Graph, inputs: list[torch.Tensor]) -> list[Any]:
    return next(values[node] for node, values in steps(graph, inputs) if node.op == "output")  # type: ignore[no-any-return]
