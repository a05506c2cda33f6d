"""Asks conntrack by which address the world reaches a server that is behind DNAT."""

import ipaddress
import socket
import struct

from inline.kernel.netlink import ATTRIBUTE, MESSAGE, attribute, message, parts

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

NETLINK_NETFILTER = 12
CONNECTION, GET_CONNECTIONS, DUMP_REQUEST = 0x100, 0x101, 0x301
NESTED = 0x8000
ORIGINAL, REPLY, FILTER = 1, 2, 25  # the attributes of a connection
ADDRESSES = 1  # in a tuple
SOURCE, DESTINATION = {4: 1, 6: 3}, {4: 2, 6: 4}
ORIGINAL_FIELDS, REPLY_FIELDS, BY_SOURCE = 1, 2, 1  # in a filter
# Kernels before 5.8 ignore the filter, and a flood can make the table large.
MAX_BATCHES = 64


def public_address(server: IPAddress) -> IPAddress | None:
    """The address that clients called, in a connection which this server answers. None if there is none."""
    version = server.version
    family = socket.AF_INET if version == 4 else socket.AF_INET6
    request = struct.pack("=B3x", family) + attribute(
        REPLY | NESTED, attribute(ADDRESSES | NESTED, attribute(SOURCE[version], server.packed))
    )
    # Some kernels compare IPv6 addresses the wrong way round, so those are filtered here alone.
    if version == 4:
        fields = attribute(ORIGINAL_FIELDS, bytes(4)) + attribute(REPLY_FIELDS, struct.pack("=I", BY_SOURCE))
        request += attribute(FILTER | NESTED, fields)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as link:
        link.settimeout(1)
        link.send(message(GET_CONNECTIONS, DUMP_REQUEST, request))
        for _ in range(MAX_BATCHES):
            for kind, body in parts(link.recv(1 << 16), MESSAGE):
                if kind != CONNECTION:
                    return None
                connection = dict(parts(body[4:], ATTRIBUTE))
                if _addresses(connection[REPLY]).get(SOURCE[version]) == server.packed:
                    return ipaddress.ip_address(_addresses(connection[ORIGINAL])[DESTINATION[version]])
    return None


def _addresses(direction: bytes) -> dict[int, bytes]:
    return dict(parts(dict(parts(direction, ATTRIBUTE))[ADDRESSES], ATTRIBUTE))
