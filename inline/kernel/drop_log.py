"""Copies of packets that the chains drop with no worker's help, for evidence.

The chains log a few of them to an NFLOG group. While nobody has bound the group, that copies nothing.
"""

import contextlib
import time

from inline.kernel import nflog
from inline.kernel.netlink import MESSAGE, attributes_of, parts

GROUP = 5501
COPIED_BYTES = 1500
LOG_DROP = f"-m limit --limit 1000/second --limit-burst 100 -j NFLOG --nflog-group {GROUP}"


class DropLog:
    def __init__(self) -> None:
        self._socket = nflog.bind(GROUP, COPIED_BYTES)

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> list[tuple[int, bytes]]:
        """One batch: the Unix time in nanoseconds, and the first bytes of each datagram."""
        batch = b""
        with contextlib.suppress(OSError):  # nothing is waiting, or some was lost
            batch = self._socket.recv(2 * nflog.BATCH_BYTES)
        packets = (attributes_of(body[4:]) for kind, body in parts(batch, MESSAGE) if kind == nflog.PACKET)
        return [(time.time_ns(), each[nflog.PAYLOAD]) for each in packets if nflog.PAYLOAD in each]

    def close(self) -> None:
        self._socket.close()
