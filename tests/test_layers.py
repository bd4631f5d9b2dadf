"""Imports point one way, and a server that only optimizes loads only torch."""

import ast
import subprocess
import sys
from pathlib import Path

import bf16lab

LAYERS = [
    "cli __main__",
    "widgets",
    "plots",
    "published sweeping tuning comparison executors job convergence study progress",
    "runner",
    "measure",
    "transforms",
    "workloads nn",
]


def test_imports_point_down():
    rank = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
    root = Path(bf16lab.__file__).parent
    upward = []
    for path in root.rglob("*.py"):
        own = rank.get(path.relative_to(root).parts[0].removesuffix(".py"), len(LAYERS))
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("bf16lab"):
                targets = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward += [(path.name, target) for target in targets if rank.get(target, len(LAYERS)) < own]
    assert upward == []


def test_optimize_loads_no_lab_code():
    script = """if True:
        import sys, bf16lab
        assert "torch" not in sys.modules
        import torch
        bf16lab.optimize(torch.nn.Linear(2, 2), (torch.ones(1, 2),))
        print(*{"pandas", "plotly", "ipywidgets", "transformers", "sklearn"} & set(sys.modules))
    """
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
        == "\n"
    )
