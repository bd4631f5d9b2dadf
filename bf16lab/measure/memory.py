"""The tensor memory that an optimized model needs."""

from collections.abc import Callable, Iterator
from itertools import accumulate

import torch
from torch import Tensor, nn

from bf16lab import _onednn, _torch, trees
from bf16lab.measure.events import record
from bf16lab.measure.taps import compiled_of
from bf16lab.transforms.borrowing import spare_parameters
from bf16lab.transforms.build import regions_of
from bf16lab.transforms.training.trained import trained_state
from bf16lab.transforms.twin import own_tensors


def _held(fast: nn.Module, more: object) -> Iterator[Tensor]:
    regions = [] if trained_state(fast) else regions_of(fast).attached
    holders = [more, *(list(region.store.values()) for region in regions)]
    for module in fast.modules():
        for tensor in own_tensors(module).values():
            holders += [tensor, vars(tensor)]  # A weight's attributes hold its converted copies.
    if compiled := compiled_of(fast):
        holders += [
            value for space in compiled.namespaces for value in space.values() if isinstance(value, Tensor)
        ]
    return (part for part in trees.parts(holders) if isinstance(part, Tensor))


def held_bytes(fast: nn.Module, more: object = ()) -> int:
    """The weights in all their forms (original, converted and packed), and the tensors in `more`."""
    sizes: dict[int | None, int] = {}
    with _torch.plain_dispatch():
        for tensor in _held(fast, more):
            if tensor.is_mkldnn:
                sizes[id(tensor)] = _onednn.packed_bytes(tensor)
            elif place := _torch.address(tensor):
                sizes[place] = tensor.untyped_storage().nbytes()
    return sum(sizes.values())


def spare_bytes(fast: nn.Module) -> int:
    """Of those, the weights that `optimize` lets go. A model under measurement keeps them, as the reference."""
    regions = regions_of(fast)
    spare = spare_parameters(fast, regions) if regions.plan.recipe.fusion == "graph" else ()
    return sum(wide.nbytes + tensor.nbytes * (wide is not tensor) for tensor, wide, _ in spare)


def transient_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that one call has allocated on the device at any moment."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    changes = [e["args"]["Bytes"] for e in record(call, profile_memory=True) if e["name"] == "[memory]"]
    return max(accumulate(changes, initial=0))
