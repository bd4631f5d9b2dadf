"""Criteo's click logs: a label, 13 counts and 26 hashed categories on each line."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import torch
from torch import Tensor

COUNTS, TABLES = 13, 26
_FEATURES = [*(f"I{n + 1}" for n in range(COUNTS)), *(f"C{n + 1}" for n in range(TABLES))]
_MISSING = ("", "na", "n/a", "nan", "null")
_ROW_NUMBER = re.compile(r"(id|index|unnamed: \d+)?", re.IGNORECASE)
_TITLE_LINES = 20


def read_criteo(path: Path, rows: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Counts, category ids and clicks from the first `rows` rows. What is missing reads as 0.

    A log without labels, like the competition's test set, gives None for the clicks.
    """
    if path.is_dir():
        raise ValueError(f"{path} is a folder, and DLRM needs a Criteo log.")
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            records = list(islice(_records(file), rows))
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it as UTF-8 or, if it is gzipped, name it .gz."
        ) from None
    except (ValueError, EOFError, csv.Error, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from None
    if not records:
        raise ValueError(f"{path} has a header and no rows.")
    clicks = [record[2] for record in records]
    labels = None if None in clicks else torch.tensor(clicks, dtype=torch.float32)
    return torch.tensor([r[0] for r in records]), torch.tensor([r[1] for r in records]), labels


def _records(file: TextIO) -> Iterator[tuple[list[float], list[int], int | None]]:
    for skipped, line in enumerate(islice(file, _TITLE_LINES)):  # noqa: B007
        separator = max("\t,;|", key=line.count)
        filled = sum(bool(cell.strip(' "\r\n')) for cell in line.split(separator))
        # Far fewer than 40 columns will do, so that a short first row is an error and not a title.
        if filled > 3 and line.count(separator) >= COUNTS:
            break
    else:
        raise ValueError("no line near the top has the 40 columns of a Criteo log: label, I1-I13, C1-C26.")
    reader = csv.reader(chain([line], file), delimiter=separator, skipinitialspace=True)
    columns: dict[str, int] = {}
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        if not any(cells):
            continue
        number = skipped + reader.line_num
        if not columns:
            columns, is_header = _columns(cells, number)
            width, header = len(cells), cells if is_header else None
        if cells == header:
            continue
        if len(cells) <= max(columns.values()) or any(cells[width:]):
            raise ValueError(f"line {number} has {len(cells)} columns, where {width} were expected.")
        values = {name: "" if cells[i].lower() in _MISSING else cells[i] for name, i in columns.items()}
        yield (
            [_count(values[name], name, number) for name in _FEATURES[:COUNTS]],
            [_category(values[name], name, number) for name in _FEATURES[COUNTS:]],
            _click(values["LABEL"], number) if "LABEL" in values else None,
        )


def _columns(first: list[str], line: int) -> tuple[dict[str, int], bool]:
    """Where each column is, and whether `first` is a header."""
    names = [cell.upper().replace("CLICK", "LABEL") for cell in first]
    wanted = ["LABEL", *_FEATURES]
    if any(name in names for name in _FEATURES[:COUNTS]):
        if faulty := [name for name in _FEATURES if names.count(name) != 1]:
            raise ValueError(f"the header must name each feature once; see {', '.join(faulty)}.")
        others = [cell for cell, name in zip(first, names, strict=True) if name not in wanted]
        if "LABEL" not in names and (unknown := [cell for cell in others if not _ROW_NUMBER.fullmatch(cell)]):
            raise ValueError(
                f"the header has no label, but has {', '.join(unknown)}. "
                "Name the clicks label or, if there are none, remove the other columns."
            )
        return {name: names.index(name) for name in wanted if name in names}, True
    if len(first) > 40 and not any(first[40:]):
        first = first[:40]
    if len(first) not in (39, 40):
        raise ValueError(f"line {line} has {len(first)} columns and no header, where a Criteo log has 40.")
    is_header = all(cell[:1].isalpha() and cell.lower() not in _MISSING for cell in first[:COUNTS])
    return {name: index for index, name in enumerate(wanted[-len(first) :])}, is_header


def _count(text: str, column: str, line: int) -> float:
    if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError(
            f"line {line}, {column}: {text!r} is ambiguous. Save it without thousands separators."
        )
    if not re.fullmatch(r"([-+]?\d+([.,]\d*)?([eE][-+]?\d{1,2})?)?", text):
        raise ValueError(f"line {line}, {column}: {text!r} is not a plain number.")
    return float(text.replace(",", ".") or 0)


def _category(text: str, column: str, line: int) -> int:
    if not re.fullmatch(r"[0-9a-fA-F]{0,15}", text):
        raise ValueError(
            f"line {line}, {column}: {text!r} is not a hexadecimal id. "
            "If a spreadsheet turned it into a number, import the column as text."
        )
    return int(text or "0", 16)


def _click(text: str, line: int) -> int:
    if not re.fullmatch(r"[01]([.,]0*)?|true|false", text.lower()):
        raise ValueError(f"line {line}: the label {text!r} is neither 0 nor 1.")
    return int(text[0] in "1tT")
