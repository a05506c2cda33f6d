"""Picks the few narrowest matches that cover one kind of traffic.

It is taken apart by whatever many of its packets share: a source, then a source port, then a port. Each part
is described by its ports and its lengths. Lengths that earlier senders have used are cut out of a match,
where the flood makes little use of them. So newcomers whose first packet has 53 bytes lose nothing to a flood
of random lengths.
"""

import ipaddress
from collections import Counter
from collections.abc import Callable
from typing import Final

from inline.engine.floods import vectors
from inline.engine.floods.filter import Match, Ranges
from inline.engine.floods.matcher import Matcher, is_within
from inline.engine.floods.ranges import LARGEST, MAX_RANGES, ranges_of, union, without
from inline.engine.floods.sampling import ABSENT, Sample
from inline.engine.floods.traffic import ENOUGH_SAMPLES
from inline.rules.filters import MAX_VALUES, OTHER_PROTOCOLS
from inline.rules.values import IPNetwork
from inline.wire.address import Address, ip_of
from inline.wire.packet import UDP

MOST_SPARED: Final = 2
# These are shares of the samples.
HEAVY_SOURCE: Final = 0.2
HEAVY_PORT: Final = 0.05
SPARED_LENGTH: Final = 0.02

Field = Callable[[Sample], int]


def choose(samples: list[Sample], target: IPNetwork, earlier: list[Sample], honest: float) -> list[Match]:
    """`earlier` has a packet of each sender from before the flood. A share of these may be `honest`."""
    matches = []
    for part, match in _parts(samples, samples[0].vector):
        if len(part) >= ENOUGH_SAMPLES:
            is_one_host = len({each.destination for each in part}) == 1
            match = match._replace(to=_host(part[0].destination) if is_one_host else target)
            matches.append(_without_usual_lengths(_without_peers(match, part), part, earlier, honest))
    return matches


def merge(one: Match, other: Match, target: IPNetwork) -> Match | None:
    """One match for the packets of both, unless their sorts differ or it would list too much."""
    if _sort_of(one) != _sort_of(other):
        return None
    ports = union(one.ports, other.ports)
    # A reflection's match leaves out its reflectors' port, at which their peers call.
    for match in (one, other):
        for port, last in match.source_ports:
            if port == last and not is_within(match.ports, port):
                if (port, port) in one.ports + other.ports:
                    return None
                ports = without(ports, port, LARGEST)
    source_ports = union(one.source_ports, other.source_ports, LARGEST)
    types = tuple(sorted({*one.icmp_types, *other.icmp_types}))
    if max(len(ports), len(source_ports), len(types)) > MAX_VALUES:
        return None
    return one._replace(
        to=one.to if one.to == other.to else target,
        source=one.source if one.source == other.source else None,
        ports=ports,
        source_ports=source_ports,
        length=union(one.length, other.length),
        icmp_types=types,
    )


def _sort_of(match: Match) -> tuple[object, ...]:
    return match.protocol, match.flags_set, match.flags_clear, match.fragments, bool(match.icmp_types)


def without_ports(match: Match, ports: list[int]) -> Match:
    for port in ports if match.protocol == UDP else []:
        match = match._replace(ports=without(match.ports, port))
    return match


def _parts(samples: list[Sample], vector: str) -> list[tuple[list[Sample], Match]]:
    """One vector's samples in parts, each with a match that describes it."""
    flags_set, flags_clear = vectors.TCP_VECTORS.get(vector, (0, 0))
    types = tuple(sorted({each.icmp_type for each in samples} - {ABSENT}))
    protocol = samples[0].protocol if len({each.protocol for each in samples}) == 1 else OTHER_PROTOCOLS
    match = Match(protocol=protocol, flags_set=flags_set, flags_clear=flags_clear)
    if vector == vectors.FRAGMENT_FLOOD:
        return [(samples, Match(protocol=match.protocol, fragments=True))]
    if vector == vectors.ICMP_FLOOD and len(types) > MAX_VALUES:
        return [(samples, match._replace(icmp_types=each)) for each in vectors.all_but_pings(protocol)]
    match = match._replace(icmp_types=types)
    if vector in vectors.NEVER_FIRST:
        return [(samples, match._replace(source_ports=_listed([each.source_port for each in samples])))]
    if vectors.is_from_reflector(samples[0]):
        return [_described(samples, match)]

    least = max(ENOUGH_SAMPLES, HEAVY_PORT * len(samples))
    parts = []
    for source, count in Counter([each.source for each in samples]).most_common(MAX_RANGES):
        if count >= HEAVY_SOURCE * len(samples):
            own = [each for each in samples if each.source == source]
            parts.append(_described(own, match._replace(source=_host(source))))
    rest = _uncovered(samples, parts)
    fields: list[Field] = [lambda each: each.source_port, lambda each: each.port]
    for field in fields:
        counts = Counter([field(each) for each in rest]).most_common(MAX_RANGES - 3)
        if heavy := {value for value, count in counts if count >= least}:
            parts.append(_described([each for each in rest if field(each) in heavy], match))
            rest = _uncovered(rest, parts)
    return [*parts, _described(rest, match)] if rest else parts


def _uncovered(samples: list[Sample], parts: list[tuple[list[Sample], Match]]) -> list[Sample]:
    covered = {sample for part, _ in parts for sample in part}
    return [sample for sample in samples if sample not in covered]


def _described(samples: list[Sample], match: Match) -> tuple[list[Sample], Match]:
    match = match._replace(length=ranges_of([each.length for each in samples]))
    if samples[0].port != ABSENT:
        source_ports = _listed([each.source_port for each in samples])
        match = match._replace(source_ports=source_ports, ports=ranges_of([each.port for each in samples]))
    return samples, match


def _listed(ports: list[int]) -> Ranges:
    """The ports themselves if they are few, and otherwise no condition at all."""
    distinct = sorted(set(ports))
    is_few = len(distinct) <= min(MAX_RANGES, len(ports) // 4) and ABSENT not in distinct
    return tuple([(port, port) for port in distinct]) if is_few else ()


def _host(address: Address) -> IPNetwork:
    return ipaddress.ip_network(ip_of(address))


def _without_peers(match: Match, flood: list[Sample]) -> Match:
    """A packet from a reflector's port to the same port is no part of the reflection."""
    ports = sorted({int(each.source_port) for each in flood if vectors.is_from_reflector(each)})
    return without_ports(match, ports)


def _without_usual_lengths(match: Match, flood: list[Sample], earlier: list[Sample], honest: float) -> Match:
    matcher, now = Matcher(match), Counter([int(each.length) for each in flood])
    usual = Counter([int(each.length) for each in earlier if not each.is_reply and matcher.fits(each)])
    for length, _ in usual.most_common(MOST_SPARED):
        if now[length] <= (SPARED_LENGTH + honest) * len(flood):
            match = match._replace(length=without(match.length, length))
    return match
