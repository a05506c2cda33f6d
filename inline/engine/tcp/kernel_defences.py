"""What a service asks of the kernel: to drop strays, to proxy SYNs, or to drop first SYNs.

Each is leased for a few seconds, and the kernel's counts come back to say whether it is still needed.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.attack_counter import AttackCounter
from inline.engine.events import Action, DropCount, SetUpdate
from inline.engine.guard import Context
from inline.engine.outcome import Outcome
from inline.engine.tcp import handover, reasons
from inline.engine.tcp.handover import Handover
from inline.engine.tcp.policy import ALWAYS, OFF, Policy
from inline.engine.tcp.segment import Segment
from inline.engine.tcp.target import ATTACKED, CALM, Target
from inline.engine.tcp.targets import Targets
from inline.units import SECOND
from inline.wire.address import address_of, full_length, prefix_text

LEASE_SECONDS: Final = 6
RENEWAL: Final = 3 * SECOND  # before the lease ends
LONGEST_CHARGE: Final = 2 * SECOND  # the kernel's counts come twice a second, if there are any


@final
class KernelDefences:
    def __init__(self, context: Context, policy: Policy, targets: Targets) -> None:
        self.policy = policy
        self.dropped_strays: i64 = 0
        self.dropped_syns: i64 = 0  # by the chains
        self._targets = targets
        self._context = context
        self._journal = context.journal

    def switch(self, service: Target, now: i64) -> None:
        """Make the kernel's defences agree with the service's phase."""
        policy = self.policy
        can_proxy = policy.syn_proxy != OFF and service.is_served and not service.route.is_one_way
        service.is_proxied = service.phase != CALM and can_proxy
        if service.is_proxied and policy.syn_proxy != ALWAYS and service.proxy_until - now < RENEWAL:
            service.proxy_until = now + LEASE_SECONDS * SECOND
            # Cookies are honoured for longer than they are issued, so no handshake is cut in half.
            self._ask_kernel(Action.CHECK_COOKIES, service, 2 * LEASE_SECONDS)
            self._ask_kernel(Action.PROXY_SYNS, service, LEASE_SECONDS)
        if service.phase == ATTACKED and policy.defends and service.strays.dropped_until - now < RENEWAL:
            self._drop_strays(service, now)
        self._hand_over(service, now)

    def count_stray(self, segment: Segment, size: i64, outcome: Outcome, now: i64) -> None:
        limit = self.policy.strays_per_second
        if limit == 0:
            return
        service = self._targets.service(segment, now)
        strays = service.strays
        attack = strays.attack
        if attack is not None:
            attack.count(size, outcome, now)
        # Once the set update has lapsed, a lower level renews it.
        if now < strays.dropped_until or strays.count(now) <= (limit if attack is None else limit // 10):
            return
        self._start_stray_flood(service, limit, now)
        if attack is None and strays.attack is not None:
            strays.attack.add(limit + 1, (limit + 1) * size, strays.since, now)
        self._drop_strays(service, now)

    def review_strays(self, service: Target, now: i64) -> None:
        attack = service.strays.attack
        if attack is not None and now - service.strays.dropped_until > self.policy.hold:
            service.strays.attack = None
            self._journal.end_attack(attack, "the stray packets have stopped", now)

    def charge_strays(self, dropped: DropCount, now: i64) -> None:
        """Count what the kernel dropped, and keep it dropping for as long as that is a flood."""
        self.dropped_strays += dropped.packets
        service = self._service_of(dropped, now)
        if service is None:
            return
        strays, limit = service.strays, self.policy.strays_per_second * self._context.workers
        since, strays.charged_at = max(strays.charged_at, now - LONGEST_CHARGE), now
        rate = dropped.packets * SECOND // max(now - since, SECOND // 2)
        if 0 < limit < rate:  # it may have come under a SYN flood, whose defence hid it
            self._start_stray_flood(service, rate // self._context.workers, now)
        if strays.attack is not None:
            strays.attack.add(dropped.packets, dropped.size, since, now)
            strays.attack.add_drops(dropped.packets, reasons.STRAY.name, True, since, now)
            if rate > limit // 10 and strays.dropped_until - now < RENEWAL:
                self._drop_strays(service, now)

    def charge_syns(self, dropped: DropCount, now: i64) -> None:
        """Count the SYNs that the kernel dropped, and renew or end its lease."""
        action, service = dropped.action, self._service_of(dropped, now)
        if action is Action.RETRY_SYNS:
            self.dropped_syns += dropped.packets
        if service is None or service.handover is None or service.attack is None:
            return
        since = service.handover.charge(action, dropped.packets, now)
        service.attack.add(dropped.packets, dropped.size, since, now)
        service.attack.add_drops(dropped.packets, reasons.SYN_RETRY.name, True, since, now)
        if service.handover.is_due(action, now):
            unfinished = service.handover.review(action, now)
            service.unfinished.add(unfinished // self._context.workers)
            self._ask_kernel(action, service, handover.LEASE_SECONDS if unfinished > 0 else 0)

    def drops_strays(self, service: Target, now: i64) -> bool:
        return now < service.strays.dropped_until and self.policy.drop_strays and not service.route.is_one_way

    def _service_of(self, dropped: DropCount, now: i64) -> Target | None:
        server = address_of(dropped.prefix.partition("/")[0])
        return self._targets.find(self._targets.service_key(server, dropped.port), now)

    def _hand_over(self, service: Target, now: i64) -> None:
        policy, context = self.policy, self._context
        if service.phase == CALM or service.is_proxied or not policy.defends or not context.live:
            service.handover = None
            return
        if service.handover is None:
            service.handover = Handover(context.workers, now)
        may_challenge = policy.syn_challenge == ALWAYS or (policy.syn_challenge != OFF and service.is_served)
        xdp = None if not policy.has_xdp else Action.XDP_CHALLENGE if may_challenge else Action.XDP_RETRY
        action = service.handover.wanted(xdp, service.phase == ATTACKED, context.is_behind, now)
        if action is not None:
            self._ask_kernel(action, service, handover.LEASE_SECONDS)

    def _start_stray_flood(self, service: Target, rate: i64, now: i64) -> None:
        limit = self.policy.strays_per_second
        # Many SYN floods have a few resets mixed in, which are no attack of their own.
        is_minor = service.unfinished.newer_than(SECOND) > 4 * rate
        if service.strays.attack is None and not is_minor and self._targets.can_defend(service):
            attack = service.strays.attack = AttackCounter("stray_flood", service.name(), "tcp", limit // 10)
            detail = f"over {limit * self._context.workers} packets a second belong to no connection"
            self._journal.start_attack(attack, detail, now)
            self._targets.file(service)

    def _drop_strays(self, service: Target, now: i64) -> None:
        if now >= service.strays.dropped_until:
            service.strays.charged_at = now
        service.strays.dropped_until = now + LEASE_SECONDS * SECOND
        if self.drops_strays(service, now):
            self._ask_kernel(Action.DROP_STRAYS, service, LEASE_SECONDS)

    def _ask_kernel(self, action: Action, service: Target, seconds: i64) -> None:
        if not self.policy.only_reports:
            server = prefix_text(service.address, full_length(service.address))
            self._journal.update_set(SetUpdate(action, server, seconds, service.port))
