"""Start `make lab` and drive it in Chromium. The browser tests and the dashboard's benchmark share this."""

import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parent.parent
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PLOT = "document.querySelector('.bf16lab .js-plotly-plot')"


def start_lab(folder):
    """`make lab` in another folder, since JupyterLab saves what it opens. Returns it and its URL."""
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
    settings = Path(environment["JUPYTERLAB_SETTINGS_DIR"], "@jupyterlab/apputils-extension")
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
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
    server.wait(60)


@contextmanager
def new_page(height=1000):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": 1366, "height": height})
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        yield page


@contextmanager
def lab_page(folder, height=1000):
    server, url = start_lab(folder)
    try:
        with new_page(height) as page:
            page.goto(url)
            yield page
    finally:
        stop(server)


def run_cell(page, index):
    page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
    page.locator(".jp-CodeCell .cm-content").nth(index).click()
    page.keyboard.press("Control+Enter")


def button(page, name):
    return page.locator(".bf16lab").get_by_role("button", name=name, exact=True).first
