"""Decides for each service when to defend it, whether it is attacked, and whether its replies are seen.

A service is *alert*, and defended, from the moment that it has too many unfinished handshakes, because a
backlog fills in milliseconds. It is *attacked* only once they have stayed unfinished, which takes seconds.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.events import Action, Event, PeerUpdate, SetUpdate
from inline.engine.guard import Context
from inline.engine.table import ABSENT, Table
from inline.engine.tcp.policy import ALWAYS, OFF, TRIGGERED, Policy
from inline.engine.tcp.service import BUCKET_BITS, LATE, LONG_AGO, OVERDUE, Service
from inline.units import SECOND
from inline.wire.address import Address, full_length, prefix_text
from inline.wire.hashing import mix, mix_address

MAX_SERVICES: Final = 4096
QUIET: Final = 0
ACTIVE: Final = 1  # assessed at every tick, even when no packet comes
REVIEWS_PER_TICK: Final = 256

LEASE_SECONDS: Final = 6
RENEWAL: Final = 3 * SECOND  # before the lease ends
ONE_WAY_HANDSHAKES: Final = 3
ONE_WAY_HOLD: Final = 60 * SECOND
ONE_WAY: Final = (
    "clients acknowledge replies that do not cross this gateway, so its handshakes are taken on trust;"
    " syn_retry still works, but syn_proxy, drop_strays and known-good sources do not."
    " If replies have no other route, these clients are forged: set tcp.symmetric = true"
)

SERVICE_TOPIC: Final = "tcp_service"  # the address's halves, the port, and then two flags


@final
class Detector:
    def __init__(self, context: Context, policy: Policy) -> None:
        self.policy = policy
        self.table = Table(MAX_SERVICES, 2)
        self.evictions: i64 = 0
        self._context = context
        self._journal = context.journal
        self._services: list[Service] = []
        self._starts_alert = TRIGGERED in (policy.syn_retry, policy.syn_proxy)
        self._alert_until: i64 = LONG_AGO

    def apply(self, policy: Policy) -> None:
        before, self.policy = self.policy, policy
        if policy.syn_retry == TRIGGERED != before.syn_retry:
            self._starts_alert = True
        if policy.syn_proxy == TRIGGERED != before.syn_proxy:
            self._starts_alert = True
        for service in self.active():
            service.proxy_until = LONG_AGO  # a reload may have remade the sets

    def key_of(self, address: Address, port: i64) -> u64:
        return mix(mix_address(self._context.seed, address), u64(port))

    def service(self, key: u64, address: Address, port: i64, now: i64) -> Service:
        slot = self.table.find(key)
        if slot == ABSENT:
            slot = self._insert(key, address, port, now)
        service = self._services[slot]
        if now >> BUCKET_BITS > service.bucket:
            self._assess(service, now)
        return service

    def active(self) -> list[Service]:
        return [each for each in self._services if self.table.lane_of(each.slot) == ACTIVE]

    def keep_active(self, service: Service) -> None:
        self.table.touch(service.slot, ACTIVE)

    def tick(self, now: i64) -> None:
        # Assessing a service makes it the newest of its lane, so they take turns.
        for _ in range(min(self.table.count(ACTIVE), REVIEWS_PER_TICK)):
            self._assess(self._services[self.table.oldest(ACTIVE)], now)

    def check_level(self, service: Service, now: i64) -> None:
        """Call after counting a half-open connection."""
        if not service.is_alert and service.half_open() >= self.policy.max_half_open:
            self._assess(service, now)

    def count_stray(self, service: Service, now: i64) -> None:
        limit = self.policy.strays_per_second
        if limit == 0 or now < service.strays_dropped_until:
            return
        if now - service.strays_since >= SECOND:
            service.strays_since, service.strays = now, 0
        service.strays += 1
        # The kernel's drops hide the flood. So the set update lapses, and a lower level renews it.
        if service.strays > (limit // 10 if service.has_stray_flood else limit):
            service.has_stray_flood = True
            detail = f"over {limit * self._context.workers} packets a second belong to no connection"
            self._journal.attack_started("stray_flood", service.name(), detail, now)
            self._drop_strays(service, now)
            self.keep_active(service)

    def drops_strays(self, service: Service, now: i64) -> bool:
        return now < service.strays_dropped_until and self.policy.drop_strays and not service.is_one_way

    def receive(self, update: PeerUpdate, now: i64) -> None:
        """Each worker sees its own clients. What one finds about a service holds for them all."""
        high, low, port, is_busy, is_one_way = update.values
        address = (u64(high), u64(low))
        service = self.service(self.key_of(address, port), address, port, now)
        if is_one_way:
            service.unseen_at = now
            service.is_one_way = True
        if is_busy:
            service.busy_at = now
        self._assess(service, now)

    def _insert(self, key: u64, address: Address, port: i64, now: i64) -> i64:
        table = self.table
        if table.is_full():
            slot = table.expendable(QUIET, ACTIVE)
            self._end_alert(self._services[slot], now)
            self._end_stray_flood(self._services[slot], now)
            table.remove(slot)
            self.evictions += 1
        slot = table.insert(key, QUIET)
        if slot == len(self._services):
            self._services.append(Service())
        self._services[slot].reset(slot, address, port)
        return slot

    def _assess(self, service: Service, now: i64) -> None:
        if now >> BUCKET_BITS > service.bucket:
            service.advance(self.policy, now)
        self._assess_route(service, now)
        self._assess_handshakes(service, now)
        self._switch_defences(service, now)
        if service.has_stray_flood and now - service.strays_dropped_until > self.policy.hold:
            self._end_stray_flood(service, now)
        is_watched = service.is_alert or service.is_one_way or service.has_stray_flood
        self.table.touch(service.slot, ACTIVE if is_watched or service.unseen.total > 0 else QUIET)

    def _assess_route(self, service: Service, now: i64) -> None:
        """Silence proves nothing, since a full backlog is silent too. It takes ACKs that follow no reply."""
        if self.policy.symmetric:
            service.is_one_way = False
        elif service.unseen.older_than(LATE) >= ONE_WAY_HANDSHAKES:
            service.unseen_at = now
            if not service.is_one_way:
                service.is_one_way = True
                self._journal.record(Event(now, "notice", "asymmetric_route", service.name(), ONE_WAY))
        elif service.is_one_way and service.proven_at - service.unseen_at > ONE_WAY_HOLD:
            service.is_one_way = False
            detail = "replies cross this gateway again"
            self._journal.record(Event(now, "notice", "symmetric_route", service.name(), detail))

    def _assess_handshakes(self, service: Service, now: i64) -> None:
        policy = self.policy
        if self._starts_alert:
            self._starts_alert, self._alert_until = False, now + policy.hold
        level = policy.calm_half_open if service.is_alert else policy.max_half_open
        is_busy = service.half_open() >= policy.max_half_open or service.unfinished_for(OVERDUE) >= level
        if is_busy:
            service.busy_at = now
        if now - service.busy_at < policy.hold or now < self._alert_until:
            service.is_alert = True
            if not service.is_attacked and service.shows_attack(policy.max_half_open):
                service.is_attacked = True
                detail = (
                    f"{service.unfinished_for(0) * self._context.workers} recent handshakes are unfinished"
                )
                self._journal.attack_started("syn_flood", service.name(), detail, now)
        elif service.is_alert:
            self._end_alert(service, now)
        self._update_peers(service, is_busy, now)

    def _update_peers(self, service: Service, is_busy: bool, now: i64) -> None:
        """Only first-hand findings travel, so workers cannot keep each other alert."""
        is_one_way = service.unseen.total >= ONE_WAY_HANDSHAKES and service.is_one_way
        if self._context.workers > 1 and (is_busy or is_one_way) and now - service.announced_at > SECOND // 2:
            service.announced_at = now
            high, low = service.address
            flags = (int(is_busy), int(is_one_way))
            self._journal.announce(
                PeerUpdate(SERVICE_TOPIC, (int(high), int(low), int(service.port), *flags))
            )

    def _switch_defences(self, service: Service, now: i64) -> None:
        policy = self.policy
        can_proxy = policy.syn_proxy != OFF and service.replied_at != LONG_AGO and not service.is_one_way
        service.is_proxied = policy.syn_proxy == ALWAYS or (service.is_alert and can_proxy)
        if not service.is_alert:
            return
        self._log_defence(service, "syn_proxy" if service.is_proxied else "syn_retry", now)
        if service.is_proxied and policy.syn_proxy != ALWAYS and service.proxy_until - now < RENEWAL:
            service.proxy_until = now + LEASE_SECONDS * SECOND
            # Cookies are honoured for longer than they are issued, so no handshake is cut in half.
            self._ask_kernel(Action.CHECK_COOKIES, service, 2 * LEASE_SECONDS)
            self._ask_kernel(Action.PROXY_SYNS, service, LEASE_SECONDS)
        if service.is_attacked and policy.defends and service.strays_dropped_until - now < RENEWAL:
            self._drop_strays(service, now)

    def _drop_strays(self, service: Service, now: i64) -> None:
        service.strays_dropped_until = now + LEASE_SECONDS * SECOND
        if self.drops_strays(service, now):
            self._ask_kernel(Action.DROP_STRAYS, service, LEASE_SECONDS)

    def _ask_kernel(self, action: Action, service: Service, seconds: i64) -> None:
        if not self.policy.only_reports:
            server = prefix_text(service.address, full_length(service.address))
            self._journal.update_set(SetUpdate(action, server, seconds, service.port))

    def _log_defence(self, service: Service, defence: str, now: i64) -> None:
        defence = defence if self.policy.defends else ""
        if defence == service.defence:
            return
        if service.defence:
            detail = f"{defence} takes over" if defence else "the service no longer needs it"
            self._journal.record(Event(now, "defence_off", service.defence, service.name(), detail))
        if defence:
            limit = self.policy.stated_max_half_open
            is_forced = service.busy_at == LONG_AGO
            detail = (
                "mode 2 starts on" if is_forced else f"unfinished handshakes reached max_half_open = {limit}"
            )
            self._journal.record(Event(now, "defence_on", defence, service.name(), detail))
        service.defence = defence

    def _end_alert(self, service: Service, now: i64) -> None:
        if service.is_attacked:
            self._journal.attack_ended("syn_flood", service.name(), "handshakes are finishing again", now)
        service.is_alert = service.is_attacked = False
        service.refused.clear()  # their repeats will now pass unchecked, and so could never be struck off
        self._log_defence(service, "", now)

    def _end_stray_flood(self, service: Service, now: i64) -> None:
        if service.has_stray_flood:
            service.has_stray_flood = False
            self._journal.attack_ended("stray_flood", service.name(), "the stray packets have stopped", now)
