"""How many requests a second may reach a service that has fallen behind.

It begins just under what the service was seen to answer. A ration hides the overload that called for it, so
the budget is raised for as long as the service keeps up, in steps that grow once that capacity is passed.
When it does not, the budget goes back to what was answered, and the next try waits longer. A cut that leaves
the answered share as it was has cured nothing. If it was the first, the ration is futile. A later one is
undone, and that share is taken for the service's own.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.floods.demand import Reading
from inline.units import SECOND

KEEPS_UP: Final = 0.99
# The budget stays under the capacity by this share of what is offered, which is all that it can cost a crowd.
MARGIN: Final = 0.015
WIDEST_MARGIN: Final = 0.08  # of the capacity
LEAST_STEP: Final = 0.02
LONGEST_WAIT: Final = 15.0  # seconds
IN_USE: Final = 0.8  # of the budget
CURED: Final = 0.25  # of what the share was short by
SETBACK: Final = 0.85  # of the best capacity; it is regained in long steps


@final
class Budget:
    def __init__(self) -> None:
        self.packets = 0.0  # a second
        self.capacity = 0.0
        self.changed_at: i64 = 0
        self.is_futile = False
        self._has_cured = False
        self._own_share = 1.0  # that the service answers when it is not behind
        self._best = 0.0
        self._is_raised = False  # since the last cut
        self._patience = 1.0
        self._before_cut: Reading | None = None  # until the service has kept up

    def is_short(self, reading: Reading, level: float) -> bool:
        return reading.share.is_under(level * self._own_share)

    def cut(self, reading: Reading, offered: float, now: i64) -> None:
        """`offered` is a rate too, and leaves out retries."""
        self.capacity = reading.passed * reading.share.value / self._own_share
        self._best = max(self._best, self.capacity)
        self.packets = max(1.0, self.capacity - min(MARGIN * offered, WIDEST_MARGIN * self.capacity))
        self._is_raised, self._before_cut, self.changed_at = False, reading, now

    def adjust(self, reading: Reading, offered: float, now: i64) -> None:
        before, share = self._before_cut, reading.share
        is_better = (
            before is None or share.value >= (1 - CURED) * before.share.value + CURED * self._own_share
        )
        self._has_cured = self._has_cured or is_better
        if not self.is_short(reading, KEEPS_UP):
            self._own_share = min(1.0, max(self._own_share, share.value - 2 * share.error))
            self._before_cut = None
            if reading.passed >= IN_USE * self.packets and share.value >= KEEPS_UP * self._own_share:
                self._raise(offered, now)
        # The cut must have taken effect, which under report-only it never does.
        elif before is not None and not is_better and reading.passed < (before.passed + self.packets) / 2:
            self.packets = self.capacity = before.passed
            self.is_futile = not self._has_cured
            self._own_share, self._before_cut, self.changed_at = share.value, None, now
        else:
            self._patience = min(self._patience * (2 if self._is_raised else 1), LONGEST_WAIT)
            self.cut(reading, offered, now)

    def _raise(self, offered: float, now: i64) -> None:
        """The more is offered, the smaller the share of it that a low budget costs."""
        wait = 0.0 if self._is_raised else min(self._patience * offered / self.packets, LONGEST_WAIT)
        if self.packets < SETBACK * self._best:
            self.packets = min(2 * self.packets, (1 - WIDEST_MARGIN) * self._best)
            self._best, self.changed_at = (self._best + self.packets) / 2, now
        elif float(now - self.changed_at) >= max(wait, 1.0) * SECOND:
            self.packets += max(LEAST_STEP * self.packets, (self.packets - self.capacity) / 2)
            self._is_raised, self.changed_at = True, now
