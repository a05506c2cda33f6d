"""`max_open_per_client`: how many connections each client holds. Only proven handshakes count as open."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.table import ABSENT, Table, column
from inline.units import SECOND

MAX_CLIENTS: Final = 65_536
# Lanes. Forged SYNs make entries too, but only in the first.
HOLDS_NONE: Final = 0
HOLDS_SOME: Final = 1


@final
class OpenConnections:
    def __init__(self) -> None:
        self.table = Table(MAX_CLIENTS, 2)
        self.evictions: i64 = 0
        self._open = column(MAX_CLIENTS)
        self._opening = column(MAX_CLIENTS)  # SYNs let through and not yet proven, since the time below
        self._opening_since = column(MAX_CLIENTS)

    def count(self, client: u64, now: i64) -> tuple[i64, i64]:
        """How many are open, and how many more were begun within a second."""
        slot = self.table.find(client)
        if slot == ABSENT:
            return 0, 0
        return self._open[slot], self._opening[slot] if now - self._opening_since[slot] < SECOND else 0

    def begin(self, client: u64, now: i64) -> None:
        slot = self._slot(client)
        if self._opening[slot] == 0 or now - self._opening_since[slot] >= SECOND:
            self._opening[slot], self._opening_since[slot] = 0, now
        self._opening[slot] += 1

    def open(self, client: u64) -> None:
        slot = self._slot(client)
        self._open[slot] += 1
        self._opening[slot] = max(self._opening[slot] - 1, 0)
        self.table.touch(slot, HOLDS_SOME)

    def close(self, client: u64) -> None:
        slot = self.table.find(client)
        if slot != ABSENT and self._open[slot] > 0:
            self._open[slot] -= 1
            if self._open[slot] == 0:
                self.table.touch(slot, HOLDS_NONE)

    def _slot(self, client: u64) -> i64:
        table = self.table
        slot = table.find(client)
        if slot == ABSENT:
            if table.is_full():
                victim = table.expendable(HOLDS_NONE, HOLDS_SOME)
                self.evictions += self._open[victim] > 0
                table.remove(victim)
            slot = table.insert(client, HOLDS_NONE)
            self._open[slot] = self._opening[slot] = 0
        return slot
