"""The flood guard. It learns the services from the kernel's sample, and judges no packet itself.

A packet is *unsolicited* if it goes to a protected address and belongs to no flow that the host started or
answered. Those go to the `Detector`, what a service is asked and answers to `Rations`, and what a host sends
unanswered to `Outgoing`.
"""

from typing import Any, Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.events import Saved
from inline.engine.floods import vectors
from inline.engine.floods.detector import Detector
from inline.engine.floods.flood import SAVED_FLOOD, Learned
from inline.engine.floods.links import Links
from inline.engine.floods.outgoing import Outgoing
from inline.engine.floods.policy import policies_of
from inline.engine.floods.rations import Rations
from inline.engine.floods.reassembly import Reassembly
from inline.engine.floods.sampling import (
    ABSENT,
    ADMITTED,
    AGAIN,
    ANSWER,
    BACK,
    DROPPED,
    FIRST,
    FORTH,
    ICMP_HEADER,
    OUTGOING,
    PASSED_FIRST,
    REFUSAL,
    UNTRACKED,
    Sample,
    is_link_control,
    is_refusal,
)
from inline.engine.floods.senders import SAVED_SENDER, Senders
from inline.engine.floods.services import SAVED_SERVICE, Services
from inline.engine.floods.watch import SAVED_RATION
from inline.engine.guard import Context, Guard
from inline.engine.leases import Action, Count
from inline.engine.outcome import Outcome
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.wire.address import Address, same
from inline.wire.packet import SYN, TCP, UDP, Packet

UNSOLICITED: Final = counter(
    "inline_unsolicited_packets_total", "Unsolicited packets to protected hosts, estimated from a sample."
)
FLOODS: Final = gauge("inline_flooded_targets", "Addresses and networks that are being flooded.")


@final
class FloodGuard(Guard):
    def __init__(self, context: Context, rules: Rules) -> None:
        super().__init__(context)
        self.services = Services(context.seed, context.journal)
        self._senders = Senders(context.seed, context.journal)
        self._link_megabits = 0
        self._policies = policies_of(context.hosts, 0)
        self._policy = self._policies.default
        self._links = Links(self._policies)
        self._detector = Detector(Learned(self.services, self._senders), context, self._policies)
        self._rations = Rations(Learned(self.services, self._senders), context)
        self._outgoing = Outgoing(context.seed, context.journal)
        self._reassembly = Reassembly(context.seed)
        self._quoted = Packet()
        self._unsolicited: i64 = 0

    def apply(self, rules: Rules) -> None:
        self.set_link_speed(self._link_megabits)
        self._links = Links(self._policies)
        self._detector.refit()

    def set_link_speed(self, megabits: int) -> None:
        self._link_megabits, self._policies = megabits, policies_of(self.context.hosts, megabits)
        self._policy = self._policies.default
        self._links.policies = self._detector.policies = self._policies

    def is_query(self, packet: Packet) -> bool:
        sample = Sample(packet, 1, 0)
        self._name(sample)
        return sample.vector == vectors.QUERY_FLOOD

    def has_floods(self) -> bool:
        return self._detector.has_floods()

    def count(self, packet: Sample, outcome: Outcome) -> None:
        """Under `counts_every_packet`, this makes a flood's figures exact."""
        flood = self._detector.flood_at(packet.destination)
        if flood is not None:
            self._name(packet)
            flood.count(packet, outcome)

    def sample(self, packet: Packet, weight: i64, public: Address, now: i64, role: i64) -> None:
        if packet.version == 0 or not self._policy.is_on:
            return
        self._detector.started_at = min(self._detector.started_at, now)
        if role == REFUSAL:
            self._note_refusal(packet, now)
            return
        if packet.protocol == UDP and not packet.is_fragment and (role <= BACK or role >= PASSED_FIRST):
            self._rations.note(packet, weight, role, self._policy, now)
            if role <= AGAIN and self._rations.is_reflected(packet):
                return  # or what its own ration drops would be taken for a flood that goes unanswered
        if role >= PASSED_FIRST:
            return
        sample = Sample(packet, weight, now, FIRST if role == DROPPED else role)
        if not same(public, (0, 0)):
            sample.public = public
        self.services.weigh(sample)
        if role == OUTGOING:
            if not self.context.protects(sample.destination, packet.version):
                self._name(sample)
                self._outgoing.note_sent(sample, packet, self._policies.of(sample.source))
        elif role == BACK and sample.protocol == TCP:  # a handshake that a host began has finished
            self._outgoing.note_heard(sample)
        elif role == UNTRACKED:
            if not sample.is_fragment:  # which has been sampled as it arrived
                self._name(sample)
                self._detector.note_untracked(sample)
        elif role == FORTH or role == BACK:
            self._note_flow(sample, packet.version)
        elif role == ADMITTED:
            service, flood = self.services.called_by(sample), self._detector.flood_at(sample.destination)
            if service is not None:
                service.admitted_at = now
            if flood is not None:
                flood.is_reached = True
        elif role == ANSWER:
            self._note_answer(sample)
        else:
            if self.context.allowed.holds(sample.source, packet.version):
                sample.exemption = "its sources are on the allow list"
            elif is_link_control(packet):
                sample.exemption = "it is neighbour discovery from the gateway's own link"
            self._note_unsolicited(sample)

    def tick(self, now: i64) -> None:
        self._detector.started_at = min(self._detector.started_at, now)
        self._outgoing.tick(self._policies, now)
        self._rations.tick(self._policies, self._detector.started_at, now)
        self._detector.tick(self._links, now)

    def charge(self, count: Count, subject: Any, now: i64) -> None:
        if count.lease.action is Action.FILTER:
            self._rations.charge(count, now)
            for flood in self._detector.attacks():
                flood.record.charge(count, flood.filters)

    def restore(self, saved: Saved, now: i64) -> None:
        self._detector.started_at = LONG_AGO  # what is usual is known, and need not be presumed
        if saved.topic == SAVED_SERVICE:
            self.services.restore(saved, now)
        elif saved.topic == SAVED_SENDER:
            self._senders.restore(saved, now)
        elif saved.topic == SAVED_RATION:
            self._rations.restore(saved)
        elif saved.topic == SAVED_FLOOD:
            self._detector.restore(saved, now)

    def list_services(self, now: i64) -> list[dict[str, Any]]:
        return self.services.to_json(now)

    def metrics(self) -> list[MetricSample]:
        return [
            UNSOLICITED.sample(self._unsolicited),
            FLOODS.sample(len(self._detector.attacks()) + self._rations.count()),
            *self._detector.metrics(),
            *self.services.metrics(),
            *self._senders.metrics(),
            *self._outgoing.metrics(),
        ]

    def _name(self, sample: Sample) -> None:
        if (sample.is_query or sample.is_response) and sample.port not in self._policy.dns_ports:
            sample.is_query = sample.is_response = False
        vectors.name(sample)

    def _note_unsolicited(self, sample: Sample) -> None:
        self._name(sample)
        if not sample.is_fragment:
            self._reassembly.note_whole(sample)
        elif self._reassembly.completes(sample):
            return
        self._unsolicited += sample.packets
        if sample.protocol != TCP and sample.icmp_type == ABSENT:
            self._outgoing.note_heard(sample)
        is_attacked = self._detector.is_attacked(sample)
        if not sample.is_fragment:
            self.services.note_request(self.services.open(sample), sample, is_attacked)
        if not sample.is_syn():
            self._senders.note(sample, is_attacked or sample.is_fragment)
        self._detector.note(sample)

    def _note_answer(self, sample: Sample) -> None:
        """It stands for the packet that it answers, beside which a flood will judge it."""
        if sample.protocol == TCP:
            sample.flags = SYN
        else:
            sample.turn_round()
        self._name(sample)
        self.services.note_answer(self.services.open(sample), sample, self._detector.is_attacked(sample))
        if sample.protocol != TCP:
            self._senders.describe(sample)
        self._detector.note(sample)

    def _note_flow(self, sample: Sample, version: i64) -> None:
        """Either end may be a protected host, and both may."""
        services, is_inbound = self.services, self.context.protects(sample.destination, version)
        if is_inbound:
            self._links.note_solicited(sample)
            self._outgoing.note_heard(sample)
        service = services.open(sample) if is_inbound and sample.role == FORTH else services.called_by(sample)
        if service is not None and (sample.role == FORTH or service.is_real):
            is_attacked = self._detector.is_attacked(sample)
            services.note_request(service, sample, is_attacked)
            self._senders.note(sample, is_attacked)
            if not self.context.protects(sample.source, version):
                return
        sample.turn_round()
        flood = self._detector.flood_at(sample.destination)
        if flood is not None:
            flood.is_mute = False
        if sample.role == BACK and sample.port in self._policy.dns_ports and not sample.is_query:
            self._senders.note_answer(sample)  # a VPN may use such a port, and conntrack does not pair it
        if sample.role == BACK or self._senders.note_answer(sample):
            service = services.called_by(sample)
            if service is not None:
                services.note_answer(service, sample, flood is not None and flood.is_attacked(sample.at))

    def _note_refusal(self, packet: Packet, now: i64) -> None:
        if is_refusal(packet):
            self.context.reader.read(self._quoted, packet.data, packet.header_at + ICMP_HEADER, packet.end)
            refused = Sample(self._quoted, 1, now)
            service, flood = self.services.called_by(refused), self._detector.flood_at(refused.destination)
            if service is not None:
                service.refused_at = now
            if flood is not None:
                flood.is_mute = False
