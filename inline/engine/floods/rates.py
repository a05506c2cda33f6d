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
class Rate:
    """Sums that fade over `memory`. Over a second, three times some rate passes that rate in 0.4 s."""

    def __init__(self, memory: i64 = SECOND) -> None:
        self._memory = float(memory)
        self.packets = 0.0
        self.megabits = 0.0
        self._variance = 0.0
        self._at: i64 = 0

    def clear(self) -> None:
        self.packets = self.megabits = self._variance = 0.0

    def advance(self, now: i64) -> None:
        if now > self._at:
            kept = math.exp(float(self._at - now) / self._memory)
            self.packets *= kept
            self.megabits *= kept
            self._variance *= kept * kept
            self._at = now

    def add(self, sample: Sample) -> None:
        self.advance(sample.at)
        scale = SECOND / self._memory
        packets = float(sample.packets) * scale
        self.packets += packets
        self.megabits += float(sample.size) * 8e-6 * scale
        self._variance += packets * (packets - scale)

    def include(self, other: "Rate", now: i64) -> None:
        self.advance(now)
        other.advance(now)
        self.packets += other.packets
        self.megabits += other.megabits
        self._variance += other._variance

    def certainty(self) -> float:
        """The share of the estimate that chance does not explain; low if a few heavy samples made it."""
        return max(0.0, 1 - 2 * math.sqrt(self._variance) / self.packets) if self.packets > 0 else 0.0


@final
class Rates:
    def __init__(self, memory: i64) -> None:
        self._memory = memory
        self._table = Table(CAPACITY)
        self._rates: list[Rate] = []

    def of(self, key: u64) -> Rate:
        slot = self._table.find(key)
        if slot != ABSENT:
            self._table.touch(slot)
            return self._rates[slot]
        slot = self._table.insert(key)
        if slot == len(self._rates):
            self._rates.append(Rate(self._memory))
        self._rates[slot].clear()
        return self._rates[slot]

    def metrics(self) -> list[MetricSample]:
        return table_metrics("flood_targets", self._table.size, CAPACITY, 0)
