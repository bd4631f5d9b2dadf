"""Progress as a callback, with a bar as the default one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

#: Called with the share that is done, from 0 to 1, and what is running now.
Progress = Callable[[float, str], None]


@contextmanager
def reporting(progress: Progress | bool) -> Iterator[Progress]:
    """True shows a bar, in a notebook or a terminal, that goes away at the end."""
    if callable(progress):
        yield progress
        return
    from tqdm.auto import tqdm

    visible = progress and ("ipykernel" in sys.modules or sys.stderr.isatty())
    with tqdm(total=1.0, leave=False, disable=not visible, bar_format="{desc} {bar} {elapsed}") as bar:

        def show(done: float, text: str) -> None:
            bar.n = done
            bar.set_description_str(text)

        yield show
