"""Time for decisions, which a step of the wall clock must neither erase nor stretch.

A `Clock` is set by the wall clock once, and then runs on the time since boot, which nobody can step. The
daemon keeps one for its whole life, and shifts times by `wall_lead` on their way in and out. A command
takes a new one, so its times are wall times. The store has a time of its own, tied to the boot by an
`Anchor`, and shifts its rows for whoever opens it. So a step rewrites nothing, and is undone by a step back.

Only the wall clock can tell how long the host was off. It is believed then, unless it has gone backwards.
It may yet turn out to have been ahead, so the store keeps the last boot's anchor, and what ran out since.
"""

import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

SMALLEST_STEP = 2  # seconds; less is taken for the noise of reading two clocks


class Clock:
    def __init__(self) -> None:
        self.boot_time = time.time() - _uptime()
        self._wall_lead = 0

    def now(self) -> float:
        return self.boot_time + _uptime()

    def wall_lead(self) -> int:
        """How many seconds the wall clock is ahead of this one."""
        self._wall_lead += _step(time.time() - self.now() - self._wall_lead)
        return self._wall_lead


class Anchor(NamedTuple):
    """What the store knows of its own time."""

    boot: str
    boot_time: float  # when that boot began
    wall_lead: int
    written: int  # when this anchor was

    def lead_of(self, clock: Clock) -> int:
        """How many seconds that clock is ahead of the store's time."""
        if self.boot == boot_id():
            return _step(clock.boot_time - self.boot_time)
        return _step(clock.now() - max(time.time() - self.wall_lead, self.written))

    def overcounted(self, current: "Anchor", clock: Clock) -> int:
        """For the last boot's anchor: by how much the host was off for less long than was believed."""
        booted = clock.boot_time + clock.wall_lead() - self.wall_lead
        return max(_step(current.boot_time - booted), 0) if booted >= self.written else 0

    def renewed(self, clock: Clock) -> "Anchor":
        lead = self.lead_of(clock)
        boot_time = self.boot_time if self.boot == boot_id() else clock.boot_time - lead
        return Anchor(boot_id(), boot_time, lead + clock.wall_lead(), int(clock.now() - lead))


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _step(seconds: float) -> int:
    return round(seconds) if abs(seconds) >= SMALLEST_STEP else 0
