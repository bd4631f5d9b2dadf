"""The wording that error messages and notes share."""

import math
import signal
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from html import escape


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
    return " ".join([text + "." * (bool(notes) and text[-1] not in ".?!"), *notes])


def explain(error: BaseException) -> str:
    """An exception for a user. Its type is left out where the message is a sentence of its own."""
    return brief(error).removeprefix(f"{type(error).__name__}: " * (not isinstance(error, LookupError)))


#: In the message of every process that the system killed.
OUT_OF_MEMORY = "It probably ran out of memory: try a smaller batch."


def ending(code: int) -> str:
    """How a process ended, to follow its name."""
    cause = f"was ended by {signal.Signals(-code).name}." if code < 0 else f"exited with code {code}."
    return cause + f" {OUT_OF_MEMORY}" * (code == -signal.SIGKILL)


def interval(low: float, high: float) -> str:
    """The bounds of a speedup."""
    return "one round" if math.isnan(low) else f"{low:.2f} to {high:.2f}"


def place(path: str) -> str:
    """A module path for use in a sentence. The root's path is empty."""
    return path or "the model"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def listing(names: Iterable[str], most: int = 3) -> str:
    names = list(dict.fromkeys(names))
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def figure(value: float, digits: int = 3) -> str:
    """A measured number, cut to the digits that mean something. NaN, for not measured, is blank."""
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) and abs(value) < 1e9 else f"{value:.{digits}g}"


def filled_columns(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """A table without the columns that have only a header."""
    filled = [column for column in zip(*rows, strict=True) if any(column[1:]) or len(rows) == 1]
    return [list(line) for line in zip(*filled, strict=True)]


def as_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as lines of text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def as_html_table(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is the header. Every cell is escaped."""
    style = 'style="padding:2px 10px;text-align:left"'
    head, *body = (
        "<tr>" + "".join(f"<{tag} {style}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for row, tag in zip(rows, ["th", *["td"] * (len(rows) - 1)], strict=True)
    )
    return f'<table style="margin:6px 0"><thead>{head}</thead><tbody>{"".join(body)}</tbody></table>'


def bullets(texts: Sequence[str], *, faint: bool = False) -> str:
    items = "".join(f"<li>{escape(text)}</li>" for text in texts)
    style = "opacity:.7;font-size:90%" if faint else ""
    return f'<ul style="margin:6px 0;line-height:1.45;{style}">{items}</ul>' if texts else ""


def as_html_card(title: str, *parts: str) -> str:
    """A title above pieces of HTML. The classes keep MathJax from typesetting a name with dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(title)}</b>{"".join(parts)}</div>'


def randomness(weights: bool, inputs: bool) -> str:
    """What must be said beside an error figure that comes from stand-ins."""
    marks = ["weights"] * weights + ["inputs"] * inputs
    return f"random {' and '.join(marks)}" if marks else ""
