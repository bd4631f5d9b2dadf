"""Small pieces of layout that the widgets share."""

from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets


def stylesheet() -> Any:
    rules = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    return widgets.HTML(f"<style>{rules}</style>", layout={"display": "none"})


def captioned(caption: str, control: Any) -> Any:
    return widgets.VBox([widgets.HTML(f'<span class="bf16lab-help">{escape(caption)}</span>'), control])


def row(*children: Any) -> Any:
    return widgets.HBox(children).add_class("bf16lab-row")


def problem(text: str) -> str:
    return f'<div class="bf16lab-problem">{escape(text)}</div>'
