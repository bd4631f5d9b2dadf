"""What a container allows this process: CPU time and memory."""

import math
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

from bf16lab.core.errors import TooLargeError


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, under cgroup v1 or v2."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, names, path = line.split(":", 2)
        if not names or controller in names.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / names / part for part in (own, *own.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [
        word for name in names if (folder / name).exists() for word in (folder / name).read_text().split()
    ]


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time this process may use."""
    pairs = (
        _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups(root, "cpu")
    )
    return min(
        (int(pair[0]) / int(pair[1]) for pair in pairs if pair and pair[0].isdigit()), default=math.inf
    )


def free_bytes(device: torch.device | None = None, root: Path = Path("/")) -> int:
    """The memory that can still be had. A cache of files counts as free."""
    import psutil

    if device is not None and device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    room = [psutil.virtual_memory().available]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]  # As set by `ulimit -v`.
    if address_space != resource.RLIM_INFINITY:
        room.append(max(0, address_space - psutil.Process().memory_info().vms))
    for group in _groups(root, "memory"):
        limit, words = _words(group, "memory.max", "memory.limit_in_bytes"), _words(group, "memory.stat")
        if limit and limit[0].isdigit():
            used = dict(zip(words[::2], words[1::2], strict=False))
            room.append(int(limit[0]) - int(used.get("anon") or used.get("total_rss") or 0))
    return min(room)


def require_room(batch: int, each: float, fixed: float = 0, device: torch.device | None = None) -> None:
    """Refuse a batch whose samples need `each` bytes, beside `fixed` ones. The batch that it offers has a margin."""
    free, needed = free_bytes(device), fixed + batch * each
    if needed > free:
        most = (free - 2 * fixed) / (1.5 * max(each, 1))
        fits = 2 ** int(math.log2(most)) if most >= 1 else 0
        raise TooLargeError(
            f"Batch {batch:,} needs about {needed / 2**30:,.1f} GB of memory, and {free / 2**30:,.1f} GB is free. "
            + (f"Batch {fits:,} would fit." if fits else "No batch would fit."),
            fits,
        )
