"""Refuse a batch that cannot fit in memory, before it is run."""

import time
from dataclasses import replace

import torch
from torch import nn

from bf16lab.core import trees
from bf16lab.core.errors import TooLargeError
from bf16lab.core.modes import exact
from bf16lab.hardware.limits import require_room
from bf16lab.measure.memory import transient_bytes
from bf16lab.transforms.modules.copying import copy_module_tree
from bf16lab.workloads import Workload

#: A smaller batch is simply run.
_LEAST_BATCH = 8
_SECONDS = 2.0


def require_fit(
    workload: Workload, model: nn.Module, device: torch.device, *, training: bool, copies: int
) -> None:
    """Extrapolate from small batches. A refusal is confirmed on larger ones, while those are quick and fit."""
    batch, deadline = workload.batch_size, time.monotonic() + _SECONDS

    def peak(size: int) -> int:
        small = replace(workload, batches=()).with_batch(size)
        args, kwargs = trees.map_tensors(lambda t: t.to(device), trees.clone((small.args, small.kwargs)))
        with exact(device), torch.set_grad_enabled(training):
            copy = copy_module_tree(model).train(training)
            return transient_bytes(lambda: copy(*args, **kwargs), device)

    if batch < _LEAST_BATCH:
        return None
    try:
        size, peaks = 4, [peak(2), peak(4)]
        # Training holds the baseline's copy of the weights, the recipe's, and two sets of gradients.
        fixed = 4 * sum(weight.nbytes for weight in model.parameters()) if training else 0
        # Backward's tensors and the allocator's gaps about double what a forward keeps.
        copies *= 2 if training else 1
        while True:
            try:
                return require_room(batch, copies * (peaks[-1] - peaks[-2]) / (size / 2), fixed, device)
            except TooLargeError as refusal:
                if 2 * size > refusal.fits or time.monotonic() > deadline:
                    raise
            size *= 2
            peaks.append(peak(size))
    except TooLargeError:
        raise
    except Exception:
        return None  # The model takes only its own batch size, or its own run will show the error.
