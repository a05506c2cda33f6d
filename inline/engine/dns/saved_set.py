"""Keys that are remembered for a day, by this worker and by the one that replaces it."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.events import Saved
from inline.engine.journal import Journal
from inline.engine.ttl_set import TtlSet
from inline.metrics import MetricSample
from inline.units import SECOND

HOUR: Final = 3600 * SECOND
DAY: Final = 24 * HOUR
SAVES_PER_SECOND: Final = 200  # a flood can add keys at will, and must not crowd out other saves


@final
class SavedSet:
    def __init__(self, name: str, capacity: i64, journal: Journal) -> None:
        self._name = name
        self._keys = TtlSet(name, capacity, DAY)
        self._journal = journal
        self._second: i64 = 0
        self._saves: i64 = 0  # in that second

    def holds(self, key: u64, now: i64) -> bool:
        return self._keys.holds(key, now)

    def add(self, key: u64, now: i64) -> bool:
        """Returns whether the key is new. It is saved at its first sighting in each hour."""
        if now // SECOND != self._second:
            self._second, self._saves = now // SECOND, 0
        if self._saves < SAVES_PER_SECOND and not self._keys.holds(key, now // HOUR * HOUR - 1 + DAY):
            self._saves += 1
            self._journal.save(Saved(self._name, (key,), DAY // SECOND))
        return self._keys.add(key, now)

    def restore(self, saved: Saved, now: i64) -> None:
        if saved.topic == self._name:
            self._keys.add(u64(saved.key[0]), now - DAY + saved.seconds * SECOND, True)

    def metrics(self) -> list[MetricSample]:
        return self._keys.metrics()
