"""The connection table: one entry for each connection, in the lane of its state."""

from typing import Final, final

from mypy_extensions import i32, i64, u64

from inline.engine.table import ABSENT, Table, column, narrow_column, wide_column
from inline.engine.tcp import ipvs_states
from inline.engine.tcp.caps import OpenConnections
from inline.engine.tcp.handshake import CLOSED, OPEN
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.room import DIRECT
from inline.engine.tcp.segment import Segment
from inline.engine.tcp.sequence import UNKNOWN
from inline.engine.tcp.target import SCOPES
from inline.units import SECOND
from inline.wire.hashing import mix

# Half-open entries go last, because their number is what tells a flood from a busy day.
EVICTION_ORDER: Final = bytes(
    (
        *(
            ipvs_states.CLOSE,
            ipvs_states.TIME_WAIT,
            ipvs_states.LAST_ACK,
            ipvs_states.CLOSE_WAIT,
            ipvs_states.FIN_WAIT,
        ),
        *(
            ipvs_states.LISTEN,
            ipvs_states.SYN_SENT,
            ipvs_states.ESTABLISHED,
            ipvs_states.SYN_RECV,
            ipvs_states.SYNACK,
        ),
    )
)
IDLE: Final = 60 * SECOND
FEW_PACKETS: Final = 8


@final
class Connections:
    def __init__(self, policy: Policy, seed: u64) -> None:
        size = policy.max_table_size
        self.policy = policy
        self.table = Table(size, ipvs_states.STATE_COUNT)
        self.held = OpenConnections()
        self.stage = column(size)  # of the handshake
        self.way = column(size)  # by which its SYN came in
        self._counted_by = narrow_column(size * SCOPES)  # the slots of targets
        self._holder = wide_column(size)  # the client that it counts against, while it is OPEN; or 0
        self.opened = column(size)
        self.first = column(size)  # the client's initial sequence number
        self.client_next = column(size)
        self.server_next = column(size)
        self.earlier_reply = column(size)  # a server that uses cookies may answer twice, differently
        self.packets = column(size)  # from the client; 0 marks a free slot
        self._touched = column(size)
        self.evictions: i64 = 0
        self.swept: i64 = 0
        self._random = seed
        self._countdowns = column(FEW_PACKETS + 1)

    def half_open(self) -> i64:
        return self.table.count(ipvs_states.SYN_RECV) + self.table.count(ipvs_states.SYNACK)

    def state(self, slot: i64) -> i64:
        return self.table.lane_of(slot)

    def find(self, key: u64, now: i64) -> i64:
        slot = self.table.find(key)
        if slot != ABSENT and self._has_expired(slot, now):
            self.remove(slot)
            return ABSENT
        return slot

    def open(self, key: u64, now: i64) -> i64:
        """A blank entry in the state NONE, in place of any that the key had."""
        slot = self.table.find(key)
        if slot == ABSENT:
            if self.table.is_full():
                self._evict()
            slot = self.table.insert(key, ipvs_states.NONE)
        else:
            self.table.touch(slot, ipvs_states.NONE)
        self.enter(slot, CLOSED)
        self.way[slot] = DIRECT
        self.opened[slot] = self._touched[slot] = now
        self.first[slot] = self.client_next[slot] = UNKNOWN
        self.server_next[slot] = self.earlier_reply[slot] = UNKNOWN
        self.packets[slot] = 1
        return slot

    def enter(self, slot: i64, stage: i64) -> None:
        self.stage[slot] = stage
        if self._holder[slot] != 0:
            self.held.close(self._holder[slot])
            self._holder[slot] = 0

    def hold(self, slot: i64, segment: Segment) -> None:
        """The handshake is proven, so the connection is this client's until it leaves the stage."""
        self.enter(slot, OPEN)
        if segment.policy.max_open_per_client > 0:
            self._holder[slot] = segment.cap_key()
            self.held.open(segment.cap_key())

    def counted_by(self, slot: i64, scope: i64) -> i64:
        return i64(self._counted_by[slot * SCOPES + scope])

    def set_counted(self, slot: i64, targets: tuple[i64, i64, i64]) -> None:
        at = slot * SCOPES
        self._counted_by[at], self._counted_by[at + 1] = i32(targets[0]), i32(targets[1])
        self._counted_by[at + 2] = i32(targets[2])

    def move(self, slot: i64, state: i64, now: i64) -> None:
        self.table.touch(slot, state)
        self._touched[slot] = now

    def expire(self, now: i64, budget: i64) -> None:
        """Remove up to `budget` entries whose time is up, the half-open first."""
        for state in range(i64(ipvs_states.STATE_COUNT)):
            slot = self.table.oldest(state)
            while budget > 0 and slot != ABSENT and self._has_expired(slot, now):
                self.remove(slot)
                budget -= 1
                slot = self.table.oldest(state)

    def sweep(self, visits: i64, now: i64) -> None:
        """IPVS's `drop_entry`: visit a run of slots from a random start, and remove the doubtful."""
        size = self.table.capacity
        self._random = mix(self._random, 1)
        start = i64(self._random >> 1) % size
        for step in range(visits):
            slot = (start + step) % size
            if self.packets[slot] > 0 and self._is_doubtful(slot, now):
                self.remove(slot)
                self.swept += 1

    def _is_doubtful(self, slot: i64, now: i64) -> bool:
        state, packets = self.state(slot), self.packets[slot]
        if state != ipvs_states.ESTABLISHED:
            return state in (ipvs_states.SYN_RECV, ipvs_states.SYNACK)
        if now - self._touched[slot] < IDLE or packets > FEW_PACKETS:
            return False
        # An idle entry that saw n packets goes at one visit in n.
        self._countdowns[packets] -= 1
        if self._countdowns[packets] > 0:
            return False
        self._countdowns[packets] = packets
        return True

    def _has_expired(self, slot: i64, now: i64) -> bool:
        return now - self._touched[slot] >= self.policy.timeouts[self.state(slot)]

    def _evict(self) -> None:
        at: i64 = 0
        while self.table.count(EVICTION_ORDER[at]) == 0:
            at += 1
        self.remove(self.table.oldest(EVICTION_ORDER[at]))
        self.evictions += 1

    def remove(self, slot: i64) -> None:
        self.enter(slot, CLOSED)
        self.packets[slot] = 0
        self.table.remove(slot)
