"""Call a library's kernels: a schedule fixes the sizes, and a workspace holds what belongs to one caller."""

import ctypes
import math
from array import array
from collections.abc import Mapping
from typing import NamedTuple

from bf16lab.kernels import memory
from bf16lab.kernels.code import CACHE_LINE
from bf16lab.kernels.contraction import block_rows
from bf16lab.kernels.kernel import Contraction, Kernel
from bf16lab.kernels.library import Library
from bf16lab.kernels.packing import plan_panels
from bf16lab.kernels.sizes import Evaluator
from bf16lab.kernels.team import WORD, Frame, Record, launcher, team_size
from bf16lab.kernels.views import View

#: The number of the buffer that a workspace holds itself.
ARENA = 0
#: Work is counted in FLOPs, and an element that is stored as this many. Less than this is not worth a team.
_FLOPS_PER_ELEMENT, _LEAST_SHARED_WORK = 200, 3_000_000


class SizeError(ValueError):
    """With these sizes a kernel would have nothing to do, or would reach outside a buffer."""


class Place(NamedTuple):
    """Where a named buffer lies: in which of a workspace's buffers, from which byte on, and for how many."""

    number: int
    offset: int
    size_in_bytes: int


class Schedule:
    """The records of a library's kernels for one set of sizes. Making it checks every view against its buffer."""

    def __init__(
        self, library: Library, evaluate: Evaluator, places: Mapping[str, Place], arena_bytes: int
    ) -> None:
        self.library, self.arena_bytes = library, arena_bytes
        self.scratch_bytes = max(evaluate.each(library.scratch_bytes), default=0)
        self._words = array("q", evaluate.each(library.sizes))
        starts, self._work = [], [0]
        for entry, upcoming in zip(library.entries, _upcoming(library, evaluate, places), strict=True):
            starts.append(len(self._words))
            self._words.extend([Record.ARGUMENTS + 2 * len(entry.arguments), entry.address, *upcoming])
            for view in entry.arguments:
                place = places[view.buffer]
                self._words.extend([place.number, place.offset + _checked_offset(view, place, evaluate)])
            self._work.append(self._work[-1] + _work(entry.kernel, evaluate))
        self.sizes_address = self._words.buffer_info()[0]
        self._records = array(
            "q", [self.sizes_address + start * WORD for start in (*starts, len(self._words))]
        )

    def stretch(self, first: int, end: int) -> tuple[int, int, bool]:
        """Where the records of the kernels `first` to `end` start and end, and whether they are worth a team."""
        return (
            self._records[first],
            self._records[end],
            self._work[end] - self._work[first] >= _LEAST_SHARED_WORK,
        )


def _work(kernel: Kernel, evaluate: Evaluator) -> int:
    elements = max(math.prod(evaluate.each(view.shape)) for view in (*kernel.operands, *kernel.writes))
    return evaluate(kernel.flops + elements * _FLOPS_PER_ELEMENT)


def _checked_offset(view: View, place: Place, evaluate: Evaluator) -> int:
    first = last = evaluate(view.offset)
    for size, stride in zip(evaluate.each(view.shape), evaluate.each(view.strides), strict=True):
        if size < 1 or stride < 0:
            raise SizeError("a tensor is empty")
        last += (size - 1) * stride
    if first < 0 or (last + 1) * view.itemsize > place.size_in_bytes:
        raise SizeError("a view reaches outside its tensor")
    return first * view.itemsize


def _upcoming(library: Library, evaluate: Evaluator, places: Mapping[str, Place]) -> list[tuple[int, int]]:
    """For each kernel, the fields of its record that name the weights of the next contraction."""
    found, following = [], (ARENA, 0)
    for entry in reversed(library.entries):
        found.append(following)
        if isinstance(layer := entry.kernel.primitive, Contraction):
            place = places[entry.kernel.operands[1].buffer]
            rows = math.prod(evaluate.each(entry.kernel.shape[:-1]))
            one_block = rows <= block_rows(plan_panels(library.isa, layer))
            following = place.number, place.size_in_bytes if one_block else 0
    return found[::-1]


class Workspace:
    """The arena, the scratch memory and the buffers' addresses of one call at a time. It grows as needed."""

    def __init__(self, buffers: int) -> None:
        self._frame = (ctypes.c_int64 * (Frame.BUFFERS + buffers))()
        self._frame_address, self._launch = ctypes.addressof(self._frame), launcher()
        #: The address of each buffer, by its number.
        self.addresses = memoryview(self._frame).cast("B").cast("q")[Frame.BUFFERS :]
        self.arena, self.scratch = memory.allocate(0), memory.allocate(0)
        self._arena_bytes = self._scratch_bytes = self._threads = 0

    def reserve(self, schedule: Schedule) -> None:
        """Make room for a call. What the arena held is lost."""
        if schedule.arena_bytes > self._arena_bytes:
            self.arena = memory.allocate(schedule.arena_bytes)
            self._arena_bytes, self.addresses[ARENA] = schedule.arena_bytes, self.arena.data_ptr()

    def run(self, schedule: Schedule, first: int, end: int) -> None:
        """Run the kernels from number `first` up to `end`, of which there must be one or more, in one call."""
        first_record, end_record, shared = schedule.stretch(first, end)
        threads = team_size() if shared else 1
        if schedule.scratch_bytes > self._scratch_bytes or threads > self._threads:
            self._grow_scratch(max(schedule.scratch_bytes, self._scratch_bytes), max(threads, self._threads))
        self._launch(self._frame_address, schedule.sizes_address, first_record, end_record, threads)
        if self._frame[Frame.FAILED]:
            raise IndexError("index out of range in an embedding")

    def _grow_scratch(self, size: int, threads: int) -> None:
        assert size % CACHE_LINE == 0
        self.scratch = memory.allocate(size * threads)
        self._frame[Frame.SCRATCH], self._frame[Frame.SCRATCH_BYTES] = self.scratch.data_ptr(), size
        self._scratch_bytes, self._threads = size, threads
