"""Address lists: the protected servers, and the static allow and block lists."""

import ipaddress
from collections.abc import Iterable
from typing import final

from librt.vecs import vec
from mypy_extensions import i64, u64

from inline.wire.address import MAPPED, Address


@final
class AddressSet:
    """Networks of both families, merged into sorted ranges and searched by halving."""

    def __init__(self, networks: Iterable[ipaddress.IPv4Network | ipaddress.IPv6Network]) -> None:
        by_version: dict[int, list[tuple[int, int]]] = {4: [], 6: []}
        for network in networks:
            first = int(network.network_address)
            by_version[network.version].append(
                (first, first + (1 << network.max_prefixlen - network.prefixlen) - 1)
            )
        words: list[int] = []
        mapped: int = MAPPED
        for first, last in merged(by_version[4]):
            words += [0, mapped | first, 0, mapped | last]
        self._first_ipv6: i64 = len(words) // 4
        for first, last in merged(by_version[6]):
            words += [*divmod(first, 1 << 64), *divmod(last, 1 << 64)]
        self.ranges: i64 = len(words) // 4
        self._words = vec[u64]([u64(word) for word in words])  # four for each range: first, then last

    def holds(self, address: Address, version: i64) -> bool:
        return self._find(address, version) >= 0

    def start_of(self, address: Address, version: i64) -> Address:
        """The first address of the range that holds this one. An address outside stands for itself."""
        at = self._find(address, version)
        return address if at < 0 else (self._words[at], self._words[at + 1])

    def _find(self, address: Address, version: i64) -> i64:
        low: i64 = 0 if version == 4 else self._first_ipv6
        high = self._first_ipv6 if version == 4 else self.ranges
        words = self._words
        while low < high:
            middle = (low + high) >> 1
            at = 4 * middle
            if _below(address, (words[at], words[at + 1])):
                high = middle
            elif _below((words[at + 2], words[at + 3]), address):
                low = middle + 1
            else:
                return at
        return -1


def _below(one: Address, other: Address) -> bool:
    return one[0] < other[0] or (one[0] == other[0] and one[1] < other[1])


def merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Ranges in order, with those that touch or overlap joined."""
    joined: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(last, joined[-1][1]))
        else:
            joined.append((first, last))
    return joined
