"""What a service asks of the kernel: to drop strays, to proxy SYNs, or to drop first SYNs.

Each is leased for a few seconds, and the kernel's counts come back to say whether it is still needed.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.attack_counter import AttackCounter
from inline.engine.guard import Context
from inline.engine.leases import COUNTED_EVERY, Action, Count, Lease
from inline.engine.outcome import ACCEPTED
from inline.engine.tcp import reasons
from inline.engine.tcp.offload import SynOffload
from inline.engine.tcp.policy import ALWAYS, OFF, Policy
from inline.engine.tcp.segment import Segment
from inline.engine.tcp.target import ATTACKED, CALM, Target
from inline.engine.tcp.targets import Targets
from inline.units import SECOND
from inline.wire.address import address_of

LEASE_SECONDS: Final = 6


@final
class KernelDefences:
    def __init__(self, context: Context, policy: Policy, targets: Targets) -> None:
        self.policy = policy
        self.dropped_strays: i64 = 0
        self.dropped_syns: i64 = 0  # under DROP_FIRST_SYNS
        self._targets = targets
        self._context = context
        self._journal = context.journal
        self._leases = context.leases

    def switch(self, service: Target, now: i64) -> None:
        """Make the kernel's defences agree with the service's phase."""
        policy = self.policy
        can_proxy = policy.syn_proxy != OFF and service.is_served and not service.route.is_one_way
        service.is_proxied = service.phase != CALM and can_proxy
        if service.is_proxied and policy.syn_proxy != ALWAYS:
            # Cookies are honoured for longer than they are issued, so no handshake is cut in half.
            self._leases.ask(Lease(Action.CHECK_COOKIES, service.match(), 2 * LEASE_SECONDS), now)
            self._leases.ask(Lease(Action.PROXY_SYNS, service.match(), LEASE_SECONDS), now)
        if service.route.is_one_way:
            self._leases.withdraw(Action.DROP_STRAYS, service.match())
        if service.phase == ATTACKED and policy.defends:
            self._drop_strays(service, now)
        self._offload(service, now)

    def count_stray(self, segment: Segment, size: i64, now: i64) -> None:
        limit = self.policy.strays_per_second
        if limit == 0:
            return
        service = self._targets.service(segment, now)
        strays = service.strays
        attack = strays.attack
        if attack is not None:
            attack.count(size, ACCEPTED, now)
        # Once the lease has lapsed, a lower level renews it.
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

    def charge_strays(self, count: Count, since: i64, now: i64) -> None:
        """Count what the kernel dropped, and keep it dropping for as long as that is a flood."""
        self.dropped_strays += count.packets
        service = self._service_of(count, now)
        if service is None:
            return
        strays, limit = service.strays, self.policy.strays_per_second * self._context.workers
        rate = count.packets * SECOND // max(now - since, COUNTED_EVERY)
        if 0 < limit < rate:  # it may have come under a SYN flood, whose defence hid it
            self._start_stray_flood(service, rate // self._context.workers, now)
        if strays.attack is not None:
            strays.attack.add(count.packets, count.size, since, now)
            strays.attack.add_drops(
                count.packets, reasons.STRAY.name, not self.policy.only_reports, since, now
            )
            if rate > limit // 10:
                self._drop_strays(service, now)

    def charge_syns(self, count: Count, since: i64, now: i64) -> None:
        service = self._service_of(count, now)
        if count.lease.action is Action.DROP_FIRST_SYNS:
            self.dropped_syns += count.packets
        if service is not None and service.offload is not None and service.attack is not None:
            service.attack.add(count.packets, count.size, since, now)
            service.attack.add_drops(count.packets, reasons.SYN_RETRY.name, True, since, now)
            service.unfinished.add(service.offload.charge(count, now) // self._context.workers)

    def _service_of(self, count: Count, now: i64) -> Target | None:
        match = count.lease.match
        assert match.to is not None
        return self._targets.find(self._targets.service_key(address_of(match.to[0]), match.ports[0][0]), now)

    def _offload(self, service: Target, now: i64) -> None:
        policy, context = self.policy, self._context
        if service.phase == CALM or service.is_proxied or not policy.defends:
            service.offload = None
            return
        if service.offload is None:
            service.offload = SynOffload(self._leases, service.match(), context.workers, now)
        may_challenge = policy.syn_challenge == ALWAYS or (policy.syn_challenge != OFF and service.is_served)
        service.offload.consider(may_challenge, service.phase == ATTACKED, context.is_behind, now)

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
        service.strays.dropped_until = now + LEASE_SECONDS * SECOND
        if self.policy.drop_strays and not service.route.is_one_way:
            lease = Lease(Action.DROP_STRAYS, service.match(), LEASE_SECONDS)
            service.strays.dropped_until = self._leases.ask(lease, now)
