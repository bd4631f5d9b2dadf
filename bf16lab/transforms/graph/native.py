"""How the lab sees into a back end whose kernels are no PyTorch operators, and so escape its profiler."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Strided(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    itemsize: int


class KernelWork(NamedTuple):
    """What one kernel does on one call."""

    #: Such as ("linear", "add", "relu"). A kernel that only casts or copies has none.
    operations: tuple[str, ...]
    #: The shapes of what it reads, and the dtype that it multiplies or reads in.
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    flops: int
    moved_bytes: int
    #: The source and target of each cast or copy that it writes, and the activations that it packs.
    copies: tuple[tuple[Strided, Strided], ...]
    packed: tuple[Strided, ...]


class NativeSite(NamedTuple):
    """One step: the modules whose work it does, and that work, unless it is a call of PyTorch."""

    module: str
    covers: tuple[str, ...]
    work: KernelWork | None


#: Given each step, and a function that runs it.
Around = Callable[[NativeSite, Callable[[], None]], object]


class NativeCode(Protocol):
    def step_through(self, inputs: Sequence[Tensor], around: Around) -> list[Any]:
        """Run the real kernels on their real memory, one at a time."""

    def workspace(self) -> list[Tensor]:
        """The memory for intermediate values that it keeps from call to call."""
