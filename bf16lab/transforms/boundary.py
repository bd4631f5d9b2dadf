"""The edge of an optimized model: what makes it look like the original from outside."""

import functools
import threading
from contextlib import nullcontext
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from bf16lab import trees
from bf16lab.allocation import converted
from bf16lab.modes import Autocast, Float32Math
from bf16lab.transforms.casting import Forward, with_cast_inputs
from bf16lab.transforms.eager import Plan, with_full_inputs
from bf16lab.transforms.layout import ContiguousViews, is_view_error
from bf16lab.transforms.report import Optimization
from bf16lab.transforms.twin import own_attributes

INFERENCE_ONLY = "An optimized model is for inference only. Train the original model, then optimize it again."
NOT_EXPORTABLE = "An optimized model cannot be traced, scripted or exported. Use the plain model."


class OutputForm(NamedTuple):
    dtype: torch.dtype
    contiguous: bool


def output_forms(output: Any) -> dict[str, OutputForm]:
    tensors = trees.named_tensors(output).items()
    return {name: OutputForm(t.dtype, t.layout == torch.strided and t.is_contiguous()) for name, t in tensors}


class _NoBackward(torch.autograd.Function):
    """Ties an output to inputs that want gradients, so that backward fails where it would skip them."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(INFERENCE_ONLY)


class Boundary:
    """Sets the recipe's modes on the way in, and restores the outputs' dtypes and layout on the way out."""

    def __init__(self, plan: Plan, native: torch.dtype, report: Optimization) -> None:
        self.plan, self.native, self.report = plan, native, report
        self.inside: set[int] = set()  # The threads that are in a call.
        self.contiguous_views = False

    def call(self, forward: Forward, forms: dict[str, OutputForm], args: Any, kwargs: dict[str, Any]) -> Any:
        device = self.plan.device.type
        given = list(trees.parts([*args, *kwargs.values()]))
        forward = with_full_inputs(forward, self.plan)
        if self.native != torch.float32:
            forward = with_cast_inputs(forward, self.native, torch.float32)
        thread = threading.get_ident()
        self.inside.add(thread)
        try:
            with torch.no_grad(), Float32Math(device, self.plan.recipe.precision == "tf32"):
                with Autocast(device, self.plan.autocast):
                    output = self._run(forward, args, kwargs)
                output = self._restore(output, forms, set(map(id, given)))
        finally:
            self.inside.discard(thread)
        if torch.is_grad_enabled() and (
            live := [t for t in given if isinstance(t, Tensor) and t.requires_grad]
        ):
            tie: Any = _NoBackward.apply
            return trees.map_tensors(lambda t: tie(t, *live), output, enter=trees.is_container)
        return output

    def _run(self, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        careful = self.contiguous_views
        try:
            with ContiguousViews() if careful else nullcontext():
                return forward(*args, **kwargs)
        except RuntimeError as error:
            if careful or not (self.plan.channels_last and is_view_error(error)):
                raise
        self.contiguous_views = True
        self.report.note(
            "The model leaves channels_last where it calls .view(); .reshape() would be cheaper."
        )
        return self._run(forward, args, kwargs)

    def _restore(self, output: Any, forms: dict[str, OutputForm], given: set[int]) -> Any:
        def restore(name: str, tensor: Tensor) -> Tensor:
            form = forms.get(name)
            if tensor.dtype in (self.plan.low, torch.float32):
                dtype = form.dtype if form and form.dtype.is_floating_point else self.native
                tensor = tensor if tensor.dtype == dtype else converted(tensor, dtype)
            if form.contiguous if form else self.plan.channels_last and tensor.layout == torch.strided:
                tensor = tensor.contiguous()
            return tensor

        # An object that came in, such as a cache, goes out as the same object.
        return trees.map_named(
            restore, output, enter=lambda part: id(part) not in given or type(part) is tuple
        )


class Entry:
    """A module's `forward`. Called from outside the model, it crosses the boundary first.

    Submodules have one too, so that a method like `generate`, which calls the encoder itself, gets the recipe.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.inner: Forward = module.forward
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
        return functools.partial, (type(self.module).forward, self.module)


class InferenceEntry(Entry):
    def __init__(self, module: nn.Module, boundary: Boundary, forms: dict[str, OutputForm]) -> None:
        super().__init__(module)
        self.boundary, self.forms = boundary, forms

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Under the caller's `torch.compile`, it runs as it is.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if threading.get_ident() in self.boundary.inside:
            return self.inner(*args, **kwargs)
        return self.boundary.call(self.inner, self.forms, args, kwargs)
