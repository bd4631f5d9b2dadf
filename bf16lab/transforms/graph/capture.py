"""Export a module to a flat FX graph: tensors in, tensors out, each node tagged with its module."""

import io
import operator
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from bf16lab import _torch, trees
from bf16lab.messages import brief
from bf16lab.modes import Autocast
from bf16lab.transforms.graph.inplace import functionalized, remove_inplace
from bf16lab.transforms.graph.nodes import aten, calls, operands
from bf16lab.trees import Call

_EXPORTING = threading.RLock()  # Export sets process-wide state.
_RESULTS = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class CaptureError(Exception):
    """The module cannot be run as a graph. The message completes "..., as"."""


@dataclass(frozen=True)
class Capture:
    graph: Graph
    #: Whether the graph is right for tensors of these sizes.
    accepts: Callable[[Sequence[Tensor]], bool]
    #: The graph's results in the structure that the module returns.
    assemble: Callable[[Sequence[Any]], Any]


def with_tensors(call: Call, tensors: Sequence[Tensor]) -> Call:
    remaining = iter(tensors)
    return trees.map_tensors(lambda _: next(remaining), call, fresh=True)  # type: ignore[no-any-return]


class _Flat(nn.Module):
    def __init__(self, inner: nn.Module, call: Call, template: list[Any]) -> None:
        super().__init__()
        self.inner = inner
        # Closures, so that export neither inspects nor restores what they hold.
        self.structure: Callable[[list[Tensor]], Call] = lambda tensors: with_tensors(call, tensors)
        self.remember: Callable[[Any], None] = lambda output: template.append(output)

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        args, kwargs = self.structure(tensors)
        output = self.inner(*args, **kwargs)
        self.remember(output)
        return [part for part in trees.parts(output) if isinstance(part, _RESULTS)]


def capture(
    module: nn.Module,
    call: Call,
    tensors: Sequence[Tensor],
    dynamic: Sequence[Collection[int]],
    *,
    path: str,
    kept: Collection[str],
    device: torch.device,
) -> Capture:
    """Export `module`, which is changed while this runs. `dynamic` lists each tensor's free dimensions."""
    traced: list[Any] = []
    sizes = [[dict.fromkeys(dims, Dim.AUTO) for dims in dynamic]] if any(dynamic) else None
    examples = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]
    with _EXPORTING, _torch.quick_quiet_tracing(), warnings.catch_warnings(), redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        try:
            # With autocast on, blocks that turn it off are recorded even if they first ask whether it is on.
            with Autocast(device.type, torch.float32):
                flat = _Flat(module, call, traced)
                program = torch.export.export(flat, (examples,), dynamic_shapes=sizes, strict=False)
            graph = _flatten(program, path, kept)
            if not remove_inplace(graph):
                graph = _flatten(functionalized(program), path, kept)
        except CaptureError:
            raise
        except Exception as error:
            branches = "DataDependent" in type(error).__name__ or "data-dependent" in str(error)
            reason = "it branches on a tensor's value" if branches else f"export failed with {brief(error)}"
            raise CaptureError(reason) from error
    if any(calls(node, aten.as_strided, aten.as_strided_scatter) for node in graph.nodes):
        raise CaptureError("it reads memory by strides")
    fakes = [node.meta["val"] for node in graph.nodes if "input" in node.meta]
    return Capture(graph, _torch.size_guard(fakes), _assembler(traced[0]))


def _assembler(traced: Any) -> Callable[[Sequence[Any]], Any]:
    if isinstance(traced, Tensor):
        return operator.itemgetter(0)
    template = trees.map_tensors(lambda _: torch.empty(0), traced, kinds=_RESULTS)

    def assemble(results: Sequence[Any]) -> Any:
        remaining = iter(results)
        return trees.map_tensors(lambda _: next(remaining), template, fresh=True)

    return assemble


def _flatten(program: ExportedProgram, path: str, kept: Collection[str]) -> Graph:
    """A copy of the program's graph, with weights bound and blocks under a context manager inlined."""
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise CaptureError("it writes to its inputs or its own tensors")
    graph = Graph()
    weights = {**program.state_dict, **program.constants}
    sources = []
    count = 0
    for spec, old in zip(program.graph_signature.input_specs, program.graph.nodes, strict=False):
        node = graph.placeholder(old.name)
        node.meta.update(val=old.meta.get("val"), module=path, kept=path in kept)
        if spec.kind == InputKind.USER_INPUT:
            node.meta["input"] = count
            count += 1
        elif isinstance(weight := weights.get(str(spec.target)), Tensor):
            # A name identifies a weight from one export to the next; a literal tensor has none.
            stored = spec.kind != InputKind.CONSTANT_TENSOR
            node.meta.update(weight=weight.detach(), constant=True, name=spec.target if stored else None)
        else:
            raise CaptureError("it holds an object that is not a tensor")
        sources.append(node)

    def inline(owner: GraphModule, inputs: Sequence[Any], in_fp32: bool) -> Any:
        copies: dict[Node, Any] = dict(zip(owner.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for old in owner.graph.nodes:
            args = torch.fx.map_arg(operands(old), copies.__getitem__)
            name = getattr(old.target, "__name__", "")
            if old.op == "output":
                return args[0]
            if old.op == "get_attr":
                copies[old] = operator.attrgetter(old.target)(owner)
            elif name == "wrap_with_set_grad_enabled":
                copies[old] = inline(args[1], args[2:], in_fp32)
            elif name == "wrap_with_autocast" and not args[2]:
                copies[old] = inline(args[4], args[5:], True)
            elif _torch.is_higher_order(old.target):
                raise CaptureError(f"it uses {'its own autocast' if 'autocast' in name else name}")
            elif old.target is operator.getitem and not isinstance(args[0], Node):
                copies[old] = args[0][args[1]]
            elif old.op == "call_function":
                copies[old] = node = graph.node_copy(old, copies.__getitem__)
                frames = old.meta.get("nn_module_stack", {}).items()
                stack = [(key, _join(path, inner)) for key, (inner, _) in frames if "." in inner]
                modules = [path, *(module for _, module in stack)]
                node.meta = {"val": old.meta.get("val"), "module": modules[-1], "stack": stack}
                node.meta["kept"] = in_fp32 or any(module in kept for module in modules)
        raise AssertionError("The graph has no output.")

    graph.output(list(inline(program.graph_module, sources, False)))
    return graph


def _join(path: str, inner: str) -> str:
    return ".".join(filter(None, [path, inner.partition(".")[2]]))
