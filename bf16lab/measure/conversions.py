"""The work that computes nothing: dtype casts, layout copies and oneDNN's reorders."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

from torch import nn

from bf16lab.core import _torch, trees
from bf16lab.hardware import onednn_log
from bf16lab.measure.events import Event, Input
from bf16lab.measure.sites import SiteLog
from bf16lab.measure.taps import Site, sites_reported
from bf16lab.measure.work import size_in_bytes

_CONVERTERS = ("aten::_to_copy", "aten::contiguous", "aten::clone")
_TRANSPOSES = {"nchwtonhwc": ("abcd", "acdb"), "nhwctonchw": ("acdb", "abcd")}
_ONEDNN_DTYPES = {"f32": ("fp32", 4), "bf16": ("bf16", 2), "f16": ("fp16", 2)}


class Conversion(NamedTuple):
    """The columns that identify a row of `study.conversions`."""

    module: str
    kind: str
    tensor: str
    source: str
    target: str
    source_tag: str
    target_tag: str
    phase: str


def converting_events(event: Event) -> Iterator[tuple[Event, Input, Input]]:
    """The outermost casts and layout copies within an operator, each with its source and target."""
    copy = event if event.name == "aten::copy_" else None
    if event.name in _CONVERTERS:
        copy = next((inner for inner in event.descendants() if inner.name == "aten::copy_"), None)
    if copy is not None and len(copy.tensors) == 2:
        target, source = copy.tensors
        relaid = copy is not event and _tag(source) != _tag(target)
        if source.shape and (source.dtype != target.dtype or relaid):
            yield event, source, target
    else:
        for child in event.children:
            yield from converting_events(child)


def _tag(tensor: Input) -> str:
    """Strides in oneDNN's notation, and "" where there are gaps or repeats."""
    for tag in ("abcdefgh"[: len(tensor.shape)], "acdb", "acdeb"):
        if len(tag) == len(tensor.shape) and _is_dense(tensor, tag):
            return tag
    tag = "".join(
        chr(97 + dim) for dim in sorted(range(len(tensor.strides)), key=lambda d: -tensor.strides[d])
    )
    return tag if _is_dense(tensor, tag) else ""


def _is_dense(tensor: Input, tag: str) -> bool:
    step = 1
    for dim in (ord(letter) - 97 for letter in reversed(tag)):
        if tensor.shape[dim] != 1 and tensor.strides[dim : dim + 1] != (step,):
            return False
        step *= tensor.shape[dim]
    return True


def _words(dtype: str, tag: str) -> str:
    return f"{dtype} {onednn_log.layout_in_words(tag) if tag else 'strided'}"


def describe_copy(site: Site, source: Input, target: Input, is_weight: bool) -> tuple[Conversion, int]:
    """A cast or copy as a row, and the bytes that it writes. One that does both counts as a cast."""
    tags = _tag(source), _tag(target)
    kind = "cast" if source.dtype != target.dtype else "copy"
    words = _words(source.dtype, tags[0]), _words(target.dtype, tags[1])
    role = "weight" if is_weight else "activation"
    return Conversion(site.module, kind, role, *words, *tags, site.phase), size_in_bytes(target)


def describe_packing(site: Site, source: Input, dtype: str) -> tuple[Conversion, int]:
    """An activation that a generated kernel packs in `dtype` as a row, and the bytes that this writes."""
    words = _words(source.dtype, _tag(source)), f"{dtype} panels"
    row = Conversion(site.module, "reorder", "activation", *words, _tag(source), "", site.phase)
    return row, math.prod(source.shape) * (2 if dtype == "bf16" else 4)


def transposes(site: Site, event: Event) -> Iterator[tuple[Conversion, int, float]]:
    """cuDNN's layout changes within a conv, with their microseconds. A kernel's name does not give its bytes."""
    for inner in (event, *event.descendants()):
        for name, us in inner.kernels:
            for mark, tags in _TRANSPOSES.items():
                if mark in name.lower():
                    source, target = (
                        _words(event.tensors[0].dtype if event.tensors else "", tag) for tag in tags
                    )
                    yield (
                        Conversion(site.module, "reorder", "activation", source, target, *tags, site.phase),
                        0,
                        us,
                    )


def reorders(fast: nn.Module, call: Callable[[], object]) -> Iterator[tuple[Conversion, int, float]]:
    """Each reorder in oneDNN's log of one call, with its bytes and milliseconds."""
    sites = SiteLog()

    def around(site: Site, work: Callable[[], Any]) -> Any:
        try:
            with sites.inside(site) as number:
                onednn_log.mark(number)
                output = work()
        finally:
            onednn_log.mark(sites.open[-1])
        if len(sites.open) == 1:
            for node in trees.backward_nodes(*trees.named_tensors(output).values()):
                if not hasattr(node, "variable"):
                    node.register_prehook(partial(_mark, sites.add(sites.maker_of(_torch.node_number(node)))))
        return output

    with onednn_log.recording() as log, sites_reported(fast, around):
        call()
    for mark, group in groupby(onednn_log.primitives(log), key=lambda entry: entry.mark):
        site, entries = sites.sites[mark or 0], list(group)
        sizes = {math.prod(shape) for shape in site.weights}
        for index, entry in enumerate(entries):
            if entry.kind != "reorder":
                continue
            reader = next((later for later in islice(entries, index, None) if later.kind != "reorder"), None)
            shape = [int(size) for size in entry.problem.split("x")]
            ends = [entry.tensors[end] for end in ("src", "dst")]
            dtypes = [_ONEDNN_DTYPES.get(dtype, (dtype, 1)) for dtype, _ in ends]
            # A weight's reorder comes before the primitive that reads it in that very layout.
            read_as = [reader.tensors.get(role) for role in ("wei", "bia")] if reader else []
            is_weight = ends[1] in read_as and (math.prod(shape) in sizes or ends[1] != _source_of(reader))
            if site.phase == "backward" and math.prod(shape) in sizes:  # The weight's gradient, too.
                is_weight = True
            words = [_words(name, tag) for (name, _), (_, tag) in zip(dtypes, ends, strict=True)]
            role = "weight" if is_weight else "activation"
            row = Conversion(
                site.module, "reorder", role, words[0], words[1], ends[0][1], ends[1][1], site.phase
            )
            yield row, math.prod(shape) * dtypes[1][1], entry.ms


def _mark(number: int, _: object) -> None:
    onednn_log.mark(number)


def _source_of(reader: onednn_log.Primitive | None) -> tuple[str, str] | None:
    return reader.tensors.get("src") if reader else None
