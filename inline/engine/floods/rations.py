"""Floods that a UDP service answers need pass no threshold, so each busy service has a `Watch`."""

from typing import Final, final

from librt.strings import read_u16_be
from mypy_extensions import i64, u64

from inline.engine.alarm import LONG_AGO
from inline.engine.events import Event, Saved
from inline.engine.floods.flood import ONSET_ERROR, WINDOW, Learned
from inline.engine.floods.policy import Policy
from inline.engine.floods.rates import USUAL_SECONDS
from inline.engine.floods.sampling import (
    ANSWER,
    BACK,
    PASSED_FIRST,
    PASSED_LATER,
    UDP_HEADER,
    Sample,
)
from inline.engine.floods.services import Service
from inline.engine.floods.shares import prefix_length
from inline.engine.floods.traffic import ENOUGH_SAMPLES
from inline.engine.floods.watch import REVIEWS_APART, Watch
from inline.engine.guard import Context
from inline.engine.hosts import ByHost
from inline.engine.leases import Count
from inline.throttle import Throttle
from inline.units import SECOND
from inline.wire.address import Address, prefix_of
from inline.wire.packet import UDP, Packet

MAX_VICTIMS: Final = 64
COMPARED_BYTES: Final = 80  # of a request; every sample has so many
NXDOMAIN: Final = 3
TRUNCATED: Final = 0x200


@final
class Rations:
    def __init__(self, learned: Learned, context: Context) -> None:
        self._learned = learned
        self._context = context
        self._watches: dict[Service, Watch] = {}  # the sample's rate bounds them
        self._victims: set[tuple[Address, int, Address]] = set()  # each prefix after its service
        self._resumed: list[Saved] = []
        self._reviewed_at: i64 = LONG_AGO
        self._faults = Throttle(600)

    def note(self, packet: Packet, weight: i64, role: i64, policy: Policy, now: i64) -> None:
        """Take in a sampled UDP datagram, if it is to or from a service that answers."""
        sample, is_answer = Sample(packet, weight, now, role), role == ANSWER or role == BACK
        if is_answer:
            sample.turn_round()
        service = self._learned.services.called_by(sample)
        if (
            service is None
            or not service.serves(now)
            or self._context.allowed.holds(sample.source, packet.version)
        ):
            return
        watch, at = self._watch_of(service, policy), packet.header_at + UDP_HEADER
        sample.packets = weight  # a limit counts datagrams, and not their fragments
        if is_answer:
            if watch.is_dns and at + 4 <= packet.end:
                flags = read_u16_be(packet.data, at + 2)
                sample.is_denial = flags & 15 == NXDOMAIN or flags & TRUNCATED != 0
            watch.demand.add_answer(sample)
        elif watch.is_dns and not sample.is_query:
            return
        elif role == PASSED_FIRST or role == PASSED_LATER:
            watch.demand.passed.append(sample)
        else:
            if at < packet.end:
                sample.content = hash(packet.data[at : min(packet.end, at + COMPARED_BYTES)]) | 1
            watch.demand.requests.append(sample)

    def is_reflected(self, request: Packet) -> bool:
        """Whether it meets the ration of a victim's prefix."""
        if not self._victims:
            return False
        prefix = prefix_of(request.source, prefix_length(request.source))
        return (request.destination, int(request.destination_port), prefix) in self._victims

    def tick(self, policies: ByHost[Policy], started_at: i64, now: i64) -> None:
        """Inline `started_at` that time, if it knew nothing then."""
        if now - self._reviewed_at < REVIEWS_APART:
            return
        self._reviewed_at = now
        self._resume(policies.default, now)
        usual_until = max(started_at + ONSET_ERROR, now - USUAL_SECONDS * SECOND)
        for service, watch in list(self._watches.items()):
            policy, demand = policies.of(service.address), watch.demand
            demand.forget(now - WINDOW)
            if not policy.is_on:
                watch.end(now)
            elif len(demand.requests) >= ENOUGH_SAMPLES or service.is_watched or watch.rations():
                room = MAX_VICTIMS - sum([len(each.victims) for each in self._watches.values()])
                if watch.review(policy, room, usual_until, now) and self._faults.allows("full", now / SECOND):
                    detail = f"its reflections are NOT STOPPED, because {MAX_VICTIMS} prefixes have a ration"
                    self._context.journal.record(
                        Event(now, "fault", "too_many_floods", service.text(), detail)
                    )
                continue
            if not policy.is_on or not demand.requests:
                del self._watches[service]
        self._victims = {
            (service.address, int(service.port), prefix.address)
            for service, watch in self._watches.items()
            for prefix, victim in watch.victims.items()
            if victim.ration.filter is not None
        }

    def charge(self, count: Count, now: i64) -> None:
        for watch in self._watches.values() if count.lease.shares is not None else []:
            for ration in watch.rations():
                if ration.match == count.lease.match:
                    ration.charge(count, now)

    def restore(self, saved: Saved) -> None:
        """Its service and senders may be restored after it."""
        self._resumed.append(saved)

    def count(self) -> int:
        return sum([len(each.rations()) for each in self._watches.values()])

    def _resume(self, policy: Policy, now: i64) -> None:
        services = self._learned.services
        while self._resumed:
            saved = self._resumed.pop()
            high, low, port = saved.key
            service = services.find(services.key((u64(high), u64(low)), UDP, port))
            if service is not None:
                self._watch_of(service, policy).resume(saved, now)

    def _watch_of(self, service: Service, policy: Policy) -> Watch:
        watch = self._watches.get(service)
        if watch is None:
            watch = Watch(service, service.port in policy.dns_ports, self._learned, self._context)
            self._watches[service] = watch
        return watch
