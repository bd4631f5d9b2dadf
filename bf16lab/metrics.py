"""How far one output is from another."""

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bf16lab.core.trees import map_leaves


class MismatchError(ValueError):
    """Two outputs cannot be compared element by element."""


def _as_tensors(output: Any) -> dict[str, Tensor]:
    """Each tensor of an output by path, and each number, array and text as a tensor.

    The numbers of one list, such as `tolist()` gives, count as one tensor. Text counts by its checksum.
    """
    found: dict[str, Tensor] = {}

    def leaf_values(part: Any) -> list[Any] | None:
        if isinstance(part, (list, tuple)):
            rows = [leaf_values(item) for item in part]
            return None if None in rows else [value for row in rows for value in row or ()]
        if isinstance(part, (str, bytes)):
            return [zlib.crc32(repr(part).encode())]
        return [part] if isinstance(part, (int, float, complex, np.number, np.bool_)) else None

    def is_leaf(_: str, part: Any) -> bool:
        if isinstance(part, (Tensor, np.ndarray)):
            return True
        return len({isinstance(value, (float, np.floating)) for value in leaf_values(part) or ()}) == 1

    def note(path: str, part: Any) -> Any:
        if isinstance(part, Tensor):
            found[path] = part
            return part
        is_numeric = isinstance(part, np.ndarray) and part.dtype.kind in "biufc"
        array = (
            part if is_numeric else np.array(leaf_values(part.tolist() if hasattr(part, "tolist") else part))
        )
        if array.dtype.kind in "biufc":
            found[path] = torch.tensor(array.astype(np.int64) if array.dtype.kind == "u" else array.copy())
        return part

    map_leaves(note, output, is_leaf)
    return found


def paired(reference: Any, actual: Any) -> list[tuple[str, Tensor, Tensor]]:
    """The tensors of two outputs side by side, under their paths. Numbers, arrays and text count as tensors.

    Args:
        reference: The FP32 model's output.
        actual: The output to judge, of the same structure.

    Returns:
        (path, reference, actual) for each. `MismatchError` is raised where paths or shapes differ.
    """
    expected, found = _as_tensors(reference), _as_tensors(actual)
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
    """Whether a tensor holds floating-point or complex numbers."""
    return tensor.is_floating_point() or tensor.is_complex()


def relative_l2(reference: Tensor, actual: Tensor) -> float:
    """|actual - reference| / |reference|, in FP64.

    NaN and inf are left out where both tensors have the same one, and make the error infinite elsewhere.

    Args:
        reference: The FP32 tensor.
        actual: The tensor to judge, of the same shape.

    Returns:
        The error: 0 for equal tensors, and infinite for any difference from zeros.
    """
    wide = torch.complex128 if reference.is_complex() else torch.float64
    expected, found = (t.detach().to_dense().to("cpu", wide) for t in (reference, actual))
    distance = float(torch.linalg.vector_norm(found - expected))
    if not math.isfinite(distance):
        finite = expected.isfinite()
        if not torch.allclose(expected[~finite], found[~finite], equal_nan=True):
            return math.inf
        expected, found = expected[finite], found[finite]
        distance = float(torch.linalg.vector_norm(found - expected))
    size = float(torch.linalg.vector_norm(expected))
    if distance == 0:
        return 0.0
    return distance / size if size > 0 and math.isfinite(distance) else math.inf


def new_nonfinite(reference: Tensor, actual: Tensor) -> int:
    """How many values are NaN or inf where the reference's are finite.

    Args:
        reference: The FP32 tensor.
        actual: The tensor to judge, of the same shape.

    Returns:
        The count.
    """
    return 0 if actual.sum().isfinite() else int((reference.isfinite() & ~actual.isfinite()).sum())


def real_positions(kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    """For each side of a text model, where its sequences are not padding, from the usual keyword inputs."""
    masks = {}
    if isinstance(padding := kwargs.get("src_key_padding_mask"), Tensor):
        masks["encoder"] = padding == 0
    if isinstance(mask := kwargs.get("attention_mask"), Tensor) and mask.ndim == 2:
        masks["encoder"] = mask != 0
    if isinstance(mask := kwargs.get("decoder_attention_mask"), Tensor) and mask.ndim == 2:
        masks["decoder"] = mask != 0
    elif "encoder" in masks and not any(name.startswith("decoder_") for name in kwargs):
        masks["decoder"] = masks["encoder"]
    return masks


def unpadded(reference: Any, actual: Any, kwargs: Mapping[str, Any]) -> list[tuple[str, Tensor, Tensor]]:
    """Pair two outputs' tensors, without the padded positions of each (batch, length, features) one.

    Args:
        reference: The FP32 model's output.
        actual: The output to judge, of the same structure.
        kwargs: The call's keyword inputs, whose masks say which positions are padding.

    Returns:
        (path, reference, actual) for each.
    """
    masks = real_positions(kwargs)
    pairs = []
    for name, expected, found in paired(reference, actual):
        mask = masks.get("encoder" if name.startswith("encoder") else "decoder")
        if mask is not None and expected.ndim == 3 and expected.shape[:2] == mask.shape and not mask.all():
            expected, found = expected[mask], found[mask]
        pairs.append((name, expected, found))
    return pairs


def worst_error(reference: Any, actual: Any, kwargs: Mapping[str, Any] | None = None) -> float:
    """The relative L2 error of the worst floating-point output, padding left out.

    An output of integers alone, such as class ids, is scored by the share of them that changed.

    Args:
        reference: The FP32 model's output.
        actual: The output to judge, of the same structure.
        kwargs: The call's keyword inputs, whose masks say which positions are padding.

    Returns:
        The error, which is infinite where there is a new NaN or inf.
    """
    pairs = unpadded(reference, actual, kwargs or {})
    errors = [relative_l2(a, b) for _, a, b in pairs if is_inexact(a)]
    return max(errors or [changed_share(a, b) for _, a, b in pairs], default=0.0)


def changed_share(reference: Tensor, actual: Tensor) -> float:
    """The share of elements that differ.

    Args:
        reference: The FP32 tensor.
        actual: The tensor to judge, of the same shape.

    Returns:
        A share from 0 to 1.
    """
    return int((reference != actual).sum()) / max(reference.numel(), 1)


def is_scores(name: str, tensor: Tensor) -> bool:
    """Whether the last dimension is a choice: so named, or the only or first unnamed output."""
    named = any(word in name for word in ("logit", "score", "prob"))
    unnamed = name in ("", "0") and tensor.ndim in (2, 3)
    return tensor.is_floating_point() and tensor.ndim > 1 and tensor.shape[-1] > 1 and (named or unnamed)


def _log_probabilities(scores: Tensor, probabilities: bool) -> Tensor:
    scores = scores.detach().double()
    return (scores.clamp(min=1e-300).log() if probabilities else scores).log_softmax(-1)


def kl_divergence(reference: Tensor, actual: Tensor) -> float:
    """KL(reference || actual) in nats, averaged over rows. Takes logits, or probabilities that sum to 1.

    Args:
        reference: The FP32 tensor.
        actual: The tensor to judge, of the same shape.

    Returns:
        The divergence, which is infinite where `actual` has NaN.
    """
    probabilities = bool((reference >= 0).all() and ((reference.sum(-1) - 1).abs() < 1e-3).all())
    total = 0.0
    rows = max(1, (1 << 20) // reference.shape[-1])  # In pieces, since FP64 copies of logits are large.
    for expected, found in zip(*(t.flatten(0, -2).split(rows) for t in (reference, actual)), strict=True):
        p, q = _log_probabilities(expected, probabilities), _log_probabilities(found, probabilities)
        total += float(torch.where(p.exp() > 0, p.exp() * (p - q), 0).sum())
    return max(total, 0.0) / max(reference[..., 0].numel(), 1) if math.isfinite(total) else math.inf


def top1_changed(reference: Tensor, actual: Tensor) -> float:
    """The share of rows whose best choice changed. A row with a new NaN counts as changed.

    Args:
        reference: The FP32 tensor.
        actual: The tensor to judge, of the same shape.

    Returns:
        A share from 0 to 1.
    """
    broken = actual.isnan().any(-1) & ~reference.isnan().any(-1)
    return changed_share(reference.argmax(-1), actual.argmax(-1).masked_fill(broken, -1))


def ranks_changed(reference: Tensor, actual: Tensor) -> float:
    """The share of rows in which the best five are no longer the same ones in the same strict order.

    Args:
        reference: The FP32 tensor.
        actual: The tensor to judge, of the same shape.

    Returns:
        A share from 0 to 1.
    """
    best = reference.topk(min(5, reference.shape[-1]))
    now = actual.gather(-1, best.indices)
    reordered = (best.values.diff() < 0) & ~(now.diff() < 0)
    displaced = (actual > now[..., -1:]).sum(-1) >= now.shape[-1]
    return float((reordered.any(-1) | displaced).double().mean())


def describe_outputs(reference: Any, actual: Any, kwargs: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Measure each tensor of an output in every way that applies to it.

    Args:
        reference: The FP32 model's output.
        actual: The output to judge, of the same structure.
        kwargs: The call's keyword inputs, whose masks say which positions are padding.

    Returns:
        A row of `study.outputs` for each tensor.
    """
    rows = []
    for name, expected, found in unpadded(reference, actual, kwargs):
        row: dict[str, Any] = {"output": name or "output"}
        if not is_inexact(expected):
            row["top1"] = changed_share(expected, found)
        elif expected.numel():
            row |= _distances(expected.to_dense(), found.to_dense())
            if is_scores(name, expected):
                row |= {key: measure(expected, found) for key, measure in SCORE_METRICS.items()}
        rows.append(row)
    return rows


SCORE_METRICS = {"kl": kl_divergence, "top1": top1_changed, "ranks": ranks_changed}


#: A name in `METRICS`, or a function of (FP32 output, output). Lower is better.
Metric = str | Callable[[Any, Any], float]
METRICS = ("relative", "centred", "kl", "top1")


def score(metric: Metric, reference: Any, actual: Any, kwargs: Mapping[str, Any]) -> float:
    """Score an output by one metric.

    Args:
        metric: A name in `METRICS`, or a function of (FP32 output, output).
        reference: The FP32 model's output.
        actual: The output to judge, of the same structure.
        kwargs: The call's keyword inputs, whose masks say which positions are padding.

    Returns:
        The metric of the worst tensor that it applies to.
    """
    if callable(metric):
        return float(metric(reference, actual))
    if metric == "relative":
        return worst_error(reference, actual, kwargs)
    pairs = unpadded(reference, actual, kwargs)
    if metric == "centred":
        values = [centred_l2(a, b) for _, a, b in pairs if a.is_floating_point()]
    else:
        values = [SCORE_METRICS[metric](a, b) for name, a, b in pairs if is_scores(name, a)]
    if metric == "top1":
        values = values or [changed_share(a, b) for _, a, b in pairs if not is_inexact(a)]
    if not values:
        names = [name or "output" for name, _, _ in pairs]
        raise ValueError(
            f'metric="{metric}" applies to none of the outputs {names}. Use "relative", or a function.'
        )
    return max(values)


def centred_l2(reference: Tensor, actual: Tensor) -> float:
    """Relative L2 without each row's mean. A shared offset means nothing, and makes any error look small.

    Args:
        reference: The FP32 tensor.
        actual: The tensor to judge, of the same shape.

    Returns:
        The error, as in `relative_l2`.
    """
    if relative_l2(reference, actual) == math.inf:
        return math.inf
    expected, found = (tensor.double().nan_to_num(0, 0, 0) for tensor in (reference, actual))
    dim = -1 if expected.ndim and expected.shape[-1] > 1 else None
    return relative_l2(expected - expected.mean(dim, keepdim=True), found - found.mean(dim, keepdim=True))


def _distances(reference: Tensor, actual: Tensor) -> dict[str, float]:
    relative = relative_l2(reference, actual)
    nonfinite = new_nonfinite(reference, actual)
    if not math.isfinite(relative):
        return {"relative": relative, "centred": relative, "max_abs": math.inf, "nonfinite": nonfinite}
    expected, found = (
        (torch.view_as_real(t).flatten(-2) if t.is_complex() else t).double().nan_to_num(0, 0, 0)
        for t in (reference, actual)
    )
    lengths = float(expected.norm() * found.norm())
    return {
        "relative": relative,
        "centred": centred_l2(expected, found),
        "max_abs": float((found - expected).abs().max()),
        "cosine": float((expected * found).sum()) / lengths if lengths else math.nan,
        "nonfinite": nonfinite,
    }
