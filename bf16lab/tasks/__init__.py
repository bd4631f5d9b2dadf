"""What a study measures: inference or training. docs/architecture.md shows how to add another task."""

from bf16lab.core.messages import unknown
from bf16lab.tasks.inference import INFERENCE
from bf16lab.tasks.task import Task
from bf16lab.tasks.training import TRAINING

__all__ = ["INFERENCE", "TASKS", "TRAINING", "Task", "get_task"]

#: Every task. The first is the default.
TASKS: list[Task] = [
    INFERENCE,
    TRAINING,
]


def get_task(name: str) -> Task:
    """Find a task in `TASKS`.

    Args:
        name: As in `compare(task=name)`.

    Returns:
        The task. An unknown name raises ValueError, with the nearest one.
    """
    for task in TASKS:
        if task.name == name:
            return task
    raise unknown("task", name, [task.name for task in TASKS])
