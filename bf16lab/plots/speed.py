"""How much faster, and from which step."""

from typing import Any

import pandas as pd

from bf16lab.core.messages import figure as digits
from bf16lab.plots import style
from bf16lab.plots.style import Figure


def speedup(summary: pd.DataFrame, baseline: str | None = None) -> Figure:
    """Plot the speedup of each recipe.

    Args:
        summary: `study.summary`.
        baseline: The baseline's name for the title. By default, that of the first row.

    Returns:
        A bar for each row, with its interval.
    """
    notes = [_bar_note(row) for row in summary.itertuples()]
    rows = list(range(len(summary)))
    reach = summary["speedup_high"].fillna(summary["speedup"]).fillna(0).tolist()
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": summary["speedup"].fillna(0).tolist(),
        "y": rows,
        "marker": {"color": [style.colour(label) for label in summary["recipe"]]},
        "error_x": _interval(summary) | {"color": style.INK},
        "hovertext": style.texts(summary["recipe"]),
        "hoverinfo": "text+x",
    }
    return style.figure(
        f"Speedup over {style.text(baseline or summary['recipe'].iloc[0])}",
        [bars, _labels(reach, rows, notes)],
        x={"title": "times as fast, with the 95% interval", "range": [0, max(*reach, 1) * 1.4]},
        y=style.category_axis(list(summary["recipe"])),
        rows=len(summary),
        shapes=[style.rule("x", 1)],
        showlegend=False,
    )


def _bar_note(row: Any) -> str:
    if pd.notna(row.speedup):
        return f"{row.speedup:.2f}x · {digits(row.median_ms)} ms"
    return "failed" if row.status == "failed" else "…"


def _interval(rows: pd.DataFrame) -> dict[str, Any]:
    above, below = rows["speedup_high"] - rows["speedup"], rows["speedup"] - rows["speedup_low"]
    return {"array": above.fillna(0).tolist(), "arrayminus": below.fillna(0).tolist()}


def _labels(x: list[float], y: list[int], notes: list[str]) -> dict[str, Any]:
    position = {"mode": "text", "textposition": "middle right", "hoverinfo": "skip", "cliponaxis": False}
    return {"type": "scatter", "x": x, "y": y, "text": [f"  {note}" for note in notes], **position}


def waterfall(steps: pd.DataFrame) -> Figure:
    """Plot where the speedup comes from.

    Args:
        steps: `study.waterfall`.

    Returns:
        A bar for the time that each step saves or costs, on each route.
    """
    bars: list[tuple[str, float, float, str, str]] = []
    totals = []
    for route, part in steps.groupby("route", sort=False):
        first, *rest = list[Any](part.itertuples())
        bars.append((f"{route}: {first.step}", 0, first.ms, style.GREY, f"{digits(first.ms)} ms"))
        for row in rest:
            shade = style.GREEN if row.change_ms < 0 else style.RED
            bars.append((f"+ {row.step}", row.ms - row.change_ms, row.ms, shade, f"{row.gain:.2f}x"))
        last = rest[-1]
        total = f"{digits(last.ms)} ms · {last.speedup:.2f}x"
        totals.append(len(bars))
        bars.append((f"= {last.recipe}", 0, last.ms, style.colour(last.recipe), total))
    if not bars:
        return style.figure("Where the speedup comes from", [])
    names, starts, ends, shades, notes = map(list, zip(*bars, strict=True))
    rows, reach = list(range(len(bars))), list(map(max, starts, ends))
    trace = {
        "type": "bar",
        "orientation": "h",
        "base": starts,
        "x": [end - start for start, end in zip(starts, ends, strict=True)],
        "y": rows,
        "marker": {"color": shades, "line": {"color": shades, "width": 1}},
        "hoverinfo": "x",
    }
    return style.figure(
        "Where the speedup comes from",
        [trace, _labels(reach, rows, notes)],
        x={"title": "ms a call", "range": [0, max(reach) * 1.35]},
        y=style.category_axis(names),
        rows=len(bars),
        shapes=[style.rule("y", row + 0.5) for row in totals[:-1]],
        showlegend=False,
    )


def by_batch(summary: pd.DataFrame) -> Figure:
    """Plot speedup against batch size.

    Args:
        summary: `sweep.summary`.

    Returns:
        A line for each recipe, with its intervals.
    """
    timed = summary.dropna(subset="speedup").sort_values("batch", kind="stable")
    groups = list(timed.groupby("recipe", sort=False))
    traces = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": style.text(label),
            "x": part["batch"].tolist(),
            "y": part["speedup"].tolist(),
            "line": {"color": style.colour(str(label)), "dash": "dash" if clash else "solid"},
            "error_y": _interval(part) | {"color": style.colour(str(label)), "thickness": 1},
            "hovertext": [f"{digits(rate)} samples/s" for rate in part["samples_per_s"]],
            "hoverinfo": "text+y",
        }
        for (label, part), clash in zip(groups, style.clashes(label for label, _ in groups), strict=True)
    ]
    return style.figure(
        "Speedup by batch size",
        traces,
        x={"title": "samples a batch", "type": "log", "tickvals": timed["batch"].unique().tolist()},
        y={"title": "times as fast as FP32 eager", "rangemode": "tozero"},
    )


def throughput(summary: pd.DataFrame) -> Figure:
    """Plot the samples a second under each setting of a sweep.

    Args:
        summary: `sweep.summary`.

    Returns:
        A group of bars for each setting, with one for each recipe.
    """
    timed = summary.dropna(subset="samples_per_s")
    settings, groups = list(dict.fromkeys(timed["setting"])), list(timed.groupby("recipe", sort=False))
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": style.text(label),
            "x": part["samples_per_s"].tolist(),
            "y": [settings.index(setting) for setting in part["setting"]],
            "marker": {"color": style.colour(str(label)), "pattern": {"shape": "/" if clash else ""}},
            "hovertext": [f"{digits(ms)} ms a call" for ms in part["median_ms"]],
            "hoverinfo": "text+x",
        }
        for (label, part), clash in zip(groups, style.clashes(label for label, _ in groups), strict=True)
    ]
    axes = {"title": "samples a second, all instances together"}, style.category_axis(settings)
    return style.figure("Throughput", traces, x=axes[0], y=axes[1], rows=max(len(timed), 2))


def beside_published(summary: pd.DataFrame) -> Figure:
    """Plot measured speedups beside Intel's published ones.

    Args:
        summary: `reproduce().summary`.

    Returns:
        A dot for each measurement, over the published range for its task.
    """
    timed = summary.dropna(subset="speedup")
    rows = list(range(len(timed)))
    band = {
        "type": "bar",
        "orientation": "h",
        "name": "published, over the three models",
        "base": timed["published_low"].tolist(),
        "x": (timed["published_high"] - timed["published_low"]).tolist(),
        "y": rows,
        "marker": {"color": style.GRID},
        "hoverinfo": "skip",
    }
    points = {
        "type": "scatter",
        "mode": "markers",
        "name": "measured, with the 95% interval",
        "x": timed["speedup"].tolist(),
        "y": rows,
        "marker": {"color": style.BLUE, "size": 10},
        "error_x": _interval(timed) | {"color": style.BLUE},
    }
    return style.figure(
        "Beside Intel's published gains",
        [band, points] if rows else [],
        x={"title": "times as fast as FP32 eager", "rangemode": "tozero"},
        y=style.category_axis([f"{row.task}: {row.workload}" for row in timed.itertuples()]),
        rows=len(timed),
        shapes=[style.rule("x", 1)],
    )
