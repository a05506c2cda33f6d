"""What weighted samples say of a rate: now, and usually."""

import math
from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import SlidingCounter
from inline.engine.floods.sampling import Sample
from inline.units import SECOND

USUAL_SECONDS: Final = 600  # what has lasted so long, and harmed nothing, is usual
DECAY: Final = 1 - 1 / USUAL_SECONDS
FAR_ABOVE: Final = 3  # times the usual rate


@final
class Load:
    """The traffic of one second."""

    def __init__(self) -> None:
        self.packets = 0.0
        self.size = 0.0  # in bytes
        self.variance = 0.0  # of `packets`, from sampling

    def add(self, sample: Sample) -> None:
        self.packets += float(sample.packets)
        self.size += float(sample.size)
        self.variance += float(sample.packets * (sample.packets - 1))

    def include(self, other: "Load") -> None:
        self.packets += other.packets
        self.size += other.size
        self.variance += other.variance

    def certainty(self) -> float:
        """The share of the estimate that chance does not explain; low if a few heavy samples made it."""
        return max(0.0, 1 - 2 * math.sqrt(self.variance) / self.packets) if self.packets > 0 else 0.0


def load_of(samples: list[Sample]) -> Load:
    load = Load()
    for sample in samples:
        load.add(sample)
    return load


def last_second(counter: SlidingCounter, now: i64) -> float:
    """Of a counter with two buckets of a second."""
    counter.advance(now)
    return float(counter.at(0)) + float(counter.at(1)) * counter.overlap(now)


@final
class Trend:
    """A count a second, and its usual value: the mean since the trend was made, weighted to the last minutes.

    A second joins the mean only when the next is over, so that a flood's beginning can still be left out.
    """

    def __init__(self, now: i64) -> None:
        self.since = now
        self._recent = SlidingCounter(SECOND, 2)
        self._second: i64 = now // SECOND
        self._skipped: i64 = self._second - 1  # no second up to this one is learned
        self._total = 0.0
        self._seconds = 0.0

    def add(self, count: i64, is_attacked: bool, now: i64) -> None:
        self._advance(now)
        self._recent.add(count)
        if is_attacked:
            self._skipped = self._second

    def rate(self, now: i64) -> float:
        self._advance(now)
        return last_second(self._recent, now)

    def usual(self, now: i64) -> float:
        self._advance(now)
        return self._total / self._seconds if self._seconds > 0 else 0.0

    def resume(self, usual: float, seconds: float) -> None:
        self._total, self._seconds = usual * seconds, seconds
        self.since -= int(seconds) * SECOND

    def _advance(self, now: i64) -> None:
        second = now // SECOND
        if second > self._second:
            if self._second - 1 > self._skipped:
                self._learn(self._recent.at(1), 1)
            if second > self._second + 1 and self._second > self._skipped:
                self._learn(self._recent.at(0), 1)
                self._learn(0, second - self._second - 2)
            self._second = second
        self._recent.advance(now)

    def _learn(self, count: i64, seconds: i64) -> None:
        decay = math.pow(DECAY, float(seconds))
        self._total = self._total * decay + float(count)
        self._seconds = self._seconds * decay + (1 - decay) * USUAL_SECONDS


@final
class Rate:
    """A load that moves with the clock. A steady flood shows whole within two seconds."""

    def __init__(self) -> None:
        self._packets = SlidingCounter(SECOND, 2)
        self._size = SlidingCounter(SECOND, 2)
        self._variance = SlidingCounter(SECOND, 2)

    def add(self, sample: Sample) -> None:
        self._packets.count(sample.packets, sample.at)
        self._size.count(sample.size, sample.at)
        self._variance.count(sample.packets * (sample.packets - 1), sample.at)

    def load(self, now: i64) -> Load:
        load = Load()
        load.packets = last_second(self._packets, now)
        load.size = last_second(self._size, now)
        load.variance = last_second(self._variance, now)
        return load
