"""Sorts a target's last second into kinds of traffic that can each be judged as a whole."""

from collections import Counter
from typing import Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.floods import vectors
from inline.engine.floods.rates import FAR_ABOVE, Load, load_of
from inline.engine.floods.sampling import ABSENT, AGAIN, ANSWER, Sample
from inline.engine.floods.services import Service, Services
from inline.units import SECOND
from inline.wire.address import Address

ENOUGH_SAMPLES: Final = 8
OWN_SHARE: Final = 0.2  # of a vector; a port that takes so much is judged by itself
STEADY_SHARE: Final = 1 / 3
# Sources that are forged within a /16 repeat too, but in a smaller share of the samples, and no more often.
CHANCE_SHARE: Final = 0.07
CHANCE_TRIES: Final = 3
SHORTEST_SECONDS: Final = 0.1
FEW_FLOWS: Final = 24  # a reflection has more
# Where traffic goes that is not heavy at any one port.
OTHER_PORTS: Final = -1
LIGHT_SERVICES: Final = -2


class TrafficKind(NamedTuple):
    vector: str
    protocol: int
    place: int  # a service's key, OTHER_PORTS or LIGHT_SERVICES
    is_known: bool  # its senders were there before the latest surge


@final
class Traffic:
    def __init__(self, kind: TrafficKind, service: Service | None, now: i64) -> None:
        self.kind = kind
        self.service = service
        self.now = now
        self.samples: list[Sample] = []
        self.load = Load()
        self.answers = 0.0
        # The flood fills these in.
        self.usual = 0.0  # new flows a second
        self.limit = 0  # of the filter that it has been meeting
        self.was_there_first = False  # when Inline started
        self.host_is_mute = False  # nothing that it sends crosses this gateway
        self.host_is_reached = False
        self.is_shut_out = False  # by the gateway's own firewall
        self.is_newly_defended = False  # it is SYNs that the TCP guard has only just begun to judge
        self.is_old = False  # `usual` has been followed for long, or since the start
        self.is_heavy = False  # by itself, it is near the threshold

    def add(self, sample: Sample) -> None:
        self.samples.append(sample)
        self.load.add(sample)
        if sample.is_answered:
            self.answers += float(sample.packets)

    def part(self, samples: list[Sample]) -> "Traffic":
        part = Traffic(self.kind, self.service, self.now)
        part.usual, part.is_heavy = self.usual, self.is_heavy
        for sample in samples:
            part.add(sample)
        return part

    def honest_share(self) -> float:
        """At most, going by what the host answers and by what is usual."""
        return (2 * self.answers + FAR_ABOVE * self.usual * self.seconds()) / self.load.packets

    def name(self) -> str:
        is_fragments = self.kind.vector == vectors.FRAGMENT_FLOOD
        return vectors.vectors_in(self.samples)[0][0] if is_fragments else self.kind.vector

    def seconds(self) -> float:
        """How long it has lasted, up to the whole window."""
        return max(SHORTEST_SECONDS, float(self.now - self.samples[0].at) / SECOND)

    def is_usual(self) -> bool:
        is_near = self.load.packets / self.seconds() <= FAR_ABOVE * self.usual
        return is_near or (self.was_there_first and self.host_is_mute)

    def is_queries(self) -> bool:
        return self.samples[0].is_query

    def is_unrequested(self) -> bool:
        """Whether it is made of replies, or of fragments that do not complete, and no request explains it."""
        if not vectors.is_from_reflector(self.samples[0]) or self.samples[0].is_fragment:
            return self.samples[0].is_reply
        # The requests may have gone around the gateway, and a feed may come from a reflector's port.
        return (
            not (self.host_is_mute and self.host_is_reached and self.is_usual())
            and not self._is_a_few_streams()
        )

    def is_refused(self) -> bool:
        """A silent service's refusals do not count, since no answer would show that it is back."""
        service = self.service
        if service is None:
            return False
        return self.is_shut_out or (service.refuses(self.now) and not service.is_silent())

    def is_closed(self) -> bool:
        """Whether it is refused at a port that has never taken anything."""
        return self.service is not None and not self.service.is_real and self.is_refused()

    def is_down(self) -> bool:
        """Its clients go on calling a service that has stopped, and must find it when it is back.

        What was being filtered while it still answered is not theirs.
        """
        has_served = self.service is not None and self.service.serves(self.now)
        return has_served and self.limit == 0 and self.is_refused()

    def is_steady(self) -> bool:
        """Whether its senders come back: in the same flow or, to one service, from another port."""
        has_ports, tries = self.has_ports(), self._tries_by_source()
        steady = [
            each for each in self.samples if (each.role == AGAIN and has_ports) or tries[each.source] > 1
        ]
        return load_of(steady).packets >= STEADY_SHARE * self.load.packets

    def regulars(self) -> list[Sample]:
        """The samples of senders who come back to the service more often than forged sources would."""
        tries = self._tries_by_source()
        twice = [each for each in self.samples if tries[each.source] > 1]
        is_chance = len(twice) < CHANCE_SHARE * len(self.samples)
        return [each for each in twice if not is_chance or tries[each.source] > CHANCE_TRIES]

    def has_ports(self) -> bool:
        """Without them a flow is an address, and forged ones repeat by chance."""
        return self.samples[0].port != ABSENT

    def _tries_by_source(self) -> Counter[Address]:
        """From how many ports each was sampled or, where there are no ports, how often."""
        if self.kind.place == OTHER_PORTS:
            return Counter()
        ends = [(each.source, each.source_port) for each in self.samples]
        return Counter([source for source, _ in (list(set(ends)) if self.has_ports() else ends)])

    def _is_a_few_streams(self) -> bool:
        flows = {(each.source, each.source_port, each.port) for each in self.samples}
        return len(flows) <= min(FEW_FLOWS, len(self.samples) // 4)


def sort(
    window: list[Sample], known_before: i64, least: float, services: Services, now: i64
) -> list[Traffic]:
    """A known service is judged by itself from `least` packets on. The heaviest traffic comes first."""
    heavy = _heavy_places([each for each in window if each.role != ANSWER], least)
    found: dict[TrafficKind, Traffic] = {}
    answers: Counter[TrafficKind] = Counter()
    for sample in window:
        kind = _kind_of(sample, sample.vector, sample.since < known_before, heavy)
        if sample.role == ANSWER:
            answers[kind] += sample.packets
            continue
        if sample.role == AGAIN and sample.vector == vectors.ACK_FLOOD:
            # Where replies go around the gateway, only a connection that carries on shows a handshake.
            answers[_kind_of(sample, vectors.SYN_FLOOD, False, heavy)] += sample.packets
        traffic = found.get(kind)
        if traffic is None:
            traffic = found[kind] = Traffic(
                kind, services.find(sample.service) if kind.place >= 0 else None, now
            )
        traffic.add(sample)
    for kind, traffic in found.items():
        traffic.answers += answers[kind]
    return sorted(found.values(), key=lambda each: each.load.packets, reverse=True)


def _heavy_places(samples: list[Sample], least: float) -> set[tuple[str, int]]:
    """Each is a vector and a service."""
    totals: Counter[str] = Counter()
    by_place: dict[tuple[str, int], list[Sample]] = {}
    for sample in samples:
        totals[sample.vector] += sample.packets
        by_place.setdefault((sample.vector, int(sample.service)), []).append(sample)
    heavy: set[tuple[str, int]] = set()
    for place, own in by_place.items():
        if len(own) >= ENOUGH_SAMPLES and place[0] != vectors.FRAGMENT_FLOOD:
            share = OWN_SHARE * totals[place[0]]
            if sum([int(each.packets) for each in own]) >= (
                min(least, share) if _is_served(own[0]) else share
            ):
                heavy.add(place)
    return heavy


def _kind_of(sample: Sample, vector: str, is_known: bool, heavy: set[tuple[str, int]]) -> TrafficKind:
    place = int(sample.service)
    if (vector, place) not in heavy:
        place = LIGHT_SERVICES if _is_served(sample) else OTHER_PORTS
    protocol = vectors.family_of(sample.protocol) if place == OTHER_PORTS else sample.protocol
    return TrafficKind(vector, protocol, place, is_known)


def _is_served(sample: Sample) -> bool:
    return sample.is_served and not sample.is_reply
