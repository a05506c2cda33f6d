"""Sends the replies that Inline makes itself. A verdict can change a packet, but not turn it round."""

import socket
from contextlib import suppress

ETHER_TYPES = {4: 0x0800, 6: 0x86DD}


class Replies:
    """Open it before giving up CAP_NET_RAW. A reply that cannot be sent leaves a plain drop."""

    def __init__(self) -> None:
        self.waiting: list[bytes] = []  # until the verdicts of their batch are in
        # These go back the way that their packet came: by its interface, to its sender's hardware address.
        # Conntrack knows no flow for them, so a firewall's OUTPUT chain would take them for invalid.
        self.returning: list[tuple[bytes, int, bytes]] = []
        self._interfaces: dict[int, str] = {}
        self._link: socket.socket | None = None
        with suppress(OSError):
            self._link = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, 0)
        self._sockets: dict[int, socket.socket] = {}
        for version, family in ((4, socket.AF_INET), (6, socket.AF_INET6)):
            with suppress(OSError):
                self._sockets[version] = socket.socket(
                    family, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_RAW
                )

    def send(self) -> None:
        for datagram in self.waiting:
            version = datagram[0] >> 4
            if sender := self._sockets.get(version):
                client = datagram[16:20] if version == 4 else datagram[24:40]
                with suppress(OSError):
                    sender.sendto(datagram, (socket.inet_ntop(sender.family, client), 0))
        self.waiting.clear()
        for datagram, index, hardware in self.returning:
            if self._link and index:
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
        for sender in filter(None, [self._link, *self._sockets.values()]):
            sender.close()
