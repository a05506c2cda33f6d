"""A bounded set of keys that expire."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.alarm import LONG_AGO
from inline.engine.table import ABSENT, Table, column
from inline.metrics import MetricSample, table_metrics

# A flood can add keys at will, so those that have proved useful are kept in a lane that it cannot flush.
NEW: Final = 0
VALUED: Final = 1


@final
class TtlSet:
    def __init__(self, name: str, capacity: i64, lifetime_ns: i64) -> None:
        self._name = name
        self._lifetime = lifetime_ns
        self._capacity = capacity
        # The room is taken at the first `add`, so a feature that is never used costs no memory.
        self._table = Table(0, 2)
        self._expires = column(0)
        self._evictions: i64 = 0

    def is_empty(self) -> bool:
        return self._table.size == 0

    def holds(self, key: u64, now: i64) -> bool:
        slot = self._table.find(key)
        return slot != ABSENT and now < self._expires[slot]

    def added_at(self, key: u64) -> i64:
        """When it was last added."""
        slot = self._table.find(key)
        return i64(LONG_AGO) if slot == ABSENT else self._expires[slot] - self._lifetime

    def add(self, key: u64, now: i64, valued: bool = False) -> bool:
        """Returns whether the key is new. One that is added again becomes valued."""
        if self._table.capacity == 0:
            self._table, self._expires = Table(self._capacity, 2), column(self._capacity)
        table = self._table
        slot = table.find(key)
        is_new = slot == ABSENT
        if is_new:
            if table.is_full():
                self._make_room(now)
            slot = table.insert(key, VALUED if valued else NEW)
        else:
            table.touch(slot, VALUED)
        self._expires[slot] = now + self._lifetime
        return is_new

    def forget(self, key: u64) -> None:
        slot = self._table.find(key)
        if slot != ABSENT:
            self._table.remove(slot)

    def metrics(self) -> list[MetricSample]:
        return table_metrics(self._name, self._table.size, self._capacity, self._evictions)

    def _make_room(self, now: i64) -> None:
        table = self._table
        slot = table.oldest(VALUED)
        if slot == ABSENT or (now < self._expires[slot] and table.count(NEW) > table.capacity // 4):
            slot = table.oldest(NEW)
        if now < self._expires[slot]:
            self._evictions += 1
        table.remove(slot)
