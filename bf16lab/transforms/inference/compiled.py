"""`fusion="compile"`: torch.compile, for inference with the weights frozen."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab.core import _torch, trees
from bf16lab.core.locks import ForkSafeLock
from bf16lab.core.messages import counted, unknown
from bf16lab.transforms.eager.conversion import convert_for_compiler
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.inference.eager_calls import kind_of_call
from bf16lab.transforms.inference.entry import Fused, InferenceCalls
from bf16lab.transforms.modules.casting import Forward, cast_floats
from bf16lab.transforms.modules.observe import observe, why_not_a_graph
from bf16lab.transforms.modules.snapshot import Snapshot

_COMPILING = ForkSafeLock()


def require_backend(name: str) -> None:
    backends = torch.compiler.list_backends(exclude_tags=())
    if name not in backends:
        error = unknown("torch.compile backend", name, backends)
        error.add_note("A backend from another package may need that package imported first.")
        raise error


def _explain_missing_compiler(error: Exception) -> None:
    if "C++ compiler" in str(error):
        raise RuntimeError(
            'fusion="compile" needs a C++ compiler: install g++ or clang++, or choose another fusion.'
        ) from error


def _compiled(forward: Forward, backend: str) -> Forward:
    """Behind code of its own: Dynamo gives up on a code object for good, and models share their forward's."""

    def enter(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    enter.__code__ = enter.__code__.replace()
    return torch.compile(enter, backend=backend)


class CompiledForTraining:
    """Stands in for the root's forward. Its weights change, so nothing is frozen."""

    def __init__(self, forward: Forward, backend: str) -> None:
        self.forward = _compiled(forward, backend)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with _torch.unlimited_recompiles():
                return self.forward(*args, **kwargs)
        except Exception as error:
            _explain_missing_compiler(error)
            raise


class Compiled(Fused):
    """Stands in for the root's forward. It compiles a copy, and again whenever the model changes."""

    def __init__(self, module: nn.Module, calls: InferenceCalls, eager: Forward) -> None:
        plan, report = calls.plan, calls.report
        require_backend(plan.recipe.backend)
        self.module, self.plan, self.report, self.calls, self.eager = module, plan, report, calls, eager
        self.snapshot: Snapshot | None = None
        #: For each kind of call, why it must run on the model itself and not on the copy, if it must.
        self.refusals: dict[Hashable, str | None] = {}
        self.seen: set[Hashable] = set()
        self.namespaces: list[dict[str, Any]] = []
        if plan.low is not None and plan.recipe.casting == "autocast":
            report.note("Freezing lets torch.compile convert the weights once, as precast does.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.snapshot is None or self.snapshot.changed():
            self._start(self.plan)
        if reason := self._refusal(args, kwargs):
            self.report.fallbacks[reason] += 1
            return self.calls.run_eagerly(self.eager, args, kwargs)
        tensors: list[Tensor] = []
        values: list[Any] = []
        try:
            structure = trees.signature((args, kwargs), tensors, values)
            key = structure, repr(values), *[(t.shape, t.stride()) for t in tensors]
        except trees.OpaqueValueError:
            key = None
        self.report.graph_calls += 1
        if key in self.seen:
            return self.forward(*args, **kwargs)
        with _COMPILING, _torch.compiling_frozen():
            output = self._compile(args, kwargs)
        if key is not None and len(self.seen) < 4096:
            self.seen.add(key)
        return output

    def _refusal(self, args: Any, kwargs: dict[str, Any]) -> str | None:
        kind = kind_of_call(args, kwargs)
        if kind not in self.refusals and self.snapshot is not None:
            call = cast_floats((args, kwargs), self.plan.low or torch.float32, torch.float32)
            seen = observe(self.module, call, self.plan.device, root_hooks=False)
            self.snapshot.add_all(seen.code)
            self.refusals[kind] = why_not_a_graph(seen, "") if seen.stateful or seen.outside else None
        return self.refusals[kind]

    def _start(self, plan: Plan) -> None:
        with torch.inference_mode(False):
            copied = convert_for_compiler(self.module, plan)
        self.forward = _compiled(copied.forward, plan.recipe.backend)
        self.snapshot = Snapshot(self.module, self.snapshot.code if self.snapshot else ())
        self.plan, self.seen, self.refusals = plan, set(), {}

    def _compile(self, args: Any, kwargs: dict[str, Any]) -> Any:
        before, known = _torch.compiler_counts(), len(_torch.generated_namespaces())
        try:
            output = self.forward(*args, **kwargs)
        except Exception as error:
            _explain_missing_compiler(error)
            if not (self.plan.channels_last and "Cannot view a tensor" in str(error)):
                raise
            self.report.note("The model calls .view() on a conv's output, so the compiler chose the layout.")
            self._start(replace(self.plan, recipe=replace(self.plan.recipe, layout="native")))
            return self._compile(args, kwargs)
        made, breaks = (now - then for now, then in zip(_torch.compiler_counts(), before, strict=True))
        if not self.report.graphs and (made != 1 or breaks):
            self.report.note(
                f"torch.compile split the model into {counted(made, 'graph')} and code that runs eagerly."
                if made
                else "torch.compile made no graph: the model runs eagerly."
            )
        self.report.graphs += made
        self.namespaces += _torch.generated_namespaces()[known:]
        return output
