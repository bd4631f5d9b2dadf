"""Number formats: what each can hold, what it does to a number, and small experiments in it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import pandas as pd

from bf16lab.core.messages import unknown


@dataclass(frozen=True)
class Format:
    """A floating-point format. `get` finds one by name."""

    name: str
    #: The type that stores it. TF32 has none of its own: it is FP32 with its last 13 bits unused.
    storage: Any
    unused_bits: int = 0

    @cached_property
    def _info(self) -> Any:
        return ml_dtypes.finfo(self.storage)

    @property
    def bits(self) -> int:
        return int(self._info.bits) - self.unused_bits

    @property
    def exponent_bits(self) -> int:
        return int(self._info.nexp)

    @property
    def mantissa_bits(self) -> int:
        return int(self._info.nmant) - self.unused_bits

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next number."""
        return 2.0**-self.mantissa_bits

    @property
    def smallest_normal(self) -> float:
        return float(self._info.smallest_normal)

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * self.epsilon

    @property
    def largest(self) -> float:
        stored = float(self._info.max)
        return stored - stored % self.gap(stored)

    def gap(self, value: float) -> float:
        """Find the spacing of the format's numbers at some magnitude.

        Args:
            value: A finite number.

        Returns:
            The distance between the numbers around it.
        """
        return math.ldexp(self.epsilon, math.frexp(max(abs(value), self.smallest_normal))[1] - 1)

    def encode(self, value: float) -> int:
        """Round a number to the format, with ties to even.

        Args:
            value: Any number.

        Returns:
            The bits of the nearest number. Too large a value gives those of inf, or of NaN in E4M3.
        """
        if math.isfinite(value):
            # One rounding, here: the libraries convert by way of FP32, which rounds twice.
            value = math.copysign(round(value / self.gap(value)) * self.gap(value), value)
        with np.errstate(over="ignore", invalid="ignore"):
            stored = np.array(value).astype(self.storage)
        return int(stored.view(f"u{stored.itemsize}")) >> self.unused_bits

    def decode(self, pattern: int) -> float:
        """Read bits as a number of the format.

        Args:
            pattern: The bits, as a whole number.

        Returns:
            The number that they stand for.
        """
        if not 0 <= pattern < 1 << self.bits:
            raise ValueError(
                f"{self.name.upper()} has {self.bits} bits, and {pattern:#x} does not fit in them."
            )
        raw = np.array(pattern << self.unused_bits, dtype=f"u{np.dtype(self.storage).itemsize}")
        with np.errstate(invalid="ignore"):
            return float(raw.view(self.storage))

    def round(self, value: float) -> float:
        """Round a number to the format, with ties to even.

        Args:
            value: Any number.

        Returns:
            The number that is stored for it.
        """
        return self.decode(self.encode(value))

    def neighbours(self, value: float) -> tuple[float, float]:
        """Find the numbers next to the one that is stored for a value.

        Args:
            value: Any number.

        Returns:
            The one below and the one above. NaN where there is none.
        """
        stored = self.round(value)
        if stored == 0 or math.isnan(stored):
            return (-self.smallest_subnormal, self.smallest_subnormal) if stored == 0 else (stored, stored)
        pattern = self.encode(abs(stored))
        inner, outer = self.decode(pattern - 1), self.decode(pattern + 1)
        return (inner, outer) if stored > 0 else (-outer, -inner)

    def fields(self, pattern: int) -> str:
        """Split bits into sign, exponent and mantissa.

        Args:
            pattern: The bits, as a whole number.

        Returns:
            Three groups of binary digits, with spaces between them.
        """
        digits = f"{pattern:0{self.bits}b}"
        return f"{digits[0]} {digits[1 : 1 + self.exponent_bits]} {digits[1 + self.exponent_bits :]}"


FORMATS = {
    entry.name: entry
    for entry in (
        Format("fp32", np.float32),
        Format("tf32", np.float32, unused_bits=13),
        Format("bf16", ml_dtypes.bfloat16),
        Format("fp16", np.float16),
        Format("fp8_e4m3", ml_dtypes.float8_e4m3fn),
        Format("fp8_e5m2", ml_dtypes.float8_e5m2),
    )
}


def get(name: str) -> Format:
    """Find a format by name.

    Args:
        name: One of `FORMATS`, such as "bf16", in any case.

    Returns:
        The format.
    """
    if name.lower() not in FORMATS:
        raise unknown("format", name, FORMATS)
    return FORMATS[name.lower()]


def table() -> pd.DataFrame:
    """List the bits, range and precision of each format.

    Returns:
        A row for each format. `digits` is the decimal digits that the mantissa is worth.
    """
    columns = [
        "bits",
        "exponent_bits",
        "mantissa_bits",
        "largest",
        "smallest_normal",
        "smallest_subnormal",
        "epsilon",
    ]
    rows = [
        {"format": name, **{column: getattr(entry, column) for column in columns}}
        | {"digits": (entry.mantissa_bits + 1) * math.log10(2)}
        for name, entry in FORMATS.items()
    ]
    return pd.DataFrame(rows).set_index("format")


def store(value: float) -> pd.DataFrame:
    """Show what each format makes of a number.

    Args:
        value: Any number.

    Returns:
        A row for each format: the bits, the stored value, its neighbours and its relative error.
    """
    rows = []
    for name, entry in FORMATS.items():
        stored = entry.round(value)
        error = 0.0 if stored == value else abs((stored - value) / value)
        rows.append((name, entry.fields(entry.encode(value)), stored, *entry.neighbours(value), error))
    return pd.DataFrame(rows, columns=["format", "bits", "stored", "below", "above", "error"]).set_index(
        "format"
    )


def spacing(smallest: float = 1e-9, largest: float = 1e7) -> pd.DataFrame:
    """List the gap between neighbouring numbers across magnitudes.

    Args:
        smallest: The least magnitude to list.
        largest: The greatest.

    Returns:
        A row for each format and each power of two that it holds.
    """
    powers = [
        2.0**power for power in range(math.ceil(math.log2(smallest)), math.floor(math.log2(largest)) + 1)
    ]
    rows = [
        (name, power, entry.gap(power))
        for name, entry in FORMATS.items()
        for power in powers
        if entry.smallest_subnormal <= power <= entry.largest
    ]
    return pd.DataFrame(rows, columns=["format", "magnitude", "gap"])


# The experiments. Each rounds its inputs, and every step's result, to each format in turn.


def _results(exact: float, compute: Any) -> pd.DataFrame:
    results = pd.Series({name: compute(entry.round) for name, entry in FORMATS.items()}, name="result")
    return (
        results.rename_axis("format").to_frame().assign(exact=exact, error=((results - exact) / exact).abs())
    )


def long_sum(term: float = 1.0, count: int = 3000, start: float = 0.0) -> pd.DataFrame:
    """Add a term again and again. The sum stalls once the term is at most half the gap.

    Args:
        term: What is added each time.
        count: How often.
        start: The sum to begin with.

    Returns:
        A row for each format: its `result`, the `exact` one, and the relative `error`.
    """

    def compute(rounded: Any) -> float:
        total, step = rounded(start), rounded(term)
        for _ in range(count):
            before, total = total, rounded(total + step)
            if total == before:
                break
        return float(total)

    return _results(start + term * count, compute)


def lost_update(weight: float = 1.0, update: float = 0.001, steps: int = 100) -> pd.DataFrame:
    """Train one weight without a master copy, so that small updates round away.

    Args:
        weight: The weight to begin with.
        update: What each step adds.
        steps: The number of steps.

    Returns:
        A row for each format: its `result`, the `exact` one, and the relative `error`.
    """
    return long_sum(update, steps, weight)


def cancellation(a: float = 1.01, b: float = 1.0) -> pd.DataFrame:
    """Subtract two close numbers: their rounding errors are most of what is left.

    Args:
        a: The number to subtract from.
        b: The number to subtract.

    Returns:
        A row for each format: its `result`, the `exact` one, and the relative `error`.
    """
    return _results(a - b, lambda rounded: rounded(rounded(a) - rounded(b)))


def overflow(a: float = 256.0, b: float = 256.0) -> pd.DataFrame:
    """Multiply past 65,504, FP16's largest number.

    Args:
        a: One factor.
        b: The other.

    Returns:
        A row for each format: its `result`, the `exact` one, and the relative `error`.
    """
    return _results(a * b, lambda rounded: rounded(rounded(a) * rounded(b)))


def underflow(a: float = 1e-4, b: float = 1e-4) -> pd.DataFrame:
    """Multiply two small numbers, as backward does with gradients.

    Args:
        a: One factor.
        b: The other.

    Returns:
        A row for each format: its `result`, the `exact` one, and the relative `error`.
    """
    return overflow(a, b)
