"""Turns limited packets into attacks: one for each flooded server, with its victims named.

Packets are counted for each server from the first that is limited. An attack begins when `LEVEL` of them in
one second were not tolerated, and belong to no attack yet. It begins on every server that had a fair share of
those, so a flood that is spread thinly over many addresses is seen, and a noisy client elsewhere is not taken
for part of it. Its figures also count the responses that passed, if they went to one of its prefixes or
denied a name in one of its zones.
"""

from collections import Counter
from typing import Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.alarm import Alarm, SlidingCounter
from inline.engine.attack_counter import AttackCounter
from inline.engine.dns.rate_limiter import DnsClient
from inline.engine.dns.reasons import EXEMPT_RATE, REQUEST_RATE, UNSOLICITED
from inline.engine.journal import Journal
from inline.engine.leases import Count
from inline.engine.outcome import ACCEPTED, Outcome
from inline.units import SECOND
from inline.wire.address import Address, address_text, prefix_of, prefix_text, same

ATTACK: Final = "dns_flood"
LEVEL: Final = 50  # limited packets in a second; fewer is a noisy client
HOLD: Final = 10 * SECOND
MAX_SERVERS: Final = 64
MAX_PREFIXES: Final = 32
MAX_VICTIMS: Final = 1024
NAMED_PREFIXES: Final = 3
SAMPLE: Final = 17  # prime, so that prefixes which take turns are all seen
SAMPLED_PER_SECOND: Final = 50 * SAMPLE  # a sample costs as much as judging a packet
SMALL: Final = 256  # bytes; an NXDOMAIN that is no larger is of no use for a reflection


class Vector(NamedTuple):
    name: str
    detail: str  # with a place for the prefixes


REFLECTION: Final = Vector("DNS reflection off this server", "aimed at the victim {}")
MISSING_NAMES: Final = Vector(
    "DNS queries for missing names", "in the name of {}; NOT STOPPED: only their responses are limited"
)
BY_REASON: Final = {
    REQUEST_RATE.name: Vector("DNS query flood", "in the name of {}"),
    UNSOLICITED.name: Vector("DNS reflection", "reflected by {}"),
    EXEMPT_RATE.name: Vector(REFLECTION.name, "aimed at the victim {}; NOT STOPPED: it is in dns.exempt"),
}


def _is_missing_name(zone: bytes, size: i64) -> bool:
    return len(zone) > 0 and size <= SMALL


@final
class DnsFlood:
    """The limited packets of one server."""

    def __init__(self, server: Address) -> None:
        self.server = server
        self.counter = AttackCounter(ATTACK, address_text(server), "udp")
        self.alarm = Alarm()
        self.level: i64 = 1  # the rate that made it an attack; until then, any packet keeps it a suspect
        self.in_second: i64 = 0
        self.in_all: i64 = 0
        self.samples: Counter[tuple[str, Vector, Address, int]] = Counter()  # by reason, vector and prefix
        self.prefix_keys: set[int] = set()  # that its responses go to
        self.zones: set[bytes] = set()  # in which they deny names

    def sample(self, client: DnsClient, zone: bytes, size: i64, reason: str) -> None:
        vector = BY_REASON.get(reason, MISSING_NAMES if _is_missing_name(zone, size) else REFLECTION)
        key = reason, vector, prefix_of(client.address, client.prefix_length), int(client.prefix_length)
        if key in self.samples or len(self.samples) < MAX_PREFIXES:
            self.samples[key] += 1
        if len(zone) and len(self.zones) < MAX_PREFIXES:
            self.zones.add(zone)
        elif reason != UNSOLICITED.name and len(self.prefix_keys) < MAX_VICTIMS:
            self.prefix_keys.add(client.prefix_key)

    def describe(self) -> None:
        ranked = self.samples.most_common()
        (reason, vector, _, _), most = ranked[0]
        heavy = list(dict.fromkeys((key[2], key[3]) for key, count in ranked if 4 * count >= most))
        named = [prefix_text(first, length) for first, length in heavy[:NAMED_PREFIXES]]
        others = " and others" if len(heavy) > NAMED_PREFIXES else ""
        self.counter.vector = vector.name
        self.counter.detail = f"{reason}, {vector.detail.format(', '.join(named) + others)}"


@final
class FloodDetector:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._floods: list[DnsFlood] = []
        self._second: i64 = 0
        self._unclaimed = SlidingCounter(SECOND, 1)  # limited in this second, and part of no attack

    def count(
        self,
        server: Address,
        client: DnsClient,
        zone: bytes,
        size: i64,
        outcome: Outcome,
        was_asked: bool = False,
    ) -> None:
        """Count a packet that is over a limit. Only an NXDOMAIN or a SERVFAIL has a `zone`.

        If the server `was_asked` for a missing name, it has been spared nothing, and nor has any victim.
        """
        now = client.now
        self.tick(now)  # the second may have turned since the last one
        flood = self._flood_of(server) or self._open(server)
        spares_nobody = outcome is EXEMPT_RATE.reported or (was_asked and _is_missing_name(zone, size))
        flood.counter.count(size, ACCEPTED if spares_nobody else outcome, now)
        flood.in_all += 1
        if outcome.is_tolerated:
            return
        is_suspect = flood.alarm.counter is None
        if is_suspect or (flood.in_all % SAMPLE == 0 and flood.in_second < SAMPLED_PER_SECOND):
            flood.sample(client, zone, size, outcome.reason or "")
        flood.in_second += 1
        if is_suspect and self._unclaimed.count(1, now) >= LEVEL:
            self._start(now)

    def count_passed(self, server: Address, client: DnsClient, zone: bytes, size: i64) -> None:
        flood = self._flood_of(server)
        # During the hold, what passes is honest.
        if flood is None or not (flood.in_second > 0 or flood.alarm.is_held(SECOND, client.now)):
            return
        if (len(zone) > 0 and zone in flood.zones) or client.prefix_key in flood.prefix_keys:
            flood.counter.count(size, ACCEPTED, client.now)

    def count_offloaded(self, server: Address, dropped: Count, reason: str, now: i64) -> None:
        self.tick(now)
        flood = self._flood_of(server)
        if flood is not None:
            flood.counter.add_count(dropped, reason)
            flood.in_second += dropped.packets
            flood.in_all += dropped.packets

    def tick(self, now: i64) -> None:
        if now // SECOND == self._second:
            return
        second_ended, self._second = (self._second + 1) * SECOND, now // SECOND
        for flood in self._floods[:]:
            if flood.alarm.measure(flood.in_second, flood.level, second_ended):
                flood.describe()
            flood.in_second = 0
            if not flood.alarm.is_held(SECOND if flood.alarm.counter is None else HOLD, now):
                flood.alarm.end(f"{flood.in_all} packets limited", self._journal, now)
                self._floods.remove(flood)

    def _flood_of(self, server: Address) -> DnsFlood | None:
        for flood in self._floods:
            if same(flood.server, server):
                return flood
        return None

    def _open(self, server: Address) -> DnsFlood:
        if len(self._floods) < MAX_SERVERS:  # beyond that, the last one counts for the rest
            self._floods.append(DnsFlood(server))
        return self._floods[-1]

    def _start(self, now: i64) -> None:
        suspects = [flood for flood in self._floods if flood.alarm.counter is None and flood.in_second > 0]
        share = self._unclaimed.total // len(suspects)
        self._unclaimed.clear()
        for flood in suspects:
            if 2 * flood.in_second >= share:
                flood.level = flood.in_second
                flood.counter.floor = (flood.level + 1) // 2
                flood.describe()
                flood.alarm.start(flood.counter, flood.counter.detail, self._journal, now)
