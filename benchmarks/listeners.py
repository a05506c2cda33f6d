"""The programs that can sit on a queue. Each binds when it is made, and reads nothing until `drain`."""

import ctypes
import itertools
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from netfilterqueue import NetfilterQueue
from scapy.layers import dns  # noqa: F401  (so that Scapy dissects DNS)
from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6

from inline.kernel.nfqueue.binding import Limit
from inline.kernel.nfqueue.queue import Queue

LENGTH = 65536


@cache
def native():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("yardsticks.c"), f"{folder}/yardsticks.so"
        libraries = ["-lnetfilter_queue", "-lnfnetlink"]
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built, *libraries], check=True)
        library = ctypes.CDLL(built)
    library.listen_on.restype = ctypes.c_void_p
    return library


class Yardstick:
    """`accepts` has a byte for each packet, so that it pays for the same forwarding as Inline."""

    loop = "drain_singly"

    def __init__(self, number, whole, accepts):
        self._accepts = accepts
        listener = native().listen_on(number, LENGTH, whole, accepts, ctypes.c_long(len(accepts)))
        if not listener:
            raise RuntimeError(f"cannot bind queue {number}")
        self._listener = ctypes.c_void_p(listener)

    def drain(self):
        return getattr(native(), self.loop)(self._listener)

    def close(self):
        native().stop(self._listener)


class Floor(Yardstick):
    loop = "drain_in_batches"


class ScapyCallback:
    def __init__(self, number, whole, accepts):
        self._accepts, self._seen = itertools.cycle(accepts), 0
        self._queue = NetfilterQueue()
        self._queue.bind(number, self._answer, LENGTH, range=3900)

    def _answer(self, packet):
        data = packet.get_payload()
        (IP if data[0] >> 4 == 4 else IPv6)(data)
        self._seen += 1
        (packet.accept if next(self._accepts) else packet.drop)()

    def drain(self):
        self._queue.run(block=False)
        return self._seen

    def close(self):
        self._queue.unbind()


class InlineLoop:
    def __init__(self, number, whole, engine):
        self._queue, self._engine = (
            Queue([number], Limit(LENGTH, fail_open=True), whole_datagrams=whole),
            engine,
        )

    def drain(self):
        while self._queue.drain(self._engine):
            pass
        return self._queue.received

    def close(self):
        self._queue.close()
