"""A formula as data: a tree of named operations over loads and numbers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bf16lab.kernels.sizes import Symbolic
from bf16lab.kernels.views import View

#: These run along the last dimension, and give every element of a row the same value.
REDUCTIONS = ("row_sum", "row_max")


@dataclass(frozen=True)
class Term:
    """`operation` is "load", "number", "result", a reduction, or a name in `formulas.FORMULAS`."""

    operation: str
    arguments: tuple["Term", ...] = ()
    view: View | None = None
    number: Symbolic | float = 0.0

    def __add__(self, other: "Operand") -> "Term":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Term":
        return apply("sub", self, other)

    def __mul__(self, other: "Operand") -> "Term":
        return apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Term":
        return apply("div", self, other)

    def walk(self) -> Iterator["Term"]:
        """Every term of the tree, each after its arguments."""
        for argument in self.arguments:
            yield from argument.walk()
        yield self

    def with_loads(self, replacement: Callable[[View], "Operand"]) -> "Term":
        """The same tree, with something else in place of each load."""
        if self.view is not None:
            return as_term(replacement(self.view))
        if not self.arguments:
            return self
        return Term(self.operation, tuple(argument.with_loads(replacement) for argument in self.arguments))


Operand = Term | View | Symbolic | float
#: What a kernel's primitive computed for this element, in FP32.
RESULT = Term("result")


def as_term(operand: Operand) -> Term:
    if isinstance(operand, Term):
        return operand
    if isinstance(operand, View):
        return Term("load", view=operand)
    if isinstance(operand, Symbolic):
        return Term("number", number=operand)
    if operand == 0 and math.copysign(1, operand) < 0:
        return apply("neg", 0.0)  # As a number it would compare equal to the other zero.
    return Term("number", number=float(operand))


def apply(operation: str, *operands: Operand) -> Term:
    return Term(operation, tuple(map(as_term, operands)))
