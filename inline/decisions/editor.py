"""An operator's changes. They go straight to the store, so they work whether or not the daemon runs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from inline.decisions import ipset_sync
from inline.decisions.index import DecisionIndex
from inline.decisions.model import Decision, DecisionType, Key
from inline.decisions.prefix import Prefix, Ranges
from inline.decisions.record import Record
from inline.decisions.store import Store, StoreError, Transaction
from inline.decisions.table import MAX_BY_OPERATORS, DecisionTable
from inline.errors import BadInputError
from inline.rules import Rules

MOST_TO_LOOK_UP = 100  # beyond so many addresses, reading the whole store is as quick


@dataclass(frozen=True)
class Selection:
    """Which decisions a command means. A part that is not given matches them all."""

    addresses: Sequence[Prefix] = ()
    session: str = ""
    type: DecisionType | None = None
    origin: str = ""
    site: str = ""

    def holds(self, decision: Decision, *, or_wider: bool = False) -> bool:
        """An address selects the decisions inside it, and with `or_wider` those around it too."""
        own = decision.address
        inside = own is not None and any(
            address.covers(own) or (or_wider and own.covers(address)) for address in self.addresses
        )
        named = inside or (bool(self.session) and decision.session == self.session)
        return (
            (named or not (self.addresses or self.session))
            and self.type in (None, decision.type)
            and self.origin in ("", decision.origin, decision.origin.partition(":")[0])
            and self.site in ("", decision.site)
        )


@dataclass
class Outcome:
    index: DecisionIndex  # afterwards; it holds at least what covers the addresses that were changed
    added: list[Decision] = field(default_factory=list)
    removed: list[Decision] = field(default_factory=list)


class Editor:
    def __init__(self, rules: Rules, warn: Callable[[str], object], caller: Prefix | None = None) -> None:
        """Changes that would block the `caller` are refused."""
        self.rules = rules
        self._store = Store(rules.gateway.state_dir, warn)
        self._caller = caller

    def read(self) -> DecisionIndex:
        index, now = DecisionIndex(self.rules), time.time()
        for record in (
            self._store.transact(Transaction.records, writing=False) if self._store.exists() else ()
        ):
            if record.in_force(now):
                index.add(record.decision)
        return index

    def add(self, decisions: Sequence[Decision], replacing: str = "") -> Outcome:
        """An allow removes the harsher decisions inside it. The rest of the origin `replacing` goes too."""
        keys = {decision.key for decision in decisions} if replacing else set()
        is_lifted = _lifted_by([decision for decision in decisions if decision.overrules])

        def must_go(held: Decision) -> bool:
            return is_lifted(held) or (held.origin == replacing and held.key not in keys)

        addresses = [decision.address for decision in decisions]
        return self._change([] if replacing else addresses, must_go, decisions)

    def delete(self, selection: Selection) -> Outcome:
        return self._change([] if selection.session else selection.addresses, selection.holds, ())

    def _change(
        self, about: Sequence[Prefix | None], must_go: Callable[[Decision], bool], new: Sequence[Decision]
    ) -> Outcome:
        def work(transaction: Transaction) -> Outcome:
            now = time.time()
            transaction.prune(now)
            table = DecisionTable(self.rules)
            table.restore(self._records_about(about, transaction), now)
            withdrawn = table.withdraw([held for held in table.index if must_go(held)], now)
            proposed = table.propose(new, now)
            outcome = Outcome(table.index, list(proposed.added.values()), list(withdrawn.removed.values()))
            self._spare_caller(outcome, now)
            written: dict[Key, Record] = withdrawn.written | proposed.written
            transaction.write(written.values())
            if len(new) > MOST_TO_LOOK_UP and len(table.records) - table.automatic > MAX_BY_OPERATORS:
                raise BadInputError(
                    f"that would make over {MAX_BY_OPERATORS:,} decisions, counting deleted ones that have"
                    " not yet run out; nothing was changed"
                )
            return outcome

        try:
            return self._store.transact(work, writing=True)
        except StoreError as error:
            if not (error.disk_is_full and self._store.release_reserve()):
                raise
        return self._store.transact(work, writing=True)

    def _records_about(self, about: Sequence[Prefix | None], transaction: Transaction) -> list[Record]:
        singles = [address for address in about if address and address.is_single]
        if not 0 < len(singles) == len(about) <= MOST_TO_LOOK_UP:
            return transaction.records()
        wanted = [*singles, self._caller] if self._caller else singles
        return [record for address in wanted for record in transaction.covering(address)]

    def _spare_caller(self, outcome: Outcome, now: float) -> None:
        if (caller := self._caller) is None:
            return

        def cover(decisions: list[Decision], kind: DecisionType) -> bool:
            members = ipset_sync.members_of(decisions)
            return any(member.kind is kind and member.address.covers(caller) for member in members)

        index = outcome.index
        listed = any(block.covers(caller) for block in index.global_lists.listed[DecisionType.BLOCK])
        uncovered = (
            cover(outcome.removed, DecisionType.ALLOW)
            and (listed or cover(index.about(caller, now), DecisionType.BLOCK))
            and not index.is_allowed(caller, "", now)
        )
        if uncovered or cover(outcome.added, DecisionType.BLOCK):
            raise BadInputError(
                f"that would block {caller}, which your own SSH connection comes from; nothing was changed."
                " Add --force if you mean it"
            )


def _lifted_by(allows: list[Decision]) -> Callable[[Decision], bool]:
    sites = {allow.site for allow in allows}
    ranges = {
        site: Ranges(each.address for each in allows if each.address and each.site == site) for site in sites
    }
    sessions = {(allow.site, allow.session) for allow in allows if allow.session}

    def is_lifted(held: Decision) -> bool:
        return held.type is not DecisionType.ALLOW and any(
            ranges[site].covers(held.address) if held.address else (site, held.session) in sessions
            for site in sites & {"", held.site}
        )

    return is_lifted if allows else lambda held: False
