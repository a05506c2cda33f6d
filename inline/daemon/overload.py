"""Makes `fail_open` work for a server on the gateway itself.

A packet that waits in the queue still counts against the send buffer of the socket that sent it. That buffer
holds a few hundred packets, so it fills long before the queue does: the queue never overflows, nothing fails
open, and the server is held to the worker's pace. So while a worker cannot keep up with this host's own
packets, its queue is made shorter than any send buffer.
"""

from inline.units import SECOND

SHORT_QUEUE = 64
SATURATED_PERCENT = 90
RELIEVED_PERCENT = 50
RELIEF_NS = 2 * SECOND


class Overload:
    def __init__(self) -> None:
        self._until = 0

    def holds(self, elapsed: int, waited: int, has_local_packets: bool, now: int) -> bool:
        """Whether the queue should be short, given how much of the last tick was spent waiting for work."""
        threshold = RELIEVED_PERCENT if now < self._until else SATURATED_PERCENT
        if has_local_packets and 100 * (elapsed - waited) >= threshold * elapsed:
            self._until = now + RELIEF_NS
        return now < self._until
