"""Which key would stop more of a capture.

Only the busiest few batches of frames are kept for this, so it costs a long replay nothing. In each, it looks
for a host whose traffic is mostly unsolicited, of one vector, and accepted. It advises only if the flood
guard, made to look at that traffic, would act on it.
"""

import heapq
import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from inline.attacks.record import Attack, covering
from inline.capture.frame import Frame
from inline.engine.floods import vectors
from inline.engine.floods.sampling import AGAIN, FIRST, Sample
from inline.engine.floods.targets import IPV4_SUBNET, IPV6_SUBNET, target_of
from inline.engine.outcome import ACCEPTED
from inline.replay.excerpt import holds_a_flood
from inline.replay.unsolicited import sampled_in
from inline.rules import Rules
from inline.rules.floods import FloodRules
from inline.rules.tcp import Mode
from inline.rules.values import IPNetwork, network_text
from inline.units import SECOND
from inline.wire.address import Address, full_length, is_ipv4, prefix_of
from inline.wire.fast import FastReader
from inline.wire.packet import Packet

KEPT_BATCHES = 3
FEWEST_PACKETS = 100
MOST = 0.6
LOWEST_THRESHOLD = 30  # under it, ordinary background noise would be a flood
MARGIN = 3  # a flood this many times its threshold is found in under half a second


class Advice(NamedTuple):
    target: str
    vector: str
    packets_per_second: int
    keys: dict[str, int | str | bool]  # any one of them would stop more

    @property
    def text(self) -> str:
        settings = ", or ".join(f"{key} = {json.dumps(value)}" for key, value in self.keys.items())
        return (
            f"{self.vector[0].upper()}{self.vector[1:]} passes to {self.target},"
            f" at {self.packets_per_second:,} packets a second. To stop more of it, set {settings}."
        )


class Passing(NamedTuple):
    """Unsolicited packets of one vector, to one target, that the rules accept."""

    target: IPNetwork
    vector: str
    rate: int
    samples: list[Sample]


class Adviser:
    def __init__(self) -> None:
        self._busiest: list[tuple[float, int, list[Frame]]] = []

    def keep(self, frames: list[Frame]) -> None:
        if len(frames) >= FEWEST_PACKETS and (span := int(frames[-1].now - frames[0].now)):
            heapq.heappush(self._busiest, (len(frames) / span, frames[0].number, frames))
            if len(self._busiest) > KEPT_BATCHES:
                heapq.heappop(self._busiest)

    def advise(self, rules: Rules, attacks: list[Attack]) -> list[Advice]:
        found: dict[tuple[str, str], Advice] = {}
        for _, _, frames in sorted(self._busiest, reverse=True):
            passing = _passing_in(frames, rules)
            if not passing or any(_is_stopping(attack, passing) for attack in attacks):
                continue
            keys, lower = dict(_keys_for(passing, rules)), _thresholds_under(passing)
            if keys and holds_a_flood(frames, rules.but(floods=lower)):
                advice = Advice(network_text(passing.target), passing.vector, passing.rate, keys)
                found.setdefault((advice.vector, next(iter(keys))), advice)
        return list(found.values())


def _passing_in(frames: list[Frame], rules: Rules) -> Passing | None:
    unsolicited = [frame for frame, role in sampled_in(frames, rules) if role in (FIRST, AGAIN)]
    samples = _samples_of([frame for frame in unsolicited if frame.outcome is ACCEPTED])
    if len(samples) < FEWEST_PACKETS:
        return None
    [(subnet, _)] = Counter(_subnet(each.destination) for each in samples).most_common(1)
    samples = [each for each in samples if _subnet(each.destination) == subnet]
    hosts = Counter(each.destination for each in samples)
    [(host, to_host)] = hosts.most_common(1)
    hit = [host] if to_host >= MOST * len(samples) else list(hosts)
    inbound = Counter(each.destination for each in _samples_of([each for each in frames if each.is_judged()]))
    vector, own = vectors.vectors_in(samples)[0]
    span = int(samples[-1].at - samples[0].at)
    target = covering([target_of(each, full_length(each)).network for each in hit])
    if not target or not span or len(own) < max(FEWEST_PACKETS, MOST * sum(map(inbound.__getitem__, hit))):
        return None
    return Passing(target, vector, round(sum(int(each.packets) for each in samples) * SECOND / span), samples)


def _samples_of(frames: list[Frame]) -> list[Sample]:
    reader, packet, samples = FastReader(), Packet(), []
    for frame in frames:
        reader.read(packet, frame.ip_data, frame.ip_start, frame.ip_end)
        samples.append(Sample(packet, 1, frame.now))
    return samples


def _subnet(address: Address) -> Address:
    return prefix_of(address, IPV4_SUBNET if is_ipv4(address) else IPV6_SUBNET)


def _is_stopping(attack: Attack, passing: Passing) -> bool:
    """What passes while a flood is being found is no reason to change a key."""
    _, _, dropped, would_drop = attack.timeline.totals()
    network, at = attack.network, passing.samples[-1].at / SECOND
    is_there = (
        network is not None and network.version == passing.target.version and network.overlaps(passing.target)
    )
    return is_there and dropped + would_drop > 0 and attack.started - 1 <= at <= attack.last_seen + 1


def _thresholds_under(passing: Passing) -> FloodRules:
    level = max(1, passing.rate // MARGIN)
    return FloodRules(packets_per_second=level, network_packets_per_second=level)


def _keys_for(passing: Passing, rules: Rules) -> Iterator[tuple[str, int | str | bool]]:
    if passing.vector == vectors.SYN_FLOOD:
        yield from _keys_for_syns(passing, rules)
        return
    key = "packets_per_second" if passing.target.num_addresses == 1 else "network_packets_per_second"
    threshold = min(getattr(FloodRules(), key), _round_down(passing.rate // MARGIN))
    is_too_high = not rules.floods or not 0 < getattr(rules.floods, key) <= threshold
    if is_too_high and threshold >= LOWEST_THRESHOLD:
        yield f"floods.{key}", threshold
    if passing.vector == "DNS reflection" and not (rules.dns and rules.dns.drop_unsolicited):
        yield "dns.drop_unsolicited", True


def _keys_for_syns(passing: Passing, rules: Rules) -> Iterator[tuple[str, int | str | bool]]:
    tcp = rules.tcp
    defended = set(tcp.ports if tcp else ())
    if not tcp or sum(each.port in defended for each in passing.samples) < MOST * len(passing.samples):
        yield "tcp.ports", "all"
    elif Mode.OFF == tcp.syn_retry == tcp.syn_proxy:
        yield "tcp.syn_retry", "auto"
    elif LOWEST_THRESHOLD <= (level := _round_down(passing.rate // MARGIN)) < tcp.max_half_open:
        yield "tcp.max_half_open", level


def _round_down(number: int) -> int:
    """To one significant digit."""
    scale: int = 10 ** (len(str(number)) - 1)
    return number // scale * scale
