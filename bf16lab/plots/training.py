"""Where a training step's time goes, and what precision does to learning."""

import math
from itertools import cycle
from typing import Any

import pandas as pd

from bf16lab.plots import layers, style
from bf16lab.plots.style import Figure
from bf16lab.tasks import TASKS, TRAINING


def phases(summary: pd.DataFrame) -> Figure:
    """Plot the phases of one timed call, such as forward, backward and optimizer.

    Args:
        summary: `study.summary`, of a task that has phases.

    Returns:
        A stacked bar for each recipe.
    """
    fitting = [task.phases for task in TASKS if all(f"{phase}_ms" in summary for phase in task.phases)]
    names = max(fitting, key=len)
    rows = summary.dropna(subset=f"{names[0]}_ms") if names else summary.iloc[:0]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "x": rows[f"{phase}_ms"].tolist(),
            "y": list(range(len(rows))),
            "marker": {"color": [style.colour(label) for label in rows["recipe"]], "opacity": opacity},
            "text": phase,
            "textposition": "inside",
            "insidetextanchor": "middle",
            "hovertemplate": "%{x:.3g} ms",
        }
        for phase, opacity in zip(names if len(rows) else (), cycle((1, 0.7, 0.4)), strict=False)
    ]
    return style.figure(
        f"One step: {', '.join(names or TRAINING.phases)}",
        traces,
        x={"title": "ms a step"},
        y=style.category_axis(list(rows["recipe"])),
        rows=len(rows),
        barmode="stack",
        showlegend=False,
        uniformtext={"mode": "hide", "minsize": 10},
    )


def gradient_error(gradients: pd.DataFrame) -> Figure:
    """Plot the error of each parameter's gradient.

    Args:
        gradients: `study.gradients`.

    Returns:
        A dot for each parameter, in the model's order.
    """
    groups = list(gradients[gradients["distance"] != 0].groupby("recipe", sort=False).groups)
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "marker_symbol": "diamond-open" if clash else "circle",
            "name": style.text(label),
            "x": list(range(1, len(part) + 1)),
            "y": [error if 0 < error < math.inf else None for error in part["error"]],
            "marker": {"color": style.colour(str(label)), "size": 7},
            "customdata": [layers.tag([module]) for module in part["module"]],
            "hovertext": style.texts((part["module"] + "." + part["parameter"]).str.lstrip(".")),
            "hoverinfo": "text+y",
        }
        for label, clash in zip(groups, style.clashes(groups), strict=True)
        for part in [gradients[gradients["recipe"] == label]]
    ]
    return style.figure(
        "Gradient error by parameter",
        traces,
        x={"title": "parameter, in the model's order"},
        y={"title": "relative L2 error", **style.LOG, "range": style.decades(gradients[["error"]])},
        caveat=style.caveat(gradients),
        showlegend=True,
    )


def convergence(curves: pd.DataFrame, metric: str = "", steps: int | None = None) -> Figure:
    """Plot the curves of `converge`.

    Args:
        curves: `convergence.curves`.
        metric: The name of the workload's metric.
        steps: Where the axis ends, for a run that is still going.

    Returns:
        The losses and the metric, above what rounding took away.
    """
    share = {"tickformat": ".1~%", "rangemode": "tozero"}
    panels: dict[str, dict[str, Any]] = {
        "loss": {"title": "training loss", "type": "log"},
        "test_loss": {"title": "test loss", "type": "log"},
        "metric": {"title": style.text(metric or "no metric")},
        "lost_updates": {"title": "updates lost to rounding", **share},
        "flushed_gradients": {"title": "gradients flushed to zero", **share, "tickformat": ".3~%"},
        "skipped_steps": {"title": "steps skipped so far", "rangemode": "tozero"},
    }
    traces: list[dict[str, Any]] = []
    layout: dict[str, Any] = {}
    for index, (column, axis) in enumerate(panels.items()):
        number, row, place = str(index + 1) if index else "", index // 3, index % 3
        for order, (label, part) in enumerate(curves.groupby("recipe", sort=False)):
            # Curves that coincide stay visible, since each is thinner than the one under it.
            line = {"color": style.colour(str(label)), "width": max(4.5 - 0.65 * order, 1.2)}
            where = {
                "xaxis": f"x{number}",
                "yaxis": f"y{number}",
                "legendgroup": str(order),
                "showlegend": not index,
            }
            points = {"x": part["step"].tolist(), "y": part[column].tolist(), "connectgaps": True}
            traces.append(
                {
                    "type": "scatter",
                    "mode": "lines",
                    "name": style.text(label),
                    "line": line,
                    **points,
                    **where,
                }
            )
        layout[f"xaxis{number}"] = style.AXIS | {
            "domain": [0.36 * place, 0.36 * place + 0.27],
            "anchor": f"y{number}",
            "title": "step" if row else None,
            "range": steps and [0, steps],
        }
        domain = [0, 0.44] if row else [0.56, 1]
        layout[f"yaxis{number}"] = style.AXIS | axis | {"domain": domain, "anchor": f"x{number}", "nticks": 6}
    return style.figure(
        "Training from one seed", traces, height=540, showlegend=True, **(layout if traces else {})
    )
