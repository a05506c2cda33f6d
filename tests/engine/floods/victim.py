"""A host behind a gateway with `[floods]`, and streams of packets at it."""

import heapq
from collections import Counter
from itertools import count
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


class Victim(Script):
    def __init__(self, rules=RULES, **options):
        super().__init__(rules, **options)
        self.verdicts = []
        self.reports = []

    def send(self, *streams):
        for at, name, packet in heapq.merge(*streams):
            self.verdicts.append((at, name, self.judge(at, packet)))
        return self.rest(0.5)

    def rest(self, seconds):
        self.wait_until(self._ticked + sec(seconds))
        self.reports += self.engine.journal.take_attack_reports(self._ticked)
        return self

    def passed(self, name, since=0):
        """The share of a stream's packets that passed."""
        seen = Counter(verdict for at, own, verdict in self.verdicts if own == name and at >= sec(since))
        return seen[ACCEPT] / seen.total()

    def attacks(self):
        return list(dict.fromkeys((report.target, report.vector) for report in self.reports))

    def notices(self):
        return [
            event.detail for event in self.engine.journal.take_events() if event.what in ("notice", "fault")
        ]
