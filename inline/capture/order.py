"""Frames in time order, on a clock that never goes back."""

from typing import final

from mypy_extensions import i64

from inline.capture.frame import Frame
from inline.units import SECOND


@final
class TimeOrder:
    """Sorts frames that are up to one batch out of place. The clock absorbs anything worse."""

    def __init__(self) -> None:
        self.sorted: i64 = 0  # frames that came earlier than the one before them
        self.late: i64 = 0  # too far out of place to sort
        self.steps: i64 = 0  # times that the recorded clock went back by more than a second
        self._held: list[Frame] = []
        self._held_until: i64 = -1
        self._previous: i64 = 0
        self._now: i64 = 0
        self._shift: i64 = 0

    def push(self, batch: list[Frame]) -> list[Frame]:
        """Take the next batch, and return what can now be judged. An empty batch releases everything."""
        before = self.sorted
        for frame in batch:
            if frame.time < self._previous:
                self.sorted += 1
            self._previous = frame.time
        ready = self._held
        self._held = batch
        if self.sorted > before or (batch and batch[0].time < self._held_until):
            # Whatever was held goes now, so no timestamp can keep a frame waiting for ever.
            early = [frame for frame in batch if frame.time < self._held_until]
            ready = sorted(ready + early, key=_time_of)
            self._held = sorted([frame for frame in batch if frame.time >= self._held_until], key=_time_of)
        self._held_until = self._held[-1].time if self._held else i64(-1)
        for frame in ready:
            frame.now = self._advance(frame.time)
        return ready

    def _advance(self, time: i64) -> i64:
        """Shifts are whole seconds, because accounts depend on where in its second a packet falls."""
        gap = time + self._shift - self._now
        if gap < -SECOND:
            # Holding the clock still would crowd everything up to the old time into one second.
            self.steps += 1
            self._shift += (SECOND - 1 - gap) // SECOND * SECOND
        elif gap < 0:
            self.late += 1
            return self._now
        elif gap > SECOND and self._shift > 0:
            self._shift -= min(self._shift, gap // SECOND * SECOND)
        self._now = time + self._shift
        return self._now


def _time_of(frame: Frame) -> int:
    return frame.time
