"""`make lab`, driven in a real browser against a real kernel."""

import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parent.parent
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PLOT = "document.querySelector('.bf16lab .js-plotly-plot')"

pytestmark = pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")


def start_lab(folder):
    """`make lab` on a copy of the notebooks, since JupyterLab saves what it opens. Returns it and its URL."""
    shutil.copytree(ROOT / "notebooks", folder / "notebooks")
    (folder / ".venv").symlink_to(ROOT / ".venv")
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    quiet = "--LabApp.news_url=None --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    flags = f"LAB_FLAGS=--no-browser --port={port} --LabApp.extension_manager=readonly {quiet}"
    names = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
    )
    environment = os.environ | {name: str(folder / f".{name}") for name in names}
    log = folder / ".log"
    with log.open("w") as stream:
        command = ["make", "-f", ROOT / "Makefile", "-o", "install", "lab", flags]
        server = psutil.Popen(command, cwd=folder, env=environment, stdout=stream, stderr=subprocess.STDOUT)
    for _ in range(600):
        if found := re.search(r"http://127\.0\.0\.1:\d+/lab(\?token=\w{32,})", log.read_text()):
            return server, found[0].replace("/lab?", "/lab/tree/notebooks/00-dashboard.ipynb?")
        time.sleep(0.1)
    stop(server)
    raise TimeoutError(log.read_text())


def stop(server):
    for process in [*server.children(recursive=True), server]:
        process.kill()
    server.wait()


@pytest.fixture
def page(tmp_path):
    if not (ROOT / ".venv/bin/jupyter").exists():
        pytest.skip("needs the environment of `make install`")
    server, url = start_lab(tmp_path)
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=BROWSER)
            page = browser.new_page(viewport={"width": 1366, "height": 1000})
            page.set_default_timeout(120_000)
            expect.set_options(timeout=120_000)
            page.goto(url)
            yield page
    finally:
        stop(server)


def run_cell(page, index):
    page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
    page.locator(".jp-CodeCell .cm-content").nth(index).click()
    page.keyboard.press("Control+Enter")


def plotted(page, rows):
    page.wait_for_function(f"{PLOT}?.data?.[0].x.length === {rows}")
    expect(page.get_by_role("button", name="Measure again")).to_be_visible()
    return page.evaluate(f"[{PLOT}.layout.yaxis.ticktext, {PLOT}.data[0].x]")


def test_toggle_cancel_and_reload(page):
    run_cell(page, 0)
    assert plotted(page, 2)[0] == ["fp32", "bf16 channels_last graph"]

    page.get_by_role("button", name="compile", exact=True).click()
    expect(page.locator(".bf16lab-tile")).to_have_count(0)
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("Cancelled.")).to_be_visible()

    page.get_by_role("button", name="graph", exact=True).click()
    page.get_by_role("button", name="fp32", exact=True).click()
    labels, speedups = before = plotted(page, 3)
    assert labels[2] == "fp32 channels_last graph"
    expect(page.locator(".bf16lab-tile b").first).to_have_text(f"{speedups[2]:.2f}x")
    assert page.locator(".bf16lab [data-title*='loud'], .bf16lab [data-title*='Share']").count() == 0

    page.keyboard.press("Control+s")
    expect(page.get_by_text("Saving completed")).to_be_visible()
    page.reload()
    assert plotted(page, 3) == before
    page.get_by_role("button", name="Op time").click()
    page.wait_for_function(f"{PLOT}.layout.yaxis.ticktext.includes('conv')")

    # The plotted values are the study's own.
    run_cell(page, 1)
    table = page.locator(".jp-OutputArea-output table").last
    for speedup in speedups:
        expect(table).to_contain_text(f"{speedup:.2f}x")
