"""Shields a server from random names, which cost it as much whether or not their responses are limited.

A zone *surges* when `server_load` finds its server behind, or when its NXDOMAINs reach a rate that the rules
set. A query then reaches the server if its name is known to exist, which is learned from the server's own
answers. Other queries share a budget: the rules' rate, or most of what the server was seen to have room for.

| The sender                                    | At the budget  | Beyond it                               |
|-----------------------------------------------|----------------|-----------------------------------------|
| is a stranger                                 | has no turn    | slips, and its handshake then proves it |
| was answered before, and the rules set a rate | shares another | slips                                   |
| is proven, and asks for few unknown names     | goes first     | slips                                   |
| is proven, and asks for many: it is a *relay* | goes after     | slips, or is dropped; see below         |

A relay would follow its slips, and bring the flood to TCP, where nothing limits it. But queries that a server
ignores make it look behind, and anyone can forge those. So relays lose queries only while proven senders ask
for more missing names than the server was seen to answer.

The queries that are stopped count as NXDOMAINs, or the defence would switch itself off. A server that signs
on the fly denies no name, so the first empty answer for a name never seen before counts as one too. Each
worker sees only its own prefixes, so workers tell each other their counts and their names.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine import gcra
from inline.engine.alarm import Alarm, SlidingCounter
from inline.engine.attack_counter import AttackCounter
from inline.engine.dns.known import Resolvers, SavedSet
from inline.engine.dns.policy import DnsPolicy, Settings
from inline.engine.dns.reasons import NXDOMAIN_SURGE
from inline.engine.dns.server_load import ServerLoads, Shortfall
from inline.engine.dns.suffixes import Suffixes
from inline.engine.events import Event, PeerUpdate, Saved
from inline.engine.guard import Context
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.table import column
from inline.metrics import MetricSample
from inline.units import SECOND
from inline.wire.address import Address, address_text, full_length
from inline.wire.hashing import mix, mix_address, mix_bytes
from inline.wire.names import name_from_text, name_text, parent
from inline.wire.packet import NODATA, NXDOMAIN, REFERRAL, RESPONSE, Packet
from inline.wire.slip import can_slip

ATTACK: Final = "nxdomain_surge"
MAX_ZONES: Final = 1024  # counted in any one second
MAX_SURGES: Final = 64
HOLD_SECONDS: Final = 10
HOLD: Final = (HOLD_SECONDS + 1) * SECOND  # from the start of the second in which a surge was last found
FEW_NAMES: Final = 10  # a second, from one sender; also the least budget
SENDERS: Final = 1 << 14  # a fixed array, which a flood can disturb but cannot grow
NAMES_ANNOUNCED: Final = 1000  # a second; a wildcard has no end of names
KNOWN_NAME: Final = "dns_name"
NXDOMAIN_COUNT: Final = "dns_nxdomains"
SURGE: Final = "dns_surge"
# What a remembered key stands for.
NAME: Final[u64] = 1
DELEGATION: Final[u64] = 2


APART: Final = b"\xff"  # no name begins with it, and no host's label has it


def zone_at(host: bytes, zone: bytes) -> bytes:
    """What a zone is counted under. At a host with rules of its own, it surges apart from the other hosts."""
    return APART + host + APART + zone if len(host) else zone


def _host_and_name(zone: bytes) -> tuple[bytes, bytes]:
    if not zone.startswith(APART):
        return b"", zone
    host, _, name = zone[1:].partition(APART)
    return host, name


def _text(zone: bytes) -> str:
    return name_text(_host_and_name(zone)[1])


@final
class ZoneCount:
    """One zone, with its counts of the current second."""

    def __init__(self, key: u64, level: i64, now: i64) -> None:
        self.key = key
        self.level = level
        self.first = now
        self.own: i64 = 0  # NXDOMAINs, and queries stopped before they could cause one
        self.peers: i64 = 0  # the same, from the other workers' last second
        self.size: i64 = 0  # the bytes of this worker's NXDOMAINs
        self.alarm = Alarm()
        self.room: i64 = 0  # this worker's budget, once the server has been found behind
        self.demand = SlidingCounter(SECOND // 8, 8)  # proven senders' queries for unknown names
        self.proven = gcra.Limiter()
        self.familiar = gcra.Limiter()


@final
class Surge:
    def __init__(self, context: Context, capacity: i64, resolvers: Resolvers) -> None:
        self.loads = ServerLoads(context)
        self._context = context
        self._journal = context.journal
        self._names = SavedSet("dns_names", capacity, context.journal)
        self._announcements = gcra.Limiter()
        self._resolvers = resolvers
        self._senders = column(SENDERS)  # until when each is booked
        self._counts: dict[bytes, ZoneCount] = {}
        self._surges: dict[bytes, ZoneCount] = {}
        self._zones: dict[bytes, Suffixes] = {}  # that surge, by their host
        self._peer_counts: dict[int, int] = {}
        self._second: i64 = 0

    def note_response(
        self, response: Packet, category: i64, settings: Settings, policy: DnsPolicy, host: bytes, now: i64
    ) -> None:
        message, is_missing = response.dns, category == NXDOMAIN
        self.loads.count_response(response.source)
        if category == REFERRAL:
            self._learn(self._name_key(DELEGATION, message.owner), now)
        elif category == RESPONSE or category == NODATA:
            is_missing = self._learn(self._name_key(NAME, message.name), now) and category == NODATA
            if policy.surge.rate and not is_missing and len(self._surges) == 0:
                self._resolvers.answered(response.destination, now)
        if is_missing:
            zone = zone_at(host, settings.zone_of(message.name, message.owner))
            self.count_missing(zone, policy, response.size, now)
            if settings.may_queue_queries:
                self.loads.count_missing(response.source, zone, now)

    def count_missing(self, zone: bytes, policy: DnsPolicy, size: i64, now: i64) -> None:
        self._turn_second(now)
        count, level = self._surges.get(zone) or self._counts.get(zone), policy.surge.rate
        if count is None:
            if level == 0 or len(self._counts) >= MAX_ZONES:
                return
            count = self._counts[zone] = ZoneCount(self._name_key(NAME, zone), level, now)
        count.size += size
        count.own += 1
        if count.alarm.counter is not None:
            count.alarm.counter.count(size, ACCEPTED, now)
        if level and self._journal.meter is not None:
            name = _host_and_name(zone)[1]
            self._journal.meter.measure(NXDOMAIN_SURGE, count.key, (0, 0), name, count.own, level, now)
        if level and not count.room:
            count.level = level
            if count.own >= level:
                self._start(zone, count, now)

    def is_on(self, host: bytes, zone: bytes) -> bool:
        return len(self._surges) > 0 and zone_at(host, zone) in self._surges

    def judge(self, query: Packet, policy: DnsPolicy, host: bytes, now: i64) -> Outcome:
        self._turn_second(now)
        if len(self._zones) == 0:
            return ACCEPTED
        zones = self._zones.get(host)
        zone = b"" if zones is None else zones.longest(query.dns.name)
        if len(zone) == 0 or self._exists(query.dns.name, zone, now):
            return ACCEPTED
        count = self._surges[zone_at(host, zone)]
        if not count.room and not policy.surge.rate:  # the rules set none for this part of the zone
            return ACCEPTED
        is_proven = self._resolvers.is_proven(query.source, now)
        is_relay = is_proven and self._asks_for_many(query.source, now)
        demand = count.demand.count(1, now) * self._context.workers if is_proven else 0
        if self._takes_turn(query.source, count, is_proven, is_relay, now):
            return ACCEPTED
        count.own += 1
        would_flood_tcp = is_relay and count.room > 0 and demand > count.level + count.level // 8
        outcome = NXDOMAIN_SURGE.dropped
        if not policy.enforced:
            outcome = NXDOMAIN_SURGE.reported
        elif policy.surge_slips and can_slip(query) and not would_flood_tcp:
            outcome = NXDOMAIN_SURGE.slipped
        self._record(query, zone, count, outcome, now)
        return outcome

    def receive(self, update: PeerUpdate, now: i64) -> None:
        if update.topic == KNOWN_NAME:
            self._names.add(u64(update.values[0]), now)
        elif update.topic == NXDOMAIN_COUNT and len(self._peer_counts) < MAX_ZONES:
            key, count = update.values
            self._peer_counts[key] = self._peer_counts.get(key, 0) + count

    def tick(self, now: i64) -> None:
        self._turn_second(now)
        is_defending = any(count.room > 0 for count in self._surges.values())
        for shortfall in self.loads.review(is_defending, now):
            self._ration(shortfall, now)

    def restore(self, saved: Saved, now: i64) -> None:
        self._names.restore(saved, now)
        if saved.topic == SURGE:
            self._second = now // SECOND
            count = ZoneCount(u64(saved.key[0]), saved.values[0], now)
            count.room = saved.values[1] if len(saved.values) > 1 else 0
            name, _, host = saved.text.partition(" ")
            self._start(zone_at(host.encode(), name_from_text(name)), count, now)

    def metrics(self) -> list[MetricSample]:
        return self._names.metrics()

    def _turn_second(self, now: i64) -> None:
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
            # Slowly, since only harm shows when it has grown too far.
            if 0 < count.room < count.own and count.proven.booked_until > now:
                count.room += count.room // 50 + 1
            count.peers = total - count.own
            count.own = count.size = 0
        self._end([zone for zone, count in self._surges.items() if not count.alarm.is_held(HOLD, now)], now)
        self._counts, self._peer_counts = {}, {}

    def _ration(self, shortfall: Shortfall, now: i64) -> None:
        zone, room = shortfall.zone, max(i64(shortfall.room) * 4 // 5, FEW_NAMES)
        count = self._surges.get(zone)
        if count is not None:
            count.room = room
        elif shortfall.is_to_blame:
            count = ZoneCount(self._name_key(NAME, zone), shortfall.missing * self._context.workers, now)
            count.room = room
            self._start(zone, count, now)

    def _start(self, zone: bytes, count: ZoneCount, now: i64) -> None:
        if zone in self._surges or len(self._surges) >= MAX_SURGES:
            return
        self._surges[zone] = count
        self._list_zones()
        counter = AttackCounter(ATTACK, _text(zone), "udp", count.level // 2)
        counter.vector = "DNS queries for random names"
        counter.add(count.own, count.size, count.first, now)
        detail = f"{count.level} NXDOMAINs in a second"
        if count.room:
            detail = f"its server fell behind at {count.level} missing names a second"
        count.alarm.busy_at = now // SECOND * SECOND
        count.alarm.start(counter, detail, self._journal, now)
        self._save(zone, count)
        self._journal.record(Event(now, "defence_on", ATTACK, _text(zone), ""))

    def _save(self, zone: bytes, count: ZoneCount) -> None:
        values = (int(count.level), int(count.room))
        text = f"{_text(zone)} {_host_and_name(zone)[0].decode()}".rstrip()
        self._journal.save(Saved(SURGE, (count.key,), HOLD_SECONDS, values, text))

    def _end(self, zones: list[bytes], now: i64) -> None:
        for zone in zones:
            self._journal.record(Event(now, "defence_off", ATTACK, _text(zone), ""))
            count = self._surges.pop(zone)
            count.alarm.end("", self._journal, now)
            self._journal.save(Saved(SURGE, (count.key,), 0))  # or the next worker would take it up again
        if zones:
            self._list_zones()

    def _list_zones(self) -> None:
        parts = [_host_and_name(zone) for zone in self._surges]
        self._zones = {host: Suffixes([name for at, name in parts if at == host]) for host, _ in parts}

    def _exists(self, name: bytes, zone: bytes, now: i64) -> bool:
        if name == zone or self._names.holds(self._name_key(NAME, name), now):
            return True
        while len(name) > len(zone):
            if self._names.holds(self._name_key(DELEGATION, name), now):
                return True
            name = parent(name)
        return False

    def _asks_for_many(self, client: Address, now: i64) -> bool:
        """Every query is booked, so a sender that stays over the rate has no share among the few."""
        index = i64(self._resolvers.key_of(client) & (SENDERS - 1))
        booked_until = gcra.book(self._senders[index], SECOND // FEW_NAMES, now)
        self._senders[index] = min(booked_until, now + 2 * SECOND)
        return booked_until > now + SECOND

    def _takes_turn(
        self, client: Address, count: ZoneCount, is_proven: bool, is_relay: bool, now: i64
    ) -> bool:
        budget = count.room or max(count.level // self._context.workers, 1)
        # A server that is behind has a short queue, so its budget is spread over the second.
        gap, burst = SECOND // budget, max(budget // 50, FEW_NAMES) if count.room else budget
        if is_proven:
            return count.proven.allows(gap, burst if is_relay else 2 * burst, now)
        is_familiar = not count.room and self._resolvers.is_familiar(client, now)
        return is_familiar and count.familiar.allows(gap, burst, now)

    def _record(self, query: Packet, zone: bytes, count: ZoneCount, outcome: Outcome, now: i64) -> None:
        counter = count.alarm.counter
        if counter is not None:
            counter.count(query.size, outcome, now)
            if not counter.server:
                counter.server = address_text(query.destination)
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

    def _learn(self, key: u64, now: i64) -> bool:
        """Returns whether the key is new."""
        is_new = self._names.add(key, now)
        is_news = is_new and self._context.workers > 1
        if is_news and self._announcements.allows(SECOND // NAMES_ANNOUNCED, NAMES_ANNOUNCED, now):
            self._journal.announce(PeerUpdate(KNOWN_NAME, (key,)))
        return is_new

    def _name_key(self, role: u64, name: bytes) -> u64:
        return mix_bytes(mix(self._context.seed, role), name)
