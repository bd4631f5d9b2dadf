"""The edge of a model that runs in a recipe: what makes it look like the original from outside."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from bf16lab.core import trees
from bf16lab.core.allocation import converted
from bf16lab.core.modes import Autocast, Float32Math
from bf16lab.core.openmp import FullTeams
from bf16lab.transforms.modules.casting import Forward
from bf16lab.transforms.modules.installing import Wrapper, current_forward, own_attributes

NOT_EXPORTABLE = "An optimized model cannot be traced, scripted or exported. Use the plain model."
_NOTHING = nullcontext()


class OutputForm(NamedTuple):
    """How the original returns one tensor."""

    dtype: torch.dtype
    contiguous: bool


def output_forms(output: Any) -> dict[str, OutputForm]:
    """The form of each tensor in an output, by path."""
    tensors = trees.named_tensors(output).items()
    return {name: OutputForm(t.dtype, t.layout == torch.strided and t.is_contiguous()) for name, t in tensors}


def made_by_the_call(given: list[Any]) -> Callable[[Any], bool]:
    """A test of which parts of an output may be replaced. One that came in, such as a cache, goes out as itself."""
    known = set(map(id, given))
    return lambda part: id(part) not in known or type(part) is tuple


@dataclass(frozen=True, kw_only=True)
class Boundary:
    """Sets torch's modes on the way into a call, and restores the outputs' dtypes and layout on the way out."""

    device_type: str
    autocast: torch.dtype | None
    #: Whether FP32 may round to TF32. None leaves that to the user's flags.
    tf32: bool | None
    #: The 16-bit dtype in which no output may leave, and the dtype that callers get in its place.
    low: torch.dtype | None
    native: torch.dtype = torch.float32
    #: Whether an output whose form is not known is made contiguous.
    contiguous: bool = False

    def call(
        self,
        forward: Forward,
        args: Any,
        kwargs: dict[str, Any],
        forms: Mapping[str, OutputForm] | None = None,
    ) -> Any:
        """Call `forward` inside the modes. `forms` says how the original returns each tensor, where known."""
        float32_math = _NOTHING if self.tf32 is None else Float32Math(self.device_type, self.tf32)
        with FullTeams(), float32_math, Autocast(self.device_type, self.autocast):
            output = forward(*args, **kwargs)
        return self.restored(output, args, kwargs, forms)

    def restored(
        self, output: Any, args: Any, kwargs: dict[str, Any], forms: Mapping[str, OutputForm] | None
    ) -> Any:
        """A call's output, with each tensor in the original's dtype and layout."""

        def restore(name: str, tensor: Tensor) -> Tensor:
            form = forms.get(name) if forms else None
            if tensor.dtype in (self.low, torch.float32):
                dtype = form.dtype if form and form.dtype.is_floating_point else self.native
                tensor = tensor if tensor.dtype == dtype else converted(tensor, dtype)
            if form.contiguous if form else self.contiguous and tensor.layout == torch.strided:
                tensor = tensor.contiguous()
            return tensor

        if isinstance(output, Tensor):
            return restore("", output)
        return trees.map_named(restore, output, enter=made_by_the_call(trees.call_parts(args, kwargs)))


class Entry(Wrapper):
    """A module's `forward`. Called from outside the model, it crosses the boundary first.

    Submodules have one too, so that a method like `generate`, which calls the encoder itself, gets the recipe.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.inner: Forward = current_forward(module)
        # Callers such as `generate` read the signature.
        self.__wrapped__ = own_attributes(module).get("forward") or MethodType(type(module).forward, module)
        self.__name__ = "forward"

    @property
    def __code__(self) -> NoReturn:
        """What `torch.export` asks of a forward first, as `torch.jit.script` does `__globals__`."""
        raise AttributeError(NOT_EXPORTABLE)

    __globals__ = __code__

    def __reduce__(self) -> Any:
        """A submodule that is copied or saved by itself gets its plain forward back."""
        if own := own_attributes(self.module).get("forward"):
            return functools.partial, (own,)
        return functools.partial, (type(self.module).forward, self.module)
