"""The static lists of the rules file, ready for look-up."""

from collections.abc import Mapping
from typing import TypeVar

from inline.decisions.model import DecisionType
from inline.decisions.prefix import Prefix, Ranges
from inline.rules.decisions import DecisionRules, SiteLists

T = TypeVar("T")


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
        self.allowed = Ranges(self.listed[DecisionType.ALLOW])
        self._singles: dict[Prefix, DecisionType] = {}
        self._networks: list[tuple[DecisionType, Ranges]] = []
        for kind, prefixes in self.listed.items():
            for prefix in prefixes:
                if prefix.is_single and self._singles.get(prefix) is not DecisionType.ALLOW:
                    self._singles[prefix] = kind
            if networks := [prefix for prefix in prefixes if not prefix.is_single]:
                self._networks.append((kind, Ranges(networks)))

    def type_of(self, address: Prefix) -> DecisionType | None:
        """Banjax's order: an exact address wins, and then the mildest list with a network that holds it."""
        if kind := self._singles.get(address):
            return kind
        for kind, ranges in self._networks:
            if ranges.covers(address):
                return kind
        return None
