"""Run an optimized model's own Python code, with as little care as each kind of call needs."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from bf16lab.core import _torch, trees
from bf16lab.core.messages import listing
from bf16lab.transforms.eager.leniency import Lenient, may_need_leniency
from bf16lab.transforms.modules.casting import Forward
from bf16lab.transforms.report import Optimization

_MOST_KINDS = 1024


def kind_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """What most often decides a forward's branches and dtypes: its flags, and the types of its other arguments."""
    values = (*args, *kwargs.values())
    return *kwargs, *[
        v.dtype if isinstance(v, Tensor) else v if type(v) in (bool, str) else type(v) for v in values
    ]


class _ThisThread(threading.local):
    mode: Lenient | None = None
    #: The tensors that want gradients and that the current call has read, as far as `Lenient` saw.
    differentiable: dict[int, Tensor] | None = None


class EagerCalls:
    """`Lenient` costs every operator, so it watches the first call of each kind and stays only if it was needed."""

    def __init__(self, report: Optimization, *, always: bool, channels_last: bool) -> None:
        """`always` is for a model that cannot simply be called again after a failure."""
        self.report, self.always, self.channels_last = report, always, channels_last
        self.thread = _ThisThread()
        self.plain_kinds: set[Hashable] = set()

    def run(self, forward: Forward, args: Any, kwargs: dict[str, Any], *, watch: bool = False) -> Any:
        """Call `forward`. With `watch`, it is lenient whatever earlier calls showed."""
        if self.thread.mode is not None:
            return forward(*args, **kwargs)
        kind = id(forward), kind_of_call(args, kwargs)
        if kind in self.plain_kinds and not watch:
            try:
                return forward(*args, **kwargs)
            except Exception as error:
                if not may_need_leniency(error):
                    raise
                self.plain_kinds.discard(kind)
                # An object such as a cache may have been updated already.
                if not all(map(_is_data, trees.call_parts(args, kwargs))):
                    raise
        mode = self.thread.mode = Lenient(trees.call_parts(args, kwargs), self.channels_last)
        try:
            with mode:
                output = forward(*args, **kwargs)
        finally:
            self.thread.mode = None
        if self.thread.differentiable is not None:
            self.thread.differentiable |= mode.differentiable
        if mode.widened:
            self.report.note(f"Run in FP32, for want of a 16-bit kernel: {listing(sorted(mode.widened))}.")
        if mode.relaid:
            self.report.note(
                "The model leaves channels_last where it calls .view(); .reshape() would be cheaper."
            )
        if not (mode.needed or self.always) and len(self.plain_kinds) < _MOST_KINDS:
            self.plain_kinds.add(kind)
        return output


def _is_data(value: Any) -> bool:
    return isinstance(value, (Tensor, *trees.PLAIN)) or trees.is_container(value)


@contextmanager
def without_leniency() -> Iterator[None]:
    """Any function mode turns off PyTorch's fast paths, which a reference run must take."""
    modes = _torch.function_modes()
    waiting: Any = modes[-1] if modes and isinstance(modes[-1], Lenient) else None
    if waiting is not None:
        waiting.__exit__(None, None, None)
    try:
        yield
    finally:
        if waiting is not None:
            waiting.__enter__()
