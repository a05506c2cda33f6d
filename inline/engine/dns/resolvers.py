"""What is known about the addresses that send queries."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.dns.saved_set import SavedSet
from inline.engine.events import Saved
from inline.engine.guard import Context
from inline.metrics import MetricSample
from inline.wire.address import Address
from inline.wire.hashing import mix_address

PROVEN_TOPIC: Final = "dns_proven_clients"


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
