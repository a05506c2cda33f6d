"""The arithmetic behind the daemon's figures: sums over workers, rates, and kernel counters that wrap."""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain

from inline.metrics import METRICS, MetricSample, gauge
from inline.units import SECOND

RATE_WINDOW_SECONDS = 3
RATE_SPACING_SECONDS = 0.25
TURN_WINDOW_NS = 30 * SECOND
WRAP = 1 << 32

LONGEST_TURN = gauge(
    "inline_worker_longest_turn_seconds",
    "The most CPU time that one turn of a worker's loop took, in the last 30 to 60 seconds.",
    merge="max",
)


class WorkerMetrics:
    """Many workers' samples as one set, in which no counter goes back when a worker is replaced."""

    def __init__(self) -> None:
        self._latest: dict[str, list[MetricSample]] = {}
        self._retired: list[MetricSample] = []

    def update(self, worker: str, samples: Iterable[MetricSample]) -> None:
        self._latest[worker] = list(samples)

    def retire(self, worker: str) -> None:
        """Keep a worker's counters, and forget its gauges."""
        last = self._latest.pop(worker, [])
        self._retired = merged(self._retired + [r for r in last if METRICS[r.metric].kind == "counter"])

    def metrics(self) -> list[MetricSample]:
        return merged(chain(self._retired, *self._latest.values()))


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


class Rates:
    """Rates over the last few seconds, from counters that only grow."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, Mapping[str, int]]] = deque()

    def mark(self, now: float, counts: Mapping[str, int]) -> None:
        if len(self._marks) > 1 and now - self._marks[-2][0] < RATE_SPACING_SECONDS:
            self._marks.pop()
        self._marks.append((now, counts))
        while len(self._marks) > 2 and now - self._marks[1][0] >= RATE_WINDOW_SECONDS:
            self._marks.popleft()

    def mark_unchanged(self, now: float) -> None:
        if self._marks:
            self.mark(now, self._marks[-1][1])

    def per_second(self) -> dict[str, float]:
        if not self._marks:
            return {}
        (start, first), (end, last) = self._marks[0], self._marks[-1]
        seconds = max(end - start, RATE_SPACING_SECONDS)
        return {name: round(max(0, count - first.get(name, 0)) / seconds, 1) for name, count in last.items()}


class Turns:
    """How long one turn of a worker's loop can keep the next packet waiting."""

    def __init__(self, cpu_time: int) -> None:
        self._cpu_time = cpu_time
        self._longest = self._longest_before = self._window_ends = 0

    def end(self, cpu_time: int, now: int) -> None:
        """Waiting costs no CPU time, so all since the last turn ended belongs to this one."""
        if now >= self._window_ends:
            self._longest, self._longest_before, self._window_ends = 0, self._longest, now + TURN_WINDOW_NS
        self._longest = max(self._longest, cpu_time - self._cpu_time)
        self._cpu_time = cpu_time

    def sample(self) -> MetricSample:
        return LONGEST_TURN.sample(max(self._longest, self._longest_before) / SECOND)


class UnjudgedCounter:
    """Counts the packets that the chains sent to a queue and that no worker judged.

    The kernel counts no packet that fail-open or bypass lets through, so the figure is a difference: what
    the rules sent, less what the queue took. The two cannot be read at one instant. Reading the queue both
    before and after the rules brackets the truth, and the count moves only when it is outside the bracket.
    """

    def __init__(self) -> None:
        self._known: int | None = None

    def growth(self, taken_before: int, sent: int, taken_after: int) -> int:
        """How many more packets are now certain to have missed the queue."""
        if self._known is None:  # the chains may have outlived an earlier daemon, counters and all
            self._known = sent - taken_before
        growth = max(0, sent - taken_after - self._known)
        # It falls, uncounted, when the chains are replaced and their counters start again.
        self._known = min(self._known + growth, sent - taken_before)
        return growth


class WrappingCounter:
    """Follows a 32-bit kernel counter, which wraps."""

    def __init__(self) -> None:
        self.total = 0
        self._last = 0

    def read(self, value: int) -> None:
        self.total += (value - self._last) % WRAP
        self._last = value
