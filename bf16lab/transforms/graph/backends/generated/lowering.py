"""From the proved FP32 graph to a program with one or more steps for each node. Fusion comes afterwards."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from bf16lab.core import _torch
from bf16lab.kernels.isa import InstructionSet
from bf16lab.kernels.views import DType, View, dense_strides, memory_order
from bf16lab.transforms.graph import nodes
from bf16lab.transforms.graph.backends.generated.builder import FLOATS, Builder
from bf16lab.transforms.graph.backends.generated.errors import UNSUPPORTED, require
from bf16lab.transforms.graph.backends.generated.program import (
    DTYPES,
    Buffer,
    Home,
    Named,
    NativeStep,
    Program,
    TorchStep,
    names_in,
)
from bf16lab.transforms.graph.backends.generated.rounding import MULTIPLYING, OTHER_PRODUCTS, rounded_nodes
from bf16lab.transforms.graph.backends.generated.rules import RULES
from bf16lab.transforms.graph.nodes import info, traced
from bf16lab.transforms.graph.shapes import Shapes


class Lowering:
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        isa: InstructionSet,
        store: dict[Hashable, Any],
        *,
        low: bool,
        full: bool,
    ) -> None:
        """`low` multiplies in BF16, and `full` also stores every result in it. Kept nodes stay in FP32."""
        #: For each buffer that an output lies in, that output's storage in the trace.
        self.output_storages: dict[str, int] = {}
        self.graph, self.inputs, self.full = graph, inputs, full
        placeholders = {info(node).input: node for node in graph.find_nodes(op="placeholder")}
        self.placeholders = [placeholders[index] for index in range(len(inputs))]
        rounded = set(graph.nodes) if full else rounded_nodes(graph)
        self.builder = Builder(isa, Shapes(graph), store, low=low, rounded=rounded)

    def program(self) -> Program:
        builder = self.builder
        for node, example in zip(self.placeholders, self.inputs, strict=True):
            builder.values[node] = self._given(node, example.dtype == torch.bfloat16, example.stride())
        for node in self.graph.nodes:
            builder.node = node
            if node.op == "call_function" and not nodes.is_constant(node):
                before = len(builder.steps)
                builder.values[node] = self._lower(node)
                added = builder.steps[before:]
                if any(isinstance(step, NativeStep) and step.kernel.flops != 0 for step in added):
                    info(node).fused = True
                    nodes.fired(node, "generate_kernels")
        outputs = list(map_arg(nodes.operands(self.graph.output_node())[0], self._output))
        names = [node.name for node in self.placeholders]
        return Program(
            builder.isa.name, names, builder.steps, outputs, builder.buffers, builder.constants.values
        )

    def _lower(self, node: Node) -> Any:
        fake = traced(node)
        with suppress(*UNSUPPORTED):
            if isinstance(fake, torch.SymInt):
                return self.builder.shapes.size(fake)
            rule = RULES.get(node.target) or RULES.get(getattr(node.target, "overloadpacket", None))
            if rule is not None and hasattr(node.target, "overloadpacket"):
                return rule(self.builder, *nodes.arguments(node).values())
            if rule is not None:
                return rule(self.builder, *node.args, **node.kwargs)
        return self._in_pytorch(node)

    def _in_pytorch(self, node: Node) -> View | Named:
        builder = self.builder
        # It multiplies in BF16 if each of its tensors can be rounded, and its result can be widened again.
        tensors = [source for source in node.all_input_nodes if not nodes.is_constant(source)]
        low = builder.low and nodes.calls(node, *MULTIPLYING) and nodes.is_fp32(node)
        low = low and not any(isinstance(builder.values[source], Named) for source in tensors)
        result = self._given(node, low)
        low = low and isinstance(result, View)
        promised_low = self.full and builder.low and nodes.is_fp32(node)
        if promised_low or nodes.calls(node, *MULTIPLYING, *OTHER_PRODUCTS):
            dtype = "BF16" if low else "FP32"
            nodes.leave(
                node,
                f"no kernel is generated for this {builder.origin.operations[0]}, so PyTorch runs it in {dtype}",
            )
        args, kwargs = nodes.substituted(node, lambda source: self._for_pytorch(source, low))
        function: Any = node.target
        builder.steps.append(
            TorchStep(node.name, function, args, dict(kwargs), builder.origin, nodes.is_pure(node))
        )
        return result

    def _given(self, node: Node, low: bool, strides: Sequence[int] | None = None) -> View | Named:
        """The value of an input or a PyTorch call: a view if kernels can read it, and otherwise just a name."""
        fake, shapes = traced(node), self.builder.shapes
        try:
            require(isinstance(fake, Tensor) and fake.layout == torch.strided and fake.device.type == "cpu")
            require(fake.dtype in DTYPES and fake.dtype != torch.bfloat16)
            shape, order = shapes.sizes(fake.shape), memory_order(strides or shapes.sizes(fake.stride()))
            require(0 not in shape)
        except UNSUPPORTED:
            return Named(node.name)
        buffer = Buffer(Home.GIVEN, "bf16" if low else DTYPES[fake.dtype], shape, dense_strides(shape, order))
        self.builder.buffers[node.name] = buffer
        return buffer.whole(node.name)

    def _for_pytorch(self, node: Node, low: bool = False) -> Any:
        """A node's value as PyTorch or the caller gets it: never in the arena, and laid out as it was traced."""
        builder = self.builder
        if nodes.is_constant(node):
            return builder.constants.for_torch(node, low)
        view = builder.values[node]
        assert not isinstance(view, list), "Only `getitem` reads a list of views."
        if not isinstance(view, View):
            return view
        dtype: DType = view.dtype if view.dtype not in FLOATS else "bf16" if low else "fp32"
        strides, fake = view.strides, traced(node)
        with suppress(*UNSUPPORTED):
            if isinstance(fake, Tensor) and fake.ndim == view.rank:
                strides = view.restrided(view.shape, builder.shapes.sizes(fake.stride())).strides
        in_place = builder.buffers[view.buffer].home is not Home.ARENA and (dtype, strides) == (
            view.dtype,
            view.strides,
        )
        if not in_place and view.dtype not in ("int32", "int64"):
            view = builder.copy(view, dtype, memory_order(strides), Home.FRESH)
        return Named(view.buffer) if view == builder.buffers[view.buffer].whole(view.buffer) else view

    def _output(self, node: Node) -> Any:
        """A caller may write to what it gets, so that must not be a constant, or a view of one."""
        builder = self.builder
        builder.node = source = node
        while not nodes.is_constant(source) and nodes.may_be_view(source):
            source = source.all_input_nodes[0]
        value = self._for_pytorch(node)
        on_constant = nodes.is_constant(source) or any(
            name in builder.constants.values for name in names_in(value)
        )
        if not isinstance(traced(node), Tensor):
            return value
        # Nor may two outputs share memory, unless the model's do.
        storage = _torch.storage_identity(traced(node))
        owners = {self.output_storages.setdefault(name, storage) for name in names_in(value)}
        if not on_constant and owners <= {storage}:
            return value
        name = f"output_{len(builder.steps)}"
        builder.steps.append(TorchStep(name, nodes.aten.clone.default, (value,), {}, builder.origin))
        return Named(name)
