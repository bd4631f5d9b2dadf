"""What is kept of a module's output: a few numbers."""

import math
from typing import Any

import torch
from torch import Tensor

from bf16lab import metrics
from bf16lab.core import trees

#: Exponents outside this range are counted at its ends. It is wider than FP16's on both sides.
LOWEST_EXPONENT, HIGHEST_EXPONENT = -40, 24


def _float_pairs(reference: Any, actual: Any) -> list[tuple[Tensor, Tensor]]:
    """The floating-point tensors that both have, leaving out objects such as caches, which only grow."""
    expected, found = (trees.named_tensors(value, enter=trees.is_container) for value in (reference, actual))
    return [
        (tensor, found[name])
        for name, tensor in expected.items()
        if tensor.is_floating_point()
        and tensor.layout == torch.strided
        and name in found
        and found[name].shape == tensor.shape
        and tensor.numel()
    ]


def _is_mask(tensor: Tensor) -> bool:
    """An additive mask holds its dtype's most negative number, which is not an activation."""
    return bool(tensor.min() <= torch.finfo(tensor.dtype).min)


def _activations(reference: Any, actual: Any) -> list[tuple[Tensor, Tensor]]:
    return [(a, b) for a, b in _float_pairs(reference, actual) if not _is_mask(a)]


def _worst(pairs: list[tuple[Tensor, Tensor]]) -> float:
    return max((metrics.relative_l2(a, b) for a, b in pairs), default=math.nan)


def error(reference: Any, actual: Any) -> float:
    """The worst tensor's relative error, or NaN where there is nothing to compare."""
    return _worst(_activations(reference, actual))


def new_nonfinite(reference: Any, actual: Any) -> int:
    pairs = _float_pairs(reference, actual)
    return sum(count for a, b in pairs if (count := metrics.new_nonfinite(a, b)) and not _is_mask(a))


def summarize(reference: Any, actual: Any) -> dict[str, Any]:
    """The columns of `study.errors` that compare the recipe's output with FP32's. Magnitudes are FP32's."""
    pairs = _activations(reference, actual)
    row: dict[str, Any] = {"dtype": "", "max_abs": math.nan, "overflow": 0, "underflow": 0, "exponents": []}
    row["accumulated_error"] = worst = _worst(pairs)
    row["nonfinite"] = 0 if math.isfinite(worst) else new_nonfinite(reference, actual)
    if not pairs:
        return row
    counts = torch.zeros(256, dtype=torch.int64)
    largest = 0.0
    for expected, found in pairs:
        magnitude = expected.float().abs().nan_to_num(0, 0, 0)
        largest = max(largest, float(magnitude.max()))
        own = torch.bincount(magnitude.view(torch.int32).flatten() >> 23, minlength=256).cpu()
        own[0] -= magnitude.numel() - int(magnitude.count_nonzero())
        counts += own
        limits = torch.finfo(found.dtype)
        if row["nonfinite"]:
            too_large = found.isinf() | (found.isnan() & (magnitude > limits.max))
            row["overflow"] += int((too_large & expected.isfinite()).sum())
        if own[: max(0, int(math.log2(limits.tiny * limits.eps)) + 127)].any():
            row["underflow"] += int(
                ((found == 0) & (magnitude > 0) & (magnitude < limits.tiny * limits.eps)).sum()
            )
    bins = (torch.arange(256) - 127).clamp(LOWEST_EXPONENT, HIGHEST_EXPONENT) - LOWEST_EXPONENT
    exponents = torch.bincount(bins, counts.double()).long().tolist()
    dtype = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}.get(
        pairs[0][1].dtype, "fp64"
    )
    return row | {"dtype": dtype, "max_abs": largest, "exponents": exponents}
