"""What a service asks of the kernel: to proxy SYNs, or to drop first SYNs.

Each is leased for a few seconds, and the kernel's counts come back to say whether it is still needed.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.guard import Context
from inline.engine.leases import Action, Count, Lease
from inline.engine.tcp import reasons
from inline.engine.tcp.offload import SynOffload
from inline.engine.tcp.policy import ALWAYS, OFF, Policy
from inline.engine.tcp.target import ATTACKED, CALM, Target

LEASE_SECONDS: Final = 6


@final
class KernelDefences:
    def __init__(self, context: Context, policy: Policy) -> None:
        self.policy = policy
        self.dropped_syns: i64 = 0  # under DROP_FIRST_SYNS
        self._context = context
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
        self._offload(service, now)

    def charge(self, service: Target, count: Count, since: i64, now: i64) -> None:
        if count.lease.action is Action.DROP_FIRST_SYNS:
            self.dropped_syns += count.packets
        if service.offload is not None and service.attack is not None:
            service.attack.add(count.packets, count.size, since, now)
            service.attack.add_drops(count.packets, reasons.SYN_RETRY.name, True, since, now)
            service.unfinished.add(service.offload.charge(count, now) // self._context.workers)

    def _offload(self, service: Target, now: i64) -> None:
        policy, context = self.policy, self._context
        if service.phase == CALM or service.is_proxied or not policy.defends:
            service.offload = None
            return
        if service.offload is None:
            service.offload = SynOffload(self._leases, service.match(), context.workers, now)
        may_challenge = policy.syn_challenge == ALWAYS or (policy.syn_challenge != OFF and service.is_served)
        service.offload.consider(may_challenge, service.phase == ATTACKED, context.is_behind, now)
