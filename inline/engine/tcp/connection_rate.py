"""The cap on new connections from one prefix. Only proven handshakes are charged: SYNs can be forged."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine import gcra
from inline.engine.guard import Context
from inline.engine.table import ABSENT, Table, column
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.reasons import CONNECTION_RATE
from inline.units import SECOND
from inline.wire.address import Address, is_ipv4, prefix_of
from inline.wire.hashing import mix_address

MAX_PREFIXES: Final = 32_768
MAX_DEBT: Final = 15 * SECOND  # beyond the burst, for handshakes that were all under way at once


@final
class ConnectionRate:
    def __init__(self, context: Context, policy: Policy) -> None:
        self.policy = policy
        self.table = Table(MAX_PREFIXES)
        self.evictions: i64 = 0
        self._context = context
        self._booked_until = column(MAX_PREFIXES)
        self._second = column(MAX_PREFIXES)
        self._attempts = column(MAX_PREFIXES)  # in that second

    def length_for(self, client: Address) -> i64:
        return self.policy.ipv4_prefix_length if is_ipv4(client) else self.policy.ipv6_prefix_length

    def key_of(self, client: Address) -> u64:
        return mix_address(self._context.seed ^ 2, prefix_of(client, self.length_for(client)))

    def charge(self, client: Address, now: i64) -> None:
        limit, meter = self.policy.connections_per_second, self._context.journal.meter
        if limit == 0 and meter is None:
            return
        key = self.key_of(client)
        slot = self.table.find(key)
        if slot == ABSENT:
            self.evictions += self.table.is_full() and self._booked_until[self.table.oldest()] > now
            slot = self.table.insert(key)
            self._booked_until[slot] = self._attempts[slot] = 0
        if limit > 0:
            gap = SECOND // limit
            deepest = now + self.policy.connection_burst * gap + MAX_DEBT
            self._booked_until[slot] = min(gcra.book(self._booked_until[slot], gap, now), deepest)
        rate = self._count(slot, now)
        if meter is not None:
            meter.measure(CONNECTION_RATE, key, client, b"", rate, limit, now)

    def refuse(self, client: Address, now: i64) -> i64:
        """0 if the prefix may connect; otherwise how many times it has tried in this second."""
        slot = self.table.find(self.key_of(client))
        gap = SECOND // self.policy.connections_per_second
        if slot == ABSENT or gcra.conforms(self._booked_until[slot], gap, self.policy.connection_burst, now):
            return 0
        return self._count(slot, now)

    def _count(self, slot: i64, now: i64) -> i64:
        self.table.touch(slot)
        if self._second[slot] != now // SECOND:
            self._second[slot], self._attempts[slot] = now // SECOND, 0
        self._attempts[slot] += 1
        return self._attempts[slot]
