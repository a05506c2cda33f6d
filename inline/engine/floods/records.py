"""A bounded table of objects."""

from typing import Final, Generic, TypeVar, final

from mypy_extensions import i64, u64

from inline.engine.table import ABSENT, Table
from inline.metrics import MetricSample, table_metrics

# A flood can add records at will, so those that have proved real are in a lane that it cannot flush.
NEW: Final = 0
KEPT: Final = 1

Item = TypeVar("Item")


@final
class Records(Generic[Item]):
    def __init__(self, name: str, capacity: i64) -> None:
        self._name = name
        self._table = Table(capacity, 2)
        self._records: list[Item] = []
        self._evictions: i64 = 0

    def find(self, key: u64) -> Item | None:
        slot = self._table.find(key)
        if slot == ABSENT:
            return None
        self._table.touch(slot, self._table.lane_of(slot))
        return self._records[slot]

    def add(self, key: u64, record: Item) -> Item:
        table = self._table
        if table.is_full():
            evicted = table.expendable(NEW, KEPT)
            if table.lane_of(evicted) == KEPT:
                self._evictions += 1
            table.remove(evicted)
        slot = table.insert(key, NEW)
        if slot == len(self._records):
            self._records.append(record)
        self._records[slot] = record
        return record

    def keep(self, key: u64) -> None:
        self._table.touch(self._table.find(key), KEPT)

    def all(self) -> list[Item]:
        return self._records

    def metrics(self) -> list[MetricSample]:
        return table_metrics(self._name, self._table.size, self._table.capacity, self._evictions)
