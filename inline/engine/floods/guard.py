"""The flood guard. It learns the services from the kernel's sample, and judges no packet itself.

A packet is *unsolicited* if it goes to a protected address and belongs to no flow that the host started or
answered. Each such sample is added to the rate of its address and of the networks around it. When a rate
passes its threshold, a `Flood` begins to watch the narrowest target that takes most of it. From then on the
target's samples go to that flood alone, so it cannot make its neighbours look attacked, nor hide another
flood beside it. A network that is only busy still lets each of its hosts be found.
"""

from collections import deque
from typing import Any, Final, final

from mypy_extensions import i64, u64

from inline.engine.alarm import FOREVER, LONG_AGO
from inline.engine.events import Event, Saved
from inline.engine.floods import vectors
from inline.engine.floods.flood import SAVED_FLOOD, WINDOW, Flood, Learned
from inline.engine.floods.matcher import Prefix
from inline.engine.floods.outgoing import Outgoing
from inline.engine.floods.policy import Policy, policies_of
from inline.engine.floods.rates import Load, Rate, Trend, load_of
from inline.engine.floods.rations import Rations
from inline.engine.floods.reassembly import Reassembly
from inline.engine.floods.records import Records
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
from inline.engine.floods.targets import Targets
from inline.engine.floods.watch import SAVED_RATION
from inline.engine.guard import Context, Guard
from inline.engine.hosts import NO_HOST
from inline.engine.leases import Action, Count
from inline.engine.outcome import Outcome
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.rules.values import network_text
from inline.throttle import Throttle
from inline.units import SECOND
from inline.wire.address import Address, address_text, full_length, same
from inline.wire.packet import SYN, TCP, UDP, Packet

MAX_FLOODS: Final = 64
MAX_FILTERS: Final = 128
MAX_FILTERS_EACH: Final = 16
MUCH_LARGER: Final = 2  # a flood must be, to take another's place
# The sample is capped, so this holds seconds of it, and no flood to other addresses can evict a victim.
MAX_TARGETS: Final = 16_384
CARPET: Final = 4  # so many attacks in one network are one attack on the network
MOST: Final = 0.75
RECENT_SAMPLES: Final = 8192
NOTICE_SECONDS: Final = 600

UNSOLICITED: Final = counter(
    "inline_unsolicited_packets_total", "Unsolicited packets to protected hosts, estimated from a sample."
)
FLOODS: Final = gauge("inline_flooded_targets", "Addresses and networks that are being flooded.")


@final
class Tally:
    """Of one address or network."""

    def __init__(self, now: i64) -> None:
        self.rate = Rate()
        self.usual = Trend(now)  # new flows to ports that are no service


@final
class FloodGuard(Guard):
    def __init__(self, context: Context, rules: Rules) -> None:
        super().__init__(context)
        self.services = Services(context.seed, context.journal)
        self._senders = Senders(context.seed, context.journal)
        self._rations = Rations(Learned(self.services, self._senders), context)
        self._reassembly = Reassembly(context.seed)
        self._outgoing = Outgoing(context.seed, context.journal)
        self._policies = policies_of(context.hosts, 0)
        self._policy = self._policies.default
        self._link_megabits = 0
        self._targets = Targets(context.hosts, context.seed)
        self._tallies = Records[Tally]("flood_targets", MAX_TARGETS)
        self._floods: dict[int, Flood] = {}  # by the key of the target
        self._recent: deque[Sample] = deque(maxlen=RECENT_SAMPLES)  # of the hosts that may yet get a flood
        self._solicited = Rate()  # to the hosts, apart from TCP, which makes room by itself
        self._solicited_at: dict[int, Rate] = {}  # the same, for each host with a capacity of its own
        self._quoted = Packet()
        self._started_at: i64 = FOREVER
        self._unsolicited: i64 = 0
        self._notices = Throttle(NOTICE_SECONDS)

    def apply(self, rules: Rules) -> None:
        self.set_link_speed(self._link_megabits)
        self._targets, self._solicited_at = Targets(self.context.hosts, self.context.seed), {}
        for flood in self._floods.values():
            self._targets.refit(flood.target)

    def set_link_speed(self, megabits: int) -> None:
        self._link_megabits, self._policies = megabits, policies_of(self.context.hosts, megabits)
        self._policy = self._policies.default

    def is_query(self, packet: Packet) -> bool:
        sample = Sample(packet, 1, 0)
        self._name(sample)
        return sample.vector == vectors.QUERY_FLOOD

    def has_floods(self) -> bool:
        return len(self._floods) > 0

    def count(self, packet: Sample, outcome: Outcome) -> None:
        """Under `counts_every_packet`, this makes a flood's figures exact."""
        flood = self._flood_at(packet.destination)
        if flood is not None:
            self._name(packet)
            flood.count(packet, outcome)

    def sample(self, packet: Packet, weight: i64, public: Address, now: i64, role: i64) -> None:
        if packet.version == 0 or not self._policy.is_on:
            return
        self._started_at = min(self._started_at, now)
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
            self._watch_untracked(sample)
        elif role == FORTH or role == BACK:
            self._note_flow(sample, packet.version)
        elif role == ADMITTED:
            service, flood = self.services.called_by(sample), self._flood_at(sample.destination)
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
        self._started_at = min(self._started_at, now)
        self._outgoing.tick(self._policies, now)
        self._rations.tick(self._policies, self._started_at, now)
        links = {self._links_to(each.target.address, each.target.length) for each in self._floods.values()}
        excess = {host: self._excess(host, now) for host in links | {NO_HOST}}
        for flood in sorted(self._floods.values(), key=lambda each: each.began, reverse=True):
            if flood in self._floods.values():
                own = self._links_to(flood.target.address, flood.target.length)
                worst = max(excess[own], excess[NO_HOST]) if self._policy.room else excess[own]
                taken = worst - self._review(flood, worst, now)
                excess |= {own: excess[own] - taken, NO_HOST: excess[NO_HOST] - taken}

    def charge(self, count: Count, subject: Any, since: i64, now: i64) -> None:
        if count.lease.action is Action.FILTER:
            self._rations.charge(count, now)
            for flood in self._attacks():
                flood.record.charge(count, flood.filters, now)

    def restore(self, saved: Saved, now: i64) -> None:
        self._started_at = LONG_AGO  # what is usual is known, and need not be presumed
        if saved.topic == SAVED_SERVICE:
            self.services.restore(saved, now)
        elif saved.topic == SAVED_SENDER:
            self._senders.restore(saved, now)
        elif saved.topic == SAVED_RATION:
            self._rations.restore(saved)
        elif saved.topic == SAVED_FLOOD and len(self._floods) < MAX_FLOODS:
            high, low, length = saved.key
            self._open(self._targets.at((u64(high), u64(low)), length), now).resume(saved, now)

    def list_services(self, now: i64) -> list[dict[str, Any]]:
        return self.services.to_json(now)

    def metrics(self) -> list[MetricSample]:
        return [
            UNSOLICITED.sample(self._unsolicited),
            FLOODS.sample(len(self._attacks()) + self._rations.count()),
            *self._tallies.metrics(),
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
        flood = self._flood_at(sample.destination)
        is_attacked = flood is not None and flood.is_attacked(sample.at)
        if not sample.is_fragment:
            self.services.note_request(self.services.open(sample), sample, is_attacked)
        if not sample.is_syn():
            self._senders.note(sample, is_attacked or sample.is_fragment)
        if self._show(flood, sample, is_attacked):
            self._detect(sample, 0 if flood is None else flood.target.length + 1)

    def _note_answer(self, sample: Sample) -> None:
        """It stands for the packet that it answers, beside which a flood will judge it."""
        if sample.protocol == TCP:
            sample.flags = SYN
        else:
            sample.turn_round()
        self._name(sample)
        flood = self._flood_at(sample.destination)
        is_attacked = flood is not None and flood.is_attacked(sample.at)
        self.services.note_answer(self.services.open(sample), sample, is_attacked)
        if sample.protocol != TCP:
            self._senders.describe(sample)
        self._show(flood, sample, is_attacked)

    def _show(self, flood: Flood | None, sample: Sample, is_attacked: bool) -> bool:
        """Returns whether a narrower flood may yet want the sample."""
        if flood is not None:
            flood.add(sample)
            if sample.role == FIRST and not sample.is_served:
                flood.usual.add(sample.packets, is_attacked, sample.at)
            if is_attacked or not flood.target.is_network:
                return False
        self._recent.append(sample)
        return True

    def _note_flow(self, sample: Sample, version: i64) -> None:
        """Either end may be a protected host, and both may."""
        services, is_inbound = self.services, self.context.protects(sample.destination, version)
        if is_inbound:
            self._solicited.add(sample)
            self._outgoing.note_heard(sample)
            if (host := self._links_to(sample.destination, 128)) != NO_HOST:
                self._solicited_at.setdefault(host, Rate()).add(sample)
        service = services.open(sample) if is_inbound and sample.role == FORTH else services.called_by(sample)
        if service is not None and (sample.role == FORTH or service.is_real):
            flood = self._flood_at(sample.destination)
            is_attacked = flood is not None and flood.is_attacked(sample.at)
            services.note_request(service, sample, is_attacked)
            self._senders.note(sample, is_attacked)
            if not self.context.protects(sample.source, version):
                return
        sample.turn_round()
        flood = self._flood_at(sample.destination)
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
            service, flood = self.services.called_by(refused), self._flood_at(refused.destination)
            if service is not None:
                service.refused_at = now
            if flood is not None:
                flood.is_mute = False

    def _watch_untracked(self, sample: Sample) -> None:
        """Without conntrack nothing tells a flood from the host's own traffic, so this is only said."""
        if sample.is_fragment:  # which has been sampled as it arrived
            return
        key = self._targets.key(sample.destination, full_length(sample.destination)) ^ 1
        rate = self._tally(key, sample.at).rate
        rate.add(sample)
        if self._policies.of(sample.destination).is_over(rate.load(sample.at), False):
            host = address_text(sample.destination)
            if self._notices.allows(host, sample.at / SECOND):
                self._name(sample)
                detail = (
                    f"{rate.load(sample.at).packets:,.0f} packets a second pass, because your own rules keep"
                    f" them out of conntrack. If nobody asked for them, their vector is {sample.vector}"
                )
                self.context.journal.record(Event(sample.at, "notice", "unfiltered_traffic", host, detail))

    def _flood_at(self, address: Address) -> Flood | None:
        """The narrowest."""
        found = None
        for flood in self._floods.values():
            if flood.target.holds(address) and (found is None or flood.target.length > found.target.length):
                found = flood
        return found

    def _attacks(self) -> list[Flood]:
        return [each for each in self._floods.values() if each.record.is_open()]

    def _tally(self, key: u64, now: i64) -> Tally:
        return self._tallies.find(key) or self._tallies.add(key, Tally(now))

    def _policy_at(self, address: Address, length: i64) -> Policy:
        return self._policies.at(self.context.hosts.index_holding(address, length))

    def _links_to(self, address: Address, length: i64) -> int:
        """The host of that target, if it has a capacity of its own."""
        host = self.context.hosts.index_holding(address, length) if self._policies.differs else NO_HOST
        return host if self._policies.at(host).room != self._policy.room else NO_HOST

    def _excess(self, host: int, now: i64) -> float:
        """The bytes a second on their way to one host, or to all, beyond what the links have room for."""
        room, floods = self._policies.at(host).room, list(self._floods.values())
        if not floods or not room:
            return 0.0
        solicited = self._solicited
        others = [each for each in self._latest(now) if not each.is_watched and each.role != ANSWER]
        if host != NO_HOST:
            solicited = self._solicited_at.setdefault(host, Rate())
            floods = [
                each for each in floods if self._links_to(each.target.address, each.target.length) == host
            ]
            others = [each for each in others if self.context.hosts.index_of(each.destination) == host]
        loads = [solicited.load(now), load_of(others), *[each.passing for each in floods]]
        total = Load()
        for load in loads:
            total.include(load)
        # Chance must not set a limit, nor lift one.
        is_limited = any(each.is_limited_for_links() for each in floods)
        is_full = is_limited or total.size * total.certainty() > room
        return total.size - room if is_full else 0.0

    def _latest(self, now: i64) -> list[Sample]:
        while self._recent and now - self._recent[0].at >= WINDOW:
            self._recent.popleft()
        return list(self._recent)

    def _review(self, flood: Flood, excess: float, now: i64) -> float:
        was_attack = flood.record.is_open()
        # Each flood is sure of an equal share, and may use what the others leave.
        others = sum([len(each.filters.in_force()) for each in self._floods.values() if each is not flood])
        room = min(MAX_FILTERS_EACH, max(MAX_FILTERS // len(self._floods), MAX_FILTERS - others))
        policy = self._policy_at(flood.target.address, flood.target.length)
        if policy.is_on:
            excess = flood.review(policy, room, excess, now)
        if flood.is_over(policy, now) or not policy.is_on:
            self._close(flood)
            flood.end("unsolicited traffic is under the thresholds again", now)
        elif flood.record.is_open() and not was_attack:
            self._merge_around(flood, now)
        return excess

    def _detect(self, sample: Sample, shortest: i64) -> None:
        address, now = sample.destination, sample.at
        for length in self._targets.lengths(address):
            if length < shortest:
                return
            tally, is_network = (
                self._tally(self._targets.key(address, length), now),
                length < full_length(address),
            )
            tally.rate.add(sample)
            if sample.role == FIRST and not sample.is_served:
                tally.usual.add(sample.packets, False, now)
            load, policy = tally.rate.load(now), self._policy_at(address, length)
            if policy.is_over(load, is_network) and self._make_room(address, length, load, now):
                by_size = policy.is_too_heavy_only(load, is_network)
                self._start(self._narrowed(self._targets.at(address, length), by_size, now), now)
                return

    def _narrowed(self, target: Prefix, by_size: bool, now: i64) -> Prefix:
        """The narrowest target that has had most of this one's traffic in the last second."""
        weights: dict[tuple[int, int], int] = {}
        examples: dict[tuple[int, int], Sample] = {}
        total = 0
        for sample in self._latest(now):
            if sample.role != ANSWER and target.holds(sample.destination):
                weight = sample.size if by_size else sample.packets
                total += weight
                for length in self._targets.lengths(sample.destination):
                    part = (length, int(self._targets.key(sample.destination, length)))
                    weights[part], examples[part] = weights.get(part, 0) + weight, sample
        part = max([part for part, weight in weights.items() if weight >= MOST * total])
        return self._targets.at(examples[part].destination, part[0])

    def _start(self, target: Prefix, now: i64) -> None:
        # What it has added to the networks around it must not start a flood there too.
        for length in self._targets.around(target):
            if length <= target.length:
                self._tally(self._targets.key(target.address, length), now).rate = Rate()
        if int(self._targets.key(target.address, target.length)) in self._floods:
            return
        for wider in self._floods.values():
            if wider.target.contains(target):
                wider.release(target)
        flood = self._open(target, now)
        for sample in self._latest(now):
            if target.holds(sample.destination):
                flood.add(sample)
        if not target.is_network:
            others = [each for each in self._recent if not target.holds(each.destination)]
            self._recent = deque(others, maxlen=RECENT_SAMPLES)
        self._review(flood, 0.0, now)

    def _make_room(self, address: Address, length: i64, load: Load, now: i64) -> bool:
        """When the places are taken, the flood with the least to stop gives way to a much larger one."""
        if len(self._floods) < MAX_FLOODS:
            return True
        smallest = min(self._floods.values(), key=lambda each: (self._size_of(each), each.passing.packets))
        size = self._policy_at(address, length).level_at(load, length < full_length(address))
        if size >= MUCH_LARGER * self._size_of(smallest):
            self._close(smallest)
            smallest.end(f"a larger flood has taken its place, of {MAX_FLOODS}", now)
            return True
        if self._notices.allows("full", now / SECOND):
            detail = f"NOT STOPPED, because {MAX_FLOODS} other floods are under way"
            target = network_text(self._targets.at(address, length).network)
            self.context.journal.record(Event(now, "fault", "too_many_floods", target, detail))
        return False

    def _size_of(self, flood: Flood) -> float:
        policy = self._policy_at(flood.target.address, flood.target.length)
        return policy.level(flood.attack, flood.target) if flood.record.is_open() else 0.0

    def _open(self, target: Prefix, now: i64) -> Flood:
        key = self._targets.key(target.address, target.length)
        learned = Learned(self.services, self._senders)
        flood = self._floods[int(key)] = Flood(
            target, self._tally(key, now).usual, learned, self.context, now
        )
        flood.started_at = self._started_at
        return flood

    def _close(self, flood: Flood) -> None:
        del self._floods[int(self._targets.key(flood.target.address, flood.target.length))]

    def _merge_around(self, flood: Flood, now: i64) -> None:
        """A new attack may hold others, or make a carpet of the others in its network."""
        whole = flood
        for length in self._targets.around(flood.target):
            network, policy = (
                self._targets.at(flood.target.address, length),
                self._policy_at(flood.target.address, length),
            )
            parts = [each for each in self._attacks() if network.contains(each.target)]
            level = sum([policy.level(each.attack, network) for each in parts])
            if length < flood.target.length and len(parts) >= CARPET and level >= 1:
                whole = self._floods.get(int(self._targets.key(network.address, length))) or self._open(
                    network, now
                )
                break
        for part in self._attacks():
            if part is not whole and whole.target.contains(part.target):
                self._close(part)
                whole.absorb(part, now)
