"""Asks conntrack by which address the world reaches a server that is behind DNAT."""

import ipaddress
import socket
import struct
from collections import Counter
from itertools import islice

from inline.kernel.conntrack_table import GET, ORIGINAL_TUPLE
from inline.kernel.netlink import DUMP, NESTED, ask_netfilter, attribute, attributes_of, netfilter_message

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

REPLY_TUPLE, FILTER = 2, 25
TUPLE_ADDRESSES = 1
SOURCE, DESTINATION = {4: 1, 6: 3}, {4: 2, 6: 4}
ORIGINAL_FIELDS, REPLY_FIELDS, BY_SOURCE = 1, 2, 1  # in a filter
MAX_READ, ENOUGH = 5000, 25


def public_address(server: IPAddress) -> IPAddress | None:
    """The address that most of the server's clients called. None if it has none. Raises OSError."""
    version = server.version
    flows = (flow for _, flow in islice(ask_netfilter(_request(server)), MAX_READ))
    answered = (flow for flow in flows if _address(flow[REPLY_TUPLE], SOURCE[version]) == server)
    called = Counter(
        _address(flow[ORIGINAL_TUPLE], DESTINATION[version]) for flow in islice(answered, ENOUGH)
    )
    return max(called, key=called.__getitem__, default=None)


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
