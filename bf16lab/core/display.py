"""How a result shows itself: one plain form, rendered as text or as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape


@dataclass(frozen=True)
class Card:
    """A titled table with sentences below it. All of it is plain text, which `as_html` escapes."""

    title: str
    #: The first row is the header.
    rows: Sequence[Sequence[str]]
    findings: Sequence[str] = ()
    notes: Sequence[str] = ()
    faint_notes: bool = True

    def as_text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = [self.title] if self.title else []
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in self.rows]
        lines += [f"* {text}" for text in self.findings]
        lines += [f"- {text}" for text in self.notes]
        return "\n".join(lines)

    def as_html(self) -> str:
        body = as_html_table(self.rows) + bullets(self.findings) + bullets(self.notes, faint=self.faint_notes)
        # The classes keep MathJax from typesetting a name with dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(self.title)}</b>{body}</div>'


class Displayed:
    """A result that prints as its card, and shows as that in a notebook."""

    def _card(self) -> Card:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._card().as_text()

    def as_html(self) -> str:
        """Return the table and its notes as a piece of HTML."""
        return self._card().as_html()

    def _repr_html_(self) -> str:
        return self.as_html()


def filled_columns(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """A table without the columns that have only a header."""
    filled = [column for column in zip(*rows, strict=True) if any(column[1:]) or len(rows) == 1]
    return [list(line) for line in zip(*filled, strict=True)]


def as_html_table(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is the header. Every cell is escaped."""
    style = 'style="padding:2px 10px;text-align:left"'
    head, *body = (
        "<tr>" + "".join(f"<{tag} {style}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for row, tag in zip(rows, ["th", *["td"] * (len(rows) - 1)], strict=True)
    )
    return f'<table style="margin:6px 0"><thead>{head}</thead><tbody>{"".join(body)}</tbody></table>'


def bullets(texts: Sequence[str], *, faint: bool = False) -> str:
    """An HTML list, or nothing if there are no texts. Each is escaped."""
    items = "".join(f"<li>{escape(text)}</li>" for text in texts)
    style = "opacity:.7;font-size:90%" if faint else ""
    return f'<ul style="margin:6px 0;line-height:1.45;{style}">{items}</ul>' if texts else ""
