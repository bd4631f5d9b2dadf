"""Tell installed libraries from the user's own code."""

import sys
import sysconfig
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from types import FunctionType

_FRAMEWORKS = ("torch", "transformers", "bf16lab")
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


def is_third_party(name: str) -> bool:
    """Whether a module is of an installed package, other than those that every workload stands on."""
    package = name.partition(".")[0]
    if package in (*_FRAMEWORKS, "numpy") or package in sys.stdlib_module_names:
        return False
    return name in sys.modules and not is_users(name)


def is_users_function(value: object) -> bool:
    """Whether it is a function that the user wrote, even if `functools.wraps` gave it a library's name."""
    return isinstance(value, FunctionType) and is_users(value.__globals__.get("__name__"))


def is_users(name: object) -> bool:
    """Whether the module of this name is the user's own. One without a file, such as a notebook's, is."""
    if not isinstance(name, str) or name.partition(".")[0] in _FRAMEWORKS:
        return False
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if isinstance(file, str):
        return not is_installed(file)
    return name.partition(".")[0] not in sys.stdlib_module_names
