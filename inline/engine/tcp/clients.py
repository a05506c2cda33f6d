"""Clients that have shown that they hold their address, and how far each is trusted.

A client is an IPv4 address or an IPv6 /64. It is *known-good* once it has proven a handshake. Each SYN that
it gets past a defence is paid for from a budget, and each proof pays one back. So a busy NAT never runs dry,
and a client that leaves its handshakes unfinished gets the budget and then a trickle.

There are two budgets, because anyone can spend the first by forging the client's address. The second pays for
SYNs that have answered a challenge. A forger can spend that too, if the client's host answers for it, but
then the host also resets the forged handshakes; `admission` uses this to keep half of it safe.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine import gcra
from inline.engine.alarm import LONG_AGO
from inline.engine.events import PROVEN_CLIENT, PeerUpdate, Saved
from inline.engine.journal import Journal
from inline.engine.table import ABSENT, Table, column, wide_column
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.segment import Segment
from inline.units import SECOND

GAP: Final = 2 * SECOND  # an unfinished handshake is forgiven in this long
UPDATES_PER_TICK: Final = 200
UPDATE_INTERVAL: Final = 60 * SECOND
KNOWN_GOOD_TOPIC: Final = "tcp_known_good"  # the client's key

# Lanes.
HAS_ANSWERED: Final = 0
KNOWN: Final = 1


@final
class Clients:
    def __init__(self, policy: Policy, journal: Journal) -> None:
        size = policy.known_good_size
        self.policy = policy
        self.table = Table(size, 2)
        self.evictions: i64 = 0
        self._journal = journal
        self._proven = column(size)
        self._announced = column(size)
        self._announced_source = wide_column(size)
        self._trust_booked_until = column(size)
        self._answers_booked_until = column(size)
        self._updates_left: i64 = UPDATES_PER_TICK

    def find(self, segment: Segment) -> i64:
        return self.table.find(segment.client_key)

    def is_known_good(self, slot: i64, now: i64) -> bool:
        return slot != ABSENT and now - self._proven[slot] < self.policy.known_good_timeout

    def learn(self, segment: Segment, now: i64) -> None:
        """The client has proven a handshake."""
        slot = self._prove(segment.client_key, now)
        self._trust_booked_until[slot] -= GAP
        self._answers_booked_until[slot] -= GAP
        is_due = now - self._announced[slot] >= UPDATE_INTERVAL
        if self._updates_left > 0 and (is_due or self._announced_source[slot] != segment.source_key):
            self._updates_left -= 1
            self._announced[slot], self._announced_source[slot] = now, segment.source_key
            high, low = segment.client
            self._journal.announce(PeerUpdate(PROVEN_CLIENT, (int(high), int(low))))
            seconds = self.policy.known_good_timeout // SECOND
            self._journal.save(Saved(KNOWN_GOOD_TOPIC, (int(segment.client_key),), seconds))

    def restore(self, saved: Saved, now: i64) -> None:
        if saved.topic == KNOWN_GOOD_TOPIC:
            age = max(self.policy.known_good_timeout - i64(saved.seconds) * SECOND, 0)
            self._prove(u64(saved.key[0]), now - age)

    def open(self, key: u64) -> i64:
        table = self.table
        slot = table.find(key)
        if slot == ABSENT:
            if table.is_full():
                table.remove(table.expendable(HAS_ANSWERED, KNOWN))
                self.evictions += 1
            slot = table.insert(key, HAS_ANSWERED)
            self._proven[slot] = self._announced[slot] = LONG_AGO
            self._trust_booked_until[slot] = self._answers_booked_until[slot] = LONG_AGO
        return slot

    def spend_trust(self, slot: i64, now: i64) -> bool:
        budget = self.policy.known_good_budget
        can_pay = gcra.conforms(self._trust_booked_until[slot], GAP, budget, now)
        if can_pay:
            self._trust_booked_until[slot] = gcra.book(self._trust_booked_until[slot], GAP, now)
        if self._journal.explaining:
            self._journal.trace(
                f"the source proved a handshake {(now - self._proven[slot]) // SECOND} s ago, and"
                f" {'is within' if can_pay else 'has spent'} its budget of {budget}"
            )
        return can_pay

    def spend_answer(self, slot: i64, budget: i64, now: i64) -> bool:
        can_pay = gcra.conforms(self._answers_booked_until[slot], GAP, budget, now)
        if can_pay:
            self._answers_booked_until[slot] = gcra.book(self._answers_booked_until[slot], GAP, now)
        return can_pay

    def refund_answer(self, segment: Segment) -> None:
        slot = self.find(segment)
        if slot != ABSENT:
            self._answers_booked_until[slot] -= GAP

    def tick(self, now: i64, budget: i64) -> None:
        self._updates_left = UPDATES_PER_TICK
        for _ in range(min(budget, self.table.count(KNOWN))):
            if self.is_known_good(self.table.oldest(KNOWN), now):
                break
            self.table.remove(self.table.oldest(KNOWN))

    def _prove(self, key: u64, when: i64) -> i64:
        slot = self.open(key)
        self.table.touch(slot, KNOWN)
        self._proven[slot] = when
        return slot
