"""Values over time in a fixed number of buckets, which widen as the capture goes on."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.table import column
from inline.units import MILLISECOND

BUCKETS: Final = 360
# Each divides the next, so that buckets merge exactly. After the last, widths double.
WIDTHS_MS: Final = (
    10,
    50,
    100,
    500,
    1000,
    5000,
    10_000,
    30_000,
    60_000,
    300_000,
    600_000,
    1_800_000,
    3_600_000,
)


@final
class Series:
    """Each bucket has `lines` values: sums, or with `keeps_peaks` the highest that was added."""

    def __init__(self, lines: i64, width: i64, keeps_peaks: bool = False) -> None:
        self.width = width  # in nanoseconds
        self.first: i64 = 0  # bucket, counted from 1970
        self.used: i64 = 0
        self._lines = lines
        self._keeps_peaks = keeps_peaks
        self._values = column(BUCKETS * lines)

    def add(self, now: i64, line: i64, value: i64) -> None:
        """`now` never goes back."""
        if self.used == 0:
            self.first = now // self.width
        while now // self.width - self.first >= BUCKETS:
            self.widen()
        self._put(now // self.width - self.first, line, value)

    def line(self, line: i64) -> list[int]:
        return [self._values[bucket * self._lines + line] for bucket in range(self.used)]

    def widen(self) -> None:
        wider = [width * MILLISECOND for width in WIDTHS_MS if width * MILLISECOND > self.width]
        factor: i64 = wider[0] // self.width if wider else 2
        old, first, used = self._values, self.first, self.used
        self._values = column(BUCKETS * self._lines)
        self.width *= factor
        self.first = first // factor
        self.used = 0
        for bucket in range(used):
            for line in range(self._lines):
                self._put((first + bucket) // factor - self.first, line, old[bucket * self._lines + line])

    def _put(self, bucket: i64, line: i64, value: i64) -> None:
        if bucket >= self.used:
            self.used = bucket + 1
        at = bucket * self._lines + line
        if not self._keeps_peaks:
            self._values[at] += value
        elif value > self._values[at]:
            self._values[at] = value
