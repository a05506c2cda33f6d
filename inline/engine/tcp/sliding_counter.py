"""Counts of recent handshakes, by when each began, so that old ones fall away without a sweep."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.table import column

BUCKET_BITS: Final = 28  # a bucket is about a quarter of a second
BUCKETS: Final = 64


@final
class SlidingCounter:
    def __init__(self) -> None:
        self.total: i64 = 0
        self._counts = column(BUCKETS)
        self._is_blank = True
        self._bucket: i64 = 0
        self._span: i64 = 1

    def clear(self) -> None:
        if not self._is_blank:
            for at in range(i64(BUCKETS)):
                self._counts[at] = 0
        self._is_blank = True
        self.total = 0

    def advance(self, now: i64, memory: i64) -> None:
        """From here on, count only what began in the last `memory` nanoseconds."""
        bucket = now >> BUCKET_BITS
        if not self._is_blank:
            for passed in range(max(self._bucket, bucket - BUCKETS), bucket):
                self._counts[(passed + 1) & (BUCKETS - 1)] = 0
        self._bucket = bucket
        self._span = memory >> BUCKET_BITS
        self.total = self._sum(0)

    def add(self, count: i64) -> None:
        self._counts[self._bucket & (BUCKETS - 1)] += count
        self._is_blank = False
        self.total += count

    def take(self, began: i64) -> None:
        """Stop counting one that began at this time, if it still counts."""
        bucket = min(began >> BUCKET_BITS, self._bucket)
        if self._bucket - bucket < self._span and self._counts[bucket & (BUCKETS - 1)] > 0:
            self._counts[bucket & (BUCKETS - 1)] -= 1
            self.total -= 1

    def older_than(self, age: i64) -> i64:
        """Those certain to be at least this old, give or take the rounding of `age` to buckets."""
        return self._sum((age >> BUCKET_BITS) + 1)

    def _sum(self, youngest: i64) -> i64:
        total: i64 = 0
        if not self._is_blank:
            for age in range(youngest, self._span):
                total += self._counts[(self._bucket - age) & (BUCKETS - 1)]
        return total
