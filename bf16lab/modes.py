"""Torch's global and per-thread switches, set for one call and put back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

LOW_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_FP32_SWITCHES: dict[str, list[Any]] = {
    "cpu": [getattr(torch.backends.mkldnn, name) for name in ("matmul", "conv", "rnn")],
    "cuda": [torch.backends.cuda.matmul, *(getattr(torch.backends.cudnn, name) for name in ("conv", "rnn"))],
}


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


class Float32Math:
    """FP32 as true FP32, or as TF32.

    cuDNN uses TF32 unasked, and `set_float32_matmul_precision("medium")` lets a CPU use BF16.
    """

    def __init__(self, device_type: str, tf32: bool = False) -> None:
        self.switches = _FP32_SWITCHES.get(device_type, [])
        self.wanted = ("tf32",) if tf32 else ("ieee", "none")

    def __enter__(self) -> None:
        self.changed = [(s, s.fp32_precision) for s in self.switches if s.fp32_precision not in self.wanted]
        for switch, _ in self.changed:
            switch.fp32_precision = self.wanted[0]

    def __exit__(self, *_: object) -> None:
        for switch, before in self.changed:
            switch.fp32_precision = before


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
def exact(device: torch.device, seed: int = 0) -> Iterator[None]:
    """The conditions of a reference run: true FP32, no gradients, fixed random numbers."""
    with torch.inference_mode(False), torch.no_grad(), Autocast(device.type, None):  # noqa: SIM117
        with Float32Math(device.type), seeded(seed, device):
            yield


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
