"""What every detector of floods is made of: a count of the recent past, and an alarm on that count."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.attack_counter import AttackCounter
from inline.engine.journal import Journal
from inline.engine.table import column

LONG_AGO: Final = -(1 << 61)
FOREVER: Final = 1 << 61
BUCKET_BITS: Final = 28  # by default, a bucket is about a quarter of a second
BUCKETS: Final = 64
NO_COUNTS: Final = column(0)


@final
class Alarm:
    """Says when an attack on one target begins and ends.

    It goes on when a load reaches its level. From then on half of the level keeps it on, so that a flood near
    the level does not make it flap, and it ends a `hold` after the load was last that high, so that pulses
    are one attack. A detector whose evidence is more than one number sets `busy_at` itself. The level and the
    hold are given with each call, because the rules can be reloaded while the alarm is on.
    """

    def __init__(self) -> None:
        self.counter: AttackCounter | None = None  # while the alarm is on
        self.busy_at: i64 = LONG_AGO

    def measure(self, load: i64, level: i64, now: i64) -> bool:
        """Whether the load is high enough to turn the alarm on, or to keep it on."""
        is_high = (load if self.counter is None else 2 * load) >= level
        if is_high:
            self.busy_at = now
        return is_high

    def is_held(self, hold: i64, now: i64) -> bool:
        # Either way round, so that a clock which is set back cannot keep it on.
        return -hold < now - self.busy_at < hold

    def start(self, counter: AttackCounter, detail: str, journal: Journal, now: i64) -> None:
        self.counter = counter
        journal.start_attack(counter, detail, now)

    def end(self, detail: str, journal: Journal, now: i64) -> None:
        """Does nothing if the alarm is off."""
        counter, self.counter = self.counter, None
        if counter is not None:
            journal.end_attack(counter, detail, now)


@final
class SlidingCounter:
    """Counts recent events by when each began, so that old ones fall away without a sweep.

    The clock is cut into buckets of one `width`, and the newest few are kept in a ring, whose size must be a
    power of two. `advance` empties those that have grown too old, and costs one comparison within a bucket.
    One bucket of a second counts by the clock's seconds, as BIND does. Two give a smooth rate; see `overlap`.
    Many narrow ones tell how old the events are. A flood makes many counters, so storage is taken late.
    """

    def __init__(self, width: i64 = 1 << BUCKET_BITS, buckets: i64 = BUCKETS) -> None:
        self.total: i64 = 0
        self._counts = NO_COUNTS
        self._width = width
        self._mask: i64 = buckets - 1
        self._span = buckets  # how many of them count
        self._bucket: i64 = 0
        self._bucket_ends: i64 = LONG_AGO

    def advance(self, now: i64, memory: i64 = FOREVER) -> None:
        """From here on, count only what began in the last `memory` nanoseconds, and fits in the ring."""
        if now < self._bucket_ends:
            return
        bucket, span = now // self._width, min(memory // self._width, self._mask + 1)
        if len(self._counts):
            for old in range(self._bucket - self._span + 1, min(bucket - span, self._bucket) + 1):
                self.total -= self._counts[old & self._mask]
                self._counts[old & self._mask] = 0
        self._bucket, self._span, self._bucket_ends = bucket, span, (bucket + 1) * self._width

    def add(self, count: i64, age: i64 = 0) -> None:
        """Add to the newest bucket, or to the one that is `age` buckets older."""
        if not len(self._counts):
            self._counts = column(self._mask + 1)
        self._counts[(self._bucket - age) & self._mask] += count
        self.total += count

    def count(self, count: i64, now: i64) -> i64:
        """Advance and add. Returns the new total."""
        self.advance(now)
        self.add(count)
        return self.total

    def take(self, began: i64) -> None:
        """Stop counting one that began at this time, if it still counts."""
        age = max(self._bucket - began // self._width, 0)
        if self.at(age) > 0:
            self.add(-1, age)

    def clear(self) -> None:
        self.total, self._counts = 0, NO_COUNTS

    def at(self, age: i64) -> i64:
        """The count of the bucket that is so many buckets older than the newest."""
        if age >= self._span or not len(self._counts):
            return 0
        return self._counts[(self._bucket - age) & self._mask]

    def overlap(self, now: i64) -> float:
        """How much of the bucket before the newest lies within one width of now.

        So `at(0) + at(1) * overlap(now)` estimates the count of the last width, and moves smoothly.
        """
        return min(float(self._bucket_ends - now) / float(self._width), 1.0)

    def older_than(self, age: i64) -> i64:
        """Those certain to be at least this old, give or take the rounding of `age` to buckets."""
        return self._without_newest(age // self._width + 1)

    def newer_than(self, age: i64) -> i64:
        return self.total - self.older_than(age)

    def begun_by(self, time: i64) -> i64:
        """Those that began no later than the bucket of this time."""
        return self._without_newest(min(self._bucket - time // self._width, self._span))

    def age_of_oldest(self) -> i64:
        """To within a bucket, and never too great."""
        age = self._span - 1
        while age > 0 and self.at(age) == 0:
            age -= 1
        return max(age - 1, 0) * self._width

    def heaviest_half_second(self) -> i64:
        """The most in two neighbouring buckets, which at the default width are half a second."""
        heaviest: i64 = 0
        for age in range(self._span):
            heaviest = max(heaviest, self.at(age) + self.at(age + 1))
        return heaviest

    def _without_newest(self, buckets: i64) -> i64:
        older = self.total
        for age in range(buckets):
            older -= self.at(age)
        return older
