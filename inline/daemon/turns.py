"""How long one turn of a worker's loop can keep the next packet waiting."""

from inline.metrics import MetricSample, gauge
from inline.units import SECOND

WINDOW_NS = 30 * SECOND

LONGEST_TURN = gauge(
    "inline_worker_longest_turn_seconds",
    "The most CPU time that one turn of a worker's loop took, in the last 30 to 60 seconds.",
    merge="max",
)


class Turns:
    def __init__(self, cpu_time: int) -> None:
        self._cpu_time = cpu_time
        self._longest = self._longest_before = self._window_ends = 0

    def end(self, cpu_time: int, now: int) -> None:
        """Waiting costs no CPU time, so all since the last turn ended belongs to this one."""
        if now >= self._window_ends:
            self._longest, self._longest_before, self._window_ends = 0, self._longest, now + WINDOW_NS
        self._longest = max(self._longest, cpu_time - self._cpu_time)
        self._cpu_time = cpu_time

    def sample(self) -> MetricSample:
        return LONGEST_TURN.sample(max(self._longest, self._longest_before) / SECOND)
