"""A memory of packets that made no entry. It has a fixed size, so a faster flood only shortens it."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.table import column
from inline.units import SECOND

WAYS: Final = 4  # cells that one key may use; a new packet replaces the oldest of them
# A cell is a 31-bit fingerprint, a 28-bit time in units of 17 ms, and a 4-bit count.
UNIT_BITS: Final = 24
TIMES: Final = (1 << 28) - 1
MAX_COUNT: Final = 15
# Clients repeat a SYN after 1, 2, 3, 4 or 6 seconds.
LIFETIME: Final = 13 * SECOND // 2


@final
class SynCache:
    """Call `look`, read `count` and `seen_at`, and then `note` or `forget` what was looked for."""

    def __init__(self, size: i64) -> None:
        buckets = 1 << max(int(size) // WAYS - 1, 0).bit_length()
        self.count: i64 = 0
        self.seen_at: i64 = 0
        self._cells = column(buckets * WAYS)
        self._mask = u64(buckets - 1)
        self._prefetched: i64 = 0
        self._at: i64 = 0
        self._fingerprint: i64 = 0

    def prefetch(self, key: u64) -> None:
        """Cache misses are most of a SYN's cost. Started early, this one overlaps the other tables'."""
        self._prefetched = self._cells[i64(key & self._mask) * WAYS]

    def look(self, key: u64, now: i64) -> None:
        cells = self._cells
        first = i64(key & self._mask) * WAYS
        fingerprint = i64(key >> 33)
        clock = now >> UNIT_BITS
        self._fingerprint = fingerprint
        self.count = 0
        greatest: i64 = -1
        for at in range(first, first + WAYS):
            cell = cells[at]
            age = (clock - (cell >> 4)) & TIMES if cell else TIMES
            if cell >> 32 == fingerprint:
                self._at = at
                self.seen_at = (clock - age) << UNIT_BITS
                self.count = cell & MAX_COUNT if now - self.seen_at <= LIFETIME else 0
                return
            if age > greatest:
                self._at, greatest = at, age

    def note(self, count: i64, when: i64) -> None:
        time = (when >> UNIT_BITS) & TIMES
        self._cells[self._at] = self._fingerprint << 32 | time << 4 | min(count, MAX_COUNT)

    def forget(self) -> None:
        self._cells[self._at] = 0
