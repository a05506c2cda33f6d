"""From an address to its `[[host]]`, and from a host's name to its networks."""

from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, summarize_address_range
from typing import Any, Final, Generic, TypeVar, final

from librt.vecs import vec
from mypy_extensions import i64

from inline.engine.address_set import Ranges
from inline.rules import Rules
from inline.rules.host import host_ranges
from inline.rules.values import IPNetwork
from inline.wire.address import Address, is_ipv4

NO_HOST: Final = -1
Made = TypeVar("Made")


@final
class Hosts:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.names = [host.name for host in rules.host]
        self._places = {name.lower(): index for index, name in enumerate(self.names)}
        ranges = host_ranges(rules.host)
        self._owners = vec[i64]([each.host for each in ranges])
        self._ranges = Ranges([(each.version, each.first, each.last) for each in ranges])

    def index_of(self, address: Address) -> i64:
        """Its table's place in `rules.host` and in `names`, or NO_HOST."""
        at = self._ranges.find(address, 4 if is_ipv4(address) else 6)
        return NO_HOST if at < 0 else self._owners[at]

    def name_of(self, address: Address) -> str:
        """Empty if no table has it."""
        index = self.index_of(address)
        return "" if index == NO_HOST else self.names[index]

    def rules_of(self, address: Address) -> Rules:
        """Too slow for every packet, which `ByHost` is for."""
        index = self.index_of(address)
        return self.rules if index == NO_HOST else self.rules.for_host(self.rules.host[index])

    def networks_of(self, name: str) -> list[IPNetwork]:
        """Without the parts that narrower entries give to others. Empty if no table has that name."""
        index = self._places.get(name.lower(), NO_HOST)
        networks: list[IPNetwork] = []
        for each in host_ranges(self.rules.host):
            if each.host == index:
                family: Any = IPv4Address if each.version == 4 else IPv6Address
                networks += summarize_address_range(family(each.first), family(each.last))
        return networks


@final
class ByHost(Generic[Made]):
    """What a guard makes of one table, for each host.

    It is made when first needed, and hosts that change the table alike share it.
    """

    def __init__(self, hosts: Hosts, table: str, make: Callable[[Rules], Made]) -> None:
        self.default = make(hosts.rules)
        self.differs = any(host.changes(table) for host in hosts.rules.host)
        self._hosts = hosts
        self._table = table
        self._make = make
        self._made: list[Made | None] = [None] * len(hosts.names)
        self._by_changes: dict[Any, Made] = {frozenset(): self.default}

    def of(self, address: Address) -> Made:
        return self.at(self._hosts.index_of(address)) if self.differs else self.default

    def at(self, index: i64) -> Made:
        if index == NO_HOST:
            return self.default
        made = self._made[index]
        if made is None:
            rules = self._hosts.rules
            changes = frozenset(rules.host[index].changes(self._table).items())
            if changes not in self._by_changes:
                self._by_changes[changes] = self._make(rules.for_host(rules.host[index]))
            made = self._made[index] = self._by_changes[changes]
        return made
