"""Lay a linear's or a conv's weight out in the panels that the tile reads."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from bf16lab.kernels.isa import InstructionSet
from bf16lab.kernels.kernel import Contraction
from bf16lab.kernels.tile import STEP, Tile, choose_tile

#: A tap with at most this many steps is unrolled.
_FEW_STEPS = 8
#: Weights are converted in pieces of about this many bytes, which stay in the cache.
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Panels:
    """A packed weight is (panel, tap, step, column) words. A panel's columns are one tile's."""

    tile: Tile
    width: int
    #: Steps in one tap, with a half one counted.
    steps: int
    #: A panel stays within a group. Groups that are narrower than a vector share panels, and count as one.
    groups: int
    per_group: int

    @property
    def count(self) -> int:
        return self.groups * self.per_group

    @property
    def panel_bytes(self) -> int:
        return self.tile.taps * self.steps * self.width * STEP

    @property
    def size_in_bytes(self) -> int:
        return self.count * self.panel_bytes


def plan_panels(isa: InstructionSet, layer: Contraction) -> Panels:
    narrow = layer.groups > 1 and layer.columns == layer.groups * layer.depth
    narrow &= layer.depth < isa.lanes <= layer.columns and isa.lanes % layer.depth == 0
    groups = 1 if narrow else layer.groups
    columns = layer.columns // groups
    # A narrow panel loads as many channels as it has columns, so it must not be wider than the input.
    tile = choose_tile(isa, columns, layer.low, columns // isa.lanes if narrow else isa.tile_vectors)
    steps, odd = divmod(layer.depth, 2 if layer.low else 1)
    unrolled = narrow or steps * tile.vectors <= _FEW_STEPS
    tile = replace(
        tile,
        taps=layer.taps,
        steps=steps if unrolled else None,
        odd=bool(odd),
        group=layer.depth if narrow else 0,
    )
    width = tile.vectors * isa.lanes
    return Panels(tile, width, steps + odd, groups, -(-columns // width))


def pack_weight(weight: Tensor, panels: Panels, packed: Tensor) -> None:
    """Write `weight`, which is (columns, depth, taps...), into `packed`, which is `size_in_bytes` bytes."""
    width, dtype = panels.width, torch.bfloat16 if panels.tile.low else torch.float32
    by_group = weight.reshape(panels.groups, -1, weight.shape[1], panels.tile.taps).transpose(2, 3)
    target = packed.view(torch.int32).view(panels.groups, panels.per_group, -1, width)
    columns, piece = by_group.shape[1], max(1, _PIECE_BYTES // (panels.panel_bytes * panels.groups))
    whole = columns // width
    for first in range(0, whole, piece):
        last = min(first + piece, whole)
        _pack_columns(by_group[:, first * width : last * width], dtype, target[:, first:last])
    if whole < panels.per_group and panels.tile.group:
        # The last narrow panel overlaps the one before it, so that it reads no channel that is not there.
        _pack_columns(by_group[:, -width:], dtype, target[:, whole:])
    elif whole < panels.per_group:
        rest = F.pad(by_group[:, whole * width :], (0, 0, 0, 0, 0, -columns % width))
        _pack_columns(rest, dtype, target[:, whole:])


def _pack_columns(columns: Tensor, dtype: torch.dtype, target: Tensor) -> None:
    if dtype == torch.bfloat16 and columns.shape[-1] % 2:
        columns = F.pad(columns, (0, 1))
    dense = torch.empty(columns.shape, dtype=dtype, device="cpu").copy_(columns)
    groups, count, steps, width = target.shape
    target.copy_(dense.view(-1).view(torch.int32).view(groups, count, width, steps).transpose(2, 3))
