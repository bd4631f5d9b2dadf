"""The groups of figures that the dashboard and the report show for one run beside another."""

from collections.abc import Callable

import pandas as pd

from bf16lab.plots.error import error_by_depth, exponents
from bf16lab.plots.speed import speedup, waterfall
from bf16lab.plots.style import Figure
from bf16lab.plots.time import conversions, icicle, op_time, roofline
from bf16lab.plots.training import gradient_error, phases
from bf16lab.study.run import Run, side_by_side


def _summary(run: Run, other: Run) -> pd.DataFrame:
    return run.study.summary if other.study is run.study else side_by_side("summary", other, run)


def _speed(run: Run, other: Run) -> list[Figure]:
    study, summary = run.study, _summary(run, other)
    figures = [speedup(summary, study.labels[0])]
    if len(study.waterfall):
        figures.append(waterfall(study.waterfall))
    if study.task.phases and not study.task.trains:  # Training has a view of its own for them.
        figures.append(phases(summary))
    return figures


def _ops(run: Run, other: Run) -> list[Figure]:
    both = side_by_side("ops", other, run)
    return [op_time(both, "module", most=10), op_time(both, "kind")]


def _modules(run: Run, other: Run) -> list[Figure]:
    machine = run.study.machine
    both = side_by_side(
        "ops", *([other] if other.study.machine.devices[0].name == machine.devices[0].name else []), run
    )
    return [icicle(both, run.name), roofline(both, machine, run.study.workload.device)]


def _conversions(run: Run, other: Run) -> list[Figure]:
    profiled = [one for one in dict.fromkeys([run, other]) if one.trial.ops]
    return [conversions(one.rows("conversions"), one.name, most=10) for one in profiled]


def _error(run: Run, other: Run) -> list[Figure]:
    return [error_by_depth(side_by_side("errors", run, other)), exponents(run.rows("errors"))]


def _training(run: Run, other: Run) -> list[Figure]:
    if not run.study.task.trains:
        return []
    return [phases(_summary(run, other)), gradient_error(side_by_side("gradients", run, other))]


VIEWS: dict[str, Callable[[Run, Run], list[Figure]]] = {
    "Speedup": _speed,
    "Ops": _ops,
    "Modules": _modules,
    "Conversions": _conversions,
    "Error": _error,
    "Training": _training,
}
