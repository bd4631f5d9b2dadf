"""See what BF16 gains and costs on a PyTorch model, and leave with the fast model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bf16lab.core.recipe import Recipe

if TYPE_CHECKING:
    from bf16lab import formats, metrics, nn, plots
    from bf16lab.experiments.comparison import compare, weigh_passes
    from bf16lab.experiments.convergence import converge
    from bf16lab.experiments.study import Study
    from bf16lab.experiments.sweeping import Sweep, compare_hosts, sweep
    from bf16lab.experiments.tuning import blame, tune
    from bf16lab.hardware import probe_hardware
    from bf16lab.published import reproduce
    from bf16lab.transforms import enable_auto_mixed_precision, optimize, optimize_training
    from bf16lab.widgets import Dashboard, FormatExplorer
    from bf16lab.workloads import Workload, load_workload

__version__ = "0.3.0"
#: Where a program written for IPEX moves its model and inputs.
DEVICE = "cpu"
__all__ = [
    "DEVICE",
    "Dashboard",
    "FormatExplorer",
    "Recipe",
    "Study",
    "Sweep",
    "Workload",
    "blame",
    "compare",
    "compare_hosts",
    "converge",
    "enable_auto_mixed_precision",
    "formats",
    "load_workload",
    "metrics",
    "nn",
    "optimize",
    "optimize_training",
    "plots",
    "probe_hardware",
    "reproduce",
    "sweep",
    "tune",
    "weigh_passes",
]

_HOMES = {
    "Dashboard": "widgets",
    "FormatExplorer": "widgets",
    "Study": "experiments.study",
    "Sweep": "experiments.sweeping",
    "Workload": "workloads",
    "blame": "experiments.tuning",
    "compare": "experiments.comparison",
    "compare_hosts": "experiments.sweeping",
    "converge": "experiments.convergence",
    "enable_auto_mixed_precision": "transforms",
    "load_workload": "workloads",
    "optimize": "transforms",
    "optimize_training": "transforms",
    "probe_hardware": "hardware",
    "reproduce": "published",
    "restore_optimized": "transforms",  # What `torch.save` of an optimized model names.
    "sweep": "experiments.sweeping",
    "tune": "experiments.tuning",
    "weigh_passes": "experiments.comparison",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that a server that only calls `optimize` loads no Jupyter, pandas or plotly."""
    if name in _HOMES:
        return getattr(import_module(f"bf16lab.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"bf16lab.{name}")
    raise AttributeError(f"module 'bf16lab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
