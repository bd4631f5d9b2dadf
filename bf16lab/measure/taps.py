"""Get between an optimized model and its modules and graph nodes, without changing what it runs.

Hooks would not do: they turn off PyTorch's fast paths, and a hooked model is not run as a graph.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from bf16lab.core import _torch
from bf16lab.transforms.graph.building import BuiltGraph
from bf16lab.transforms.graph.native import KernelWork
from bf16lab.transforms.graph.program import Step, step_through
from bf16lab.transforms.inference.assembly import regions_of
from bf16lab.transforms.inference.compiled import Compiled
from bf16lab.transforms.modules.boundary import Entry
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
def tapped_graphs(fast: nn.Module, interpreter: Callable[[BuiltGraph, list[Tensor]], Any]) -> Iterator[None]:
    regions = regions_of(fast)
    regions.interpreter = interpreter
    try:
        yield
    finally:
        regions.interpreter = None


def _run(step: Step, values: dict[str, Any]) -> Any:
    return step.run(values.__getitem__)


def without_replay(fast: nn.Module) -> AbstractContextManager[None]:
    """Inside, graphs run kernel by kernel, so that their intermediate tensors are allocated and can be counted."""

    def run(built: BuiltGraph, inputs: list[Tensor]) -> Any:
        lowered = built.lowered
        return lowered.run(*inputs) if lowered.native else step_through(lowered.program, inputs, _run)

    return tapped_graphs(fast, run)


class Site(NamedTuple):
    """Where in the model something runs."""

    module: str
    #: The shapes of the weights read there.
    weights: tuple[tuple[int, ...], ...] = ()
    #: For a graph node: what it does beyond its operator's name, and the other modules whose work it does.
    title: str = ""
    covers: tuple[str, ...] = ()
    phase: str = "forward"
    #: For a native kernel: what it does.
    work: KernelWork | None = None


@contextmanager
def sites_reported(fast: nn.Module, around: Callable[[Site, Forward], Any]) -> Iterator[None]:
    """Run each module call, graph node and compiled kernel as `around(site, work)`."""
    own = {
        path: Site(path, tuple(tuple(weight.shape) for weight in _weights(module)))
        for path, module in fast.named_modules()
    }

    def module_tap(path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return around(own[path], lambda: forward(*args, **kwargs))

    def graph_tap(built: BuiltGraph, inputs: list[Tensor]) -> Any:
        if native := built.lowered.native:
            return native.step_through(
                inputs, lambda step, run: around(Site(step.module, covers=step.covers, work=step.work), run)
            )
        program = built.lowered.program
        casts = {
            step.name
            for step in program.steps
            if step.function == "to" and step.reads[0] in program.constants
        }

        def run(step: Step, values: dict[str, Any]) -> Any:
            read = [values[name] for name in step.reads if name in program.constants or name in casts]
            weights = {tuple(weight.shape) for weight in read if isinstance(weight, Tensor)}
            return around(
                Site(step.module, tuple(weights), step.title, step.covers), lambda: _run(step, values)
            )

        return step_through(program, inputs, run)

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
            stack.enter_context(tapped_graphs(fast, graph_tap))
        for namespace in namespaces:
            kernels = {name: value for name, value in namespace.items() if name.startswith("cpp_fused")}
            stack.callback(namespace.update, kernels)
            namespace.update({name: partial(kernel_tap, name, kernel) for name, kernel in kernels.items()})
        yield


def _weights(module: nn.Module) -> list[Tensor]:
    """A module's own weights. Attention also reads those of its `out_proj`, which it never calls."""
    return list(module.parameters(recurse=isinstance(module, nn.MultiheadAttention)))
