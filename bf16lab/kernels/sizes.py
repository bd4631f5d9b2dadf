"""Sizes that follow from the shapes of a call's inputs.

A size is an `int` or a polynomial. Two sizes that compare equal are equal for every call.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

Size: TypeAlias = "int | Symbolic"
#: A product of atoms, each with its power.
Monomial: TypeAlias = "frozenset[tuple[Atom, int]]"

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "max": max,
    "min": min,
    # Where Python starts a slice from `index` in a sequence of `length`.
    "slice_start": lambda index, length: slice(index, None).indices(length)[0],
    # The position that `index` names, which counts from the end if it is negative.
    "position": lambda index, length: index + length if index < 0 else index,
}
#: Stands for every free size where only the order of two sizes matters.
_TYPICAL = 1009


@dataclass(frozen=True)
class Atom:
    """A factor that is no polynomial: one dimension of an input, or a function of other sizes."""

    function: str
    arguments: tuple[Size, ...]


@dataclass(frozen=True)
class Symbolic:
    """A sum of monomials, each with its coefficient."""

    terms: frozenset[tuple[Monomial, int]]

    def __add__(self, other: Size) -> Size:
        return _polynomial([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _polynomial(
            (frozenset((Counter(dict(left)) + Counter(dict(right))).items()), first * second)
            for left, first in self.terms
            for right, second in _terms(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    def __floordiv__(self, other: Size) -> Size:
        if isinstance(other, int) and all(coefficient % other == 0 for _, coefficient in self.terms):
            return _polynomial((monomial, coefficient // other) for monomial, coefficient in self.terms)
        return derived("floor_divide", self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return derived("floor_divide", other, self)


def _terms(size: Size) -> Iterable[tuple[Monomial, int]]:
    return [(frozenset(), size)] if isinstance(size, int) else size.terms


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        totals[monomial] += coefficient
    if not any(monomial and coefficient for monomial, coefficient in totals.items()):
        return totals[frozenset()]
    return Symbolic(frozenset(term for term in totals.items() if term[1]))


def _of_atom(atom: Atom) -> Size:
    return _polynomial([(frozenset([(atom, 1)]), 1)])


def input_size(index: int, dim: int) -> Size:
    """The size of input number `index` along `dim`."""
    return _of_atom(Atom("input", (index, dim)))


def derived(function: str, *arguments: Size) -> Size:
    """One of the functions above, of other sizes."""
    if all(isinstance(argument, int) for argument in arguments):
        return _FUNCTIONS[function](*arguments)
    return _of_atom(Atom(function, arguments))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def ceil_divide(size: Size, divisor: int) -> Size:
    return (size + (divisor - 1)) // divisor


def round_up(size: Size, multiple: int) -> Size:
    return ceil_divide(size, multiple) * multiple


class Evaluator:
    """Gives sizes their values for one call. Without shapes, every free size has one typical value."""

    def __init__(self, shapes: Sequence[Sequence[int]] | None = None) -> None:
        self._shapes = shapes
        self._known: dict[Symbolic, int] = {}

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._known:
            self._known[size] = sum(
                coefficient * math.prod(self._atom(atom) ** power for atom, power in monomial)
                for monomial, coefficient in size.terms
            )
        return self._known[size]

    def each(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self, sizes))

    def _atom(self, atom: Atom) -> int:
        arguments = self.each(atom.arguments)
        if atom.function != "input":
            return _FUNCTIONS[atom.function](*arguments)
        return _TYPICAL if self._shapes is None else self._shapes[arguments[0]][arguments[1]]


def estimate(size: Size) -> int:
    """A typical value, for choices that affect speed only."""
    return size if isinstance(size, int) else Evaluator()(size)
