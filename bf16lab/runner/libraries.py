"""Tell installed libraries from the user's own code."""

import sys
import sysconfig
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

_STANDARD = Path(sysconfig.get_path("stdlib"))


@cache
def _recorded(folder: Path) -> frozenset[str]:
    """The files that an installer put into a folder, as `pip install --target` does."""
    records = (package.read_text("RECORD") or "" for package in distributions(path=[str(folder)]))
    return frozenset(line.rsplit(",", 2)[0] for record in records for line in record.splitlines())


@cache
def is_installed(file: str) -> bool:
    """Whether a source file belongs to Python or to an installed package. An editable one is the user's."""
    path = Path(file)
    if path.is_relative_to(_STANDARD) or {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return any(path.relative_to(folder).as_posix() in _recorded(folder) for folder in path.parents)


def is_users(name: object) -> bool:
    """Whether the module of this name is the user's own. One without a file, such as a notebook's, is."""
    if not isinstance(name, str) or name.partition(".")[0] in ("torch", "transformers", "bf16lab"):
        return False
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if isinstance(file, str):
        return not is_installed(file)
    return name.partition(".")[0] not in sys.stdlib_module_names
