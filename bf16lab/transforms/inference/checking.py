"""Hold the default recipe to its budget on real calls, where the example says too little."""

from dataclasses import replace

import torch

from bf16lab import metrics
from bf16lab.core import _torch, trees
from bf16lab.core.locks import ForkSafeLock
from bf16lab.core.modes import true_fp32
from bf16lab.core.trees import Call
from bf16lab.transforms.inference.entry import InferenceEntry
from bf16lab.transforms.inference.region import Regions
from bf16lab.transforms.modules.casting import cast_floats
from bf16lab.transforms.modules.coverage import Coverage
from bf16lab.transforms.modules.observe import leaving_no_trace, observe
from bf16lab.transforms.modules.sharing import TensorSnapshot

#: How many calls are checked once an input begins to vary.
_CHECKED_CALLS = 3


#: After this many changes of the weights in quick succession, only one in this many calls is checked.
_PATIENCE = 8


class LateCheck:
    """Runs the first calls that exercise a module in FP32 too, before the module answers them."""

    def __init__(
        self,
        entry: InferenceEntry,
        coverage: Coverage,
        regions: Regions,
        lock: ForkSafeLock,
        *,
        follows_weights: bool = False,
    ) -> None:
        """With `follows_weights`, the first call after each change of the weights is checked too."""
        self.entry, self.fast, self.coverage, self.regions, self.lock = (
            entry,
            entry.module,
            coverage,
            regions,
            lock,
        )
        self.weights = self._weights() if follows_weights else None
        self.due = self.changes = 0

    def _weights(self) -> TensorSnapshot:
        return TensorSnapshot(*self.fast.parameters())

    def __call__(self, call: Call) -> None:
        if _torch.under_function_transform():
            return
        with self.lock:
            if not self.coverage.complete and self.coverage.is_new(call):
                self.due = _CHECKED_CALLS
            if self.weights is not None and self._weights_changed(self.weights):
                self.due = max(self.due, 1)
            if self.due and self.regions.plan.budget is not None:
                self.due -= 1
                self._check(call)
            settled = self.coverage.complete and not self.due and self.weights is None
            if settled or self.regions.plan.budget is None:
                self.entry.check = None

    def _weights_changed(self, weights: TensorSnapshot) -> bool:
        if not weights.changed():
            self.changes = 0
            return False
        self.changes += 1
        if self.changes > _PATIENCE and self.changes % _PATIENCE:
            return False
        self.weights = self._weights()
        return True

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
            self.regions.turn_to_fp32(error)
