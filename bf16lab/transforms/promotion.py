"""Let operators that insist on one dtype accept the mix of FP32 and 16 bits that autocast leaves behind."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bf16lab import trees

_FLOATS = {torch.float32, torch.bfloat16, torch.float16}
_WORDS = ("dtype", "type", "bfloat16", "half")


def is_dtype_error(error: BaseException) -> bool:
    """Whether an operator may have refused its arguments for their dtypes. PyTorch has no class for that."""
    return isinstance(error, RuntimeError) and any(word in str(error).lower() for word in _WORDS)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensor that a function writes to, if any."""
    name = getattr(func, "__name__", "")
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return args[0] if in_place and args else kwargs.get("out")


class MixedDtypes(TorchFunctionMode):
    """Inside, a call such as `index_add_` that refuses a mix of float dtypes is made again with one dtype.

    That is the dtype of the tensor that it writes to, and otherwise FP32. Operators check dtypes before
    they write anything, so the second try is safe.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            dtypes = {tensor.dtype for tensor in trees.named_tensors((args, kwargs)).values()} & _FLOATS
            if len(dtypes) < 2 or not is_dtype_error(error):
                raise
        written = _written(func, args, kwargs)
        dtype = written.dtype if isinstance(written, Tensor) and written.dtype in _FLOATS else torch.float32

        def promoted(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.dtype in _FLOATS else tensor

        args, kwargs = trees.map_tensors(promoted, (args, kwargs))
        with torch.autocast(
            next(iter(trees.named_tensors((args, kwargs)).values())).device.type, enabled=False
        ):
            return func(*args, **kwargs)
