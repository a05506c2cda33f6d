"""BIND's balance arithmetic (lib/dns/rrl.c), over a table that evicts the least recently used.

An account is credited its allowance at each whole second, up to one second's worth, and is debited for every
packet, limited or not. A packet that leaves the balance below zero is limited. Debt stops at `window`
seconds' worth, and an account idle for longer than that starts afresh. Credit is worked out at the next
charge, so an idle account costs no time.

BIND credits exactly the limit, so a client that is a little over it sinks into debt and gets nothing whole. A
tolerant allowance credits several times the limit. Then `spent` says whether a packet is over the limit, and
the balance says whether it is part of a flood.
"""

from typing import final

from mypy_extensions import i64, u64

from inline.engine.dns.policy import Allowance
from inline.engine.table import ABSENT, Table, column
from inline.metrics import MetricSample, table_metrics


@final
class Accounts:
    def __init__(self, capacity: i64) -> None:
        self._table = Table(capacity)
        self.balance = column(capacity)
        self.spent = column(capacity)  # in the second of the last charge
        self._second = column(capacity)
        self._slip_count = column(capacity)
        self._evictions: i64 = 0

    def charge(self, key: u64, allowance: Allowance, cost: i64, second: i64) -> i64:
        """Debit an account and return its slot."""
        credit, window = allowance.credit, allowance.window
        slot = self._table.find(key)
        if slot == ABSENT:
            slot = self._open(key, second - window)
            age = window + 1
        else:
            self._table.touch(slot)
            age = second - self._second[slot]
        balance = self.balance[slot]
        if age > 0:
            balance += credit * age if age <= window else 0
            self._second[slot] = second
            self.spent[slot] = 0
        if age > window or balance > credit:
            balance = credit
            self._slip_count[slot] = 0
        balance -= cost
        self.balance[slot] = balance if balance > -window * credit else -window * credit
        self.spent[slot] += cost
        return slot

    def standing(self, key: u64) -> tuple[i64, i64]:
        """The balance of an account that has just been charged, and what it has spent in this second."""
        slot = self._table.find(key)
        return self.balance[slot], self.spent[slot]

    def takes_slip(self, slot: i64, one_in: i64) -> bool:
        """BIND's phase: the first limited response slips, and then one in every `one_in`."""
        count = self._slip_count[slot]
        self._slip_count[slot] = count + 1 if count + 1 < one_in else 0
        return count == 0

    def metrics(self) -> list[MetricSample]:
        return table_metrics("dns_accounts", self._table.size, self._table.capacity, self._evictions)

    def _open(self, key: u64, idle_before: i64) -> i64:
        # An account that has been idle for a whole window is as good as new, so nothing is lost with it.
        oldest = self._table.oldest()
        if oldest != ABSENT and self._second[oldest] < idle_before:
            self._table.remove(oldest)
        elif self._table.is_full():
            self._evictions += 1
        return self._table.insert(key)
