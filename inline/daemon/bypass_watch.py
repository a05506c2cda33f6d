"""Raises a fault while traffic for the servers goes around Inline."""

import asyncio
from contextlib import suppress

from inline.daemon.faults import Faults
from inline.errors import InlineError
from inline.kernel import bypass
from inline.rules import Rules
from inline.throttle import Throttle

CALM_SECONDS = 2.5  # between two looks, while there is no suspicion
WORTH_A_LOOK = 40  # packets sent
SIGHTINGS = 3  # in a row, so that a queue which is emptying raises no alarm
FAULT_SECONDS = 60


class BypassWatch:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._throttle = Throttle(CALM_SECONDS)
        self._sent = bypass.packets_sent()
        self._sightings = 0

    async def check(self, rules: Rules) -> None:
        if not self._sightings:
            if not self._throttle.allows("look"):
                return
            before, self._sent = self._sent, bypass.packets_sent()
            if abs(self._sent - before) < WORTH_A_LOOK:
                return
        found = None
        with suppress(OSError, InlineError):  # no packet sockets, or a firewall that `repair` will report
            found = await asyncio.to_thread(bypass.find, rules)
        self._sightings = self._sightings + 1 if found else 0
        if self._sightings >= SIGHTINGS:
            detail = f"{found}; `inline doctor` looks for the cause, such as a bridge or a flowtable"
            self._faults.report("bypassed", detail, seconds=FAULT_SECONDS)
