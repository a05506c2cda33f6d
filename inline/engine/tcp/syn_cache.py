"""A memory of packets that made no entry. It has a fixed size, so a faster flood only shortens it.

It keeps a `DroppedSyn` for each SYN that was refused, and a bare *mark* for any other packet that a later one
must be matched to. Each is one 64-bit cell. A key may use any of eight cells, and a new key takes the oldest.

Under REFUSE_SYNS and CHALLENGE_SYNS the kernel reads and writes the same cells, so its `syn_cache.h`
changes with this file.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.table import column
from inline.units import SECOND
from inline.wire.hashing import mix

CELLS: Final = 8  # in a bucket, which is one cache line
# From its top, a cell has a 31-bit fingerprint, a 24-bit time in units of 17 ms, two flags and two counts.
UNIT_BITS: Final = 24
TIMES: Final = (1 << 24) - 1
ANSWERED: Final = 0x80
CHALLENGED: Final = 0x40
COUNT_BITS: Final = 3
MAX_COUNT: Final = 7
MARK: Final = 1
# Clients repeat a SYN after 1, 2, 3, 4 or 6 seconds.
LIFETIME: Final = 13 * SECOND // 2


@final
class DroppedSyn:
    def __init__(self) -> None:
        self.tries: i64 = 0  # that were refused; 0 if it is not remembered
        self.tried_at: i64 = 0  # the last of them
        self.early_repeats: i64 = 0  # which came too soon after a try to be another
        self.is_challenged = False
        self.is_answered = False


@final
class SynCache:
    def __init__(self, size: i64) -> None:
        buckets = buckets_for(size)
        self._cells = column(buckets * CELLS)
        self._mask = u64(buckets - 1)
        self._shared: memoryview | None = None
        self._prefetched: i64 = 0

    def share(self, cells: memoryview) -> None:
        self._shared, self._mask, self._cells = cells, u64(len(cells) // CELLS - 1), column(0)

    def prefetch(self, key: u64) -> None:
        """Cache misses are most of a SYN's cost. Started early, this one overlaps the other tables'."""
        self._prefetched = self._read(i64(key & self._mask) * CELLS)

    def recall(self, key: u64, syn: DroppedSyn, now: i64) -> bool:
        """Fill `syn` with what is remembered, and return whether anything is."""
        cell = self._find(key, now)
        syn.tries, syn.early_repeats = cell & MAX_COUNT, cell >> COUNT_BITS & MAX_COUNT
        syn.is_challenged, syn.is_answered = cell & CHALLENGED != 0, cell & ANSWERED != 0
        syn.tried_at = _time_of(cell, now)
        return cell != 0

    def keep(self, key: u64, syn: DroppedSyn, now: i64) -> None:
        counts = min(syn.early_repeats, MAX_COUNT) << COUNT_BITS | min(syn.tries, MAX_COUNT)
        flags = (CHALLENGED if syn.is_challenged else 0) | (ANSWERED if syn.is_answered else 0)
        self._store(key, flags | counts, syn.tried_at, now)

    def mark(self, key: u64, now: i64) -> None:
        self._store(key, MARK, now, now)

    def holds(self, key: u64, now: i64) -> bool:
        return self._find(key, now) != 0

    def age_of(self, key: u64, now: i64) -> i64:
        """For a key that it holds."""
        return now - _time_of(self._find(key, now), now)

    def forget(self, key: u64) -> None:
        first = i64(key & self._mask) * CELLS
        for at in range(first, first + CELLS):
            if self._read(at) >> 32 == i64(key >> 33):
                self._write(at, 0)

    def _find(self, key: u64, now: i64) -> i64:
        """The key's cell, or 0."""
        first = i64(key & self._mask) * CELLS
        for at in range(first, first + CELLS):
            cell = self._read(at)
            if cell >> 32 == i64(key >> 33):
                return cell if now - _time_of(cell, now) <= LIFETIME else i64(0)
        return 0

    def _store(self, key: u64, low_byte: i64, when: i64, now: i64) -> None:
        first, fingerprint = i64(key & self._mask) * CELLS, i64(key >> 33)
        chosen = first
        greatest: i64 = -1
        for at in range(first, first + CELLS):
            cell = self._read(at)
            if cell >> 32 == fingerprint:
                chosen = at
                break
            age = _age(cell, now) if cell else i64(TIMES)
            if age > greatest:
                chosen, greatest = at, age
        time = (when >> UNIT_BITS) & TIMES
        self._write(chosen, fingerprint << 32 | time << 8 | low_byte)

    def _read(self, at: i64) -> i64:
        return self._cells[at] if self._shared is None else i64(self._shared[at])

    def _write(self, at: i64, cell: i64) -> None:
        if self._shared is None:
            self._cells[at] = cell
        else:
            self._shared[at] = cell


def syn_key(source_key: u64, sequence: i64) -> u64:
    return mix(source_key, u64(sequence))


def port_key(source_key: u64, client_port: i64) -> u64:
    return mix(source_key, u64(client_port | 1 << 32))


def buckets_for(size: int) -> int:
    return 1 << max(size // CELLS - 1, 0).bit_length()


def _age(cell: i64, now: i64) -> i64:
    return ((now >> UNIT_BITS) - (cell >> 8)) & TIMES


def _time_of(cell: i64, now: i64) -> i64:
    return ((now >> UNIT_BITS) - _age(cell, now)) << UNIT_BITS
