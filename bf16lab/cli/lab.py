"""`bf16lab lab`: copy the notebooks out of the package, and open them."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from bf16lab.core import bundle

_FILES = ("notebooks/*.ipynb", "data/*.*")


def copy_out(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files that were copied, and those that were there with other content, which stay."""
    copied, kept = [], []
    for source in sorted(path for pattern in _FILES for path in bundle.ROOT.glob(pattern)):
        target = folder / source.relative_to(bundle.ROOT)
        if not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_name(f".{target.name}.{os.getpid()}")
            try:
                shutil.copyfile(source, draft)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
            copied.append(target)
        elif not target.is_file() or target.read_bytes() != source.read_bytes():
            kept.append(target)
    return copied, kept


def open_lab(folder: Path, flags: Sequence[str], *, start: bool) -> int:
    """Copy the notebooks and start JupyterLab, on loopback only and with its random token on."""
    folder = folder.expanduser().resolve()
    copied, kept = copy_out(folder)
    if copied or not start:
        print(f"Copied {len(copied)} files to {folder}.", flush=True)
    if kept:
        print(f"Kept your own {', '.join(path.name for path in kept)}. Delete one to get ours.", flush=True)
    if not start:
        return 0
    own = [] if any(flag.startswith("--ip") for flag in flags) else ["--ip=127.0.0.1"]
    if os.geteuid() == 0:
        own.append("--allow-root")
    # The notebooks must get this environment's kernel, whatever others the user has installed.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = os.environ | {"PATH": path, "JUPYTER_PREFER_ENV_PATH": "1"}
    os.chdir(folder)
    command = ["-m", "jupyterlab", "notebooks/00-dashboard.ipynb", "--ServerApp.root_dir=.", *own, *flags]
    return os.execve(sys.executable, [sys.executable, *command], environment)
