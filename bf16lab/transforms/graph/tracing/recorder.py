"""Write down operators as FX nodes, while running them on tensors that have sizes and no values."""

import operator
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer

from bf16lab.core import _torch
from bf16lab.transforms.graph.errors import CaptureError
from bf16lab.transforms.graph.nodes import NodeInfo, aten, calls, evaluate, traced
from bf16lab.transforms.modules.randomness import is_random

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def require(condition: bool) -> None:
    """Stop a graph on a call whose values break what the trace assumed."""
    if not condition:
        raise ValueError("the input's values are not of the kind that was traced")


torch.fx.node.has_side_effect(require)


class Recorder:
    """A graph under construction. Each fake tensor and each symbol that it has made stands for one node."""

    def __init__(self, path: str, kept: Collection[str]) -> None:
        self.graph, self.fakes, self.kept = Graph(), _torch.FakeTensors(), kept
        self.path = path
        #: The open module calls, each with a key of its own.
        self.stack: list[tuple[str, str]] = []
        self.autocast_off = False
        #: The node of each fake tensor by id. The tensor is kept, so that the id is not reused.
        self.nodes: dict[int, tuple[Tensor, Node]] = {}
        #: The nodes whose values follow from the weights alone.
        self.fixed: set[Node] = set()
        #: The real values of the inputs, and of other nodes once `assume` has needed them.
        self.examples: dict[Node, Any] = {}
        #: Where each symbol can be read: a node, and a dimension of it unless it is the node's own value.
        self._symbols: dict[Any, tuple[Node, int | None]] = {}
        self._expressions: dict[Any, Any] = {}
        self._last_placeholder: Node | None = None

    def _described(self, node: Node, value: Any) -> Node:
        modules = [self.path, *(module for _, module in self.stack)]
        kept = self.autocast_off or any(module in self.kept for module in modules)
        node.meta["info"] = NodeInfo(modules[-1], list(self.stack), value, kept)
        return node

    def placeholder(self, like: Tensor, free: Collection[int] = ()) -> Tensor:
        """A fake tensor for an input or weight. The dimensions in `free` may have other sizes."""
        sizes = [self.fakes.symbol(n) if dim in free and n > 1 else n for dim, n in enumerate(like.shape)]
        fake = self.fakes.call(aten.empty.memory_format, sizes, dtype=like.dtype, device=like.device)
        last = self._last_placeholder
        with self.graph.inserting_before(None) if last is None else self.graph.inserting_after(last):
            node = self._last_placeholder = self.graph.placeholder(f"tensor_{len(self.graph.nodes)}")
        node.meta["info"] = NodeInfo(self.path, traced=fake, kept=self.path in self.kept)
        self._bind(node, fake)
        return fake  # type: ignore[no-any-return]

    def node_of(self, value: Any) -> Any:
        """The node of a fake tensor or symbolic number. Any other value stands for itself."""
        if isinstance(value, Tensor):
            return self.nodes[id(value)][1]
        if isinstance(value, SYMBOLIC):
            return self._computed(value.node.expr, value)
        return value

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record an operator that writes to nothing. Each tensor in its result is a new object."""
        # PyTorch picks a conv's kernel by its sizes. That changes no result, so it must not limit the sizes.
        is_conv = target.__name__.startswith("conv")
        with self.fakes.shapes.suppress_guards() if is_conv else nullcontext():
            result = self.fakes.call(target, *args, **kwargs)
        node_args, node_kwargs = map_aggregate((args, kwargs), self.node_of)
        node = self.graph.call_function(target, tuple(node_args), dict(node_kwargs))
        result = map_aggregate(result, self._distinct)
        self._described(node, result)
        if not is_random(target) and self.fixed.issuperset(node.all_input_nodes):
            self.fixed.add(node)
        self._bind(node, result)
        return result

    def _distinct(self, value: Any) -> Any:
        known = isinstance(value, Tensor) and id(value) in self.nodes
        return self.fakes.call(aten.alias.default, value) if known else value

    def _bind(self, node: Node, value: Any) -> None:
        if isinstance(value, (tuple, list)):
            for index, part in enumerate(value):
                item = self._described(self.graph.call_function(operator.getitem, (node, index)), part)
                if node in self.fixed:
                    self.fixed.add(item)
                self._bind(item, part)
        elif isinstance(value, Tensor):
            if value.layout != torch.strided or value.is_nested:
                raise CaptureError("it makes a sparse or nested tensor")
            self.nodes[id(value)] = value, node
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    self._symbols.setdefault(_torch.expression_of(size), (node, dim))
        elif isinstance(value, SYMBOLIC):
            self._symbols.setdefault(_torch.expression_of(value), (node, None))

    def _computed(self, expression: Any, value: Any = None) -> Any:
        """The node that computes a SymPy expression, or the number that it is."""
        if expression not in self._expressions:
            if expression in self._symbols:
                node, dim = self._symbols[expression]
                if dim is not None:
                    size = self.graph.call_function(aten.sym_size.int, (node, dim))
                    node = self._described(size, traced(node).shape[dim])
                result: Any = node
            elif expression.is_Symbol:
                raise CaptureError("it uses a size that no tensor has")
            else:
                result = self._interpreted(expression, value)
            self._expressions[expression] = result
        return self._expressions[expression]

    def _interpreted(self, expression: Any, value: Any) -> Any:
        tracer = GraphAppendingTracer(self.graph)
        proxies = {symbol: Proxy(self._computed(symbol), tracer) for symbol in expression.free_symbols}
        result = _torch.interpret_expression(expression, proxies)
        for node in reversed(self.graph.nodes):
            if node.meta:
                break
            self._described(node, value if isinstance(result, Proxy) and node is result.node else None)
        return result.node if isinstance(result, Proxy) else result

    def assume(self, question: Any, sources: list[Node]) -> bool:
        """Answer a yes-or-no operator from the example, and make the graph stop where the answer differs."""
        if any(
            is_random(node.target) and not calls(node, aten.scaled_dot_product_attention)
            for node in self.graph.nodes
        ):
            raise CaptureError("it branches on a tensor's value")
        for node in self.graph.nodes:
            evaluate(node, self.examples)
        answer = bool(question(*(evaluate(source, self.examples) for source in sources)))
        asked = self._described(self.graph.call_function(question, tuple(sources)), None)
        same = self._described(self.graph.call_function(operator.eq, (asked, answer)), None)
        self._described(self.graph.call_function(require, (same,)), None)
        return answer

    def finish(self, results: list[Any]) -> Graph:
        """Close the graph, with these results."""
        outputs = list(map(self.node_of, results))
        for assumption in self.fakes.assumptions():
            self._described(self.graph.call_function(require, (self._computed(assumption),)), None)
        self.graph.output(outputs)
        return self.graph
