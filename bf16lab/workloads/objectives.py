"""The samples' losses and task metrics. Each takes a model's output and the labels."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

#: A label that counts for nothing, as in `F.cross_entropy`.
IGNORED = -100


def _logits(output: Any) -> Tensor:
    return (output if isinstance(output, Tensor) else output["logits"]).float()


def cross_entropy(output: Any, target: Tensor) -> Tensor:
    return F.cross_entropy(_logits(output).flatten(0, -2), target.flatten(), ignore_index=IGNORED)


def accuracy(output: Any, target: Tensor) -> float:
    return float((_logits(output).argmax(-1) == target)[target != IGNORED].float().mean())


def perplexity(output: Any, target: Tensor) -> float:
    return math.exp(min(float(cross_entropy(output, target)), 700))


def click_loss(output: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(output.float(), target)
