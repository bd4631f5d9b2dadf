"""Let operators that insist on one dtype accept the mix of FP32 and 16 bits that autocast leaves behind."""

from typing import Any

import torch
from torch import Tensor

from bf16lab.core import _torch

_LOW = (torch.bfloat16, torch.float16)
_FLOATS = (torch.float32, *_LOW)
_WORDS = ("dtype", "type", "bfloat16", "half")

#: Operators that put one tensor's values into another, and refuse to convert them.
WRITE_NAMES = (
    *("index_add", "index_copy", "index_put", "index_reduce", "masked_scatter", "put"),
    *("scatter", "scatter_add", "scatter_reduce", "lerp"),
)
_IN_PLACE_WRITES = {Tensor.__setitem__, *(getattr(Tensor, f"{name}_") for name in WRITE_NAMES)}
WRITES = {*_IN_PLACE_WRITES, *(getattr(owner, name) for owner in (torch, Tensor) for name in WRITE_NAMES)}
_PUTS = {getattr(owner, name) for owner in (torch, Tensor) for name in ("index_put", "put")}
_PUTS |= {Tensor.index_put_, Tensor.put_}
#: A sum of no more terms than this loses about 1% in BF16.
_FEW_TERMS = 32


def is_dtype_error(error: BaseException) -> bool:
    """Whether an operator may have refused its arguments for their dtypes. PyTorch has no class for that."""
    # A number that does not fit 16 bits is a finding, which must not be hidden.
    refusal = isinstance(error, (RuntimeError, ValueError)) and "overflow" not in str(error)
    return refusal and any(word in str(error).lower() for word in _WORDS)


def tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among an operator's arguments, also those in lists."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value, {})
    return found


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What an operator writes to: a tensor, a list of them, or None."""
    if func in _IN_PLACE_WRITES:
        return args[0]
    if func in WRITES:
        return kwargs.get("out")
    name = getattr(func, "__name__", "").partition(".")[0]
    in_place = name.endswith("_") and not name.endswith("__")
    return args[0] if in_place and args else kwargs.get("out")


def call_in_one_dtype(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator in the dtype of the tensor that it writes to, and otherwise in FP32."""
    targets = tensors_in([written_by(func, args, kwargs)], {})
    dtype = targets[0].dtype if targets and targets[0].dtype in _FLOATS else torch.float32

    def promoted(tensor: Tensor) -> Tensor:
        # A write to a converted copy would be lost.
        convertible = tensor.dtype in _FLOATS and not any(tensor is target for target in targets)
        return tensor.to(dtype) if convertible else tensor

    args, kwargs = _torch.traceable_map(promoted, (args, kwargs))
    with torch.autocast(tensors_in(args, kwargs)[0].device.type, enabled=False):
        return func(*args, **kwargs)


def call_in_fp32(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `func` with autocast off and FP32 arguments. What it writes to one reaches the caller's tensor."""
    tensors = tensors_in(args, kwargs)
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):  # So that writes are counted.
        wide = {id(tensor): tensor.float() for tensor in tensors if tensor.dtype in _LOW}
    versions = {key: _torch.version(copy) for key, copy in wide.items()}
    args, kwargs = _torch.traceable_map(lambda tensor: wide.get(id(tensor), tensor), (args, kwargs))
    with torch.autocast(tensors[0].device.type if tensors else "cpu", enabled=False):
        result = func(*args, **kwargs)
    for tensor in tensors:
        if id(tensor) in wide and _torch.version(wide[id(tensor)]) != versions[id(tensor)]:
            tensor.copy_(wide[id(tensor)])
    return result


def refused_dtypes(error: BaseException, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an operator that raised this may work, and do the same, if it is called in one dtype."""
    name = getattr(func, "__name__", "")
    # A view of a converted copy would not be a view, and a backward may be half done.
    if name.startswith("view") or name in ("backward", "grad") or not is_dtype_error(error):
        return False
    return any(tensor.dtype in _LOW for tensor in tensors_in(args, kwargs))


def call_promoting(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator, in one dtype if it refuses 16 bits or a mix of float dtypes.

    That is the dtype of the tensor that it writes to, and otherwise FP32.
    """
    if func in _PUTS and args and args[0].dtype in _LOW and (args[3:] == (True,) or kwargs.get("accumulate")):
        # Unlike `index_add_`, these round after each term.
        total = call_in_one_dtype(func, (args[0].float(), *args[1:]), kwargs)
        return args[0].copy_(total) if func in _IN_PLACE_WRITES else total.to(args[0].dtype)
    # The common ones are converted beforehand, since torch.compile cannot catch an operator's error.
    if func in WRITES and len({t.dtype for t in tensors_in(args, kwargs) if t.dtype in _FLOATS}) > 1:
        return call_in_one_dtype(func, args, kwargs)
    try:
        return func(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        if not refused_dtypes(error, func, args, kwargs):
            raise
    return call_in_one_dtype(func, args, kwargs)


def indexed(tensor: Tensor, key: Any) -> Tensor:
    """`tensor[key]`, whose backward sums the gradients of repeated indices in FP32."""
    if tensor.dtype in _LOW and tensor.requires_grad and torch.is_grad_enabled():
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, Tensor) and part.dtype != torch.bool and part.numel() > _FEW_TERMS:
                return tensor.float()[key].to(tensor.dtype)
    return Tensor.__getitem__(tensor, key)
