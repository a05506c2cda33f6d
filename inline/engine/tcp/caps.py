"""The caps on real hosts: `connections_per_second` for each prefix, and `max_open_per_client`.

Only proven handshakes are charged, because anyone can forge a client's SYNs.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine import gcra
from inline.engine.guard import Context
from inline.engine.journal import Journal
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.table import ABSENT, Table, column
from inline.engine.tcp.reasons import CONNECTION_RATE, MAX_OPEN
from inline.engine.tcp.segment import CLIENT_LENGTH, Segment
from inline.units import SECOND
from inline.wire.address import full_length, is_ipv4, prefix_of
from inline.wire.hashing import mix_address

MAX_PREFIXES: Final = 32_768
MAX_DEBT: Final = 15 * SECOND  # beyond the burst, for handshakes that were all under way at once
MAX_CLIENTS: Final = 65_536
# Lanes. Forged SYNs make entries too, but only in the first.
HOLDS_NONE: Final = 0
HOLDS_SOME: Final = 1


@final
class OpenConnections:
    def __init__(self) -> None:
        self.table = Table(MAX_CLIENTS, 2)
        self.evictions: i64 = 0
        self._open = column(MAX_CLIENTS)
        self._opening = column(MAX_CLIENTS)  # SYNs let through and not yet proven, since the time below
        self._opening_since = column(MAX_CLIENTS)

    def judge(self, segment: Segment, journal: Journal, now: i64) -> Outcome:
        slot, limit = self.table.find(segment.cap_key()), segment.policy.max_open_per_client
        if slot == ABSENT or self._open[slot] < limit:
            return ACCEPTED
        client, held, outcome = segment.client, self._open[slot], segment.policy.outcome(MAX_OPEN)
        length = min(full_length(client), CLIENT_LENGTH)
        if journal.explaining:
            journal.trace(f"the client's /{length} holds {held} connections, and may hold {limit}")
        journal.history.note(
            segment.cap_key(), client, length, outcome, segment.service_name(), held, limit, now
        )
        return outcome

    def could_overshoot(self, client: u64, limit: i64, now: i64) -> bool:
        """Whether it would reach the limit if those that it began within a second all finished."""
        slot = self.table.find(client)
        is_opening = slot != ABSENT and now - self._opening_since[slot] < SECOND
        return is_opening and self._open[slot] + self._opening[slot] >= limit

    def begin(self, client: u64, now: i64) -> None:
        slot = self._slot(client)
        if self._opening[slot] == 0 or now - self._opening_since[slot] >= SECOND:
            self._opening[slot], self._opening_since[slot] = 0, now
        self._opening[slot] += 1

    def open(self, client: u64) -> None:
        slot = self._slot(client)
        self._open[slot] += 1
        self._opening[slot] = max(self._opening[slot] - 1, 0)
        self.table.touch(slot, HOLDS_SOME)

    def close(self, client: u64) -> None:
        slot = self.table.find(client)
        if slot != ABSENT and self._open[slot] > 0:
            self._open[slot] -= 1
            if self._open[slot] == 0:
                self.table.touch(slot, HOLDS_NONE)

    def _slot(self, client: u64) -> i64:
        table = self.table
        slot = table.find(client)
        if slot == ABSENT:
            if table.is_full():
                victim = table.expendable(HOLDS_NONE, HOLDS_SOME)
                self.evictions += self._open[victim] > 0
                table.remove(victim)
            slot = table.insert(client, HOLDS_NONE)
            self._open[slot] = self._opening[slot] = 0
        return slot


@final
class ConnectionRate:
    def __init__(self, context: Context) -> None:
        self.table = Table(MAX_PREFIXES)
        self.evictions: i64 = 0
        self._context = context
        self._booked_until = column(MAX_PREFIXES)
        self._second = column(MAX_PREFIXES)
        self._attempts = column(MAX_PREFIXES)  # in that second

    def _length_for(self, segment: Segment) -> i64:
        policy = segment.policy
        return policy.ipv4_prefix_length if is_ipv4(segment.client) else policy.ipv6_prefix_length

    def _key_of(self, segment: Segment) -> u64:
        prefix = prefix_of(segment.client, self._length_for(segment))
        return mix_address(self._context.seed ^ 2 ^ segment.host_key, prefix)

    def charge(self, segment: Segment, now: i64) -> None:
        limit, meter = segment.policy.connections_per_second, self._context.journal.meter
        if limit == 0 and meter is None:
            return
        key = self._key_of(segment)
        slot = self.table.find(key)
        if slot == ABSENT:
            if self.table.is_full() and self._booked_until[self.table.oldest()] > now:
                self.evictions += 1
            slot = self.table.insert(key)
            self._booked_until[slot] = self._attempts[slot] = 0
        if limit > 0:
            gap = SECOND // limit
            deepest = now + segment.policy.connection_burst * gap + MAX_DEBT
            self._booked_until[slot] = min(gcra.book(self._booked_until[slot], gap, now), deepest)
        rate = self._count(slot, now)
        if meter is not None:
            meter.measure(CONNECTION_RATE, key, segment.client, b"", rate, limit, now)

    def judge(self, segment: Segment, now: i64) -> Outcome:
        client, policy, journal = segment.client, segment.policy, self._context.journal
        key, limit = self._key_of(segment), policy.connections_per_second
        slot, gap = self.table.find(key), SECOND // limit
        if slot == ABSENT or gcra.conforms(self._booked_until[slot], gap, policy.connection_burst, now):
            return ACCEPTED
        attempts, length, outcome = (
            self._count(slot, now),
            self._length_for(segment),
            policy.outcome(CONNECTION_RATE),
        )
        if journal.explaining:
            journal.trace(
                f"the client's /{length} has used its burst of {policy.connection_burst} connections,"
                f" and earns {limit} a second; this is attempt {attempts} in this second"
            )
        journal.history.note(key, client, length, outcome, segment.service_name(), attempts, limit, now)
        return outcome

    def _count(self, slot: i64, now: i64) -> i64:
        self.table.touch(slot)
        if self._second[slot] != now // SECOND:
            self._second[slot], self._attempts[slot] = now // SECOND, 0
        self._attempts[slot] += 1
        return self._attempts[slot]
