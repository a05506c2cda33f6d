"""Filters as lines for a terminal, from the objects that `inline filters list --json` prints."""

from collections.abc import Sequence
from typing import Any

from inline.columns import columns
from inline.text import printable
from inline.units import duration_text

HEADINGS = ("ID", "ORIGIN", "MATCH", "ACTION", "LEFT", "PACKETS", "REASON")


def described(shown: dict[str, Any], now: float) -> str:
    lasting = f" for {_left(shown, now)}" if _left(shown, now) else ""
    return printable(f"filter {shown['id']}{lasting}: {action_text(shown)} {shown['match']}", 1000)


def filter_lines(filters: Sequence[dict[str, Any]], now: float) -> list[str]:
    rows = [
        (
            each["id"],
            each["origin"],
            each["match"],
            action_text(each),
            _left(each, now) or "-",
            each["packets"],
            each["reason"],
        )
        for each in filters
    ]
    return columns(HEADINGS, rows)


def action_text(shown: dict[str, Any]) -> str:
    action = f"limit {shown['limit']:,}/s" if shown["limit"] else "drop"
    return action if shown["enforced"] else f"{action} (report only)"


def _left(shown: dict[str, Any], now: float) -> str:
    """An automatic filter lasts as long as its flood, so the end of its lease would mislead."""
    return duration_text(int(shown["expires"] - now)) if shown["origin"] == "manual" else ""
