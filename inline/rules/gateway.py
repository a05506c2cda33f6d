"""The `[gateway]` and `[metrics]` tables."""

from ipaddress import IPv6Network
from pathlib import Path
from typing import Annotated, Any

from inline.rules.section import Section, key
from inline.rules.values import STRING, Endpoint, FilePath, Flag, Kind, Listen, Network, parse_network, whole
from inline.wire.nat64 import PREFIX_LENGTHS, WELL_KNOWN, Nat64


def _nat64_prefix(value: Any) -> IPv6Network:
    prefix = parse_network(value)
    if not isinstance(prefix, IPv6Network) or prefix.prefixlen not in PREFIX_LENGTHS:
        raise ValueError
    return prefix


Nat64Prefix = Annotated[IPv6Network, Kind("an IPv6 /32, /40, /48, /56, /64 or /96", _nat64_prefix, STRING)]


class GatewayRules(Section):
    servers: tuple[Network, ...] = key(
        (), "What is protected, behind this host or on it. `run` needs it, or `--server`."
    )
    nat64_prefixes: tuple[Nat64Prefix, ...] = key(
        (WELL_KNOWN,), "Where a translator puts IPv4 clients, so that each counts as its IPv4 address."
    )
    state_dir: FilePath = key(
        Path("/var/lib/inline"), "Holds the database, the control socket and the evidence.", restart=True
    )
    queue_length: Annotated[int, whole(1, 65536)] = key(
        8192, "Packets that may wait for a verdict in each queue.", restart=True
    )
    workers: Annotated[int, whole(1, 32)] = key(1, "Processes for each of DNS and TCP.", restart=True)
    fail_open: Flag = key(
        True, "Let packets pass unjudged when Inline is dead or overloaded; false drops them."
    )

    def nat64(self) -> Nat64:
        return Nat64(self.nat64_prefixes)


class MetricsRules(Section):
    listen: Listen = key(Endpoint("127.0.0.1", 9153), "Where Prometheus scrapes.", restart=True)
