"""Units, and how times are written. Inline counts in whole nanoseconds wherever a packet is judged."""

import time
from typing import Final

SECOND: Final = 1_000_000_000
MILLISECOND: Final = 1_000_000
MEBIBYTE: Final = 1 << 20

SECONDS_IN: Final = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def duration_text(seconds: float) -> str:
    """The two largest units, such as "3h12m" or "0.25s", which is how the rules spell a duration too."""
    if seconds < 1:
        return f"{round(max(seconds, 0), 2):g}s"
    left = round(seconds)
    parts: list[str] = []
    for unit, length in SECONDS_IN:
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def time_text(seconds: float, microseconds: int | None = None) -> str:
    """Seconds since 1970 in RFC 3339's form and in UTC, such as "2026-01-01T12:00:00Z"."""
    fraction = "" if microseconds is None else f".{microseconds:06}"
    return time.strftime(f"%Y-%m-%dT%H:%M:%S{fraction}Z", time.gmtime(seconds))
