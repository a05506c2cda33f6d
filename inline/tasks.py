"""Periodic work that outlives its own failures."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection

from inline.errors import InlineError
from inline.text import printable
from inline.throttle import Throttle

RETRY_SECONDS = 1
LONGEST_ALIGNED_SECONDS = 5

log = logging.getLogger(__name__)


def until_next(period: float) -> float:
    """Short periods end on multiples of themselves, so that all that is due together shares one waking.

    Waking is most of what an idle daemon costs.
    """
    return period - time.monotonic() % period if 0 < period <= LONGEST_ALIGNED_SECONDS else period


async def readable(descriptor: int) -> None:
    """It is watched only while it is waited for, or the loop would spin until somebody read it."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(descriptor)


async def cancel_all(tasks: Collection[asyncio.Task[None]]) -> None:
    """Returns when they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def repeat(
    work: Callable[[], Awaitable[None]], seconds: float, wanted: asyncio.Event | None = None, rest: float = 0
) -> asyncio.Task[None]:
    """Do the work now, and again every `seconds`, or as soon as it is `wanted`.

    A `rest` lets a flood of changes gather into batches. A failure is logged, and ends nothing.
    """
    event = wanted or asyncio.Event()
    throttle = Throttle()

    async def forever() -> None:
        while True:
            event.clear()
            try:
                await work()
            except InlineError as error:
                if throttle.allows(str(error)):
                    log.error("%s", error)
                await asyncio.sleep(RETRY_SECONDS)
            except Exception as error:
                if throttle.allows(type(error).__name__):
                    log.exception("a bug in %s", getattr(work, "__qualname__", work))
                await asyncio.sleep(RETRY_SECONDS)
            if rest or event.is_set():
                await asyncio.sleep(rest)
            timer = asyncio.get_running_loop().call_later(until_next(seconds), event.set)
            try:
                await event.wait()
            finally:
                timer.cancel()

    return asyncio.create_task(forever())


class Attempts:
    """How the attempts at some work are going, for the log, `status` and the metrics."""

    def __init__(self, subject: str) -> None:
        self.failures = 0
        self.fault = ""  # why the last attempt failed
        self._subject = subject
        self._throttle = Throttle()

    def failed(self, error: InlineError) -> None:
        self.failures += 1
        self.fault = str(error)
        self.warn("fault", f"{error}; trying again")

    def succeeded(self) -> None:
        if self.fault:
            log.info("%s: working again", self._subject)
        self.fault = ""

    def warn(self, kind: str, details: str) -> None:
        if self._throttle.allows(kind):
            log.warning("%s: %s", self._subject, printable(details, 400))
