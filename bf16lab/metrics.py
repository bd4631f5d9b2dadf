"""How far one output is from another."""

import math
from typing import Any

import torch
from torch import Tensor

from bf16lab.trees import named_tensors


class MismatchError(ValueError):
    """Two outputs cannot be compared element by element."""


def paired(reference: Any, actual: Any) -> list[tuple[str, Tensor, Tensor]]:
    """The tensors of two outputs side by side, under their paths."""
    expected, found = named_tensors(reference), named_tensors(actual)
    if expected.keys() != found.keys():
        raise MismatchError(f"The outputs hold different tensors: {sorted(expected.keys() ^ found.keys())}.")
    for name, tensor in expected.items():
        if tensor.shape != found[name].shape:
            raise MismatchError(
                f"Output {name or 0} has shape {tuple(found[name].shape)}, "
                f"against {tuple(tensor.shape)} in FP32."
            )
    return [(name, tensor, found[name]) for name, tensor in expected.items()]


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def relative_l2(reference: Tensor, actual: Tensor) -> float:
    """|actual - reference| / |reference|, in FP64.

    NaN and inf are left out where both tensors have the same one, and make the error infinite elsewhere.
    """
    wide = torch.complex128 if reference.is_complex() else torch.float64
    expected, found = (t.detach().to_dense().to("cpu", wide) for t in (reference, actual))
    if not (expected.sum().isfinite() and found.sum().isfinite()):
        finite = expected.isfinite()
        if not torch.allclose(expected[~finite], found[~finite], equal_nan=True):
            return math.inf
        expected, found = expected[finite], found[finite]
    distance = float(torch.linalg.vector_norm(found - expected))
    size = float(torch.linalg.vector_norm(expected))
    if distance == 0:
        return 0.0
    return distance / size if size > 0 and math.isfinite(distance) else math.inf


def worst_error(reference: Any, actual: Any) -> float:
    """The relative L2 error of the worst floating-point output.

    An output of integers alone, such as class ids, is scored by the share of them that changed.
    """
    pairs = paired(reference, actual)
    errors = [relative_l2(a, b) for _, a, b in pairs if is_inexact(a)]
    return max(errors or [float((a != b).float().mean()) for _, a, b in pairs if a.numel()], default=0.0)
