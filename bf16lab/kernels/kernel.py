"""A kernel as data: a primitive that computes a value for each element, and formulas that store results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from bf16lab.kernels.sizes import Size, product
from bf16lab.kernels.terms import REDUCTIONS, Term
from bf16lab.kernels.views import View


@dataclass(frozen=True)
class Window:
    """How an output pixel maps to input pixels. Each field is (vertical, horizontal)."""

    size: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)


@dataclass(frozen=True)
class Contraction:
    """A linear or a conv. Operands: the input, with adjacent channels last, and the packed weight.

    With a window the input is (batch, height, width, channels). Without one it has the kernel's rows.
    """

    #: Input channels of one group, and output channels of all.
    depth: int
    columns: int
    #: Whether input and weight are BF16. Sums are FP32 either way.
    low: bool
    groups: int = 1
    window: Window | None = None

    @property
    def taps(self) -> int:
        return self.window.size[0] * self.window.size[1] if self.window else 1


@dataclass(frozen=True)
class Matmul:
    """Operands: (batch..., rows, depth) and (batch..., depth, columns), rounded to BF16 if `low`."""

    low: bool


@dataclass(frozen=True)
class Attention:
    """Operands: queries, keys, values and perhaps a mask, each (batch, heads, rows, columns).

    The kernel's shape is (batch, queries, heads, width). Keys and values may have fewer heads.
    """

    low: bool
    scale: float
    causal: bool


@dataclass(frozen=True)
class Pool:
    """Operand: (batch, height, width, channels). Without a window, the pooling is adaptive."""

    mode: Literal["max", "mean", "sum"]
    window: Window | None = None
    counts_padding: bool = False


@dataclass(frozen=True)
class Lookup:
    """Rows of a table. Operands: the table, and each row's id.

    Two more may give the start and the length of the part of the table that each id counts in.
    """


@dataclass(frozen=True)
class Bags:
    """Pooled rows of a table. Operands: the table, the ids, and where each bag starts among them."""

    mode: Literal["max", "mean", "sum"]


@dataclass(frozen=True)
class Pick:
    """Chosen columns of each row. Operands: the rows, and the column to read for each one of the result."""


Primitive = Contraction | Matmul | Attention | Pool | Lookup | Bags | Pick


@dataclass(frozen=True)
class Kernel:
    """For each element of `shape`, store each term in its view. The last dimension is a row.

    Every view that a term loads or is stored in has that shape. Without a primitive the terms are all there is.
    """

    shape: tuple[Size, ...]
    stores: tuple[tuple[View, Term], ...]
    primitive: Primitive | None = None
    operands: tuple[View, ...] = ()

    @cached_property
    def terms(self) -> list[Term]:
        return [part for _, term in self.stores for part in term.walk()]

    @cached_property
    def loads(self) -> list[View]:
        return list(dict.fromkeys(term.view for term in self.terms if term.view is not None))

    @property
    def reads(self) -> list[View]:
        return [*self.operands, *self.loads]

    @property
    def writes(self) -> list[View]:
        return [view for view, _ in self.stores]

    @property
    def reduces(self) -> bool:
        return any(term.operation in REDUCTIONS for term in self.terms)

    @property
    def flops(self) -> Size:
        """Two for each multiply-add of a linear, conv, matmul or attention."""
        if isinstance(self.primitive, Contraction):
            return product([2, *self.shape, self.primitive.depth, self.primitive.taps])
        if isinstance(self.primitive, Matmul):
            return product([2, *self.shape, self.operands[0].shape[-1]])
        if isinstance(self.primitive, Attention):
            *_, keys, width = self.operands[1].shape
            return product([2, *self.shape[:-1], keys, width + self.shape[-1]])
        return 0

    def with_views(self, change: Callable[[View], View], shape: tuple[Size, ...]) -> "Kernel":
        """The same terms over another shape. The primitive's operands stay."""
        stores = tuple((change(view), term.with_loads(change)) for view, term in self.stores)
        return replace(self, shape=shape, stores=stores)

    def anonymous(self) -> tuple["Kernel", list[View]]:
        """The kernel with numbered arguments for buffers, and a view that starts where each one points.

        Layers that differ only in their buffers thus share their code.
        """
        arguments = list(dict.fromkeys([*self.reads, *self.writes]))
        numbered = {
            view: View(str(number), view.dtype, view.shape, view.strides)
            for number, view in enumerate(arguments)
        }
        operands = tuple(numbered[view] for view in self.operands)
        return replace(self.with_views(numbered.__getitem__, self.shape), operands=operands), arguments
