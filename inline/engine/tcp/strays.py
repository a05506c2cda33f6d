"""Strays: packets to a service that belong to no connection. In an attack, the kernel drops them.

Honest strays come in bursts, as when a peer closes connections that conntrack never saw. So the heaviest half
second is left out of their rate, unless it is too large to wait out. What the kernel drops counts too, so a
lease lasts for as long as its flood.

Where replies go around the gateway, conntrack calls every packet a stray. So none is dropped until a reply
has been seen to cross. `kernel.firewall.tcp_chains` has the way back in for a connection that conntrack has
lost.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import BUCKET_BITS, Alarm
from inline.engine.attack_counter import AttackCounter
from inline.engine.guard import Context
from inline.engine.leases import Action, Count, Lease
from inline.engine.outcome import ACCEPTED
from inline.engine.tcp import reasons
from inline.engine.tcp.target import Target
from inline.engine.tcp.targets import Targets
from inline.units import SECOND

LEASE_SECONDS: Final = 6
MEMORY: Final = 6 << BUCKET_BITS  # a second, and the half that is left out
LARGE_BURST: Final = 10  # times `strays_per_second`
MAX_SUSPECTS: Final = 1024


@final
class Suspect:
    """A service with many strays. Their attack is counted from the first, in case it turns out to be one."""

    def __init__(self, counter: AttackCounter, hold: i64) -> None:
        self.hold = hold
        self.counter = counter
        self.alarm = Alarm()


@final
class Strays:
    def __init__(self, context: Context, targets: Targets) -> None:
        self.dropped: i64 = 0
        self._suspects: dict[int, Suspect] = {}  # by the service's key
        self._targets = targets
        self._context = context

    def floods(self) -> int:
        return sum(each.alarm.counter is not None for each in self._suspects.values())

    def count(self, service: Target, size: i64, now: i64) -> None:
        counter = self._add(service, 1, size, now)
        if counter is not None:
            counter.count(size, ACCEPTED, now)

    def charge(self, service: Target, count: Count, now: i64) -> None:
        self.dropped += count.packets
        counter = self._add(service, count.packets // self._context.workers, count.size // count.packets, now)
        if counter is not None:
            counter.add_count(count, reasons.STRAY.name, not service.policy.only_reports)

    def drop(self, service: Target, now: i64) -> None:
        if service.policy.symmetric or service.route.is_two_way():
            self._context.leases.ask(Lease(Action.DROP_STRAYS, service.match(), LEASE_SECONDS), now)
        else:
            self._context.leases.withdraw(Action.DROP_STRAYS, service.match())

    def tick(self, now: i64) -> None:
        for key, suspect in list(self._suspects.items()):
            service = self._targets.find(key, now)
            is_suspected = service is not None and self._review(service, suspect, now)
            if not is_suspected and not suspect.alarm.is_held(suspect.hold, now):
                suspect.alarm.end("the stray packets have stopped", self._context.journal, now)
                del self._suspects[key]

    def _add(self, service: Target, packets: i64, size: i64, now: i64) -> AttackCounter | None:
        limit, strays = service.policy.strays_per_second, service.strays
        strays.advance(now, MEMORY)
        earlier = strays.total
        strays.add(packets)
        suspect = self._suspects.get(service.key)
        if suspect is None and 0 < limit < strays.total and len(self._suspects) < MAX_SUSPECTS:
            suspect = Suspect(
                AttackCounter("stray_flood", service.name(), "tcp", limit // 10), service.policy.hold
            )
            suspect.counter.add(earlier, earlier * size, now - strays.age_of_oldest(), now)
            self._suspects[service.key] = suspect
        return None if suspect is None else suspect.counter

    def _review(self, service: Target, suspect: Suspect, now: i64) -> bool:
        """Whether the service still has many strays."""
        limit, strays, alarm = service.policy.strays_per_second, service.strays, suspect.alarm
        strays.advance(now, MEMORY)
        rate = max(strays.total - strays.heaviest_half_second(), strays.total // LARGE_BURST)
        if limit > 0 and alarm.measure(rate, limit + 1, now):
            self.drop(service, now)
            # Many SYN floods have a few resets mixed in, which are no attack of their own.
            if alarm.counter is None and service.unfinished.newer_than(SECOND) <= 4 * rate:
                detail = f"over {limit * self._context.workers} packets a second belong to no connection"
                alarm.start(suspect.counter, detail, self._context.journal, now)
        return 0 < limit < strays.total
