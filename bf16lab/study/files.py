"""A study on disk: versioned JSON, written whole or not at all."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from bf16lab.hardware.machine import Capability, Device, Machine
from bf16lab.messages import brief
from bf16lab.recipe import Recipe
from bf16lab.study.records import Subject, Trial

FORMAT = "bf16lab-study"
VERSION = 2
MAX_BYTES = 256 << 20


def write_atomically(path: str | os.PathLike[str], text: str) -> Path:
    """If anything fails, the earlier file is intact and nothing is left beside it."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        intact = " The earlier file is intact." * target.is_file()
        raise type(error)(f"Could not write {path}: {error.strerror or error}.{intact}") from error
    finally:
        draft.unlink(missing_ok=True)
    return target


def unused_name(stem: str, suffix: str) -> Path:
    names = (Path(f"{stem}{f'-{number}' * (number > 1)}{suffix}") for number in count(1))
    return next(name for name in names if not name.exists())


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, and an FP16 study is full of them."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, (list, tuple)) else value


def _lenient(value: dict[str, Any]) -> Any:
    return float(value["float"]) if value.keys() == {"float"} else value


def encode(document: dict[str, Any]) -> str:
    text = json.dumps(_strict(document), allow_nan=False, separators=(",", ":"))
    if len(text) > MAX_BYTES:
        raise ValueError(
            f"The study is over the limit of {MAX_BYTES >> 20} MB. Compare fewer recipes or tables."
        )
    return text


def read(path: str | os.PathLike[str]) -> bytes:
    source = Path(path).expanduser()
    if source.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for a study.")
    return source.read_bytes()


@contextmanager
def opened(text: str | bytes, origin: object, form: str, newest: int) -> Iterator[dict[str, Any]]:
    """The document in `text`. An error inside the block is reported as damage to it."""
    noun = form.removeprefix("bf16lab-")
    try:
        document = json.loads(text, object_hook=_lenient)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{origin} is not a {noun}, or is cut short: it is not valid JSON ({error})."
        ) from None
    found = str(document.get("format")) if isinstance(document, dict) else ""
    if found != form:
        other = found.removeprefix("bf16lab-")
        hint = f" It is a {other}: use {other.title()}.load." * (other in ("study", "sweep"))
        raise ValueError(f"{origin} is JSON, but not a bf16lab {noun}.{hint}")
    if document.get("version") not in range(1, newest + 1):
        raise ValueError(
            f"{origin} is in {noun} format {document.get('version')!r}, and this bf16lab reads up to {newest}. "
            "Upgrade bf16lab to open it."
        )
    try:
        yield document
    except Exception as error:
        raise ValueError(f"{origin} is a damaged {noun} ({brief(error)}).") from None


def as_document(created: str, workload: Subject, machine: Machine, trials: list[Trial]) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "created": created,
        "workload": asdict(workload),
        "machine": asdict(machine),
        "trials": [vars(trial) | {"recipe": asdict(trial.recipe)} for trial in trials],
    }


def _to_version_2(document: dict[str, Any]) -> None:
    document["workload"] |= {"task": "inference", "batch": None, "placement": []}
    for trial in document["trials"]:
        trial |= {
            "phases_ms": {},
            "gradient_error": math.nan,
            "gradients": [],
            "serving": {},
            "baseline_serving": {},
        }
        for row in trial["conversions"]:
            row["phase"] = "forward"


#: Each changes a document of one version, from 1 up, into the next.
_MIGRATIONS = [_to_version_2]


def from_document(document: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Study`."""
    for migrate in _MIGRATIONS[int(document["version"]) - 1 :]:
        migrate(document)
    machine = document["machine"]
    machine["devices"] = tuple(Device(**entry) for entry in machine["devices"])
    machine["capabilities"] = tuple(Capability(**entry) for entry in machine["capabilities"])
    return {
        "created": document["created"],
        "workload": Subject(**document["workload"]),
        "machine": Machine(**machine),
        "trials": [Trial(**trial | {"recipe": Recipe(**trial["recipe"])}) for trial in document["trials"]],
    }
