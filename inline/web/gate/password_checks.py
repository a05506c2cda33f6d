"""The queue of passwords that wait to be checked.

A check is slow on purpose, and one thread does them all, so that guessing can take neither the event loop nor
more than one hash's memory. nginx does not wait long for the gate, so a check outlives the request that began
it: the page asks again with the same password, and finds the same check. Clients that have guessed least go
first, and a check that nobody asks about any more is skipped.
"""

import itertools
import time
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import PriorityQueue

from inline.web.gate.passwords import password_matches

MAX_CHECKS = 1000
ABANDONED_SECONDS = 5


class Check:
    def __init__(self, password: str, hashes: tuple[str, ...]) -> None:
        self.matched: Future[str | None] = Future()  # the hash that the password is right for
        self.asked_at = time.monotonic()
        self._password, self._hashes = password, hashes

    @property
    def is_abandoned(self) -> bool:
        return time.monotonic() - self.asked_at > ABANDONED_SECONDS

    def run(self) -> None:
        if self.is_abandoned:
            self.matched.cancel()
            return
        try:
            right = (each for each in self._hashes if password_matches(self._password, each))
            self.matched.set_result(next(right, None))
        except Exception as error:
            self.matched.set_exception(error)


class PasswordChecks:
    def __init__(self) -> None:
        self._checks: dict[Hashable, Check] = {}
        self._queue: PriorityQueue[tuple[int, int, Check]] = PriorityQueue()
        self._arrivals = itertools.count()
        self._thread = ThreadPoolExecutor(1, "password")

    def find(self, key: Hashable) -> Check | None:
        check = self._checks.get(key)
        if check is None or check.matched.cancelled():
            return None
        check.asked_at = time.monotonic()
        return check

    def has_room(self) -> bool:
        over = [key for key, check in self._checks.items() if check.is_abandoned and check.matched.done()]
        for key in over:
            del self._checks[key]
        return len(self._checks) < MAX_CHECKS

    def start(self, key: Hashable, check: Check, guesses: int) -> Check:
        self._checks[key] = check
        self._queue.put((guesses, next(self._arrivals), check))
        self._thread.submit(lambda: self._queue.get()[-1].run())
        return check

    def finish(self, key: Hashable) -> bool:
        """False if another request with the same password has done so already."""
        return self._checks.pop(key, None) is not None
