"""A generated program, as plain data: buffers, named constants, and steps that are kernels or PyTorch calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch
from torch.fx.node import map_aggregate

from bf16lab.kernels.kernel import Kernel
from bf16lab.kernels.sizes import Size
from bf16lab.kernels.views import DType, View

TORCH_DTYPES: dict[DType, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "bool": torch.bool,
    "int32": torch.int32,
    "int64": torch.int64,
}
DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


class Home(Enum):
    """Whose memory a buffer is."""

    #: Only kernels see it, and other buffers use the same memory before and after.
    ARENA = auto()
    #: A new tensor on each call, which kernels write for PyTorch or the caller.
    FRESH = auto()
    #: An input, or the result of a PyTorch call.
    GIVEN = auto()
    CONSTANT = auto()


@dataclass(frozen=True)
class Buffer:
    home: Home
    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]

    def whole(self, name: str) -> View:
        return View(name, self.dtype, (), ()).restrided(self.shape, self.strides)


@dataclass(frozen=True)
class Named:
    """A value that only PyTorch calls read: an input, a constant, or the result of another such call."""

    name: str


@dataclass(frozen=True)
class Origin:
    """Where in the model a step comes from."""

    #: The name of the graph's node, and the path of the module that ran it.
    node: str
    module: str
    #: What the step does, such as ("linear", "add", "relu"). A step that only converts a tensor has none.
    operations: tuple[str, ...]
    #: The other modules whose work it does.
    covers: tuple[str, ...] = ()


@dataclass(frozen=True)
class NativeStep:
    kernel: Kernel
    origin: Origin

    @property
    def reads(self) -> list[str]:
        return [view.buffer for view in self.kernel.reads]

    @property
    def writes(self) -> list[str]:
        return [view.buffer for view in self.kernel.writes]


@dataclass(frozen=True)
class TorchStep:
    """`function(*args, **kwargs)`, among whose arguments are `Named` values, views and sizes."""

    result: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    origin: Origin
    #: Whether it may change places with other calls, as one that draws random numbers may not.
    pure: bool = True

    @property
    def reads(self) -> list[str]:
        return list(names_in((self.args, self.kwargs)))

    @property
    def writes(self) -> list[str]:
        return [self.result]


Step = NativeStep | TorchStep


@dataclass(frozen=True)
class Program:
    #: The name of the instruction set that the weights are packed for.
    isa: str
    inputs: list[str]
    steps: list[Step]
    #: `Named` values, views, sizes and plain values.
    outputs: list[Any]
    buffers: dict[str, Buffer]
    constants: dict[str, Any] = field(repr=False)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, NativeStep)]

    def with_views(self, change: Callable[[View], View]) -> "Program":
        """The same steps, with `change(view)` for each view of a kernel."""

        def changed(step: NativeStep) -> NativeStep:
            kernel = step.kernel.with_views(change, step.kernel.shape)
            return replace(step, kernel=replace(kernel, operands=tuple(map(change, kernel.operands))))

        return replace(
            self, steps=[changed(step) if isinstance(step, NativeStep) else step for step in self.steps]
        )


def names_in(arguments: Any) -> Iterator[str]:
    """The buffers and named values that nested arguments refer to."""
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    for leaf in leaves:
        if isinstance(leaf, (View, Named)):
            yield leaf.buffer if isinstance(leaf, View) else leaf.name
