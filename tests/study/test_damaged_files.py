"""A file is either refused on opening, with the field's name, or whole enough for every table and plot."""

import json
import random
import resource
from pathlib import Path

import psutil
import pytest

from bf16lab import Study
from bf16lab.experiments.sweeping import Sweep
from bf16lab.plots import report
from bf16lab.study import files

SAVED = Path(__file__).parents[1] / "studies"
VALUES = [
    None,
    True,
    -1,
    0,
    0.0,
    1e308,
    10**400,
    "",
    "x",
    [],
    [[]],
    ["x"],
    {},
    {"float": "nan"},
    {"float": "inf"},
]


def places(value, path=()):
    if isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else list(enumerate(value))[:3]:
            yield (*path, key)
            yield from places(item, (*path, key))


def edited(name, count, seed=0):
    """Texts that differ from the file in one place. Each kind of place is as likely as any other."""
    text, chance, kinds = (SAVED / name).read_text(), random.Random(seed), {}
    for path in places(json.loads(text)):
        kinds.setdefault(tuple(key for key in path if isinstance(key, str)), []).append(path)
    for _ in range(count):
        *path, key = chance.choice(chance.choice(list(kinds.values())))
        owner = document = json.loads(text)
        for step in path:
            owner = owner[step]
        if chance.random() < 0.2:
            del owner[key]
        else:
            owner[key] = chance.choice(VALUES)
        yield json.dumps(document)


def use(study, folder):
    repr(study), study._repr_html_(), study.line_up(), study.waterfall, study.to_json()
    study.export_trace(folder / "trace.json")
    for label in study.summary.query("status == 'ok'")["recipe"][-1:]:
        study.report(folder / "report.html", label)  # It holds every other table, and every plot.


@pytest.mark.parametrize("name", sorted(path.name for path in SAVED.iterdir()))
def test_single_edits(name, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "get_plotlyjs", str)
    path, refused = tmp_path / "edited.json", []
    for text in edited(name, 40):
        path.write_text(text)
        try:
            opened = (Sweep if "sweep" in name else Study).load(path)
        except ValueError as error:
            refused.append(str(error))
            continue
        if isinstance(opened, Sweep):
            repr(opened), opened._repr_html_(), opened.plot(), opened.best
        else:
            use(opened, tmp_path)
    assert 20 < len(refused) < 40
    assert [text for text in refused if "`" not in text and "bf16lab" not in text] == []


def test_the_field_is_named_in_a_study_and_in_a_sweep(tmp_path):
    study, sweep = (json.loads((SAVED / name).read_text()) for name in ("format-1.json", "sweep-1.json"))
    study["trials"][1]["ops"][2]["self_ms"] = "fast"
    with pytest.raises(ValueError, match=r"trials\[1\]\.ops\[2\]\.self_ms"):
        Study.from_json(json.dumps(study))
    sweep["points"][1]["study"]["machine"]["threads"] = 0
    (tmp_path / "a.json").write_text(json.dumps(sweep))
    with pytest.raises(ValueError, match=r"points\[1\]\.study\.machine\.threads"):
        Sweep.load(tmp_path / "a.json")


def test_the_first_sweep_format_opens_whole():
    saved, sweep = json.loads((SAVED / "sweep-1.json").read_text()), Sweep.load(SAVED / "sweep-1.json")
    assert sweep.summary["batch"].tolist() == [1, 1, 4, 4]
    for before, point in zip(saved["points"], sweep.points, strict=True):
        for old, trial in zip(before["study"]["trials"], point.study.trials, strict=True):
            assert (trial.samples_ms, trial.error, trial.outputs) == (
                old["samples_ms"],
                old["error"],
                old["outputs"],
            )


def test_the_shipped_studies_open():
    for path in (SAVED.parent.parent / "data").glob("*.json"):
        assert Study.load(path).trials


def test_a_limit_on_the_address_space_counts(monkeypatch):
    limit = psutil.Process().memory_info().vms + (100 << 20)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    with pytest.raises(ValueError, match="too large to open: it may need 300 MB"):
        Study.from_json(" " * (10 << 20))


def test_a_file_that_is_too_large_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(300 << 20)
    with pytest.raises(ValueError, match="over the limit of 256 MB"):
        Study.load(tmp_path / "huge.json")
    monkeypatch.setattr(files, "free_bytes", lambda: 1000)
    with pytest.raises(ValueError, match="too large to open"):
        Study.load(SAVED / "format-1.json")
