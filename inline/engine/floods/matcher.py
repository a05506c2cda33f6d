"""Whether a packet fits a match, as the kernel would decide it."""

from typing import final

from mypy_extensions import i64

from inline.engine.floods.filter import Match, Ranges
from inline.engine.floods.sampling import ABSENT, Sample
from inline.engine.hosts import ByHost
from inline.rules.filters import COMMON_PROTOCOLS, OTHER_PROTOCOLS
from inline.rules.values import IPNetwork
from inline.wire.address import Address, address_of, is_ipv4, prefix_of, same
from inline.wire.packet import TCP


@final
class Prefix:
    """A network in the form that the packet path compares."""

    def __init__(self, network: IPNetwork) -> None:
        self.network = network
        self.address: Address = address_of(network.network_address)
        self.length: i64 = network.prefixlen
        self.is_network = network.num_addresses > 1
        self.gaps: ByHost[bool] | None = None  # the hosts that are no part of it, if it has any

    def holds(self, address: Address) -> bool:
        is_same_family = is_ipv4(address) == is_ipv4(self.address)
        is_inside = is_same_family and same(prefix_of(address, self.length), self.address)
        return is_inside and (self.gaps is None or not self.gaps.of(address))

    def contains(self, other: "Prefix") -> bool:
        if other.gaps is not None:  # its first address may be in one
            return other.length >= self.length and self.network.overlaps(other.network)
        return other.length >= self.length and self.holds(other.address)


@final
class Matcher:
    def __init__(self, match: Match) -> None:
        self._to = None if match.to is None else Prefix(match.to)
        self._source = None if match.source is None else Prefix(match.source)
        self._protocol: i64 = ABSENT if match.protocol is None else match.protocol
        self._ports = match.ports
        self._source_ports = match.source_ports
        self._length = match.length
        self._flags: i64 = match.flags_set
        self._flags_mask: i64 = match.flags_set | match.flags_clear
        self._icmp_types = match.icmp_types
        self._fragments = match.fragments

    def takes(self, protocol: i64) -> bool:
        if self._protocol == ABSENT or self._protocol == protocol:
            return True
        return self._protocol == OTHER_PROTOCOLS and protocol not in COMMON_PROTOCOLS

    def fits(self, sample: Sample) -> bool:
        if not self.takes(sample.protocol):
            return False
        if self._flags_mask != 0 and (
            sample.protocol != TCP or sample.port == ABSENT or sample.flags & self._flags_mask != self._flags
        ):
            return False
        return (
            (self._to is None or self._to.holds(sample.destination))
            and (self._source is None or self._source.holds(sample.source))
            and (self._fragments is None or self._fragments == sample.is_fragment)
            and is_within(self._source_ports, sample.source_port)
            and is_within(self._ports, sample.port)
            and is_within(self._length, sample.length)
            and (len(self._icmp_types) == 0 or sample.icmp_type in self._icmp_types)
        )


def is_within(ranges: Ranges, value: i64) -> bool:
    for first, last in ranges:
        if value <= last:
            return value >= first
    return len(ranges) == 0
