"""A workload as it is sent, and what tells that it has changed."""

import pickle
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from bf16lab.runner import transport
from bf16lab.workloads import Workload

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def _is_library(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] in ("torch", "transformers", "bf16lab") or path.startswith(_LIBRARIES)


def pack_workload(workload: Workload) -> transport.Parcel:
    """The user's own classes go by value: importing them again would lose what was patched or set since."""
    kinds = {type(module) for module in workload.model.modules()}
    for kind in kinds:
        if _is_library(kind.__module__) and not _is_library(
            getattr(kind.forward, "__module__", None) or "torch"
        ):
            raise pickle.PicklingError(f"{kind.__name__}.forward has been patched")
    names = {kind.__module__ for kind in kinds if not _is_library(kind.__module__)}
    return transport.pack(workload, by_value=[sys.modules[name] for name in names if name in sys.modules])


def fingerprint(workload: Workload) -> str:
    """It changes with the model's weights, attributes and code, and with the inputs. Empty if it cannot be sent."""
    try:
        return pack_workload(workload).digest()
    except Exception:
        return ""


def source_times() -> dict[str, float]:
    """When each of the user's own imported files was changed. The worker cannot reload them."""
    times = {}
    for module in list(sys.modules.values()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and not path.startswith(_LIBRARIES):
            with suppress(OSError):
                times[path] = Path(path).stat().st_mtime
    return times


def require_workload(workload: object) -> Workload:
    if not isinstance(workload, Workload):
        raise TypeError(
            f"Expected a Workload, not {type(workload).__name__}. "
            "Make one with load_workload(name) or Workload(model, args=(x,))."
        )
    return workload
