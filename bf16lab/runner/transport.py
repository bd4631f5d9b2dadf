"""Messages between this process and its own worker. Tensors cross as raw bytes, outside the pickle."""

import copyreg
import io
import pickle
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from bf16lab import trees


@dataclass(frozen=True)
class Parcel:
    """A pickled value. Its buffers are views of the tensors' own memory."""

    head: bytes
    buffers: list[Any]

    def digest(self) -> str:
        """Changes when anything in the value does: a weight, an attribute, the code of a notebook's class."""
        digest = xxhash.xxh3_128(self.head)
        for buffer in self.buffers:
            digest.update(buffer)
        return digest.hexdigest()

    def open(self) -> Any:
        return pickle.loads(self.head, buffers=self.buffers)


def _tensor(raw: Any, dtype: torch.dtype, shape: list[int], order: list[int], device: str) -> Tensor:
    stored = torch.from_numpy(raw).view(dtype).view(shape)
    return stored.permute([order.index(dim) for dim in range(len(order))]).detach().to(device)


def _parameter(tensor: Tensor, trainable: bool) -> Tensor:
    return nn.Parameter(tensor, requires_grad=trainable)


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
        if plain and value.numel() and not (value.is_quantized or value.is_meta or value.is_nested):
            attributes = vars(value) or None, None, None, _set_attributes
            if isinstance(value, nn.Parameter):
                return _parameter, (value.detach(), value.requires_grad), *attributes
            raw, order = trees.stored_bytes(value)
            shape = [value.shape[dim] for dim in order]
            return _tensor, (raw.numpy(), value.dtype, shape, order, str(value.device)), *attributes
        if isinstance(value, nn.Module) and is_parametrized(value):  # These refuse to be pickled.
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return super().reducer_override(value)


def pack(value: Any, by_value: Sequence[ModuleType] = ()) -> Parcel:
    """The classes and functions of the modules in `by_value` are sent whole, and not by name."""
    head, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    with ExitStack() as undo:
        for module in by_value:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(head, protocol=5, buffer_callback=buffers.append).dump(value)
    return Parcel(head.getvalue(), [buffer.raw() for buffer in buffers])


def content_digest(value: Any) -> str:
    """Of the tensors and plain values inside `value`. Unlike a parcel's digest, it is the same in every process."""
    digest = xxhash.xxh3_128()
    for part in trees.parts(value):
        if isinstance(part, Tensor) and part.layout == torch.strided and not is_lazy(part):
            digest.update(trees.stored_bytes(part)[0].numpy())  # type: ignore[arg-type]
        elif isinstance(part, (str, int, float)):
            digest.update(repr(part).encode())
    return digest.hexdigest()


def write(stream: IO[bytes], parcel: Parcel) -> None:
    parts = [parcel.head, *parcel.buffers]
    stream.write(struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)))
    for part in parts:
        stream.write(part)
    stream.flush()


def read(stream: Any) -> Parcel:
    """Raises EOFError once the other side has gone."""

    def take(size: int) -> Any:
        # Torch's allocator aligns the memory, as kernels expect of a weight.
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
        if stream.readinto(buffer) != size:
            raise EOFError
        return buffer

    sizes = take(8 * int(take(8).view(np.uint64)[0])).view(np.uint64)
    head, *buffers = (take(int(size)) for size in sizes)
    return Parcel(head.tobytes(), buffers)
