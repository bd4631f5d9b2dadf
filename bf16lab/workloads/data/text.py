"""Running text, cut into sequences of tokens."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bf16lab.workloads.batch import Batch
from bf16lab.workloads.objectives import IGNORED
from bf16lab.workloads.options import LoadOptions


def sequence_length(options: LoadOptions, limit: int) -> int:
    length = options.length or min(128, limit)
    if not 4 <= length <= limit:
        raise ValueError(f"length must be from 4 to {limit} for {options.name}, not {length}.")
    return length


def read_text(path: Path | None, characters: int) -> str:
    """The opening of a UTF-8 file or, with no file, of the language reference that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())[:characters]
    if path.is_dir():
        raise ValueError(f"{path} is a folder, and this model needs a text file.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(characters)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8. ({error})") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text


def token_rows(
    options: LoadOptions,
    encode: Callable[[str], list[int]],
    length: int,
    frame: tuple[Sequence[int], Sequence[int]] = ((), ()),
) -> Tensor:
    """Token ids as (batches, batch, length). `frame` is the special tokens before and after each sequence."""
    before, after = (torch.tensor(ids, dtype=torch.int64) for ids in frame)
    step = length - len(before) - len(after)
    wanted = options.batches * options.batch * step
    characters = 8 * wanted
    while True:
        text = read_text(options.data, characters)
        ids = encode("\n".join(filter(None, (" ".join(line.split()) for line in text.splitlines()))))
        # The spare tokens cover a word that the read cut in two.
        if len(ids) >= wanted + 16 or len(text) < characters:
            break
        characters *= 2
    count = min(len(ids), wanted) // (options.batch * step)
    if not count:
        raise ValueError(
            f"{options.data or 'The built-in text'} has {len(ids)} tokens, and batch={options.batch} "
            f"with length={length} needs {options.batch * step}. Lower one of them, or give more text."
        )
    rows = torch.tensor(ids[: count * options.batch * step]).view(count, options.batch, step)
    return torch.cat(
        [before.expand(count, options.batch, -1), rows, after.expand(count, options.batch, -1)], -1
    )


def text_batch(ids: Tensor, target: Tensor | None, **more: Any) -> Batch:
    return Batch(
        kwargs={"input_ids": ids.clone(), "attention_mask": torch.ones_like(ids), **more}, target=target
    )


def masked_batches(rows: Tensor, mask_id: int, special: Sequence[int] = ()) -> list[Batch]:
    """Every seventh token is hidden, for the model to fill in."""
    hidden = (torch.arange(rows.shape[-1]) % 7 == 2) & ~torch.isin(
        rows, torch.tensor(special, dtype=rows.dtype)
    )
    inputs, targets = rows.masked_fill(hidden, mask_id), rows.masked_fill(~hidden, IGNORED)
    return [text_batch(ids, target) for ids, target in zip(inputs, targets, strict=True)]
