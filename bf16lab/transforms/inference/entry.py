"""How a call from outside enters an optimized model."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from bf16lab.core import _torch, trees
from bf16lab.transforms.eager.conversion import with_full_inputs
from bf16lab.transforms.eager.converted_weights import THIS_THREAD, write_back
from bf16lab.transforms.eager.layout import ContiguousViews, is_view_error
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.eager.promotion import MixedDtypes, is_dtype_error
from bf16lab.transforms.inference.setup import Setup
from bf16lab.transforms.modules.boundary import Boundary, Entry, OutputForm, made_by_the_call
from bf16lab.transforms.modules.casting import Forward, with_cast_inputs
from bf16lab.transforms.report import Optimization

INFERENCE_ONLY = "An optimized model is for inference only. Train the original model, then optimize it again."


class _NoBackward(torch.autograd.Function):
    """Ties an output to inputs that want gradients, so that backward fails where it would skip them."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(INFERENCE_ONLY)


class _Inside(threading.local):
    now = False


class InferenceCalls:
    """What all modules of one optimized model share: its plan, and the way in and out."""

    def __init__(self, setup: Setup, report: Optimization) -> None:
        self.native, self.needs_grad, self.report = setup.native, setup.needs_grad, report
        self.inside = _Inside()
        #: Whether eager code runs under modes that mend a mix of dtypes and a view of channels-last.
        self.lenient = setup.lenient and (setup.plan.low is not None or setup.plan.channels_last)
        self.follow(setup.plan)

    def follow(self, plan: Plan) -> None:
        """Run later calls by this plan."""
        self.plan = plan
        self.boundary = Boundary(
            device_type=plan.device.type,
            autocast=plan.autocast,
            tf32=plan.recipe.precision == "tf32",
            low=plan.low,
            native=self.native,
            contiguous=plan.channels_last,
        )

    def call(self, forward: Forward, forms: dict[str, OutputForm], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a module's forward from outside the model."""
        if _torch.under_derivative_transform():
            raise RuntimeError(INFERENCE_ONLY)
        forward = with_full_inputs(forward, self.plan)
        if self.native != torch.float32:
            forward = with_cast_inputs(forward, self.native, torch.float32)
        wants_grad, outer = torch.is_grad_enabled(), THIS_THREAD.handed_out
        handed_out: list[Any] = []
        self.inside.now, THIS_THREAD.handed_out = True, handed_out
        _torch.set_grad_enabled(wants_grad and self.needs_grad)
        try:
            output = self.boundary.call(partial(self._run, forward), args, kwargs, forms)
        finally:
            _torch.set_grad_enabled(wants_grad)
            self.inside.now, THIS_THREAD.handed_out = False, outer
            for copy in handed_out:
                write_back(copy)
        if wants_grad and not self.needs_grad:
            given = trees.call_parts(args, kwargs)
            if live := [part for part in given if isinstance(part, Tensor) and part.requires_grad]:
                tie: Any = _NoBackward.apply
                return trees.map_tensors(lambda t: tie(t, *live), output, enter=made_by_the_call(given))
        return output

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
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
            if not all(map(_is_data, trees.call_parts(args, kwargs))):
                raise
        if relaid:
            self.report.note(
                "The model leaves channels_last where it calls .view(); .reshape() would be cheaper."
            )
        try:
            return self._run(forward, *args, **kwargs)
        except RuntimeError:
            self.lenient = False  # The fault was the caller's, such as an input of the wrong dtype.
            raise


def _is_data(value: Any) -> bool:
    return isinstance(value, (Tensor, *trees.PLAIN)) or trees.is_container(value)


class InferenceEntry(Entry):
    """The `forward` of each module of an optimized model."""

    def __init__(self, module: nn.Module, calls: InferenceCalls, forms: dict[str, OutputForm]) -> None:
        super().__init__(module)
        self.calls, self.forms = calls, forms
        #: Sees each call from outside first, while the example has left the model's accuracy in doubt.
        self.check: Callable[[trees.Call], None] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Under the caller's `torch.compile`, it runs as it is.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if self.calls.inside.now:
            return self.inner(*args, **kwargs)
        if (check := self.check) is not None:
            check((args, kwargs))
        return self.calls.call(self.inner, self.forms, args, kwargs)
