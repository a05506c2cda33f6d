"""Picks the few narrowest filters that cover a flood's sample.

The samples are sorted by vector, and each vector is dealt with in one of three ways:

- Nobody opens a conversation with a SYN-ACK, a reset, an ICMP error or a stray fragment, or from a
  reflector's port. A filter for these drops all that it matches.
- Anything else might be a newcomer. The vector is taken apart by whatever many of its packets share: a
  source, then a source port, then a port. Each part is described by its ports and its lengths. Its
  filter leaves a limit near the usual rate, and a part that is not well over that rate gets none.
- SYNs are left to the TCP guard, which can ask a client for proof.

Ports and lengths that the host's usual traffic has are cut out of a match, where the flood makes little use
of them. So newcomers whose first packet has 53 bytes lose nothing to a flood of random lengths.
"""

import ipaddress
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Final, NamedTuple

from inline.engine.floods import vectors
from inline.engine.floods.filter import Filter, Match, Ranges
from inline.engine.floods.matcher import Matcher
from inline.engine.floods.ranges import MAX_RANGES, ranges_of, without
from inline.engine.floods.sampling import ABSENT, Sample, packets_in
from inline.rules.values import IPNetwork
from inline.units import SECOND
from inline.wire.address import Address, ip_of

ENOUGH_SAMPLES: Final = 8
MOST_SPARED: Final = 2
MOST_SENDERS: Final = 4
STEADY_SENDER: Final = "spares a sender from before the flood"
NEVER_FIRST: Final = (
    vectors.SYN_ACK_REFLECTION,
    vectors.RST_FLOOD,
    vectors.ODD_TCP_FLOOD,
    vectors.ICMP_FLOOD,
)
# These are shares of a vector's samples.
HEAVY_SOURCE: Final = 0.2
HEAVY_PORT: Final = 0.05
SPARED_VALUE: Final = 0.015
# These are shares of the threshold. They matter where the usual rate is low or not known.
SMALLEST_LIMIT: Final = 0.01
SMALLEST_DOUBTFUL_RATE: Final = 0.05


Field = Callable[[Sample], int]


class Evidence(NamedTuple):
    """What is known about a target besides the flood's samples."""

    target: IPNetwork
    rate_of_a_sample: float  # packets a second that each of the flood's samples stands for
    usual: list[Sample]  # from before the flood
    usual_seconds: float
    threshold: int  # the operator's word on how many packets a second do no harm


def choose(flood: list[Sample], evidence: Evidence) -> list[Filter]:
    """In the order in which a packet should meet them: the first that it fits decides."""
    chosen = []
    for samples in _grouped(flood, _class_of):
        vector, _ = _class_of(samples[0])
        for part, match in _parts(samples, vector):
            if len(part) >= ENOUGH_SAMPLES and vector != vectors.SYN_FLOOD:
                chosen += _filters_for(part, match, vector, evidence)
    return chosen


def _class_of(sample: Sample) -> tuple[str, int]:
    return vectors.FRAGMENT_FLOOD if sample.is_fragment else vectors.vector_of(sample), sample.protocol


def _grouped(samples: list[Sample], key: Callable[[Sample], Hashable]) -> list[list[Sample]]:
    groups: dict[Hashable, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(key(sample), []).append(sample)
    return list(groups.values())


def _parts(samples: list[Sample], vector: str) -> list[tuple[list[Sample], Match]]:
    """One vector's samples in parts, each with a match that describes it."""
    flags_set, flags_clear = vectors.TCP_VECTORS.get(vector, (0, 0))
    types = tuple(sorted({each.icmp_type for each in samples} - {ABSENT}))
    match = Match(
        protocol=samples[0].protocol, flags_set=flags_set, flags_clear=flags_clear, icmp_types=types
    )
    if vector == vectors.FRAGMENT_FLOOD:
        return [(samples, Match(protocol=match.protocol, fragments=True))]
    if vector in NEVER_FIRST:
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


def _filters_for(flood: list[Sample], match: Match, vector: str, evidence: Evidence) -> list[Filter]:
    is_one_host = len({each.destination for each in flood}) == 1
    to = _host(flood[0].destination) if is_one_host else evidence.target
    match = _sparing(match._replace(to=to), flood, evidence)
    rate = len(flood) * evidence.rate_of_a_sample
    smallest_limit = max(1, round(SMALLEST_LIMIT * evidence.threshold))
    if not _may_catch_newcomers(match, vector, flood):
        return [Filter(match, 0, "automatic", vector)] if rate > smallest_limit else []
    usual = _fitting(evidence.usual, match)
    usual_rate = packets_in(usual) / evidence.usual_seconds
    # A flood that creeps up becomes the usual, so the operator's threshold has the last word.
    limit = min(max(smallest_limit, round(2 * usual_rate)), evidence.threshold)
    if rate <= max(1.5 * limit, SMALLEST_DOUBTFUL_RATE * evidence.threshold):
        return []
    # A flood that sends each packet twice must not use up the room for retries. But where sources repeat by
    # nature, as those of an unknown reflector or of a protocol without ports do, that room would let it in.
    first = flood[0]
    repeats = first.port == ABSENT or (len(match.source_ports) > 0 and first.source_port != first.port)
    broad = Filter(match, limit, "automatic", vector, limit if repeats else evidence.threshold)
    return [*_for_steady_senders(usual, evidence), broad]


def _for_steady_senders(usual: list[Sample], evidence: Evidence) -> list[Filter]:
    """A feed that is never answered, such as syslog, stays unsolicited. The busiest get their own limits."""
    flows = _grouped(usual, lambda each: (each.source, each.source_port, each.destination, each.port))
    filters = []
    for flow in sorted(flows, key=len, reverse=True)[:MOST_SENDERS]:
        first, span = flow[0], flow[-1].at - flow[0].at
        if len(flow) >= ENOUGH_SAMPLES and span >= SECOND // 2:
            rate = sum([int(each.packets) for each in flow]) * SECOND // int(span)
            ports: Ranges = () if first.port == ABSENT else ((first.source_port, first.source_port),)
            match = Match(_host(first.destination), _host(first.source), first.protocol, source_ports=ports)
            filters.append(Filter(match, min(2 * rate + 1, evidence.threshold), "automatic", STEADY_SENDER))
    return filters


def _host(address: Address) -> IPNetwork:
    return ipaddress.ip_network(ip_of(address))


def _sparing(match: Match, flood: list[Sample], evidence: Evidence) -> Match:
    """The match, less the ports and lengths that others use and the flood hardly does."""
    # The peers of NTP, IKE and SIP talk from the port that they talk to.
    peer_ports = [first for first, _ in match.source_ports]
    for port in _spared(lambda each: each.port, peer_ports, match, flood, evidence):
        match = match._replace(ports=without(match.ports, port))
    for length in _spared(lambda each: each.length, [], match, flood, evidence):
        match = match._replace(length=without(match.length, length))
    return match


def _spared(
    field: Field, presumed: list[int], match: Match, flood: list[Sample], evidence: Evidence
) -> list[int]:
    usual: Counter[int] = Counter()
    for sample in _fitting(evidence.usual, match):
        usual[field(sample)] += sample.packets
    now = Counter([field(sample) for sample in flood])
    # Honest packets are among the flood's samples too, so twice their usual number is allowed for.
    allowance = 2 / evidence.usual_seconds / evidence.rate_of_a_sample
    return [
        value
        for value in presumed + [value for value, _ in usual.most_common(MOST_SPARED)]
        if now[value] <= SPARED_VALUE * len(flood) + allowance * usual[value]
    ]


def _may_catch_newcomers(match: Match, vector: str, flood: list[Sample]) -> bool:
    if vector in NEVER_FIRST or vector == vectors.FRAGMENT_FLOOD:
        return False
    return not all(map(vectors.is_reflection, _fitting(flood, match)))


def _fitting(samples: list[Sample], match: Match) -> list[Sample]:
    matcher = Matcher(match)
    return [sample for sample in samples if matcher.fits(sample)]
