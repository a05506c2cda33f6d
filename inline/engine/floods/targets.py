"""What a flood can be aimed at: an address, its /24 or /64, its host's network, and each of the `servers`."""

import ipaddress
from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.floods.matcher import Prefix
from inline.engine.floods.policy import lenient_hosts
from inline.engine.hosts import Hosts
from inline.wire.address import Address, address_of, full_length, is_ipv4, prefix_of, prefix_text
from inline.wire.hashing import mix, mix_address

IPV4_SUBNET: Final = 24
IPV6_SUBNET: Final = 64


@final
class Targets:
    def __init__(self, hosts: Hosts, seed: u64) -> None:
        self._seed = seed
        self._hosts = hosts
        self._lenient = lenient_hosts(hosts)
        self._entries: set[int] = set()
        lengths: dict[int, set[int]] = {4: {32, IPV4_SUBNET}, 6: {128, IPV6_SUBNET}}
        for entry in hosts.rules.gateway.servers:
            lengths[entry.version].add(entry.prefixlen)
            self._entries.add(int(self.key(address_of(entry.network_address), entry.prefixlen)))
        self._ipv4_lengths = sorted(lengths[4], reverse=True)
        self._ipv6_lengths = sorted(lengths[6], reverse=True)
        self._with_gaps = {
            int(self.key(address_of(each.network_address), length))
            for each in self._lenient.exceptions()
            for length in lengths[each.version]
            if length < each.prefixlen
        }

    def at(self, address: Address, length: i64) -> Prefix:
        return self.refit(target_of(address, length))

    def refit(self, target: Prefix) -> Prefix:
        target.gaps = (
            self._lenient if int(self.key(target.address, target.length)) in self._with_gaps else None
        )
        return target

    def key(self, address: Address, length: i64) -> u64:
        family = 4 if is_ipv4(address) else 6
        return mix(mix_address(self._seed, prefix_of(address, length)), u64(length << 3 | family))

    def lengths(self, address: Address) -> list[int]:
        """The prefix lengths of the targets that hold the address, the address itself first."""
        lengths, own = self._usual_lengths(address), int(self._hosts.own_length(address))
        if own < 0:
            return lengths
        wider = [] if self._lenient.of(address) else [each for each in lengths if each < own]
        return [*[each for each in lengths if each > own], own, *wider]

    def around(self, target: Prefix) -> list[int]:
        """The same for a target's first address, which may lie in one of its gaps."""
        return self.lengths(target.address) if target.gaps is None else self._usual_lengths(target.address)

    def _usual_lengths(self, address: Address) -> list[int]:
        subnet = subnet_length(address)
        return [
            length
            for length in (self._ipv4_lengths if is_ipv4(address) else self._ipv6_lengths)
            if length == full_length(address)
            or length == subnet
            or int(self.key(address, length)) in self._entries
        ]


def subnet_length(address: Address) -> i64:
    return IPV4_SUBNET if is_ipv4(address) else IPV6_SUBNET


def target_of(address: Address, length: i64) -> Prefix:
    return Prefix(ipaddress.ip_network(prefix_text(address, length)))
