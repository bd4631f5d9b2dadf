"""The dashboard's logic, without a browser."""

import json

import pytest
from helpers import BF16, cnn, images

from bf16lab import Dashboard, Recipe, Workload
from bf16lab.widgets import lab


@pytest.fixture
def board(monkeypatch):
    monkeypatch.setattr(lab, "_TIME_LIMIT", 0.05)
    dashboard = Dashboard(Workload(cnn(), images(), name="<i>mine</i>"), BF16)
    dashboard.wait(120)
    yield dashboard
    dashboard.close()


def test_quick_toggling_measures_the_last_choice_and_history_is_kept(board):
    for fusion in ("compile", "graph", "fold"):
        board.toggles["fusion"].value = fusion
        assert board._verdict.value == ""
    study = board.wait(120)
    assert study.labels == ["fp32", "bf16", "bf16 fold"]
    assert json.loads(board._figures.figures[0])["data"][0]["x"] == study.summary["speedup"].tolist()
    board.toggles["fusion"].value = "none"
    assert board.wait(0) is study
    assert f"{study.summary['speedup'][1]:.2f}x" in board._verdict.value
    assert "<i>" not in board._verdict.value


def test_every_view_draws_also_for_the_baseline(board):
    for precision in ("bf16", "fp32"):
        board.toggles["precision"].value = precision
        board.wait(120)
        for view in board.view.options:
            board.view.value = view
            assert board._figures.figures
    assert board.recipe == Recipe()


def test_problems_show_in_place(board):
    board.keep_fp32.value = "haed"
    board.wait(120)
    assert "Did you mean &#x27;head&#x27;" in board._verdict.value
    lost = Dashboard("resnet81")
    lost.wait(120)
    assert "resnet18" in lost._verdict.value
