"""Write the final graph node by node, running each node on the example as it is written.

Every decision about a dtype therefore rests on a real value, and the graph is warm when it is done.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from bf16lab.core import trees


@dataclass(eq=False)
class Value:
    """A node of the final graph, with its result on the example."""

    node: Node
    result: Any
    #: Known to hold no NaN or inf.
    finite: bool = False
    casts: dict[torch.dtype, "Value"] = field(default_factory=dict)

    @property
    def dtype(self) -> torch.dtype | None:
        return self.result.dtype if isinstance(self.result, Tensor) else None


@dataclass(frozen=True, eq=False)
class Constant:
    """A recipe for a value. Only those that the final graph reads are computed, and each only once."""

    key: Hashable
    compute: Callable[[], Any]
    dtype: torch.dtype | None
    #: Whether it derives from a parameter or buffer, and so is converted by a full cast.
    stored: bool
    #: The constant that it is a converted or packed form of.
    origin: "Constant | None" = None

    def then(
        self, step: Hashable, function: Callable[[Any], Any], dtype: torch.dtype | None = None
    ) -> "Constant":
        key, origin = (step, self.key), self.origin or self
        return Constant(key, lambda: function(self.compute()), dtype or self.dtype, self.stored, origin)


Operand = Value | Constant


def each_operand(function: Callable[[Operand], Any], arguments: Any) -> Any:
    return map_aggregate(arguments, lambda a: function(a) if isinstance(a, (Value, Constant)) else a)


def operands_in(arguments: Any) -> list[Operand]:
    found: list[Operand] = []
    each_operand(found.append, arguments)
    return found


class Emitter:
    def __init__(self, store: dict[Hashable, Any], *, tracks_finite: bool) -> None:
        #: Whether any kernel needs to know which constants are finite.
        self.tracks_finite = tracks_finite
        #: Computed constants, shared by all graphs of one module.
        self.store = store
        self.graph = Graph()
        self.constants: dict[Hashable, Value] = {}
        #: Each attention mask, prepared.
        self.masks: dict[Value, Value] = {}
        #: Copied to each node that is written: where in the model it comes from.
        self.origin: dict[str, Any] = {}

    def input(self, example: Tensor) -> Value:
        return Value(self.graph.placeholder(f"input_{len(self.graph.nodes)}"), example)

    def resolve(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        if operand.key not in self.constants:
            if operand.key not in self.store:
                self.store[operand.key] = trees.map_tensors(
                    Tensor.detach, operand.compute()
                )  # No view keeps its base.
            node = self.graph.create_node("get_attr", f"constant_{len(self.constants)}")
            self.constants[operand.key] = Value(node, self.store[operand.key], self.is_finite(operand))
        return self.constants[operand.key]

    def is_finite(self, operand: Operand) -> bool:
        """Whether an operand is known to hold no NaN or inf."""
        if isinstance(operand, Value):
            return operand.finite
        origin = operand.origin or operand
        key = "finite", origin.key
        if self.tracks_finite and key not in self.store:
            tensors = trees.tensors_of(origin.compute())
            self.store[key] = all(bool(tensor.sum().isfinite()) for tensor in tensors)
        return bool(self.store.get(key))

    def results(self, arguments: Any) -> Any:
        return each_operand(lambda operand: self.resolve(operand).result, arguments)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Value:
        """Call a function, or the tensor method that a string names. If it raises, nothing is written."""
        real_args, real_kwargs = self.results((args, kwargs))
        method = isinstance(target, str)
        result = (getattr(Tensor, target) if method else target)(*real_args, **real_kwargs)
        nodes, named = each_operand(lambda operand: self.resolve(operand).node, (args, kwargs))
        node = self.graph.create_node(
            "call_method" if method else "call_function", target, nodes, dict(named)
        )
        node.meta.update(self.origin)
        return Value(node, result)

    def cast(self, operand: Operand, dtype: torch.dtype, *, once: bool = True) -> Operand:
        """A constant is converted now if `once`, and on each call otherwise."""
        if operand.dtype == dtype:
            return operand
        if isinstance(operand, Constant) and once:
            return operand.then(dtype, lambda tensor: tensor.to(dtype), dtype)
        value = self.resolve(operand)
        if dtype not in value.casts:
            value.casts[dtype] = self.call("to", value, dtype)
            value.casts[dtype].finite = value.finite
        return value.casts[dtype]

    def finish(self, outputs: Any) -> GraphModule:
        self.graph.output(each_operand(lambda operand: self.resolve(operand).node, outputs))
        for key, constant in list(self.constants.items()):
            if not constant.node.users:
                self.graph.erase_node(self.constants.pop(key).node)
        holder = torch.nn.Module()
        vars(holder).update({str(value.node.target): value.result for value in self.constants.values()})
        module = GraphModule(holder, self.graph)
        # As plain attributes the constants are found without nn.Module's slow __getattr__.
        vars(module).update({str(value.node.target): value.result for value in self.constants.values()})
        return module
