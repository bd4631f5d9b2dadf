"""Whose code something is. That decides how far its values are followed and trusted."""

import sys
from enum import Enum
from functools import cache


class Origin(Enum):
    #: Python, NumPy, torch and bf16lab themselves. Their globals are not the model's settings.
    RUNTIME = "runtime"
    #: Any other installed package, and the layers that torch and bf16lab ship.
    LIBRARY = "library"
    USER = "user"


_LAYERS = ("torch.nn.modules.", "bf16lab.nn", "bf16lab.workloads")


@cache
def origin_of(module_name: str | None) -> Origin:
    """The origin of the Python module of this name."""
    name = str(module_name)
    if name.startswith(_LAYERS) and name != "torch.nn.modules.module":
        return Origin.LIBRARY
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("numpy", "torch", "bf16lab"):
        return Origin.RUNTIME
    path = getattr(sys.modules.get(package), "__dict__", {}).get("__file__") or ""
    installed = "site-packages" in path or "dist-packages" in path
    return Origin.LIBRARY if installed and package != "__main__" else Origin.USER
