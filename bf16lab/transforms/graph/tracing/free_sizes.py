"""A free size is a symbol and not an `int`. Catch the code that could tell the difference without failing."""

import dis
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from bf16lab.transforms.graph.errors import CaptureError
from bf16lab.transforms.graph.tracing.tracer import Tracer
from bf16lab.transforms.modules.activity import profiled_by
from bf16lab.transforms.modules.origins import Origin, origin_of
from bf16lab.transforms.modules.reach import Code


def asks_for_plain_sizes(code: Sequence[Code]) -> bool:
    """Whether the user's code may ask if a size is an `int`. Each size then needs a trace of its own."""
    users = (set(ran.code.co_names) for ran in code if ran.origin is Origin.USER)
    return any("int" in names and not names.isdisjoint(("isinstance", "type")) for names in users)


def _makes_text(ran: Code) -> bool:
    formats = any(step.opname.startswith("FORMAT_") for step in dis.get_instructions(ran.code))
    return formats or not {"str", "repr", "format"}.isdisjoint(ran.code.co_names)


@contextmanager
def refusing_sizes_as_text(tracer: Tracer, code: Sequence[Code]) -> Iterator[None]:
    """Inside, the trace fails if the user's code turns a free size into text, which would be the symbol's name."""

    def watch(frame: FrameType, event: str, _: Any) -> None:
        is_repr = frame.f_code is torch.SymInt.__repr__.__code__ and event == "call"
        if is_repr and frame.f_back and origin_of(frame.f_back.f_globals.get("__name__")) is Origin.USER:
            tracer.failure = tracer.failure or CaptureError("it turns a size into text")

    if not (
        tracer.recorder.fakes.symbolic and any(_makes_text(ran) for ran in code if ran.origin is Origin.USER)
    ):
        yield
        return
    with profiled_by(watch):
        yield
