"""Which part of the model is running, and which part made each autograd node."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

from bf16lab.core import _torch
from bf16lab.measure.taps import Site


class SiteLog:
    """Sites by number. Number 0 stands for all that is outside the model."""

    def __init__(self) -> None:
        self.sites = [Site("")]
        self.open = [0]
        #: From each of these node numbers on, nodes belong to the site beside it.
        self._starts, self._owners = [0], [0]

    def add(self, site: Site) -> int:
        self.sites.append(site)
        return len(self.sites) - 1

    @contextmanager
    def inside(self, site: Site) -> Iterator[int]:
        self.open.append(self.add(site))
        self._turn()
        try:
            yield self.open[-1]
        finally:
            self.open.pop()
            self._turn()

    def _turn(self) -> None:
        self._starts.append(_torch.next_node_number())
        self._owners.append(self.open[-1])

    def maker_of(self, node_number: int) -> Site:
        return self.sites[self._owners[bisect_right(self._starts, node_number) - 1]]._replace(
            phase="backward"
        )
