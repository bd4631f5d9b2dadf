"""The wording that error messages and notes share."""

import math
import signal
from collections.abc import Collection, Iterable
from difflib import get_close_matches


def unknown(what: str, value: object, choices: Collection[str]) -> ValueError:
    """An error for a name that is not among `choices`, with the nearest one."""
    message = f"Unknown {what} {value!r}."
    if nearest := get_close_matches(str(value).lower(), choices, n=1, cutoff=0.5):
        message += f" Did you mean {nearest[0]!r}?"
    if 0 < len(choices) <= 24:
        message += f" Choose from: {', '.join(choices)}."
    return ValueError(message)


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def brief(error: BaseException) -> str:
    """An exception as one line of a table."""
    lines = str(error).strip().splitlines()
    text = f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
    notes = getattr(error, "__notes__", [])
    if notes and text[-1] not in ".?!":
        text += "."
    return " ".join([text, *notes])


def explain(error: BaseException) -> str:
    """An exception for a user. Its type is left out where the message is a sentence of its own."""
    if isinstance(error, LookupError):
        return brief(error)
    return brief(error).removeprefix(f"{type(error).__name__}: ")


def ending(code: int) -> str:
    """How a process ended, to follow its name."""
    cause = f"was ended by {signal.Signals(-code).name}." if code < 0 else f"exited with code {code}."
    if code == -signal.SIGKILL:
        return f"{cause} It probably ran out of memory: try a smaller batch."
    return cause


def interval(low: float, high: float) -> str:
    """The bounds of a speedup."""
    return "one round" if math.isnan(low) else f"{low:.2f} to {high:.2f}"


def place(path: str) -> str:
    """A module path for use in a sentence. The root's path is empty."""
    return path or "the model"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def listing(names: Iterable[str], most: int = 3) -> str:
    names = list(dict.fromkeys(names))
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def figure(value: float, digits: int = 3) -> str:
    """A measured number, cut to the digits that mean something. NaN, for not measured, is blank."""
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) and abs(value) < 1e9 else f"{value:.{digits}g}"


def randomness(weights: bool, inputs: bool) -> str:
    """What must be said beside an error figure that comes from stand-ins."""
    marks = [name for name, is_random in (("weights", weights), ("inputs", inputs)) if is_random]
    return f"random {' and '.join(marks)}" if marks else ""
