"""Where one call's time goes: each operator and each conversion, under the module that ran it."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import nn
from torch.profiler import record_function

from bf16lab.core import trees
from bf16lab.measure import conversions, memory, work
from bf16lab.measure.events import Event, Input, as_trees, record
from bf16lab.measure.sites import SiteLog
from bf16lab.measure.taps import Site, sites_reported, without_replay
from bf16lab.transforms.graph.native import KernelWork
from bf16lab.transforms.training.trained import trained_state

_SITE, _CALL = "bf16lab site ", "bf16lab call"
_BACKWARD, _OPTIMIZER = "autograd::engine::evaluate_function", "Optimizer."


class Op(NamedTuple):
    """The columns that identify a row of `study.ops`."""

    module: str
    op: str
    kind: str
    shapes: str
    dtype: str
    covers: tuple[str, ...] = ()
    phase: str = "forward"


class _Call:
    """The rows of one profiled call."""

    def __init__(self, root: Event, log: SiteLog) -> None:
        self.log, self.origin_us = log, root.start_us
        #: Calls, milliseconds, FLOPs and bytes.
        self.ops: dict[Op, list[float]] = defaultdict(lambda: [0, 0.0, 0, 0])
        #: Count, bytes and milliseconds.
        self.conversions: dict[conversions.Conversion, list[float]] = defaultdict(lambda: [0, 0, 0.0])
        self.timeline: list[tuple[str, str, float, float]] = []
        self._visit(root.children, Site(""), Counter())

    def _span(self, name: str, category: str, event: Event) -> None:
        self.timeline.append((name, category, round(event.start_us - self.origin_us, 3), event.duration_us))

    def _visit(self, events: list[Event], site: Site, unclaimed: Counter[tuple[int, ...]]) -> None:
        main = max(events, key=lambda event: event.duration_us, default=None)
        maker = site._replace(phase="backward")
        for event in events:
            if event.name.startswith(_BACKWARD):
                # Adding to `.grad` has no number, and comes straight after the node that made the gradient.
                if "Sequence number" in event.details:
                    maker = self.log.maker_of(event.details["Sequence number"])
                self._span(f"{maker.module} backward", "module", event)
                self._visit(event.children, maker, Counter(maker.weights))
            elif event.name.startswith(_OPTIMIZER):
                self._span(event.name, "module", event)
                self._visit(event.children, Site("", phase="optimizer"), unclaimed)
            elif event.name.startswith(_SITE):
                inner = self.log.sites[int(event.name.removeprefix(_SITE))]._replace(phase=site.phase)
                if inner.title.startswith("cpp_fused"):
                    op = Op("", work.kernel_name(inner.title), "elementwise", "", "", phase=site.phase)
                    self._add(op, event, event.duration_us)
                    continue
                if inner.module != site.module:
                    self._span(inner.module, "module", event)
                if inner.work:
                    self._kernel(event, inner, inner.work)
                    continue
                self._visit(event.children, inner, Counter(inner.weights))
            elif "::" in event.name and not event.name.startswith("torch::autograd"):
                self._operator(event, site, unclaimed, site.title if event is main else "")
            elif event.kernels:  # A compiled GPU kernel.
                self._add(
                    Op(site.module, event.name, "elementwise", "", "", phase=site.phase),
                    event,
                    event.duration_us,
                )
            else:  # A range that the model or the compiler opened.
                self._visit(event.children, site, unclaimed)

    def _operator(self, event: Event, site: Site, unclaimed: Counter[tuple[int, ...]], title: str) -> None:
        name = work.plain_name(event.name)
        own_us = event.duration_us
        nested = list(conversions.converting_events(event))
        for inner, source, target in nested:
            # Each weight is converted once a call, so an activation of the same shape is not taken for it.
            is_weight = unclaimed[source.shape] > 0 or site.phase == "optimizer"
            unclaimed[source.shape] -= source.dtype != target.dtype
            row, written = conversions.describe_copy(site, source, target, is_weight)
            _accumulate(self.conversions[row], 1, written, inner.duration_us / 1e3)
            op = Op(
                site.module,
                f"{row.tensor} {row.kind}",
                "conversion",
                _shapes([source]),
                target.dtype,
                phase=site.phase,
            )
            self._add(op, inner, inner.duration_us, 0, written + work.size_in_bytes(source))
            own_us -= inner.duration_us
        for row, written, us in conversions.transposes(site, event):
            _accumulate(self.conversions[row], 1, written, us / 1e3)
        if nested and name in ("to", "contiguous", "clone", "copy", "to_copy", "type_as"):
            return
        kind = work.kind_of(name)
        shapes = _shapes(work.innermost(event).tensors)
        covers = site.covers if title or kind == "embedding" else ()
        op = Op(
            site.module, title or name, kind, shapes, work.dtype_that_ran(event, kind), covers, site.phase
        )
        self._add(op, event, own_us, *work.amounts(event, kind))

    def _kernel(self, event: Event, site: Site, kernel: KernelWork) -> None:
        """What a native kernel converts beside its other work is counted, but takes no time of its own."""
        own_us = 0 if kernel.operations else event.duration_us / len(kernel.copies)
        for source, target in ((Input(*source), Input(*target)) for source, target in kernel.copies):
            row, written = conversions.describe_copy(site, source, target, is_weight=False)
            _accumulate(self.conversions[row], 1, written, own_us / 1e3)
            if not kernel.operations:
                op = Op(
                    site.module, f"{row.tensor} {row.kind}", "conversion", _shapes([source]), target.dtype
                )
                self._add(op, event, own_us, 0, written + work.size_in_bytes(source))
        for tensor in kernel.packed:
            row, written = conversions.describe_packing(site, Input(*tensor), kernel.dtype)
            _accumulate(self.conversions[row], 1, written, 0)
        if kernel.operations:
            name, kind = "+".join(kernel.operations), work.kind_of_fused(kernel.operations)
            shapes = _shapes(Input(shape, (), "", 0) for shape in kernel.shapes)
            op = Op(site.module, name, kind, shapes, kernel.dtype, site.covers)
            self._add(op, event, event.duration_us, kernel.flops, kernel.moved_bytes)

    def _add(self, op: Op, event: Event, own_us: float, flops: int = 0, moved: int = 0) -> None:
        _accumulate(self.ops[op], 1, own_us / 1e3, flops, moved)
        if op.kind != "view":
            self._span(op.op, op.kind, event)


def _accumulate(totals: list[float], *amounts: float) -> None:
    totals[:] = [total + amount for total, amount in zip(totals, amounts, strict=True)]


def _shapes(tensors: Iterable[Any]) -> str:
    return ", ".join("x".join(map(str, tensor.shape)) for tensor in list(tensors)[:3] if tensor.shape)


def _median_rows(tables: list[dict[Any, list[float]]], columns: tuple[str, ...]) -> list[dict[str, Any]]:
    rows = []
    for key in tables[-1] if tables else ():
        samples = zip(*(table[key] for table in tables if key in table), strict=True)
        medians = (round(statistics.median_low(sample), 5) for sample in samples)
        rows.append({**key._asdict(), **dict(zip(columns, medians, strict=True))})
    return rows


def profile(
    fast: nn.Module, call: Callable[[], object], repeats: int, *, reorders: bool = True
) -> dict[str, Any]:
    """The rows of `ops` and `conversions`, each the median of `repeats` calls, and one call's timeline."""
    log, gpu = SiteLog(), trees.device_of(fast, ()).type == "cuda"

    def around(site: Site, run: Callable[[], Any]) -> Any:
        with log.inside(site) as number, record_function(f"{_SITE}{number}"):
            return run()

    def calls() -> None:
        for _ in range(repeats):
            with record_function(_CALL):
                call()

    with sites_reported(fast, around):
        events = as_trees(record(calls, gpu=gpu, record_shapes=True))
    profiled = [_Call(event, log) for event in events if event.name == _CALL]
    # The log slows the kernels that write it, so reorders get calls of their own.
    logs: list[dict[conversions.Conversion, list[float]]] = []
    for _ in range(min(repeats, 3) if reorders and not gpu else 0):
        logs.append(defaultdict(lambda: [0, 0, 0.0]))
        for row, written, ms in conversions.reorders(fast, call):
            _accumulate(logs[-1][row], 1, written, ms)
    amounts = ("count", "bytes", "ms")
    return {
        "ops": _median_rows([one.ops for one in profiled], ("calls", "self_ms", "flops", "bytes")),
        "conversions": _median_rows([one.conversions for one in profiled], amounts)
        + _median_rows(logs, amounts),
        "timeline": profiled[-1].timeline,
    }


def profile_with_memory(fast: nn.Module, call: Callable[[], object], held_bytes: int) -> dict[str, Any]:
    """`profile`, of as many calls as fit in about half a second, and `peak_mb`."""
    start = time.perf_counter()
    with nullcontext() if trained_state(fast) else without_replay(fast):
        peak = held_bytes + memory.transient_bytes(call, trees.device_of(fast, ()))
    # Reading a trace takes longer than making it, and grows with the modules.
    most = min(15, max(3, 1500 // len(list(fast.modules()))))
    repeats = max(1, min(most, int(0.6 / (time.perf_counter() - start))))
    return {"peak_mb": peak / 2**20, **profile(fast, call, repeats)}
