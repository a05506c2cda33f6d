"""Hands a prefix to the kernel for as long as each of its packets would be dropped anyway.

A prefix whose total is n seconds of allowance in debt has every packet dropped for n seconds, even if the
flood stops now. So the kernel can drop them for a little less than that without changing a verdict. Its
count of them is charged back to the account, which keeps the debt true and renews the entry.
"""

from typing import Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.dns.accounts import Accounts
from inline.engine.dns.policy import Allowance
from inline.engine.dns.rate_limiter import Client
from inline.engine.events import Action, SetUpdate
from inline.engine.guard import Context
from inline.units import SECOND
from inline.wire.address import Address

MAX_PREFIXES: Final = 64
LONGEST_SECONDS: Final = 3
WORTH_IT: Final = 256  # packets in a second; below that, judging them is cheaper than asking the kernel
LATE_COUNTS: Final = 2 * SECOND  # how long after an entry lapses its last count may arrive


class Entry(NamedTuple):
    client: Address
    server: Address  # the one that was flooded when the entry was last renewed
    asked: int
    until: int


@final
class Offload:
    def __init__(self, context: Context, accounts: Accounts) -> None:
        self._accounts = accounts
        self._context = context
        self._journal = context.journal
        self.entries: dict[tuple[Action, str], Entry] = {}  # by action and prefix

    def consider(self, server: Address, client: Client, allowance: Allowance, cost: i64) -> None:
        """Call after a per-prefix total was charged `cost` and found in debt."""
        balance, spent = self._accounts.standing(client.account(allowance))
        if spent // WORTH_IT == (spent - cost) // WORTH_IT:
            return
        # The debt must outlast the entry even if the flood stops now; one second covers the delay.
        seconds = min(-balance // allowance.rate - 1, LONGEST_SECONDS)
        action = Action.DROP_QUERIES if allowance is client.policy.requests else Action.DROP_RESPONSES
        prefix = self._context.nat64.prefix_on_the_wire(client.on_the_wire, client.prefix_length)
        place, now = (action, prefix), client.now
        entry = self.entries.get(place)
        has_room = len(self.entries) < MAX_PREFIXES if entry is None else now - entry.asked >= SECOND // 2
        if seconds > 0 and has_room:
            self.entries[place] = Entry(client.on_the_wire, server, now, now + seconds * SECOND)
            self._journal.update_set(SetUpdate(action, place[1], seconds))

    def tick(self, now: i64) -> None:
        if self.entries:
            self.entries = {at: each for at, each in self.entries.items() if now < each.until + LATE_COUNTS}

    def withdraw(self) -> None:
        for action, prefix in self.entries:
            self._journal.update_set(SetUpdate(action, prefix, 0))
        self.entries = {}
