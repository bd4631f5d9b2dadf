"""Tell the calls that exercise a model from those, such as all zeros, that prove nothing."""

import torch
from torch import Tensor

from bf16lab.core import _torch, trees
from bf16lab.core.trees import Call

#: After this many calls, an integer input that never varied, such as a mask of ones, is taken to stay so.
_PATIENCE = 64


def is_varied(tensor: Tensor) -> bool:
    """Whether a tensor is more than a placeholder: not one value throughout, or one number that is not 0 or 1."""
    with _torch.plain_functions():
        if not _torch.is_dense(tensor) or tensor.is_complex() or tensor.numel() == 0:
            return _torch.is_dense(tensor) and bool(tensor.any())
        least, most = (value.item() for value in torch.aminmax(tensor.detach()))
    return least < most or (tensor.numel() == 1 and least not in (0, 1))


class Coverage:
    """Which of a model's inputs have been seen to vary."""

    def __init__(self, *, complete: bool = False) -> None:
        self.varied: set[str] = set()
        self.calls = 0
        #: Whether no further call can exercise the model in a new way.
        self.complete = complete

    def is_new(self, call: Call) -> bool:
        """Take in a call. True if an input varies in it that had not varied before."""
        waiting = {name: t for name, t in trees.named_tensors(call).items() if name not in self.varied}
        new = {name for name, tensor in waiting.items() if is_varied(tensor)}
        self.varied |= new
        if self.varied:
            self.calls += 1
        constant = [tensor for name, tensor in waiting.items() if name not in new]
        patient = self.calls < _PATIENCE
        self.complete = not any(patient or tensor.is_floating_point() for tensor in constant)
        return bool(new)
