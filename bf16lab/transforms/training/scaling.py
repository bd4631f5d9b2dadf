"""Loss scaling for FP16, in a loop that never mentions it."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bf16lab import _torch, trees
from bf16lab.transforms.training.weights import Weight

#: Good steps after which the scale doubles. The figures are those of `torch.amp.GradScaler`.
_GROWTH_INTERVAL = 2000


@dataclass(eq=False)
class LossScale:
    #: The parameters that a backward may reach out of sight, as under reentrant checkpointing.
    known: Callable[[], Iterable[Tensor]]
    scale: float = 2.0**16
    good_steps: int = 0

    def accepts(self, gradients: Iterable[Tensor]) -> bool:
        """Whether a step may use these gradients. The scale halves if not."""
        sums = [(g.coalesce().values() if g.is_sparse else g).sum() for g in gradients]
        if sums and not torch.stack(sums).isfinite().all():
            self.scale, self.good_steps = max(self.scale / 2, 2.0**-16), 0
            return False
        self.good_steps += 1
        if self.good_steps >= _GROWTH_INTERVAL:
            self.scale, self.good_steps = min(self.scale * 2, 2.0**32), 0
        return True


class Scaled(Tensor):
    """A model's output, or anything computed from it. Its `backward` scales the loss, and unscales at each leaf.

    So every term of a loss is treated alike, and `.grad` is always the true gradient, ready for clipping.
    """

    scales: frozenset[LossScale]

    @classmethod
    def mark(cls, value: Any, scales: frozenset[LossScale]) -> Any:
        with _torch.plain_dispatch():
            for tensor in trees.parts(value):
                if type(tensor) in (Tensor, cls) and tensor.grad_fn is not None:
                    tensor.__class__, tensor.scales = cls, scales | vars(tensor).get("scales", frozenset())
        return value

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if Weight in types:
            return NotImplemented
        with _torch.plain_dispatch():
            result = func(*args, **(kwargs or {}))
        marked = (part for part in trees.parts((args, kwargs)) if type(part) is cls)
        return cls.mark(result, frozenset().union(*(part.scales for part in marked)))

    def backward(self, *args: Any, **kwargs: Any) -> None:
        with _torch.plain_dispatch():
            plain = self.as_subclass(Tensor)
        if _torch.in_backward():  # Reentrant checkpointing: the gradient is scaled already.
            plain.backward(*args, **kwargs)
            return
        scale = min(entry.scale for entry in self.scales)
        known = (weight for entry in self.scales for weight in entry.known())
        with ExitStack() as undo:
            for leaf in {*_leaves(plain), *known}:
                if leaf.requires_grad:
                    undo.callback(leaf.register_hook(partial(_unscaled, scale)).remove)
            (plain * scale).backward(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec)


def _unscaled(scale: float, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    # An overflow becomes NaN, which clipping by value cannot hide from the step.
    return gradient / scale if gradient.is_sparse else (gradient / scale).nan_to_num(*[math.nan] * 3)


def _leaves(root: Tensor) -> Iterator[Tensor]:
    return (node.variable for node in trees.backward_nodes(root) if hasattr(node, "variable"))
