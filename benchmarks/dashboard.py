"""How long the dashboard keeps a user waiting, in real JupyterLab and Chromium.

python benchmarks/dashboard.py
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from jupyter_page import PLOT, button, lab_page, run_cell

#: Each toggle, and the recipe that it leads to.
TOGGLES = [
    ("none", "bf16 channels_last"),
    ("autocast", "bf16 autocast channels_last"),
    ("fp32", "fp32 channels_last"),
    ("graph", "fp32 channels_last graph"),
]
BACK = [("bf16", "bf16 autocast channels_last graph"), ("precast", "bf16 channels_last graph")]


def wait(page, condition):
    page.wait_for_function(condition, polling=10)
    return time.perf_counter()


def shown(label, workload):
    """True once the verdict and the plot are both those of this recipe."""
    headline = "document.querySelector('.bf16lab-headline')"
    return (
        f"{headline}?.querySelector('b').innerText === '{label}' && {headline}.innerText.includes('{workload}')"
        " && document.querySelector('.bf16lab-tile b')?.innerText.endsWith('x')"
        f" && {PLOT}?.layout?.yaxis.ticktext.includes('{label}')"
    )


def toggle(page, name, label, workload):
    target = button(page, name).element_handle()
    start = time.perf_counter()
    target.evaluate("element => element.click()")
    seconds = wait(page, shown(label, workload)) - start
    time.sleep(0.3)
    button(page, "Measure again").wait_for()
    time.sleep(0.3)
    return seconds


def row(what, seconds):
    print(f"| {what} | {statistics.median(seconds):.2f} | {max(seconds):.2f} |", flush=True)


with tempfile.TemporaryDirectory() as folder, lab_page(Path(folder)) as page:
    print("| wait | median s | longest s |\n|---|---|---|")
    run_cell(page, 0)
    prompt = "document.querySelector('.jp-CodeCell .jp-InputPrompt').innerText"
    wait(page, f"{prompt}.includes('*')")
    start = wait(page, f"!{prompt}.includes('*')")
    row(
        "First paint, from the cell's end",
        [wait(page, "document.querySelector('.bf16lab-toggles button')") - start],
    )
    for workload in ("digits", "resnet18", "bert-small", "resnext101"):
        if workload != "digits":
            start = time.perf_counter()
            page.locator(".bf16lab select").first.select_option(label=workload)
        row(
            f"`{workload}`: loading, to the first speedup", [wait(page, shown(BACK[-1][1], workload)) - start]
        )
        button(page, "Measure again").wait_for()
        row(
            f"`{workload}`: a new recipe's speedup",
            [toggle(page, *step, workload) for step in TOGGLES + BACK[:1]],
        )
        again = [BACK[1], TOGGLES[0], ("graph", BACK[1][1])] * 2
        row(
            f"`{workload}`: a recipe measured before",
            [toggle(page, *s, workload) for s in again[:3] + again[4:]],
        )
