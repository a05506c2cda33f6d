"""The one table that every stateful part of the engine is built on."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64, u64

ABSENT: Final = -1


def column(size: i64) -> vec[i64]:
    """Storage for one field of every entry, indexed by slot."""
    return vec[i64]([0] * int(size))


def wide_column(size: i64) -> vec[u64]:
    return vec[u64]([0] * int(size))


def narrow_column(size: i64, value: int = 0) -> vec[i32]:
    return vec[i32]([value] * int(size))


@final
class Table:
    """Gives each 64-bit key a slot in the caller's columns, and keeps slots in order of use.

    All memory is taken at the start and every operation is constant time, so there is no rehash, sweep
    or garbage collection to stall the loop. Keys must come from `hashing.mix` with a secret seed. They are
    fingerprints: two of a million entries collide once in 30 million tables, and then share a slot.

    Each slot is in one lane, a list from least to most recently touched. With a lane for each timeout,
    the next entry to expire is always `oldest(lane)`.
    """

    def __init__(self, capacity: i64, lanes: i64 = 1) -> None:
        buckets = 1 << int(capacity).bit_length()
        self.capacity = capacity
        self.size: i64 = 0
        self._mask = u64(buckets - 1)
        self._keys = wide_column(capacity)
        # The next slot in the bucket, or in the free list. Each bucket's head comes after the slots.
        self._next = narrow_column(capacity + buckets, ABSENT)
        # With a link back, an eviction only writes to memory, and so waits for no cache miss.
        self._previous = narrow_column(capacity)
        self._free: i64 = ABSENT
        self._lanes = narrow_column(capacity)
        self._counts = column(lanes)
        # Each lane is a ring through one extra slot, at `capacity + lane`.
        self._older = narrow_column(capacity + lanes)
        self._newer = narrow_column(capacity + lanes)
        for anchor in range(capacity, capacity + lanes):
            self._older[anchor] = self._newer[anchor] = i32(anchor)

    def is_full(self) -> bool:
        return self.size == self.capacity

    def count(self, lane: i64) -> i64:
        return self._counts[lane]

    def lane_of(self, slot: i64) -> i64:
        return i64(self._lanes[slot])

    def key_of(self, slot: i64) -> u64:
        return self._keys[slot]

    def find(self, key: u64) -> i64:
        slot = i64(self._next[self._head_of(key)])
        while slot != ABSENT and self._keys[slot] != key:
            slot = i64(self._next[slot])
        return slot

    def insert(self, key: u64, lane: i64 = 0) -> i64:
        """Give a new key a slot, whose columns hold stale values. A full table evicts the lane's oldest."""
        if self.is_full():
            self.remove(self.oldest(lane))
        slot = self._free
        if slot == ABSENT:
            slot = self.size
        else:
            self._free = i64(self._next[slot])
        head = self._head_of(key)
        self._keys[slot] = key
        self._chain(slot, i64(self._next[head]))
        self._chain(head, slot)
        self._link(slot, lane)
        self.size += 1
        return slot

    def remove(self, slot: i64) -> None:
        if slot == ABSENT:
            raise LookupError("no entry to remove")
        self._chain(i64(self._previous[slot]), i64(self._next[slot]))
        self._unlink(slot)
        self._next[slot] = i32(self._free)
        self._free = slot
        self.size -= 1

    def touch(self, slot: i64, lane: i64 = 0) -> None:
        """Make the slot the newest of a lane, which need not be the one it was in."""
        if i64(self._newer[slot]) != self.capacity + lane:
            self._unlink(slot)
            self._link(slot, lane)

    def oldest(self, lane: i64 = 0) -> i64:
        return self.newer(self.capacity + lane)

    def expendable(self, plentiful: i64, valued: i64) -> i64:
        """The slot to evict from a full table of two lanes. A quarter of the room is kept for the first."""
        return self.oldest(plentiful if self.count(plentiful) > self.capacity // 4 else valued)

    def newest(self, lane: i64 = 0) -> i64:
        return self.older(self.capacity + lane)

    def newer(self, slot: i64) -> i64:
        neighbour = i64(self._newer[slot])
        return neighbour if neighbour < self.capacity else i64(ABSENT)

    def older(self, slot: i64) -> i64:
        neighbour = i64(self._older[slot])
        return neighbour if neighbour < self.capacity else i64(ABSENT)

    def _head_of(self, key: u64) -> i64:
        return self.capacity + i64(key & self._mask)

    def _chain(self, before: i64, after: i64) -> None:
        self._next[before] = i32(after)
        if after != ABSENT:
            self._previous[after] = i32(before)

    def _link(self, slot: i64, lane: i64) -> None:
        anchor = self.capacity + lane
        last = self._older[anchor]
        self._older[slot] = last
        self._newer[slot] = i32(anchor)
        self._newer[i64(last)] = i32(slot)
        self._older[anchor] = i32(slot)
        self._lanes[slot] = i32(lane)
        self._counts[lane] += 1

    def _unlink(self, slot: i64) -> None:
        older, newer = self._older[slot], self._newer[slot]
        self._newer[i64(older)] = newer
        self._older[i64(newer)] = older
        self._counts[self.lane_of(slot)] -= 1
