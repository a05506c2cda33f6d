"""Background work that must outlive its own failures, and complain about them only now and then."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from inline.text import printable

log = logging.getLogger("inline.decisions")
QUIET_SECONDS = 60


class Complaints:
    """Logs each kind of fault once a minute at most."""

    def __init__(self, subject: str) -> None:
        self.latest = ""
        self._subject = subject
        self._quiet_until: dict[str, float] = {}

    def add(self, kind: str, details: str) -> None:
        self.latest = printable(details, 400)
        if time.monotonic() >= self._quiet_until.get(kind, 0):
            self._quiet_until[kind] = time.monotonic() + QUIET_SECONDS
            log.warning("%s: %s", self._subject, self.latest)


def repeat(
    chore: Callable[[], Awaitable[None]], seconds: float, wanted: asyncio.Event | None = None, rest: float = 0
) -> asyncio.Task[None]:
    """Do the chore now, and again after each pause or as soon as it is `wanted`.

    A `rest` lets a flood of changes gather into batches.
    """
    event = wanted or asyncio.Event()
    complaints = Complaints(f"a bug in {chore.__qualname__}")

    async def forever() -> None:
        while True:
            event.clear()
            try:
                await chore()
            except Exception as error:
                complaints.add("bug", repr(error))
                await asyncio.sleep(1)
            await asyncio.sleep(rest)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()

    return asyncio.create_task(forever())
