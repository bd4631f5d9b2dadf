"""The dashboard's logic, without a browser."""

import json
import time
from pathlib import Path

import pytest
import torch
from helpers import BF16, cnn, images

from bf16lab import Dashboard, Recipe, Study, Workload
from bf16lab.widgets import state

NAME = "<i>mine</i>"


@pytest.fixture
def workload():
    loss = torch.nn.functional.cross_entropy
    return Workload(cnn(), images(), name=NAME, target=torch.tensor([0, 3]), loss=loss)


@pytest.fixture
def board(workload, monkeypatch):
    monkeypatch.setattr(state, "_TIME_LIMIT", 0.05)
    dashboard = Dashboard(workload, BF16)
    dashboard.wait(120)
    yield dashboard
    dashboard.close()


def choose(board, **values):
    for name, value in values.items():
        board.controls.inputs[name].value = value
    return board.wait(120)


def figures(board, view):
    board.view.value = view
    return [json.loads(text) for text in board._figures.figures]


def refusals(board, name):
    return {value: reason for value, _, _, reason in board.controls.inputs[name].options if reason}


def test_quick_toggling_measures_the_last_choice_and_shows_nothing_stale(board):
    with board._state._lock:  # So that no result can arrive between the toggles.
        for fusion in ("compile", "graph", "fold"):
            board.controls.inputs["fusion"].value = fusion
            assert "95%" not in board._verdict.value
            assert board._figures.figures == []
    study = board.wait(120)
    assert study.labels == ["fp32", "bf16", "bf16 fold"]
    assert figures(board, "Speedup")[0]["data"][0]["x"] == study.summary["speedup"].tolist()
    board.controls.inputs["fusion"].value = "none"
    assert board.wait(0) is study
    assert f"{study.summary['speedup'][1]:.2f}x" in board._verdict.value
    assert "<i>" not in board._verdict.value + board._history.value


def test_every_view_draws_for_both_tasks_and_for_the_baseline(board):
    for task, precision in [("inference", "fp32"), ("training", "bf16"), ("training", "fp32")]:
        assert choose(board, task=task, precision=precision).workload.task == task
        drawn = {view for view in board.view.options if figures(board, view)}
        assert drawn == {"Speedup", "Ops", "Modules", "Conversions", "Error"} | {task.title()} - {"Inference"}
    assert board.recipe == Recipe()


def test_what_cannot_work_is_disabled_with_its_reason(board, workload):
    assert refusals(board, "fusion").keys() <= {"compile"}
    assert ("cuda:0" in refusals(board, "device")) != torch.cuda.is_available()
    choose(board, fusion="graph", task="training")
    assert "for inference" in refusals(board, "fusion")["graph"]
    assert board.recipe == BF16
    choose(board, task="inference")
    assert board.recipe.fusion == "graph"
    lossless = Dashboard(Workload(workload.model, workload.args))
    lossless.close()
    assert "needs a loss" in refusals(lossless, "task")["training"]
    lossless.wait(120)


def test_a_selected_layer_is_kept_in_fp32_and_released(board):
    board._figures.selected = "conv2"
    board._act("keep", "")
    ops = board.wait(120).ops.query("kind == 'conv' and recipe == 'bf16 keep=conv2'")
    assert dict(zip(ops["module"], ops["dtype"], strict=True)) == {"conv1": "bf16", "conv2": "fp32"}
    assert board.controls.inputs["keep_fp32"].value == "conv2"
    board._act("keep", "")
    assert board.recipe == BF16


def test_any_two_runs_can_be_compared(board):
    first = board.study
    second = choose(board, batch=5)
    assert (first.workload.inputs, second.workload.inputs) == ("2x3x8x8", "5x3x8x8")
    board._act("compare", "1")
    plot = figures(board, "Speedup")[0]
    assert plot["layout"]["yaxis"]["ticktext"] == ["bf16 (batch 2)", "bf16 (batch 5)"]
    assert plot["data"][0]["x"] == [study.summary["speedup"][1] for study in (first, second)]
    board._act("show", "1")
    assert board.wait(0) is first


def test_runs_of_a_model_that_has_changed_since_are_set_apart(board, workload):
    before = board.study
    workload.model.head.weight.data.mul_(2)
    assert choose(board, fusion="fold").labels == ["fp32", "bf16 fold"]
    assert before in board._state.studies.values()
    assert "before it changed" in board._history.value


def test_the_buttons_of_tune_sweep_and_convergence(board):
    def press(view):
        board.view.value = view
        board._experiments.button.click()
        board.wait(240)
        return figures(board, view)[0]

    board._experiments.batches.value = "1, 3"
    assert press("Sweep")["data"][1]["x"] == [1, 3]
    board._experiments.budget.value = 1e-4
    assert press("Tune")["data"]
    assert board.recipe.precision == board.controls.inputs["precision"].value == "fp32"
    choose(board, task="training", precision="bf16", layout="native")
    assert {"fp32", "bf16", "bf16 plain"} <= {trace.get("name") for trace in press("Training")["data"]}


def test_save_asks_before_it_replaces_and_the_study_opens_again(board, tmp_path):
    files, path, study = board._files, tmp_path / "a.json", board.study
    path.write_text("precious")
    files.path.value = str(path)
    files.buttons["Open study"].click()
    assert "not a study" in files.message.value
    files.buttons["Save study"].click()
    assert path.read_text() == "precious"
    for action in ("Save study", "Write report", "Open study"):
        files.buttons[action].click()
    assert board.study is not study
    assert board.study.summary.equals(study.summary)
    assert path.with_suffix(".html").exists()
    choose(board, fusion="fold")
    assert "no run of this recipe" in board._status.value


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("data/*.json")), ids=lambda p: p.name)
def test_the_saved_studies_can_be_explored(path):
    board = Dashboard(Study.load(path))
    assert all(figures(board, view)[0]["data"] for view in ("Speedup", "Ops", "Modules"))
    assert board._state.idle.is_set()


def test_cancel_leaves_no_run(board, workload):
    workload.model.register_forward_hook(lambda *_: time.sleep(0.2))
    board.controls.inputs["fusion"].value = "fold"
    board._button.click()
    assert "bf16 fold" not in getattr(board.wait(120), "labels", [])
    assert "Cancelled." in board._status.value


def test_problems_show_in_place(board):
    choose(board, keep_fp32="haed")
    assert "Did you mean &#x27;head&#x27;" in board._verdict.value
    lost = Dashboard("resnet81")
    lost.wait(120)
    assert "resnet18" in lost._verdict.value
