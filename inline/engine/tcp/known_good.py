"""Known-good sources: addresses that have proven a handshake."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine import gcra
from inline.engine.events import PROVEN_CLIENT, PeerUpdate
from inline.engine.journal import Journal
from inline.engine.table import ABSENT, Table, column
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.segment import Segment
from inline.engine.tcp.service import LONG_AGO
from inline.units import SECOND

COST: Final = 2 * SECOND  # an unfinished handshake is forgiven in this long
UPDATES_PER_TICK: Final = 200
UPDATE_INTERVAL: Final = 60 * SECOND


@final
class KnownGood:
    """Each SYN that skips a defence is paid for from a budget, and each proof pays one back.

    So a busy NAT never runs dry, and whoever forges its address gets the budget and then a trickle.
    """

    def __init__(self, policy: Policy, journal: Journal) -> None:
        size = policy.known_good_size
        self.policy = policy
        self.table = Table(size)
        self.evictions: i64 = 0
        self._journal = journal
        self._proven = column(size)
        self._announced = column(size)
        self._booked_until = column(size)
        self._updates_left: i64 = UPDATES_PER_TICK

    def learn(self, segment: Segment, now: i64) -> None:
        slot = self.table.find(segment.client_key)
        if slot == ABSENT:
            self.evictions += self.table.is_full()
            slot = self.table.insert(segment.client_key)
            self._booked_until[slot] = self._announced[slot] = LONG_AGO
        else:
            self.table.touch(slot)
            self._booked_until[slot] -= COST
        self._proven[slot] = now
        if self._updates_left > 0 and now - self._announced[slot] >= UPDATE_INTERVAL:
            self._updates_left -= 1
            self._announced[slot] = now
            self._journal.announce(
                PeerUpdate(PROVEN_CLIENT, (int(segment.client[0]), int(segment.client[1])))
            )

    def spend(self, key: u64, now: i64) -> bool:
        """Whether the source is known-good and can pay for one more SYN."""
        slot = self.table.find(key)
        if slot == ABSENT or self._has_expired(slot, now):
            return False
        can_pay = gcra.conforms(self._booked_until[slot], COST, self.policy.known_good_budget, now)
        if can_pay:
            self._booked_until[slot] = gcra.book(self._booked_until[slot], COST, now)
        if self._journal.explaining:
            self._journal.trace(
                f"the source proved a handshake {(now - self._proven[slot]) // SECOND} s ago, and"
                f" {'is within' if can_pay else 'has spent'} its budget of {self.policy.known_good_budget}"
            )
        return can_pay

    def tick(self, now: i64, budget: i64) -> None:
        self._updates_left = UPDATES_PER_TICK
        for _ in range(min(budget, self.table.size)):
            if not self._has_expired(self.table.oldest(), now):
                break
            self.table.remove(self.table.oldest())

    def _has_expired(self, slot: i64, now: i64) -> bool:
        return now - self._proven[slot] >= self.policy.known_good_timeout
