"""Where the time goes."""

import math
import re
from collections import Counter
from functools import partial
from typing import Any, Literal

import pandas as pd

from bf16lab.hardware import Machine
from bf16lab.plots import layers, style
from bf16lab.plots.style import Figure
from bf16lab.study.tables import fusion_groups, line_up

_KIND_COLOURS = {"conv": style.BLUE, "matmul": style.SKY, "attention": style.GREEN, "conversion": style.RED}
_KIND_COLOURS |= {"norm": style.ORANGE, "embedding": style.PINK}


def _one_recipe(table: pd.DataFrame, recipe: str | None) -> tuple[pd.DataFrame, str]:
    """The rows of `recipe`, by default the last one."""
    label = recipe or (table["recipe"].iloc[-1] if len(table) else "")
    return table[table["recipe"] == label], label


def _fit(table: pd.DataFrame, most: int, rows: dict[str, str]) -> tuple[pd.DataFrame, list[str]]:
    """At most `most` rows, and their tags: repeated blocks are summed, and then all but the largest.

    `rows` has the row of each module.
    """
    if len(table) > most:
        fold = partial(re.sub, r"(?<=\.)\d+(?=\.)", "*")
        table, rows = (
            table.groupby(fold, sort=False).sum(),
            {module: fold(row) for module, row in rows.items()},
        )
    table = table.loc[table.max(axis=1).sort_values(ascending=False).index]
    if len(table) > most:
        rest = table.iloc[most - 1 :].sum().to_frame(f"{len(table) - most + 1} others").T
        table = pd.concat([table.iloc[: most - 1], rest])
    members = [[module for module, row in rows.items() if row == name] for name in table.index]
    # A block whose own code was fused into one of its layers is not that layer.
    parents = [{module.rpartition(".")[0] for module in group} for group in members]
    return table, [
        layers.tag(module for module in group if module not in above)
        for group, above in zip(members, parents, strict=True)
    ]


def _bars(table: pd.DataFrame, tags: list[str], colours: dict[str, str]) -> list[dict[str, Any]]:
    return [
        {
            "type": "bar",
            "orientation": "h",
            "name": style.text(column),
            "x": table[column].tolist(),
            "y": list(range(len(table))),
            "marker": {"color": colours[str(column)]},
            "customdata": tags if any(tags) else None,
            "hovertext": style.texts(table.index),
            "hovertemplate": "%{hovertext}<br>%{x:.3g} ms",
        }
        for column in table
    ]


def op_time(ops: pd.DataFrame, by: Literal["kind", "module"] = "kind", most: int = 14) -> Figure:
    """Plot where the time of each recipe goes.

    Args:
        ops: `study.ops`.
        by: "kind" for the kind of work, or "module".
        most: The most rows. Beyond that, repeated blocks are summed, and then all but the largest.

    Returns:
        Bars, with the recipes side by side.
    """
    recipes = list(ops["recipe"].unique())
    rows = fusion_groups(ops) if by == "module" else {}
    table, tags = _fit(line_up(ops, recipes, by), most, rows) if recipes else (pd.DataFrame(), [])
    bars = _bars(table, tags, {label: style.colour(label) for label in recipes})
    for bar, clash in zip(bars, style.clashes(recipes), strict=True):
        bar["marker"]["pattern"] = {"shape": "/" if clash else "", "solidity": 0.5}
    return style.figure(
        "Time by kind of work" if by == "kind" else "Time by module",
        bars,
        x={"title": "ms a call"},
        y=style.category_axis(list(table.index)),
        rows=math.ceil(len(table) * max(1, len(recipes) / 2)),
        showlegend=True,
        hovermode="y",
    )


def conversions(table: pd.DataFrame, recipe: str | None = None, most: int = 14) -> Figure:
    """Plot the time that one recipe spends on reorders, casts and copies.

    Args:
        table: `study.conversions`.
        recipe: The label of the recipe to show. By default, the last one.
        most: The most rows. Beyond that, repeated blocks are summed, and then all but the largest.

    Returns:
        A stacked bar for each layer.
    """
    rows, label = _one_recipe(table, recipe)
    title = (
        f"Conversions under {style.text(label)}: {rows['count'].sum():.0f} a call" if label else "Conversions"
    )
    if rows.empty:
        return style.figure(title, [])
    wide = rows.assign(what=rows["tensor"] + " " + rows["kind"]).pivot_table(
        "ms", "module", "what", "sum", 0.0
    )
    names = [
        f"{tensor} {kind}" for tensor in ("weight", "activation") for kind in ("reorder", "cast", "copy")
    ]
    colours = dict(
        zip(names, (style.RED, style.ORANGE, style.PINK, style.BLUE, style.SKY, style.GREEN), strict=True)
    )
    wide, tags = _fit(wide, most, {module: module for module in wide.index})
    axis = style.category_axis(list(wide.index))
    options: dict[str, Any] = {"barmode": "stack", "showlegend": True, "hovermode": "y"}
    return style.figure(
        title, _bars(wide, tags, colours), x={"title": "ms a call"}, y=axis, rows=len(wide), **options
    )


def icicle(ops: pd.DataFrame, recipe: str | None = None) -> Figure:
    """Plot one recipe's time down the module tree.

    Args:
        ops: `study.ops`.
        recipe: The label of the recipe to show. By default, the last one.

    Returns:
        An icicle chart. Click a module to drill into it.
    """
    rows, label = _one_recipe(ops, recipe)
    own: Counter[tuple[str, ...]] = Counter()
    shades: dict[tuple[str, ...], str] = {}
    row: Any
    for row in rows.itertuples():
        path = tuple(filter(None, row.module.split(".")))
        for depth in range(len(path) + 1):
            own[path[:depth]] += 0
        leaf = (*path, f"{row.op} ")  # The space keeps an operator apart from a child module of its name.
        own[leaf] += row.self_ms
        shades[leaf] = _KIND_COLOURS.get(row.kind, style.GREY)
    numbers = {path: str(number) for number, path in enumerate(own)}
    trace = {
        "type": "icicle",
        "ids": list(numbers.values()),
        "parents": [numbers[path[:-1]] if path else "" for path in own],
        "labels": style.texts(path[-1] if path else "" for path in own),
        "values": list(own.values()),
        "marker": {
            "colors": [shades.get(path, "#5c6b7a") for path in own],
            "line": {"width": 1, "color": "rgba(255,255,255,0.5)"},
        },
        "customdata": [layers.tag([".".join(path[:-1] if path in shades else path)]) for path in own],
        "leaf": {"opacity": 1},
        "textfont": {"color": "white"},
        "hovertext": style.texts(".".join(path) for path in own),
        "hovertemplate": "%{hovertext}<br>%{percentRoot:.1%} of a call<extra></extra>",
        "texttemplate": "%{label}<br>%{percentRoot:.0%}",
        "tiling": {"orientation": "v"},
        "maxdepth": 6,
        "sort": False,
    }
    return style.figure(
        f"Time down the module tree under {style.text(label)}", [trace] if own else [], height=340
    )


def roofline(ops: pd.DataFrame, machine: Machine, device: str = "cpu") -> Figure:
    """Plot each matmul and conv against the machine's measured peaks.

    Args:
        ops: `study.ops`.
        machine: `study.machine`.
        device: The device whose peaks to draw.

    Returns:
        A marker for each operator and shape. Its area is its time.
    """
    rows = ops[(ops["flops"] > 0) & (ops["self_ms"] > 0)]
    totals: dict[str, Any] = dict.fromkeys(["flops", "bytes", "self_ms", "calls"], "sum")
    sums = rows.groupby(["recipe", "op", "shapes", "dtype"], sort=False).agg(totals | {"module": layers.tag})
    sums = sums.reset_index().assign(intensity=lambda t: t["flops"] / t["bytes"])
    traces: list[dict[str, Any]] = []
    groups = list(sums.groupby("recipe", sort=False))
    for (label, part), clash in zip(groups, style.clashes(label for label, _ in groups), strict=True):
        hints = [
            f"{r.calls} x {r.op}, {r.dtype}<br>{r.shapes}<br>{r.self_ms:.3g} ms" for r in part.itertuples()
        ]
        sizes = (5 + 22 * (part["self_ms"] / part["self_ms"].sum()) ** 0.5).tolist()
        traces.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": style.text(label),
                "x": part["intensity"].tolist(),
                "y": (part["flops"] / part["self_ms"] / 1e6).tolist(),
                "marker": {"color": style.colour(str(label)), "size": sizes, "opacity": 0.75},
                "marker_symbol": "diamond-open" if clash else "circle",
                "customdata": part["module"].tolist(),
                "hovertext": hints,
                "hoverinfo": "text+y",
            }
        )
    bandwidth = machine.device(device).gb_per_s
    for dtype, dash in zip(sums["dtype"].unique(), ("solid", "dash", "dot"), strict=False):
        peak = dtype in ("fp32", "bf16", "fp16") and machine.capability(dtype, device)
        if peak and peak.gflops:
            ridge = peak.gflops / bandwidth
            x = [min(sums["intensity"].min(), ridge) / 2, ridge, max(sums["intensity"].max(), ridge) * 2]
            line = {"color": style.INK, "dash": dash, "width": 1.5}
            name = f"{dtype.upper()} peak, {peak.gflops:,.0f} GFLOP/s"
            y = [x[0] * bandwidth, peak.gflops, peak.gflops]
            traces.append({"type": "scatter", "mode": "lines", "name": name, "x": x, "y": y, "line": line})
    return style.figure(
        f"Roofline, with memory at {bandwidth:.0f} GB/s",
        traces,
        x={"title": "FLOPs per byte", "type": "log", "dtick": 1},
        y={"title": "GFLOP/s", "type": "log", "dtick": "D2", "minorloglabels": "complete"},
    )
