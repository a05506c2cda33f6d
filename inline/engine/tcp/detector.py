"""Counts SYNs against their targets, reviews the targets, and acts on each change of phase.

`target` has the state machine and `targets` says what counts where. This module tells the log, the other
workers and the next worker what they need to know, and `kernel_defences` tells the kernel.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.alarm import LONG_AGO
from inline.engine.attack_counter import AttackCounter
from inline.engine.events import (
    ONE_WAY_TOPIC,
    SYN_FLOOD_TOPIC,
    Event,
    PeerUpdate,
    Saved,
)
from inline.engine.guard import Context
from inline.engine.table import ABSENT
from inline.engine.tcp import reasons
from inline.engine.tcp.handshake import NO_WAY
from inline.engine.tcp.kernel_defences import KernelDefences
from inline.engine.tcp.policy import TRIGGERED, Policy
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
from inline.units import SECOND
from inline.wire.address import Address, full_length, prefix_of, same

REVIEWS_PER_TICK: Final = 256
NEW_ENTRY_ODDS: Final = 64  # under a defender, one dropped SYN in so many makes entries for narrower targets
SYN_SIZE: Final = 60  # taken for the SYNs that were counted but not measured

ANNOUNCE_EVERY: Final = SECOND // 2
ANNOUNCE_ROUTE_EVERY: Final = 10 * SECOND
SAVED_SECONDS: Final = 15
SERVED_SECONDS: Final = 86_400
SAVE_SERVED_EVERY: Final = 600 * SECOND
ONE_WAY: Final = (
    "clients acknowledge replies that do not cross this gateway, so its handshakes are taken on trust;"
    " syn_retry and syn_challenge still work, but syn_proxy, drop_strays and known-good sources do not."
    " If replies have no other route, these clients are forged: set tcp.symmetric = true"
)

TARGET_TOPIC: Final = "tcp_target"  # see `_state_of`
SERVED_TOPIC: Final = "tcp_served"  # the address's halves, and the port

# The slots of the service, the host and the network that count a SYN.
Counted = tuple[i64, i64, i64]


@final
class Detector:
    def __init__(self, context: Context, policy: Policy) -> None:
        self.policy = policy
        self.targets = Targets(policy, context.seed)
        self._context = context
        self.kernel = KernelDefences(context, policy)
        self.strays = Strays(context, policy, self.targets)
        self.proxied_syns: i64 = 0
        self._journal = context.journal
        self._starts_alert = TRIGGERED in policy.modes
        self._alert_until: i64 = LONG_AGO
        self._routes_announced_at: i64 = LONG_AGO
        self._covered: i64 = 0  # SYNs that did not stop at their service

    def apply(self, policy: Policy) -> None:
        before, self.policy = self.policy, policy
        self.targets.policy = self.kernel.policy = self.strays.policy = policy
        for old, new in zip(before.modes, policy.modes, strict=True):
            self._starts_alert |= new == TRIGGERED != old

    def defender(self, segment: Segment, now: i64) -> Target | None:
        if self._starts_alert:
            self._starts_alert, self._alert_until = False, now + self.policy.hold
        defender = self.targets.defender(segment, now)
        if defender is None and now < self._alert_until:
            defender = self.targets.service(segment, now)
            self._step(defender, BUSY, now)
        return defender

    def is_triggered(self, now: i64) -> bool:
        """Whether a defence in mode 2 is still on by the operator's word."""
        return now < self._alert_until

    def count(self, segment: Segment, defender: Target | None, way: i64, now: i64) -> Counted:
        """Count a SYN that came in this way, or found none."""
        if defender is not None and defender.scope == SERVICE:
            self._begin(defender, segment, way, now)
            return defender.slot, ABSENT, ABSENT
        self._covered += 1
        may_open = defender is None or way != NO_WAY or self._covered % NEW_ENTRY_ODDS == 0
        slots: list[i64] = [ABSENT, ABSENT, ABSENT]
        for scope in range(SCOPES if defender is None else defender.scope):
            target = self.targets.around(segment, scope, may_open, now)
            if target is None:
                continue
            slots[scope], was_busy = target.slot, target.is_busy()
            self._begin(target, segment, way, now)
            if defender is None and target.is_over_limit(self.policy):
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
            if defender.offload is not None:
                defender.offload.count_repeat()

    def count_proxy_answer(self, service: Target, now: i64) -> None:
        service.unfinished.add(PROXY_SAMPLE)
        service.proxy_sampled_at = now
        self.proxied_syns += PROXY_SAMPLE
        if service.attack is not None:
            service.attack.add(PROXY_SAMPLE, PROXY_SAMPLE * SYN_SIZE, now, now)
            service.attack.add_drops(
                PROXY_SAMPLE, reasons.SYN_PROXY.name, not self.policy.only_reports, now, now
            )
        if service.phase == CALM and service.is_over_limit(self.policy):
            self._review(service, now)

    def mark_served(self, service: Target, now: i64) -> None:
        if not service.is_served:
            service.is_served = True
            self.targets.file(service)
        if now - service.saved_at >= SAVE_SERVED_EVERY:
            service.saved_at = now
            high, low = service.address
            self._journal.save(Saved(SERVED_TOPIC, (int(high), int(low), int(service.port)), SERVED_SECONDS))

    def tick(self, now: i64) -> None:
        table = self.targets.table
        # A review makes its target the newest of its lane, so they take turns.
        for lane in REVIEWED_LANES:
            for _ in range(min(table.count(lane), REVIEWS_PER_TICK)):
                if table.count(lane) > 0:
                    self._review(self.targets.at(table.oldest(lane), now), now)
        self.strays.tick(now)
        if now - self._routes_announced_at >= ANNOUNCE_ROUTE_EVERY:
            self._routes_announced_at = now
            for target in self.targets.reviewed():
                self._announce_route(target)

    def receive(self, update: PeerUpdate, now: i64) -> None:
        """Each worker sees its own clients. What one finds about a target holds for them all."""
        if update.topic == TARGET_TOPIC:
            self._adopt(update.values, now)
        elif update.topic == SYN_FLOOD_TOPIC:
            high, low, length = update.values
            self._take_hint((u64(high), u64(low)), length, now)

    def restore(self, saved: Saved, now: i64) -> None:
        if saved.topic == TARGET_TOPIC:
            self._adopt(saved.values, now)
        elif saved.topic == SERVED_TOPIC:
            high, low, port = saved.key
            self.targets.open(SERVICE, (u64(high), u64(low)), port, True, now).is_served = True

    def _begin(self, target: Target, segment: Segment, way: i64, now: i64) -> None:
        target.begin(way, self.policy, now)
        if target.phase == ALERT or (target.phase == CALM and target.is_busy()):
            target.sample(segment.server, segment.port, segment.client, segment.key)

    def _single_out(self, target: Target, defender: Target, now: i64) -> None:
        """Under a carpet or decoys, a target that gets far more than its share has an attack of its own."""
        uneven, own = defender.uneven[target.scope], target.unfinished.total
        uneven.add(1)
        if defender.phase == ATTACKED and own >= target.limit and 2 * own > uneven.total:
            target.busy_at = now
            self._step(target, BUSY, now)
            self._step(target, FLOOD, now)

    def _take_hint(self, address: Address, length: i64, now: i64) -> None:
        """The flood guard counts SYNs alone, and may see a crowd. Then the probes will let it all in."""
        scope = HOST if length == full_length(address) else NETWORK
        key = self.targets.key_of(scope, address, 0, True)
        for each in self.targets.reviewed():
            shorter = min(length, each.length)
            overlaps = same(prefix_of(each.address, shorter), prefix_of(address, shorter))
            if overlaps and each.phase != CALM and each.key != key:
                return  # the flood has been found already
        target = self.targets.open(scope, address, 0, True, now)
        target.busy_at = now
        self._step(target, BUSY, now)

    def _adopt(self, state: tuple[int, ...], now: i64) -> None:
        scope, is_served, high, low, length, port, phase, is_one_way = state
        address = (u64(high), u64(low))
        target = self.targets.open(scope, address, port, is_served != 0, now)
        target.is_served |= is_served != 0
        if is_one_way:
            target.route.mark_one_way(now)
        if phase != CALM:
            target.busy_at = now
            if target.phase != ATTACKED:
                target.rename(address, length, port)
            self._step(target, BUSY, now)
        if phase == ATTACKED:
            self._step(target, FLOOD, now)
        self.targets.file(target)

    def _review(self, target: Target, now: i64) -> None:
        policy = self.policy
        self._review_route(target, now)
        shows_load = target.shows_load(policy, now)
        if shows_load:
            target.busy_at = now
        finding: i64 = QUIET
        if now - target.busy_at < policy.hold or (target.phase != CALM and self.is_triggered(now)):
            finding = FLOOD if target.phase == ALERT and target.shows_flood(policy, now) else BUSY
        if finding == FLOOD or (finding == BUSY and target.phase == CALM):
            target.narrow_to_sample()
        self._step(target, finding, now)
        self._pass_on(target, shows_load, now)

    def _review_route(self, service: Target, now: i64) -> None:
        route = service.route
        was_one_way = route.is_one_way
        route.review(self.policy.symmetric, now)
        if route.is_one_way and not was_one_way:
            service.is_served = True
            self._journal.record(Event(now, "notice", "asymmetric_route", service.name(), ONE_WAY))
            self._announce_route(service)
        elif was_one_way and not route.is_one_way and not self.policy.symmetric:
            detail = "replies cross this gateway again"
            self._journal.record(Event(now, "notice", "symmetric_route", service.name(), detail))

    def _step(self, target: Target, finding: i64, now: i64) -> None:
        """Take a step through the target's table, and make everything else agree with its phase."""
        if self.targets.can_defend(target):
            target.step(finding, self.policy, now)
        self.targets.file(target)
        if target.scope == SERVICE:
            self.kernel.switch(target, now)
            if target.phase == ATTACKED and self.policy.defends:
                self.strays.drop(target, now)
        if target.phase == CALM:
            self._end_attack(target, now)
        self._log_defence(target, now)
        if target.phase != CALM and target.attack is None:
            target.attack = self._new_attack(target, now)
        if target.phase == ATTACKED:
            self._start_attack(target, now)

    def _new_attack(self, target: Target, now: i64) -> AttackCounter:
        """It begins with the SYNs that raised the alert."""
        attack, policy = AttackCounter("syn_flood", target.name(), "tcp"), self.policy
        attack.vector = "SYN flood"
        since, count = max(target.rising_since, now - policy.memory), max(target.unfinished.total, 0)
        if count > 0:
            attack.add(1, SYN_SIZE, since, since)
            attack.add(count - 1, (count - 1) * SYN_SIZE, since, now)
        return attack

    def _start_attack(self, target: Target, now: i64) -> None:
        # A network's two targets can be under one flood.
        under_way, attack = self._journal.attacks.get(("syn_flood", target.name())), target.attack
        if under_way is not None:
            target.attack = under_way
        elif attack is not None:
            attack.target, source = target.name(), target.lone_source()
            detail = f"{target.unfinished.total * self._context.workers} recent handshakes are unfinished"
            self._journal.start_attack(
                attack, f"{detail}, nearly all from {source}" if source else detail, now
            )

    def _end_attack(self, target: Target, now: i64) -> None:
        attack, target.attack = target.attack, None
        if attack is not None and not any(each.attack is attack for each in self.targets.reviewed()):
            self._journal.end_attack(attack, "handshakes are finishing again", now)

    def _log_defence(self, target: Target, now: i64) -> None:
        policy, logged = self.policy, target.defence
        defence = "" if target.phase == CALM else "syn_proxy" if target.is_proxied else policy.defence_name
        if defence == ("" if logged is None else logged.kind):
            return
        if logged is not None:
            detail = f"{defence} takes over" if defence else "it is no longer needed"
            self._journal.record(Event(now, "defence_off", logged.kind, logged.target, detail))
        target.defence = None
        if defence:
            detail = f"too many handshakes are unfinished; max_half_open is {policy.stated_max_half_open}"
            detail = "mode 2 starts on" if target.busy_at == LONG_AGO else detail
            target.defence = logged = Event(now, "defence_on", defence, target.name(), detail)
            self._journal.record(logged)

    def _pass_on(self, target: Target, shows_load: bool, now: i64) -> None:
        """Only first-hand findings travel, so workers cannot keep each other alert."""
        is_one_way = target.route.is_one_way and target.route.shows_one_way()
        if (shows_load or is_one_way) and now - target.announced_at > ANNOUNCE_EVERY:
            target.announced_at = now
            state = _state_of(target, target.phase if shows_load else CALM, is_one_way)
            self._journal.save(Saved(TARGET_TOPIC, (int(target.key),), SAVED_SECONDS, state))
            if self._context.workers > 1:
                self._journal.announce(PeerUpdate(TARGET_TOPIC, state))

    def _announce_route(self, target: Target) -> None:
        if target.route.is_one_way:
            self._journal.announce(
                PeerUpdate(ONE_WAY_TOPIC, (int(target.address[0]), int(target.address[1])))
            )


def _state_of(target: Target, phase: i64, is_one_way: bool) -> tuple[int, ...]:
    high, low = target.address
    where = (int(high), int(low), int(target.length), int(target.port))
    return int(target.scope), int(target.is_served), *where, int(phase), int(is_one_way)
