"""Address lists: the protected servers, and the static allow and block lists."""

from collections.abc import Iterable
from typing import final

from librt.vecs import vec
from mypy_extensions import i64, u64

from inline.rules.values import IPNetwork, merged, range_of
from inline.wire.address import MAPPED, Address


class Ranges:
    """Ranges of both families that do not overlap, searched by halving."""

    def __init__(self, ranges: list[tuple[int, int, int]]) -> None:
        """Each is a version, a first address and a last. They are in order."""
        words: list[int] = []
        mapped: int = MAPPED
        for version, first, last in ranges:
            if version == 4:
                words += [0, mapped | first, 0, mapped | last]
            else:
                words += [*divmod(first, 1 << 64), *divmod(last, 1 << 64)]
        self._first_ipv6: i64 = len([each for each in ranges if each[0] == 4])
        self.ranges: i64 = len(ranges)
        self._words = vec[u64]([u64(word) for word in words])  # four for each range: first, then last

    def find(self, address: Address, version: i64) -> i64:
        """The place of the range that holds it, or -1."""
        low = i64(0) if version == 4 else self._first_ipv6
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
                return middle
        return -1


@final
class AddressSet(Ranges):
    """Networks, with those that touch or overlap joined."""

    def __init__(self, networks: Iterable[IPNetwork]) -> None:
        by_version: dict[int, list[tuple[int, int]]] = {4: [], 6: []}
        for network in networks:
            by_version[network.version].append(range_of(network))
        super().__init__([(each, first, last) for each in (4, 6) for first, last in merged(by_version[each])])

    def holds(self, address: Address, version: i64) -> bool:
        return self.find(address, version) >= 0

    def start_of(self, address: Address, version: i64) -> Address:
        """The first address of the range that holds this one. An address outside stands for itself."""
        at = 4 * self.find(address, version)
        return address if at < 0 else (self._words[at], self._words[at + 1])


def _below(one: Address, other: Address) -> bool:
    return one[0] < other[0] or (one[0] == other[0] and one[1] < other[1])
