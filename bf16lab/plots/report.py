"""A study as one HTML page that needs no network."""

from html import escape

import pandas as pd
from plotly.offline import get_plotlyjs

from bf16lab.core.display import as_html_table, bullets
from bf16lab.core.messages import figure
from bf16lab.plots.views import VIEWS
from bf16lab.study import Measurements, display
from bf16lab.study.run import Run, verdict

#: The most rows of one table. A saved study has them all.
MAX_ROWS = 300
#: Each table, with the column by which its largest rows are chosen.
_TABLES = {
    "outputs": "relative",
    "ops": "self_ms",
    "conversions": "ms",
    "errors": "local_error",
    "gradients": "distance",
    "passes": "left",
}
_POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"
_STYLE = """
:root { color-scheme: light dark; font: 14px/1.45 system-ui, sans-serif; }
body { max-width: 980px; margin: 28px auto; padding: 0 16px; }
h1 { font-size: 21px; overflow-wrap: anywhere; }
h2 { margin-top: 28px; font-size: 17px; border-bottom: 1px solid #8884; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
tbody tr:nth-child(odd), pre { background: #8882; }
pre { padding: 10px; white-space: pre-wrap; }
details { overflow-x: auto; } details td { white-space: nowrap; } summary { cursor: pointer; }
"""


def page(study: Measurements, label: str) -> str:
    run, card = Run(study, label), display.card(study)
    recipe, machine, title = run.trial.recipe, study.machine, escape(card.title)
    code = study.task.code(recipe)
    parts = [
        f"<h1>{title}</h1><p><b>{escape(label)}</b> against {escape(study.labels[0])}</p>",
        verdict(run, run.baseline),
        bullets(card.findings),
        f"<pre>{escape(code)}</pre><h2>Recipes</h2>",
        as_html_table(card.rows),
        bullets(card.notes, faint=True),
    ]
    for name, view in VIEWS.items():
        figures = [one for one in view(run, run.baseline) if one.data]
        if figures:
            parts.append(f"<h2>{name}</h2>")
        parts += [
            one.to_html(full_html=False, include_plotlyjs=False, default_height=f"{one.layout.height}px")
            for one in figures
        ]
    parts += ["<h2>Tables</h2>", *(_table(name, getattr(study, name)) for name in _TABLES)]
    versions = as_html_table([["measured", *machine.versions], [study.created, *machine.versions.values()]])
    parts += ["<h2>Machine</h2>", machine.as_html(), versions]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{_STYLE}</style>'
        f"<script>{get_plotlyjs()}</script><body>{''.join(parts)}</body></html>"
    )


def _table(name: str, table: pd.DataFrame) -> str:
    if table.empty:
        return ""
    shown = table.drop(columns=["exponents", "covers", "fused_with"], errors="ignore")
    extent = f"{len(table):,} rows"
    if len(table) > MAX_ROWS:
        shown = shown.sort_values(_TABLES[name], ascending=False, kind="stable").head(MAX_ROWS)
        extent = f"the first {MAX_ROWS} of {extent}, by {_TABLES[name]}"
    rows = [
        [figure(value) if isinstance(value, float) else str(value) for value in row]
        for row in shown.itertuples(index=False)
    ]
    return (
        f"<details><summary>{name}: {extent}</summary>{as_html_table([list(shown.columns), *rows])}</details>"
    )
