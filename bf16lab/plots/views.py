"""The groups of figures that the dashboard and the report show for one run beside another."""

from collections.abc import Callable

from bf16lab.plots.error import error_by_depth, exponents
from bf16lab.plots.speed import speedup, waterfall
from bf16lab.plots.style import Figure
from bf16lab.plots.time import conversions, icicle, op_time, roofline
from bf16lab.plots.training import gradient_error, phases
from bf16lab.study.run import Run, side_by_side


def _speed(run: Run, rival: Run) -> list[Figure]:
    study = run.study
    summary = study.summary if rival.study is study else side_by_side("summary", rival, run)
    steps = [waterfall(study.waterfall)] if len(study.waterfall) else []
    return [speedup(summary, study.labels[0]), *steps]


def _ops(run: Run, rival: Run) -> list[Figure]:
    both = side_by_side("ops", rival, run)
    return [op_time(both, "module", most=10), op_time(both, "kind")]


def _modules(run: Run, rival: Run) -> list[Figure]:
    machine = run.study.machine
    both = side_by_side(
        "ops", *([rival] if rival.study.machine.devices[0].name == machine.devices[0].name else []), run
    )
    return [icicle(both, run.name), roofline(both, machine, run.study.workload.device)]


def _conversions(run: Run, rival: Run) -> list[Figure]:
    profiled = [one for one in dict.fromkeys([run, rival]) if one.trial.ops]
    return [conversions(one.rows("conversions"), one.name, most=10) for one in profiled]


def _error(run: Run, rival: Run) -> list[Figure]:
    return [error_by_depth(side_by_side("errors", run, rival)), exponents(run.rows("errors"))]


def _training(run: Run, rival: Run) -> list[Figure]:
    if run.study.workload.task != "training":
        return []
    summary = run.study.summary if rival.study is run.study else side_by_side("summary", rival, run)
    return [phases(summary), gradient_error(side_by_side("gradients", run, rival))]


VIEWS: dict[str, Callable[[Run, Run], list[Figure]]] = {
    "Speedup": _speed,
    "Ops": _ops,
    "Modules": _modules,
    "Conversions": _conversions,
    "Error": _error,
    "Training": _training,
}
