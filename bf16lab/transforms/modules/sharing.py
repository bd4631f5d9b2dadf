"""Tensors that share memory until one of them is written, and what that tells of writes.

PyTorch's version counter misses writes through `.data`, NumPy or the storage. Copy-on-write misses none: every
route asks the storage for a writable address, and shared storage then moves to a new one.
"""

import ctypes
from operator import attrgetter

import torch
from torch import Tensor, nn

from bf16lab.core import _torch
from bf16lab.core.locks import ForkSafeLock

#: Set on a storage that may be shared. It has an allocator, even after NumPy has marked it as not resizable.
_SHAREABLE = "_bf16lab_shareable"
_LARGE_BYTES = 1 << 18
_SHARING = ForkSafeLock()
_memcmp = ctypes.PyDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
_shape = attrgetter("shape")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def shared_copy(tensor: Tensor) -> Tensor | None:
    """A copy-on-write copy of a dense tensor.

    None where writes could get past the storage: memory that torch did not allocate, that other processes
    share, or of which a NumPy array is alive. None also for a buffer of the user's or a small one, which code may
    well resize: PyTorch fails to resize shared memory.
    """
    with _SHARING, _torch.plain_functions(), torch.inference_mode(False):
        storage = tensor.untyped_storage()
        if not (isinstance(tensor, nn.Parameter) or hasattr(storage, _SHAREABLE)):
            return None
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
        if copy is None:
            copy = tensor.detach().clone()
            if _torch.is_dense(copy) and copy.nbytes >= _LARGE_BYTES:
                setattr(copy.untyped_storage(), _SHAREABLE, True)
        return copy


def disposable(tensor: Tensor) -> Tensor:
    """The tensor for an operator that asks to write to it and does not, which would end the sharing."""
    copy = shared_copy(tensor)
    return tensor if copy is None else copy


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
        #: For those that are one block of the CPU's memory: the copy's address, and the size.
        self.spans: dict[int, tuple[int, int]] = {}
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
        self.spans.pop(index, None)
        if copy is None and tensor.is_cpu and tensor.is_contiguous() and self.copies[index].is_contiguous():
            self.spans[index] = _torch.read_address(self.copies[index]), tensor.nbytes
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
        if (
            unmoved
            and not self.versioned
            and not (self.unshared and any(map(self._may_differ, [*self.unshared])))
        ):
            return False
        return bool(self.written())

    def _may_differ(self, index: int) -> bool:
        """For a tensor that is where it was and shares no memory with its copy: whether its bytes may have changed."""
        span = self.spans.get(index)
        return span is None or _memcmp(self.addresses[index], *span) != 0

    def is_unmoved(self, index: int) -> bool:
        """Whether one tensor is surely unchanged."""
        tensor = self.tensors[index]
        return (
            _torch.read_address(tensor) == self.addresses[index]
            and tensor.shape == self.shapes[index]
            and tensor.stride() == self.strides[index]
            and not (index in self.unshared and self._may_differ(index))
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
