"""Sends the replies that Inline makes itself. A verdict can change a packet, but not turn it round."""

import socket
import time
from contextlib import suppress

from inline.kernel import ipsec
from inline.kernel.nfqueue.mmsg import RawSender
from inline.units import SECOND

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
ETHER_TYPES = {4: 0x0800, 6: 0x86DD}
RETRY_NS = 10 * SECOND


class Replies:
    """Open it before giving up CAP_NET_RAW. A reply that cannot be sent leaves a plain drop."""

    def __init__(self, most: int) -> None:
        self.waiting: list[bytes] = []  # until the verdicts of their batch are in
        self.refused_until = 0  # one of those could not be sent, as where the firewall's OUTPUT drops all
        # These go back the way that their packet came: by its interface, to its sender's hardware address.
        # Conntrack knows no flow for them, so a firewall's OUTPUT chain would take them for invalid.
        self.returning: list[tuple[bytes, int, bytes]] = []
        self._ipsec = ipsec.Policies()
        self._interfaces: dict[int, str] = {}
        self._link: socket.socket | None = None
        with suppress(OSError):
            self._link = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, 0)
        self._senders: dict[int, RawSender] = {}
        for version, family in FAMILIES.items():
            with suppress(OSError):
                self._senders[version] = RawSender(family, most)

    def send(self) -> None:
        for version in FAMILIES:
            datagrams = [each for each in self.waiting if each[0] >> 4 == version]
            sender = self._senders.get(version)
            if datagrams and not (sender and sender.send(datagrams)):
                self.refused_until = time.monotonic_ns() + RETRY_NS
        self.waiting.clear()
        for datagram, index, hardware in self.returning:
            if self._link and index and not self._ipsec.cover(datagram):
                self._send_back(self._link, datagram, index, hardware)
        self.returning.clear()

    def _send_back(self, link: socket.socket, datagram: bytes, index: int, hardware: bytes) -> None:
        try:
            if index not in self._interfaces:
                self._interfaces[index] = socket.if_indextoname(index)
            link.sendto(datagram, (self._interfaces[index], ETHER_TYPES[datagram[0] >> 4], 0, 0, hardware))
        except OSError:
            self._interfaces.clear()  # one may have been renamed

    def close(self) -> None:
        for sender in filter(None, [self._link, *(each.socket for each in self._senders.values())]):
            sender.close()
