"""Taking the access log of an nginx on another host, one line to a UDP datagram.

A line can have a client banned, and the source of a datagram can be forged. So a line must both come from a
trusted proxy and carry the tag, which the operator makes a secret that only nginx and Inline know.
"""

import hmac
import socket
import struct
from collections import Counter
from contextlib import ExitStack, suppress

from inline.decisions.prefix import Prefix, PrefixSet
from inline.rules.http_values import Syslog

BUFFER_BYTES = 8 << 20
MAX_DATAGRAM = 1 << 16
DATAGRAMS_IN_A_READ = 1000
SO_RCVBUFFORCE = 33
SO_MEMINFO = 55
MEMINFO = struct.Struct("I28xI")  # the bytes that are waiting, and the datagrams that found no room


class SyslogReceiver:
    """Used as a `LogFollower` is. It counts into `counts` the lines that are refused or lost."""

    def __init__(self, source: Syslog, proxies: PrefixSet, counts: Counter[str]) -> None:
        self.proxies = proxies
        self.tag = source.tag.encode()
        self.problem: str | None = None
        self.backlog = 0
        self._server = source.server
        self._counts = counts
        self._dropped = 0
        self._socket = self._bind()

    def read(self, now: float) -> bytes:
        self._socket = self._socket or self._bind()
        if not self._socket:
            return b""
        lines = []
        with suppress(BlockingIOError):
            for _ in range(DATAGRAMS_IN_A_READ):
                datagram, sender = self._socket.recvfrom(MAX_DATAGRAM)
                if self._is_genuine(datagram, sender[0]):
                    lines.append(datagram.replace(b"\n", b" ").replace(b"\r", b" ") + b"\n")
                else:
                    self._counts["refused_lines"] += 1
        self.backlog, dropped = MEMINFO.unpack(
            self._socket.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, MEMINFO.size)
        )
        self._counts["lost_syslog_lines"] += (dropped - self._dropped) % (1 << 32)
        self._dropped = dropped
        return b"".join(lines)

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def _is_genuine(self, datagram: bytes, sender: str) -> bool:
        # "<190>Mar  5 10:00:01 edge1 TAG: line". HAProxy puts its process id after the tag.
        tag = datagram.partition(b": ")[0].rpartition(b" ")[2].partition(b"[")[0]
        has_tag = not self.tag or hmac.compare_digest(tag, self.tag)
        return has_tag and self.proxies.covers(Prefix.parse(sender.partition("%")[0]))

    def _bind(self) -> socket.socket | None:
        family = socket.AF_INET6 if ":" in self._server.host else socket.AF_INET
        try:
            with ExitStack() as on_failure:
                bound = on_failure.enter_context(
                    socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
                )
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
                with suppress(PermissionError):  # past net.core.rmem_max
                    bound.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, BUFFER_BYTES)
                bound.bind(self._server)
                on_failure.pop_all()
        except OSError as error:
            self.problem = error.strerror
            return None
        self.problem = None
        return bound
