"""Declaring a metric, and its samples as plain values that can cross a process boundary as JSON."""

from typing import Literal, NamedTuple


class MetricSample(NamedTuple):
    metric: str
    labels: tuple[str, ...]
    value: float


class Metric(NamedTuple):
    name: str  # in full, such as "inline_verdicts_total"
    kind: Literal["counter", "gauge"]
    meaning: str
    labels: tuple[str, ...]  # their values never come from traffic
    merge: Literal["sum", "max"]  # how the workers' readings become one

    def sample(self, value: int | float, *labels: str) -> MetricSample:
        return MetricSample(self.name, labels, value)


METRICS: dict[str, Metric] = {}


def counter(name: str, meaning: str, *labels: str) -> Metric:
    return METRICS.setdefault(name, Metric(name, "counter", meaning, labels, "sum"))


def gauge(name: str, meaning: str, *labels: str, merge: Literal["sum", "max"] = "sum") -> Metric:
    return METRICS.setdefault(name, Metric(name, "gauge", meaning, labels, merge))


TABLE_ENTRIES = gauge("inline_table_entries", "Entries in use.", "table")
TABLE_CAPACITY = gauge("inline_table_capacity_entries", "Entries that a table can hold.", "table")
TABLE_EVICTIONS = counter("inline_table_evictions_total", "Live entries lost to make room.", "table")


def table_metrics(name: str, entries: int, capacity: int, evictions: int) -> list[MetricSample]:
    return [
        TABLE_ENTRIES.sample(entries, name),
        TABLE_CAPACITY.sample(capacity, name),
        TABLE_EVICTIONS.sample(evictions, name),
    ]
