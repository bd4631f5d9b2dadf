"""Seconds for each feature, through the library and the command line, on small and large models.

python benchmarks/breadth.py [MODEL ...]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import bf16lab
from bf16lab import Study
from bf16lab.core import trees
from bf16lab.core.messages import figure
from bf16lab.core.recipe import BEST_BF16
from bf16lab.plots.views import VIEWS
from bf16lab.runner import stop_worker
from bf16lab.study.run import Run


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = (
            nn.LayerNorm(32),
            nn.Linear(32, 64),
            nn.GELU(),
            nn.Linear(64, 32),
        )

    def forward(self, x):
        return x + 0.1 * self.down(self.act(self.up(self.norm(x))))


def deep(modules=5000):
    return bf16lab.Workload(nn.Sequential(*(Block() for _ in range(modules // 5))).eval(), torch.randn(4, 32))


def measure(name, folder):
    times = {}

    def timed(what, work):
        start = time.perf_counter()
        result = work()
        times[what] = time.perf_counter() - start
        print(name, what, figure(times[what]), file=sys.stderr)
        return result

    workload = timed(
        "`load_workload`", lambda: deep(int(name)) if name.isdigit() else bf16lab.load_workload(name)
    )
    fast = timed(
        "`optimize`", lambda: bf16lab.optimize(workload.model, workload.args, kwargs=workload.kwargs)
    )
    args, kwargs = trees.map_tensors(lambda t: torch.cat([t, t]), (workload.args, workload.kwargs))
    timed("A call with a new shape", lambda: fast(*args, **kwargs))
    fast = None
    study = timed("`compare`: the ladder, all tables", lambda: bf16lab.compare(workload, progress=False))
    timed("`tune`", lambda: bf16lab.tune(workload, budget=0.02, progress=False))
    stop_worker()
    path = timed("`save`", lambda: study.save(folder / "study.json"))
    study = timed("`load`", lambda: Study.load(path))
    tables = ("summary", "ops", "conversions", "errors", "outputs", "passes", "waterfall", "findings")
    fresh = Study(study.workload, study.machine, study.trials)
    timed("All tables", lambda: [getattr(fresh, table) for table in tables])
    run, views = Run(study, BEST_BF16.label), []
    for view in VIEWS.values():
        timed(
            "The slowest dashboard view", lambda view=view: [one.to_json() for one in view(run, run.baseline)]
        )
        views.append(times["The slowest dashboard view"])
    times["The slowest dashboard view"] = max(views)
    timed("`report`", lambda: study.report(folder / "report.html"))
    if not name.isdigit() or name == "5000":
        subject = f"{__file__}:deep" if name.isdigit() else name
        command = [
            sys.executable,
            "-m",
            "bf16lab",
            "compare",
            subject,
            "--recipe",
            BEST_BF16.label,
            "--tables",
        ]
        timed(
            "`bf16lab compare`, one recipe", lambda: subprocess.run(command, check=True, capture_output=True)
        )
    return times


def main():
    for what in (
        "import bf16lab",
        "import torch",
        "from bf16lab import optimize",
        "from bf16lab import Dashboard",
    ):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", what], check=True)
        print(f"`{what}`: {time.perf_counter() - start:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        names = sys.argv[1:] or ["digits", "resnext101", "bert-large", "500", "5000"]
        table = pd.DataFrame({name: measure(name, Path(folder)) for name in names})
    print("\n| |", " | ".join(table), "|\n" + "|---" * (len(names) + 1) + "|")
    for what, row in table.iterrows():
        print(f"| {what} |", " | ".join(figure(value, 2) for value in row), "|")


if __name__ == "__main__":
    main()
