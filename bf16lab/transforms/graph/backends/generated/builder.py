"""What a rule works with: the values of earlier nodes, new buffers, and the list of steps."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from bf16lab.kernels.isa import InstructionSet
from bf16lab.kernels.kernel import Kernel, Primitive
from bf16lab.kernels.sizes import Size, Symbolic
from bf16lab.kernels.terms import RESULT, Operand, Term, as_term
from bf16lab.kernels.views import DType, View, dense_strides, memory_order
from bf16lab.transforms.graph.backends.generated.constants import Constants
from bf16lab.transforms.graph.backends.generated.errors import UnsupportedError, require
from bf16lab.transforms.graph.backends.generated.program import Buffer, Home, NativeStep, Origin, Step
from bf16lab.transforms.graph.nodes import evaluate, info, is_constant, traced
from bf16lab.transforms.graph.shapes import Shapes

FLOATS = ("fp32", "bf16")


class Builder:
    def __init__(
        self,
        isa: InstructionSet,
        shapes: Shapes,
        store: dict[Hashable, Any],
        *,
        low: bool,
        rounded: Collection[Node],
    ) -> None:
        """`rounded` has the nodes whose results may be stored in BF16 whatever their arguments are."""
        self.isa, self.shapes, self._low, self._rounded = isa, shapes, low, rounded
        self.buffers: dict[str, Buffer] = {}
        self.constants = Constants(store, self.buffers, isa)
        self.steps: list[Step] = []
        #: For each node that is not constant: a view, a size, a `Named` value, or a list of views.
        self.values: dict[Node, Any] = {}
        #: The copies that were made of views, by the view, and the copy's dtype, order and home.
        self.copies: dict[tuple[View, DType, tuple[int, ...], Home], View] = {}
        #: The node that is being lowered.
        self.node: Node

    @property
    def low(self) -> bool:
        """Whether this node multiplies in BF16."""
        return self._low and not info(self.node).kept

    @property
    def rounded(self) -> bool:
        return self.low and self.node in self._rounded

    @property
    def origin(self) -> Origin:
        name = str(getattr(self.node.target, "__name__", self.node.target)).partition(".")[0].strip("_")
        return Origin(
            self.node.name, info(self.node).module, (name,), tuple(dict.fromkeys(info(self.node).covers))
        )

    def traced_shape(self) -> tuple[Size, ...]:
        fake = traced(self.node)
        require(isinstance(fake, Tensor))
        return self.shapes.sizes(fake.shape)

    def view(self, argument: Any, low: bool = False) -> View:
        """A tensor argument. If it is constant, `low` lets it be stored in BF16."""
        require(isinstance(argument, Node))
        value = self.constants.copied(argument, low) if is_constant(argument) else self.values[argument]
        if not isinstance(value, View):
            raise UnsupportedError
        return value

    def floats(self, argument: Any, low: bool = False) -> View:
        view = self.view(argument, low)
        require(view.dtype in FLOATS)
        return view

    def number(self, argument: Any) -> Any:
        """A Python number or a size."""
        if isinstance(argument, Node):
            argument = evaluate(argument, {}) if is_constant(argument) else self.values[argument]
        require(isinstance(argument, (int, float, Symbolic)))
        return argument

    def term(self, argument: Any) -> Term:
        """A tensor or a number, as a part of a formula."""
        try:
            return as_term(self.view(argument))
        except UnsupportedError:
            return as_term(self.number(argument))

    def result_dtype(self, sources: Sequence[View]) -> DType:
        """As under autocast, a result is BF16 if all that it is made from is."""
        dtypes = {source.dtype for source in sources if source.rank and source.dtype in FLOATS}
        return "bf16" if self.rounded or (self.low and dtypes == {"bf16"}) else "fp32"

    def allocate(
        self, dtype: DType, shape: Sequence[Size], order: Sequence[int] | None = None, home: Home = Home.ARENA
    ) -> View:
        """A new buffer, whose dimensions lie in `order`, outermost first."""
        require(0 not in shape)
        name = f"buffer_{len(self.buffers)}"
        self.buffers[name] = Buffer(
            home, dtype, tuple(shape), dense_strides(shape, order or range(len(shape)))
        )
        return self.buffers[name].whole(name)

    def emit(
        self,
        target: View,
        term: Term = RESULT,
        primitive: Primitive | None = None,
        operands: Sequence[View] = (),
        operations: tuple[str, ...] | None = None,
    ) -> None:
        """Add a kernel over the shape of `target`, to which the term's loads are broadcast."""
        target = target if target.rank else target.unsqueezed(0)
        term = term.with_loads(lambda view: view.expanded(target.shape))
        kernel = Kernel(target.shape, ((target, term),), primitive, tuple(operands))
        origin = self.origin if operations is None else replace(self.origin, operations=operations)
        self.steps.append(NativeStep(kernel, origin))

    def assign(self, target: View, source: Operand, operations: tuple[str, ...] | None = None) -> None:
        """`target[...] = source`, walking the target in the order of its memory."""
        order = memory_order(target.strides)
        term = as_term(source).with_loads(lambda view: view.expanded(target.shape).permuted(order))
        self.emit(target.permuted(order), term, operations=operations)

    def pointwise(self, term: Term, dtype: DType | None = None, shape: Sequence[Size] | None = None) -> View:
        """This node's result, laid out as the argument that is broadcast least."""
        shape = self.traced_shape() if shape is None else shape
        parts = list(term.walk())
        sources = [part.view for part in parts if part.view is not None]
        # A mask's "minus infinity" is often FP32's lowest number, which BF16 would turn into a true one.
        largest = torch.finfo(torch.bfloat16).max
        too_large = any(
            isinstance(part.number, float) and largest < abs(part.number) < torch.inf for part in parts
        )
        dtype = dtype or ("fp32" if too_large else self.result_dtype(sources))
        strides = max(
            (source.expanded(shape).strides for source in sources),
            key=lambda strides: len(strides) - strides.count(0),
            default=[0] * len(shape),
        )
        result = self.allocate(dtype, shape, memory_order(strides))
        self.assign(result, term)
        return result

    def copy(
        self, view: View, dtype: DType, order: Sequence[int] | None = None, home: Home = Home.ARENA
    ) -> View:
        """`view` without gaps, in `dtype` and `order`. Readers that need the same copy share it."""
        require(view.dtype in (*FLOATS, "bool"))
        key = view, dtype, tuple(order or range(view.rank)), home
        if key not in self.copies:
            self.copies[key] = self.allocate(dtype, view.shape, order, home)
            self.assign(self.copies[key], view, operations=())
        return self.copies[key]

    def reshape(self, view: View, shape: Sequence[Size]) -> View:
        reshaped = view.reshaped(shape) or self.copy(view, view.dtype).reshaped(shape)
        assert reshaped is not None, "A tensor without gaps takes any shape."
        return reshaped

    def with_adjacent_rows(self, view: View, dtype: DType) -> View:
        """`view`, or a copy of it, in `dtype` and with stride 1 along its last dimension."""
        if view.dtype == dtype and (view.strides[-1] == 1 or view.shape[-1] == 1):
            return view
        return self.copy(view, dtype, [*memory_order(view.strides[:-1]), view.rank - 1])
