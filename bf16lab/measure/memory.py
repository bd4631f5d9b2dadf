"""The tensor memory that an optimized model needs."""

from collections.abc import Callable, Iterator
from itertools import accumulate

import torch
from torch import Tensor, nn

from bf16lab.core import _onednn, _torch, trees
from bf16lab.measure.events import record
from bf16lab.measure.taps import compiled_of
from bf16lab.transforms.eager.converted_weights import converted_copies
from bf16lab.transforms.inference.assembly import regions_of
from bf16lab.transforms.modules.inspection import own_tensors
from bf16lab.transforms.training.trained import trained_state


def _held(fast: nn.Module, more: object) -> Iterator[Tensor]:
    regions = [] if trained_state(fast) else regions_of(fast).attached
    holders = [more, *(list(region.graphs.store.values()) for region in regions if region.graphs)]
    graphs = [entry.built for region in regions if region.graphs for entry in region.graphs.entries]
    holders += [graph.lowered.native.workspace() for graph in graphs if graph.lowered.native]
    for module in fast.modules():
        for tensor in own_tensors(module).values():
            # In training, a weight's attributes hold its other forms.
            holders += [tensor, vars(tensor) if trained_state(fast) else converted_copies(tensor)]
    if compiled := compiled_of(fast):
        holders += [
            value for space in compiled.namespaces for value in space.values() if isinstance(value, Tensor)
        ]
    return (part for part in trees.parts(holders) if isinstance(part, Tensor))


def held_bytes(fast: nn.Module, more: object = ()) -> int:
    """The weights in all their forms (original, converted and packed), native code's arenas, and `more`."""
    sizes: dict[int, int] = {}
    with _torch.plain_dispatch():
        for tensor in _held(fast, more):
            if tensor.is_mkldnn:
                sizes[id(tensor)] = _onednn.packed_bytes(tensor)
            elif _torch.is_dense(tensor):
                sizes[_torch.storage_address(tensor)] = tensor.untyped_storage().nbytes()
    return sum(sizes.values())


def transient_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that one call has allocated on the device at any moment."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    changes = [e["args"]["Bytes"] for e in record(call, profile_memory=True) if e["name"] == "[memory]"]
    return max(accumulate(changes, initial=0))
