"""Rates of unsolicited traffic by address and by network, estimated from weighted samples."""

import math
from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.floods.sampling import Sample
from inline.engine.table import ABSENT, Table
from inline.metrics import MetricSample, table_metrics
from inline.units import SECOND

# The sample is capped, so this holds seconds of it, and no flood to other addresses can evict a victim.
CAPACITY: Final = 32_768


@final
class _Sum:
    """What has come in this period of the clock, and what came in the one before."""

    def __init__(self) -> None:
        self.current = 0.0
        self.previous = 0.0

    def shift(self, periods: i64) -> None:
        self.previous, self.current = self.current if periods == 1 else 0.0, 0.0

    def include(self, other: "_Sum") -> None:
        self.current += other.current
        self.previous += other.previous


@final
class Rate:
    """Sums over a sliding window, which counts the previous period for as much as it still overlaps it.

    So a steady flood shows its whole rate within two windows, however little it is over a threshold.
    """

    def __init__(self, window: i64 = SECOND) -> None:
        self.packets = 0.0
        self.megabits = 0.0
        self._window = window
        self._packets, self._megabits, self._variance = _Sum(), _Sum(), _Sum()
        self._at: i64 = 0

    def clear(self) -> None:
        self._shift(2)
        self._total()

    def advance(self, now: i64) -> None:
        if now > self._at:
            if periods := now // self._window - self._at // self._window:
                self._shift(periods)
            self._at = now
            self._total()

    def add(self, sample: Sample) -> None:
        self.advance(sample.at)
        scale = SECOND / float(self._window)
        packets = float(sample.packets) * scale
        self._packets.current += packets
        self._megabits.current += float(sample.size) * 8e-6 * scale
        self._variance.current += packets * (packets - scale)
        self._total()

    def include(self, other: "Rate", now: i64) -> None:
        self.advance(now)
        other.advance(now)
        self._packets.include(other._packets)
        self._megabits.include(other._megabits)
        self._variance.include(other._variance)
        self._total()

    def certainty(self) -> float:
        """The share of the estimate that chance does not explain; low if a few heavy samples made it."""
        overlap = self._overlap()
        variance = self._variance.current + self._variance.previous * overlap * overlap
        return max(0.0, 1 - 2 * math.sqrt(variance) / self.packets) if self.packets > 0 else 0.0

    def _shift(self, periods: i64) -> None:
        self._packets.shift(periods)
        self._megabits.shift(periods)
        self._variance.shift(periods)

    def _overlap(self) -> float:
        return 1 - float(self._at % self._window) / float(self._window)

    def _total(self) -> None:
        overlap = self._overlap()
        self.packets = self._packets.current + self._packets.previous * overlap
        self.megabits = self._megabits.current + self._megabits.previous * overlap


@final
class Rates:
    def __init__(self, window: i64) -> None:
        self._window = window
        self._table = Table(CAPACITY)
        self._rates: list[Rate] = []

    def of(self, key: u64) -> Rate:
        slot = self._table.find(key)
        if slot != ABSENT:
            self._table.touch(slot)
            return self._rates[slot]
        slot = self._table.insert(key)
        if slot == len(self._rates):
            self._rates.append(Rate(self._window))
        self._rates[slot].clear()
        return self._rates[slot]

    def metrics(self) -> list[MetricSample]:
        return table_metrics("flood_targets", self._table.size, CAPACITY, 0)
