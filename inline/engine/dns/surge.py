"""Shields a server from random names that come from so many prefixes that no account fills.

While a zone's NXDOMAINs surge, a query reaches the server only if its name is known to exist, or its
sender is known to be real. Names are learned from the server's own answers. Anyone else is told to use TCP,
and that handshake proves them. The queries that are stopped count as NXDOMAINs, or the defence would switch
itself off. Each worker sees only its own prefixes, so workers tell each other their counts and their names.

A server that signs on the fly denies no name, and gives an empty answer instead. So the first empty answer
for a name never seen before counts as an NXDOMAIN too.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.alarm import Alarm
from inline.engine.attack_counter import AttackCounter
from inline.engine.dns.policy import Policy, Settings
from inline.engine.dns.reasons import NXDOMAIN_SURGE
from inline.engine.dns.resolvers import Resolvers
from inline.engine.dns.saved_set import SavedSet
from inline.engine.dns.suffixes import Suffixes
from inline.engine.events import Event, PeerUpdate, Saved
from inline.engine.guard import Context
from inline.engine.outcome import ACCEPTED, Outcome
from inline.metrics import MetricSample
from inline.units import SECOND
from inline.wire.address import Address, full_length
from inline.wire.hashing import mix, mix_address, mix_bytes
from inline.wire.names import name_from_text, name_text, parent
from inline.wire.packet import NODATA, NXDOMAIN, REFERRAL, RESPONSE, Packet
from inline.wire.slip import can_slip

ATTACK: Final = "nxdomain_surge"
MAX_ZONES: Final = 1024  # counted in any one second
MAX_SURGES: Final = 64
HOLD_SECONDS: Final = 10
HOLD: Final = (HOLD_SECONDS + 1) * SECOND  # from the start of the second in which a surge was last found
KNOWN_NAME: Final = "dns_name"
NXDOMAIN_COUNT: Final = "dns_nxdomains"
SURGE: Final = "dns_surge"
# What a remembered key stands for.
NAME: Final[u64] = 1
DELEGATION: Final[u64] = 2


@final
class ZoneCount:
    """One zone, in the current second."""

    def __init__(self, key: u64, level: i64, now: i64) -> None:
        self.key = key
        self.level = level
        self.first = now
        self.own: i64 = 0  # NXDOMAINs, and queries stopped before they could cause one
        self.peers: i64 = 0  # the same, from the other workers' last second
        self.size: i64 = 0  # the bytes of this worker's NXDOMAINs
        self.familiar: i64 = 0  # queries let through on a sender's past alone
        self.alarm = Alarm()


@final
class Surge:
    def __init__(self, context: Context, capacity: i64, resolvers: Resolvers) -> None:
        self._context = context
        self._journal = context.journal
        self._names = SavedSet("dns_names", capacity, context.journal)
        self._resolvers = resolvers
        self._budgets: dict[int, int] = {}
        self._counts: dict[bytes, ZoneCount] = {}
        self._surges: dict[bytes, ZoneCount] = {}
        self._zones = Suffixes([])
        self._peer_counts: dict[int, int] = {}
        self._second: i64 = 0

    def note_response(
        self, response: Packet, category: i64, settings: Settings, policy: Policy, now: i64
    ) -> None:
        self.tick(now)  # the second may have turned since the last one
        message = response.dns
        if category == NXDOMAIN:
            self._count(settings.zone_of(message), policy.surge.rate, response.size, now)
        elif category == REFERRAL:
            self._learn(self._name_key(DELEGATION, message.owner), now)
        elif category == RESPONSE or category == NODATA:
            is_new = self._learn(self._name_key(NAME, message.name), now)
            if is_new and category == NODATA:
                self._count(settings.zone_of(message), policy.surge.rate, response.size, now)
            elif not self._surges:
                self._resolvers.answered(response.destination, now)

    def judge(self, query: Packet, policy: Policy, now: i64) -> Outcome:
        self.tick(now)
        zone = self._zones.longest(query.dns.name)
        if len(zone) == 0 or self._exists(query.dns.name, zone, now):
            return ACCEPTED
        count = self._surges[zone]
        if self._is_real(query.source, count, now):
            return ACCEPTED
        count.own += 1
        outcome = NXDOMAIN_SURGE.dropped
        if not policy.enforced:
            outcome = NXDOMAIN_SURGE.reported
        elif policy.surge_slips and can_slip(query):
            outcome = NXDOMAIN_SURGE.slipped
        if count.alarm.counter is not None:
            count.alarm.counter.count(query.size, outcome, now)
        client = self._context.nat64.client(query.source)
        key = mix_address(count.key, client)
        self._journal.history.note(
            key, client, full_length(client), outcome, zone, count.own + count.peers, count.level, now
        )
        if self._journal.explaining:
            self._journal.trace(
                f"{name_text(zone)} passed {count.level} NXDOMAINs a second; this name has never been"
                " answered, and this client is unknown or has used its budget"
            )
        return outcome

    def receive(self, update: PeerUpdate, now: i64) -> None:
        if update.topic == KNOWN_NAME:
            self._names.add(u64(update.values[0]), now)
        elif update.topic == NXDOMAIN_COUNT and len(self._peer_counts) < MAX_ZONES:
            self._peer_counts[update.values[0]] = (
                self._peer_counts.get(update.values[0], 0) + update.values[1]
            )

    def tick(self, now: i64) -> None:
        if now // SECOND == self._second:
            return
        self._second = now // SECOND
        for zone, count in (self._counts | self._surges).items():
            if self._context.workers > 1 and count.own * self._context.workers * 4 >= count.level:
                self._journal.announce(PeerUpdate(NXDOMAIN_COUNT, (count.key, count.own)))
            total = count.own + self._peer_counts.get(count.key, 0)
            if count.alarm.measure(total, count.level, self._second * SECOND):
                self._start(zone, count, now)
                if zone in self._surges:
                    self._save(zone, count)
            count.peers = total - count.own
            count.own = count.size = count.familiar = 0
        self._end([zone for zone, count in self._surges.items() if not count.alarm.is_held(HOLD, now)], now)
        self._counts, self._peer_counts, self._budgets = {}, {}, {}

    def restore(self, saved: Saved, now: i64) -> None:
        self._names.restore(saved, now)
        if saved.topic == SURGE:
            self._second = now // SECOND
            self._start(name_from_text(saved.text), ZoneCount(u64(saved.key[0]), saved.values[0], now), now)

    def metrics(self) -> list[MetricSample]:
        return self._names.metrics()

    def _count(self, zone: bytes, level: i64, size: i64, now: i64) -> None:
        count = self._surges.get(zone) or self._counts.get(zone)
        if count is None:
            if len(self._counts) >= MAX_ZONES:
                return
            count = self._counts[zone] = ZoneCount(self._name_key(NAME, zone), level, now)
        count.level = level
        count.size += size
        count.own += 1
        if self._journal.meter is not None:
            self._journal.meter.measure(NXDOMAIN_SURGE, count.key, (0, 0), zone, count.own, level, now)
        if count.own >= level:
            self._start(zone, count, now)

    def _start(self, zone: bytes, count: ZoneCount, now: i64) -> None:
        if zone not in self._surges and len(self._surges) < MAX_SURGES:
            count.alarm.busy_at = now // SECOND * SECOND
            self._surges[zone] = count
            self._zones = Suffixes(self._surges)
            counter = AttackCounter(ATTACK, name_text(zone), "udp", count.level // 2)
            counter.vector = "DNS queries for random names"
            counter.add(count.own, count.size, count.first, now)
            count.alarm.start(counter, f"{count.level} NXDOMAINs in a second", self._journal, now)
            self._save(zone, count)
            self._journal.record(Event(now, "defence_on", ATTACK, name_text(zone), ""))

    def _save(self, zone: bytes, count: ZoneCount) -> None:
        self._journal.save(Saved(SURGE, (count.key,), HOLD_SECONDS, (count.level,), name_text(zone)))

    def _end(self, zones: list[bytes], now: i64) -> None:
        for zone in zones:
            self._journal.record(Event(now, "defence_off", ATTACK, name_text(zone), ""))
            self._surges.pop(zone).alarm.end("", self._journal, now)
        if zones:
            self._zones = Suffixes(self._surges)

    def _exists(self, name: bytes, zone: bytes, now: i64) -> bool:
        if name == zone or self._names.holds(self._name_key(NAME, name), now):
            return True
        while len(name) > len(zone):
            if self._names.holds(self._name_key(DELEGATION, name), now):
                return True
            name = parent(name)
        return False

    def _is_real(self, client: Address, count: ZoneCount, now: i64) -> bool:
        """Addresses can be forged, so each proven one has a budget, and the merely familiar share one."""
        if self._resolvers.is_proven(client, now):
            proven = self._resolvers.key_of(client)
            used = self._budgets.get(proven, 0)
            self._budgets[proven] = used + 1  # no larger than the table of clients, and emptied each second
            return used < count.level
        if self._resolvers.is_familiar(client, now):
            count.familiar += 1
            return count.familiar * self._context.workers <= count.level
        return False

    def _learn(self, key: u64, now: i64) -> bool:
        """Returns whether the key is new."""
        is_new = self._names.add(key, now)
        if is_new and self._context.workers > 1 and self._journal.has_room_for_peers():
            self._journal.announce(PeerUpdate(KNOWN_NAME, (key,)))
        return is_new

    def _name_key(self, role: u64, name: bytes) -> u64:
        return mix_bytes(mix(self._context.seed, role), name)
