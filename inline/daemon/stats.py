"""Many workers' readings as one set, in which no counter goes back when a worker is replaced."""

from collections.abc import Iterable
from itertools import chain

from inline.metrics import METRICS, Reading


class Ledger:
    def __init__(self) -> None:
        self._latest: dict[str, list[Reading]] = {}
        self._banked: list[Reading] = []

    def update(self, worker: str, readings: Iterable[Reading]) -> None:
        self._latest[worker] = list(readings)

    def retire(self, worker: str) -> None:
        """Keep a worker's counters, and forget its gauges."""
        last = self._latest.pop(worker, [])
        self._banked = merged(self._banked + [r for r in last if METRICS[r.metric].kind == "counter"])

    def readings(self) -> list[Reading]:
        return merged(chain(self._banked, *self._latest.values()))


def merged(readings: Iterable[Reading]) -> list[Reading]:
    values: dict[tuple[str, tuple[str, ...]], float] = {}
    for metric, labels, value in readings:
        if (earlier := values.get((metric, labels))) is not None:
            value = max(earlier, value) if METRICS[metric].merge == "max" else earlier + value
        values[metric, labels] = value
    return [Reading(metric, labels, value) for (metric, labels), value in values.items()]


def totals(readings: Iterable[Reading], metric: str, label: str) -> dict[str, int]:
    """One metric, summed for each value of one label."""
    sums: dict[str, int] = {}
    for reading in readings:
        if reading.metric == metric:
            name = reading.labels[METRICS[metric].labels.index(label)]
            sums[name] = sums.get(name, 0) + int(reading.value)
    return sums
