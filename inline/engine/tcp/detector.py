"""Counts SYNs against their targets, and reviews the targets.

`targets` says what counts where, and `target` says what the counts show. What follows from a target's phase
is for others: `reporter` tells the operator, `peers` the other workers, and `offload` and `strays` the
kernel.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.alarm import LONG_AGO
from inline.engine.events import PeerUpdate, Saved
from inline.engine.guard import Context
from inline.engine.hosts import ByHost
from inline.engine.table import ABSENT
from inline.engine.tcp import reasons
from inline.engine.tcp.offload import Offload
from inline.engine.tcp.peers import SERVED_TOPIC, TARGET_TOPIC, Peers
from inline.engine.tcp.policy import TRIGGERED, Policy
from inline.engine.tcp.reporter import SYN_SIZE, Reporter
from inline.engine.tcp.room import NO_WAY
from inline.engine.tcp.segment import Segment
from inline.engine.tcp.strays import Strays
from inline.engine.tcp.target import (
    ALERT,
    ATTACKED,
    BUSY,
    CALM,
    FLOOD,
    HOST,
    NETWORK,
    PROXY_SAMPLE,
    QUIET,
    SCOPES,
    SERVICE,
    Target,
)
from inline.engine.tcp.targets import REVIEWED_LANES, Targets

REVIEWS_PER_TICK: Final = 256
NEW_ENTRY_ODDS: Final = 64  # under a defender, one dropped SYN in so many makes entries for narrower targets

# The slots of the service, the host and the network that count a SYN.
Counted = tuple[i64, i64, i64]


@final
class Detector:
    def __init__(self, context: Context, policies: ByHost[Policy]) -> None:
        self.policy = policy = policies.default
        self.targets = Targets(policies, context.seed)
        self.offload = Offload(context, self.targets)
        self.strays = Strays(context, self.targets)
        self.proxied_syns: i64 = 0
        self._reporter = Reporter(context, self.targets)
        self._peers = Peers(context)
        self._drops = context.journal.drops
        # Mode 2 is on for one `hold`, from the first SYN after it was set.
        self._is_trigger_set = TRIGGERED in policy.modes
        self._triggered_until: i64 = LONG_AGO
        self._syns: i64 = 0  # whose own service was not their defender

    def apply(self, policies: ByHost[Policy]) -> None:
        policy = policies.default
        for old, new in zip(self.policy.modes, policy.modes, strict=True):
            if new == TRIGGERED and old != TRIGGERED:
                self._is_trigger_set = True
        self.policy = policy
        self.targets.apply(policies)

    def defender(self, segment: Segment, now: i64) -> Target | None:
        if self._is_trigger_set:
            self._is_trigger_set, self._triggered_until = False, now + self.policy.hold
        defender = self.targets.defender(segment, now)
        if defender is None and now < self._triggered_until:
            defender = self.targets.service(segment, now)
            self._step(defender, BUSY, now)
        return defender

    def is_triggered(self, now: i64) -> bool:
        """Whether a defence in mode 2 is still on by the operator's word."""
        return now < self._triggered_until

    def count(self, segment: Segment, defender: Target | None, way: i64, now: i64) -> Counted:
        """Count a SYN that came in this way, or found none."""
        if defender is not None and defender.scope == SERVICE:
            self._begin(defender, segment, way, now)
            return defender.slot, ABSENT, ABSENT
        self._syns += 1
        may_open = defender is None or way != NO_WAY or self._syns % NEW_ENTRY_ODDS == 0
        slots: list[i64] = [ABSENT, ABSENT, ABSENT]
        for scope in range(SCOPES if defender is None else defender.scope):
            target = self.targets.around(segment, scope, may_open, now)
            if target is None:
                continue
            slots[scope], was_busy = target.slot, target.is_busy()
            self._begin(target, segment, way, now)
            if defender is None and target.is_over_limit():
                self._review(target, now)
            if was_busy:
                if defender is not None:
                    self._single_out(target, defender, now)
                break
        if defender is not None:
            slots[defender.scope] = defender.slot
            self._begin(defender, segment, way, now)
        return slots[SERVICE], slots[HOST], slots[NETWORK]

    def strike_off(self, segment: Segment, defender: Target | None, began: i64, now: i64) -> None:
        """A SYN that was dropped at that time has come again, or its handshake has finished after all."""
        for scope in range(SCOPES if defender is None else defender.scope):
            target = self.targets.around(segment, scope, False, now)
            if target is not None:
                target.end(NO_WAY, began)
        if defender is not None:
            defender.end(NO_WAY, began)
            defender.repeats += 1

    def count_proxy_reply(self, service: Target, now: i64) -> None:
        service.unfinished.add(PROXY_SAMPLE)
        service.proxy_sampled_at = now
        self.proxied_syns += PROXY_SAMPLE
        self._drops.add(service.address, service.policy.outcome(reasons.SYN_PROXY), PROXY_SAMPLE)
        attack = service.alarm.counter
        if attack is not None:
            attack.add(PROXY_SAMPLE, PROXY_SAMPLE * SYN_SIZE, now, now)
            attack.add_drops(PROXY_SAMPLE, reasons.SYN_PROXY.name, not service.policy.only_reports, now, now)
        if service.phase == CALM and service.is_over_limit():
            self._review(service, now)

    def mark_served(self, service: Target, now: i64) -> None:
        if not service.is_served:
            service.is_served = True
            self.targets.file(service)
        self._peers.save_served(service, now)

    def tick(self, now: i64) -> None:
        table = self.targets.table
        # A review makes its target the newest of its lane, so they take turns.
        for lane in REVIEWED_LANES:
            for _ in range(min(table.count(lane), REVIEWS_PER_TICK)):
                if table.count(lane) > 0:
                    self._review(self.targets.at(table.oldest(lane), now), now)
        self.strays.tick(now)

    def receive(self, update: PeerUpdate, now: i64) -> None:
        if update.topic == TARGET_TOPIC:
            self._adopt(update.values, now)

    def restore(self, saved: Saved, now: i64) -> None:
        if saved.topic == TARGET_TOPIC:
            self._adopt(saved.values, now)
        elif saved.topic == SERVED_TOPIC:
            high, low, port = saved.key
            self.targets.open(SERVICE, (u64(high), u64(low)), port, True, now).is_served = True

    def _begin(self, target: Target, segment: Segment, way: i64, now: i64) -> None:
        target.begin(way, now)
        if target.phase == ALERT or (target.phase == CALM and target.is_busy()):
            target.sample.offer(segment.server, segment.port, segment.client, segment.key)

    def _single_out(self, target: Target, defender: Target, now: i64) -> None:
        """Under a carpet or decoys, a target with most of the busy ones' SYNs has an attack of its own."""
        at_busy_ones, own = defender.uneven[target.scope], target.unfinished.total
        at_busy_ones.add(1)
        if defender.phase == ATTACKED and own >= target.limit and own > at_busy_ones.total // 2:
            target.alarm.busy_at = now
            self._step(target, BUSY, now)
            self._step(target, FLOOD, now)

    def _adopt(self, state: tuple[int, ...], now: i64) -> None:
        scope, is_served, high, low, length, port, phase, is_one_way = state
        address = (u64(high), u64(low))
        target = self.targets.open(scope, address, port, is_served != 0, now)
        target.is_served |= is_served != 0
        if is_one_way:
            target.route.mark_one_way(now)
        if phase != CALM:
            target.alarm.busy_at = now
            if target.phase != ATTACKED:
                target.rename(address, length, port)
            self._step(target, BUSY, now)
        if phase == ATTACKED:
            self._step(target, FLOOD, now)
        self.targets.file(target)

    def _review(self, target: Target, now: i64) -> None:
        self._review_route(target, now)
        shows_load = target.shows_load(now)
        if shows_load:
            target.alarm.busy_at = now
        finding: i64 = QUIET
        if target.alarm.is_held(target.policy.hold, now) or (target.phase != CALM and self.is_triggered(now)):
            finding = FLOOD if target.phase == ALERT and target.shows_flood(now) else BUSY
        is_rising = finding == FLOOD or (finding == BUSY and target.phase == CALM)
        narrowest = target.sample.narrowest() if is_rising and target.scope != SERVICE else None
        if narrowest is not None:
            address, length, port = narrowest
            target.rename(address, length, port)
        if finding == QUIET and target.phase != CALM:
            self._peers.withdraw(target)
        self._step(target, finding, now)
        self._peers.share(target, shows_load, now)

    def _review_route(self, service: Target, now: i64) -> None:
        route = service.route
        was_one_way = route.is_one_way
        route.review(self.policy.symmetric, now)
        service.is_served |= route.is_one_way
        if route.is_one_way != was_one_way and not self.policy.symmetric:
            self._reporter.log_route(service, now)

    def _step(self, target: Target, finding: i64, now: i64) -> None:
        """Take a step through the target's table, and make everything else agree with its phase."""
        if self.targets.can_defend(target):
            target.step(finding, now)
        self.targets.file(target)
        self.offload.follow_phase(target, now)
        if target.scope == SERVICE and target.phase == ATTACKED and target.policy.defends:
            self.strays.drop(target, now)
        self._reporter.follow_phase(target, now)
