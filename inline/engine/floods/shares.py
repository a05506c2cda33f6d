"""Divides a budget of requests among their senders.

Known senders go first. Then come open flows and retries, then first packets, and last the heavy groups. Each
may use what those before it leave, or a trickle. What they leave is known only a moment late, so one more
limit holds them all together. A group is heavy only if it must be: they are looked for among ever wider
groups, from a flow to a prefix, until the rest would fit. Forged sources form no group, so the excess then
comes from everybody's first packets.
"""

from collections import Counter
from typing import Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.floods.filter import Shares
from inline.engine.floods.sampling import ABSENT, AGAIN, FIRST, Sample, packets_in
from inline.units import SECOND
from inline.wire.address import Address, full_length, is_ipv4, prefix_of, prefix_text

FLOW: Final = 0
PORT: Final = 1  # one source port of a prefix
ADDRESS: Final = 2
PREFIX: Final = 3
FEWEST_SAMPLES: Final = 3  # of a group; one sample of any sender stands for many packets
RETRIES_FOR_ONE: Final = 3  # of those; a client that gets no answer may ask five times a second
MAX_HEAVY: Final = 2048
FEW_ADDRESSES: Final = 64  # of one prefix
HEAVY_FOR: Final = 5 * SECOND
# Shares of what there is to divide.
KNOWN_AT_MOST: Final = 0.9
LIGHT_AT_MOST: Final = 0.7
TRICKLE: Final = 0.05
LEAST_TRICKLE: Final = 2
# The limit on all is so much higher, or a flood would take each turn before a retry could. A victim has more
# room for that than a service that is behind.
SLACK: Final = 0.03
VICTIMS_SLACK: Final = 0.5


class Group(NamedTuple):
    address: Address
    length: int
    port: int  # or ABSENT


def prefix_length(address: Address) -> i64:
    """What one site has, as in DNS."""
    return 24 if is_ipv4(address) else 56


def group_of(sample: Sample, width: int) -> Group:
    source, port = sample.source, sample.source_port if width <= PORT else ABSENT
    if width == FLOW or width == ADDRESS:
        return Group(source, full_length(source), port)
    return Group(prefix_of(source, prefix_length(source)), prefix_length(source), port)


def heavy_senders(samples: list[Sample], room: float) -> set[Address]:
    """Those without which the rest fit in so many packets; all of them, if none stands out."""
    heavy = _heavy_groups(samples, room, ADDRESS)
    return {each.source for each in samples} if heavy is None else {each.address for each in heavy}


@final
class Division:
    def __init__(self, is_one_prefix: bool) -> None:
        self._is_one_prefix = is_one_prefix
        self.known: set[Address] = set()  # that go first
        self._demoted: set[Address] = set()  # for sending too much
        # Packets a second: for all but the known, and within that for first packets and for heavy groups.
        self.limits = [0, 0, 0]
        self.excess = 0.0  # that is offered beyond them
        self._heavy: dict[Group, int] = {}  # when each last was
        self._heavy_from: dict[int, float] = {}  # a rate, by the width of the group
        self._takes_retries = False

    def fit(
        self, requests: list[Sample], known: set[Address], seconds: float, budget: float, now: i64
    ) -> None:
        whole = budget * seconds
        self._demoted &= known
        own = [each for each in requests if each.source in known and each.source not in self._demoted]
        if packets_in(own) > KNOWN_AT_MOST * whole:
            self._demoted |= heavy_senders(own, whole / 2)
        self.known = known - self._demoted
        others = [each for each in requests if each.source not in self.known]
        room = max(whole - packets_in(requests) + packets_in(others), (1 - KNOWN_AT_MOST) * whole)
        self._renew(others, seconds, now)
        light = [each for each in others if not self._is_listed(each, PREFIX)]
        if not self._list(light, LIGHT_AT_MOST * room, seconds, now):
            self._list([each for each in light if each.role != FIRST], KNOWN_AT_MOST * room, seconds, now)
        back = [each for each in others if each.role != FIRST and not self._is_listed(each, PORT)]
        self._takes_retries = self._takes_retries or packets_in(back) > LIGHT_AT_MOST * room
        offered = [0.0, 0.0, 0.0]
        for sample in others:
            is_first = sample.role == FIRST
            is_heavy = self._is_listed(sample, PREFIX if is_first or self._takes_retries else PORT)
            offered[2 if is_heavy else int(is_first)] += float(sample.packets) / seconds
        self._set_limits(offered, room / seconds)

    def shares(self, retries_by_address: bool) -> Shares:
        groups = [(prefix_text(each.address, each.length), each.port) for each in sorted(self._heavy)]
        flows = [(network, port) for network, port in groups if port != ABSENT]
        networks = [network for network, port in groups if port == ABSENT]
        return Shares(self.limits[2], tuple(flows), tuple(networks), self._takes_retries, retries_by_address)

    def heavy_text(self) -> str:
        """Such as "10 addresses"; empty if there are none."""
        words = Counter([_word(each) for each in self._heavy])
        return " and ".join([f"{count:,} {word[count > 1]}" for word, count in words.most_common()])

    def is_heavy(self, sample: Sample) -> bool:
        return sample.source not in self.known and self._is_listed(sample, PREFIX)

    def _set_limits(self, offered: list[float], room: float) -> None:
        back, first, heavy = offered
        trickle, left = max(float(LEAST_TRICKLE), TRICKLE * room), room - back
        for_first = left - min(heavy, trickle)
        if first > left > 0:  # they are a flood too, and no better than the heavy groups
            for_first = min(for_first, left * first / (first + heavy))
        whole = room + max(float(LEAST_TRICKLE), room * (VICTIMS_SLACK if self._is_one_prefix else SLACK))
        self.limits = [round(max(trickle, each)) for each in (whole, for_first, left - min(first, for_first))]
        self.excess = max(0.0, back + first + heavy - room)

    def _is_listed(self, sample: Sample, widest: int) -> bool:
        return len(self._heavy) > 0 and any(
            group_of(sample, width) in self._heavy for width in range(widest + 1)
        )

    def _list(self, samples: list[Sample], room: float, seconds: float, now: i64) -> bool:
        """Returns whether the rest fit."""
        for width in range(PREFIX + 1):
            heavy = _heavy_groups(samples, room, width)
            if heavy is not None:
                # If all are heavy, nobody is left to gain, and real clients' retries would lose their turn.
                if self._is_one_prefix and (
                    width == PREFIX or (width == ADDRESS and len(heavy) > FEW_ADDRESSES)
                ):
                    return False
                if heavy:
                    self._heavy_from[width] = min(heavy.values()) / seconds
                    self._add(list(heavy), now)
                return True
        return False

    def _renew(self, samples: list[Sample], seconds: float, now: i64) -> None:
        """This also finds those that chance had left out."""
        for width, rate in sorted(self._heavy_from.items()):
            own = [each for each in samples if not self._is_listed(each, width - 1)]
            self._add(
                [group for group, packets in _weigh(own, width).items() if packets >= rate * seconds], now
            )
        self._heavy = {group: at for group, at in self._heavy.items() if now - at < HEAVY_FOR}

    def _add(self, groups: list[Group], now: i64) -> None:
        for group in groups:
            if group in self._heavy or len(self._heavy) < MAX_HEAVY:
                self._heavy[group] = now


def _weigh(samples: list[Sample], width: int) -> Counter[Group]:
    """The packets of each group that was sampled often enough to tell."""
    packets: Counter[Group] = Counter()
    counts: Counter[Group] = Counter()
    for sample in samples:
        group = group_of(sample, width)
        packets[group] += sample.packets
        counts[group] += 1 if sample.role == AGAIN else RETRIES_FOR_ONE
    least = FEWEST_SAMPLES * RETRIES_FOR_ONE
    return Counter({group: each for group, each in packets.items() if counts[group] >= least})


def _heavy_groups(samples: list[Sample], room: float, width: int) -> dict[Group, int] | None:
    """The heaviest, until the rest fit, and then any that is much like those. None if the rest never fit."""
    excess = packets_in(samples) - room
    if excess <= 0:
        return {}
    ranked = _weigh(samples, width).most_common()
    for _, packets in ranked:
        excess -= packets
        if excess <= 0:
            return {group: own for group, own in ranked if 2 * own >= packets}
    return None


def _word(group: Group) -> tuple[str, str]:
    if group.length < full_length(group.address):
        return "prefix", "prefixes"
    return ("address", "addresses") if group.port == ABSENT else ("flow", "flows")
