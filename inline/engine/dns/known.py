"""What is remembered for a day, by this worker and by the one that replaces it."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.alarm import SlidingCounter
from inline.engine.events import Saved
from inline.engine.guard import Context
from inline.engine.journal import Journal
from inline.engine.ttl_set import TtlSet
from inline.metrics import MetricSample
from inline.units import SECOND
from inline.wire.address import Address
from inline.wire.hashing import mix_address

PROVEN_TOPIC: Final = "dns_proven_clients"
HOUR: Final[i64] = 3600 * SECOND
DAY: Final[i64] = 24 * HOUR
SAVES_PER_SECOND: Final = 200  # a flood can add keys at will, and must not crowd out other saves


@final
class SavedSet:
    def __init__(self, name: str, capacity: i64, journal: Journal) -> None:
        self._name = name
        self._keys = TtlSet(name, capacity, DAY)
        self._journal = journal
        self._saves = SlidingCounter(SECOND, 1)

    def holds(self, key: u64, now: i64) -> bool:
        return self._keys.holds(key, now)

    def add(self, key: u64, now: i64) -> bool:
        """Returns whether the key is new. It is saved at its first sighting in each hour."""
        is_first_in_hour = self._keys.added_at(key) // HOUR != now // HOUR
        if is_first_in_hour and self._saves.count(1, now) <= SAVES_PER_SECOND:
            self._journal.save(Saved(self._name, (key,), DAY // SECOND))
        return self._keys.add(key, now)

    def restore(self, saved: Saved, now: i64) -> None:
        if saved.topic == self._name:
            self._keys.add(u64(saved.key[0]), now - DAY + saved.seconds * SECOND, True)

    def metrics(self) -> list[MetricSample]:
        return self._keys.metrics()


@final
class Resolvers:
    """A proven address has finished a TCP handshake or shown a cookie. A familiar one was only answered."""

    def __init__(self, context: Context, capacity: i64) -> None:
        self._context = context
        self._proven = SavedSet(PROVEN_TOPIC, capacity, context.journal)
        self._familiar = SavedSet("dns_familiar_clients", capacity, context.journal)

    def key_of(self, client: Address) -> u64:
        return mix_address(self._context.seed, self._context.nat64.client(client))

    def prove(self, client: Address, now: i64) -> None:
        self._proven.add(self.key_of(client), now)

    def is_proven(self, client: Address, now: i64) -> bool:
        return self._proven.holds(self.key_of(client), now)

    def answered(self, client: Address, now: i64) -> None:
        self._familiar.add(self.key_of(client), now)

    def is_familiar(self, client: Address, now: i64) -> bool:
        return self._familiar.holds(self.key_of(client), now)

    def restore(self, saved: Saved, now: i64) -> None:
        self._proven.restore(saved, now)
        self._familiar.restore(saved, now)

    def metrics(self) -> list[MetricSample]:
        return self._proven.metrics() + self._familiar.metrics()
