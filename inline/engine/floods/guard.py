"""The flood guard. It is shown a sample of unsolicited packets, and judges none itself.

A packet is *unsolicited* if it goes to a protected address and belongs to no flow that the host started or
answered. Each sample is added to the rate of its address and of the networks around it. When a rate passes
its threshold, a flood starts at the narrowest target that takes most of it. From then on the target's samples
go to that flood alone, so it cannot make its neighbours look attacked, nor hide another flood beside it.
"""

from collections import deque
from itertools import islice
from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.events import ONE_WAY_TOPIC, Event, PeerUpdate, Saved
from inline.engine.floods import vectors
from inline.engine.floods.flood import SAVED_FLOOD, Flood
from inline.engine.floods.matcher import Prefix
from inline.engine.floods.one_way import OneWay
from inline.engine.floods.policy import Policy
from inline.engine.floods.rates import Rate, Rates
from inline.engine.floods.sampling import Sample
from inline.engine.floods.targets import Targets, target_of
from inline.engine.guard import Context, Guard
from inline.engine.outcome import Outcome
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.rules.values import network_text
from inline.throttle import Throttle
from inline.units import SECOND
from inline.wire.address import Address, address_text, full_length, same
from inline.wire.packet import ACK, RST, SYN, TCP, Packet

MAX_FLOODS: Final = 64
MAX_FILTERS: Final = 128
CARPET: Final = 4  # so many floods in one network are one flood at the network
MOST: Final = 0.75
RECENT_SAMPLES: Final = 8192
SHORTEST_USUAL_SECONDS: Final = 10.0  # so that a flood's first seconds weigh little
BURST: Final = SECOND // 100
BURST_EXCESS: Final = 1.5  # times the threshold
BURST_SOURCES: Final = 24
NOTICE_SECONDS: Final = 600

UNSOLICITED: Final = counter(
    "inline_unsolicited_packets_total", "Unsolicited packets to protected hosts, estimated from a sample."
)
FLOODS: Final = gauge("inline_flooded_targets", "Addresses and networks that are being flooded.")


@final
class FloodGuard(Guard):
    def __init__(self, context: Context, rules: Rules) -> None:
        super().__init__(context)
        self._policy = Policy(rules)
        self._targets = Targets(rules.gateway.servers, context.seed)
        self._rates = Rates(SECOND)
        self._bursts = Rates(BURST)
        self._one_way = OneWay(context.seed)
        self._floods: list[Flood] = []
        self._recent: deque[Sample] = deque(maxlen=RECENT_SAMPLES)  # of targets that have no flood
        self._unsolicited: i64 = 0
        self._notices = Throttle(NOTICE_SECONDS)

    def apply(self, rules: Rules) -> None:
        self._policy = Policy(rules)
        self._targets = Targets(rules.gateway.servers, self.context.seed)

    def has_floods(self) -> bool:
        return len(self._floods) > 0

    def count(self, packet: Sample, outcome: Outcome) -> None:
        """Under `counts_every_packet`, this makes a flood's figures exact."""
        flood = self._flood_at(packet.destination)
        if flood is not None:
            flood.count(packet, outcome)

    def sample(self, packet: Packet, weight: i64, public: Address, now: i64, is_dropped: bool) -> None:
        if packet.version == 0 or not self._policy.is_on:
            return
        sample = Sample(packet, weight, now)
        if not same(public, (0, 0)):
            sample.public = public
        sample.is_dropped = is_dropped
        self._unsolicited += sample.packets
        if cause := self._why_spared(packet, sample):
            self._watch_spared(sample, cause)
            return
        flood = self._flood_at(sample.destination)
        if flood is None:
            self._detect(sample)
        else:
            flood.add(sample)

    def tick(self, now: i64) -> None:
        for flood in self._floods[:]:
            flood.is_one_way = self._one_way.has_host(flood.target.address, now)
            flood.review(self._policy, self._room(), now)
            if now - flood.busy_until > self._policy.hold or not self._policy.is_on:
                self._floods.remove(flood)
                flood.end("unsolicited traffic is under the thresholds again", self._policy, now)

    def receive(self, update: PeerUpdate, now: i64) -> None:
        if update.topic == ONE_WAY_TOPIC:
            self._one_way.add_host((u64(update.values[0]), u64(update.values[1])), now)

    def restore(self, saved: Saved, now: i64) -> None:
        """The filters are chosen again from the first samples, well within the old ones' leases."""
        if saved.topic == SAVED_FLOOD and len(self._floods) < MAX_FLOODS:
            high, low, length = saved.key
            self._open(target_of((u64(high), u64(low)), length), now)

    def metrics(self) -> list[MetricSample]:
        return [
            UNSOLICITED.sample(self._unsolicited),
            FLOODS.sample(len(self._floods)),
            *self._rates.metrics(),
        ]

    def _why_spared(self, packet: Packet, sample: Sample) -> str:
        """Why the packet is no part of a flood, if it is not. SYNs always count, since none is filtered."""
        if not sample.is_syn() and self.context.allowed.holds(packet.source, packet.version):
            return "its sources are on the allow list"
        is_ack = packet.protocol == TCP and packet.flags & (SYN | ACK | RST) == ACK
        if self._policy.is_symmetric or not is_ack:
            return ""
        if self._one_way.follow(packet) or self._one_way.has_host(packet.destination, sample.at):
            return "its replies seem to go around this gateway; if they cannot, set tcp.symmetric = true"
        return ""

    def _watch_spared(self, sample: Sample, cause: str) -> None:
        """Either cause can be forged, so it is never silent."""
        rate = self._rates.of(self._targets.key(sample.destination, full_length(sample.destination)) ^ 1)
        rate.add(sample)
        if self._policy.is_over(rate, False, rate.certainty()):
            host = address_text(sample.destination)
            if self._notices.allows(host, sample.at / SECOND):
                detail = f"traffic over the level of a flood is left alone, because {cause}"
                self.context.journal.record(Event(sample.at, "notice", "unfiltered_traffic", host, detail))

    def _flood_at(self, address: Address) -> Flood | None:
        for flood in self._floods:
            if flood.target.holds(address):
                return flood
        return None

    def _room(self) -> i64:
        return MAX_FILTERS - sum([len(flood.filters) for flood in self._floods])

    def _detect(self, sample: Sample) -> None:
        self._recent.append(sample)
        address = sample.destination
        for length in self._targets.lengths(address):
            key, is_network = self._targets.key(address, length), length < full_length(address)
            rate = self._rates.of(key)
            rate.add(sample)
            is_over = self._policy.is_over(rate, is_network, rate.certainty())
            if is_over or self._is_burst(sample, key, length):
                by_size = self._policy.is_too_heavy_only(rate, is_network)
                found = self._narrowed(target_of(address, length), by_size, sample.at)
                # At a burst, the last second's rate is still the usual one.
                pace = rate.packets if is_over else float(self._policy.harmless_rate(is_network))
                self._start(found, rate, pace, sample.at)
                return

    def _is_burst(self, sample: Sample, key: u64, length: i64) -> bool:
        """Many reflectors at once are never honest, so they need not be watched for a whole second."""
        if not vectors.is_reflection(sample):
            return False
        burst, is_network = self._bursts.of(key), length < full_length(sample.destination)
        burst.add(sample)
        if not self._policy.has_too_many(burst, is_network, burst.certainty() / BURST_EXCESS):
            return False
        target, latest = (
            target_of(sample.destination, length),
            islice(reversed(self._recent), 4 * BURST_SOURCES),
        )
        own = [each for each in latest if target.holds(each.destination) and vectors.is_reflection(each)]
        return len({each.source for each in own}) >= BURST_SOURCES

    def _narrowed(self, target: Prefix, by_size: bool, now: i64) -> Prefix:
        """The narrowest target that has had most of this one's traffic in the last second."""
        weights: dict[tuple[int, int], int] = {}
        examples: dict[tuple[int, int], Sample] = {}
        total = 0
        for sample in reversed(self._recent):
            if now - sample.at > SECOND:
                break
            if target.holds(sample.destination):
                weight = sample.length if by_size else 1
                total += weight
                for length in self._targets.lengths(sample.destination):
                    part = (length, int(self._targets.key(sample.destination, length)))
                    weights[part], examples[part] = weights.get(part, 0) + weight, sample
        part = max([part for part, weight in weights.items() if weight >= MOST * total])
        return target_of(examples[part].destination, part[0])

    def _widened(self, target: Prefix) -> Prefix:
        """The network around the target, if this flood makes a carpet of the others in it."""
        for length in self._targets.lengths(target.address):
            network = target_of(target.address, length)
            others = len([each for each in self._floods if network.contains(each.target)])
            if length < target.length and others + 1 >= CARPET:
                return network
        return target

    def _start(self, found: Prefix, rate: Rate, pace: float, now: i64) -> None:
        """`pace` is a rate in packets that the flood is known to have reached."""
        target = self._widened(found)
        parts = [each for each in self._floods if target.contains(each.target)]
        if len(self._floods) - len(parts) >= MAX_FLOODS:
            rate.clear()
            if self._notices.allows("full", now / SECOND):
                detail = f"NOT STOPPED, because {MAX_FLOODS} other floods are under way"
                name = network_text(target.network)
                self.context.journal.record(Event(now, "fault", "too_many_floods", name, detail))
            return
        flood = self._open(target, now)
        self._claim_samples(flood, pace, now)
        flood.rate.clear()
        flood.rate.include(rate, now)
        for part in parts:
            self._floods.remove(part)
            flood.absorb(part, self._policy, now)
        # What the flood has added to the networks around it must not start a flood there too.
        for length in self._targets.lengths(found.address):
            self._rates.of(self._targets.key(found.address, length)).clear()
            self._bursts.of(self._targets.key(found.address, length)).clear()
        flood.review(self._policy, self._room(), now)

    def _open(self, target: Prefix, now: i64) -> Flood:
        flood = Flood(target, self.context, now)
        flood.is_one_way = self._one_way.has_host(target.address, now)
        self._floods.append(flood)
        return flood

    def _claim_samples(self, flood: Flood, pace: float, now: i64) -> None:
        """The target's samples since the flood began are the flood's. Older ones are the usual."""
        own = [each for each in self._recent if flood.target.holds(each.destination)]
        level = max(pace / 2, self._policy.harmless_rate(flood.is_network) / 10)
        began = _onset(own, level, now)
        flood.usual = [each for each in own if each.at < began]
        flood.usual_seconds = max(SHORTEST_USUAL_SECONDS, (began - self._recent[0].at) / SECOND)
        for sample in own[len(flood.usual) :]:
            flood.add(sample)
        others = [
            each for each in self._recent if each.at < began or not flood.target.holds(each.destination)
        ]
        self._recent = deque(others, maxlen=RECENT_SAMPLES)


def _onset(samples: list[Sample], level: float, now: i64) -> i64:
    """The moment since which the samples have exceeded a rate of `level` by the most packets."""
    began, packets, most = now, 0.0, 0.0
    for sample in reversed(samples):
        packets += float(sample.packets)
        excess = packets - level * float(now - sample.at) / SECOND
        if excess > most:
            began, most = sample.at, excess
    return began
