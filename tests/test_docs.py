"""Every code block in the docs runs."""

import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from bf16lab.cli import main
from bf16lab.tasks import TASKS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), flags=re.DOTALL)


def commands(page):
    return [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]


def test_each_block_is_of_a_kind_that_runs_here():
    assert {kind for page in PAGES for kind in re.findall(r"```(\w+)", page.read_text())} == {"python", "sh"}
    assert {words[0] for page in PAGES for words in commands(page)} == {"make", "bf16lab", "dask"}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.long] if page.name == "sweeps.md" else [])
        for page in PAGES
        if blocks(page, "python")
    ],
    ids=lambda page: page.name,
)
def test_python_blocks(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scope = {}
    with ExitStack() as stack:
        stack.callback(TASKS.__setitem__, slice(None), list(TASKS))  # One page adds a task.
        # A cluster is started on loopback, and serves a small model.
        address = start_cluster(stack, [words for words in commands(page) if words[0] == "dask"])
        for block in blocks(page, "python"):
            remote = block.replace("SCHEDULER:8786", address).replace('"resnext101"', '"digits"')
            exec(remote if "SCHEDULER" in block else block, scope)
    assert "failed" not in capsys.readouterr().out


def start_cluster(stack, lines):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    for words in lines:
        given = [word.replace("SCHEDULER:8786", f"{host}:{port}") for word in words]
        given += ["--no-dashboard", f"--host={host}"]
        given += [f"--port={port}", f"--dashboard-address={host}:0"] * (words[1] == "scheduler")
        process = subprocess.Popen([sys.executable, "-m", *given], stderr=subprocess.DEVNULL)
        stack.enter_context(process)
        stack.callback(process.terminate)
    return f"{host}:{port}"


@pytest.mark.parametrize(
    "words", [w for page in PAGES for w in commands(page) if w[0] == "bf16lab"], ids=" ".join
)
def test_commands(words, tmp_path, monkeypatch):
    """`lab` stops short of serving, which test_browser.py covers."""
    monkeypatch.chdir(tmp_path)
    assert main(words[1:] + ["--copy-only"] * (words[1] == "lab")) == 0


def test_make_targets():
    """These tests are themselves what `make install` and `make test` lead to."""
    targets = [words[1] for words in commands(PAGES[0]) if words[0] == "make"]
    plan = subprocess.check_output(["make", "--dry-run", "--always-make", *targets], cwd=ROOT, text=True)
    assert all(step in plan for step in ("pip install", "bf16lab lab", "pytest"))
