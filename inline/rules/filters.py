"""The `[[filter]]` tables. `inline filters add` and its store are checked by the same model."""

import re
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator

from inline.rules.section import Section, key
from inline.rules.values import Flag, Kind, Network, Text, whole

PROTOCOLS = {"icmp": 1, "tcp": 6, "udp": 17, "gre": 47, "esp": 50, "ah": 51, "icmpv6": 58, "sctp": 132}
# Every protocol but the common ones.
OTHER_PROTOCOLS = PROTOCOLS["other"] = 256
COMMON_PROTOCOLS = tuple(PROTOCOLS[name] for name in ("tcp", "udp", "icmp", "icmpv6"))
TCP_FLAGS = {"fin": 1, "syn": 2, "rst": 4, "psh": 8, "ack": 16, "urg": 32, "ece": 64, "cwr": 128}

MAX_FILTERS = 256  # static ones, and as many manual ones; a packet may meet them all, one after another
MAX_VALUES = 32
MAX_LIMIT = 1_000_000
MAX_REASON = 200
# The keys that read a transport header, and the protocols that have it.
HEADER_KEYS = {
    "ports": ("tcp", "udp"),
    "source_ports": ("tcp", "udp"),
    "tcp_flags": ("tcp",),
    "icmp_types": ("icmp", "icmpv6"),
}
LISTS = (*HEADER_KEYS, "length")
SPAN = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", re.ASCII)


class Span(NamedTuple):
    first: int
    last: int

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


def parse_span(value: Any) -> Span:
    if not (found := SPAN.fullmatch(str(value))):
        raise ValueError
    span = Span(int(found[1]), int(found[2] or found[1]))
    if not span.first <= span.last <= 65535:
        raise ValueError("the lower number comes first" if span.first > span.last else "")
    return span


def _byte(value: Any) -> int:
    first, last = parse_span(value)
    if not first == last <= 255:
        raise ValueError
    return first


def _protocol(value: Any) -> int:
    # To iptables, 0 means every protocol.
    if not (number := PROTOCOLS.get(str(value).strip().lower()) or _byte(value)):
        raise ValueError("leave it out to match every protocol")
    return number


def _tcp_flag(value: Any) -> str:
    flag = str(value).strip().lower()
    if flag.removeprefix("!") not in TCP_FLAGS:
        raise ValueError
    return flag


EITHER = {"type": ["integer", "string"]}
Spans = tuple[Annotated[Span, Kind('0 to 65535, or a range such as "1024-2047"', parse_span, EITHER)], ...]
Protocol = Annotated[int, Kind(f"{', '.join(PROTOCOLS)}, or a number from 1 to 255", _protocol, EITHER)]
IcmpType = Annotated[int, Kind("a number from 0 to 255", _byte, EITHER)]
TcpFlag = Annotated[
    str, Kind(f'one of {", ".join(TCP_FLAGS)}; after "!" it must be clear', _tcp_flag, {"type": "string"})
]


class FilterRules(Section):
    to: Network | None = key(None, "The destination. Without `to` and `from`, every protected server.")
    source: Network | None = Field(None, alias="from", description="The source.")
    protocol: Protocol | None = key(None, "The IP protocol. Ports without one match both TCP and UDP.")
    ports: Spans = key((), "Destination ports.")
    source_ports: Spans = key((), "Source ports.")
    length: Spans = key((), "Bytes in the IP datagram, with its header.")
    tcp_flags: tuple[TcpFlag, ...] = key((), 'Flags that must all hold, such as `["syn", "!ack"]`.')
    icmp_types: tuple[IcmpType, ...] = key((), "ICMP or ICMPv6 types, such as 8 or 128 for a ping.")
    fragments: Flag | None = key(None, "True matches only fragments, before they are reassembled.")
    limit: Annotated[int, whole(0, MAX_LIMIT)] = key(0, "Packets a second that still pass.")
    reason: Text = key("", "Shown by `inline filters list` and `inline why`.")

    @model_validator(mode="before")
    @classmethod
    def _one_value_is_a_list(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        return {
            name: [value] if name.replace("-", "_") in LISTS and isinstance(value, int | str) else value
            for name, value in table.items()
        }

    @model_validator(mode="after")
    def _can_match(self) -> Self:
        if fault := self._fault_in_size() or self._fault_in_family() or self._fault_in_headers():
            raise ValueError(fault)
        return self

    def _fault_in_size(self) -> str | None:
        fields = (self.to, self.source, self.protocol, self.fragments, *(getattr(self, n) for n in LISTS))
        if not any(fields):
            return "would match every packet; give at least to, from, protocol, ports or source_ports"
        for name in LISTS:
            if len(getattr(self, name)) > MAX_VALUES:
                return f"has over {MAX_VALUES} values in {name}; use ranges, or a second filter"
            if name in self.model_fields_set and not getattr(self, name):
                return f"has an empty list in {name}; leave the key out to match every value"
        return f"has a reason of over {MAX_REASON} characters" if len(self.reason) > MAX_REASON else None

    def _fault_in_family(self) -> str | None:
        versions = {network.version for network in (self.to, self.source) if network}
        if len(versions) > 1:
            return "has to and from in different address families, so no packet could match"
        if versions == {4} and self.protocol == PROTOCOLS["icmpv6"]:
            return 'has protocol = "icmpv6" with an IPv4 address; write "icmp"'
        if versions == {6} and self.protocol == PROTOCOLS["icmp"]:
            return 'has protocol = "icmp" with an IPv6 address; write "icmpv6"'
        return None

    def _fault_in_headers(self) -> str | None:
        for name, protocols in HEADER_KEYS.items():
            if not getattr(self, name):
                continue
            if self.fragments:
                return f"has both fragments and {name}, which only the first fragment of a datagram holds"
            is_implied = self.protocol is None and "tcp" in protocols
            if not is_implied and self.protocol not in map(PROTOCOLS.get, protocols):
                return f"has {name}, so its protocol must be {' or '.join(protocols)}"
        for flag in self.tcp_flags:
            if f"!{flag}" in self.tcp_flags:
                return f"has both {flag} and !{flag} in tcp_flags, so no packet could match"
        return None


def filter_instead_of_block(network: object) -> str:
    return (
        "a block changes nothing for a protected server: it neither stops traffic to it nor silences it."
        f" To drop what comes to it, run `inline filters add --to {network}`, with --protocol and --port to"
        f" narrow that; to drop what it sends, run `inline filters add --from {network}`"
    )
