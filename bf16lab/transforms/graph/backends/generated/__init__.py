"""The generated back end: kernels that are compiled for the graph, and run as one native call."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor
from torch.fx import Graph

from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.graph.backend import Lowered, Pass, Store
from bf16lab.transforms.graph.backends.generated import choice, passes
from bf16lab.transforms.graph.backends.generated.by_node import program_by_node
from bf16lab.transforms.graph.backends.generated.fusion import fuse
from bf16lab.transforms.graph.backends.generated.lowering import Lowering
from bf16lab.transforms.graph.backends.generated.profiling import Profiled
from bf16lab.transforms.graph.backends.generated.runner import Runner
from bf16lab.transforms.graph.passes.linears import merge_linears


class Generated:
    """docs/kernels.md says which graphs it serves."""

    @property
    def passes(self) -> Mapping[str, Pass]:
        return {"merge_linears": partial(merge_linears, wanted=passes.has_no_epilogue)}

    def serves(self, graph: Graph, plan: Plan) -> bool:
        return choice.serves(graph, plan)

    def lower(self, graph: Graph, inputs: list[Tensor], plan: Plan, store: Store) -> Lowered:
        isa = choice.instruction_set()
        assert isa is not None, "It serves only where there is an instruction set."
        lowering = Lowering(graph, inputs, isa, store, low=plan.low is not None, full=plan.full)
        unfused = lowering.program()
        runner = Runner(fuse(unfused, passes.FusionLog(graph, plan)))
        by_node = program_by_node(graph, lowering.builder.values, unfused, runner.program)
        return Lowered(by_node, runner, runner(*inputs), native=Profiled(runner))
