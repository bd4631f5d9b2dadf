"""Write LLVM IR as text, with Python's operators for arithmetic and `with` for loops and branches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np

Scalar: TypeAlias = "Value | float"


class Type(NamedTuple):
    element: str
    #: 0 for a scalar.
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def of(self, element: str) -> "Type":
        return Type(element, self.lanes)

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        element = "f32" if self.element == "float" else self.element
        return f"v{self.lanes}{element}" if self.lanes else element


INT, POINTER, VOID = Type("i64"), Type("ptr"), Type("void")


class Value:
    """A value of the function being written. Adding to a pointer moves it by bytes."""

    def __init__(self, function: "Function", kind: Type, text: str) -> None:
        self.function, self.kind, self.text = function, kind, text

    def __str__(self) -> str:
        return f"{self.kind} {self.text}"

    def like(self, other: Scalar) -> "Value":
        return self.function.constant(other, self.kind)

    def _binary(self, on_integers: str, on_floats: str, other: Scalar, kind: Type | None = None) -> "Value":
        name = on_floats if self.kind.element == "float" else on_integers
        return self.function.value(kind or self.kind, f"{name} {self}, {self.like(other).text}")

    def __add__(self, other: Scalar) -> "Value":
        if self.kind == POINTER:
            return self.function.value(POINTER, f"getelementptr i8, {self}, {self.function.constant(other)}")
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Scalar) -> "Value":
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Scalar) -> "Value":
        return self._binary("mul", "fmul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Scalar) -> "Value":
        return self.like(other) - self

    def __truediv__(self, other: Scalar) -> "Value":
        return self._binary("", "fdiv", other)

    def __rtruediv__(self, other: Scalar) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.function.value(self.kind, f"fneg {self}")

    def __floordiv__(self, other: Scalar) -> "Value":
        """Neither side may be negative."""
        return self._binary("udiv", "", other)

    def __mod__(self, other: Scalar) -> "Value":
        return self._binary("urem", "", other)

    def __and__(self, other: Scalar) -> "Value":
        return self._binary("and", "", other)

    def __or__(self, other: Scalar) -> "Value":
        return self._binary("or", "", other)

    def __lshift__(self, other: Scalar) -> "Value":
        return self._binary("shl", "", other)

    def __rshift__(self, other: Scalar) -> "Value":
        return self._binary("ashr", "", other)

    def __lt__(self, other: Scalar) -> "Value":
        return self._binary("icmp slt", "fcmp olt", other, self.kind.of("i1"))

    def __le__(self, other: Scalar) -> "Value":
        return self._binary("icmp sle", "fcmp ole", other, self.kind.of("i1"))

    def __gt__(self, other: Scalar) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Scalar) -> "Value":
        return self.like(other) <= self

    def equals(self, other: Scalar) -> "Value":
        return self._binary("icmp eq", "fcmp oeq", other, self.kind.of("i1"))

    def differs(self, other: Scalar) -> "Value":
        """True also for NaN."""
        return self._binary("icmp ne", "fcmp une", other, self.kind.of("i1"))

    def indexes(self, length: Scalar) -> "Value":
        """Whether 0 <= self < length."""
        return self._binary("icmp ult", "", length, self.kind.of("i1"))

    def select(self, chosen: Scalar, otherwise: Scalar) -> "Value":
        """`chosen` where this condition holds. One of the two must be a `Value`."""
        model = next(side for side in (chosen, otherwise) if isinstance(side, Value))
        return self.function.value(
            model.kind, f"select {self}, {model.like(chosen)}, {model.like(otherwise)}"
        )

    def at_most(self, limit: Scalar) -> "Value":
        """NaN stays NaN."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Scalar) -> "Value":
        """NaN stays NaN."""
        return (self < limit).select(limit, self)

    def ceil_divide(self, divisor: Scalar) -> "Value":
        return (self + divisor - 1) // divisor

    def convert(self, instruction: str, element: str | Type) -> "Value":
        kind = element if isinstance(element, Type) else self.kind.of(element)
        return self.function.value(kind, f"{instruction} {self} to {kind}")

    def intrinsic(self, name: str, *others: Scalar) -> "Value":
        """Call one of LLVM's intrinsics whose arguments and result all have this type."""
        return self.function.call(f"llvm.{name}.{self.kind.suffix}", self.kind, self, *map(self.like, others))

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes in `order`. Those of `other` are numbered after this vector's."""
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        kind = Type(self.kind.element, len(order))
        return self.function.value(kind, f"shufflevector {self}, {other or self}, {mask}")

    def with_lane(self, lane: int, scalar: "Value") -> "Value":
        return self.function.value(self.kind, f"insertelement {self}, {scalar}, i32 {lane}")

    def lane(self, lane: Scalar) -> "Value":
        index = self.function.constant(lane)
        return self.function.value(Type(self.kind.element), f"extractelement {self}, {index}")

    def broadcast(self, lanes: int) -> "Value":
        empty = self.function.constant(0, Type(self.kind.element, lanes))
        return empty.with_lane(0, self).shuffle([0] * lanes)

    def load(self, kind: Type = INT) -> "Value":
        return self.function.effect(kind, f"load {kind}, {self}, align 1")

    def store(self, value: Scalar) -> None:
        self.function.emit(f"store {self.function.constant(value)}, {self}, align 1")


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = initial.function.stack_slot(initial.kind)
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(self._initial.kind)

    def set(self, value: Scalar) -> None:
        self._slot.store(self._initial.like(value))


class Function:
    """A function that returns nothing. `declarations` collects the intrinsics that its module needs."""

    def __init__(self, name: str, parameters: Sequence[Type], declarations: dict[str, str]) -> None:
        self.name, self.declarations = name, declarations
        self.parameters = [Value(self, kind, f"%p{index}") for index, kind in enumerate(parameters)]
        self._slots: list[str] = []
        self._lines: list[str] = []
        #: What every path to the current line has computed.
        self._computed: dict[str, Value] = {}

    def __str__(self) -> str:
        attributes = 'noinline nounwind "min-legal-vector-width"="512"'
        head = f"define void @{self.name}({', '.join(map(str, self.parameters))}) {attributes} {{"
        return "\n".join([head, *self._slots, *self._lines, "ret void", "}"])

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def effect(self, kind: Type, instruction: str) -> Value:
        """The result of an instruction that reads or writes memory."""
        result = Value(self, kind, f"%v{len(self._lines)}")
        self.emit(f"{result.text} = {instruction}")
        return result

    def value(self, kind: Type, instruction: str) -> Value:
        """The result of an instruction that depends on its operands alone. It is not computed twice."""
        if instruction not in self._computed:
            self._computed[instruction] = self.effect(kind, instruction)
        return self._computed[instruction]

    def constant(self, number: Scalar, kind: Type = INT) -> Value:
        """A number as a value of `kind`. A value stays as it is."""
        if isinstance(number, Value):
            return number
        if kind.element == "float":
            with np.errstate(over="ignore"):
                text = f"0x{np.float64(np.float32(number)).view(np.uint64):016X}"
        else:
            text = f"inttoptr (i64 {number} to ptr)" if kind == POINTER else str(int(number))
        return Value(self, kind, f"splat ({kind.element} {text})" if kind.lanes else text)

    def stack_slot(self, kind: Type) -> Value:
        slot = Value(self, POINTER, f"%s{len(self._slots)}")
        self._slots.append(f"{slot.text} = alloca {kind}")
        return slot

    def call(self, callee: str | Value, result: Type, *arguments: Scalar) -> Value:
        """Call an intrinsic or another function by its name, or a function at an address."""
        values = [self.constant(argument) for argument in arguments]
        if isinstance(callee, str) and callee.startswith("llvm."):
            kinds = ", ".join(str(value.kind) for value in values)
            self.declarations[callee] = f"declare {result} @{callee}({kinds})"
        target = f"@{callee}" if isinstance(callee, str) else callee.text
        instruction = f"call {result} {target}({', '.join(map(str, values))})"
        if result != VOID:
            return self.effect(result, instruction)
        self.emit(instruction)
        return Value(self, VOID, "")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"if{len(self._lines)}"
        self.emit(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        before = dict(self._computed)
        yield
        self._computed = before
        self.emit(f"br label %{label}.end\n{label}.end:")

    @contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Run the block, and again for as long as it sets the variable to true."""
        again, label = Variable(self.constant(0, Type("i1"))), f"do{len(self._lines)}"
        self.emit(f"br label %{label}\n{label}:")
        yield again
        self.emit(f"br {again.get()}, label %{label}, label %{label}.end\n{label}.end:")

    @contextmanager
    def loop(self, start: Scalar, stop: Scalar, step: int = 1) -> Iterator[Value]:
        counter = Variable(self.constant(start))
        with self.when(counter.get() < stop), self.repeat() as again:
            index = counter.get()
            yield index
            counter.set(index + step)
            again.set(counter.get() < stop)
