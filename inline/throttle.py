"""Keeps a log from saying the same thing over and over."""

import time
from collections.abc import Hashable

MAX_KEYS = 1024


class Throttle:
    """Allows each key `burst` times at once, and then once in every so many `seconds`."""

    def __init__(self, seconds: float = 60, burst: int = 1) -> None:
        self._seconds = seconds
        self._burst = burst
        self._paid_until: dict[Hashable, float] = {}

    def allows(self, key: Hashable = None, now: float | None = None) -> bool:
        """`now` is in seconds, for a caller that has a clock of its own."""
        now = time.monotonic() if now is None else now
        # A clock that is set back must not silence a key for longer than its burst would.
        paid_until = min(max(now, self._paid_until.get(key, now)), now + self._burst * self._seconds)
        if paid_until - now > (self._burst - 1) * self._seconds:
            self._paid_until[key] = paid_until
            return False
        if key not in self._paid_until and len(self._paid_until) >= MAX_KEYS:
            del self._paid_until[next(iter(self._paid_until))]
        self._paid_until[key] = paid_until + self._seconds
        return True
