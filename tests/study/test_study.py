"""Saving, loading, findings, and how a study and its plots show."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import BF16, GRAPH
from torch import nn

from bf16lab import Recipe, Study, Workload, compare, formats, plots
from bf16lab.core.recipe import BEST_BF16
from bf16lab.study import Trial, files

TABLES = ("summary", "ops", "conversions", "errors", "gradients", "outputs", "passes", "waterfall")
MARKUP = '<img src=x onerror="alert(1)">$x$'
SAVED = Path(__file__).parents[1] / "studies"


@pytest.fixture(scope="module")
def study():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten())
    model.add_module(MARKUP, nn.Linear(144, 5))
    workload = Workload(model.eval(), torch.full((2, 3, 8, 8), 1e5), name=MARKUP, random_weights=True)
    recipes = [
        GRAPH,
        BF16,
        Recipe(precision="fp16"),
        Recipe(precision="tf32"),
        replace(BF16, keep_fp32=MARKUP),
        BEST_BF16,
    ]
    return compare(workload, recipes, time_limit=0.05)


def figures(study):
    return [
        plots.speedup(study.summary),
        plots.waterfall(study.waterfall),
        *(plots.op_time(study.ops, by) for by in ("kind", "module")),
        plots.icicle(study.ops),
        plots.conversions(study.conversions),
        plots.roofline(study.ops, study.machine),
        plots.error_by_depth(study.errors),
        plots.exponents(study.errors),
    ]


def test_a_saved_study_opens_whole(study, tmp_path):
    path = study.save(tmp_path / "a.json")
    json.loads(path.read_text(), parse_constant=pytest.fail)
    loaded = Study.load(path)
    for table in TABLES:
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(study, table))
    assert (loaded.machine, loaded.workload, loaded.recipes) == (study.machine, study.workload, study.recipes)


@pytest.mark.parametrize("version", range(1, files.VERSION + 1))
def test_every_released_format_opens_whole(version, tmp_path):
    path = SAVED / f"format-{version}.json"
    loaded = Study.load(path)
    absent = {"inference": ["gradients"], "training": ["passes", "waterfall"]}[loaded.workload.task]
    assert [table for table in TABLES if getattr(loaded, table).empty] == absent
    assert len(figures(loaded)) == 9
    before, after = (json.loads(file.read_text()) for file in (path, loaded.save(tmp_path / "again.json")))
    assert holds(after, before | {"version": files.VERSION})


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_a_failed_save_leaves_the_old_file_and_nothing_else(study, tmp_path, monkeypatch):
    path = tmp_path / "a.json"
    path.write_text("old")

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        study.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-40], "cut short"),
        (lambda text: '{"cells": []}', "not a bf16lab study"),
        (lambda text: text.replace(f'"version":{files.VERSION}', '"version":99'), "Upgrade bf16lab"),
        (lambda text: text.replace('"samples_ms":[]', '"samples_ms":["x"]'), "damaged"),
        (lambda text: text.replace('"machine"', '"engine"'), "damaged"),
    ],
)
def test_bad_files_say_what_is_wrong(study, tmp_path, spoil, message):
    path = study.save(tmp_path / "a.json")
    path.write_text(spoil(path.read_text()))
    with pytest.raises(ValueError, match=message):
        Study.load(path)


def test_names_stay_text_and_random_weights_are_marked(study):
    assert "<img" not in study._repr_html_()
    for figure in figures(study):
        shown = json.dumps(json.loads(figure.to_json()))
        assert "<img" not in shown
        assert "$x" not in shown
    assert "error (random weights)" in repr(study)
    assert "random weights" in study.summary["notes"][1]
    assert set(study.errors["caveat"]) == set(study.outputs["caveat"]) == {"random weights"}
    assert "random weights" in plots.error_by_depth(study.errors).layout.title.text


def test_plots_hold_the_tables_values_and_offer_no_upload(study):
    assert list(plots.speedup(study.summary).data[0].x) == study.summary["speedup"].fillna(0).tolist()
    total = study.ops.query("recipe == 'fp32'")["self_ms"].sum()
    assert sum(plots.icicle(study.ops, "fp32").data[0].values) == pytest.approx(total)
    assert sum(plots.op_time(study.ops, "module", most=2).data[0].x) == pytest.approx(total)
    assert '"showSendToCloud": false' in plots.spacing(formats.spacing()).to_html(include_plotlyjs=False)


def test_a_study_without_tables_still_plots(study):
    bare = replace(study, trials=[Trial(recipe=Recipe(), samples_ms=[1.0])])
    assert [bool(figure.data) for figure in figures(bare)] == [True] + [False] * 8
    assert bare.findings == []


def test_hundreds_of_modules_fold_into_a_few_rows(study):
    row = study.ops.iloc[0].to_dict()
    ops = pd.DataFrame(
        [row | {"module": f"layer.{n}.{name}", "self_ms": 1.0} for n in range(99) for name in "ab"]
    )
    figure = plots.op_time(ops, "module")
    assert dict(zip(figure.layout.yaxis.ticktext, figure.data[0].x, strict=True)) == {
        "layer.*.a": 99,
        "layer.*.b": 99,
    }


def test_findings_follow_from_the_measurements(study):
    def trial(recipe, speedup, **more):
        return Trial(
            recipe=recipe, samples_ms=[100 / speedup] * 8, baseline_ms=[100.0] * 8, error=0.01, **more
        )

    cast = {
        "module": "a",
        "kind": "cast",
        "tensor": "weight",
        "source": "",
        "target": "",
        "count": 7,
        "ms": 41.0,
    }
    op = study.trials[0].ops[0] | {"self_ms": 100.0}
    autocast = trial(replace(BF16, casting="autocast"), 1.0, conversions=[cast], ops=[op])
    trials = [Trial(recipe=Recipe()), trial(GRAPH, 2.3), autocast, trial(BEST_BF16, 4.6)]
    text = " ".join(replace(study, trials=trials).findings)
    assert f"use {BEST_BF16!r}" in text
    assert "2.30x (55% of the gain) comes from better kernels and 2.00x from precision" in text
    assert 'Weight casts take 41% of a call under bf16 autocast (7 of them); casting="precast"' in text
    assert any("Under fp16, values first overflow or turn NaN in 0" in finding for finding in study.findings)
