"""How long a TCP worker keeps its strangers' queue, and what becomes of the overflow.

While packets wait, the queue holds only a moment's work, because every other packet waits behind it.

Its overflow is dropped at first, even where the rules fail open. The kernel is about to take the flood over,
and until then a hundredth of a second of it would fill a server's backlog for many seconds, whereas a real
SYN comes again. If the overflow lasts, the kernel has not helped, and then it passes as on a bare gateway.
"""

from typing import NamedTuple

from inline.units import SECOND

# Of the worker's own processor time, so that a busy host's pauses are not taken for a flood.
BEHIND_NS = SECOND // 20
LONGEST_WAIT_NS = SECOND // 10
SHORTEST_QUEUE = 128
RELIEF_NS = SECOND
PATIENCE_NS = 3 * SECOND // 2
HEAVY_OVERFLOW = 1500  # packets a second, which is more than the kernel sends on once it has the flood


class Limit(NamedTuple):
    length: int
    is_closed: bool


class Backlog:
    def __init__(self) -> None:
        self._last = (0, 0)  # the processor time and the count of packets, after the last turn
        self._caught_up = (0, 0)  # the same, when nothing was last waiting
        self._length = 0
        self._short_until = 0
        self._has_waited = False  # since the last tick
        self._overflowed = 0
        self._overflowing_ns = 0  # it falls at half the pace at which it rises, so pulses add up

    @property
    def is_behind(self) -> bool:
        return self._last[0] - self._caught_up[0] >= BEHIND_NS

    def end_turn(self, has_more: bool, received: int, processor_time: int, now: int) -> None:
        self._last = processor_time, received
        if not has_more:
            self._caught_up = self._last
            return
        if now >= self._short_until:
            spent, judged = processor_time - self._caught_up[0], received - self._caught_up[1]
            self._length = max(judged * LONGEST_WAIT_NS // max(spent, 1), SHORTEST_QUEUE)
        self._short_until, self._has_waited = now + RELIEF_NS, True

    def tick(self, elapsed: int, overflowed: int) -> None:
        """`overflowed` is the kernel's count of drops, which stands still while the queue fails open."""
        is_heavy = (overflowed - self._overflowed) * SECOND >= HEAVY_OVERFLOW * elapsed
        goes_on = is_heavy or (self._has_waited and self._overflowing_ns >= PATIENCE_NS)
        self._overflowed, self._has_waited = overflowed, False
        self._overflowing_ns = max(self._overflowing_ns + (elapsed if goes_on else -elapsed // 2), 0)
        if goes_on and self._overflowing_ns >= PATIENCE_NS:
            self._overflowing_ns = 2 * PATIENCE_NS  # so that a lull does not close it again

    def is_strained(self, now: int) -> bool:
        return now < self._short_until or self._overflowing_ns > 0

    def limit(self, longest: int, now: int) -> Limit:
        length = min(self._length, longest) if now < self._short_until else longest
        return Limit(length, self._overflowing_ns < PATIENCE_NS)
