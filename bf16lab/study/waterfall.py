"""The gain of each step from FP32 eager to fully fused BF16."""

from itertools import pairwise

import pandas as pd

from bf16lab.core.recipe import Recipe
from bf16lab.tasks.ladder import ROUTES


def waterfall(summary: pd.DataFrame) -> pd.DataFrame:
    """A row for each measured step. One that is missing or failed is merged into the next.

    A route with a single step explains nothing, and is left out.
    """
    speedups: dict[str, float] = dict(
        summary.loc[summary["speedup"].notna(), ["recipe", "speedup"]].itertuples(index=False)
    )
    start_ms = summary["median_ms"].iloc[0]
    rows = []
    for route, steps in ROUTES.items() if summary["recipe"].iloc[0] == Recipe().label else ():
        reached, names = [], []
        for name, recipe in steps.items():
            names.append(name)
            if recipe.label in speedups:
                reached.append((" + ".join(names), recipe.label, speedups[recipe.label]))
                names = []
        if len(reached) <= 2:
            continue
        for (_, _, before), (name, label, after) in pairwise([reached[0], *reached]):
            # Times come from the paired ratios, so a machine that drifts between trials fakes no step.
            ms = start_ms / after
            rows.append((route, name, label, ms, ms - start_ms / before, after / before, after))
    return pd.DataFrame(rows, columns=["route", "step", "recipe", "ms", "change_ms", "gain", "speedup"])
