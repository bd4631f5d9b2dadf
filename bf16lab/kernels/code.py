"""What the writer of a kernel works with: its arguments, sizes, scratch memory and share of the work."""

from collections.abc import Callable, Hashable, Sequence

from bf16lab.kernels.ir import INT, POINTER, VOID, Function, Scalar, Type, Value
from bf16lab.kernels.isa import InstructionSet
from bf16lab.kernels.sizes import Size, Symbolic, round_up
from bf16lab.kernels.team import KERNEL_PARAMETERS, WORD, Frame, Record
from bf16lab.kernels.views import View

CACHE_LINE = 64


class Module:
    """The functions that are compiled together."""

    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self.declarations: dict[str, str] = {}
        self.functions: list[Function] = []
        #: The sizes that the code reads when it runs, each with its place in the table of them.
        self.sizes: dict[Symbolic, int] = {}
        self._shared: dict[Hashable, str] = {}

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self.functions)])

    def call_shared(
        self, caller: Function, key: Hashable, write: Callable[["Code"], None], *arguments: Scalar
    ) -> None:
        """Call the function that `key` identifies. The first call has `write` write it."""
        if key not in self._shared:
            code = Code(self, [caller.constant(argument).kind for argument in arguments])
            self._shared[key] = code.name
            write(code)
        caller.call(self._shared[key], VOID, *arguments)


class Code(Function):
    """A function of a module, with the vector types of its instruction set."""

    def __init__(self, module: Module, parameters: Sequence[Type]) -> None:
        super().__init__(f"function{len(module.functions)}", parameters, module.declarations)
        module.functions.append(self)
        self.module, self.isa, self.lanes = module, module.isa, module.isa.lanes
        self.floats, self.words = Type("float", self.lanes), Type("i32", self.lanes)
        #: The BF16 vector that each FP32 one was widened from, so that a mere copy rounds nothing.
        self.before_widening: dict[Value, Value] = {}

    def vector(self, number: float) -> Value:
        return self.constant(number, self.floats)

    def prefetch(self, address: Value) -> None:
        """Into the second-level cache. Any address will do: a prefetch never faults."""
        read, level, data = (self.constant(option, Type("i32")) for option in (0, 2, 1))
        self.call("llvm.prefetch.p0", VOID, address, read, level, data)


class KernelCode(Code):
    """A kernel's function. Every thread of a team calls it."""

    def __init__(self, module: Module, arguments: int) -> None:
        super().__init__(module, KERNEL_PARAMETERS)
        self._frame, self._record, self._sizes, self._scratch, self.thread, self.threads = self.parameters
        self.scratch_bytes: Size = 0
        self._pointers = [self._place(Record.ARGUMENTS + 2 * number) for number in range(arguments)]

    def _field(self, index: int) -> Value:
        return (self._record + index * WORD).load()

    def _buffer(self, field: int) -> Value:
        return (self._frame + (self._field(field) + Frame.BUFFERS) * WORD).load(POINTER)

    def _place(self, field: int) -> Value:
        return self._buffer(field) + self._field(field + 1)

    def pointer(self, view: View) -> Value:
        """Where a view of an anonymous kernel starts."""
        return self._pointers[int(view.buffer)]

    def upcoming_weights(self) -> Value:
        """Where this thread is likely to start reading the weights of the next contraction."""
        share = self._field(Record.UPCOMING_BYTES) * self.thread // self.threads
        return self._buffer(Record.UPCOMING_BUFFER) + share

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.constant(size)
        place = self._sizes + self.module.sizes.setdefault(size, len(self.module.sizes)) * WORD
        return self.value(INT, f"load i64, {place}, align 8, !invariant.load !{{}}")

    def scratch(self, size_in_bytes: Size) -> Value:
        """Memory of this thread's own, which holds anything at the start."""
        start = self._scratch + self.size(self.scratch_bytes)
        self.scratch_bytes = self.scratch_bytes + round_up(size_in_bytes, CACHE_LINE)
        return start

    def share(self, tasks: Value) -> tuple[Value, Value]:
        """The start and end of this thread's part of `range(tasks)`."""
        return tasks * self.thread // self.threads, tasks * (self.thread + 1) // self.threads

    def coordinates(self, index: Value, shape: Sequence[Size]) -> list[Value]:
        """A flat index, as one for each dimension."""
        found: list[Value] = []
        for size in reversed(shape[1:]):
            found.insert(0, index % self.size(size))
            index = index // self.size(size)
        return [index, *found][: len(shape)]

    def address(self, view: View, coordinates: Sequence[Value], strides: Sequence[Size] = ()) -> Value:
        """The element at `coordinates`, of which there may be fewer than dimensions."""
        address = self.pointer(view)
        for coordinate, stride in zip(coordinates, strides or view.strides, strict=False):
            if stride != 0:
                address = address + coordinate * self.size(stride * view.itemsize)
        return address

    def require(self, condition: Value) -> None:
        """Report a bad index unless `condition` holds. The kernel goes on, and must not use that index."""
        with self.when(condition.equals(0)):
            (self._frame + Frame.FAILED * WORD).store(1)
