"""The generic cell rate algorithm (GCRA): a token bucket that is one number.

A limit is a `gap`, the time between two events at the steady rate, and a `burst`. Each event books one gap
of the future, and all that an account stores is the time until which it is booked. An event conforms if the
booking, with its own gap, reaches no more than `burst` gaps ahead. Times are in nanoseconds.
"""

from typing import final

from mypy_extensions import i64


def book(booked_until: i64, gap: i64, now: i64) -> i64:
    """The booking after one more event."""
    # Starting no earlier than now keeps an idle account from saving up more than one burst.
    return max(booked_until, now) + gap


def conforms(booked_until: i64, gap: i64, burst: i64, now: i64) -> bool:
    """Whether one more event is within the limit. Asking books nothing."""
    return book(booked_until, gap, now) - now <= burst * gap


@final
class Limiter:
    """An account that stands alone, and not in a column of a table."""

    def __init__(self) -> None:
        self.booked_until: i64 = 0

    def allows(self, gap: i64, burst: i64, now: i64) -> bool:
        """Whether one more event is within the limit. If it is, it is booked."""
        if not conforms(self.booked_until, gap, burst, now):
            return False
        self.booked_until = book(self.booked_until, gap, now)
        return True
