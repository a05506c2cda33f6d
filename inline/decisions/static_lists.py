"""The static lists of the rules file, ready for look-up."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import islice
from typing import TypeVar

from inline.decisions.model import DecisionType
from inline.decisions.prefix import Prefix, PrefixSet
from inline.rules.decisions import DecisionRules, SiteLists

T = TypeVar("T")
# An address that is in several lists is allowed, or else gets the harshest.
SINGLES_ORDER = (DecisionType.ALLOW, DecisionType.BLOCK, DecisionType.DENY, DecisionType.CHALLENGE)


def for_host(by_name: Mapping[str, T], host: str) -> T | None:
    """The entry with the host's exact name, or else with the longest wildcard."""
    if not by_name or not host:
        return None
    if host in by_name:
        return by_name[host]
    while host := host.partition(".")[2]:
        if f"*.{host}" in by_name:
            return by_name[f"*.{host}"]
    return by_name.get("*")


class StaticLists:
    """One set of four lists: the global one, or a site's."""

    def __init__(self, table: DecisionRules | SiteLists) -> None:
        self.listed = {kind: set(map(Prefix.of, getattr(table, kind))) for kind in DecisionType}
        self.allowed = PrefixSet(self.listed[DecisionType.ALLOW])
        # Sorted integers, because the web process must take in a long list without a pause.
        self._singles: dict[int, list[tuple[DecisionType, list[int]]]] = {4: [], 6: []}
        for kind in SINGLES_ORDER:
            for version, tables in self._singles.items():
                of_version = (each for each in self.listed[kind] if each.version == version)
                if numbers := sorted(each.first for each in of_version if each.is_single):
                    tables.append((kind, numbers))
        self._networks: list[tuple[DecisionType, PrefixSet]] = []
        for kind, prefixes in self.listed.items():
            if networks := [prefix for prefix in prefixes if not prefix.is_single]:
                self._networks.append((kind, PrefixSet(networks)))

    def abridge(self, most: int) -> None:
        """Keep only so many entries of each list for showing. Look-ups are unchanged."""
        self.listed = {kind: set(islice(prefixes, most)) for kind, prefixes in self.listed.items()}

    def type_of(self, address: Prefix) -> DecisionType | None:
        """Banjax's order: an exact address wins, and then the mildest list with a network that holds it."""
        for kind, numbers in self._singles[address.version]:
            if numbers[bisect_right(numbers, address.first) - 1] == address.first and address.is_single:
                return kind
        for kind, ranges in self._networks:
            if ranges.covers(address):
                return kind
        return None
