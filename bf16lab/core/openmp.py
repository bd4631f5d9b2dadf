"""Make OpenMP start every thread that is asked for.

oneDNN divides its work before the threads start. If OpenMP then gives it fewer, as it may under
`OMP_THREAD_LIMIT` or `OMP_DYNAMIC=true`, part of the result is never written.
"""

import ctypes
from functools import cache
from typing import Any

import torch

from bf16lab.core import _torch


@cache
def _restricted_runtime() -> Any:
    """The OpenMP library that torch uses, if the environment lets it start fewer threads. Otherwise None."""
    # A library's handle also finds the symbols of the libraries that it depends on.
    runtime = ctypes.CDLL(_torch.LIBRARY_PATH)
    if not hasattr(runtime, "omp_get_thread_limit"):
        return None
    limited = runtime.omp_get_thread_limit() < 1 << 16 or runtime.omp_get_max_active_levels() == 0
    return runtime if limited or runtime.omp_get_dynamic() else None


def is_restricted() -> bool:
    """Whether the environment lets OpenMP start fewer threads than it is asked for."""
    return _restricted_runtime() is not None


def usable_threads(wanted: int) -> int:
    """How many of `wanted` threads OpenMP is allowed to start."""
    runtime = _restricted_runtime()
    if runtime is None:
        return wanted
    return min(wanted, runtime.omp_get_thread_limit()) if runtime.omp_get_max_active_levels() else 1


class FullTeams:
    """Inside, the calling thread asks OpenMP only for threads that it will get. Other threads see no change."""

    def __enter__(self) -> None:
        self.runtime = _restricted_runtime()
        if self.runtime is not None:
            self.threads, self.dynamic = torch.get_num_threads(), self.runtime.omp_get_dynamic()
            self.runtime.omp_set_dynamic(0)
            self.runtime.omp_set_num_threads(usable_threads(self.threads))

    def __exit__(self, *_: object) -> None:
        if self.runtime is not None:
            self.runtime.omp_set_dynamic(self.dynamic)
            self.runtime.omp_set_num_threads(self.threads)
