"""Write a program step by step, running each step on the example as it is written.

Every decision about a dtype therefore rests on a real value, and the program is warm when it is done.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from bf16lab.core import trees
from bf16lab.transforms.graph.nodes import info
from bf16lab.transforms.graph.program import Program, Ref, Step, unused_constants


@dataclass(eq=False)
class Value:
    """A value of the program, with its result on the example."""

    ref: Ref
    result: Any
    #: Known to hold no NaN or inf.
    finite: bool = False
    casts: dict[torch.dtype, "Value"] = field(default_factory=dict)

    @property
    def dtype(self) -> torch.dtype | None:
        return self.result.dtype if isinstance(self.result, Tensor) else None


@dataclass(frozen=True, eq=False)
class Constant:
    """A recipe for a value. Only those that the program reads are computed, and each only once."""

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
        self.program = Program()
        self.constants: dict[Hashable, Value] = {}
        #: Each attention mask, prepared.
        self.masks: dict[Value, Value] = {}
        #: The graph node that the next steps are for.
        self.source: Node | None = None

    def input(self, example: Tensor) -> Value:
        self.program.inputs.append(f"input_{len(self.program.inputs)}")
        return Value(Ref(self.program.inputs[-1]), example)

    def resolve(self, operand: Operand) -> Value:
        """The operand as a value of the program. A constant is computed now, unless the store has it."""
        if isinstance(operand, Value):
            return operand
        if operand.key not in self.constants:
            if operand.key not in self.store:
                # Detached, so that no view keeps its base alive.
                self.store[operand.key] = trees.map_tensors(Tensor.detach, operand.compute())
            name = f"constant_{len(self.constants)}"
            self.program.constants[name] = self.store[operand.key]
            self.constants[operand.key] = Value(Ref(name), self.store[operand.key], self.is_finite(operand))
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

    def _refs(self, arguments: Any) -> Any:
        return each_operand(lambda operand: self.resolve(operand).ref, arguments)

    def call(self, function: Any, /, *args: Any, title: str = "", **kwargs: Any) -> Value:
        """Call a function, or the tensor method that a string names. If it raises, nothing is written."""
        real_args, real_kwargs = self.results((args, kwargs))
        result = (getattr(Tensor, function) if isinstance(function, str) else function)(
            *real_args, **real_kwargs
        )
        step = Step(
            f"step_{len(self.program.steps)}", function, self._refs(args), self._refs(kwargs), title=title
        )
        if self.source is not None:
            origin = info(self.source)
            step.source, step.module, step.covers = (
                self.source.name,
                origin.module,
                tuple(dict.fromkeys(origin.covers)),
            )
        self.program.steps.append(step)
        return Value(Ref(step.name), result)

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

    def finish(self, outputs: list[Any]) -> Program:
        self.program.outputs = list(self._refs(outputs))
        for name in unused_constants(self.program):
            del self.program.constants[name]
        return self.program
