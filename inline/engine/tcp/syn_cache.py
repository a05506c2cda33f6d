"""A memory of packets that made no entry. It has a fixed size, so a faster flood only shortens it.

Under REFUSE_SYNS and CHALLENGE_SYNS the kernel reads and writes the same cells, so its `syn_cache.h`
changes with this file.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.table import column
from inline.units import SECOND

WAYS: Final = 4  # cells that one key may use; a new key replaces the oldest of them
# A cell is a 31-bit fingerprint, a 24-bit time in units of 17 ms, and 8 bits of the caller's notes.
UNIT_BITS: Final = 24
TIMES: Final = (1 << 24) - 1
NOTES: Final = 0xFF
# Clients repeat a SYN after 1, 2, 3, 4 or 6 seconds.
LIFETIME: Final = 13 * SECOND // 2


@final
class SynCache:
    def __init__(self, size: i64) -> None:
        buckets = buckets_for(size)
        self._cells = column(buckets * WAYS)
        self._mask = u64(buckets - 1)
        self._shared: memoryview | None = None
        self._prefetched: i64 = 0

    def share(self, cells: memoryview) -> None:
        self._shared, self._mask, self._cells = cells, u64(len(cells) // WAYS - 1), column(0)

    def prefetch(self, key: u64) -> None:
        """Cache misses are most of a SYN's cost. Started early, this one overlaps the other tables'."""
        self._prefetched = self._read(i64(key & self._mask) * WAYS)

    def look(self, key: u64, now: i64) -> tuple[i64, i64]:
        """The notes and the time that were kept for the key. The notes are 0 if it is not remembered."""
        first = i64(key & self._mask) * WAYS
        for at in range(first, first + WAYS):
            cell = self._read(at)
            if cell >> 32 == i64(key >> 33):
                seen_at = ((now >> UNIT_BITS) - _age(cell, now)) << UNIT_BITS
                return (cell & NOTES if now - seen_at <= LIFETIME else 0), seen_at
        return 0, 0

    def note(self, key: u64, notes: i64, when: i64, now: i64) -> None:
        first, fingerprint = i64(key & self._mask) * WAYS, i64(key >> 33)
        chosen = first
        greatest: i64 = -1
        for at in range(first, first + WAYS):
            cell = self._read(at)
            if cell >> 32 == fingerprint:
                chosen = at
                break
            age = _age(cell, now) if cell else TIMES
            if age > greatest:
                chosen, greatest = at, age
        time = (when >> UNIT_BITS) & TIMES
        self._write(chosen, fingerprint << 32 | time << 8 | notes)

    def forget(self, key: u64) -> None:
        first = i64(key & self._mask) * WAYS
        for at in range(first, first + WAYS):
            if self._read(at) >> 32 == i64(key >> 33):
                self._write(at, 0)

    def _read(self, at: i64) -> i64:
        return self._cells[at] if self._shared is None else self._shared[at]

    def _write(self, at: i64, cell: i64) -> None:
        if self._shared is None:
            self._cells[at] = cell
        else:
            self._shared[at] = cell


def buckets_for(size: int) -> int:
    return 1 << max(size // WAYS - 1, 0).bit_length()


def _age(cell: i64, now: i64) -> i64:
    return ((now >> UNIT_BITS) - (cell >> 8)) & TIMES
