"""Has the kernel drop the first SYNs of strangers, for a service whose flood is too heavy to judge cheaply.

The kernel only ever takes `admission`'s first step. Known-good clients and repeats still come to the worker,
which decides who gets in.

| Who        | Is asked when                                      | Does                                  |
|------------|----------------------------------------------------|---------------------------------------|
| XDP        | an attack reaches `HEAVY`, or the worker is behind | drops or challenges, as a worker does |
| the chains | it reaches `VERY_HEAVY`, or the worker is behind   | drop, so a stranger waits for 1 s     |

The chains let every repeat through, so they are not asked about a flood that repeats itself: they would only
cost a real client one more try. Unless it is urgent, the first repeats are waited for.

A lease is renewed while the kernel drops many more SYNs than come through. Each real stranger adds one to
both counts, so a crowd cannot keep a lease alive, and neither can a flood that the kernel does not thin.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.events import Action
from inline.units import SECOND

# In SYNs a second.
LEAST: Final = 100
HEAVY: Final = 1000
VERY_HEAVY: Final = 40_000

LEASE_SECONDS: Final = 3
SHORTEST_MEASURE: Final = SECOND // 20
FIRST_COUNT: Final = 7 * SECOND // 10  # by then, XDP has counted drops if it is at work
REVIEW: Final = 9 * SECOND // 10  # counts come twice a second
FIRST_REPEATS: Final = 3 * SECOND // 2
PAUSE: Final = 30 * SECOND  # after a lease that did not help


@final
class Lease:
    def __init__(self) -> None:
        self.until: i64 = LONG_AGO
        self.paused_until: i64 = LONG_AGO
        self.counted_at: i64 = LONG_AGO
        self.since: i64 = LONG_AGO
        self.worthwhile: i64 = HEAVY // 2  # the surplus of drops a second that renews it
        self.dropped: i64 = 0
        self.judged_before: i64 = 0

    def is_free(self, now: i64) -> bool:
        return now >= self.until and now >= self.paused_until

    def begin(self, judged: i64, now: i64) -> None:
        self.until, self.since, self.dropped, self.judged_before = (
            now + LEASE_SECONDS * SECOND,
            now,
            0,
            judged,
        )


@final
class Handover:
    """One service's leases. Counts and rates are for all workers together."""

    def __init__(self, workers: i64, now: i64) -> None:
        self._workers = workers
        self._judged: i64 = 0
        self._repeats: i64 = 0  # since the last measure
        self._measured: i64 = 0
        self._measured_at = self._began = now
        self._xdp = Lease()
        self._chains = Lease()

    def count_judged(self) -> None:
        self._judged += self._workers

    def count_repeat(self) -> None:
        self._repeats += self._workers

    def wanted(self, xdp: Action | None, is_attacked: bool, is_behind: bool, now: i64) -> Action | None:
        """What to ask for now, for LEASE_SECONDS. `xdp` is the action that XDP could take."""
        if now - self._measured_at < SHORTEST_MEASURE:
            return None
        rate = (self._judged - self._measured) * SECOND // (now - self._measured_at)
        repeats_itself = 10 * self._repeats > self._judged - self._measured
        self._measured, self._measured_at, self._repeats = self._judged, now, 0
        is_urgent = is_behind and rate >= LEAST
        if xdp is not None and self._xdp.is_free(now) and (is_urgent or (is_attacked and rate >= HEAVY)):
            self._xdp.begin(self._judged, now)
            return xdp
        # Were both at work, a stranger would have to repeat its SYN for each.
        has_xdp = now - self._xdp.since < FIRST_COUNT or now - self._xdp.counted_at < SECOND
        is_costly = is_attacked and rate >= VERY_HEAVY and now - self._began >= FIRST_REPEATS
        if not has_xdp and not repeats_itself and self._chains.is_free(now) and (is_urgent or is_costly):
            self._chains.begin(self._judged, now)
            self._chains.worthwhile = max(min(rate, VERY_HEAVY), HEAVY) // 2
            return Action.RETRY_SYNS
        return None

    def charge(self, action: Action, packets: i64, now: i64) -> i64:
        """Take in the kernel's drops, and return the time since which they were made."""
        lease = self._lease(action)
        if lease.until == LONG_AGO:  # an earlier worker asked for it
            lease.begin(self._judged, now - SECOND // 2)
        since, lease.counted_at = max(max(lease.counted_at, lease.since), now - SECOND), now
        lease.dropped += packets
        return since

    def is_due(self, action: Action, now: i64) -> bool:
        lease = self._lease(action)
        return now - lease.since >= REVIEW and now < lease.until

    def review(self, action: Action, now: i64) -> i64:
        """Renew the lease and return the drops that have not come again, or else end it and return 0."""
        lease = self._lease(action)
        judged, elapsed = self._judged - lease.judged_before, now - lease.since
        surplus = lease.dropped - judged
        if surplus * SECOND >= lease.worthwhile * elapsed:
            lease.begin(self._judged, now)
            return surplus
        lease.until = now
        if judged * SECOND >= HEAVY * elapsed:
            lease.paused_until = now + PAUSE
        return 0

    def _lease(self, action: Action) -> Lease:
        return self._chains if action is Action.RETRY_SYNS else self._xdp
