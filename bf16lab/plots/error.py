"""What precision costs."""

import math
from typing import Any

import numpy as np
import pandas as pd

from bf16lab import formats
from bf16lab.measure.activations import HIGHEST_EXPONENT, LOWEST_EXPONENT
from bf16lab.plots import layers, style
from bf16lab.plots.style import Figure


def error_by_depth(errors: pd.DataFrame) -> Figure:
    """Plot the error of each module, in the order in which modules finish.

    Args:
        errors: `study.errors`.

    Returns:
        For each recipe, the accumulated error as a line and the local error as dots.
    """
    traces: list[dict[str, Any]] = []
    flags: list[dict[str, Any]] = []
    groups = list(errors.groupby("recipe", sort=False))
    for (label, part), clash in zip(groups, style.clashes(label for label, _ in groups), strict=True):
        common = {"type": "scatter", "hovertext": style.texts(part["module"])}
        common |= {"x": np.linspace(0, 100, len(part)).round(2).tolist(), "hoverinfo": "text+y"}
        common["customdata"] = [layers.tag([module]) for module in part["module"]]
        shade, symbol = style.colour(str(label)), "diamond-open" if clash else "circle"
        looks: dict[str, dict[str, Any]] = {
            "accumulated": {
                "mode": "lines",
                "line": {"color": shade, "dash": "dash" if clash else "solid"},
                "connectgaps": True,
            },
            "local": {
                "mode": "markers",
                "marker": {"color": shade, "size": 6, "opacity": 0.6, "symbol": symbol},
            },
        }
        for column, look in looks.items():
            values = [value if 0 < value < math.inf else None for value in part[f"{column}_error"]]
            traces.append({**common, **look, "name": f"{style.text(label)}: {column}", "y": values})
        for index in np.flatnonzero(part["first_nonfinite"]):
            words = f"first overflow: {style.text(part['module'].iloc[index])}"
            place: dict[str, Any] = {
                "x": 100 * index / max(len(part) - 1, 1),
                "y": 0.97 - 0.07 * len(flags),
                "yref": "paper",
            }
            side = "left" if place["x"] < 50 else "right"
            flags.append(
                {"text": words, **place, "showarrow": False, "xanchor": side, "font": {"color": style.RED}}
            )
    return style.figure(
        "Error through depth",
        traces,
        x={"title": "share of the module calls finished", "ticksuffix": "%"},
        y={
            "title": "relative L2 error",
            **style.LOG,
            "range": style.decades(errors[["local_error", "accumulated_error"]]),
        },
        caveat=style.caveat(errors),
        annotations=flags,
        shapes=[style.rule("x", flag["x"], color=style.RED) for flag in flags],
    )


def exponents(errors: pd.DataFrame) -> Figure:
    """Plot each module's true magnitudes against FP16's range.

    Args:
        errors: `study.errors`.

    Returns:
        A heat map. BF16's range holds all of it.
    """
    rows = errors[
        errors["recipe"].isin(errors["recipe"].head(1)) & errors["exponents"].map(bool).astype(bool)
    ]
    counts = np.array(rows["exponents"].tolist(), dtype=float).reshape(
        -1, HIGHEST_EXPONENT - LOWEST_EXPONENT + 1
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = np.log10(counts / counts.sum(axis=1, keepdims=True)).round(1)
    powers = list(range(LOWEST_EXPONENT, HIGHEST_EXPONENT + 1))
    names = [f"{number} {name}" for number, name in enumerate(style.texts(rows["module"]), start=1)]
    trace = {
        "type": "heatmap",
        "x": names,
        "y": [power + 0.5 for power in powers],
        "z": [[share if math.isfinite(share) else None for share in row] for row in shares.T.tolist()],
        "customdata": [layers.tag([module]) for module in rows["module"]],
        "zmin": -6,
        "zmax": 0,
        "colorscale": [[0, "#b7dcf2"], [0.7, style.SKY], [1, "#003f66"]],
        "colorbar": {
            "title": "share",
            "tickvals": [-6, -4, -2, 0],
            "ticktext": ["1e-6", "1e-4", "1%", "all"],
        },
        "hovertemplate": "%{x}<extra></extra>",
        "hoverongaps": False,
    }
    half, brain = formats.FORMATS["fp16"], formats.FORMATS["bf16"]
    limits = {"FP16 overflows": half.largest, "FP16 loses digits": half.smallest_normal}
    limits["FP16 flushes to zero"] = half.smallest_subnormal
    label = {"x": 0, "xref": "paper", "xanchor": "left", "yanchor": "bottom", "showarrow": False}
    notes = [
        {"text": name, "y": math.log2(at), "font": {"color": style.RED}, **label}
        for name, at in limits.items()
    ]
    span = f"2^{math.log2(brain.smallest_normal):.0f} to 2^{math.log2(brain.largest):.0f}"
    return style.figure(
        f"Magnitudes by module; BF16 holds {span}",
        [trace] if len(rows) else [],
        x={
            "title": "module calls, in order",
            "type": "category",
            "showticklabels": False,
            "ticks": "",
            "showgrid": False,
        },
        y={"title": "magnitude, as a power of 2"},
        caveat=style.caveat(errors),
        annotations=notes,
        shapes=[style.rule("y", math.log2(at), color=style.RED) for at in limits.values()]
        if len(rows)
        else [],
    )


def tradeoff(tried: pd.DataFrame, budget: float, metric: str = "error") -> Figure:
    """Plot speed against error for the recipes that `tune` tried.

    Args:
        tried: `tuning.tried`.
        budget: The error budget, drawn as a line.
        metric: The name of the error, for its axis.

    Returns:
        A marker for each recipe. An error of zero or infinity sits at the plot's edge.
    """
    rows = tried.dropna(subset=["speedup", "error"])
    finite = [value for value in (*rows["error"], budget) if 0 < value < math.inf] or [1.0]
    low, high = max(min(finite) / 3, max(finite) / 1e6), max(finite) * 3
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": style.text(row.recipe[:70]),
            "x": [min(max(row.error, low), high)],
            "y": [row.speedup],
            "marker": {"color": style.colour(row.recipe), "size": 17 if row.chosen else 11},
            "marker_symbol": "star" if row.chosen else "circle" if row.meets_budget else "x",
            "hovertext": f"{style.text(row.recipe)}<br>{row.error:.2g}"
            + (f" on {style.text(row.caveat)}" if row.caveat else ""),
            "hoverinfo": "text+y",
        }
        for row in list[Any](rows.itertuples())
    ]
    return style.figure(
        "Speed against error; the line is the budget",
        traces,
        x={"title": style.text(metric), **style.LOG},
        y={"title": "speedup over FP32 eager", "rangemode": "tozero"},
        caveat=style.caveat(tried),
        shapes=[style.rule("x", min(max(budget, low), high), color=style.RED)],
        legend={"orientation": "v"},
    )


def spacing(table: pd.DataFrame) -> Figure:
    """Plot the gap between neighbouring numbers against their magnitude.

    Args:
        table: `formats.spacing()`.

    Returns:
        A line for each format, wherever it has numbers.
    """
    shades = (style.GREY, style.GREEN, style.BLUE, style.ORANGE, style.PINK, style.RED)
    traces = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": str(name).upper(),
            "x": part["magnitude"].tolist(),
            "y": (part["gap"] / part["magnitude"]).tolist(),
            "line": {"color": shade, "dash": "dot" if name == "tf32" else "solid"},
        }
        for (name, part), shade in zip(table.groupby("format", sort=False), shades, strict=False)
    ]
    x = {"title": "magnitude", **style.LOG, "dtick": 2}
    return style.figure(
        "Spacing against magnitude", traces, x=x, y={"title": "gap, as a share of the number", **style.LOG}
    )
