"""The physical cores that this process may use, and how to divide them among instances."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from bf16lab.hardware.limits import cpu_quota


@dataclass(frozen=True)
class Topology:
    #: For each NUMA node, one logical CPU of each of its physical cores.
    nodes: tuple[tuple[int, ...], ...]
    #: How many cores' worth of time a container allows.
    quota: float = math.inf

    @classmethod
    def here(cls) -> "Topology":
        if hasattr(os, "sched_getaffinity"):
            return cls.read(Path("/"), os.sched_getaffinity(0))
        import psutil

        return cls((tuple(range(psutil.cpu_count(logical=False) or 1)),))

    @classmethod
    def read(cls, root: Path, allowed: Iterable[int]) -> "Topology":
        """From Linux's description under `root`, for the CPUs of an affinity mask."""
        nodes: dict[str, dict[str, int]] = defaultdict(dict)
        for cpu in sorted(allowed):
            folder = root / f"sys/devices/system/cpu/cpu{cpu}"
            siblings = folder / "topology/thread_siblings_list"
            node = next((link.name for link in folder.glob("node[0-9]*")), "")
            nodes[node].setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
        return cls(tuple(tuple(cores.values()) for cores in nodes.values()), cpu_quota(root))

    @property
    def cores(self) -> int:
        """How many can be busy at once."""
        return max(1, int(min(sum(map(len, self.nodes)), self.quota)))

    def _groups(self, size: int) -> list[tuple[int, ...]]:
        """As many groups as fit, from each node in turn, so that few instances use all memory channels."""
        each = [[node[i : i + size] for i in range(0, len(node) - size + 1, size)] for node in self.nodes]
        return [group for turn in zip_longest(*each) for group in turn if group][: self.cores // size]

    def place(self, instances: int, size: int | None = None) -> list[tuple[int, ...]]:
        """The CPUs of each instance: `size` cores inside one node, by default as many as can be had."""
        for tried in [size] if size else range(max(map(len, self.nodes)), 0, -1):
            if len(groups := self._groups(tried)) >= instances:
                return groups[:instances]
        sizes = " + ".join(str(len(node)) for node in self.nodes)
        quota = f", with a CPU quota of {self.quota:g}" if self.quota < sum(map(len, self.nodes)) else ""
        raise ValueError(
            f"instances={instances} with threads={size or 1} does not fit: each instance needs its own physical "
            f"cores inside one NUMA node. This process may use {sizes}{quota}, so at most {len(groups)} would."
        )

    def splits(self) -> list[int]:
        """The numbers of instances that leave no core idle, or as few as a quota and uneven nodes allow."""
        used = {size: len(self._groups(size)) * size for size in range(1, max(map(len, self.nodes)) + 1)}
        return sorted({cores // size for size, cores in used.items() if cores > 0.95 * self.cores})
