"""What a session and its worker send to each other."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from bf16lab.tasks import Task
from bf16lab.tasks.evaluator import Evaluator, Placement
from bf16lab.workloads import Workload


@dataclass(frozen=True)
class Load:
    """Replace the loaded workload with the one in the next message. Any other request runs on that workload."""

    task: Task
    device: str | torch.device | None
    placement: Placement

    def evaluator(self, workload: Workload) -> Evaluator:
        return self.task.evaluator(workload, self.device, self.placement, self.task.phases)


class Status(Enum):
    OK = auto()
    FAILED = auto()
    CANCELLED = auto()
    TOO_LARGE = auto()
    #: The worker could not unpickle what it was sent.
    UNREADABLE = auto()
    #: The GPU can run nothing more in that process.
    DEVICE_LOST = auto()


@dataclass(frozen=True)
class Reply:
    status: Status
    #: The request's result or, with `TOO_LARGE`, the batch that would fit.
    value: Any = None
    #: What went wrong, in one line and in full.
    message: str = ""
    traceback: str = ""
