"""What a back end is: a set of kernels, and the way from a proved graph to a program on them."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor
from torch.fx import Graph

from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.graph.native import NativeCode
from bf16lab.transforms.graph.program import Program

#: A rewrite of an FP32 graph, in place.
Pass = Callable[[Graph], None]
#: Converted and packed weights, by keys that the back end chooses. All graphs of one module share it.
Store = dict[Hashable, Any]


@dataclass(frozen=True)
class Lowered:
    """What a back end gives back."""

    program: Program
    #: Runs the whole program on its inputs, as quickly as the back end can.
    run: Callable[..., Any]
    #: Its results on the example.
    results: list[Any]
    #: The passes that applied to the graph as a whole, and the reasons why others did not. What concerns
    #: one node is noted there, with `nodes.fired` and `nodes.leave`.
    fired: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    #: Given if `run` is native code. The lab then takes times and memory from it, and only errors from `program`.
    native: NativeCode | None = None


class Backend(Protocol):
    """List each one in `backends.BACKENDS`."""

    @property
    def passes(self) -> Mapping[str, Pass]:
        """Its own rewrites by name. They run among the portable ones, before the proof."""

    def serves(self, graph: Graph, plan: Plan) -> bool:
        """Whether it takes this graph, which is simplified and has had no other pass than `fold_constants`."""

    def lower(self, graph: Graph, inputs: list[Tensor], plan: Plan, store: Store) -> Lowered:
        """Turn the proved FP32 graph into a program in the plan's precision, and run that on `inputs`."""
