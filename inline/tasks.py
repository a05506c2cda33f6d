"""Periodic work that outlives its own failures."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from inline.errors import InlineError
from inline.throttle import Throttle

RETRY_SECONDS = 1

log = logging.getLogger(__name__)


def repeat(
    work: Callable[[], Awaitable[None]], seconds: float, wanted: asyncio.Event | None = None, rest: float = 0
) -> asyncio.Task[None]:
    """Do the work now, and again after each pause of `seconds`, or as soon as it is `wanted`.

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
                    log.exception("a bug in %s", work.__qualname__)
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(rest)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()

    return asyncio.create_task(forever())
