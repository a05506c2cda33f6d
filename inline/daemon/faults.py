"""Every way in which Inline is not protecting. One call tells the log, `status`, the metrics and `notify`."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from inline.metrics import MetricSample, counter, gauge
from inline.text import printable

MAX_FAULTS = 64

PRESENT = gauge("inline_faults", "Faults that now keep Inline from protecting.", "kind")
BEGUN = counter("inline_faults_total", "Faults that have begun.", "kind")

log = logging.getLogger(__name__)


class Fault(NamedTuple):
    kind: str  # a fixed word, such as "overloaded", since it is a metric's label
    subject: str  # a worker or an address, if the kind can have several
    detail: str  # what is wrong and what to do, as a sentence
    since: float


class Faults:
    def __init__(self, on_fault: Callable[[Fault], None]) -> None:
        self._on_fault = on_fault
        self._present: dict[tuple[str, str], tuple[Fault, float]] = {}  # each with the time when it lapses
        self._begun = Counter(worker_down=0, overloaded=0)  # so that a healthy gateway has the series

    def report(self, kind: str, detail: str, subject: str = "", seconds: float = math.inf) -> None:
        """The fault lasts until `clear`, or for `seconds` after its latest report. Repeats cost nothing."""
        fault = Fault(kind, subject, printable(detail, 500), time.time())
        known = self._present.get((kind, subject))
        if known:
            self._present[kind, subject] = fault._replace(since=known[0].since), time.monotonic() + seconds
        elif len(self._present) < MAX_FAULTS:
            self._present[kind, subject] = fault, time.monotonic() + seconds
            self._begun[kind] += 1
            log.warning("fault: %s: %s", kind, fault.detail)
            self._on_fault(fault)

    def clear(self, kind: str, subject: str = "") -> None:
        if self._present.pop((kind, subject), None):
            log.info("fault over: %s", printable(f"{kind} {subject}".strip()))

    def expire(self) -> None:
        for key in [key for key, (_, until) in self._present.items() if until <= time.monotonic()]:
            self.clear(*key)

    def status(self) -> list[dict[str, Any]]:
        return [fault._asdict() for fault, _ in self._present.values()]

    def metrics(self) -> list[MetricSample]:
        present = Counter(kind for kind, _ in self._present)
        return [
            *(PRESENT.sample(present[kind], kind) for kind in self._begun),
            *(BEGUN.sample(count, kind) for kind, count in self._begun.items()),
        ]
