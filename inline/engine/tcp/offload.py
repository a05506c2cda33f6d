"""Has the kernel drop the first SYNs of strangers, for a service whose flood is too heavy to judge cheaply.

The kernel only ever takes `admission`'s first step. Known-good clients and repeats still come to the worker,
which decides who gets in.

| Action                      | Is asked for when the worker is behind, or | A stranger              |
|-----------------------------|--------------------------------------------|-------------------------|
| REFUSE_SYNS, CHALLENGE_SYNS | an attack reaches `HEAVY`                  | fares as with a worker  |
| DROP_FIRST_SYNS             | it reaches `VERY_HEAVY`                    | waits for 1 s           |

The second lets every repeat through, so it is no use against a flood that repeats itself: it would only cost
a real client one more try. Unless it is urgent, the first repeats are waited for.

A lease is renewed while the kernel drops many more SYNs than come through. Each real stranger adds one to
both counts, so a crowd cannot keep a lease alive, and neither can a flood that the kernel does not thin.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.floods.filter import Match
from inline.engine.leases import COUNTED_EVERY, Action, Count, Lease, Leases
from inline.units import SECOND

ACTIONS: Final = (Action.DROP_FIRST_SYNS, Action.REFUSE_SYNS, Action.CHALLENGE_SYNS)

# In SYNs a second.
LEAST: Final = 100
HEAVY: Final = 1000
VERY_HEAVY: Final = 40_000

LEASE_SECONDS: Final = 3
SHORTEST_MEASURE: Final = SECOND // 20
FIRST_COUNT: Final = 7 * SECOND // 10  # by then, a lease that is at work has a count
REVIEW: Final = 9 * SECOND // 10  # two counts
FIRST_REPEATS: Final = 3 * SECOND // 2
PAUSE: Final = 30 * SECOND  # after a lease that did not help


@final
class Effect:
    """What a lease has done since its last review."""

    def __init__(self) -> None:
        self.since: i64 = LONG_AGO
        self.dropped: i64 = 0
        self.judged_before: i64 = 0
        self.counted_at: i64 = LONG_AGO
        self.worthwhile: i64 = HEAVY // 2  # the surplus of drops a second that renews it
        self.free_at: i64 = LONG_AGO  # when another may be asked for

    def begin(self, judged: i64, now: i64) -> None:
        self.since, self.dropped, self.judged_before = now, 0, judged
        self.free_at = now + LEASE_SECONDS * SECOND


@final
class SynOffload:
    """One service's leases. Counts and rates are for all workers together."""

    def __init__(self, leases: Leases, service: Match, workers: i64, now: i64) -> None:
        self._leases = leases
        self._service = service
        self._workers = workers
        self._judged: i64 = 0
        self._repeats: i64 = 0  # since the last measure
        self._measured: i64 = 0
        self._measured_at = self._began = now
        self._refusing = Effect()
        self._dropping_first = Effect()

    def count_judged(self) -> None:
        self._judged += self._workers

    def count_repeat(self) -> None:
        self._repeats += self._workers

    def consider(self, may_challenge: bool, is_attacked: bool, is_behind: bool, now: i64) -> None:
        if now - self._measured_at < SHORTEST_MEASURE:
            return
        rate = (self._judged - self._measured) * SECOND // (now - self._measured_at)
        repeats_itself = 10 * self._repeats > self._judged - self._measured
        self._measured, self._measured_at, self._repeats = self._judged, now, 0
        is_urgent = is_behind and rate >= LEAST
        if is_urgent or (is_attacked and rate >= HEAVY):
            self._begin(Action.CHALLENGE_SYNS if may_challenge else Action.REFUSE_SYNS, now)
        # Were both at work, a stranger would have to repeat its SYN for each.
        is_refusing = now - self._refusing.since < FIRST_COUNT or now - self._refusing.counted_at < SECOND
        is_costly = is_attacked and rate >= VERY_HEAVY and now - self._began >= FIRST_REPEATS
        is_wanted = (is_urgent or is_costly) and not is_refusing and not repeats_itself
        if is_wanted and self._begin(Action.DROP_FIRST_SYNS, now):
            self._dropping_first.worthwhile = max(min(rate, VERY_HEAVY), HEAVY) // 2

    def charge(self, count: Count, now: i64) -> i64:
        """Renew or end the lease, if it is due. Returns how many dropped SYNs have not come again."""
        action = count.lease.action
        effect = self._effect_of(action)
        if effect.since == LONG_AGO:  # an earlier worker asked for it
            effect.begin(self._judged, now - COUNTED_EVERY)
            self._ask(action, now)
        effect.dropped, effect.counted_at = effect.dropped + count.packets, now
        judged, elapsed = self._judged - effect.judged_before, now - effect.since
        if elapsed < REVIEW or not self._leases.holds(action, self._service, now):
            return 0
        surplus = effect.dropped - judged
        if surplus * SECOND >= effect.worthwhile * elapsed:
            effect.begin(self._judged, now)
            self._ask(action, now)
            return surplus
        effect.free_at = now + PAUSE if judged * SECOND >= HEAVY * elapsed else now
        self._leases.withdraw(action, self._service)
        return 0

    def _begin(self, action: Action, now: i64) -> bool:
        effect = self._effect_of(action)
        if now < effect.free_at or action not in self._leases.offered:
            return False
        effect.begin(self._judged, now)
        self._ask(action, now)
        return True

    def _ask(self, action: Action, now: i64) -> None:
        self._leases.ask(Lease(action, self._service, LEASE_SECONDS), now)

    def _effect_of(self, action: Action) -> Effect:
        return self._dropping_first if action is Action.DROP_FIRST_SYNS else self._refusing
