"""Attention as two matmuls and a softmax. On many CPUs that is twice as fast as PyTorch's fused BF16 kernel."""

import math
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from bf16lab import metrics
from bf16lab.core import _onednn, _torch
from bf16lab.transforms.graph.backends.onednn import autotune
from bf16lab.transforms.graph.lowering.emitter import Constant, Emitter, Value
from bf16lab.transforms.graph.nodes import fired, leave

#: With fewer scores than the first, a call is all overhead. The second is the most for the heads of one key.
_FEWEST, _MOST = 1 << 14, 1 << 23
#: Scores are made in pieces of this many, which stay in the cache.
_PIECE = 1 << 19
#: The matmuls round their scores to BF16, and the fused kernel does not. The results may differ by this much.
_TOLERANCE = 0.008


class Mask(NamedTuple):
    given: Tensor | None
    causal: bool
    #: To be added to the scores. None if it hides nothing.
    bias: Tensor | None
    #: Whether some query may see no key. The fused kernel gives zeros there, and a softmax NaN.
    blind: bool


def prepared_mask(given: Tensor | None, causal: bool, q: Tensor, k: Tensor) -> Mask:
    """Made once a call, for all layers that share it."""
    mask = q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool).tril() if causal else given
    if mask is None or (mask.dtype == torch.bool and mask.all()):
        return Mask(given, causal, None, False)
    bias = q.new_zeros(mask.shape).masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else mask
    return Mask(given, causal, bias, bool(bias.amax(-1).min() == -math.inf))


def fused(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(
        q, k, v, mask.given, is_causal=mask.causal, scale=scale, enable_gqa=grouped
    )


def by_matmuls(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None) -> Tensor:
    """`fused`, for (batch, heads, length, width). The result is laid out as that kernel's is."""
    (batch, heads, rows, width), (_, groups, columns, _) = q.shape, k.shape
    share = heads // groups  # The heads that share their keys are multiplied as one tall matrix.
    each = share * rows * columns
    if mask.blind or each > _MOST or batch * groups * each < _FEWEST or not batch == k.shape[0] == v.shape[0]:
        return fused(q, k, v, mask, scale)
    alpha = width**-0.5 if scale is None else scale
    result = q.new_empty((batch, rows, heads, v.shape[3])).transpose(1, 2)
    count = max(_PIECE // each, torch.get_num_threads())
    if count >= batch * groups:
        _attend(q, k, v, mask.bias, result, alpha)
        return result
    bias = None if mask.bias is None else mask.bias.expand(batch, heads, rows, columns)
    samples = max(1, count // groups)
    for first, group in product(range(0, batch, samples), range(0, groups, count)):
        some = slice(first, first + samples)
        own, shared = (
            (some, slice(group * share, (group + count) * share)),
            (some, slice(group, group + count)),
        )
        _attend(q[own], k[shared], v[shared], None if bias is None else bias[own], result[own], alpha)
    return result


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, result: Tensor, alpha: float) -> None:
    batch, groups, columns, width = k.shape
    count = batch * groups
    scores = q.new_empty((*q.shape[:3], columns))
    if bias is not None:
        scores.copy_(bias)
    queries, keys = q.contiguous().view(count, -1, width), k.contiguous().view(count, columns, width)
    scores = scores.view(count, -1, columns).baddbmm_(
        queries, keys.mT, beta=int(bias is not None), alpha=alpha
    )
    result.copy_(scores.softmax(-1).bmm(v.contiguous().view(count, columns, -1)).view(result.shape))


def lower_attention(emit: Emitter, node: Node, args: Any, kwargs: Any) -> Value | None:
    """The matmuls, if on the example they are clearly quicker and give the same result."""
    given = _torch.named_arguments(node.target, args, kwargs)
    operands, scale = [given[name] for name in ("query", "key", "value")], given["scale"]
    if not all(isinstance(operand, Value) for operand in operands) or isinstance(scale, (Value, Constant)):
        return None
    q, k, v = (operand.result for operand in operands)
    plain = q.ndim == k.ndim == v.ndim == 4 and k.shape[1] == v.shape[1] and q.shape[1] % k.shape[1] == 0
    if (
        not plain
        or given["dropout_p"]
        or q.dtype != torch.bfloat16
        or _onednn.why_unavailable(q.device, q.dtype)
    ):
        return None
    causal = emit.results(given["is_causal"])
    mask = prepared_mask(emit.results(given["attn_mask"]), causal, q, k)
    if q.shape[:3].numel() * k.shape[2] < _FEWEST:
        return None
    ways = [partial(way, q, k, v, mask, scale) for way in (fused, by_matmuls)]
    if not autotune.clearly_quicker((q.shape, k.shape, mask.bias is None, causal, mask.blind), *ways):
        return None
    if not metrics.relative_l2(*(way() for way in ways)) <= _TOLERANCE:
        leave(node, "its attention scores are too large to round to BF16")
        return None
    fired(node, "attention_matmuls")
    # A given mask is prepared once. A causal one depends on this layer's own sizes.
    source = given["attn_mask"] and emit.resolve(given["attn_mask"])
    masks = emit.masks if source is not None and given["is_causal"] is False else {}
    if source not in masks:
        masks[source] = emit.call(prepared_mask, source, given["is_causal"], *operands[:2])
    return emit.call(by_matmuls, *operands, masks[source], scale)
