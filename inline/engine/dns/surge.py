"""Shields a server from random names that come from so many prefixes that no account fills.

While a zone's NXDOMAINs surge, a query reaches the server only if its name is known to exist, or its
sender is known to be real.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.dns.policy import Policy
from inline.engine.dns.reasons import NXDOMAIN_SURGE
from inline.engine.dns.resolvers import DAY, Resolvers
from inline.engine.dns.suffixes import Suffixes
from inline.engine.events import Event, PeerUpdate
from inline.engine.guard import Context
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.ttl_set import TtlSet
from inline.metrics import MetricSample
from inline.units import SECOND
from inline.wire.address import Address, full_length
from inline.wire.hashing import mix, mix_address, mix_bytes
from inline.wire.names import name_text, parent
from inline.wire.packet import NODATA, NXDOMAIN, REFERRAL, RESPONSE, Packet
from inline.wire.slip import can_slip

ATTACK: Final = "nxdomain_surge"
MAX_ZONES: Final = 1024  # counted in any one second
MAX_SURGES: Final = 64
HOLD_SECONDS: Final = 10
NAME_NEWS: Final = "dns_name"
COUNT_NEWS: Final = "dns_nxdomains"
# What a remembered key stands for.
NAME: Final[u64] = 1
DELEGATION: Final[u64] = 2


@final
class Tally:
    """One zone, in the current second."""

    def __init__(self, key: u64, level: i64) -> None:
        self.key = key
        self.level = level
        self.own: i64 = 0  # NXDOMAINs, and queries stopped before they could cause one
        self.heard: i64 = 0  # the same, from the other workers' last second
        self.familiar: i64 = 0  # queries let through on a sender's past alone
        self.holds_until: i64 = 0


@final
class Surge:
    def __init__(self, context: Context, capacity: i64, resolvers: Resolvers) -> None:
        self._context = context
        self._journal = context.journal
        self._names = TtlSet("dns_names", capacity, DAY)
        self._resolvers = resolvers
        self._budgets: dict[int, int] = {}
        self._tallies: dict[bytes, Tally] = {}
        self._surges: dict[bytes, Tally] = {}
        self._zones = Suffixes([])
        self._heard: dict[int, int] = {}
        self._second: i64 = 0

    def watch(self, response: Packet, category: i64, policy: Policy, now: i64) -> None:
        self.tick(now)  # the second may have turned since the last one
        message = response.dns
        if category == NXDOMAIN and len(message.owner):
            self._count(message.owner, policy.surge.rate, now)
        elif category == REFERRAL:
            self._learn(self._name_key(DELEGATION, message.owner), now)
        elif category == RESPONSE or category == NODATA:
            self._learn(self._name_key(NAME, message.name), now)
            if not self._surges:
                self._resolvers.answered(response.destination, now)

    def judge(self, query: Packet, policy: Policy, now: i64) -> Outcome:
        self.tick(now)
        zone = self._zones.longest(query.dns.name)
        if len(zone) == 0 or self._exists(query.dns.name, zone, now):
            return ACCEPTED
        tally = self._surges[zone]
        if self._is_real(query.source, tally, now):
            return ACCEPTED
        tally.own += 1
        outcome = NXDOMAIN_SURGE.dropped
        if not policy.enforced:
            outcome = NXDOMAIN_SURGE.reported
        elif policy.surge_slips and can_slip(query):
            outcome = NXDOMAIN_SURGE.slipped
        client = query.source
        key = mix_address(tally.key, client)
        self._journal.history.note(
            key, client, full_length(client), outcome, zone, tally.own + tally.heard, tally.level, now
        )
        if self._journal.explaining:
            self._journal.trace(
                f"{name_text(zone)} passed {tally.level} NXDOMAINs a second; this name has never been"
                " answered, and this client is unknown or has used its budget"
            )
        return outcome

    def receive(self, news: PeerUpdate, now: i64) -> None:
        if news.topic == NAME_NEWS:
            self._names.add(u64(news.values[0]), now)
        elif news.topic == COUNT_NEWS and len(self._heard) < MAX_ZONES:
            self._heard[news.values[0]] = self._heard.get(news.values[0], 0) + news.values[1]

    def tick(self, now: i64) -> None:
        if now // SECOND == self._second:
            return
        self._second = now // SECOND
        for zone, tally in (self._tallies | self._surges).items():
            if self._context.share > 1 and tally.own * self._context.share * 4 >= tally.level:
                self._journal.announce(PeerUpdate(COUNT_NEWS, (tally.key, tally.own)))
            total = tally.own + self._heard.get(tally.key, 0)
            if total >= tally.level:
                self._start(zone, tally, now)
            # It ends at half the level at which it starts, so that it does not flap.
            if 2 * total >= tally.level:
                tally.holds_until = self._second + HOLD_SECONDS
            tally.heard = total - tally.own
            tally.own = tally.familiar = 0
        self._end([zone for zone, tally in self._surges.items() if self._second > tally.holds_until], now)
        self._tallies, self._heard, self._budgets = {}, {}, {}

    def metrics(self) -> list[MetricSample]:
        return self._names.metrics()

    def _count(self, zone: bytes, level: i64, now: i64) -> None:
        tally = self._surges.get(zone) or self._tallies.get(zone)
        if tally is None:
            if len(self._tallies) >= MAX_ZONES:
                return
            tally = self._tallies[zone] = Tally(self._name_key(NAME, zone), level)
        tally.level = level
        tally.own += 1
        if self._journal.meter is not None:
            self._journal.meter.measure(NXDOMAIN_SURGE, tally.key, (0, 0), zone, tally.own, level, now)
        if tally.own >= level:
            self._start(zone, tally, now)

    def _start(self, zone: bytes, tally: Tally, now: i64) -> None:
        if zone not in self._surges and len(self._surges) < MAX_SURGES:
            tally.holds_until = now // SECOND + HOLD_SECONDS
            self._surges[zone] = tally
            self._zones = Suffixes(self._surges)
            self._journal.attack_started(ATTACK, name_text(zone), f"{tally.level} NXDOMAINs in a second", now)
            self._journal.record(Event(now, "defence_on", ATTACK, name_text(zone), ""))

    def _end(self, zones: list[bytes], now: i64) -> None:
        for zone in zones:
            del self._surges[zone]
            self._journal.record(Event(now, "defence_off", ATTACK, name_text(zone), ""))
            self._journal.attack_ended(ATTACK, name_text(zone), "", now)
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

    def _is_real(self, client: Address, tally: Tally, now: i64) -> bool:
        """Addresses can be forged, so each proven one has a budget, and the merely familiar share one."""
        if self._resolvers.is_proven(client, now):
            proven = self._resolvers.key_of(client)
            used = self._budgets.get(proven, 0)
            self._budgets[proven] = used + 1  # no larger than the table of clients, and emptied each second
            return used < tally.level
        if self._resolvers.is_familiar(client, now):
            tally.familiar += 1
            return tally.familiar * self._context.share <= tally.level
        return False

    def _learn(self, key: u64, now: i64) -> None:
        if self._names.add(key, now) and self._context.share > 1 and self._journal.has_room_for_peers():
            self._journal.announce(PeerUpdate(NAME_NEWS, (key,)))

    def _name_key(self, role: u64, name: bytes) -> u64:
        return mix_bytes(mix(self._context.seed, role), name)
