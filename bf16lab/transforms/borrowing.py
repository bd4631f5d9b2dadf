"""Build a graph straight from the user's large weights, and afterwards copy only those that are still needed.

Copying them first would take most of the set-up time, and the result would hold each weight twice.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils.dlpack import from_dlpack

from bf16lab import _torch, trees
from bf16lab._torch import address
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.nodes import aten, calls, operands, traced
from bf16lab.transforms.graph.passes.embeddings import lookup_across
from bf16lab.transforms.graph.program import Program
from bf16lab.transforms.graph.region import Regions
from bf16lab.transforms.hollow import ORIGINAL, Hollow
from bf16lab.transforms.twin import fp32_value, own_tensors, state_of

#: A smaller weight is simply copied.
LEAST_ELEMENTS = 1 << 16
Recover = Callable[[], Tensor]


def is_borrowable(weight: Tensor) -> bool:
    plain = type(weight) is nn.Parameter and weight.is_cpu and weight.layout == torch.strided
    large = plain and weight.ndim == 2 and weight.numel() >= LEAST_ELEMENTS
    return large and weight.dtype == torch.float32 and weight.is_contiguous()


def borrowed(weight: Tensor) -> Tensor:
    """The same memory, as a storage of its own that starts where the weight does."""
    return from_dlpack(weight.detach())


def _weights_in(
    node: Any, recover: Recover, used: set[tuple[Node, Node]], user: Node
) -> Iterator[tuple[Node, Recover]]:
    """The weights that a constant only moves and joins, each with the way back from that constant's value."""
    if isinstance(node, Node) and "weight" in node.meta:
        used.add((node, user))
        yield node, recover
    elif isinstance(node, list):
        start = 0
        for part in node:
            rows = slice(start, start := start + len(traced(part)))
            yield from _weights_in(part, partial(lambda rows: recover()[rows], rows), used, user)
    elif calls(node, aten.t) and len(node.users) == 1:
        yield from _weights_in(node.args[0], lambda: recover().t(), used, node)
    elif calls(node, aten.cat) and len(node.users) == len(node.args) == 1 and not node.kwargs:
        yield from _weights_in(node.args[0], recover, used, node)


def _held(program: Program) -> Iterator[tuple[Tensor, Recover | None]]:
    """Each weight that the program was made from, with the way to get it back if all its readers hold it whole."""
    used: set[tuple[Node, Node]] = set()
    ways: dict[Node, list[tuple[int, Recover]]] = {}
    for node in program.module.graph.nodes:
        source = node.meta.get("source")
        if calls(source, ops.linear, lookup_across) and node.target != "to":
            constants = [
                getattr(program.module, str(a.target)) for a in node.all_input_nodes if a.op == "get_attr"
            ]
            matrices = [constant for constant in constants if getattr(constant, "ndim", 0) == 2]
            if len(matrices) == 1:
                original = operands(source)[source.target is ops.linear]
                for weight, recover in _weights_in(original, matrices[0].to_dense, used, source):
                    ways.setdefault(weight, []).append((matrices[0].itemsize, recover))
    for node in program.source.nodes:
        if "weight" in node.meta and node.users:
            found = ways.get(node, [])
            whole = all((node, user) in used for user in node.users) and len({size for size, _ in found}) == 1
            yield node.meta["weight"], found[0][1] if whole else None


def _spare_weights(regions: Regions) -> dict[int | None, Recover]:
    """By address, the weights that the graphs need only in a converted form, with the way to get each back."""
    ways: dict[int | None, list[Recover | None]] = {}
    for region in regions.attached:
        for program in region.programs:
            for weight, recover in _held(program):
                ways.setdefault(address(weight), []).append(
                    recover if weight.numel() >= LEAST_ELEMENTS else None
                )
    for tensor in _stored(regions):
        ways.pop(address(tensor), None)
    # A weight that several graphs read may be held in several precisions.
    return {place: found[0] for place, found in ways.items() if len(found) == 1 and found[0] is not None}


def spare_parameters(fast: nn.Module, regions: Regions) -> Iterator[tuple[Tensor, Tensor, Recover]]:
    """Each parameter that can be let go, with its FP32 form and the way to get it back."""
    spare = _spare_weights(regions)
    for tensor in {id(t): t for module in fast.modules() for t in own_tensors(module).values()}.values():
        wide = getattr(tensor, ORIGINAL, (None, tensor))[1]
        if wide is not None and wide.is_cpu and (recover := spare.get(address(wide))):
            yield tensor, wide, recover


def _stored(regions: Regions) -> list[Tensor]:
    parts = trees.parts([list(region.store.values()) for region in regions.attached])
    return [part for part in parts if isinstance(part, Tensor)]


def give_back(fast: nn.Module, regions: Regions, lent: dict[int | None, Tensor]) -> None:
    """Afterwards `fast` refers to none of the memory in `lent`, which are the user's parameters by address."""
    holders = _stored(regions)
    for tensor, wide, recover in list(spare_parameters(fast, regions)):
        if (place := address(wide)) in lent:
            Hollow.adopt(tensor, recover, lent[place])
    regions.forget_weights()
    holders += [
        part for m in fast.modules() for part in trees.parts(_contents(m)) if isinstance(part, Tensor)
    ]
    copies: dict[int | None, Tensor] = {}
    with _torch.plain_dispatch(), torch.inference_mode(False):
        for tensor in holders:
            if (place := address(tensor)) in lent:
                if place not in copies:
                    copies[place] = fp32_value(lent[place]).clone()
                tensor.data = copies[place].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _contents(module: nn.Module) -> list[Any]:
    """A module's tensors, with the converted copies that they keep, and its other attributes."""
    tensors = list(own_tensors(module).values())
    return [*tensors, *(vars(tensor) for tensor in tensors), state_of(module)]
