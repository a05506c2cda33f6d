"""Has the kernel take a flooded target's SYNs: all of them under `syn_proxy`, or else strangers' first ones.

Apart from the proxy, the kernel only ever takes `admission`'s first step. Known-good clients and repeats
still come to the worker, which decides who gets in.

| Action                      | Is asked for when the worker is behind, or | A stranger              |
|-----------------------------|--------------------------------------------|-------------------------|
| REFUSE_SYNS, CHALLENGE_SYNS | an attack reaches `HEAVY`                  | fares as with a worker  |
| DROP_FIRST_SYNS             | it reaches `VERY_HEAVY`                    | waits for 1 s           |

The second lets every repeat through, so it is no use against a flood that repeats itself: it would only cost
a real client one more try. Unless it is urgent, the first repeats are waited for.

Only the first can be for a host or a network. Where its served services are flooded, the lease lists those
that the flood has touched, and covers their ports at the addresses that have yet to answer there. Where its
other ports are, the lease covers them all. Either way it spares every other served service. Only a worker
can tell which idle hosts of a network the flood spares, so a network's lease waits for `VERY_HEAVY`.

A lease is renewed while the kernel drops many more SYNs than come through. Each real stranger adds one to
both counts, so a crowd cannot keep a lease alive, and neither can a flood that the kernel does not thin.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.floods.filter import Spared
from inline.engine.guard import Context
from inline.engine.leases import COUNTED_EVERY, Action, Count, Lease
from inline.engine.tcp import reasons
from inline.engine.tcp.policy import ALWAYS, OFF
from inline.engine.tcp.target import ATTACKED, CALM, NETWORK, SERVICE, Target
from inline.engine.tcp.targets import Targets
from inline.units import SECOND
from inline.wire.address import address_text

ACTIONS: Final = (Action.DROP_FIRST_SYNS, Action.REFUSE_SYNS, Action.CHALLENGE_SYNS)

# In SYNs a second.
LEAST: Final = 100
HEAVY: Final = 1000
VERY_HEAVY: Final = 40_000
# What still comes to the workers under REFUSE_SYNS: first SYNs, for their probes, and each later try.
FIRST_SYNS: Final = 50
REPEATS: Final = 250

PROXY_SECONDS: Final = 6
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
class Offload:
    def __init__(self, context: Context, targets: Targets) -> None:
        self.dropped_first_syns: i64 = 0
        self._context = context
        self._targets = targets
        self._defended: dict[int, TargetOffload] = {}  # by the targets' keys

    def follow_phase(self, target: Target, now: i64) -> None:
        policy, is_proxied, leases = target.policy, target.is_proxied(), self._context.leases
        if is_proxied and policy.syn_proxy != ALWAYS:
            # Cookies are honoured for longer than they are issued, so no handshake is cut in half.
            leases.ask(Lease(Action.CHECK_COOKIES, target.match(), 2 * PROXY_SECONDS), now)
            leases.ask(Lease(Action.PROXY_SYNS, target.match(), PROXY_SECONDS), now)
        offload = self._defended.get(target.key)
        if target.phase == CALM or is_proxied or not policy.defends:
            self._defended.pop(target.key, None)
        elif offload is not None and offload.name == target.name():
            offload.consider(now)
        else:
            self._defended[target.key] = TargetOffload(self._context, self._targets, target, now)

    def charge(self, target: Target, count: Count, now: i64) -> None:
        if count.lease.action is Action.DROP_FIRST_SYNS:
            self.dropped_first_syns += count.packets
        offload, attack = self._defended.get(target.key), target.alarm.counter
        if offload is not None and attack is not None:
            attack.add_count(count, reasons.SYN_RETRY.name)
            target.unfinished.add(offload.charge(count, now) // self._context.workers)


@final
class TargetOffload:
    """One target's leases. Counts and rates are for all workers together."""

    def __init__(self, context: Context, targets: Targets, target: Target, now: i64) -> None:
        self.name = target.name()  # which changes when a host or a network is narrowed down
        self._context = context
        self._targets = targets
        self._target = target
        self._match = target.match()
        self._measured_at = self._began = now
        self._measured = self._judged()
        self._refusing = Effect()
        self._dropping_first = Effect()
        # Under the lease they look untouched again, so they stay on its list.
        self._touched: set[tuple[str, int]] = set()
        target.repeats = 0

    def consider(self, now: i64) -> None:
        if now - self._measured_at < SHORTEST_MEASURE:
            return
        target, judged = self._target, self._judged() - self._measured
        rate = judged * SECOND // (now - self._measured_at)
        repeats_itself = target.repeats * self._context.workers > judged // 10
        self._measured, self._measured_at, target.repeats = self._judged(), now, 0
        mode = target.policy.syn_challenge
        may_challenge = mode == ALWAYS or (mode != OFF and target.is_served)
        is_attacked, is_behind = target.phase == ATTACKED, self._context.is_behind
        is_urgent = is_behind and rate >= LEAST
        if is_urgent or (is_attacked and rate >= (VERY_HEAVY if target.scope == NETWORK else HEAVY)):
            self._begin(Action.CHALLENGE_SYNS if may_challenge else Action.REFUSE_SYNS, now)
        # Were both at work, a stranger would have to repeat its SYN for each.
        is_refusing = now - self._refusing.since < FIRST_COUNT or now - self._refusing.counted_at < SECOND
        is_costly = is_attacked and rate >= VERY_HEAVY and now - self._began >= FIRST_REPEATS
        is_wanted = (is_urgent or is_costly) and not is_refusing and not repeats_itself
        if is_wanted and target.scope == SERVICE and self._begin(Action.DROP_FIRST_SYNS, now):
            self._dropping_first.worthwhile = max(min(rate, VERY_HEAVY), HEAVY) // 2

    def charge(self, count: Count, now: i64) -> i64:
        """Renew or end the lease, if it is due. Returns how many dropped SYNs have not come again."""
        action = count.lease.action
        effect = self._effect_of(action)
        if effect.since == LONG_AGO:  # an earlier worker asked for it
            effect.begin(self._judged(), now - COUNTED_EVERY)
            self._ask(action, now)
        effect.dropped, effect.counted_at = effect.dropped + count.packets, now
        judged, elapsed = self._judged() - effect.judged_before, now - effect.since
        if elapsed < REVIEW or not self._context.leases.holds(action, self._match, now):
            return 0
        surplus = effect.dropped - judged
        if surplus * SECOND >= effect.worthwhile * elapsed:
            effect.begin(self._judged(), now)
            self._ask(action, now)
            return surplus
        effect.free_at = now + PAUSE if judged * SECOND >= HEAVY * elapsed else now
        self._context.leases.withdraw(action, self._match)
        self._touched.clear()
        return 0

    def _judged(self) -> i64:
        return self._target.judged * self._context.workers

    def _begin(self, action: Action, now: i64) -> bool:
        effect = self._effect_of(action)
        if now < effect.free_at or not self._context.leases.is_offered(action, self._match):
            return False
        if not self._targets.speaks_for(self._target):
            return False
        effect.begin(self._judged(), now)
        self._ask(action, now)
        return True

    def _ask(self, action: Action, now: i64) -> None:
        """Spares double several times between two renewals, so the repeats that reach the worker must too."""
        room = self._target.room
        spares = 0 if room is None else room.spares.per_second() * self._context.workers
        limit = 0 if action is Action.DROP_FIRST_SYNS else REPEATS + 8 * spares
        lease, target = Lease(action, self._match, LEASE_SECONDS, limit), self._target
        if target.scope != SERVICE:
            lease = self._with_services(lease, now)
        if target.scope == SERVICE or not target.is_served or lease.services:
            self._context.leases.ask(lease, now, int(target.key))

    def _with_services(self, lease: Lease, now: i64) -> Lease:
        served = {_endpoint_of(each): each for each in self._targets.served_in(self._target, now)}
        self._touched &= served.keys()
        for endpoint, service in served.items():
            if service.is_proxied():
                self._touched.discard(endpoint)
            elif self._target.is_served and not service.is_untouched():
                self._touched.add(endpoint)
        spared = Spared(ports=tuple(sorted(served.keys() - self._touched)))
        return lease._replace(services=tuple(sorted(self._touched)), spared=spared)

    def _effect_of(self, action: Action) -> Effect:
        return self._dropping_first if action is Action.DROP_FIRST_SYNS else self._refusing


def _endpoint_of(service: Target) -> tuple[str, int]:
    return address_text(service.address), int(service.port)
