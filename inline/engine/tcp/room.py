"""How many strangers a defended target has room for, by the way in that each takes.

A backlog is twice `max_half_open`, and the SYNs that raise the alert fill one half. The other half is shared
among the ways that a forger can take too. Each has a quota of its own, so a flood that fills one leaves the
others open.

Probes keep an alert from delaying strangers for longer than the flood lasts. A few strangers are let in with
no proof, and each that finishes earns two more. In a flood nearly all probes are forged, so they stay a
trickle. After it, they double with each round trip until every stranger is one.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine import gcra
from inline.engine.alarm import BUCKET_BITS, BUCKETS, LONG_AGO, SlidingCounter
from inline.engine.tcp.policy import LATE, Policy
from inline.units import SECOND

# The ways in; `admission` says when each applies. From SECOND_TRY on, the client has been made to wait.
DIRECT: Final = 0
PROBE: Final = 1
BYSTANDER: Final = 2
KNOWN_GOOD: Final = 3
SECOND_TRY: Final = 4
THIRD_TRY: Final = 5
LATER_TRY: Final = 6
UNTRIED_PORT: Final = 7
SPARE: Final = 8
MOVED_ANSWER: Final = 9
PROMPT_ANSWER: Final = 10
LATE_ANSWER: Final = 11
NO_WAY: Final = 12

# In sixteenths of `max_half_open`. Probes come at half of the pace that would fill theirs.
QUOTAS: Final = {
    PROBE: 4,
    BYSTANDER: 4,
    KNOWN_GOOD: 6,
    SECOND_TRY: 4,
    THIRD_TRY: 2,
    LATER_TRY: 2,
    MOVED_ANSWER: 4,
}
REPLY_BUCKETS: Final = 6  # by then a reply has come, even through a long queue
SPARE_PAUSE: Final = 60 * SECOND


@final
class Quota:
    """A cap on the half-open handshakes that came in one way.

    Each that finishes widens it for a few seconds, so that real clients, however many, can be under way at
    once. The widening is no use to a flood, because handshakes that are late are held to the plain cap.
    """

    def __init__(self, sixteenths: i64) -> None:
        self.half_open = SlidingCounter()
        self._sixteenths = sixteenths
        self._earned: i64 = 0
        self._late: i64 = 0

    def size(self, policy: Policy) -> i64:
        plain = (policy.max_half_open * self._sixteenths + 15) // 16
        return plain if self._late >= plain else plain + self._earned

    def is_full(self, policy: Policy) -> bool:
        return self.half_open.total >= self.size(policy)

    def widen(self, policy: Policy) -> None:
        """Only while a quarter of it is in use, so that a flood finds no spare room saved up."""
        if 4 * self.half_open.total >= self.size(policy):
            self._earned += 1

    def advance(self, buckets: i64, policy: Policy, now: i64) -> None:
        self.half_open.advance(now, policy.memory)
        self._late = self.half_open.older_than(LATE)
        for _ in range(min(buckets, BUCKETS) if self._earned else 0):
            self._earned = self._earned * 15 // 16


@final
class Spares:
    """Repeats beyond the quotas, for as long as the server answers them all, as one with cookies does.

    Only a full backlog shows whether a server has cookies, so this must find the limit without holding it.
    Each bucket may have twice as many as were answered in the last, as in TCP's slow start, and only a few
    may await their answers at once. When several get none, there are no more for a while. And `tracker`
    resets each that the server still holds after a second, so the backlog is already emptying as it fills.
    """

    def __init__(self) -> None:
        self._given = SlidingCounter(buckets=8)
        self._unreplied = SlidingCounter(buckets=8)
        self._paused_until: i64 = LONG_AGO

    def per_second(self) -> i64:
        return self._replied() * SECOND >> BUCKET_BITS

    def take(self, policy: Policy, now: i64) -> bool:
        if now < self._paused_until:
            return False
        first = max(policy.max_half_open // 32, 2)
        allowed = min(first + 2 * self._replied(), (policy.spares_per_second + 3) // 4)
        if self._given.at(0) >= allowed or self._unreplied.total >= first + allowed // 4:
            return False
        self._given.add(1)
        self._unreplied.add(1)
        return True

    def count_reply(self, began: i64) -> None:
        self._unreplied.take(began)

    def advance(self, now: i64) -> None:
        self._given.advance(now)
        self._unreplied.advance(now)
        lost_by_the_link = 1 + self._given.at(REPLY_BUCKETS) // 16
        if self._unreplied.at(REPLY_BUCKETS) > lost_by_the_link:
            self._paused_until = now + SPARE_PAUSE

    def _replied(self) -> i64:
        return self._given.at(1) - self._unreplied.at(1)


@final
class Room:
    def __init__(self, has_backlog: bool) -> None:
        scale = 1 if has_backlog else 2
        self.quotas = [Quota(scale * QUOTAS.get(way, 0)) for way in range(NO_WAY)]
        self.spares = Spares()
        self._probes = gcra.Limiter()
        self._untried_ports = gcra.Limiter()

    def advance(self, buckets: i64, policy: Policy, now: i64) -> None:
        self.spares.advance(now)
        for quota in self.quotas:
            quota.advance(buckets, policy, now)

    def reward(self, way: i64, policy: Policy) -> None:
        """A handshake that came in this way has finished, and is still counted."""
        self.quotas[way].widen(policy)
        if way == PROBE:
            self._probes.booked_until -= 2 * policy.probe_gap

    def way_for_repeat(self, tries: i64, policy: Policy) -> i64:
        """A later try may use any earlier one's quota, so a real client outlasts a flood that repeats."""
        for way in range(SECOND_TRY, way_of_try(tries) + 1):
            if not self.quotas[way].is_full(policy):
                return way
        return NO_WAY

    def take_probe(self, policy: Policy, now: i64) -> bool:
        is_full = self.quotas[PROBE].is_full(policy)
        return not is_full and self._probes.allows(policy.probe_gap, policy.probe_burst, now)

    def take_spare(self, policy: Policy, now: i64) -> bool:
        """They risk a full backlog, so they begin only when not even a fourth try would get a client in."""
        are_needed = self.quotas[LATER_TRY].is_full(policy) or self.spares.per_second() > 0
        return are_needed and self.spares.take(policy, now)

    def take_untried_port(self, policy: Policy, now: i64) -> bool:
        rate = policy.untried_ports_per_second
        return self._untried_ports.allows(SECOND // rate, rate // 4 + 1, now)

    def limit_first_probes(self, most: i64, policy: Policy, now: i64) -> None:
        spent = policy.probe_burst - most
        self._probes.booked_until = max(self._probes.booked_until, now + spent * policy.probe_gap)


def way_of_try(tries: i64) -> i64:
    return min(SECOND_TRY + tries - 2, LATER_TRY)
