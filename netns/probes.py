"""Traffic that runs through the gateway for a whole drill, and remembers what happened to it."""

import contextlib
import hashlib
import select
import socket
import threading
import time
from random import Random

import dns.message

from inline.lab import plan
from inline.lab.link import SO_RCVBUFFORCE

PERIOD = 0.005
LONGEST_SECONDS = 300  # DNS has 65,536 message ids, and each is used once


class Lookups:
    """A query every 5 ms from one address, never repeated."""

    def __init__(self, lab, source, names):
        self.socket = lab.client.connect(plan.SERVER.v4, 53, source=source, udp=True, timeout=0)
        # The answers that a hung worker held come all at once, and the usual buffer holds only 256.
        self.socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 22)
        self.asked = []
        self.answered = {}
        self._queries = [dns.message.make_query(name, "A", flags=0).to_wire()[2:] for name in names]

    def ask(self):
        number = len(self.asked)
        self.asked.append(time.monotonic())
        with contextlib.suppress(OSError):
            self.socket.send(number.to_bytes(2) + self._queries[number % len(self._queries)])

    def listen(self):
        with contextlib.suppress(OSError):
            while True:
                self.answered[int.from_bytes(self.socket.recv(4096)[:2])] = time.monotonic()

    def outcomes(self, start, end):
        """Whether each query of that time was answered."""
        return [number in self.answered for number, at in enumerate(list(self.asked)) if start <= at < end]


class Transfer:
    """One connection on which the server sends 3 MB a second until it is told to finish."""

    def __init__(self, lab, port=80):
        with lab.server.listen(plan.SERVER.v4, port) as listener:
            self.socket = lab.client.connect(plan.SERVER.v4, port, source="198.18.2.2")
            self._server = listener.accept()[0]
        self.socket.setblocking(False)
        self._server.setblocking(False)
        self.arrivals = []
        self.is_closed = False
        self._random = Random(0)
        self._sent, self._received = hashlib.sha256(), hashlib.sha256()

    def ask(self):
        with contextlib.suppress(BlockingIOError):
            block = self._random.randbytes(15_000)
            self._sent.update(block[: self._server.send(block)])

    def listen(self):
        with contextlib.suppress(BlockingIOError):
            while block := self.socket.recv(1 << 20):
                self._received.update(block)
                self.arrivals.append(time.monotonic())
            self.is_closed = True

    def completes(self):
        """Close the server's end. True if every byte, and then the FIN, reaches the client."""
        self._server.close()
        while not self.is_closed and select.select([self.socket], [], [], 20)[0]:
            self.listen()
        return self.is_closed and self._received.digest() == self._sent.digest()


@contextlib.contextmanager
def running(*witnesses):
    """Drive them all from one thread."""
    done = threading.Event()

    def drive():
        deadline = time.monotonic() + LONGEST_SECONDS
        due = time.monotonic()
        while not done.wait(max(0, due - time.monotonic())) and due < deadline:
            due = max(due + PERIOD, time.monotonic())
            for witness in witnesses:
                witness.listen()
                witness.ask()

    thread = threading.Thread(target=drive)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
