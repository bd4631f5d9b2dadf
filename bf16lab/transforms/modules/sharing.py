"""Tensors that share memory until one of them is written, and what that tells of writes.

PyTorch's version counter misses writes through `.data`, NumPy or the storage. Copy-on-write misses none: every
route asks the storage for a writable address, and shared storage then moves to a new one.
"""

from operator import attrgetter

import torch
from torch import Tensor

from bf16lab.core import _torch
from bf16lab.core.locks import ForkSafeLock

#: Set on a storage that is known to have an allocator, even after NumPy has marked it as not resizable.
_SHAREABLE = "_bf16lab_shareable"
_SHARING = ForkSafeLock()
_shape = attrgetter("shape")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def shared_copy(tensor: Tensor) -> Tensor | None:
    """A copy-on-write copy of a dense tensor.

    None where writes could get past the storage: memory that torch did not allocate, that other processes
    share, or of which a NumPy array is alive.
    """
    with _SHARING, _torch.plain_functions(), torch.inference_mode(False):
        storage = tensor.untyped_storage()
        if not storage.resizable() and (not hasattr(storage, _SHAREABLE) or _torch.is_aliased(tensor)):
            return None
        try:
            copy = _torch.lazy_clone(tensor.detach())
        except RuntimeError:
            return None
        setattr(storage, _SHAREABLE, True)
        setattr(copy.untyped_storage(), _SHAREABLE, True)
        return copy


def lazy_copy(tensor: Tensor) -> Tensor:
    """A plain, independent copy of a tensor. It takes no memory of its own where the storage can be shared."""
    with _torch.plain_functions(), torch.inference_mode(False):
        copy = shared_copy(tensor) if _torch.is_dense(tensor) else None
        return tensor.detach().clone() if copy is None else copy


def _same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    bits = _INTEGERS.get(first.itemsize, first.dtype)  # As integers, NaN equals itself.
    return torch.equal(first.detach().resolve_conj().view(bits), second.resolve_conj().view(bits))


class TensorSnapshot:
    """The values of some tensors at one moment. It tells in a fraction of a microsecond each that none changed."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors: list[Tensor] = []
        self.copies: list[Tensor] = []
        self.addresses: list[int] = []
        self.shapes: list[torch.Size] = []
        self.strides: list[tuple[int, ...]] = []
        #: The indices of those that cannot share memory with their copy. They are compared value by value.
        self.unshared: set[int] = set()
        #: Tensors with no dense memory, such as sparse ones, each with its version and a copy.
        self.versioned: list[tuple[Tensor, int, Tensor]] = []
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        with _torch.plain_functions():
            if _torch.is_dense(tensor):
                self.tensors.append(tensor)
                self._remember(len(self.tensors) - 1)
            elif not (tensor.is_inference() or torch.nn.parameter.is_lazy(tensor)):
                self.versioned.append((tensor, _torch.version(tensor), lazy_copy(tensor)))

    def _remember(self, index: int) -> None:
        tensor, entry = self.tensors[index], slice(index, index + 1)
        copy = shared_copy(tensor)
        if copy is not None:
            self.unshared.discard(index)
            self.copies[entry] = [copy]
        elif index not in self.unshared:
            self.unshared.add(index)
            self.copies[entry] = [tensor.detach().clone()]
        self.addresses[entry] = [_torch.read_address(tensor)]
        self.shapes[entry], self.strides[entry] = [tensor.shape], [tensor.stride()]

    def changed(self) -> bool:
        tensors = self.tensors
        with _torch.plain_functions():
            unmoved = (
                [*map(_torch.read_address, tensors)] == self.addresses
                and [*map(_shape, tensors)] == self.shapes
                and [*map(Tensor.stride, tensors)] == self.strides
            )
        if unmoved and not self.unshared and not self.versioned:
            return False
        return bool(self.written())

    def is_unmoved(self, index: int) -> bool:
        """Whether one tensor is surely unchanged, as it still shares its memory with its copy."""
        tensor = self.tensors[index]
        return (
            _torch.read_address(tensor) == self.addresses[index]
            and tensor.shape == self.shapes[index]
            and tensor.stride() == self.strides[index]
            and index not in self.unshared
        )

    def written(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor whose values have changed, with its earlier values."""
        with _SHARING, _torch.plain_functions():
            found = [(t, copy) for t, version, copy in self.versioned if _torch.version(t) != version]
            for index, (tensor, copy) in enumerate(zip(self.tensors, self.copies, strict=True)):
                if self.is_unmoved(index):
                    continue
                # Some readers, such as `torch.save`, ask for a writable address too.
                if _same_bits(tensor, copy):
                    self._remember(index)
                else:
                    found.append((tensor, copy))
        return found

    def restore(self) -> None:
        """Give each tensor its earlier values back."""
        with _torch.plain_functions(), torch.inference_mode(False), torch.no_grad():
            for tensor, copy in self.written():
                if (tensor.shape, tensor.dtype, tensor.layout) == (copy.shape, copy.dtype, torch.strided):
                    tensor.data.copy_(copy)
                else:
                    tensor.data = copy.clone()
