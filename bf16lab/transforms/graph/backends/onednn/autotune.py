"""Choose between equivalent kernels by a short measurement, once for each shape in a process."""

import time
from collections.abc import Callable, Hashable

import torch

#: A rival must take under this share of the usual kernel's time, so that noise seldom decides.
_MARGIN = 0.85
_WON: dict[Hashable, bool] = {}


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def clearly_quicker(key: Hashable, usual: Callable[[], object], rival: Callable[[], object]) -> bool:
    key = key, torch.get_num_threads()
    if key not in _WON:
        before, after = map(min, zip(*((_seconds(usual), _seconds(rival)) for _ in range(3)), strict=True))
        _WON[key] = after < _MARGIN * before
    return _WON[key]
