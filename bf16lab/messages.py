"""The wording that error messages and notes share."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


def unknown(what: str, value: object, choices: Collection[str]) -> ValueError:
    """An error for a name that is not among `choices`, with the nearest one."""
    message = f"Unknown {what} {value!r}."
    if nearest := get_close_matches(str(value).lower(), choices, n=1, cutoff=0.5):
        message += f" Did you mean {nearest[0]!r}?"
    if len(choices) <= 16:
        message += f" Choose from: {', '.join(choices)}."
    return ValueError(message)


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def brief(error: BaseException) -> str:
    """An exception as one line of a table."""
    lines = str(error).strip().splitlines()
    text = f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
    return " ".join([text, *getattr(error, "__notes__", [])])


def place(path: str) -> str:
    """A module path for use in a sentence. The root's path is empty."""
    return path or "the model"


def listing(names: Iterable[str], most: int = 3) -> str:
    names = list(dict.fromkeys(names))
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
