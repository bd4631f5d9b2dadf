"""The task of docs/architecture.md takes one new file and one entry in a list."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import BF16, mlp

import bf16lab
from bf16lab import Dashboard, Recipe, Study, Workload, compare, tasks

PACKAGE = Path(bf16lab.__file__).parent
PAGE = Path(__file__).parents[2] / "docs/architecture.md"
SOURCE = re.search(r"## Add a task.*?```python\n(.*?)```", PAGE.read_text(), flags=re.DOTALL)[1]


@pytest.fixture
def twice():
    scope = {"__name__": "notebook"}
    exec(SOURCE, scope)
    tasks.TASKS.append(scope["TWICE"])
    yield
    tasks.TASKS.remove(scope["TWICE"])


def test_one_file_and_one_entry_reach_the_command_line(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "bf16lab")
    (copy / "tasks/twice.py").write_text(SOURCE)
    registry = copy / "tasks/__init__.py"
    listed = registry.read_text().replace("    TRAINING,\n]", "    TRAINING,\n    TWICE,\n]")
    registry.write_text(f"from bf16lab.tasks.twice import TWICE\n{listed}")
    (tmp_path / "mine.py").write_text(
        "import torch, bf16lab\nmine = bf16lab.Workload(torch.nn.Linear(4, 4), torch.ones(2, 4))"
    )
    command = ["compare", "mine.py:mine", "--task=twice", "--time-limit=0.05", "--tables"]
    done = subprocess.run(
        [sys.executable, "-m", "bf16lab", *command],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    heading, header, *rows = done.stdout.splitlines()
    assert heading.startswith("Two calls of Linear")
    assert "first over second" in header
    assert [row.split()[0] for row in rows[:2]] == ["fp32", "bf16"]


def test_it_is_measured_tabulated_saved_and_opened(twice, tmp_path):
    workload = Workload(mlp(), torch.randn(3, 16))
    study = compare(workload, [BF16, Recipe(fusion="compile")], task="twice", time_limit=0.05)
    summary = study.summary
    assert summary["status"].tolist() == ["ok", "ok", "failed"]
    assert "do not repay compiling" in summary["notes"][2]
    assert (summary.loc[:1, ["median_ms", "first_ms", "second_ms"]] > 0).all(axis=None)
    assert summary["first_over_second"][1] == summary["first_ms"][1] / summary["second_ms"][1]
    assert summary["error"][0] == 0 < summary["error"][1] < 0.05
    assert study.ops.query("recipe == 'bf16' and op == 'linear'")["calls"].tolist() == [2, 2]
    assert set(study.errors["recipe"]) == {"bf16"}

    opened = Study.load(study.save(tmp_path / "a.json"))
    for table in ("summary", "ops", "conversions", "errors", "outputs"):
        assert getattr(opened, table).equals(getattr(study, table))
    assert "One step: first, second" in opened.report(tmp_path / "a.html").read_text()
    options = Dashboard(opened).controls.inputs["task"].options
    assert ("twice", "twice", "Time two calls in a row.") in [option[:3] for option in options]


def test_a_study_of_an_unknown_task_or_phase_is_refused():
    text = (Path(__file__).parents[1] / "studies/format-2.json").read_text()
    with pytest.raises(ValueError, match=r"Unknown task 'twice'.*workload"):
        Study.from_json(text.replace('"task":"training"', '"task":"twice"'))
    with pytest.raises(ValueError, match=r"trials\[0\]\.phases_ms"):
        Study.from_json(text.replace('"phases_ms":{"forward"', '"phases_ms":{"first"'))


def test_no_file_outside_tasks_compares_with_a_tasks_name():
    names, found = {task.name for task in tasks.TASKS}, []
    for path in PACKAGE.rglob("*.py"):
        # In transforms/ and core/, "training" is the attribute of a module.
        if path.relative_to(PACKAGE).parts[0] in ("tasks", "transforms", "core"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Compare, ast.MatchValue)):
                constants = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                found += [(path.name, node.lineno, name) for name in constants & names]
    assert found == []
