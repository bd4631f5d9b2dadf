"""Messages between this process and its own worker. Tensors cross as raw bytes, outside the pickle."""

import copyreg
import ctypes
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

from bf16lab.core import trees


@dataclass(frozen=True)
class Pickled:
    """A pickled value. Each buffer is a tensor of bytes or a view of an array, and shares the original's memory."""

    head: bytes
    buffers: list[Any]

    def digest(self) -> str:
        """A hash that changes when anything in the value does: a weight, an attribute, a notebook's code."""
        digest = xxhash.xxh3_128(self.head)
        for buffer in self.buffers:
            digest.update(memory_of(buffer))
        return digest.hexdigest()

    def open(self) -> Any:
        return pickle.loads(self.head, buffers=self.buffers)


def memory_of(buffer: Any) -> memoryview:
    """A buffer's bytes, for use at once.

    `Tensor.numpy` would make a copy-on-write tensor copy itself, and pin the storage of any other.
    """
    if not isinstance(buffer, Tensor):
        return memoryview(buffer)
    address = getattr(buffer, "const_data_ptr", buffer.data_ptr)()
    memory: Any = (ctypes.c_ubyte * buffer.numel()).from_address(address)
    memory.owner = buffer
    return memoryview(memory).cast("B")


def _tensor(raw: Any, dtype: torch.dtype, shape: list[int], order: list[int], device: str) -> Tensor:
    stored = torch.as_tensor(raw, device="cpu").view(dtype).view(shape)
    return stored.permute([order.index(dim) for dim in range(len(order))]).detach().to(device)


def _parameter(tensor: Tensor, trainable: bool) -> Tensor:
    return nn.Parameter(tensor, requires_grad=trainable)


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _set_module_state(module: nn.Module, state: tuple[Any, dict[str, Any]]) -> None:
    module.__setstate__(state[0])
    for name, value in state[1].items():
        object.__setattr__(module, name, value)


def _set_class_state(kind: type, state: tuple[Any, Any, list[str]]) -> None:
    """cloudpickle reuses a class that it has made before, which still has the attributes deleted since."""
    set_state, attributes, names = state
    set_state(kind, attributes)
    for name in [name for name in vars(kind) if name not in names and not name.startswith("__")]:
        delattr(kind, name)


class _Placeholder(bytearray):
    """Takes a tensor's place among pickle's buffers."""

    tensor: Tensor


class Pickler(cloudpickle.Pickler):
    """Packs one value."""

    def __init__(self) -> None:
        head, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        super().__init__(head, protocol=5, buffer_callback=buffers.append)
        self.head, self.buffers = head, buffers

    def pack(self, value: Any, by_value: Sequence[ModuleType] = ()) -> Pickled:
        """The classes and functions of the modules in `by_value` are sent whole, and not by name."""
        with ExitStack() as undo:
            for module in by_value:
                if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    undo.callback(cloudpickle.unregister_pickle_by_value, module)
            self.dump(value)
        sources = [(memoryview(buffer).obj, buffer) for buffer in self.buffers]
        buffers = [own.tensor if isinstance(own, _Placeholder) else buffer.raw() for own, buffer in sources]
        return Pickled(self.head.getvalue(), buffers)

    def reducer_override(self, value: Any) -> Any:
        plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
        if plain and value.numel() and not (value.is_quantized or value.is_meta or value.is_nested):
            attributes = vars(value) or None, None, None, _set_attributes
            if isinstance(value, nn.Parameter):
                return _parameter, (value.detach(), value.requires_grad), *attributes
            placeholder = _Placeholder()
            placeholder.tensor, order = trees.stored_bytes(value.resolve_neg())
            shape = [value.shape[dim] for dim in order]
            arguments = pickle.PickleBuffer(placeholder), value.dtype, shape, order, str(value.device)
            return _tensor, arguments, *attributes
        if isinstance(value, nn.Module):
            blank = copyreg.__newobj__, (type(value),)  # type: ignore[attr-defined]
            if is_parametrized(value):  # These refuse to be pickled.
                return *blank, vars(value)
            if isinstance(state := object.__getstate__(value), tuple):  # `nn.Module` leaves out slots.
                return *blank, (value.__getstate__(), state[1]), None, None, _set_module_state
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            make, arguments, state, *_, set_state = reduced
            state[0].pop(
                "__slotnames__", None
            )  # Pickling an instance adds it, which would change the digest.
            names = [name for name in vars(value) if not name.startswith("__")]
            return make, arguments, (set_state, state, names), None, None, _set_class_state
        return reduced


def pack(value: Any) -> Pickled:
    return Pickler().pack(value)


def content_digest(value: Any) -> str:
    """A digest of the tensors and plain values inside `value`, which is the same in every process."""
    digest = xxhash.xxh3_128()
    for part in trees.parts(value):
        if isinstance(part, Tensor) and part.layout == torch.strided and not is_lazy(part):
            digest.update(memory_of(trees.stored_bytes(part)[0]))
        elif isinstance(part, np.ndarray) and not part.dtype.hasobject:
            digest.update(part.tobytes())
        elif isinstance(part, (str, int, float)):
            digest.update(repr(part).encode())
    return digest.hexdigest()


#: What comes before each part of a message: its size, and whether it is a tensor.
_PART = struct.Struct("<Q?")
_COUNT = struct.Struct("<Q")


def write(stream: IO[bytes], pickled: Pickled) -> None:
    stream.write(_COUNT.pack(1 + len(pickled.buffers)))
    for part in (pickled.head, *pickled.buffers):
        memory = memory_of(part)
        stream.write(_PART.pack(memory.nbytes, isinstance(part, Tensor)))
        stream.write(memory)
    stream.flush()


def read(stream: Any) -> Pickled:
    """Read one message from a stream. Raises EOFError once the other side has gone."""

    def take(size: int, is_tensor: bool = False) -> Any:
        # A tensor is read straight into storage of torch's own, which is aligned and can be shared copy-on-write.
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu") if is_tensor else bytearray(size)
        if stream.readinto(memory_of(buffer)) != size:
            raise EOFError
        return buffer

    (count,) = _COUNT.unpack(take(_COUNT.size))
    head, *buffers = (take(*_PART.unpack(take(_PART.size))) for _ in range(count))
    return Pickled(bytes(head), buffers)
