"""The dashboard's pieces of HTML. Everything that a user named is escaped."""

from collections.abc import Sequence
from html import escape

import pandas as pd

from bf16lab.core.display import bullets
from bf16lab.core.messages import figure, listing
from bf16lab.plots import layers, style
from bf16lab.study.run import Run, percent, tile, tiles, verdict
from bf16lab.widgets.choices import Choice
from bf16lab.widgets.inputs import button
from bf16lab.widgets.parts import problem
from bf16lab.widgets.state import DashboardState

#: Findings beyond these are folded away.
_FINDINGS = 2


def _named(name: str) -> str:
    return f'<span class="bf16lab-swatch" style="background:{style.colour(name)}"></span>{escape(name)}'


def headline(choice: Choice, run: Run | None, other: Run | None, findings: Sequence[str]) -> str:
    """The title, verdict and findings. Until the recipe has a result, nothing shows that could pass for one."""
    against = f" against {_named(other.name)}" if other and other != run else ""
    where = f'<span class="bf16lab-help">{escape(choice.setup.words())}</span>'
    title = f'<div class="bf16lab-headline"><span><b>{_named(choice.recipe.label)}</b>{against}</span>{where}</div>'
    if run is None or other is None:
        return title + tiles(
            *(tile(name, "") for name in ("Speedup", "Output error", "Peak memory", "Hardware"))
        )
    if run.trial.status == "failed":
        return title + problem(f"This recipe failed. {' '.join(run.trial.notes)}")
    remarks, rest = bullets(findings[:_FINDINGS]), findings[_FINDINGS:]
    if rest:
        remarks += f"<details><summary>More findings ({len(rest)})</summary>{bullets(rest)}</details>"
    notes = bullets([*run.study.workload.notes, *run.trial.notes], faint=True)
    return title + verdict(run, other) + remarks + notes


def layer(modules: Sequence[str], run: Run, other: Run, patterns: Sequence[str], *, live: bool) -> str:
    """What is known of the selected layers, with the button that keeps them in FP32."""

    def inside(table: pd.DataFrame) -> pd.DataFrame:
        paths = [path for path in table["module"].unique() if layers.is_inside(path, modules)]
        return table[table["module"].isin(paths)]

    facts = []
    if run.trial.ops:
        own, others = (inside(one.rows("ops"))["self_ms"].sum() for one in (run, other))
        fused = any(layers.is_inside(path, modules) for row in run.trial.ops for path in row["covers"])
        time = "fused into another layer" if fused and not own else f"{figure(own)} ms"
        facts.append(f"{time} against {figure(others)}" if other != run and other.trial.ops else time)
        facts.append(f"conversions: {inside(run.rows('conversions'))['count'].sum():.0f}")
    if len(errors := inside(run.rows("errors"))["local_error"].dropna()):
        caveat = run.study.workload.caveat_for(run.study.workload.batch)
        facts.append(f"local error: {percent(errors.max())}{caveat and f' on {caveat}'}")
    recipe, action = run.trial.recipe, ""
    if live and recipe.precision in ("bf16", "fp16"):
        kept = set(patterns) <= set(recipe.keep_fp32)
        action = button(
            f"Back to {recipe.precision.upper()}" if kept else "Keep in FP32", "keep", pressed=not kept
        )
    text = f'<b>{escape(listing(patterns))}</b><div class="bf16lab-help">{escape(" · ".join(facts))}</div>'
    return f'<div class="bf16lab-layer"><div>{text}</div>{action}{button("Clear", "deselect")}</div>'


def code(choice: Choice) -> str:
    text = choice.task.code(choice.recipe)
    copy = button("Copy code", "copy", text)
    return f'<div class="bf16lab-section"><b>Use this recipe</b>{copy}</div><pre>{escape(text)}</pre>'


def history(state: DashboardState, against: Choice | None) -> str:
    """A table of all runs, newest first. A button's argument is the run's place in `state.history`."""
    rows = []
    for index, choice in reversed(list(enumerate(state.history))):
        if (run := state.run_of(choice)) is None:
            continue
        trial, cells, actions = run.trial, ["failed", "", ""], ""
        if trial.status == "ok":
            mark = "*" if run.study.workload.caveat else ""
            speed = run.row["speedup"]
            error = percent(trial.error) + mark + run.on_part(trial.error_samples)
            cells = [f"{speed:.2f}x", error, figure(trial.peak_mb)]
        if choice != state.choice:
            actions = button("Show", "show", index)
            if trial.status == "ok":
                actions += button("Compare", "compare", index, pressed=choice == against)
        name = f'{_named(run.label)}<div class="bf16lab-help">{escape(choice.setup.words())}</div>'
        current = ' class="bf16lab-current"' if choice == state.choice else ""
        rows.append(f"<tr{current}>{''.join(f'<td>{cell}</td>' for cell in (name, *cells, actions))}</tr>")
    if not rows:
        return ""
    head = "".join(f"<th>{name}</th>" for name in ("History", "speedup", "error", "peak MB", ""))
    random = any(study.workload.caveat for study in list(state.studies.values()))
    note = '<div class="bf16lab-help">* On random weights or inputs.</div>' if random else ""
    return f'<div class="bf16lab-history"><table><tr>{head}</tr>{"".join(rows)}</table></div>{note}'
