"""The look that all figures share. It reads on a light page and on a dark one."""

import html
import json
import math
import zlib
from collections.abc import Iterable
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from bf16lab.core.recipe import Recipe
from bf16lab.tasks import INFERENCE

#: plotly's toolbar can upload a chart to a cloud service. No figure of ours offers that.
CONFIG = {"showSendToCloud": False, "displaylogo": False, "responsive": True, "typesetMath": False}

INK, GRID, GREY = "#7d838c", "rgba(128,128,128,0.2)", "#8c929b"
# Okabe and Ito's colours, then Tol's: both sets are safe for colour-blind readers.
BLUE, GREEN, ORANGE, RED, SKY, PINK = "#0072b2", "#009e73", "#e69f00", "#d55e00", "#56b4e9", "#cc79a7"
_OTHERS = ("#6f63c4", "#44aa99", "#999933", "#cc6677", "#aa4499", "#b5713f", "#4f9d55", "#6699cc")
_LADDER = (GREY, SKY, RED, ORANGE, PINK, GREEN, BLUE)
_FIXED = {recipe.label: colour for recipe, colour in zip((Recipe(), *INFERENCE.ladder), _LADDER, strict=True)}
_FIXED |= {"bf16 split": GREEN, "bf16 plain": RED, "fp16": BLUE, "fp16 unscaled": PINK}
_FIXED |= {"fp32 channels_last": SKY, "bf16 channels_last split": GREEN}

AXIS: dict[str, Any] = {"gridcolor": GRID, "zeroline": False, "ticklabelstandoff": 5, "automargin": True}
LOG = {"type": "log", "exponentformat": "power", "dtick": 1}


class Figure(go.Figure):
    """A plotly figure that brings `CONFIG` wherever it is shown or written."""

    def _with_config(self, method: str, *args: Any, **options: Any) -> Any:
        return getattr(super(), method)(
            *args, **{**options, "config": {**CONFIG, **(options.get("config") or {})}}
        )

    def show(self, *args: Any, **options: Any) -> Any:
        return self._with_config("show", *args, **options)

    def to_html(self, *args: Any, **options: Any) -> Any:
        return self._with_config("to_html", *args, **options)

    def write_html(self, *args: Any, **options: Any) -> Any:
        return self._with_config("write_html", *args, **options)

    def show_in(self, handle: Any) -> Any:
        """In a notebook, replace what an earlier call showed. Pass None first, and then what was returned."""
        from IPython.display import DisplayHandle

        bundle = {"application/vnd.plotly.v1+json": json.loads(self.to_json()) | {"config": CONFIG}}
        shown = handle or DisplayHandle()  # type: ignore[no-untyped-call]
        (shown.update if handle else shown.display)(bundle, raw=True)
        return shown

    def _ipython_display_(self) -> None:
        self.show()


def colour(label: str) -> str:
    """A recipe's colour, which is the same in every figure, whatever remark in brackets follows its label."""
    label = label.partition(" (")[0]
    return _FIXED.get(label) or _OTHERS[zlib.crc32(label.encode(errors="replace")) % len(_OTHERS)]


def clashes(labels: Iterable[object]) -> list[bool]:
    """Which recipes of one figure have the colour of an earlier one, and so need a pattern as well."""
    shades = [colour(str(label)) for label in labels]
    return [shade in shades[:index] for index, shade in enumerate(shades)]


def text(value: object) -> str:
    """A user's name for something, safe from plotly's markup."""
    return html.escape(str(value) or "(model)", quote=False).replace("$", "&#36;")


def texts(values: Iterable[object]) -> list[str]:
    return [text(value) for value in values]


def category_axis(labels: list[str], most: int = 38) -> dict[str, Any]:
    """Rows at 0, 1, 2... from the top, so that long names can be cut without two becoming one."""
    short = [
        label if len(label) <= most else f"{label[: most // 3]}…{label[-most * 2 // 3 :]}" for label in labels
    ]
    span = [len(labels) - 0.5, -0.5]
    return {"tickvals": list(range(len(labels))), "ticktext": texts(short), "range": span, "showgrid": False}


def caveat(table: pd.DataFrame) -> str:
    """What holds for every row, such as "random weights"."""
    rows = [str(words).split(", ") for words in table["caveat"]] if len(table) else [[]]
    return ", ".join(part for part in rows[0] if all(part in row for row in rows))


def decades(table: pd.DataFrame) -> list[float]:
    """Whole powers of ten around the values, so that a log axis always has labels."""
    powers = [math.log10(value) for value in table.to_numpy(float).flat if 0 < value < math.inf] or [0]
    top = math.floor(max(powers)) + 1
    return [max(math.floor(min(powers)), top - 5) - 0.05, top + 0.05]


def rule(axis: str, at: float, **line: Any) -> dict[str, Any]:
    """A line right across the plot, at a value of the "x" or "y" axis."""
    other = "y" if axis == "x" else "x"
    ends = {f"{axis}0": at, f"{axis}1": at, f"{other}0": 0, f"{other}1": 1, f"{other}ref": "paper"}
    return {"type": "line", **ends, "line": {"color": INK, "width": 1, "dash": "dot", **line}}


def figure(
    title: str,
    traces: list[dict[str, Any]],
    *,
    x: dict[str, Any] | None = None,
    y: dict[str, Any] | None = None,
    rows: int | None = None,
    caveat: str = "",
    **layout: Any,
) -> Figure:
    """`rows` sets the height of a horizontal bar chart. Without traces, the figure says that it is empty."""
    axis = AXIS | {"visible": bool(traces)}
    base = {
        "template": "none",
        "title": {"text": f"{title} ({text(caveat)})" if caveat else title, "x": 0.01, "font": {"size": 14}},
        "font": {"color": INK, "size": 12, "family": "system-ui, sans-serif"},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "height": 120 if not traces else 380 if rows is None else 130 + 26 * rows,
        "margin": {"l": 10, "r": 20, "t": 66, "b": 40},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "modebar": {
            "bgcolor": "rgba(0,0,0,0)",
            "color": GREY,
            "activecolor": SKY,
            "remove": ["select", "lasso"],
        },
        "xaxis": axis | (x or {}),
        "yaxis": axis | (y or {}),
    }
    if not traces:
        layout["annotations"] = [
            {"text": "Nothing to show", "showarrow": False, "xref": "paper", "yref": "paper"}
        ]
    return Figure({"data": traces, "layout": base | layout})
