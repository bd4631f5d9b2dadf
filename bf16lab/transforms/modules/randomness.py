"""Repeatable random numbers for one thread, which leave the process's generators alone."""

from functools import cache
from typing import Any

import torch

from bf16lab.core import _torch


def is_random(operator: Any) -> bool:
    """Whether an operator can draw random numbers."""
    return _torch.is_operator(operator) and torch.Tag.nondeterministic_seeded in operator.tags


@cache
def _with_generator(operator: Any) -> Any:
    """The overload of a random operator that also takes a generator, or None."""
    wanted = {*_torch.parameters_of(operator), "generator"}
    packet = operator.overloadpacket
    overloads = (operator, *(getattr(packet, name) for name in packet.overloads()))
    return next((other for other in overloads if set(_torch.parameters_of(other)) == wanted), None)


class PrivateRandomness(_torch.ThreadDispatchMode):
    """Inside, this thread draws from a generator of its own. The model's own generators are wound back after."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seed = seed
        self.generators: dict[torch.device, torch.Generator] = {}
        #: Each generator that the model passed to an operator, with its state before.
        self.given: list[tuple[torch.Generator, torch.Tensor]] = []
        self.drew = False

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        for generator, state in reversed(self.given):
            generator.set_state(state)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(func):
            return func(*args, **kwargs)
        given = _torch.named_arguments(func, args, kwargs)
        # Attention and recurrent layers count as random, for the dropout that they may do.
        if given.get("dropout_p") == 0 or given.get("train") is False:
            return func(*args, **kwargs)
        self.drew = True
        if given.get("generator") is not None:
            self.given.append((given["generator"], given["generator"].get_state()))
            return func(*args, **kwargs)
        tensor = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
        device = torch.device(given.get("device") or ("cpu" if tensor is None else tensor.device))
        if (overload := _with_generator(func)) is None:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                return func(*args, **kwargs)
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.seed)
        return overload(**given | {"generator": self.generators[device]})
