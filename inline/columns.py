"""Rows as aligned lines of text."""

from collections.abc import Sequence

from rich.cells import cell_len

from inline.text import printable

LONGEST_CELL = 1100  # the longest that a domain name can be, escaped


def columns(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Numbers go to the right, a float is a share, and None is a dash. Without rows there are no lines.

    Nothing is wrapped to the terminal's width, so that the output can be searched.
    """
    if not rows:
        return []
    # Rich's own tables take a millisecond for each row.
    lines = [headings] * any(headings) + [list(map(_cell, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    pads = [str.ljust if isinstance(first, str) else str.rjust for first in rows[0]]
    return [
        "  ".join(
            pad(cell, width + len(cell) - cell_len(cell))
            for cell, width, pad in zip(line, widths, pads, strict=True)
        ).rstrip()
        for line in lines
    ]


def _cell(value: object) -> str:
    if isinstance(value, str):
        return printable(value, LONGEST_CELL)
    if value is None:
        return "-"
    return f"{value:.1%}" if isinstance(value, float) else f"{value:,}"
