"""A generated program with one step for each node of its graph, from which the lab takes each layer's error.

It runs the kernels as they were before fusion. A value that fusion keeps in registers is stored in FP32 here, so
the arithmetic is the real program's. The kernels are compiled when a step first runs.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from bf16lab.kernels.kernel import Contraction
from bf16lab.kernels.views import View
from bf16lab.transforms.graph import program as steps
from bf16lab.transforms.graph.backends.generated.binding import Binding
from bf16lab.transforms.graph.backends.generated.program import Home, Named, Program, names_in
from bf16lab.transforms.graph.backends.generated.runner import Runner
from bf16lab.transforms.graph.nodes import info

_SHAPES = "shapes_of_inputs"


def program_by_node(
    graph: Graph, values: Mapping[Node, Any], unfused: Program, fused: Program
) -> steps.Program:
    """`values` says where the result of each node that is not constant lies in `unfused`."""
    parts, output = _Parts(unfused, fused), graph.output_node()
    program = steps.Program(inputs=unfused.inputs, stands_for={node.name: [node.name] for node in values})
    inputs = tuple(map(steps.Ref, unfused.inputs))
    program.steps.append(steps.Step(_SHAPES, _shapes, inputs, {}, source=next(iter(graph.nodes)).name))

    def add(name: str, node: Node, result: Any) -> None:
        sources = [source for source in node.all_input_nodes if source in values]
        function = partial(parts.run, name, result, [values[source] for source in sources])
        arguments = tuple(map(steps.Ref, [_SHAPES, *(source.name for source in sources)]))
        program.steps.append(steps.Step(name, function, arguments, {}, info(node).module, source=node.name))

    for node, value in values.items():
        if node.op == "call_function":
            add(node.name, node, value)
    for index, result in enumerate(unfused.outputs):
        add(f"{output.name}.{index}", output, result)
        program.outputs.append(steps.Ref(program.steps[-1].name))
    return program


def _shapes(*inputs: Tensor) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in inputs)


class _Parts:
    """Runs the steps that make one value from some others."""

    def __init__(self, unfused: Program, fused: Program) -> None:
        self._unfused = unfused
        operands = {
            kernel.operands[0].buffer
            for kernel in unfused.kernels
            if isinstance(kernel.primitive, Contraction)
        }
        low = {
            name
            for name, buffer in unfused.buffers.items()
            if (buffer.home, buffer.dtype) == (Home.ARENA, "bf16")
        }
        self._in_registers = low - fused.buffers.keys() - operands

    def _widened(self, value: Any) -> Any:
        return (
            replace(value, dtype="fp32")
            if isinstance(value, View) and value.buffer in self._in_registers
            else value
        )

    @cached_property
    def _runner(self) -> Runner:
        buffers = dict(self._unfused.buffers)
        for name, buffer in buffers.items():
            if buffer.home is Home.ARENA:
                buffers[name] = replace(
                    buffer, home=Home.FRESH, dtype=self._widened(buffer.whole(name)).dtype
                )
        return Runner(replace(self._unfused.with_views(self._widened), buffers=buffers))

    @cached_property
    def _writers(self) -> dict[str, list[int]]:
        writers = defaultdict(list)
        for index, step in enumerate(self._unfused.steps):
            for name in step.writes:
                writers[name].append(index)
        return writers

    def run(self, name: str, result: Any, sources: list[Any], shapes: Any, *given: Any) -> Any:
        """The value of `result`, if `sources` hold what is `given`."""
        binding = self._runner.bind(shapes)
        values: dict[str, Any] = {}
        for source, value in zip(sources, given, strict=True):
            self._place(source, value, binding, values)
        missing, needed = {name, *names_in(result)} - values.keys(), set()
        while missing:
            for index in self._writers.get(missing.pop(), ()):
                needed.add(index)
                missing.update(self._unfused.steps[index].reads - values.keys())
        self._runner.run_steps(sorted(needed), binding, values)
        return binding.resolve(map_aggregate(result, self._widened), values)

    def _place(self, source: Any, value: Any, binding: Binding, values: dict[str, Any]) -> None:
        if isinstance(source, list):
            for view, tensor in zip(source, value, strict=True):
                self._place(view, tensor, binding, values)
        elif isinstance(source, Named):
            values[source.name] = value
        elif isinstance(source, View) and source.buffer not in self._unfused.constants:
            if source.buffer not in values:
                values[source.buffer] = binding.layouts[source.buffer].allocate()
            distinct = tuple(slice(1 if stride == 0 else None) for stride in source.strides)
            binding.value_of(source, values)[distinct].copy_(value[distinct])
