"""A gateway with its clients and servers, in virtual time. The hosts react to what becomes of their packets.

Time moves in steps. What falls due in one step happens in a random order, spread evenly over it. The servers
are next to the gateway, so they answer at once; a client's distance is in how long it takes to react.
"""

import struct
from collections import Counter, defaultdict
from random import Random
from typing import NamedTuple

from inline.engine.outcome import ACCEPT, ACCEPTED
from inline.replay.kernel.kernel import SimulatedKernel
from inline.units import SECOND

STEPS_PER_SECOND = 100
STEP = SECOND // STEPS_PER_SECOND
STEPS_PER_TICK = 10
START = 1_000_000 * SECOND
LONGEST_WAIT = 16  # seconds, for the last clients' retries
ICMP, TCP, UDP, ICMPV6 = 1, 6, 17, 58

_IPV4 = struct.Struct("!BxH4xBB2x4s4s").pack
_IPV6 = struct.Struct("!B3xHBB16s16s").pack
_UDP = struct.Struct("!HHH2x").pack
_TCP = struct.Struct("!HHIIBBH4x").pack


def datagram(source, destination, protocol, body, size):
    """As a short capture has it: the headers say `size` bytes follow. Nothing here reads a checksum."""
    if len(source) == 4:
        return _IPV4(0x45, 20 + size, 64, protocol, source, destination) + body
    return _IPV6(0x60, size, protocol, 64, source, destination) + body


def udp(source, destination, size, payload=b""):
    header = _UDP(source[1], destination[1], 8 + size)
    return datagram(source[0], destination[0], UDP, header + payload, 8 + size)


def tcp(source, destination, flags, sequence, acknowledgement=0):
    header = _TCP(source[1], destination[1], sequence % 2**32, acknowledgement % 2**32, 0x50, flags, 0xFFFF)
    return datagram(source[0], destination[0], TCP, header, 20)


def port_unreachable(host, sender, packet):
    protocol, header = (ICMP, b"\3\3") if len(host) == 4 else (ICMPV6, b"\1\4")
    body = header + bytes(6) + packet[:48]
    return datagram(host, sender, protocol, body, len(body))


class Load(NamedTuple):
    """So many a second: `before`, and from `start` a straight rise over `rise` seconds to `after`."""

    before: float
    after: float
    start: float = 0
    rise: float = 0
    end: float = float("inf")

    def at(self, seconds):
        if seconds < self.start or seconds >= self.end:
            return self.before * (seconds < self.end)
        share = min((seconds - self.start) / self.rise, 1) if self.rise else 1
        return self.before + share * (self.after - self.before)

    def __str__(self):
        if self.before == self.after:
            return f"{self.after:,.0f}/s"
        change = f"over {self.rise:g} s from" if self.rise else "at"
        end = f" until {self.end:g} s" if self.end < float("inf") else ""
        return f"{self.before:,.0f}/s, then {self.after:,.0f}/s {change} {self.start:g} s{end}"


def steady(rate):
    return Load(rate, rate)


class Capacity:
    """So many a second, with a queue of a twentieth of a second."""

    def __init__(self, network, load):
        self._network, self._load = network, load
        self._busy_until = 0

    def takes(self):
        now = self._network.seconds
        if self._busy_until > now + 0.05:
            return False
        self._busy_until = max(self._busy_until, now) + 1 / self._load.at(now)
        return True


class Network:
    def __init__(self, rules=None, seed=0, version=4):
        """With no `rules`, the gateway is bare."""
        self.gateway = None if rules is None else SimulatedKernel(rules, seed, hosts_react=True)
        self.version = version
        self.seconds = 0.0
        self.tried, self.served = Counter(), Counter()  # by the name of the clients
        self.limited = Counter()  # by the reason
        self.events = []
        self._now = START
        self._rules, self._seed = rules, seed
        self._saved = []
        self._agenda = defaultdict(list)
        self._sources = []

    def random(self, name):
        """Each part has its own, so that it offers the same traffic whatever becomes of the others'."""
        return Random(f"{self._seed} {name}")

    def server(self, number):
        if self.version == 4:
            return bytes([198, 51, 100, number])
        return bytes.fromhex("20010db800530000") + number.to_bytes(8)

    def client(self, number):
        """Each 256 in a row share a /24 or a /56."""
        if self.version == 4:
            return (240 << 24 | number % 2**27).to_bytes(4)
        return bytes.fromhex("3fff0000") + (number % 2**27).to_bytes(4) + (1).to_bytes(8)

    def keep_calling(self, load, action, is_honest=True):
        self._sources.append([load, action, is_honest, 0.5])

    def after(self, seconds, action, *arguments):
        step = (self._now - START) // STEP + max(1, round(seconds * STEPS_PER_SECOND))
        self._agenda[step].append((action, arguments))

    def judge(self, packet):
        if self.gateway is None:
            return ACCEPTED
        outcome = self.gateway.judge(packet, 0, len(packet), self._now)
        if outcome.verdict != ACCEPT:
            self.limited[outcome.reason] += 1
        return outcome

    def passes(self, packet):
        return self.judge(packet).verdict == ACCEPT

    def run(self, seconds):
        """No client begins after that time. The floods go on for as long as some are still trying."""
        order = self.random("order")
        for step in range((seconds + LONGEST_WAIT) * STEPS_PER_SECOND):
            is_open = step < seconds * STEPS_PER_SECOND
            if not is_open and not self._agenda:
                break
            began = self._now = START + step * STEP
            if step % STEPS_PER_TICK == 0 and self.gateway:
                self._tick()
            due = self._agenda.pop(step, []) + self._arrivals(step / STEPS_PER_SECOND, is_open)
            order.shuffle(due)
            for place, (action, arguments) in enumerate(due):
                self._now = began + place * STEP // len(due)
                self.seconds = (self._now - START) / SECOND
                action(*arguments)
        return self

    def restart(self):
        """The new gateway has only what the old one saved."""
        self.gateway = SimulatedKernel(self._rules, self._seed, hosts_react=True)
        for saved in self._saved:
            self.gateway.engine.guards["floods"].restore(saved, self._now)

    def share(self, name):
        return self.served[name] / self.tried[name]

    def attacks(self):
        return [f"{each.kind} at {each.target}" for each in self.events if each.what == "attack_started"]

    def _arrivals(self, seconds, is_open):
        due = []
        for source in self._sources:
            load, action, is_honest, owed = source
            if is_open or not is_honest:
                count, source[3] = divmod(owed + load.at(seconds) / STEPS_PER_SECOND, 1)
                due += [(action, ())] * int(count)
        return due

    def _tick(self):
        self.gateway.tick(self._now)
        engine = self.gateway.engine
        self.events += engine.journal.take_events()
        engine.take_peer_updates()
        self._saved += engine.journal.take_saved()
        engine.journal.take_attack_reports(self._now)
