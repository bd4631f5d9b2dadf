"""The constants of a program. Kernels read only copies, which all programs of one module share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from bf16lab.kernels.isa import InstructionSet
from bf16lab.kernels.kernel import Contraction
from bf16lab.kernels.memory import Pool
from bf16lab.kernels.packing import pack_weight, plan_panels
from bf16lab.kernels.views import DType, View
from bf16lab.transforms.graph.backends.generated.errors import UnsupportedError
from bf16lab.transforms.graph.backends.generated.program import DTYPES, TORCH_DTYPES, Buffer, Home, Named
from bf16lab.transforms.graph.nodes import evaluate, info, substituted


class Constants:
    def __init__(self, store: dict[Hashable, Any], buffers: dict[str, Buffer], isa: InstructionSet) -> None:
        self._store, self._buffers, self._isa = store, buffers, isa
        self._pool = Pool()
        self._keys: dict[Node, Hashable] = {}
        self._names: dict[Hashable, str] = {}
        self.values: dict[str, Any] = {}

    def key(self, node: Node) -> Hashable:
        """It spells out how the constant is computed, so that another graph of the module finds it again."""
        if node not in self._keys and info(node).weight is not None:
            self._keys[node] = info(node).name or object()
        elif node not in self._keys:
            spelled = repr(substituted(node, lambda source: f"source {node.all_input_nodes.index(source)}"))
            self._keys[node] = node.target, spelled, *map(self.key, node.all_input_nodes)
        return self._keys[node]

    def _named(self, key: Hashable, compute: Callable[[], Any]) -> str:
        key = "generated", key
        if key not in self._store:
            self._store[key] = compute()
        name = self._names.setdefault(key, f"constant_{len(self._names)}")
        self.values[name] = self._store[key]
        return name

    def _view(self, key: Hashable, compute: Callable[[], Tensor]) -> View:
        name = self._named(key, compute)
        tensor = self.values[name]
        self._buffers[name] = Buffer(
            Home.CONSTANT, DTYPES[tensor.dtype], tuple(tensor.shape), tensor.stride()
        )
        return self._buffers[name].whole(name)

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._pool.allocate(torch.Size(shape).numel() * dtype.itemsize).view(dtype).view(shape)

    def for_torch(self, node: Node, low: bool = False) -> Named:
        """The constant as it is, or in BF16. A weight stays shared with its model."""

        def compute() -> Any:
            value = evaluate(node, {})
            return value.bfloat16() if low and getattr(value, "dtype", None) == torch.float32 else value

        return Named(self._named(("as is", low, self.key(node)), compute))

    def copied(self, node: Node, low: bool = False) -> View:
        """A copy that kernels may read. What the constant only repeats is copied once."""
        value = evaluate(node, {})
        if not isinstance(value, Tensor) or value.dtype not in DTYPES or not value.numel():
            raise UnsupportedError
        if value.layout != torch.strided or not value.is_cpu:
            raise UnsupportedError
        dtype = torch.bfloat16 if low and value.dtype == torch.float32 else value.dtype
        distinct = value[tuple(slice(None if stride else 1) for stride in value.stride())]
        key = "copied", dtype, self.key(node)
        return self._view(key, lambda: self._empty(distinct.shape, dtype).copy_(distinct)).expanded(
            value.shape
        )

    def joined(self, tables: Sequence[Node], dtype: DType) -> View:
        """Embedding tables as one, written straight in `dtype` since they may be gigabytes."""

        def join() -> Tensor:
            parts = [evaluate(table, {}) for table in tables]
            whole = self._empty((sum(map(len, parts)), parts[0].shape[1]), TORCH_DTYPES[dtype])
            for piece, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
                piece.copy_(part)
            return whole

        return self._view(("joined", dtype, *map(self.key, tables)), join)

    def packed(self, node: Node, weight: Tensor, layer: Contraction, part: Hashable = None) -> View:
        """`weight` in the panels that `layer` reads. It is the constant `node`, or the `part` of it."""
        panels = plan_panels(self._isa, layer)

        def pack() -> Tensor:
            packed = self._pool.allocate(panels.size_in_bytes)
            pack_weight(weight, panels, packed)
            return packed.view(torch.int32)

        return self._view(("packed", panels, layer.groups, part, self.key(node)), pack)
