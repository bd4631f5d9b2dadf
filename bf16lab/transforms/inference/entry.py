"""How a call from outside enters an optimized model."""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from bf16lab.core import _torch, trees
from bf16lab.core.modes import LOW_DTYPES
from bf16lab.transforms.eager.conversion import with_full_inputs
from bf16lab.transforms.eager.converted_weights import THIS_THREAD, write_back
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.inference.eager_calls import EagerCalls, kind_of_call
from bf16lab.transforms.inference.setup import Setup
from bf16lab.transforms.inference.state import stored_in_fp32
from bf16lab.transforms.modules.boundary import Boundary, Entry, OutputForm, made_by_the_call, output_forms
from bf16lab.transforms.modules.casting import Forward, with_cast_inputs
from bf16lab.transforms.modules.observe import observe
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

    def __init__(self, model: nn.Module, setup: Setup, report: Optimization) -> None:
        self.model, self.report = model, report
        self.native, self.needs_grad = setup.native, setup.needs_grad
        #: The dtypes that an FP32 model takes or returns only if it casts for itself.
        self.unusual_dtypes = set(LOW_DTYPES.values()) if self.native == torch.float32 else set()
        self.inside = _Inside()
        relaid = setup.plan.channels_last and not setup.plan.captured
        self.eager = EagerCalls(report, always=setup.has_effects, channels_last=relaid)
        #: The modules and containers in which a call may leave tensors.
        self.state: list[Any] = [model.get_submodule(path) for path in setup.stateful]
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

    def run_eagerly(self, forward: Forward, args: Any, kwargs: dict[str, Any], *, watch: bool = False) -> Any:
        """Call the model's own code. `watch` is for code that may have changed since its last call."""
        if self.plan.low is None and (self.plan.captured or not self.plan.channels_last):
            return forward(*args, **kwargs)
        return self.eager.run(forward, args, kwargs, watch=watch)

    def call(self, forward: Forward, forms: dict[str, OutputForm], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a module's forward from outside the model."""
        if _torch.under_derivative_transform():
            raise RuntimeError(INFERENCE_ONLY)
        forward = self._with_converted_inputs(forward)
        wants_grad, outer = torch.is_grad_enabled(), THIS_THREAD.handed_out
        handed_out: list[Any] = []
        read: dict[int, Tensor] = {}
        self.inside.now, THIS_THREAD.handed_out, self.eager.thread.differentiable = True, handed_out, read
        _torch.set_grad_enabled(wants_grad and self.needs_grad)
        try:
            if self.state and self.plan.low is not None and not self.plan.full:
                with stored_in_fp32(self.state, self.plan.low):
                    output = self.boundary.call(forward, args, kwargs, forms)
            else:
                output = self.boundary.call(forward, args, kwargs, forms)
        finally:
            _torch.set_grad_enabled(wants_grad)
            self.inside.now, THIS_THREAD.handed_out = False, outer
            for copy in handed_out:
                write_back(copy)
        if wants_grad and not self.needs_grad:
            return self._refusing_backward(output, trees.call_parts(args, kwargs), read)
        return output

    def _run_eagerly(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return self.run_eagerly(forward, args, kwargs)

    def _with_converted_inputs(self, forward: Forward) -> Forward:
        plan = self.plan
        if not isinstance(forward, Fused):
            forward = partial(self._run_eagerly, forward)
        forward = with_full_inputs(forward, plan)
        if self.native != torch.float32:
            forward = with_cast_inputs(forward, self.native, torch.float32)
        device = self.boundary.device_type
        # Under the caller's autocast the original takes 16-bit inputs.
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != plan.low:
            forward = with_cast_inputs(forward, torch.get_autocast_dtype(device), torch.float32)
        return forward

    def _refusing_backward(self, output: Any, given: list[Any], read: dict[int, Tensor]) -> Any:
        """The output, tied to each input and each tensor of a hook's that wants a gradient."""
        live = [part for part in given if isinstance(part, Tensor) and part.requires_grad]
        if read:
            weights = set(map(id, self.model.parameters()))
            live += [tensor for key, tensor in read.items() if key not in weights and _is_foreign(tensor)]
        if not live:
            return output
        tie: Any = _NoBackward.apply
        return trees.map_tensors(lambda t: tie(t, *live), output, enter=made_by_the_call(given))


def _is_foreign(tensor: Tensor) -> bool:
    """A view of a weight wants a gradient too, even under `no_grad`."""
    return _torch.view_base(tensor) is None and (tensor.is_leaf or tensor.grad_fn is not None)


class Fused:
    """The base of what runs a module as a graph. It runs the module's own code only through `run_eagerly`."""

    def answer_directly(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a call that needs none of the boundary's modes, or `NotImplemented`."""
        return NotImplemented


class InferenceEntry(Entry):
    """The `forward` of each module of an optimized model."""

    def __init__(self, module: nn.Module, calls: InferenceCalls, forms: dict[str, OutputForm]) -> None:
        super().__init__(module)
        self.calls, self.forms = calls, forms
        self.casts_outputs = any(form.dtype in calls.unusual_dtypes for form in forms.values())
        self.forms_by_kind: dict[Hashable, dict[str, OutputForm]] = {}
        #: Sees each call from outside first, while the example has left the model's accuracy in doubt.
        self.check: Callable[[trees.Call], None] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Under the caller's `torch.compile`, it runs as it is.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if self.calls.inside.now:
            return self.inner(*args, **kwargs)
        if (check := self.check) is not None:
            check((args, kwargs))
        inner, forms = self.inner, self.forms_for(args, kwargs)
        if isinstance(inner, Fused) and (output := inner.answer_directly(args, kwargs)) is not NotImplemented:
            return self.calls.boundary.restored(output, args, kwargs, forms)
        return self.calls.call(inner, forms, args, kwargs)

    def forms_for(self, args: Any, kwargs: dict[str, Any]) -> dict[str, OutputForm]:
        """How the original returns its tensors. A model that casts for itself is asked once for each kind of call."""
        calls = self.calls
        if not self.casts_outputs:
            for value in (*args, *kwargs.values()):
                if isinstance(value, Tensor) and value.dtype in calls.unusual_dtypes:
                    break
            else:
                return self.forms
        kind = kind_of_call(args, kwargs)
        if kind not in self.forms_by_kind:
            try:
                seen = observe(self.module, (args, kwargs), calls.plan.device, root_hooks=False)
                forms = output_forms(seen.output)
            except Exception:
                forms = self.forms  # The call itself will raise, unless it is under the caller's autocast.
            self.forms_by_kind[kind] = forms
        return self.forms_by_kind[kind]
