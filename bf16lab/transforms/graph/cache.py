"""The graphs of one module, and which calls each of them is right for."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab.core import trees
from bf16lab.core.messages import brief, listing
from bf16lab.core.trees import Call
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.graph.building import BuiltGraph, build, prove
from bf16lab.transforms.graph.errors import CaptureError
from bf16lab.transforms.graph.tracing.capture import with_tensors
from bf16lab.transforms.graph.tracing.free_sizes import asks_for_plain_sizes
from bf16lab.transforms.graph.unread import passed_through
from bf16lab.transforms.modules.coverage import Coverage
from bf16lab.transforms.modules.hooks import has_global_hooks, has_user_hooks, only_calls_forward
from bf16lab.transforms.modules.inspection import has_scripted, python_modules
from bf16lab.transforms.modules.observe import Observation, observe, why_not_a_graph
from bf16lab.transforms.modules.reach import Code
from bf16lab.transforms.modules.snapshot import Snapshot

#: How many times one module may be traced. A model whose calls keep changing runs the rest eagerly.
MAX_TRACES = 8
_MOST_SIZES = 4096


class Arguments:
    """One call, taken apart."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.tensors: list[Tensor] = []
        #: What is neither a tensor nor a container: flags, numbers and text.
        self.values: list[Any] = []
        structure = trees.call_signature(call, self.tensors, self.values)
        # Code can ask whether two inputs are one tensor, as attention does.
        repeats = None
        if len(self.tensors) > 1 and len(set(identities := list(map(id, self.tensors)))) < len(identities):
            repeats = tuple(map(identities.index, identities))
        self.kind = structure, repeats, torch.get_default_dtype()
        self.key = self.kind, *[tensor.shape for tensor in self.tensors]

    @property
    def has_values(self) -> bool:
        return all(tensor.numel() for tensor in self.tensors)

    def in_fp32(self, low: torch.dtype | None) -> tuple[Call, list[Tensor]]:
        """A contiguous copy of the call in FP32, and one of its tensors as they are."""
        copies = {id(t): t.detach().clone(memory_format=torch.contiguous_format) for t in self.tensors}
        wide = {key: tensor.float() if tensor.dtype == low else tensor for key, tensor in copies.items()}
        return with_tensors(self.call, [wide[id(t)] for t in self.tensors]), [
            copies[id(t)] for t in self.tensors
        ]


@dataclass(eq=False)
class CachedGraph:
    built: BuiltGraph
    kind: Hashable
    #: The `repr` of each value that it was traced with, by index, without those that the module never reads.
    values: dict[int, str]
    coverage: Coverage
    #: The paths of the output at which the module hands back an unread value, with that value's index.
    returned: dict[str, int] = field(default_factory=dict)
    #: The values that the module was seen to read.
    read: set[int] = field(default_factory=set)

    def differences(self, arguments: Arguments) -> set[int]:
        return {index for index, text in self.values.items() if repr(arguments.values[index]) != text}

    def suits_layout(self, arguments: Arguments) -> bool:
        return not self.built.minds_layout or all(map(Tensor.is_contiguous, arguments.tensors))

    def output(self, results: Sequence[Any], arguments: Arguments) -> Any:
        output = self.built.assemble(results)
        if not self.returned:
            return output

        def current(path: str, value: Any) -> Any:
            return arguments.values[self.returned[path]] if path in self.returned else value

        return trees.map_leaves(current, output, lambda path, _: path in self.returned)


class GraphCache:
    """It holds for as long as its snapshot of the module does."""

    def __init__(self, module: nn.Module, path: str, code: Sequence[Code]) -> None:
        """`code` is what the module is known to run."""
        self.module, self.path = module, path
        self.snapshot = Snapshot(module, code)
        #: Converted and packed weights, which all the graphs share.
        self.store: dict[Hashable, Any] = {}
        self.entries: list[CachedGraph] = []
        self.traces = 0
        #: The graphs that are known to suit each kind and size of call, and are fully proved.
        self._by_key: dict[Hashable, tuple[CachedGraph, ...]] = {}
        #: For each kind of call, with its values: why it has no graph, and the sizes of the first one traced.
        self._refusals: dict[Hashable, str] = {}
        self._first_sizes: dict[Hashable, list[torch.Size]] = {}

    def known(self, arguments: Arguments) -> CachedGraph | None:
        """The graph for a call like an earlier one. It needs no lock."""
        for entry in self._by_key.get(arguments.key, ()):
            if not (entry.values and entry.differences(arguments)) and entry.suits_layout(arguments):
                return entry
        return None

    def search(
        self, arguments: Arguments, plan: Plan, example: tuple[Observation, Call] | None
    ) -> CachedGraph | str:
        """Find or build the graph for a call, or say why there is none. `example` is a run that was made."""
        refusal_key = arguments.kind, repr(arguments.values)
        try:
            entry = self._existing(arguments, plan)
            if entry is None and (
                reason := self._refusals.get(refusal_key) or self._why_not_trace(arguments)
            ):
                return reason
            entry = entry or self._build(arguments, plan, example)
        except CaptureError as error:
            self.traces += 1
            self._refusals[refusal_key] = str(error)
            return str(error)
        except Exception as error:
            return f"preparing its graph raised {brief(error)}"  # Most often the inputs do not fit.
        if not entry.suits_layout(arguments):
            return "its code may depend on the layout, and an input is not contiguous"
        if entry.coverage.complete and len(self._by_key) < _MOST_SIZES:
            self._by_key[arguments.key] = (
                *(e for e in self._by_key.get(arguments.key, ()) if e is not entry),
                entry,
            )
        return entry

    def _why_not_trace(self, arguments: Arguments) -> str | None:
        if not arguments.has_values:
            return "an input is empty"
        if self.traces >= MAX_TRACES:
            return f"it has been traced {MAX_TRACES} times already"
        return None

    def _existing(self, arguments: Arguments, plan: Plan) -> CachedGraph | None:
        fitting = [e for e in self.entries if e.kind == arguments.kind and e.built.accepts(arguments.tensors)]
        entry = next((entry for entry in fitting if not entry.differences(arguments)), None)
        entry = entry or next((entry for entry in fitting if self._ignores(entry, arguments, plan)), None)
        if entry is not None and not entry.coverage.complete and entry.coverage.is_new(arguments.call):
            # Its proof was on inputs that exercised less than these.
            wide = arguments.in_fp32(plan.low)[0]
            seen = self._observe(wide, plan)
            try:
                prove(
                    entry.built.source,
                    lambda results: entry.output(results, arguments),
                    seen,
                    wide,
                    plan.device,
                )
            except CaptureError:
                self.entries.remove(entry)
                raise
        return entry

    def _ignores(self, entry: CachedGraph, arguments: Arguments, plan: Plan) -> bool:
        """Whether the module never reads the values in which a call differs from the one that was traced."""
        differing = entry.differences(arguments)
        if differing & entry.read:
            return False
        unread = differing | (set(range(len(arguments.values))) - entry.values.keys())
        wide = arguments.in_fp32(plan.low)[0]
        try:
            returned = passed_through(self.module, wide, unread, plan.device, self._observe(wide, plan))
        except CaptureError:
            returned = None
        if returned is None:
            # Of several, each may be unread by itself.
            entry.read |= differing if len(differing) == 1 or self.traces > 2 else set()
            return False
        entry.returned = returned
        entry.values = {index: text for index, text in entry.values.items() if index not in unread}
        return True

    def _observe(self, call: Call, plan: Plan, seen: Observation | None = None) -> Observation:
        if has_scripted(self.module):
            raise CaptureError("it holds a scripted module")
        if has_global_hooks():
            raise CaptureError("there are hooks on all modules")
        inside = python_modules(self.module, self.path).items()
        if hooked := [path for path, module in inside if path != self.path and has_user_hooks(module)]:
            raise CaptureError(f"there are hooks on {listing(hooked)}")
        seen = seen or observe(self.module, call, plan.device, root_hooks=False)
        if reason := why_not_a_graph(seen, self.path):
            raise CaptureError(reason)
        self.snapshot.add_all(seen.code)
        return seen

    def _build(
        self, arguments: Arguments, plan: Plan, example: tuple[Observation, Call] | None
    ) -> CachedGraph:
        wide, inputs = arguments.in_fp32(plan.low)
        reusable = example is not None and only_calls_forward(self.module) and _is_same_call(wide, example[1])
        seen = self._observe(wide, plan, example[0] if example and reusable else None)
        # The first graph is for the example's sizes alone, which is quickest to make and to run.
        sizes = [tensor.shape for tensor in inputs]
        first = self._first_sizes.setdefault(arguments.kind, sizes)
        dynamic = [
            [dim for dim, size in enumerate(now) if sizes != first and (dim == 0 or size != then[dim])]
            for now, then in zip(sizes, first, strict=True)
        ]
        if asks_for_plain_sizes(seen.code):
            dynamic = [[] for _ in inputs]
        try:
            built = build(seen, wide, inputs, dynamic, path=self.path, plan=plan, store=self.store)
        except CaptureError:
            if not any(dynamic):
                raise
            fixed: list[list[int]] = [[] for _ in inputs]
            built = build(seen, wide, inputs, fixed, path=self.path, plan=plan, store=self.store)
        entry = CachedGraph(built, arguments.kind, dict(enumerate(map(repr, arguments.values))), Coverage())
        entry.coverage.is_new(arguments.call)
        self.entries.append(entry)
        self.traces += 1
        return entry


def _is_same_call(call: Call, other: Call) -> bool:
    pairs = zip(trees.tensors_of(call), trees.tensors_of(other), strict=True)
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)
