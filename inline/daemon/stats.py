"""Many workers' readings as one set, in which no counter goes back when a worker is replaced."""

from collections.abc import Iterable
from itertools import chain

from inline.metrics import METRICS, MetricSample


class WorkerMetrics:
    def __init__(self) -> None:
        self._latest: dict[str, list[MetricSample]] = {}
        self._banked: list[MetricSample] = []

    def update(self, worker: str, samples: Iterable[MetricSample]) -> None:
        self._latest[worker] = list(samples)

    def retire(self, worker: str) -> None:
        """Keep a worker's counters, and forget its gauges."""
        last = self._latest.pop(worker, [])
        self._banked = merged(self._banked + [r for r in last if METRICS[r.metric].kind == "counter"])

    def metrics(self) -> list[MetricSample]:
        return merged(chain(self._banked, *self._latest.values()))


def merged(samples: Iterable[MetricSample]) -> list[MetricSample]:
    values: dict[tuple[str, tuple[str, ...]], float] = {}
    for metric, labels, value in samples:
        if (earlier := values.get((metric, labels))) is not None:
            value = max(earlier, value) if METRICS[metric].merge == "max" else earlier + value
        values[metric, labels] = value
    return [MetricSample(metric, labels, value) for (metric, labels), value in values.items()]


def totals(samples: Iterable[MetricSample], metric: str, label: str) -> dict[str, int]:
    """One metric, summed for each value of one label."""
    sums: dict[str, int] = {}
    for sample in samples:
        if sample.metric == metric:
            name = sample.labels[METRICS[metric].labels.index(label)]
            sums[name] = sums.get(name, 0) + int(sample.value)
    return sums
