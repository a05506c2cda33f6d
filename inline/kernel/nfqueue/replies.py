"""Sends the replies that Inline makes itself. A verdict can change a packet, but not turn it round."""

import socket
from contextlib import suppress


class Replies:
    """Open it before giving up CAP_NET_RAW. A reply that cannot be sent leaves a plain drop."""

    def __init__(self) -> None:
        self.waiting: list[bytes] = []  # until the verdicts of their batch are in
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

    def close(self) -> None:
        for sender in self._sockets.values():
            sender.close()
