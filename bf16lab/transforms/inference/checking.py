"""Hold the default recipe to its budget on real calls, where the example exercised too little."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from bf16lab import metrics
from bf16lab.core import _torch, trees
from bf16lab.core.locks import ForkSafeLock
from bf16lab.core.modes import true_fp32
from bf16lab.core.trees import Call
from bf16lab.transforms.inference.entry import InferenceEntry
from bf16lab.transforms.modules.casting import cast_floats
from bf16lab.transforms.modules.coverage import Coverage
from bf16lab.transforms.modules.observe import leaving_no_trace, observe

#: How many calls are checked once an input begins to vary.
_CHECKED_CALLS = 3


class LateCheck:
    """Runs the first calls that exercise a model in FP32 too, before the model answers them."""

    def __init__(self, fast: nn.Module, coverage: Coverage, too_far: Callable[[float], None]) -> None:
        self.fast, self.coverage, self.too_far = fast, coverage, too_far
        self.entry: InferenceEntry = vars(fast)["forward"]
        self.lock, self.due = ForkSafeLock(), 0

    def __call__(self, call: Call) -> None:
        if _torch.under_function_transform():
            return
        with self.lock:
            if self.coverage.is_new(call):
                self.due = _CHECKED_CALLS
            if self.due and self.entry.calls.plan.budget is not None:
                self.due -= 1
                self._check(call)
            if self.entry.calls.plan.budget is None or (self.coverage.complete and not self.due):
                self.entry.check = None

    def _check(self, call: Call) -> None:
        entry, calls = self.entry, self.entry.calls
        plan, report = calls.plan, calls.report
        try:
            wide = cast_floats(call, calls.native, torch.float32)
            seen = observe(self.fast, wide, plan.device, root_hooks=False)
        except Exception:
            self.due += 1
            return  # The call itself will raise the same.
        counts = replace(report, fallbacks=report.fallbacks.copy())
        args, kwargs = trees.clone(call)
        try:
            with true_fp32(plan.device), torch.set_grad_enabled(seen.needs_grad):  # noqa: SIM117
                with leaving_no_trace(self.fast, seen):
                    output = calls.call(entry.inner, entry.forms, args, kwargs)
                    error = metrics.worst_error(seen.output, output, kwargs)
        except Exception:
            error = torch.inf
        report.graph_calls, report.fallbacks = counts.graph_calls, counts.fallbacks
        report.flops, report.fused_flops = counts.flops, counts.fused_flops
        if plan.budget is not None and not error <= plan.budget:
            self.too_far(error)
