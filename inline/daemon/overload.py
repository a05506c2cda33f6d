"""What a worker does when packets come faster than it can judge them. There are three cases.

*A backlog of strangers' SYNs.* While packets wait, the strangers' queue holds only a moment's work, because
every other packet waits behind it. Its overflow is dropped at first, even where the rules fail open. The
kernel is about to take the flood over, and until then a hundredth of a second of it would fill a server's
backlog for many seconds, whereas a real SYN comes again. If the overflow lasts, the kernel has not helped,
and then it passes as on a bare gateway.

*A server on the gateway itself.* A packet that waits in a queue still counts against the send buffer of the
socket that sent it. That buffer holds a few hundred packets, so it fills long before the queue does: nothing
fails open, and the server is held to the worker's pace. So while a worker is saturated with this host's own
packets, its queues are shorter than any send buffer.

*Replies.* Sending one costs several verdicts, so a worker that stays behind leaves most of them unsent.
"""

from inline.kernel.firewall.tcp_chains import drops_first_syns
from inline.kernel.nfqueue.binding import Limit
from inline.kernel.nfqueue.queue import BATCH
from inline.rules import Rules
from inline.units import SECOND

# Of the worker's own processor time, so that a busy host's pauses are not taken for a flood.
BEHIND_NS = SECOND // 20
LONGEST_WAIT_NS = SECOND // 10
SHORTEST_FOR_STRANGERS = 128
BACKLOG_RELIEF_NS = SECOND
PATIENCE_NS = 3 * SECOND // 2
HEAVY_OVERFLOW = 1500  # packets a second, which is more than the kernel sends on once it has the flood

SHORTER_THAN_A_SEND_BUFFER = 64
SATURATED_PERCENT = 90
RELIEVED_PERCENT = 50
SATURATION_RELIEF_NS = 2 * SECOND

BACKED_UP_BATCHES = 32  # full ones, in a row
REPLIES_WHEN_BACKED_UP = 8  # in each batch

ROOM_TO_GATHER = 1024  # packets


class Overload:
    def __init__(self, rules: Rules, has_strangers: bool) -> None:
        self.most_replies = BATCH  # in each batch
        self._has_strangers = has_strangers
        self._last = (0, 0)  # the processor time and the count of packets, after the last turn
        self._caught_up = (0, 0)  # the same, when nothing was last waiting
        self._backlog_length = 0
        self._backlog_until = 0
        self._has_waited = False  # since the last tick
        self._overflowed = 0
        self._overflowing_ns = 0  # it falls at half the pace at which it rises, so pulses add up
        self._saturated_until = 0
        self.apply(rules)

    def apply(self, rules: Rules) -> None:
        self._length, self._fail_open = rules.gateway.queue_length, rules.gateway.fail_open
        self._may_drop_syns = drops_first_syns(rules)

    @property
    def is_behind(self) -> bool:
        return self._last[0] - self._caught_up[0] >= BEHIND_NS

    def may_gather(self, now: int) -> bool:
        """Whether there is room for packets to wait while the worker sleeps for a moment."""
        return self._length >= ROOM_TO_GATHER and now >= self._saturated_until

    def end_turn(self, full_batches: int, received: int, processor_time: int, now: int) -> None:
        """`full_batches` have come in a row, so with any at all, packets are still waiting."""
        self.most_replies = REPLIES_WHEN_BACKED_UP if full_batches > BACKED_UP_BATCHES else BATCH
        self._last = processor_time, received
        if not (full_batches and self._has_strangers):
            self._caught_up = self._last
            return
        if now >= self._backlog_until:
            spent, judged = processor_time - self._caught_up[0], received - self._caught_up[1]
            self._backlog_length = max(judged * LONGEST_WAIT_NS // max(spent, 1), SHORTEST_FOR_STRANGERS)
        self._backlog_until, self._has_waited = now + BACKLOG_RELIEF_NS, True

    def may_overflow(self, now: int) -> bool:
        """Whether `note_overflow` is wanted at this tick."""
        return now < self._backlog_until or self._overflowing_ns > 0

    def note_overflow(self, elapsed: int, overflowed: int) -> None:
        """`overflowed` is the kernel's count of drops, which stands still while the queue fails open."""
        is_heavy = (overflowed - self._overflowed) * SECOND >= HEAVY_OVERFLOW * elapsed
        goes_on = is_heavy or (self._has_waited and self._overflowing_ns >= PATIENCE_NS)
        self._overflowed, self._has_waited = overflowed, False
        self._overflowing_ns = max(self._overflowing_ns + (elapsed if goes_on else -elapsed // 2), 0)
        if goes_on and self._overflowing_ns >= PATIENCE_NS:
            self._overflowing_ns = 2 * PATIENCE_NS  # so that a lull does not close it again

    def note_local_packets(self, elapsed: int, waited: int, now: int) -> None:
        """This host sent some in the last tick, of which the worker spent `waited` with nothing to do."""
        threshold = RELIEVED_PERCENT if now < self._saturated_until else SATURATED_PERCENT
        if self._fail_open and 100 * (elapsed - waited) >= threshold * elapsed:
            self._saturated_until = now + SATURATION_RELIEF_NS

    def limits(self, now: int) -> list[Limit]:
        """For the worker's queue, and then for its strangers' queue if it has one."""
        length, fail_open = self._length, self._fail_open
        if now < self._saturated_until:
            length = min(length, SHORTER_THAN_A_SEND_BUFFER)
        if not self._has_strangers:
            return [Limit(length, fail_open)]
        short = min(self._backlog_length, length) if now < self._backlog_until else length
        if fail_open and self._overflowing_ns >= PATIENCE_NS:
            # The answers to a flood that passes would fill the first queue, so that is short too.
            return [Limit(short, True), Limit(short, True)]
        return [Limit(length, fail_open), Limit(short, fail_open and not self._may_drop_syns)]
