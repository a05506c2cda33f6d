"""Asks conntrack by which address the world reaches a server that is behind DNAT."""

import ipaddress
import socket
import struct
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from inline.kernel.conntrack_table import (
    ASSURED,
    GET,
    ORIGINAL_TUPLE,
    PROTOCOL_NUMBER,
    STATUS,
    TUPLE_PROTOCOL,
)
from inline.kernel.netlink import (
    DUMP,
    NESTED,
    Attributes,
    ask_netfilter,
    attribute,
    attributes_of,
    netfilter_message,
)

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

REPLY_TUPLE, FILTER = 2, 25
TUPLE_ADDRESSES = 1
SOURCE, DESTINATION = {4: 1, 6: 3}, {4: 2, 6: 4}
SOURCE_PORT, DESTINATION_PORT = 2, 3
ORIGINAL_FIELDS, REPLY_FIELDS, BY_SOURCE = 1, 2, 1  # in a filter
MAX_READ, ENOUGH, ENOUGH_IN_A_FLOOD = 5000, 25, 500


def public_address(server: IPAddress) -> IPAddress | None:
    """The address that most of the server's clients called. None if it has none. Raises OSError."""
    destination = DESTINATION[server.version]
    called = Counter(
        _address(flow[ORIGINAL_TUPLE], destination) for flow in islice(_answered(server), ENOUGH)
    )
    return max(called, key=called.__getitem__, default=None)


def public_endpoints(server: IPAddress, port: int, protocol: int) -> list[tuple[IPAddress, int]]:
    """Every address and port that leads to this one, as far as its present flows show. Raises OSError.

    The commonest comes first. A flood may call another address than real clients do, so they count first.
    """
    at_port = (flow for flow in _answered(server) if _port(flow[REPLY_TUPLE], SOURCE_PORT, protocol) == port)
    flows = list(islice(at_port, ENOUGH_IN_A_FLOOD))
    by_all = Counter(_called(flow, server, protocol) for flow in flows)
    real = (flow for flow in flows if int.from_bytes(flow[STATUS]) & ASSURED)
    by_real = Counter(_called(flow, server, protocol) for flow in real)
    return sorted(by_all, key=lambda each: (by_real[each], by_all[each]), reverse=True)


def _called(flow: Attributes, server: IPAddress, protocol: int) -> tuple[IPAddress, int]:
    ends = flow[ORIGINAL_TUPLE]
    return _address(ends, DESTINATION[server.version]), _port(ends, DESTINATION_PORT, protocol)


def _answered(server: IPAddress) -> Iterator[Attributes]:
    flows = (flow for _, flow in islice(ask_netfilter(_request(server)), MAX_READ))
    return (flow for flow in flows if _address(flow[REPLY_TUPLE], SOURCE[server.version]) == server)


def _request(server: IPAddress) -> bytes:
    """The filter only saves reading. An old kernel ignores it, and some invert it for IPv6."""
    if server.version == 6:
        return netfilter_message(GET, DUMP, socket.AF_INET6)
    reply = attribute(
        REPLY_TUPLE | NESTED, attribute(TUPLE_ADDRESSES | NESTED, attribute(SOURCE[4], server.packed))
    )
    fields = attribute(ORIGINAL_FIELDS, bytes(4)) + attribute(REPLY_FIELDS, struct.pack("=I", BY_SOURCE))
    return netfilter_message(GET, DUMP, socket.AF_INET, reply + attribute(FILTER | NESTED, fields))


def _address(ends: bytes, which: int) -> IPAddress:
    return ipaddress.ip_address(attributes_of(attributes_of(ends)[TUPLE_ADDRESSES])[which])


def _port(ends: bytes, which: int, protocol: int) -> int:
    """0 in a flow of another protocol."""
    fields = attributes_of(attributes_of(ends)[TUPLE_PROTOCOL])
    return int.from_bytes(fields[which]) if fields[PROTOCOL_NUMBER][0] == protocol else 0
