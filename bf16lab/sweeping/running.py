"""Plan the comparisons of a sweep, and run them."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from bf16lab.comparison import compare
from bf16lab.messages import require_count
from bf16lab.progress import Progress, reporting
from bf16lab.recipe import BEST_BF16, TRAINING_BF16, Recipe, as_recipes
from bf16lab.runner import TrialError
from bf16lab.sweeping.result import Point, Sweep, in_fp32
from bf16lab.turns import CancelledError
from bf16lab.workloads import Workload, load_workload
from bf16lab.workloads.catalog import default_batch


def default_batches(batch: int) -> list[int]:
    """Powers of four, up to 16 times the workload's own batch."""
    return [size for size in (1, 4, 16, 64, 256, 1024) if size <= 16 * batch]


def sweep(
    workload: Workload | str,
    recipes: Iterable[Recipe] | Recipe | None = None,
    *,
    batches: Iterable[int] | None = None,
    progress: Progress | bool = True,
    cancel: threading.Event | None = None,
    on_update: Callable[[Sweep], None] | None = None,
    **options: Any,
) -> Sweep:
    """`compare` at each batch size, to see where a precision starts to pay. `options` go to `compare`.

    Each recipe is measured beside its FP32 form. The default is the fastest BF16 recipe for the task.
    """
    best = TRAINING_BF16 if options.get("task") == "training" else BEST_BF16
    given = as_recipes(best if recipes is None else recipes)
    chosen = list(dict.fromkeys(r for recipe in given for r in (in_fp32(recipe), recipe) if r != Recipe()))
    own = default_batch(workload) if isinstance(workload, str) else workload.batch_size
    sizes = list(dict.fromkeys(default_batches(own) if batches is None else batches))
    if not sizes:
        raise ValueError("batches is empty. Give sizes such as [1, 8, 64].")
    for size in sizes:
        require_count("Each of batches", size)
    if isinstance(workload, str):
        workload = load_workload(workload, batch=max(sizes), batches=1)
    options = {"tables": (), "time_limit": 4.0, **options}
    result, cancel = Sweep(workload.name, chosen, []), cancel or threading.Event()
    with reporting(progress) as report:

        def show(index: int, done: float, text: str) -> None:
            report((index + done) / len(sizes), f"batch {sizes[index]}: {text}")

        for index, size in enumerate(sizes):
            try:
                resized = workload.with_batch(size)
                point = Point(
                    size, compare(resized, chosen, progress=partial(show, index), cancel=cancel, **options)
                )
            except TrialError as error:
                point = Point(size, problem=str(error))
            except CancelledError:
                break
            if cancel.is_set():
                break
            result = replace(result, points=[*result.points, point])
            if on_update is not None:
                on_update(result)
    return result
