"""Merge a program's kernels, so that values pass between them in registers.

There is one rule. A kernel without a primitive joins the last step that it depends on, if all that it loads from
that step is what the step stores for the same element. A store that nothing reads any more is then dropped.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from bf16lab.kernels.kernel import Kernel, Lookup
from bf16lab.kernels.sizes import Size, product
from bf16lab.kernels.views import View
from bf16lab.transforms.graph.backends.generated.pitch import pad_rows
from bf16lab.transforms.graph.backends.generated.program import (
    NativeStep,
    Origin,
    Program,
    Step,
    TorchStep,
    names_in,
)

#: Terms are trees, so a long chain of values that are each read twice would grow without bound.
_MOST_TERMS = 250
#: Asked before a consumer joins a producer.
Permission = Callable[[NativeStep, NativeStep], bool]


def fuse(program: Program, allowed: Permission) -> Program:
    program = without_dead_stores(program)
    readers = Counter(name for step in program.steps for name in set(step.reads))

    def saves_a_store(producer: NativeStep, consumer: NativeStep) -> bool:
        shared = set(producer.writes) & set(consumer.reads)
        return not _takes_whole_rows(producer.kernel) and all(readers[name] == 1 for name in shared)

    # An epilogue that replaces a store is always a gain. One that adds a store is the last resort: the squares
    # in an RMS norm, for one, are better computed with their sum.
    rounds: list[Permission] = [
        saves_a_store,
        lambda producer, _: _takes_whole_rows(producer.kernel),
        lambda *_: True,
    ]
    for wanted in rounds:
        program = without_dead_stores(replace(program, steps=_join_all(program.steps, wanted, allowed)))
    return pad_rows(replace(program, steps=_pytorch_first(program.steps)))


def _takes_whole_rows(kernel: Kernel) -> bool:
    return kernel.primitive is None or isinstance(kernel.primitive, Lookup)


def _join_all(steps: list[Step], wanted: Permission, allowed: Permission) -> list[Step]:
    joined: list[Step] = []
    last_writer: dict[str, int] = {}
    for step in steps:
        index = max((last_writer.get(name, -1) for name in step.reads), default=-1)
        producer = joined[index] if index >= 0 else None
        if (
            isinstance(producer, NativeStep)
            and isinstance(step, NativeStep)
            and wanted(producer, step)
            and (kernel := _join(producer.kernel, step.kernel))
            and allowed(producer, step)
        ):
            joined[index] = NativeStep(kernel, _joined_origin(producer.origin, step.origin))
        else:
            index = len(joined)
            joined.append(step)
        for name in step.writes:
            last_writer[name] = max(index, last_writer.get(name, -1))
    return joined


def _joined_origin(first: Origin, second: Origin) -> Origin:
    if not (first.operations and second.operations):
        return first if first.operations else second
    modules = dict.fromkeys([*first.covers, second.module, *second.covers])
    covers = tuple(module for module in modules if module != first.module)
    return replace(
        first, operations=tuple(dict.fromkeys(first.operations + second.operations)), covers=covers
    )


def _join(producer: Kernel, consumer: Kernel) -> Kernel | None:
    if consumer.primitive is not None or (consumer.reduces and not _takes_whole_rows(producer)):
        return None
    if producer.primitive is None and producer.shape[-1] == 1 and producer.shape[:-1] == consumer.shape[:-1]:
        producer = producer.with_views(lambda view: view.expanded(consumer.shape), consumer.shape)
    fitted = _over(consumer, producer.shape)
    if fitted is None:
        return None
    stored, written = dict(producer.stores), {view.buffer for view in producer.writes}
    if any(view.buffer in written and view not in stored for view in fitted.loads):
        return None
    stores = [
        (target, term.with_loads(lambda view: stored.get(view, view))) for target, term in fitted.stores
    ]
    if any(sum(1 for _ in term.walk()) > _MOST_TERMS for _, term in stores):
        return None
    return replace(producer, stores=(*producer.stores, *stores))


def _over(kernel: Kernel, shape: tuple[Size, ...]) -> Kernel | None:
    """The same kernel over another shape with as many elements, or with one row for each of its elements."""
    if kernel.shape == shape:
        return kernel
    per_row = not kernel.reduces and product(kernel.shape) == product(shape[:-1])
    same = product(kernel.shape) == product(shape) and (kernel.shape[-1] == shape[-1] or not kernel.reduces)
    if not (same or per_row):
        return None
    views: dict[View, View] = {}
    for view in [*kernel.loads, *kernel.writes]:
        if (reshaped := view.reshaped(shape if same else [*shape[:-1], 1])) is None:
            return None
        views[view] = reshaped.expanded(shape)
    return kernel.with_views(views.__getitem__, shape)


def without_dead_stores(program: Program) -> Program:
    """Without the stores, kernels, buffers and constants that nothing reads."""
    live, steps = set(names_in(program.outputs)), []
    for step in reversed(program.steps):
        if isinstance(step, NativeStep):
            stores = tuple(store for store in step.kernel.stores if store[0].buffer in live)
            if not stores:
                continue
            if len(stores) < len(step.kernel.stores):
                step = replace(step, kernel=replace(step.kernel, stores=stores))
        live.update(step.reads)
        steps.append(step)
    return replace(
        program,
        steps=steps[::-1],
        buffers={name: buffer for name, buffer in program.buffers.items() if name in live},
        constants={name: value for name, value in program.constants.items() if name in live},
    )


def _pytorch_first(steps: list[Step]) -> list[Step]:
    """The PyTorch calls that depend on no kernel, such as those that build a mask, need not part two kernels."""
    early: list[Step] = []
    late: list[Step] = []
    written_late: set[str] = set()
    for step in steps:
        if isinstance(step, TorchStep) and step.pure and written_late.isdisjoint(step.reads):
            early.append(step)
        else:
            late.append(step)
            written_late.update(step.writes)
    return early + late
