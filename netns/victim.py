"""A host that serves web, DNS and a game and asks for the time, and the measures of a flood at it."""

import itertools
import math
import re
import select
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from inline.lab import plan
from inline.lab.link import SO_RCVBUFFORCE, Flood
from netns.amplification import SHIPPED_RULES
from netns.lookups import look_up
from netns.probes import running
from netns.servers import start_bind
from netns.syn_flood import start_server, strangers, visit

SHIPPED = SHIPPED_RULES.read_text()
HELLO = b"honest"
HELLO_BYTES = len(HELLO) + 10
PATIENCE_SECONDS = 3
NTP_SERVER = plan.Pair("203.0.113.123", "2001:db8:123::123")


def roomy_socket(host, address, port):
    """A server's socket, with a buffer that a flood does not fill between two reads."""
    sock = host.listen(address, port, udp=True, timeout=0)
    sock.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 27)
    return sock


def honest_at(sock):
    """The honest datagrams among the next that are waiting, each with its sender."""
    arrived = []
    with suppress(BlockingIOError):
        for _ in range(2000):
            arrived.append(sock.recvfrom(2048))
    return [(datagram, peer) for datagram, peer in arrived if datagram.startswith(HELLO)]


class Echoes:
    """Datagrams to a server that answers only its own protocol, as a game does. Drive it with `running`.

    With `flows`, that many sockets join first and then take turns. Otherwise each datagram is a newcomer's,
    who sends it again after each `wait`, up to `tries` times in all. One is sent at `every` so many turns,
    `sources` yields an address and a port for each socket, and `via` is the address to call behind DNAT.
    With no `answerer`, a server must be running already.
    """

    def __init__(
        self,
        asker,
        answerer,
        address,
        port,
        *,
        flows=0,
        tries=1,
        wait=0.5,
        every=1,
        sources=None,
        via="",
        size=HELLO_BYTES,
    ):
        self.tried = 0
        self._answered = set()
        self._sockets = ExitStack()
        self._server = answerer and self._sockets.enter_context(roomy_socket(answerer, address, port))
        self._asker, self._target = asker, (via or address, port)
        self._sources = sources or itertools.repeat(("::" if ":" in address else "0.0.0.0", 0))
        self._poll, self._by_descriptor = select.epoll(), {}
        self._sockets.callback(self._poll.close)
        self._turns = itertools.cycle(range(every))
        self._tries, self._wait, self._size, self._retries = tries, wait, size, []
        self._flows = itertools.cycle([self._open() for _ in range(flows)]) if flows else None
        for _ in range(flows * every):
            self.ask()
        assert self.served() == flows
        self.tried, self._answered = 0, set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.close()

    def ask(self):
        if next(self._turns) == 0:
            self._send(next(self._flows) if self._flows else self._open(), self.tried, self._tries)
            self.tried += 1

    def listen(self):
        for datagram, peer in honest_at(self._server) if self._server else ():
            self._server.sendto(datagram, peer)
        for descriptor, _ in self._poll.poll(0):
            with suppress(OSError, ValueError):  # a forged answer
                self._answered.add(int(self._by_descriptor[descriptor].recv(HELLO_BYTES)[len(HELLO) :]))
        while self._retries and self._retries[0][0] <= time.monotonic():
            _, sock, number, tries = self._retries.pop(0)
            if number not in self._answered:
                self._send(sock, number, tries)

    def served(self):
        """Call once it is no longer being driven."""
        deadline = time.monotonic() + PATIENCE_SECONDS + self._wait
        while len(self._answered) < self.tried and time.monotonic() < deadline:
            self.listen()
            time.sleep(0.002)
        return len(self._answered)

    def served_among(self, numbers):
        return len(self._answered.intersection(numbers))

    def _open(self):
        sock = self._sockets.enter_context(self._asker.listen(*next(self._sources), udp=True, timeout=0))
        sock.connect(self._target)
        self._by_descriptor[sock.fileno()] = sock
        self._poll.register(sock, select.EPOLLIN)
        return sock

    def _send(self, sock, number, tries):
        with suppress(OSError):
            sock.send((b"%s%010d" % (HELLO, number)).ljust(self._size))
        if tries > 1:
            self._retries.append((time.monotonic() + self._wait, sock, number, tries - 1))


def start_servers(lab):
    start_server(lab.server, cookies=True)
    start_bind(lab.server)


class Honest:
    """Web and DNS clients, players who have already joined, and the host's own NTP lookups."""

    def __init__(self, lab, version, game_port):
        self._lab, self._version = lab, version
        self._players = Echoes(lab.client, lab.server, plan.SERVER.of(version), game_port, flows=20, every=4)
        self._ntp = Echoes(lab.server, lab.client, NTP_SERVER.of(version), 123, every=20)

    def run(self, seconds):
        """How many of each kind were served, and how many were tried."""
        client, version, count = self._lab.client, self._version, round(10 * seconds)
        question = strangers(count, version), "www.example.test", "A", plan.SERVER.of(version)
        with self._players as players, self._ntp as ntp:
            with running(players, ntp), ThreadPoolExecutor() as threads:
                web = threads.submit(visit, client, strangers(count, version), over=seconds)
                served = {"dns": look_up(client, *question, rate=10), "web": len(web.result().served)}
            served |= {"game": players.served(), "ntp": ntp.served()}
        return Counter(served), Counter(web=count, dns=count, game=players.tried, ntp=ntp.tried)


class Reading(NamedTuple):
    at: float  # in seconds since 1970
    offered: int  # packets that have come to the gateway
    passed: int  # and from it to the server, honest ones included


def read_links(lab, near="wan", far="lan"):
    links = dict(re.findall(r"(\w+):(.*)", lab.gateway.read("/proc/net/dev")))
    return Reading(time.time(), int(links[near].split()[1]), int(links[far].split()[9]))


class Course:
    """How much of a flood has passed. Time is reckoned from its packets, so a slow sender skews nothing."""

    def __init__(self, lab, rate, links=()):
        self.readings = [read_links(lab, *links)]
        self._rate = rate

    def began(self):
        """The sender may fall behind its rate, but is never ahead, so the earliest estimate is the best."""
        sent = ((each.at, each.offered - self.readings[0].offered) for each in self.readings)
        return min(at - count / self._rate for at, count in sent if count > self._rate / 20)

    def stopped(self, start, end=math.inf):
        """The share that was stopped between two times."""
        first, last = self._at(start), self._at(end)
        return 1 - (last.passed - first.passed) / max(1, last.offered - first.offered)

    def filtered_after(self):
        """The seconds' worth of the flood that had passed when nine tenths were first being stopped."""
        times = (tenth / 10 for tenth in range(100))
        start = next((each for each in times if self.stopped(each, each + 0.3) > 0.9), math.inf)
        return (self._at(start + 0.3).passed - self.readings[0].passed) / self._rate

    def _at(self, seconds):
        offered = self.readings[0].offered + seconds * self._rate
        return next((each for each in self.readings if each.offered >= offered), self.readings[-1])


@contextmanager
def flooding(lab, packets, rate, seconds, *, is_outgoing=False):
    """Yields the flood's course. Leaving the block waits for the flood to end."""

    def follow():
        while flood.running:
            course.readings.append(read_links(lab, *links))
            time.sleep(0.02)

    sender, links = (lab.server, ("lan", "wan")) if is_outgoing else (lab.client, ())
    course = Course(lab, rate, links)
    with ThreadPoolExecutor() as threads, Flood(sender, packets, rate=rate, seconds=seconds) as flood:
        following = threads.submit(follow)
        yield course
        following.result()


def transfer(sender, receiver, address, seconds):
    """Send on one connection as fast as it will go. Returns the bytes a second that arrived."""

    def receive():
        buffer, total = bytearray(1 << 20), 0
        with listener.accept()[0] as accepted:
            while count := accepted.recv_into(buffer):
                total += count
        return total

    with receiver.listen(address, 5001) as listener, ThreadPoolExecutor() as threads:
        received, block, began = threads.submit(receive), bytes(1 << 20), time.monotonic()
        with sender.connect(address, 5001) as connection:
            while time.monotonic() < began + seconds:
                connection.sendall(block)
        return received.result() / (time.monotonic() - began)
