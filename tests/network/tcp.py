"""TCP servers, and clients that open connections to them from behind various middleboxes."""

import struct
from collections import OrderedDict

from inline.engine.outcome import ACCEPT, ACCEPTED
from inline.engine.tcp.reasons import ABANDONED, SYN_CHALLENGE
from inline.units import SECOND
from inline.wire.packet import ACK, RST, SYN
from tests.network.network import tcp
from tests.network.pf import Pf

MIDDLEBOXES = ("no middlebox", "pf", "a firewall that lets no reset out", "a NAT with 16 addresses")
REPEATS = (1, 1, 1, 1, 2, 4)  # Linux's waits between SYNs
HALF_OPEN_SECONDS = 60
LAST_REPEAT = 12  # in seconds from the start; a network runs on for as long as anything is due
ROUND_TRIP = 0.04


def _numbers(packet):
    """A segment's sequence number, acknowledgement and flags."""
    return struct.unpack_from("!IIxB", packet, 24 if packet[0] >> 4 == 4 else 44)


class Server:
    """With no `backlog` it has cookies, and answers every SYN."""

    def __init__(self, network, end, *, backlog=None, is_one_way=False):
        self.end = end
        self._network = network
        self._backlog = backlog
        self._is_one_way = is_one_way
        self._half_open = OrderedDict()

    def call(self, client, sequence):
        """What comes back for a SYN, from the server or from the gateway, if anything does."""
        network = self._network
        outcome = network.judge(tcp(client, self.end, SYN, sequence))
        if outcome is SYN_CHALLENGE.dropped:
            return network.gateway.engine.reply()
        if outcome.verdict != ACCEPT or not self._has_room(client):
            return None
        answer = tcp(self.end, client, SYN | ACK, 7 * sequence, sequence + 1)
        if client in self._half_open and network.seconds < LAST_REPEAT:
            network.after(1, self._repeat, client, answer)
        return answer if self._sends(client, answer) else None

    def finish(self, client, sequence):
        """Whether the handshake's last ACK arrives."""
        arrives = self._network.passes(tcp(client, self.end, ACK, sequence + 1, 7 * sequence + 1))
        if arrives:
            self._half_open.pop(client, None)
        return arrives

    def _repeat(self, client, answer):
        if client in self._half_open:
            self._sends(client, answer)

    def _sends(self, client, answer):
        outcome = ACCEPTED if self._is_one_way else self._network.judge(answer)
        if outcome is ABANDONED.dropped:
            self._half_open.pop(client, None)
        return outcome.verdict == ACCEPT

    def _has_room(self, client):
        now, held = self._network.seconds, self._half_open
        while held and next(iter(held.values())) < now - HALF_OPEN_SECONDS:
            held.popitem(last=False)
        if self._backlog is not None and len(held) < self._backlog:
            held.setdefault(client, now)
        return self._backlog is None or client in held


class Call:
    """One connection of a Linux client. It is served once the server has its last ACK."""

    def __init__(self, network, name, server, middlebox, random, number):
        self._network, self._name, self._server, self._middlebox = network, name, server, middlebox
        self._number, self._port = number, random.randrange(1024, 65536)
        self._sequence = random.randrange(2**32)
        self._pf = Pf() if middlebox == "pf" else None
        self._end = network.client(number), self._port
        self._is_answered = False

    def send_syn(self, waits):
        if self._is_answered:
            return
        is_sent = self._passes_out(tcp(self._end, self._server.end, SYN, self._sequence))
        if is_sent and (answer := self._server.call(self._end, self._sequence)):
            self._network.after(ROUND_TRIP, self._receive, answer)
        if waits:
            self._network.after(waits[0], self.send_syn, waits[1:])

    def _receive(self, answer):
        if self._pf:
            onward, back = self._pf.from_outside(answer, round(self._network.seconds * SECOND))
            for reset in back:
                self._network.judge(reset)
            if not onward:
                return
        _, acknowledged, _ = _numbers(answer)
        if self._is_answered:
            return
        if acknowledged == (self._sequence + 1) % 2**32:
            self._is_answered = True
            self._finish(REPEATS)
            return
        reset = tcp(self._end, self._server.end, RST, acknowledged)
        if "no reset" not in self._middlebox and self._passes_out(reset):
            self._network.judge(reset)
            if "NAT" in self._middlebox:  # the reset ends its entry, and the next SYN gets another address
                self._number = self._number // 16 * 16 + (self._number + 5) % 16
                self._end = self._network.client(self._number), self._port
        self._network.after(0, self.send_syn, ())

    def _finish(self, waits):
        if self._server.finish(self._end, self._sequence):
            self._network.served[self._name] += 1
        elif waits:
            self._network.after(waits[0], self._finish, waits[1:])

    def _passes_out(self, packet):
        return not self._pf or self._pf.from_client(packet, round(self._network.seconds * SECOND)).onward


def clients(network, name, server, load, *, hosts, middlebox="no middlebox"):
    random = network.random(name)
    first = random.randrange(2**26)

    def call():
        network.tried[name] += 1
        number = first + 263 * random.randrange(hosts)
        Call(network, name, server, middlebox, random, number).send_syn(REPEATS)

    network.keep_calling(load, call)
