"""Plain sentences about a study, each with its evidence and the toggle to try.

Each finder yields what the measurements support, or nothing. To add one, list it in `_FINDERS`.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from bf16lab.core.messages import interval, listing, place
from bf16lab.core.recipe import BEST_BF16, BEST_FP32, Recipe
from bf16lab.study.measurements import Measurements

#: Overheads below this share of a call are not worth a sentence.
_NOTABLE = 0.05


def _measured(study: Measurements) -> pd.DataFrame:
    """The timed recipes other than the baseline, fastest first."""
    rows = study.summary.iloc[1:].dropna(subset="speedup")
    return rows.sort_values("speedup", ascending=False).set_index("recipe")


def _marked(study: Measurements, label: object) -> str:
    caveat = study.workload.caveat_for(study.trials[study.labels.index(str(label))].error_samples)
    return f" (on {caveat})" if caveat else ""


def recommendable(study: Measurements) -> pd.DataFrame:
    """The recipes that could be recommended, fastest first."""
    rows = _measured(study)
    rows = rows[rows["error"] < math.inf]
    for column in study.task.columns:
        if column.is_error:
            rows = rows[rows[column.name] < math.inf]
    return rows.loc[[label for label in rows.index if study.task.recommends(study.recipes[label])]]


def fastest(study: Measurements) -> str:
    """The label of the fastest recipe that can be recommended, or else the baseline's."""
    return str(next(iter(recommendable(study).index), study.labels[0]))


#: Drift does not make a speedup this large.
_CLEAR_IN_ONE_ROUND = 1.5


def _verdict(study: Measurements) -> Iterator[str]:
    rows = recommendable(study)
    if rows.empty:
        return
    best, baseline = rows.iloc[0], study.labels[0]
    speed = f"{best['speedup']:.2f}x ({interval(best['speedup_low'], best['speedup_high'])})"
    if best["speedup_low"] > 1 or (math.isnan(best["speedup_low"]) and best["speedup"] > _CLEAR_IN_ONE_ROUND):
        yield (
            f"The fastest recipe runs at {speed} the speed of {baseline}, with a relative error of "
            f"{best['error']:.2g}{_marked(study, best.name)}: use {study.recipes[str(best.name)]!r}."
        )
    else:
        yield f"No recipe here clearly beats {baseline}: the fastest, {best.name}, runs at {speed} its speed."


def _emulation(study: Measurements) -> Iterator[str]:
    for precision in dict.fromkeys(recipe.precision for recipe in study.recipes.values()):
        own, fp32 = (study.machine.capability(name, study.workload.device) for name in (precision, "fp32"))
        if own and fp32 and own.support == "emulated" and own.gflops and fp32.gflops:
            yield (
                f"{precision.upper()} is emulated on this device: a matmul reaches {own.gflops:.0f} GFLOP/s against "
                f"{fp32.gflops:.0f} in FP32. The error figures still hold; for speed, try {study.task.best_fp32!r}."
            )


def _kernel_share(study: Measurements) -> Iterator[str]:
    speedups = _measured(study)["speedup"]
    if study.trials[0].recipe != Recipe() or not {BEST_FP32.label, BEST_BF16.label} <= set(speedups.index):
        return
    kernels, total = speedups[BEST_FP32.label], speedups[BEST_BF16.label]
    if total > kernels > 1.1:
        fp32 = study.machine.capability("fp32", study.workload.device)
        cause = ""
        if fp32 and fp32.gflops and fp32.stock_gflops and fp32.gflops > 1.2 * fp32.stock_gflops:
            cause = f" Stock FP32 linears reach {fp32.stock_gflops:.0f} GFLOP/s here, and oneDNN's {fp32.gflops:.0f}."
        yield (
            f"Of the {total:.2f}x with BF16, {kernels:.2f}x ({math.log(kernels) / math.log(total):.0%} of the gain) "
            f"comes from better kernels and {total / kernels:.2f}x from precision.{cause} "
            f"{BEST_FP32!r} keeps that part at no cost in accuracy."
        )


def _overheads(study: Measurements) -> Iterator[str]:
    table, totals = study.conversions, study.ops.groupby("recipe")["self_ms"].sum()
    weight, cast = table["tensor"] == "weight", table["kind"] == "cast"
    cases: list[tuple[str, pd.Series[bool], Callable[[Recipe], bool], str]] = [
        ("Weight casts", weight & cast, lambda r: r.casting == "autocast", 'casting="precast" removes them'),
        (
            "Weight reorders",
            weight & (table["kind"] == "reorder"),
            lambda r: r.fusion in ("none", "fold") and not study.task.why_refused(Recipe(fusion="graph")),
            'fusion="graph" packs the weights once',
        ),
        (
            "Layout conversions of activations",
            ~weight & ((table["kind"] == "reorder") | (table["channels_last"] != "")),
            lambda r: r.layout == "native",
            'layout="channels_last" avoids most of them',
        ),
        (
            "Activation casts",
            ~weight & cast,
            lambda r: r.casting != "full",
            'casting="full" needs fewer, and errs more',
        ),
    ]
    for what, chosen, applies, advice in cases:
        spent = table[chosen].groupby("recipe")[["ms", "count"]].sum()
        # Reorders are timed in calls of their own, so on a busy machine they can exceed the whole.
        shares = (spent["ms"] / totals).loc[lambda share: share < 1]
        shares = shares[[applies(study.recipes[label]) for label in shares.index]]
        if not shares.empty and shares.max() >= _NOTABLE:
            label = str(shares.idxmax())
            count = spent["count"][label]
            yield f"{what} take {shares.max():.0%} of a call under {label} ({count:.0f} of them); {advice}."


def _layout_exits(study: Measurements) -> Iterator[str]:
    table, totals = study.conversions, study.ops.groupby("recipe")["self_ms"].sum()
    for label in _measured(study).index:
        exits = table[(table["recipe"] == label) & (table["channels_last"] == "leaves")]
        if study.recipes[label].layout == "channels_last" and exits["ms"].sum() > 0.02 * totals.get(
            label, math.inf
        ):
            where = listing(map(place, exits.sort_values("ms", ascending=False)["module"]))
            yield (
                f"Under {label} the model falls out of channels_last in {where}, for "
                f'{exits["ms"].sum() / totals[label]:.0%} of a call; compare layout="native".'
            )
            return


def _overflow(study: Measurements) -> Iterator[str]:
    row: Any
    for row in study.errors[study.errors["first_nonfinite"].astype(bool)].head(2).itertuples():
        size = f", where FP32 reaches {row.max_abs:.3g}" if row.overflow else ""
        advice = (
            f"try keep_fp32={row.module!r}, or tune()" if row.module else 'try precision="bf16" or "fp32"'
        )
        yield f"Under {row.recipe}, values first overflow or turn NaN in {place(row.module)}{size}; {advice}."


def _hidden_damage(study: Measurements) -> Iterator[str]:
    table = study.outputs.dropna(subset=["top1", "relative"])
    hidden = table[(table["top1"] > 0) & (table["relative"] < 0.02)]
    if study.task.tunable and not hidden.empty:
        row = hidden.sort_values("top1").iloc[-1]
        yield (
            f"Under {row['recipe']}, {row['top1']:.1%} of top-1 choices change{_marked(study, row['recipe'])}, "
            f"although the relative error is {row['relative']:.2%} ({row['centred']:.2%} mean-centred); "
            'try tune(metric="kl").'
        )


def _broken_gradients(study: Measurements) -> Iterator[str]:
    sums = study.gradients.groupby("recipe", sort=False)[["flushed", "nonzero", "nonfinite"]].sum()
    row: Any
    for row in sums.itertuples():
        recipe = study.recipes[row.Index]
        advice = "loss_scaling=True" if not recipe.loss_scaling else 'precision="bf16"'
        if recipe.precision == "fp16" and row.nonfinite:
            yield f'Under {row.Index}, {row.nonfinite:,} gradient values overflow; try precision="bf16".'
        elif recipe.precision == "fp16" and row.flushed > 0.01 * row.nonzero:
            yield f"Under {row.Index}, {row.flushed / row.nonzero:.0%} of the gradients flush to zero; try {advice}."


_FINDERS = (
    _verdict,
    _emulation,
    _overflow,
    _broken_gradients,
    _kernel_share,
    _overheads,
    _layout_exits,
    _hidden_damage,
)


def findings(study: Measurements) -> list[str]:
    return [sentence for finder in _FINDERS for sentence in finder(study)]
