"""The statistics of a speedup, on simulated clocks."""

import itertools
import math
import random

import pytest

from bf16lab.measure import timing


@pytest.mark.parametrize("rounds", [6, 11, 40])
def test_the_interval_covers_the_truth_95_times_in_100(rounds):
    rng = random.Random(rounds)
    covered = 0
    for _ in range(2000):
        sides = ([ms * rng.lognormvariate(0, 0.2) for _ in range(rounds)] for ms in (30, 10))
        result = timing.speedup(*sides)
        covered += result.low <= 3 <= result.high
    assert 0.94 <= covered / 2000 < 0.995


def simulate(monkeypatch, baseline_ms, recipe_ms, time_limit):
    now, order = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def clock(name, durations):
        def run():
            order.append(name)
            ms = next(durations) * (1 + now[0] / 10)  # The machine keeps slowing down.
            now[0] += ms / 1e3
            return ms

        return run

    samples = timing.time_pair(clock("a", baseline_ms), clock("b", recipe_ms), time_limit)
    return timing.speedup(*samples), "".join(order), now[0]


def test_drift_cancels_because_the_sides_take_turns(monkeypatch):
    result, order, _ = simulate(monkeypatch, itertools.repeat(50), itertools.repeat(50), 20)
    assert result.median == pytest.approx(1, abs=0.005)
    assert order.startswith("ab" + "abba" * 3)


def test_the_time_limit_holds_for_a_very_slow_recipe(monkeypatch):
    result, order, _ = simulate(monkeypatch, itertools.repeat(10), itertools.repeat(5000), 2)
    assert order.count("b") == 2
    assert result.median < 0.01
    assert math.isnan(result.high)  # One round must not look exact.
