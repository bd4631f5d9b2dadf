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

import msgspec

from bf16lab.core.messages import brief
from bf16lab.core.recipe import Recipe
from bf16lab.hardware.limits import free_bytes
from bf16lab.hardware.machine import Capability, Device, Machine
from bf16lab.study import schema
from bf16lab.study.records import Trial, WorkloadInfo

FORMAT = "bf16lab-study"
VERSION = 3
MAX_BYTES = 256 << 20
#: The most memory that a byte of JSON takes once it is parsed.
_MEMORY_PER_BYTE = 30


def write_atomically(path: str | os.PathLike[str], text: str) -> Path:
    """Write a file whole or not at all. On a failure the earlier file is intact, with nothing beside it."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="replace") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        intact = " The earlier file is intact." if target.is_file() else ""
        raise type(error)(f"Could not write {path}: {error.strerror or error}.{intact}") from error
    finally:
        draft.unlink(missing_ok=True)
    return target


def unused_name(stem: str, suffix: str) -> Path:
    names = (Path(f"{stem}-{number}{suffix}" if number > 1 else stem + suffix) for number in count(1))
    return next(name for name in names if not name.exists())


def _strict(value: Any) -> Any:
    """Replace each NaN and infinity, which JSON lacks and an FP16 study is full of, with an object."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, (list, tuple)) else value


def _lenient(value: dict[str, Any]) -> Any:
    return (
        float(value["float"]) if len(value) == 1 and value.get("float") in ("nan", "inf", "-inf") else value
    )


def encode(document: dict[str, Any]) -> str:
    text = json.dumps(_strict(document), allow_nan=False, separators=(",", ":"))
    if len(text) > MAX_BYTES:
        raise ValueError(
            f"The study is over the limit of {MAX_BYTES >> 20} MB. Compare fewer recipes or tables."
        )
    return text


def read(path: str | os.PathLike[str]) -> bytes:
    """The bytes of a file, which is refused if it is too large to open."""
    source = Path(path).expanduser()
    _require_small(source.stat().st_size, path)
    return source.read_bytes()


def _require_small(size: int, origin: object) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{origin} is over the limit of {MAX_BYTES >> 20} MB for a study or a sweep.")
    if (needed := _MEMORY_PER_BYTE * size) > (free := free_bytes()):
        raise ValueError(
            f"{origin} is too large to open: it may need {needed >> 20:,} MB of memory, and {free >> 20:,} MB is free."
        )


@contextmanager
def opened(text: str | bytes, origin: object, form: str, newest: int) -> Iterator[dict[str, Any]]:
    """The document in `text`. An error inside the block is reported as damage to it."""
    noun = form.removeprefix("bf16lab-")
    _require_small(len(text), origin)
    too_large = f"{origin} is too large to open in the memory that is free."
    try:
        document = json.loads(text, object_hook=_lenient)
    except MemoryError:
        raise ValueError(too_large) from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{origin} is not a {noun}, or is cut short: it is not valid JSON ({error})."
        ) from None
    found = str(document.get("format")) if isinstance(document, dict) else ""
    if found != form:
        other = found.removeprefix("bf16lab-")
        hint = f" It is a {other}: use {other.title()}.load." if other in ("study", "sweep") else ""
        raise ValueError(f"{origin} is JSON, but not a bf16lab {noun}.{hint}")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{origin} is a damaged {noun}: its `version` is {version!r:.40}.")
    if version > newest:
        raise ValueError(
            f"{origin} is in {noun} format {version!r:.40}, and this bf16lab reads up to {newest}. "
            "Upgrade bf16lab to open it."
        )
    try:
        yield document
    except MemoryError:
        raise ValueError(too_large) from None
    except msgspec.ValidationError as error:
        raise ValueError(f"{origin} is a damaged {noun}: {error}.") from None
    except Exception as error:
        raise ValueError(f"{origin} is a damaged {noun} ({brief(error)}).") from None


def as_document(
    created: str, workload: WorkloadInfo, machine: Machine, trials: list[Trial]
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "created": created,
        "workload": asdict(workload),
        "machine": asdict(machine),
        "trials": [vars(trial) | {"recipe": asdict(trial.recipe)} for trial in trials],
    }


def objects_at(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """The object or objects under a key. Anything else there is damage, which the schema reports later."""
    value = document.get(key)
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _to_version_2(document: dict[str, Any]) -> None:
    for workload in objects_at(document, "workload"):
        workload |= {"task": "inference", "batch": None, "placement": []}
    for trial in objects_at(document, "trials"):
        trial |= {
            "phases_ms": {},
            "gradient_error": math.nan,
            "gradients": [],
            "serving": {},
            "baseline_serving": {},
        }
        for row in objects_at(trial, "conversions"):
            row["phase"] = "forward"


def _to_version_3(document: dict[str, Any]) -> None:
    """Add the counts of samples, and the keys for instances, which some files of version 2 lack."""
    for workload in objects_at(document, "workload"):
        workload |= {"batch": None, "placement": []} | workload | {"samples": None}
    for trial in objects_at(document, "trials"):
        trial |= {"serving": {}, "baseline_serving": {}} | trial | {"error_samples": 0, "metric_samples": 0}


#: Each changes a document of one version, from 1 up, into the next.
_MIGRATIONS = [_to_version_2, _to_version_3]


def migrate(document: dict[str, Any]) -> None:
    """Bring a study's document to the newest format, in place."""
    version = document.get("version")
    if type(version) is not int or not 1 <= version <= VERSION:
        raise ValueError(f"a study's `version` is {version!r:.40}, and this bf16lab reads up to {VERSION}")
    for step in _MIGRATIONS[version - 1 :]:
        step(document)
    document["version"] = VERSION


def from_document(document: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Study`, from a document of any format, which is checked whole."""
    migrate(document)
    document = schema.checked(document, schema.Study)
    machine = document["machine"]
    machine["devices"] = tuple(Device(**entry) for entry in machine["devices"])
    machine["capabilities"] = tuple(Capability(**entry) for entry in machine["capabilities"])
    return {
        "created": document["created"],
        "workload": WorkloadInfo(**document["workload"]),
        "machine": Machine(**machine),
        "trials": [Trial(**trial | {"recipe": Recipe(**trial["recipe"])}) for trial in document["trials"]],
    }
