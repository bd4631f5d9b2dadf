"""A speedup, as a paired measurement."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

#: Runs the model once and returns the milliseconds it took.
Clock = Callable[[], float]

#: Fewer rounds than these have no 95% interval.
LEAST_ROUNDS = 6
_BLOCK_MS = 10.0
_LEAST_SECONDS = 0.4


class Speedup(NamedTuple):
    median: float
    low: float
    high: float


def speedup(baseline_ms: Sequence[float], recipe_ms: Sequence[float]) -> Speedup:
    """The median of the rounds' ratios, with its distribution-free 95% interval.

    Under six rounds there is no such interval, and the bounds are the smallest and largest ratio.
    One round says nothing of the spread, so its bounds are NaN.
    """
    ratios = sorted(a / b for a, b in zip(baseline_ms, recipe_ms, strict=True))
    count, trimmed, tail = len(ratios), 0, 1
    if count == 1:
        return Speedup(ratios[0], math.nan, math.nan)
    while 40 * (tail := tail + math.comb(count, trimmed + 1)) <= 2**count:
        trimmed += 1
    return Speedup(statistics.median(ratios), ratios[trimmed], ratios[-1 - trimmed])


def _settled(baseline_ms: list[float], recipe_ms: list[float]) -> bool:
    """Whether the interval is within 1.5%, or small beside the difference that it measures."""
    median, low, high = map(math.log, speedup(baseline_ms, recipe_ms))
    slow_and_clear = abs(median) > math.log(4) and baseline_ms[-1] + recipe_ms[-1] > 1000
    least_rounds = 2 if slow_and_clear else LEAST_ROUNDS if abs(median) > math.log(1.25) else 10
    return len(recipe_ms) >= least_rounds and (high - low) / 2 <= max(0.015, abs(median) / 10)


def _sampler(clock: Clock) -> Clock:
    """Quick calls are timed in blocks, without the first, which finds the other model's data in the caches."""
    calls = min(math.ceil(_BLOCK_MS / max(clock(), 1e-3)), 200)
    if calls == 1:
        return clock
    return lambda: statistics.median([clock() for _ in range(calls + 1)][1:])


def time_pair(baseline: Clock, recipe: Clock, time_limit: float) -> tuple[list[float], list[float]]:
    """Time both in turns, swapping which goes first, until the speedup is settled or the time is up."""
    start = time.perf_counter()
    collecting = gc.isenabled()
    gc.disable()
    try:
        sides: list[tuple[Clock, list[float]]] = [(_sampler(baseline), []), (_sampler(recipe), [])]
        samples = sides[0][1], sides[1][1]
        while True:
            for sample, taken in sides:
                taken.append(sample())
            sides.reverse()
            elapsed = time.perf_counter() - start
            if elapsed > time_limit or (elapsed > _LEAST_SECONDS and _settled(*samples)):
                return samples
    finally:
        if collecting:
            gc.enable()
