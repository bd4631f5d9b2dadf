"""From the proved FP32 graph to the program that runs: every cast explicit, every constant computed."""

import math
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from bf16lab.core import _torch
from bf16lab.core.modes import Autocast
from bf16lab.core.recipe import PASS_NAMES
from bf16lab.nn.interaction import pick_pairs
from bf16lab.transforms.eager.layout import for_group_norm
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.backend import Lowered, Store
from bf16lab.transforms.graph.lowering.emitter import (
    Constant,
    Emitter,
    Operand,
    Value,
    each_operand,
    operands_in,
)
from bf16lab.transforms.graph.lowering.layers import Layer, lower_stock
from bf16lab.transforms.graph.nodes import (
    aten,
    calls,
    evaluate,
    info,
    is_constant,
    last_uses,
    leave,
    may_be_view,
    operands,
    substituted,
    traced,
)
from bf16lab.transforms.graph.passes.embeddings import lookup_across, merged_lookup
from bf16lab.transforms.graph.program import as_function

_MATMULS = (
    *(ops.conv, ops.linear, aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm),
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.scaled_dot_product_attention),
)
# Autocast reaches these through the matmuls that they are made of.
_BUILT_ON_MATMULS = (aten.einsum, aten.tensordot)
_RECURRENT = (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)
# These only move values, so rounding before them equals rounding after.
_MOVES = (
    *(aten.cat, aten.stack, aten.reshape, aten.flatten, aten.unflatten, aten.transpose, aten.permute),
    *(aten.unsqueeze, aten.squeeze, aten.contiguous, aten.embedding, lookup_across, pick_pairs),
)
_KEEP_FINITE = (*_MOVES, aten.max_pool2d, aten.avg_pool2d, aten.adaptive_avg_pool2d, aten.add, aten.relu)
_METHODS = (
    "reshape.default transpose.int permute.default unsqueeze.default squeeze.dim select.int "
    "split_with_sizes.default add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Tensor_Scalar mean.dim "
    "rsqrt.default neg.default bmm.default"
)
# Python reaches these a microsecond or two sooner than their operators, and they take the same arguments.
_DIRECT: dict[Any, Any] = {
    **{operator.attrgetter(name)(aten): name.partition(".")[0] for name in _METHODS.split()},
    aten.cat.default: torch.cat,
    aten.layer_norm.default: torch.layer_norm,
}


class Lowering:
    """Gives each node its dtypes and PyTorch's stock kernel. A back end overrides `layer` and `attention`."""

    def __init__(self, graph: Graph, plan: Plan, store: Store, *, tracks_finite: bool = False) -> None:
        self.graph, self.plan = graph, plan
        self.emit = Emitter(store, tracks_finite=tracks_finite)
        self.values: dict[Node, Operand] = {}
        self.rounded = _rounded_by_every_reader(graph) if plan.low else set()

    def layer(self, layer: Layer) -> Value:
        """Write the steps of a conv or linear."""
        return lower_stock(self.emit, layer)

    def attention(self, node: Node, args: Any, kwargs: Any) -> Value | None:
        """Write the steps of 16-bit attention, or return None for PyTorch's kernel."""
        return None

    def run(self, inputs: list[Tensor]) -> Lowered:
        """The program, with its results on `inputs`."""
        examples = [self.emit.input(example) for example in inputs]
        for node, freed in last_uses(self.graph).items():
            self.emit.source = node
            args, kwargs = substituted(node, self.values.__getitem__)
            if node.op == "output":
                # A caller may write to what it gets, so that must not be a constant, or a view of one.
                outputs = list(map(self._unshared, operands(node)[0], args[0]))
                program = self.emit.finish(outputs)
                return Lowered(program, as_function(program), self.emit.results(outputs))
            result: Operand
            if (index := info(node).input) is not None:
                result = examples[index]
            elif is_constant(node):
                result = _constant(node, args, kwargs)
            else:
                result = self._lower(node, args, kwargs)
            self.values[node] = result
            if isinstance(result, Value):
                self.emit.program.stands_for.setdefault(result.ref.name, []).append(node.name)
            for source in freed:
                del self.values[source]
        raise AssertionError("The graph has no output.")

    def _unshared(self, source: Any, result: Any) -> Any:
        while isinstance(source, Node) and not is_constant(source) and may_be_view(source):
            source = source.all_input_nodes[0]
        shared = isinstance(source, Node) and is_constant(source) and result.dtype is not None
        return self.emit.call("clone", result) if shared else result

    def _cast(
        self, arguments: Any, dtype: torch.dtype, *, once: bool = True, stored_only: bool = False
    ) -> Any:
        def cast(operand: Operand) -> Operand:
            wanted = not stored_only or (isinstance(operand, Constant) and operand.stored)
            convertible = operand.dtype is not None and operand.dtype in (torch.float32, self.plan.low)
            return self.emit.cast(operand, dtype, once=once) if wanted and convertible else operand

        return each_operand(cast, arguments)

    def _lower(self, node: Node, args: Any, kwargs: Any) -> Operand:
        low = None if info(node).kept else self.plan.low
        once = self.plan.recipe.casting != "autocast"
        if calls(node, ops.conv, ops.linear):
            x, weight, bias = self._cast(args[:3], low or torch.float32, once=once)
            residual = kwargs.get("residual")
            if low is None or self.plan.full:
                residual = self._cast(residual, low or torch.float32, stored_only=low is not None)
            choices = (
                {"channels_last"} if calls(node, ops.conv) and self.plan.runs("channels_last") else set()
            )
            x, activation = self.emit.resolve(x), kwargs.get("activation")
            result = self.layer(Layer(node, x, weight, bias, args[3:], residual, activation, choices))
            info(node).fired += sorted(choices, key=PASS_NAMES.index)
            return result
        if calls(node, aten.group_norm) and isinstance(args[0], Value):
            args = self.emit.call(for_group_norm, args[0]), *args[1:]
        if calls(node, lookup_across):
            stored_low = low if self.plan.full or (once and node in self.rounded) else None
            result = self.emit.call(merged_lookup, _joined(args[0], stored_low or torch.float32), *args[1:])
            result.finite = all(map(self.emit.is_finite, args[0]))
            return result
        if _is_upcast(node) and (args[0].dtype == torch.float32 or node in self.rounded):
            return args[0]  # type: ignore[no-any-return]
        if low is not None and calls(node, *_RECURRENT):
            leave(node, "recurrent layers run in FP32")
        elif low is not None and node.target is not aten.view.dtype:
            try:
                lowered = self._low_arguments(node, (args, kwargs), low, once)
                attends = calls(node, aten.scaled_dot_product_attention)
                return (attends and self.attention(node, *lowered)) or self._call(node, *lowered)
            except (RuntimeError, TypeError):
                leave(node, f"{_name(node)} works only in FP32 here")
        return self._call(node, *self._cast((args, kwargs), torch.float32))

    def _low_arguments(self, node: Node, arguments: Any, low: torch.dtype, once: bool) -> Any:
        """The arguments as autocast, or a full cast, would hand them to the operator."""
        if calls(node, *_MATMULS, *_BUILT_ON_MATMULS) and _multiplies(node):
            return self._cast(arguments, low, once=once)
        if node in self.rounded and (
            once or not any(isinstance(a, Constant) for a in operands_in(arguments))
        ):
            return self._cast(arguments, low)
        if self.plan.full:
            return self._cast(arguments, low, stored_only=True)
        device = self.plan.device.type
        if _torch.has_autocast_rule(node.target, device):
            args, kwargs = self.emit.results(arguments)
            with Autocast(device, low):
                result = node.target(*args, **kwargs)  # type: ignore[operator]
            dtype = getattr(result[0] if isinstance(result, (tuple, list)) else result, "dtype", None)
            if dtype in (low, torch.float32):
                return self._cast(arguments, dtype, once=once)
        return arguments

    def _call(self, node: Node, args: Any, kwargs: Any) -> Operand:
        direct = _DIRECT.get(node.target) if args and isinstance(args[0], (Value, list)) else None
        result = self.emit.call(direct or node.target, *args, **kwargs)
        sources = [self.emit.resolve(operand) for operand in operands_in((args, kwargs))]
        floats = [source for source in sources if source.dtype is not None and source.dtype.is_floating_point]
        numbers_finite = all(math.isfinite(arg) for arg in args if isinstance(arg, float))
        result.finite = (
            calls(node, *_KEEP_FINITE) and numbers_finite and all(source.finite for source in floats)
        )
        if info(node).keeps_dtype and result.dtype == torch.float32:
            return self.emit.cast(result, args[0].dtype)
        return result


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _multiplies(node: Node) -> bool:
    """An einsum that sums over no shared index never reaches a matmul, so autocast leaves it in FP32."""
    if not calls(node, aten.einsum):
        return True
    terms, arrow, result = str(node.args[0]).replace(" ", "").partition("->")
    letters = [letter for term in terms.split(",") for letter in set(term) if letter.isalpha()]
    return any(letters.count(letter) > 1 and not (arrow and letter in result) for letter in letters)


def _is_upcast(node: Node) -> bool:
    if not calls(node, aten.to.dtype, aten.to.device):
        return False
    before, after = traced(node.args[0]), traced(node)
    return (
        before is not None and before.dtype == after.dtype == torch.float32 and before.device == after.device
    )


def _rounded_by_every_reader(graph: Graph) -> set[Node]:
    """The moves and upcasts whose result only ever reaches low-precision matmuls."""
    rounded: set[Node] = set()

    def rounds(user: Node, node: Node) -> bool:
        reads_low = calls(user, *_MATMULS) and not info(user).kept and user.kwargs.get("residual") is not node
        return reads_low or user in rounded

    for node in reversed(graph.nodes):
        movable = (calls(node, *_MOVES) or _is_upcast(node)) and not info(node).kept
        if movable and all(rounds(user, node) for user in node.users):
            rounded.add(node)
    return rounded


def _joined(tables: list[Constant], dtype: torch.dtype) -> Constant:
    """Embedding tables as one, written straight in `dtype` since they may be gigabytes."""

    def join() -> Tensor:
        parts = [table.compute() for table in tables]
        whole: Tensor = parts[0].new_empty((sum(map(len, parts)), parts[0].shape[1]), dtype=dtype)
        for piece, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
            piece.copy_(part)
        return whole

    return Constant(("joined", dtype, *(table.key for table in tables)), join, dtype, stored=True)


def _constant(node: Node, args: Any, kwargs: Any) -> Constant:
    """A constant's key spells out how it is computed, so another trace of the model finds it again."""
    sources = [operand for operand in operands_in((args, kwargs)) if isinstance(operand, Constant)]
    dtype = getattr(traced(node), "dtype", None)
    key: Hashable
    if info(node).weight is not None:
        key, stored = info(node).name or object(), info(node).name is not None
    else:
        key = (
            node.target,
            repr(each_operand(lambda _: ..., (args, kwargs))),
            *(source.key for source in sources),
        )
        stored = any(source.stored for source in sources)
        if traced(node) is None and sources and sources[0].dtype == torch.float32:
            dtype = torch.float32
    return Constant(key, lambda: evaluate(node, {}), dtype, stored)
