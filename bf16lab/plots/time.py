"""Where the time goes."""

import math
import re
from collections import Counter
from typing import Any, Literal

import pandas as pd

from bf16lab.hardware import Machine
from bf16lab.plots import style
from bf16lab.plots.style import Figure
from bf16lab.study.tables import line_up

_KIND_COLOURS = {"conv": style.BLUE, "matmul": style.SKY, "attention": style.GREEN, "conversion": style.RED}
_KIND_COLOURS |= {"norm": style.ORANGE, "embedding": style.PINK}


def _one_recipe(table: pd.DataFrame, recipe: str | None) -> tuple[pd.DataFrame, str]:
    """The rows of `recipe`, by default the last one."""
    label = recipe or (table["recipe"].iloc[-1] if len(table) else "")
    return table[table["recipe"] == label], label


def _fit(table: pd.DataFrame, most: int) -> pd.DataFrame:
    """At most `most` rows: repeated blocks are summed, and then all but the largest."""
    if len(table) > most:
        table = table.groupby(lambda name: re.sub(r"(?<=\.)\d+(?=\.)", "*", name), sort=False).sum()
    table = table.loc[table.max(axis=1).sort_values(ascending=False).index]
    if len(table) > most:
        rest = table.iloc[most - 1 :].sum().to_frame(f"{len(table) - most + 1} others").T
        table = pd.concat([table.iloc[: most - 1], rest])
    return table


def _bars(table: pd.DataFrame, colours: dict[str, str]) -> list[dict[str, Any]]:
    return [
        {
            "type": "bar",
            "orientation": "h",
            "name": style.text(column),
            "x": table[column].tolist(),
            "y": list(range(len(table))),
            "marker": {"color": colours[str(column)]},
            "hovertext": style.texts(table.index),
            "hovertemplate": "%{hovertext}<br>%{x:.3g} ms",
        }
        for column in table
    ]


def op_time(ops: pd.DataFrame, by: Literal["kind", "module"] = "kind", most: int = 14) -> Figure:
    """The recipes of `study.ops` side by side."""
    recipes = list(ops["recipe"].unique())
    table = _fit(line_up(ops, recipes, by), most) if recipes else pd.DataFrame()
    return style.figure(
        "Time by kind of work" if by == "kind" else "Time by module",
        _bars(table, {label: style.colour(label) for label in recipes}),
        x={"title": "ms a call"},
        y=style.category_axis(list(table.index)),
        rows=math.ceil(len(table) * max(1, len(recipes) / 2)),
        showlegend=True,
    )


def conversions(table: pd.DataFrame, recipe: str | None = None, most: int = 14) -> Figure:
    """One recipe of `study.conversions`, by layer."""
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
    wide = _fit(wide, most)
    axis = style.category_axis(list(wide.index))
    options: dict[str, Any] = {"barmode": "stack", "showlegend": True}
    return style.figure(
        title, _bars(wide, colours), x={"title": "ms a call"}, y=axis, rows=len(wide), **options
    )


def icicle(ops: pd.DataFrame, recipe: str | None = None) -> Figure:
    """One recipe's time down the module tree. Click a module to drill into it."""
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
    """Each matmul and conv against the machine's measured peaks. A marker's area is its time."""
    rows = ops[(ops["flops"] > 0) & (ops["self_ms"] > 0)]
    sums = rows.groupby(["recipe", "op", "shapes", "dtype"], sort=False)[
        ["flops", "bytes", "self_ms", "calls"]
    ].sum()
    sums = sums.reset_index().assign(intensity=lambda t: t["flops"] / t["bytes"])
    traces: list[dict[str, Any]] = []
    for label, part in sums.groupby("recipe", sort=False):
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
