"""Rows as aligned lines of text."""

import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from inline.text import printable

LONGEST_CELL = 1100  # the longest that a domain name can be, escaped


def columns(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Numbers go to the right, a float is a share, and None is a dash. Without rows there are no lines.

    Nothing is wrapped to the terminal's width, so that the output can be searched.
    """
    if not rows:
        return []
    table = Table(
        *(
            Column(Text(heading), justify="left" if isinstance(first, str) else "right")
            for heading, first in zip(headings, rows[0], strict=True)
        ),
        box=None,
        pad_edge=False,
        show_header=any(headings),
    )
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    lines = Console(width=sys.maxsize).render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def _cell(value: object) -> str:
    if isinstance(value, str):
        return printable(value, LONGEST_CELL)
    if value is None:
        return "-"
    return f"{value:.1%}" if isinstance(value, float) else f"{value:,}"
