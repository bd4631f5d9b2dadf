"""oneDNN's verbose log: the only record of which kernel ran and of each reorder."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

_MARK = "bf16lab_mark,"
_CHATTER = (_MARK, "onednn_verbose,", "USDT:", "STAGE:")


@contextmanager
def captured(descriptor: int) -> Iterator[list[str]]:
    """Collect what C code writes to a descriptor. The lines that are not the libraries' chatter are passed on."""
    lines: list[str] = []
    sys.stdout.flush()
    saved = os.dup(descriptor)
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as file:
        os.dup2(file.fileno(), descriptor)
        try:
            yield lines
        finally:
            os.dup2(saved, descriptor)
            os.close(saved)
            file.seek(0)
            lines += file
            os.write(descriptor, "".join(line for line in lines if not line.startswith(_CHATTER)).encode())


@contextmanager
def recording() -> Iterator[list[str]]:
    """The log of the block, available once it ends."""
    with captured(1) as lines, ExitStack() as stack:
        if torch.backends.mkldnn.is_available():
            stack.enter_context(torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON))
        yield lines


def mark(number: int) -> None:
    """Tag the lines that follow. `print` would be buffered, and land in the wrong place."""
    os.write(1, f"{_MARK}{number}\n".encode())


@dataclass(frozen=True)
class Primitive:
    """One execution."""

    mark: int | None
    kind: str
    implementation: str
    #: For "src", "wei" and "dst": the dtype and the layout tag.
    tensors: dict[str, tuple[str, str]]
    problem: str
    ms: float


def primitives(lines: Iterable[str]) -> Iterator[Primitive]:
    current = None
    for line in lines:
        # The model may print too, and leave a line unfinished.
        if found := re.search(rf"{_MARK}(\d+)", line):
            current = int(found[1])
        elif found := re.search(r"onednn_verbose,.*?\bexec,cpu,(.*)", line):
            kind, implementation, _, descriptors, *_, problem, ms = found[1].split(",")
            parts = [descriptor.split(":") for descriptor in descriptors.split()]
            tensors = {part[0]: (part[1], part[4]) for part in parts if len(part) > 4}
            yield Primitive(current, kind, implementation, tensors, problem, float(ms))


def layout_in_words(tag: str) -> str:
    """A tag names the dimensions from outermost to innermost; capitals are split into the blocks that follow."""
    if not tag.isalpha() or not tag.islower():
        return "blocked"
    ordered = "".join(sorted(tag))
    if tag == ordered:
        return "contiguous"
    if len(tag) == 2:
        return "transposed"
    channels = 1 if len(tag) < 5 or tag[-1] == "b" else 2  # A grouped weight has one more leading dimension.
    return (
        "channels_last" if tag == ordered.replace(ordered[channels], "") + ordered[channels] else "permuted"
    )
