"""Addresses and networks as three integers: small, and quick to read by the hundred thousand."""

import ipaddress
import re
import socket
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from inline.rules.values import check_subnet
from inline.text import printable

BITS = {4: 32, 6: 128}
MAPPED_LENGTH = 96  # of ::ffff:0:0/96, under which IPv6 sockets show IPv4 clients
NEAR_MISSES = {
    "; leave out the port, as a decision covers all": re.compile(r"([\d.]{7,15}|\[.{2,45}\]):\d{1,5}$"),
    "; a leading zero may mean octal, so leave it out": re.compile(r"(?=(\d{1,3}\.){3}\d)(\d+\.){0,3}0\d"),
    "; write a network as 192.0.2.0/24": re.compile(r"(\d{1,3}\.){1,3}\*"),
}


class Prefix(NamedTuple):
    """A network, or one address as a network of full length."""

    version: int
    first: int
    length: int

    @classmethod
    def parse(cls, text: str) -> "Prefix":
        """A subnet may have host bits, and `::ffff:a.b.c.d` means the IPv4 address. Raises ValueError."""
        address, slash, written = text.partition("/")
        if address[:1] == "[" and address[-1] == "]" and ":" in address:
            address = address[1:-1]
        version, family = (6, socket.AF_INET6) if ":" in address else (4, socket.AF_INET)
        try:
            number = int.from_bytes(socket.inet_pton(family, address))
            length = _length(written, version) if slash else BITS[version]
        except (OSError, ValueError):
            raise no_address(text) from None
        if version == 6 and length >= MAPPED_LENGTH and number >> 32 == 0xFFFF:
            version, number, length = 4, number & 0xFFFF_FFFF, length - MAPPED_LENGTH
        spare = BITS[version] - length
        prefix = cls(version, number >> spare << spare, length)
        if prefix.first != number:
            check_subnet(address, prefix.network)
        return prefix

    @classmethod
    def of(cls, network: ipaddress.IPv4Network | ipaddress.IPv6Network) -> "Prefix":
        return cls(network.version, int(network.network_address), network.prefixlen)

    @property
    def network(self) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
        kind = ipaddress.IPv4Network if self.version == 4 else ipaddress.IPv6Network
        return kind((self.first, self.length))

    @property
    def last(self) -> int:
        return self.first | (1 << BITS[self.version] - self.length) - 1

    @property
    def is_single(self) -> bool:
        return self.length == BITS[self.version]

    def widened(self, length: int) -> "Prefix":
        """The network of that length which holds this one."""
        spare = BITS[self.version] - length
        return Prefix(self.version, self.first >> spare << spare, length)

    def and_wider(self) -> list["Prefix"]:
        """This network, and every one that holds it."""
        return [self.widened(length) for length in range(self.length + 1)]

    def covers(self, other: "Prefix") -> bool:
        return self.version == other.version and self.first <= other.first and other.last <= self.last

    def overlaps(self, other: "Prefix") -> bool:
        return self.covers(other) or other.covers(self)

    def __str__(self) -> str:
        family = socket.AF_INET if self.version == 4 else socket.AF_INET6
        address = socket.inet_ntop(family, self.first.to_bytes(BITS[self.version] // 8))
        return address if self.is_single else f"{address}/{self.length}"


def no_address(text: str) -> ValueError:
    advice = next((advice for advice, pattern in NEAR_MISSES.items() if pattern.match(text)), "")
    return ValueError(f'"{printable(text, 60)}" is not an address or a network{advice}')


def _length(written: str, version: int) -> int:
    if version == 4 and "." in written:
        return ipaddress.IPv4Network(f"0.0.0.0/{written}").prefixlen
    if not (written.isascii() and written.isdecimal() and int(written) <= BITS[version]):
        raise ValueError
    return int(written)


class PrefixSet:
    """A fixed set of addresses of both families."""

    def __init__(self, prefixes: Iterable[Prefix]) -> None:
        self._firsts: dict[int, list[int]] = {4: [], 6: []}
        self._lasts: dict[int, list[int]] = {4: [], 6: []}
        for prefix in sorted(prefixes):
            firsts, lasts = self._firsts[prefix.version], self._lasts[prefix.version]
            if lasts and prefix.first <= lasts[-1] + 1:
                lasts[-1] = max(lasts[-1], prefix.last)
            else:
                firsts.append(prefix.first)
                lasts.append(prefix.last)

    def covers(self, prefix: Prefix) -> bool:
        before = bisect_right(self._firsts[prefix.version], prefix.first)
        return before > 0 and self._lasts[prefix.version][before - 1] >= prefix.last

    def overlaps(self, prefix: Prefix) -> bool:
        before = bisect_right(self._firsts[prefix.version], prefix.last)
        return before > 0 and self._lasts[prefix.version][before - 1] >= prefix.first
