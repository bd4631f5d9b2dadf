"""One training step of a model on a batch, and how its gradients differ from FP32's."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn, optim

from bf16lab import metrics
from bf16lab.core import trees
from bf16lab.core.modes import exact, synchronize
from bf16lab.core.openmp import FullTeams
from bf16lab.workloads import Batch

PHASES = ("forward", "backward", "optimizer")


@contextmanager
def training_conditions(device: torch.device, seed: int = 0) -> Iterator[None]:
    with exact(device, seed), FullTeams(), torch.enable_grad():
        yield


@dataclass
class Stepping:
    model: nn.Module
    optimizer: optim.Optimizer
    loss: Callable[[Any, Any], Tensor]
    device: torch.device

    def forward(self, batch: Batch) -> tuple[Any, Tensor]:
        args, kwargs = trees.clone((batch.args, batch.kwargs))
        output = self.model(*args, **kwargs)
        return output, self.loss(output, batch.target)

    def update(self) -> None:
        self.optimizer.step()
        self.model.zero_grad()

    def timed(self, batch: Batch) -> list[float]:
        """Take a step, and return the milliseconds of each of `PHASES`. The loss counts as forward."""

        def now() -> float:
            synchronize(self.device)
            return time.perf_counter() * 1e3

        args, kwargs = trees.clone((batch.args, batch.kwargs))
        marks = [now()]
        loss = self.loss(self.model(*args, **kwargs), batch.target)
        marks.append(now())
        loss.backward()
        marks.append(now())
        self.update()
        return [end - start for start, end in pairwise([*marks, now()])]

    def gradients(self) -> dict[str, Tensor]:
        return {name: w.grad for name, w in self.model.named_parameters() if w.grad is not None}


def _aligned(reference: Tensor, actual: Tensor | None) -> tuple[Tensor, Tensor]:
    """Sparse gradients are compared on the rows that they touch, and never made dense."""
    if actual is None:
        actual = reference * 0
    if not (reference.is_sparse and actual.is_sparse):
        return reference.to_dense(), actual.to_dense()
    rows = torch.cat([reference.coalesce().indices()[0], actual.coalesce().indices()[0]]).unique()
    return reference.index_select(0, rows).to_dense(), actual.index_select(0, rows).to_dense()


def gradient_rows(reference: dict[str, Tensor], actual: dict[str, Tensor]) -> list[dict[str, Any]]:
    """The rows of `study.gradients`."""
    rows = []
    for name, gradient in reference.items():
        expected, found = _aligned(gradient, actual.get(name))
        module, _, parameter = name.rpartition(".")
        nonfinite = metrics.new_nonfinite(expected, found)
        rows.append(
            {
                "module": module,
                "parameter": parameter,
                "norm": float(expected.norm()),
                "distance": math.inf if nonfinite else float((found - expected).norm()),
                "nonzero": int(expected.count_nonzero()),
                "flushed": int(((found == 0) & (expected != 0)).count_nonzero()),
                "nonfinite": nonfinite,
            }
        )
    return rows


def total_error(rows: list[dict[str, Any]]) -> float:
    """The relative L2 error of these gradients as one vector."""
    distance, norm = (math.hypot(*(row[key] for row in rows)) for key in ("distance", "norm"))
    return distance / norm if norm else math.inf if distance else 0.0
