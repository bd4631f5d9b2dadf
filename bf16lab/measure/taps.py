"""Get between an optimized model and its modules and graph nodes, without changing what it runs.

Hooks would not do: they turn off PyTorch's fast paths, and a hooked model is not run as a graph.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from bf16lab.core import _torch
from bf16lab.transforms.graph.building import Program
from bf16lab.transforms.graph.nodes import last_uses, substituted
from bf16lab.transforms.inference.assembly import regions_of
from bf16lab.transforms.inference.compiled import Compiled
from bf16lab.transforms.inference.entry import Entry
from bf16lab.transforms.modules.casting import Forward
from bf16lab.transforms.modules.inspection import python_modules
from bf16lab.transforms.training.trained import trained_state

#: Takes a module's path and forward, then the call's arguments, and returns the call's result.
ModuleTap = Callable[..., Any]


def compiled_of(fast: nn.Module) -> Compiled | None:
    inner = getattr(fast.forward, "inner", None)
    return inner if isinstance(inner, Compiled) else None


@contextmanager
def tapped_modules(model: nn.Module, tap: ModuleTap) -> Iterator[None]:
    """Send each module call through `tap(path, forward, *args, **kwargs)`."""
    with ExitStack() as undo:
        for path, module in python_modules(model).items():
            if isinstance(entry := module.forward, Entry):
                undo.callback(setattr, entry, "inner", entry.inner)
                entry.inner = partial(tap, path, entry.inner)
            else:
                attributes = vars(module)
                own = {"forward": attributes["forward"]} if "forward" in attributes else {}
                undo.callback(attributes.update, own)
                undo.callback(attributes.pop, "forward")
                attributes["forward"] = wrapper = partial(tap, path, module.forward)
                vars(wrapper)["__wrapped__"] = entry
        yield


@contextmanager
def tapped_graphs(fast: nn.Module, interpreter: Callable[[Program, list[Tensor]], Any]) -> Iterator[None]:
    regions = regions_of(fast)
    regions.interpreter = interpreter
    try:
        yield
    finally:
        regions.interpreter = None


def without_replay(fast: nn.Module) -> AbstractContextManager[None]:
    """Inside, graphs run kernel by kernel, so that their intermediate tensors are allocated and can be counted."""
    return tapped_graphs(fast, lambda program, inputs: program.module.forward(*inputs))


def run_node(node: Node, value_of: Callable[[Node], Any]) -> Any:
    args, kwargs = substituted(node, value_of)
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    return function(*args, **kwargs)


def step_through(program: Program, inputs: list[Tensor], step: Callable[[Node, dict[Node, Any]], Any]) -> Any:
    """Run a final graph, with `step(node, values)` computing each call."""
    graph = program.module.graph
    values: dict[Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node, freed in last_uses(graph).items():
        if node.op == "output":
            return torch.fx.map_arg(node.args[0], values.__getitem__)
        if node.op == "get_attr":
            values[node] = getattr(program.module, str(node.target))
        elif node.op != "placeholder":
            values[node] = step(node, values)
        for source in freed:
            del values[source]
    raise AssertionError("The graph has no output.")


class Site(NamedTuple):
    """Where in the model something runs."""

    module: str
    #: The shapes of the weights read there.
    weights: tuple[tuple[int, ...], ...] = ()
    #: For a graph node: what it does beyond its operator's name, and the other modules whose work it does.
    title: str = ""
    covers: tuple[str, ...] = ()
    phase: str = "forward"


@contextmanager
def sites_reported(fast: nn.Module, around: Callable[[Site, Forward], Any]) -> Iterator[None]:
    """Run each module call, graph node and compiled kernel as `around(site, work)`."""
    own = {
        path: Site(path, tuple(tuple(weight.shape) for weight in _weights(module)))
        for path, module in fast.named_modules()
    }

    def module_tap(path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return around(own[path], lambda: forward(*args, **kwargs))

    def step(node: Node, values: dict[Node, Any]) -> Any:
        constants = [values[arg] for arg in node.all_input_nodes if arg.op == "get_attr"]
        weights = {tuple(c.shape) for c in constants if isinstance(c, Tensor)}
        weights.update(tuple(values[arg].shape) for arg in node.all_input_nodes if _is_weight_cast(arg))
        covers = tuple(dict.fromkeys(node.meta["source"].meta.get("covers", ())))
        site = Site(node.meta["module"], tuple(weights), node.meta.get("title", ""), covers)
        return around(site, lambda: run_node(node, values.__getitem__))

    def kernel_tap(name: str, kernel: Forward, /, *args: Any) -> Any:
        return around(Site("", title=name), lambda: kernel(*args))

    compiled, trained = compiled_of(fast), trained_state(fast)
    namespaces = compiled.namespaces if compiled else []
    with ExitStack() as stack:
        if trained and trained.compiling:  # A tap on a module would make it compile again.
            namespaces = _torch.generated_namespaces()
        else:
            stack.enter_context(tapped_modules(fast, module_tap))
        if not trained:
            stack.enter_context(tapped_graphs(fast, partial(step_through, step=step)))
        for namespace in namespaces:
            kernels = {name: value for name, value in namespace.items() if name.startswith("cpp_fused")}
            stack.callback(namespace.update, kernels)
            namespace.update({name: partial(kernel_tap, name, kernel) for name, kernel in kernels.items()})
        yield


def _weights(module: nn.Module) -> list[Tensor]:
    """A module's own weights. Attention also reads those of its `out_proj`, which it never calls."""
    return list(module.parameters(recurse=isinstance(module, nn.MultiheadAttention)))


def _is_weight_cast(node: Node) -> bool:
    return node.target == "to" and node.all_input_nodes[0].op == "get_attr"
