"""A filter is a match and a limit. The fields of a match are BGP FlowSpec's, so an upstream can use them."""

from typing import Any, Final, Literal, NamedTuple

from inline.rules.filters import MAX_LIMIT, OTHER_PROTOCOLS, PROTOCOLS, TCP_FLAGS, FilterRules
from inline.rules.values import IPNetwork, merged, network_text

Range = tuple[int, int]  # the first value and the last
Ranges = tuple[Range, ...]  # in order, and apart; none at all matches every value
Origin = Literal["automatic", "manual", "static"]

# A filter that may be catching newcomers remembers each address and port that it drops, and takes the next
# packet from there for a retry. WireGuard's comes after 5 s, and some clients' after three times as long.
RETRY_SECONDS: Final = 16
SMALLEST_BURST: Final = 20
UNLIMITED: Final = MAX_LIMIT


class Match(NamedTuple):
    """A packet must fit every field that is set."""

    to: IPNetwork | None = None
    source: IPNetwork | None = None
    protocol: int | None = None
    ports: Ranges = ()
    source_ports: Ranges = ()
    length: Ranges = ()  # of the IP datagram, with its header
    flags_set: int = 0  # TCP flags that must be set
    flags_clear: int = 0
    icmp_types: tuple[int, ...] = ()
    fragments: bool | None = None

    def to_json(self) -> dict[str, Any]:
        """The fields that are set, as a `[[filter]]` table spells them."""
        names = {number: name for name, number in PROTOCOLS.items()}
        flags = [name for name, bit in TCP_FLAGS.items() if bit & self.flags_set]
        flags += [f"!{name}" for name, bit in TCP_FLAGS.items() if bit & self.flags_clear]
        fields: dict[str, Any] = {
            "to": None if self.to is None else network_text(self.to),
            "from": None if self.source is None else network_text(self.source),
            "protocol": None if self.protocol is None else names.get(self.protocol, self.protocol),
            "ports": _written(self.ports),
            "source_ports": _written(self.source_ports),
            "length": _written(self.length),
            "tcp_flags": flags,
            "icmp_types": list(self.icmp_types),
            "fragments": self.fragments,
        }
        return {name: value for name, value in fields.items() if value is not None and value != []}

    def text(self) -> str:
        """Such as "to 198.51.100.50, protocol udp, source ports 123 1900"."""
        return ", ".join(
            f"{name.replace('_', ' ')} {' '.join(map(str, value)) if isinstance(value, list) else value}"
            for name, value in self.to_json().items()
        ).lower()


class Spared(NamedTuple):
    """What an automatic filter does not meet, though it may fit the match."""

    senders: tuple[str, ...] = ()
    ports: tuple[tuple[str, int], ...] = ()  # each with its host, in the match's protocol; see `port_of`
    hosts: bool = False  # those of `policy.lenient_hosts`
    queries: tuple[int, ...] = ()  # the ports at which DNS queries are spared


class Shares(NamedTuple):
    """Makes a filter a ration, which meets answered flows too. All that passes is within its `retry_limit`.

    Its heavy groups share one limit.
    """

    limit: int
    flows: tuple[tuple[str, int], ...]  # each is a source network and port
    networks: tuple[str, ...]
    takes_retries: bool  # of those networks, and their open flows; otherwise only their first packets
    retries_by_address: bool  # whatever the source port


class Filter(NamedTuple):
    match: Match
    limit: int  # packets a second that still pass
    origin: Origin
    reason: str  # for an automatic one, the vector
    retry_limit: int = 0  # if set, `limit` is for flows' first packets, and this for retries and later ones
    spared: Spared = Spared()
    shares: Shares | None = None

    def burst(self, limit: int) -> int:
        """A second's worth at once would overflow the queue that an automatic limit is there to protect."""
        if self.shares is not None:  # each change of its limits lets a burst through
            return min(limit, max(limit // 30, SMALLEST_BURST // (2 if limit == self.retry_limit else 4)))
        return min(limit, max(limit // 10, SMALLEST_BURST)) if self.origin == "automatic" else limit

    def to_json(self) -> dict[str, Any]:
        return {**self.match.to_json(), "limit": self.limit, "origin": self.origin, "reason": self.reason}


def filter_of(table: FilterRules, origin: Origin) -> Filter:
    """Two tables that match the same packets give equal matches, however their values are ordered."""
    flags = set(table.tcp_flags)
    match = Match(
        to=table.to,
        source=table.source,
        protocol=PROTOCOLS["tcp"] if flags else table.protocol,
        ports=tuple(merged(table.ports)),
        source_ports=tuple(merged(table.source_ports)),
        length=tuple(merged(table.length)),
        flags_set=sum(bit for name, bit in TCP_FLAGS.items() if name in flags),
        flags_clear=sum(bit for name, bit in TCP_FLAGS.items() if f"!{name}" in flags),
        icmp_types=tuple(sorted(set(table.icmp_types))),
        fragments=table.fragments or None,
    )
    return Filter(match, table.limit, origin, table.reason)


def port_of(match: Match, protocol: int, port: int) -> int:
    """How `Spared.ports` names a service. Under a filter of the other protocols, each of those is a port."""
    return protocol if match.protocol == OTHER_PROTOCOLS else max(0, port)


def _written(ranges: Ranges) -> list[int | str]:
    return [first if first == last else f"{first}-{last}" for first, last in ranges]
