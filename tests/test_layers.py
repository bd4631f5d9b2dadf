"""Imports point one way, wherever they stand, and a server that only optimizes loads no lab code."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import bf16lab

#: From the bottom up. A module may import from its own layer and from those before it.
#: It belongs to the longest name that it starts with, so a package's parts can be listed one by one.
LAYERS = [
    "core",
    "formats",
    "metrics",
    "hardware",
    "kernels",
    "nn",
    "workloads",
    "transforms.report",
    "transforms.modules",
    "transforms.eager",
    "transforms.graph",
    "transforms.inference",
    "transforms.training",
    "transforms",
    "measure",
    "tasks",
    "runner",
    "study",
    "plots",
    "experiments",
    "published",
    "widgets",
    "cli",
    "__main__",
]
ROOT = Path(bf16lab.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported_by(source, package):
    """The modules of bf16lab that a source imports: at the top, in functions, for types, or by a string."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{base}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            first = node.args[0]
            # Of an f-string only the start is known, which says nothing if it is the file's own package.
            start = first.values[0] if isinstance(first, ast.JoinedStr) else first
            if isinstance(start, ast.Constant) and start.value != f"{package}.":
                names.add(resolve_name(start.value, package).rstrip("."))
    return {module_of(name) for name in names - {"bf16lab.__version__"} if name.split(".")[0] == "bf16lab"}


def module_of(name):
    """The module that a dotted name lies in. One of the package's public names counts as its home."""
    if home := bf16lab._HOMES.get(name.removeprefix("bf16lab.")):
        return f"bf16lab.{home}"
    while name not in FILES:
        name = name.rpartition(".")[0]
    return name


def rank(module):
    """The package itself offers every layer's names, so only the command line may import it."""
    if module == "bf16lab":
        return LAYERS.index("cli")
    layers = [layer for layer in LAYERS if f"{module}.".startswith(f"bf16lab.{layer}.")]
    assert layers, f"{module} is in no layer."
    return LAYERS.index(max(layers, key=len))


@pytest.fixture(scope="module")
def imports():
    return {
        module: imported_by(path.read_text(), ".".join(path.relative_to(ROOT.parent).parent.parts)) - {module}
        for module, path in FILES.items()
    }


@pytest.mark.parametrize(
    "source",
    [
        "import bf16lab.plots",
        "def f():\n    from bf16lab import plots",
        "if TYPE_CHECKING:\n    from bf16lab.plots import speedup",
        "from ..plots import speedup",
        "import_module('bf16lab.plots')",
        "importlib.import_module(f'bf16lab.plots.{name}')",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert imported_by(source, "bf16lab.study") == {"bf16lab.plots"}


def test_imports_follow_the_layers(imports):
    pairs = [(module, target) for module, targets in imports.items() for target in targets]
    assert [(module, target) for module, target in pairs if rank(target) > rank(module)] == []


def test_no_module_imports_itself_through_others(imports):
    assert len(list(TopologicalSorter(imports).static_order())) == len(FILES)


def test_optimize_loads_no_lab_code():
    script = """if True:
        import sys, bf16lab
        assert "torch" not in sys.modules
        import torch
        bf16lab.optimize(torch.nn.Linear(2, 2), (torch.ones(1, 2),))
        print(*{"pandas", "plotly", "ipywidgets", "transformers", "sklearn"} & set(sys.modules))
    """
    command = [sys.executable, "-c", script]
    assert subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout == "\n"
