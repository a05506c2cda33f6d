"""Which packets the host's IPsec policies would encrypt. A packet socket would send them in the clear."""

import socket
import struct
import time
from contextlib import suppress
from ipaddress import ip_network

from inline.engine.address_set import AddressSet
from inline.kernel.netlink import DUMP, REQUEST, answers, attributes_of, message
from inline.rules.values import IPNetwork
from inline.wire.address import MAPPED, Address

NETLINK_XFRM, GET_POLICY = 6, 0x15
# Of xfrm_userpolicy_info: the destination, the source, their family and lengths, and the direction.
POLICY = struct.Struct("=16s16s8xHBB116xB7x")
OUTBOUND = 1
TEMPLATES, MARK, INTERFACE = 5, 21, 31
KEEP_SECONDS = 1


class Policies:
    def __init__(self) -> None:
        self._sources = self._destinations = AddressSet(())
        self._read_at = float("-inf")

    def cover(self, datagram: bytes) -> bool:
        """Errs towards yes: any policy's source goes with any policy's destination, on any port."""
        if time.monotonic() - self._read_at > KEEP_SECONDS:
            self._read_at = time.monotonic()
            with suppress(OSError):  # a kernel without IPsec
                ends = _encrypted()
                self._sources = AddressSet(source for source, _ in ends)
                self._destinations = AddressSet(destination for _, destination in ends)
        if not self._sources.ranges:
            return False
        version, (source, destination) = datagram[0] >> 4, _addresses(datagram)
        return self._sources.holds(source, version) and self._destinations.holds(destination, version)


def _encrypted() -> list[tuple[IPNetwork, IPNetwork]]:
    """A policy for a mark or an interface is left out: a packet that is sent by that interface meets it."""
    found = []
    for body in answers(message(GET_POLICY, REQUEST | DUMP, b""), NETLINK_XFRM):
        destination, source, family, destination_length, source_length, direction = POLICY.unpack_from(body)
        more, size = attributes_of(body[POLICY.size :]), 4 if family == socket.AF_INET else 16
        if direction == OUTBOUND and TEMPLATES in more and not more.keys() & {MARK, INTERFACE}:
            found.append(
                (
                    ip_network((source[:size], source_length), strict=False),
                    ip_network((destination[:size], destination_length), strict=False),
                )
            )
    return found


def _addresses(datagram: bytes) -> tuple[Address, Address]:
    if datagram[0] >> 4 == 4:
        source, destination = struct.unpack_from("!II", datagram, 12)
        return (0, MAPPED | source), (0, MAPPED | destination)
    return struct.unpack_from("!QQ", datagram, 8), struct.unpack_from("!QQ", datagram, 24)
