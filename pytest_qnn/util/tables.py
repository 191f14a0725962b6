"""Tables as plain text and as CSV. Whatever is in a cell stays text."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1, indent: str = "") -> list[str]:
    """Lay out a table as lines of text. The first `left` columns are aligned left, the rest right."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [min(120, max(map(len, column))) for column in zip(*cells, strict=True)]
    return [
        indent + "  ".join(c.ljust(widths[i]) if i < left else c.rjust(widths[i]) for i, c in enumerate(row)).rstrip()
        for row in cells
    ]


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Write CSV. A cell that starts like a formula gets a leading apostrophe, or a spreadsheet would run it.

    Control characters other than line ends and tabs are escaped, since many readers stop at a NUL.
    """

    def inert(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = re.sub(r"[^\t\r\n]+", lambda match: printable(match[0]), value)
        risky = text.lstrip()[:1] in tuple("=+-@") or text[:1] in tuple("\t\r")
        return f"'{text}" if risky else text

    text = io.StringIO()
    csv.writer(text).writerows([header, *([inert(value) for value in row] for row in rows)])
    return text.getvalue()


def first_lines(lines: list[str], count: int, *, whole: bool, rest: str = "more") -> list[str]:
    """Cut a list for the terminal to `count` lines and one that counts the rest, unless the `whole` is asked for."""
    if whole or len(lines) <= count:
        return lines
    return [*lines[:count], f"... and {len(lines) - count} {rest}; -v shows all"]


def printable(text: str) -> str:
    """Text from a file or a device, with its control characters escaped so that a terminal only shows them."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 or value.is_integer() else f"{value:.3f}"
    return printable(str(value))
