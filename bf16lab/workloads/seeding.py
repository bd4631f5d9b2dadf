"""Repeatable random weights and inputs, without touching the generator that other threads draw from."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

#: The functions of `torch`, `Tensor` and `nn.init` by which the samples and transformers draw.
_DRAWS = {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial"}
_DRAWS |= {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "kaiming_uniform_"}


class PrivateGenerator(TorchFunctionMode):
    """Inside, this thread's random tensors come from a generator of their own."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _DRAWS and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)
