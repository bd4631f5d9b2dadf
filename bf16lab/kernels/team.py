"""Run a list of kernels as one native call, on the OpenMP threads that PyTorch already has."""

import ctypes
import os
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from pathlib import Path

import torch

from bf16lab.kernels.compiler import MachineCode
from bf16lab.kernels.ir import INT, POINTER, VOID, Function, Type, Value, Variable

WORD = 8
#: The frame, the step's record, the table of sizes, scratch memory, the thread's number, and the team's size.
KERNEL_PARAMETERS = (POINTER, POINTER, POINTER, POINTER, INT, INT)
#: A thread that waits this many pauses, some tens of microseconds, starts to give its core away.
_SPINS = 1000
_SOFT_PAUSE = 1
_INT32 = Type("i32")


class Frame(IntEnum):
    """The words of the memory that belongs to one caller."""

    SIZES = 0
    FIRST_RECORD = 1
    END_RECORD = 2
    SCRATCH = 3
    SCRATCH_BYTES = 4
    #: Set by a kernel that met a bad index.
    FAILED = 5
    #: How often threads have reached a barrier. It has a cache line to itself.
    ARRIVED = 16
    #: From here on, the address of each buffer.
    BUFFERS = 32


class Record(IntEnum):
    """The words that describe one step."""

    LENGTH = 0
    KERNEL = 1
    #: The weights to prefetch, and their size if the threads will each read a part of them.
    UPCOMING_BUFFER = 2
    UPCOMING_BYTES = 3
    #: From here on, for each argument, the number of a buffer and an offset in bytes.
    ARGUMENTS = 4


@cache
def openmp() -> ctypes.CDLL | None:
    """A handle that finds the OpenMP library that PyTorch has loaded, if it has one."""
    try:
        # A library's handle also finds the symbols of the libraries that it depends on.
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    except OSError:
        return None
    return library if hasattr(library, "GOMP_parallel") else None


class _Forks:
    """OpenMP's threads do not survive a fork, and a child that asks for them would wait for ever."""

    parent_kept_threads = False
    threads_lost = False

    @classmethod
    def before(cls) -> None:
        """End this thread's team. Parent and child each start a new one when they next need it."""
        pause = getattr(openmp(), "omp_pause_resource_all", None)
        cls.parent_kept_threads = pause is None or pause(_SOFT_PAUSE) != 0

    @classmethod
    def in_child(cls) -> None:
        cls.threads_lost |= cls.parent_kept_threads


def team_size() -> int:
    """How many threads to ask for. OpenMP may start fewer."""
    return 1 if _Forks.threads_lost else torch.get_num_threads()


def _external(function: Function, name: str) -> Value:
    address = ctypes.cast(getattr(openmp(), name), ctypes.c_void_p).value
    return function.constant(address or 0, POINTER)


def _write_barrier(function: Function, counter: Value, target: Value) -> None:
    function.effect(INT, f"atomicrmw add {counter}, i64 1 acq_rel")
    spins = Variable(function.constant(0))
    with function.repeat() as waiting:
        function.call("llvm.x86.sse2.pause", VOID)
        spins.set(spins.get() + 1)
        with function.when(spins.get() > _SPINS):
            function.call(_external(function, "sched_yield"), _INT32)
        waiting.set(function.effect(INT, f"load atomic i64, {counter} acquire, align 8") < target)


def _write_steps(function: Function) -> None:
    """What each thread does: every kernel in turn, with a barrier between two."""
    frame, thread, threads = function.parameters
    sizes, first, end, scratch = (
        (frame + field * WORD).load(POINTER)
        for field in (Frame.SIZES, Frame.FIRST_RECORD, Frame.END_RECORD, Frame.SCRATCH)
    )
    scratch = scratch + thread * (frame + Frame.SCRATCH_BYTES * WORD).load()
    current, arrivals = Variable(first), Variable(function.constant(0))
    with function.repeat() as more:
        record = current.get()
        kernel = (record + Record.KERNEL * WORD).load(POINTER)
        function.call(kernel, VOID, frame, record, sizes, scratch, thread, threads)
        current.set(record + (record + Record.LENGTH * WORD).load() * WORD)
        more.set(current.get().differs(end))
        with function.when(more.get() & (threads > 1)):
            arrivals.set(arrivals.get() + threads)
            _write_barrier(function, frame + Frame.ARRIVED * WORD, arrivals.get())


def _write_member(function: Function) -> None:
    """The work is divided by the size of the team that really started."""
    thread, threads = (
        function.call(_external(function, name), _INT32).convert("sext", INT)
        for name in ("omp_get_thread_num", "omp_get_num_threads")
    )
    function.call("steps", VOID, function.parameters[0], thread, threads)


def _write_launch(function: Function) -> None:
    frame, sizes, first, end, threads = function.parameters
    for field, value in ((Frame.SIZES, sizes), (Frame.FIRST_RECORD, first), (Frame.END_RECORD, end)):
        (frame + field * WORD).store(value)
    for field in (Frame.FAILED, Frame.ARRIVED):
        (frame + field * WORD).store(0)
    with function.when(threads <= 1):
        function.call("steps", VOID, frame, 0, 1)
    with function.when(threads > 1):
        member, flags = Value(function, POINTER, "@member"), function.constant(0, _INT32)
        parallel = _external(function, "GOMP_parallel")
        function.call(parallel, VOID, member, frame, threads.convert("trunc", _INT32), flags)


@cache
def launcher() -> Callable[[int, int, int, int, int], None]:
    """The native `launch(frame, sizes, first_record, end_record, threads)`. It releases the GIL."""
    os.register_at_fork(before=_Forks.before, after_in_child=_Forks.in_child)
    declarations: dict[str, str] = {}
    functions = []
    for name, parameters, write in (
        ("steps", [POINTER, INT, INT], _write_steps),
        ("member", [POINTER], _write_member),
        ("launch", [POINTER, POINTER, POINTER, POINTER, INT], _write_launch),
    ):
        functions.append(Function(name, parameters, declarations))
        write(functions[-1])
    code = MachineCode("\n".join([*declarations.values(), *map(str, functions)]), ())
    launch = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(code.address("launch"))
    vars(launch)["code"] = code  # The code lives as long as the function.
    return launch
