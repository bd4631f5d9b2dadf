"""Plan the comparisons of a sweep, and run those that a saved one lacks."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bf16lab.core import trees
from bf16lab.core.errors import CancelledError, TooLargeError, TrialError
from bf16lab.core.messages import explain, listing, require_count
from bf16lab.core.progress import Progress, reporting
from bf16lab.core.recipe import Recipe, as_recipes
from bf16lab.experiments import executors
from bf16lab.experiments.job import Job
from bf16lab.experiments.study import Study
from bf16lab.experiments.sweeping.result import Point, Setting, Sweep, in_fp32
from bf16lab.hardware.topology import Topology
from bf16lab.runner import Settings, require_workload, transport
from bf16lab.tasks import get_task
from bf16lab.workloads import Workload, load_workload
from bf16lab.workloads.catalog import default_batch

Outcomes = Iterator[tuple[Setting, str, Study | Exception]]


def default_batches(batch: int) -> list[int]:
    """Powers of four, up to 16 times the workload's own batch."""
    return [size for size in (1, 4, 16, 64, 256, 1024) if size <= 16 * batch]


def sweep(
    workload: Workload | str,
    recipes: Iterable[Recipe] | Recipe | None = None,
    *,
    batches: Iterable[int] | int | None = None,
    instances: Iterable[int] | int | str | None = None,
    hosts: Iterable[str] | None = None,
    executor: Any = None,
    save: str | os.PathLike[str] | None = None,
    progress: Progress | bool = True,
    cancel: threading.Event | None = None,
    on_update: Callable[[Sweep], None] | None = None,
    **options: Any,
) -> Sweep:
    """Repeat `compare` over batch sizes, numbers of instances, or the hosts of a Dask cluster.

    Args:
        workload: A `Workload`, or a name for `load_workload`.
        recipes: One recipe or several, each measured beside its FP32 form. By default, the task's best BF16 recipe.
        batches: The batch sizes. With no `instances` or `hosts` the default is powers of four, else the workload's
            own.
        instances: The numbers of instances, or "all" for each even split of this machine's cores.
        hosts: The hosts of the Dask cluster to run on.
        executor: A `concurrent.futures.Executor` or a Dask client, which runs the comparisons.
        save: A file that is written after each point. A sweep that finds it there resumes.
        progress: Whether to show a bar, or a function of the share that is done and of what is running.
        cancel: Set it from another thread to stop early and keep what is finished.
        on_update: Called with the sweep so far after each point.
        **options: Passed to `compare`.

    Returns:
        The sweep, with a study for each combination, or the reason that there is none.
    """
    best = get_task(options.get("task", Settings.task)).best_bf16
    given = as_recipes(best if recipes is None else recipes)
    chosen = list(dict.fromkeys(r for recipe in given for r in (in_fp32(recipe), recipe) if r != Recipe()))
    own = default_batch(workload) if isinstance(workload, str) else require_workload(workload).batch_size
    if batches is None:
        batches = default_batches(own) if instances is None and hosts is None else own
    if instances == "all":
        if executor is not None:
            raise ValueError('instances="all" describes this machine. With an executor, list the numbers.')
        instances = Topology.here().splits()
    if hosts is not None and not executors.is_dask_client(executor):
        raise ValueError("hosts= needs a Dask cluster: pass its Client as executor=.")
    axes = _counts("batches", batches), [None] if instances is None else _counts("instances", instances)
    places: list[Any] = [None] if hosts is None else [hosts] if isinstance(hosts, str) else list(hosts)
    options = {"tables": (), "time_limit": 4.0, **options}
    jobs = {
        Setting(batch, count, host): Job.of(chosen, batch=batch, instances=count, **options)
        for batch, count, host in product(*axes, places)
    }
    name = workload if isinstance(workload, str) else workload.name
    result = Sweep(name, chosen, [], _identity(workload, Job.of(chosen, **options)))
    if save is not None:
        result = _resumed(result, Path(save).expanduser())
    finished = {point.setting for point in result.points if point.finished}
    left, order = {s: job for s, job in jobs.items() if s not in finished}, {s: i for i, s in enumerate(jobs)}
    cancel = cancel or threading.Event()
    with reporting(progress) as report:
        outcomes = _run_here(workload, left, report, cancel)
        if executor is not None:
            outcomes = executors.run_all(executor, workload, left, cancel, lambda setting: setting.host)
        try:
            for done, (setting, host, outcome) in enumerate(outcomes, start=1):
                study, problem = (outcome, "") if isinstance(outcome, Study) else (None, explain(outcome))
                points = [
                    *(p for p in result.points if p.setting != setting),
                    Point(setting, host, study, problem),
                ]
                result = replace(
                    result, points=sorted(points, key=lambda point: order.get(point.setting, -1))
                )
                if save is not None:
                    result.save(save)
                report(done / len(left), f"{done} of {len(left)} done")
                if on_update is not None:
                    on_update(result)
        except (KeyboardInterrupt, OSError) as error:
            error.sweep = result  # type: ignore[union-attr]
            error.add_note("The finished points are in `sys.last_value.sweep`.")
            raise
    return result


def compare_hosts(
    client: Any, workload: Workload | str, recipes: Iterable[Recipe] | Recipe | None = None, **options: Any
) -> Sweep:
    """Run the same comparison on every host of a Dask cluster.

    Args:
        client: The cluster's Dask client.
        workload: A `Workload`, or a name for `load_workload`.
        recipes: One recipe or several, each measured beside its FP32 form. By default, the task's best BF16 recipe.
        **options: Passed to `sweep`.

    Returns:
        A sweep with a point for each host.
    """
    if not executors.is_dask_client(client):
        raise TypeError(f"Expected a Dask Client, not {type(client).__name__}.")
    if not (hosts := executors.hosts_of(client)):
        raise ValueError("The cluster has no workers.")
    return sweep(workload, recipes, hosts=hosts, executor=client, **options)


def _counts(name: str, values: Any) -> list[int]:
    counts = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not counts:
        raise ValueError(f"{name} is empty. Give numbers, such as [1, 2, 4].")
    for count in counts:
        require_count(f"Each of {name}", count)
    return counts


def _attributes(module: object) -> list[tuple[str, Any]]:
    """The public attributes of a module and its classes that are plain data."""
    return [
        (name, value)
        for owner in (module, *type(module).__mro__)
        for name, value in vars(owner).items()
        if not name.startswith("_")
        if isinstance(value, (int, float, str, Tensor, np.ndarray)) or trees.is_container(value)
    ]


def _identity(workload: Workload | str, job: Job) -> str:
    """A digest of the layers, weights, attributes, data and options, which is the same in another process."""
    content: object = workload
    if isinstance(workload, Workload):
        model = workload.model
        attributes = [_attributes(module) for module in model.modules()]
        content = repr(model), list(model.state_dict().items()), attributes, workload.all_batches
    plan = job.recipes, job.baseline, job.stages, replace(job.settings, timeout=0)
    return transport.content_digest((content, repr(plan)))


def _resumed(fresh: Sweep, path: Path) -> Sweep:
    if not path.exists():
        fresh.save(path)  # A place that cannot be written shows now.
        return fresh
    saved = Sweep.load(path)
    if saved.identity != fresh.identity:
        other = f"{fresh.name} with other weights, inputs or options"
        if saved.name != fresh.name:
            other = f"{saved.name}, not of {fresh.name}"
        elif saved.recipes != fresh.recipes:
            other = f"other recipes: {listing([recipe.label for recipe in saved.recipes])}"
        raise ValueError(f"{path} is a sweep of {other}. Choose another file.")
    return saved


def _run_here(
    workload: Workload | str, jobs: dict[Setting, Job], report: Progress, cancel: threading.Event
) -> Outcomes:
    for job in jobs.values():
        job.settings.placement()  # An impossible split is refused before any is measured.
    loaded: tuple[int, Workload] | None = None

    def show(index: int, words: str, done: float, text: str) -> None:
        report((index + done) / len(jobs), f"{words}: {text}")

    for index, (setting, job) in enumerate(jobs.items()):
        outcome: Study | Exception
        try:
            if isinstance(workload, str) and not (loaded and loaded[0] == setting.batch):
                loaded = None
                loaded = setting.batch, load_workload(workload, batch=setting.batch, batches=1)
            outcome = job.run(
                loaded[1] if loaded else workload, partial(show, index, setting.words()), cancel
            )
        except (TrialError, TooLargeError) as error:
            outcome = error
        except CancelledError:
            return
        if cancel.is_set():
            return
        yield setting, "", outcome
