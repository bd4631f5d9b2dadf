"""The standard recipes, and the two routes through them from FP32 eager to fully fused BF16."""

from dataclasses import replace
from itertools import pairwise

import pandas as pd

from bf16lab.core.recipe import BEST_BF16, BEST_FP32, TRAINING_BF16, Recipe

_PRECAST = Recipe(precision="bf16")

#: Both routes end at the same recipe. The first shows what BF16 itself is worth; the second, each toggle.
ROUTES: dict[str, dict[str, Recipe]] = {
    "kernels first": {"FP32 eager": Recipe(), "FP32 on the best kernels": BEST_FP32, "precision": BEST_BF16},
    "precision first": {
        "FP32 eager": Recipe(),
        "precision": replace(_PRECAST, casting="autocast"),
        "weights cast once": _PRECAST,
        "layout": replace(_PRECAST, layout="channels_last"),
        "folding": replace(BEST_BF16, fusion="fold"),
        "fusion and prepacking": BEST_BF16,
    },
}
STANDARD_LADDER = (BEST_FP32, *list(ROUTES["precision first"].values())[1:])
TRAINING_LADDER = (
    Recipe(layout="channels_last"),
    *list(ROUTES["precision first"].values())[1:4],
    replace(TRAINING_BF16, update="split"),
)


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
        for (_, _, before), (name, label, after) in pairwise(
            [reached[0], *reached] if len(reached) > 2 else []
        ):
            # Times come from the paired ratios, so a machine that drifts between trials fakes no step.
            rows.append(
                (
                    route,
                    name,
                    label,
                    start_ms / after,
                    start_ms / after - start_ms / before,
                    after / before,
                    after,
                )
            )
    return pd.DataFrame(rows, columns=["route", "step", "recipe", "ms", "change_ms", "gain", "speedup"])
