"""The `bf16lab` command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bf16lab import Study, probe_hardware
from bf16lab.cli import main

ROOT = Path(__file__).parents[2]
MODEL = """
import torch
from bf16lab import Workload
from width import WIDTH

class Mine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(WIDTH, 4)

    def forward(self, x):
        return self.layer(x)

def make():
    print("chatter")
    torch.manual_seed(0)
    return Workload(Mine().eval(), torch.randn(2, WIDTH))

def overflowing():
    workload = make()
    workload.args[0].mul_(1e6)
    return workload

def bare():
    return Mine()

def unfit():
    return Workload(Mine(), torch.randn(2, 3))
"""
QUICK = ["--time-limit", "0.05", "--tables"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "mine.py").write_text(MODEL)
    (folder / "width.py").write_text("WIDTH = 16")
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        try:
            code = main(words)
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_compare_prints_the_study_that_it_saves(run):
    files = ["--save", "a.json", "--report", "a.html"]
    code, out, _ = run(
        "compare", "mine.py:make", "--recipe", "BF16 graph", "--batch=3", "--json", *files, *QUICK
    )
    printed, study = strict_json(out), Study.load("a.json")
    assert code == 0
    assert [row["recipe"] for row in printed["summary"]] == study.labels == ["fp32", "bf16 graph"]
    for column in ("speedup", "error"):
        assert [row[column] for row in printed["summary"]] == pytest.approx(study.summary[column].tolist())
    assert printed["workload"]["inputs"] == "3x16"
    assert f"{study.summary['speedup'][1]:.2f}x" in Path("a.html").read_text()


@pytest.mark.parametrize(
    ("function", "options", "code", "reason"),
    [
        ("make", ["--recipe=bf16", "--budget=0.05", "--min-speedup=1e-9"], 0, ""),
        ("make", ["--recipe=bf16", "--budget=0"], 1, "over the budget of 0"),
        ("make", ["--recipe=bf16", "--min-speedup=1e9"], 1, "under 1e+09x"),
        ("make", ["--recipe=bf16", "--recipe=bf16 keep=lair"], 1, "Did you mean 'layer'"),
        ("overflowing", ["--recipe=fp16", "--budget=1e9"], 1, "errs by inf"),
    ],
)
def test_the_exit_code_says_whether_the_limits_hold(run, function, options, code, reason):
    actual, out, err = run("compare", f"mine.py:{function}", "--json", *options, *QUICK)
    assert actual == code
    assert len(strict_json(out)["missed"]) == code
    assert reason in err


def test_tune_misses_only_a_budget_that_no_low_precision_meets(run):
    code, out, _ = run(
        "tune", "mine.py:make", "--precision=bf16", "--budget=0.05", "--time-limit=60", "--json"
    )
    assert (code, strict_json(out)["recipe"][:4]) == (0, "bf16")
    code, out, err = run("tune", "mine.py:make", "--precision=bf16", "--budget=0", "--time-limit=60")
    assert (code, out[:4]) == (1, "fp32")
    assert "No low precision meets" in err


def test_hardware(run):
    rows = strict_json(run("hardware", "--json")[1])["capabilities"]
    assert next(row["support"] for row in rows if row["precision"] == "bf16") == probe_hardware().support(
        "bf16"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["resnet81"], "Did you mean 'resnet18'"),
        (["digits", "--recipe", "bf16 grpah"], "Did you mean 'graph'"),
        (["digits", "--recipe", "bf16 fp16"], "precision twice"),
        (["digits", "--save", "nowhere/a.json"], "no folder nowhere"),
        (["digits", "--budget", "nan"], "0 or more"),
        (["digits", "--batch", "0"], "batch must be"),
        (["digits", "--save", "width.py"], "holds something else"),
        (["digits", "--save", "b.json", "--report", "./b.json"], "the same file"),
        (["mine.py"], "mine.py:make"),
        (["yours.py:make"], "yours.py"),
        (["mine.py:mkae"], "Did you mean 'make'"),
        (["mine.py:bare"], "must return a Workload"),
        (["mine.py:make", "--length=3"], "--length does not apply"),
        (["mine.py:unfit"], "shapes cannot be multiplied"),
    ],
)
def test_bad_input(run, words, message):
    code, out, err = run("compare", *words)
    assert (code, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


def test_lab_never_overwrites(run, tmp_path):
    assert run("lab", str(tmp_path), "--copy-only")[0] == 0
    edited, deleted, *rest = sorted(tmp_path.glob("notebooks/*"))
    assert 2 + len(rest) == len(list(ROOT.glob("notebooks/*.ipynb")))
    assert len(list(tmp_path.glob("data/*"))) == len(list(ROOT.glob("data/*")))
    edited.write_text("mine")
    deleted.unlink()
    assert edited.name in run("lab", str(tmp_path), "--copy-only")[1]
    assert edited.read_text() == "mine"
    assert deleted.read_bytes() == (ROOT / "notebooks" / deleted.name).read_bytes()


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "bf16lab", "compare", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert "--min-speedup" in done.stdout
    assert "torch" not in done.stderr
