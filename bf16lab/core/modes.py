"""Torch's global and per-thread switches, set for one call and put back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter

import torch

from bf16lab.core import _torch
from bf16lab.core.locks import ForkSafeLock
from bf16lab.core.openmp import FullTeams

LOW_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

#: The libraries whose flags say how a device type multiplies FP32, each with an operator.
_FP32_SWITCHES = {
    device_type: [(library, operator) for operator in ("matmul", "conv", "rnn")]
    for device_type, library in (("cpu", "mkldnn"), ("cuda", "cuda"))
}


_innermost = itemgetter(-1)


class _Depth(threading.local):
    open = 0


_DEPTH = _Depth()


def precision_is_set() -> bool:
    """Whether this thread is inside an `Autocast`, whose choice `enable_auto_mixed_precision` leaves alone."""
    return _DEPTH.open > 0


class Autocast:
    """`torch.autocast` to `dtype`, or off for None, at a tenth of the cost and without its weight cache.

    FP32 is allowed as a dtype: code then sees autocast as on, while nothing is rounded.
    """

    def __init__(self, device_type: str, dtype: torch.dtype | None) -> None:
        self.device_type, self.dtype = device_type, dtype

    def __enter__(self) -> None:
        device = self.device_type
        _DEPTH.open += 1
        self.before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        self.cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_enabled(device, self.dtype is not None)
        if self.dtype is not None:
            torch.set_autocast_dtype(device, self.dtype)
            torch.set_autocast_cache_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch.set_autocast_enabled(self.device_type, self.before[0])
        torch.set_autocast_dtype(self.device_type, self.before[1])
        torch.set_autocast_cache_enabled(self.cached)
        _DEPTH.open -= 1


class _Float32Flags:
    """One device type's flags. They are the process's, so they stay set until the last thread is done."""

    def __init__(self, switches: list[tuple[str, str]]) -> None:
        self.switches, self.lock = switches, ForkSafeLock()
        #: For each thread that is inside, whether each of its open blocks wants TF32.
        self.wishes: dict[int, list[bool]] = {}
        #: Each switch that was changed, by index: the user's value, and the one that it was given.
        self.changed: dict[int, tuple[str, str]] = {}

    def update(self) -> None:
        if not self.wishes:
            self._restore()
            return
        tf32 = all(map(_innermost, self.wishes.values()))
        wanted = ("tf32",) if tf32 else ("ieee", "none")
        for index, switch in enumerate(self.switches):
            if (value := _torch.get_fp32_precision(*switch)) not in wanted:
                users, given = self.changed.get(index, (value, value))
                self.changed[index] = users if value == given else value, wanted[0]
                _torch.set_fp32_precision(*switch, wanted[0])

    def _restore(self) -> None:
        for index, (users, given) in self.changed.items():
            switch = self.switches[index]
            if _torch.get_fp32_precision(*switch) == given:
                # A value that came from a more general flag must go on following that flag.
                _torch.set_fp32_precision(*switch, "none")
                if _torch.get_fp32_precision(*switch) != users:
                    _torch.set_fp32_precision(*switch, users)
        self.changed = {}

    def are_true_fp32(self) -> bool:
        """Whether the user's own flags allow no rounding. It needs no lock."""
        changed = self.changed
        for switch in self.switches:
            if _torch.get_fp32_precision(*switch) not in ("ieee", "none"):
                return False
        return not changed


_FP32_FLAGS = {device_type: _Float32Flags(switches) for device_type, switches in _FP32_SWITCHES.items()}


class Float32Math:
    """FP32 as true FP32, or as TF32. Where threads disagree, true FP32 wins.

    cuDNN uses TF32 unasked, and `set_float32_matmul_precision("medium")` lets a CPU use BF16.
    """

    def __init__(self, device_type: str, tf32: bool = False) -> None:
        self.is_cpu = device_type == "cpu"
        self.flags, self.tf32 = _FP32_FLAGS.get(device_type) or _Float32Flags([]), tf32

    def __enter__(self) -> None:
        # No recipe turns a CPU's TF32 on, so flags that are right there stay right.
        self.idle = self.is_cpu and not self.tf32 and self.flags.are_true_fp32()
        if self.idle:
            return
        self.thread = threading.get_ident()
        with self.flags.lock.lock:
            self.flags.wishes.setdefault(self.thread, []).append(self.tf32)
            self.flags.update()

    def __exit__(self, *_: object) -> None:
        if self.idle:
            return
        with self.flags.lock.lock:
            blocks = self.flags.wishes[self.thread]
            blocks.pop()
            if not blocks:
                del self.flags.wishes[self.thread]
            self.flags.update()


@contextmanager
def seeded(seed: int = 0, device: torch.device | None = None) -> Iterator[None]:
    """Draw repeatable random numbers, and leave the caller's generators as they were."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """The conditions of a reference run: no autocast, no TF32 and no gradients."""
    with torch.inference_mode(False), torch.no_grad(), Autocast(device.type, None):  # noqa: SIM117
        with Float32Math(device.type), FullTeams():
            yield


@contextmanager
def exact(device: torch.device, seed: int = 0) -> Iterator[None]:
    """As `true_fp32`, with fixed random numbers. It reseeds the process, so it is for the worker alone."""
    with true_fp32(device), seeded(seed, device):
        yield


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
