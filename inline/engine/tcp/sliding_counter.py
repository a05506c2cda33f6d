"""Counts of recent handshakes, by when each began, so that old ones fall away without a sweep."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.table import column
from inline.units import SECOND

BUCKET_BITS: Final = 28  # a bucket is about a quarter of a second
BUCKETS: Final = 64
NO_COUNTS: Final = column(0)

LONG_AGO: Final = -(1 << 61)
LATE: Final = 6 * SECOND // 10  # longer than nearly every round trip
OVERDUE: Final = 2 * SECOND  # time enough to repeat a SYN and finish
LOST: Final = 4 * SECOND  # the same, for stacks that wait three seconds


@final
class SlidingCounter:
    """Call `advance` whenever the time enters a new bucket. A flood makes many, so storage is taken late."""

    def __init__(self) -> None:
        self.total: i64 = 0
        self._counts = NO_COUNTS
        self._bucket: i64 = 0
        self._span: i64 = 1

    def advance(self, now: i64, memory: i64) -> None:
        """From here on, count only what began in the last `memory` nanoseconds."""
        bucket, span = now >> BUCKET_BITS, memory >> BUCKET_BITS
        if len(self._counts):
            for old in range(self._bucket - self._span + 1, min(bucket - span, self._bucket) + 1):
                self.total -= self._counts[old & (BUCKETS - 1)]
                self._counts[old & (BUCKETS - 1)] = 0
        self._bucket, self._span = bucket, span

    def add(self, count: i64) -> None:
        if not len(self._counts):
            self._counts = column(BUCKETS)
        self._counts[self._bucket & (BUCKETS - 1)] += count
        self.total += count

    def take(self, began: i64) -> None:
        """Stop counting one that began at this time, if it still counts."""
        age = max(self._bucket - (began >> BUCKET_BITS), 0)
        if self._at(age) > 0:
            self._counts[(self._bucket - age) & (BUCKETS - 1)] -= 1
            self.total -= 1

    def older_than(self, age: i64) -> i64:
        """Those certain to be at least this old, give or take the rounding of `age` to buckets."""
        return self._without_newest((age >> BUCKET_BITS) + 1)

    def newer_than(self, age: i64) -> i64:
        return self.total - self.older_than(age)

    def begun_by(self, time: i64) -> i64:
        """Those that began no later than the bucket of this time."""
        return self._without_newest(min(self._bucket - (time >> BUCKET_BITS), BUCKETS))

    def heaviest_half_second(self) -> i64:
        heaviest: i64 = 0
        for age in range(self._span):
            heaviest = max(heaviest, self._at(age) + self._at(age + 1))
        return heaviest

    def _without_newest(self, buckets: i64) -> i64:
        older = self.total
        for age in range(buckets):
            older -= self._at(age)
        return older

    def _at(self, age: i64) -> i64:
        if age >= self._span or not len(self._counts):
            return 0
        return self._counts[(self._bucket - age) & (BUCKETS - 1)]
