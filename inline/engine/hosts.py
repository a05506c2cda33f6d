"""From an address to its `[[host]]`, and from a host's name to its networks."""

from collections.abc import Callable
from typing import Any, Final, Generic, TypeVar, final

from librt.vecs import vec
from mypy_extensions import i64

from inline.engine.address_set import Ranges
from inline.rules import Rules
from inline.rules.host import host_spans
from inline.rules.spans import bounds_of, networks_in
from inline.rules.values import IPNetwork
from inline.wire.address import Address, address_of, full_length, ip_of, is_ipv4

NO_HOST: Final = -1
Made = TypeVar("Made")


@final
class Hosts:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.names = [host.name for host in rules.host]
        self.labels = [name.lower().encode() for name in self.names]
        self.spans = host_spans(rules.host)
        self._places = {name.lower(): index for index, name in enumerate(self.names)}
        self._owners = vec[i64]([host for _, host in self.spans])
        self._search = Ranges([bounds_of(span) for span, _ in self.spans])

    def index_of(self, address: Address) -> i64:
        """Its table's place in `rules.host` and in `names`, or NO_HOST."""
        at = self._search.find(address, 4 if is_ipv4(address) else 6)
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
        return list(networks_in([span for span, host in self.spans if host == index]))

    def own_length(self, address: Address) -> i64:
        """Of the widest network around the address that is all its host's; -1 if it has no host."""
        at = self._search.find(address, 4 if is_ipv4(address) else 6)
        if at < 0:
            return -1
        # Its prefix must tell the address from both of the range's neighbours.
        _, first, last = bounds_of(self.spans[at][0])
        bits = int(full_length(address))
        number, top = int(ip_of(address)), 1 << bits
        nearest = min((top + number) ^ (top + first - 1), (top + number) ^ (top + last + 1))
        return bits + 1 - nearest.bit_length()

    def index_holding(self, address: Address, length: i64) -> i64:
        """The host that has all of this network, or NO_HOST."""
        return self.index_of(address) if 0 <= self.own_length(address) <= length else NO_HOST


@final
class ByHost(Generic[Made]):
    """What is made of the rules for each host, by whoever reads these tables.

    It is made when first needed, and hosts that change the tables alike share it.
    """

    def __init__(
        self,
        hosts: Hosts,
        tables: tuple[str, ...],
        make: Callable[[Rules], Made],
        default: Made | None = None,
    ) -> None:
        self.hosts = hosts
        self.default = make(hosts.rules.but(host=())) if default is None else default
        self.differs = any(len(host.changes(name)) > 0 for host in hosts.rules.host for name in tables)
        self._tables = tables
        self._make = make
        self._made: list[Made | None] = [None] * len(hosts.names)
        self._by_changes: dict[Any, Made] = {frozenset(): self.default}

    def of(self, address: Address) -> Made:
        return self.at(self.hosts.index_of(address)) if self.differs else self.default

    def of_network(self, network: IPNetwork) -> Made:
        """A network that is not all one host's has the default."""
        if not self.differs:
            return self.default
        return self.at(self.hosts.index_holding(address_of(network.network_address), network.prefixlen))

    def at(self, index: i64) -> Made:
        if index == NO_HOST:
            return self.default
        made = self._made[index]
        if made is None:
            rules, tables = self.hosts.rules, self._tables
            host = rules.host[index]
            changes = frozenset([(name, each) for name in tables for each in host.changes(name).items()])
            if changes not in self._by_changes:
                self._by_changes[changes] = self._make(rules.for_host(host, tables))
            made = self._made[index] = self._by_changes[changes]
        return made

    def label_at(self, index: i64) -> bytes:
        """What keeps the counts of a host that differs apart from all others'. Empty for any other."""
        return b"" if self.at(index) is self.default else self.hosts.labels[index]

    def exceptions(self) -> list[IPNetwork]:
        """The networks of the hosts for which it is not the default."""
        return list(networks_in([span for span, host in self.hosts.spans if self.at(host) != self.default]))


def blocks_only_report(hosts: Hosts) -> ByHost[bool]:
    return ByHost(hosts, ("decisions",), lambda rules: rules.only_reports(rules.decisions))
