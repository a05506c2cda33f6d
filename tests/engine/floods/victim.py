"""A host behind a gateway with `[floods]`, and streams of packets at it."""

import heapq
import math
import struct
from collections import Counter
from ipaddress import ip_address
from itertools import count, cycle
from random import Random

from inline.lab import stamp
from tests.packets import SERVER
from tests.script import ACCEPT, Script, sec

# A tenth of the usual thresholds, so that a test needs a tenth of the packets.
RULES = "[floods]\npackets_per_second = 1000\nnetwork_packets_per_second = 2000\n"
GAME = 27020


def stream(name, make, rate, start, end):
    """`make` is given a seeded Random, and returns the next packet."""
    random = Random(name)
    return [(sec(start + n / rate), name, make(random)) for n in range(round(rate * (end - start)))]


def forged(random, port=None):
    return stamp.address_in("240.0.0.0/4", random), port or random.randint(1024, 65535)


def reflected(port=123, to=SERVER, size=440):
    return lambda random: stamp.udp(forged(random, port), (to, random.randint(1024, 65535)), bytes(size))


def junk(least, most, to=SERVER):
    return lambda random: stamp.udp(forged(random), (to, GAME), bytes(random.randint(least, most)))


def newcomer(size):
    numbers = count(1)
    return lambda random: stamp.udp(("192.0.2.7", 1024 + next(numbers)), (SERVER, GAME), bytes(size))


def flow(source, port=GAME, size=25, source_port=5140, to=SERVER):
    packet = stamp.udp((source, source_port), (to, port), bytes(size))
    return lambda _: packet


def steady(senders, port=GAME, size=25, first="240.1.0.0"):
    """So many sockets, which take turns."""
    sources = (str(ip_address(first) + n) for n in range(senders))
    packets = cycle([stamp.udp((source, 40000), (SERVER, port), bytes(size)) for source in sources])
    return lambda _: next(packets)


def answer(packet):
    """To an IPv4 datagram."""
    source_port, port = struct.unpack_from("!HH", packet, 20)
    return stamp.udp((packet[16:20], port), (packet[12:16], source_port), b"answer")


class Victim(Script):
    def __init__(self, rules=RULES, host=None, is_new=False, **options):
        """`host(seconds, name, packet)` is shown each packet that passes, and may return a reply.

        Inline has run for a while before time 0, unless it `is_new`.
        """
        super().__init__(rules, **(options if options.get("live") else {"hosts_react": True, **options}))
        self.verdicts = []
        self.reports = []
        self.answered = []
        self._host = host
        if not is_new:
            self.front.tick(sec(-60))

    def send(self, *streams):
        for at, name, packet in heapq.merge(*streams):
            self.verdicts.append((at, name, self.judge(at, packet)))
            is_shown = self._host and self.verdicts[-1][2] == ACCEPT
            if is_shown and (reply := self._host(at / sec(1), name, packet)):
                self.judge(at, reply)
                self.answered.append((at, name))
        return self.rest(0.5)

    def rest(self, seconds):
        self.wait_until(self._ticked + sec(seconds))
        self.reports += self.engine.journal.take_attack_reports(self._ticked)
        return self

    def passed(self, name, since=0, until=math.inf):
        """The share of a stream's packets that passed."""
        seen = Counter(
            verdict for at, own, verdict in self.verdicts if own == name and since <= at / 1e9 < until
        )
        return seen[ACCEPT] / seen.total()

    def served(self, name, since=0):
        """The share that the host answered."""
        asked = [at for at, own, _ in self.verdicts if own == name and at >= sec(since)]
        return len([at for at, own in self.answered if own == name and at >= sec(since)]) / len(asked)

    def services(self):
        listed = self.engine.guards["floods"].list_services(self._ticked)
        return {(each["address"], each["port"]): each for each in listed}

    def attacks(self):
        return list(dict.fromkeys((report.target, report.vector) for report in self.reports))

    def notices(self):
        return [
            event.detail for event in self.engine.journal.take_events() if event.what in ("notice", "fault")
        ]
