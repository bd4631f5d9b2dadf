"""The dot products of all pairs of features, as recommenders take them, at half the cost in training."""

from typing import Any

import torch
from torch import Tensor

from bf16lab.core import _torch


def gram(*args: Any, **kwargs: Any) -> Tensor | None:
    """The result of a batched product, if it is of a tensor with its own transpose."""
    return None if kwargs or not _is_gram(*args) else _Gram.apply(args[0].bfloat16())  # type: ignore[no-untyped-call]


def _is_gram(left: Any = None, right: Any = None, *_: Any) -> bool:
    """`left @ left.mT`, where nobody is waiting for the gradient of the transposed tensor."""
    if type(left) is not Tensor or type(right) is not Tensor or left.grad_fn is None or right.grad_fn is None:
        return False
    if right.grad_fn.name() != "TransposeBackward0" or _torch.is_watched(right):
        return False
    if right.grad_fn.next_functions[0] != (left.grad_fn, left.output_nr) or left.layout != torch.strided:
        return False
    flipped = left.mT
    same = right.shape == flipped.shape and right.stride() == flipped.stride()
    return same and left.is_cpu and left.dtype in (torch.float32, torch.bfloat16)


class _Gram(torch.autograd.Function):
    """One cast of the features and one product in backward, where autocast makes two of each."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        return features @ features.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient + gradient.mT) @ ctx.saved_tensors[0]  # type: ignore[no-any-return]
