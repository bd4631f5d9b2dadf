"""The edge of an optimized model: what makes it look like the original from outside."""

import functools
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from bf16lab.core import _torch, trees
from bf16lab.core.allocation import converted
from bf16lab.core.modes import Autocast, Float32Math
from bf16lab.core.openmp import FullTeams
from bf16lab.transforms.eager.conversion import Plan, with_full_inputs
from bf16lab.transforms.eager.converted_weights import THIS_THREAD, write_back
from bf16lab.transforms.eager.layout import ContiguousViews, is_view_error
from bf16lab.transforms.eager.promotion import MixedDtypes, is_dtype_error
from bf16lab.transforms.modules.casting import Forward, with_cast_inputs
from bf16lab.transforms.modules.installing import Wrapper, current_forward, own_attributes
from bf16lab.transforms.report import Optimization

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


class Habits(NamedTuple):
    """What the example showed of a model that its calls must allow for."""

    #: Its code may fail on a dtype or layout where the call cannot simply be made again.
    lenient: bool = False
    needs_grad: bool = False


class _Inside(threading.local):
    now = False


class Boundary:
    """Sets the recipe's modes on the way in, and restores the outputs' dtypes and layout on the way out."""

    def __init__(self, plan: Plan, native: torch.dtype, report: Optimization, habits: Habits) -> None:
        self.plan, self.native, self.report, self.needs_grad = plan, native, report, habits.needs_grad
        self.inside = _Inside()
        #: Whether eager code runs under modes that mend a mix of dtypes and a view of channels-last.
        self.lenient = habits.lenient and (plan.low is not None or plan.channels_last)

    def call(self, forward: Forward, forms: dict[str, OutputForm], args: Any, kwargs: dict[str, Any]) -> Any:
        if _torch.under_derivative_transform():
            raise RuntimeError(INFERENCE_ONLY)
        plan, device = self.plan, self.plan.device.type
        given = trees.call_parts(args, kwargs)
        forward = with_full_inputs(forward, plan)
        if self.native != torch.float32:
            forward = with_cast_inputs(forward, self.native, torch.float32)
        wants_grad, outer = torch.is_grad_enabled(), THIS_THREAD.handed_out
        self.inside.now = True
        handed_out: list[Any] = []
        THIS_THREAD.handed_out = handed_out
        try:
            with torch.set_grad_enabled(wants_grad and self.needs_grad), FullTeams():
                with Float32Math(device, plan.recipe.precision == "tf32"), Autocast(device, plan.autocast):
                    output = self._run(forward, args, kwargs, given)
                output = self._restore(output, forms, set(map(id, given)))
        finally:
            self.inside.now, THIS_THREAD.handed_out = False, outer
            for copy in handed_out:
                write_back(copy)
        if wants_grad and not self.needs_grad:
            live = [part for part in given if isinstance(part, Tensor) and part.requires_grad]
            if live:
                tie: Any = _NoBackward.apply
                return trees.map_tensors(lambda t: tie(t, *live), output, enter=_is_new(set(map(id, given))))
        return output

    def _run(self, forward: Forward, args: Any, kwargs: dict[str, Any], given: list[Any]) -> Any:
        if self.lenient:
            with MixedDtypes(), ContiguousViews():
                return forward(*args, **kwargs)
        try:
            return forward(*args, **kwargs)
        except RuntimeError as error:
            relaid = self.plan.channels_last and is_view_error(error)
            if not relaid and not (self.plan.low is not None and is_dtype_error(error)):
                raise
            self.lenient = True
            # An object such as a cache may have been updated already.
            if not all(
                isinstance(part, (Tensor, *trees.PLAIN)) or trees.is_container(part) for part in given
            ):
                raise
        if relaid:
            self.report.note(
                "The model leaves channels_last where it calls .view(); .reshape() would be cheaper."
            )
        try:
            return self._run(forward, args, kwargs, given)
        except RuntimeError:
            self.lenient = False  # The fault was the caller's, such as an input of the wrong dtype.
            raise

    def _restore(self, output: Any, forms: dict[str, OutputForm], given: set[int]) -> Any:
        def restore(name: str, tensor: Tensor) -> Tensor:
            form = forms.get(name)
            if tensor.dtype in (self.plan.low, torch.float32):
                dtype = form.dtype if form and form.dtype.is_floating_point else self.native
                tensor = tensor if tensor.dtype == dtype else converted(tensor, dtype)
            if form.contiguous if form else self.plan.channels_last and tensor.layout == torch.strided:
                tensor = tensor.contiguous()
            return tensor

        return trees.map_named(restore, output, enter=_is_new(given))


def _is_new(given: set[int]) -> Callable[[Any], bool]:
    """An object that came in, such as a cache, goes out as the same object."""
    return lambda part: id(part) not in given or type(part) is tuple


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


class InferenceEntry(Entry):
    def __init__(self, module: nn.Module, boundary: Boundary, forms: dict[str, OutputForm]) -> None:
        super().__init__(module)
        self.boundary, self.forms = boundary, forms
        #: Sees each call from outside first, while the example has left the model's accuracy in doubt.
        self.check: Callable[[trees.Call], None] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Under the caller's `torch.compile`, it runs as it is.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if self.boundary.inside.now:
            return self.inner(*args, **kwargs)
        if (check := self.check) is not None:
            check((args, kwargs))
        return self.boundary.call(self.inner, self.forms, args, kwargs)
