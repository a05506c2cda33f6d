"""An operator's changes. They go straight to the store, so they work whether or not the daemon runs."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from inline.decisions import ipset_sync
from inline.decisions.host import operator
from inline.decisions.index import DecisionIndex
from inline.decisions.log import LogEntry, entries_of
from inline.decisions.model import Decision, DecisionType, Key
from inline.decisions.nat64 import Translations
from inline.decisions.prefix import Prefix, PrefixSet
from inline.decisions.record import Record
from inline.decisions.store import Store
from inline.decisions.table import MAX_BY_OPERATORS, DecisionTable
from inline.decisions.transaction import Transaction
from inline.errors import BadInputError
from inline.rules import Rules

MOST_TO_LOOK_UP = 100  # beyond so many addresses, nobody is told what else covers each
MOST_SITES = 5000  # for one address, whose decisions the index goes through one by one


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
            address.overlaps(own) if or_wider else address.covers(own) for address in self.addresses
        )
        named = inside or (bool(self.session) and decision.session == self.session)
        return self._holds(named, decision.type, decision.origin, decision.site)

    def holds_entry(self, entry: LogEntry) -> bool:
        """As `holds` with `or_wider`, for what the log says of a decision."""
        address = None
        if self.addresses:
            with suppress(ValueError):
                address = Prefix.parse(entry.subject)
        touches = address is not None and any(each.overlaps(address) for each in self.addresses)
        named = touches or entry.subject == f"session {self.session}"
        return self._holds(named, entry.type, entry.origin, entry.site)

    def _holds(self, named: bool, kind: str, origin: str, site: str) -> bool:
        return (
            (named or not (self.addresses or self.session))
            and self.type in (None, kind)
            and self.origin in ("", origin, origin.partition(":")[0])
            and self.site in ("", site)
        )


@dataclass
class EditResult:
    index: DecisionIndex  # afterwards; it holds at least the decisions for the addresses that were changed
    added: list[Decision] = field(default_factory=list)
    removed: list[Decision] = field(default_factory=list)


class Editor:
    def __init__(self, rules: Rules, warn: Callable[[str], object], caller: Prefix | None = None) -> None:
        """Changes that would block the `caller` are refused."""
        self.rules = rules
        self._store = Store(rules.gateway.state_dir, warn)
        self._translations = Translations(rules)
        self._caller = caller

    def read(self, addresses: Sequence[Prefix] = ()) -> DecisionIndex:
        """The decisions in force: all, or at least those inside and around some addresses."""

        def work(transaction: Transaction) -> list[Record]:
            return (
                self._records_about(transaction, addresses, addresses) if addresses else transaction.records()
            )

        index, now = DecisionIndex(self.rules), time.time()
        for record in self._store.read(work):
            if record.in_force(now):
                index.add(record.decision)
        return index

    def read_log(self, selection: Selection, since: float, most: int | None) -> list[LogEntry]:
        """The latest entries that match, oldest first."""

        def work(transaction: Transaction) -> list[LogEntry]:
            entries = transaction.read_log()
            return list(
                islice((each for each in entries if each.time >= since and selection.holds_entry(each)), most)
            )

        return self._store.read(work)[::-1]

    def add(self, decisions: Sequence[Decision], replacing: str = "", action: str = "added") -> EditResult:
        """An allow removes the harsher decisions inside it. The rest of the origin `replacing` goes too."""
        for address, count in Counter(each.subject for each in decisions if each.site).most_common(1):
            if count > MOST_SITES:
                raise BadInputError(
                    f"{address} is listed for over {MOST_SITES:,} sites; use the site * for all"
                )
        keys = {decision.key for decision in decisions} if replacing else set()
        allows = [decision for decision in decisions if decision.overrules]
        is_lifted = _lifted_by(allows)

        def read(transaction: Transaction) -> list[Record]:
            replaced = transaction.of_origin(replacing) if replacing else []
            addresses = [each.address for each in decisions] + [each.decision.address for each in replaced]
            return self._records_about(
                transaction, addresses, [each.address for each in allows if each.address]
            )

        def must_go(held: Decision) -> bool:
            return is_lifted(held) or (held.origin == replacing and held.key not in keys)

        return self._change(read, must_go, decisions, action)

    def delete(self, selection: Selection) -> EditResult:
        def read(transaction: Transaction) -> list[Record]:
            if not (selection.addresses or selection.session):
                return transaction.records()
            return self._records_about(transaction, [*selection.addresses, None], selection.addresses)

        return self._change(read, selection.holds, (), "")

    def _change(
        self,
        read: Callable[[Transaction], list[Record]],
        must_go: Callable[[Decision], bool],
        new: Sequence[Decision],
        action: str,
    ) -> EditResult:
        who = operator()

        def work(transaction: Transaction) -> EditResult:
            now = time.time()
            table = DecisionTable(self.rules)
            table.restore(read(transaction), now)
            withdrawn = table.withdraw([held for held in table.index if must_go(held)], now)
            proposed = table.propose(new, now)
            outcome = EditResult(table.index, list(proposed.added.values()), list(withdrawn.removed.values()))
            self._spare_caller(outcome, now)
            written: dict[Key, Record] = withdrawn.written | proposed.written
            transaction.write(written.values())
            transaction.log(entries_of(outcome.removed, who, "deleted", now))
            transaction.log(entries_of(outcome.added, who, action, now))
            if len(new) > MOST_TO_LOOK_UP:
                transaction.prune()
                if transaction.count_by_operators() > MAX_BY_OPERATORS:
                    raise BadInputError(
                        f"that would make over {MAX_BY_OPERATORS:,} decisions, counting deleted ones that"
                        " have not yet run out; nothing was changed"
                    )
            return outcome

        return self._store.transact(work, writing=True, urgent=True)

    def _records_about(
        self, transaction: Transaction, addresses: Sequence[Prefix | None], within: Sequence[Prefix]
    ) -> list[Record]:
        """Only what a change can touch is read, so that its cost does not grow with the store."""
        if len(addresses) > MOST_TO_LOOK_UP and transaction.count() < 2 * len(addresses):
            return transaction.records()
        spellings = self._translations.spellings
        explained = [*(addresses if len(addresses) <= MOST_TO_LOOK_UP else ()), self._caller]
        wanted = {*addresses, *ipset_sync.WIDEST}
        wanted.update(each for address in addresses if address for each in spellings(address))
        for address in filter(None, explained):
            wanted.update(wider for each in spellings(address) for wider in each.and_wider())
        networks = [each for address in within for each in spellings(address) if not each.is_single]
        return transaction.exactly(wanted) + transaction.inside(networks)

    def _spare_caller(self, outcome: EditResult, now: float) -> None:
        if (caller := self._caller) is None:
            return

        spellings = [caller, *self._translations.inner(caller)]

        def cover(decisions: list[Decision], kind: DecisionType) -> bool:
            addresses = (each.address for each in decisions if each.type is kind and each.for_packets)
            return any(address.covers(each) for address in addresses if address for each in spellings)

        index = outcome.index
        listed = any(map(PrefixSet(index.global_lists.listed[DecisionType.BLOCK]).covers, spellings))
        uncovered = (
            cover(outcome.removed, DecisionType.ALLOW)
            and (listed or cover(index.about(caller, now), DecisionType.BLOCK))
            and not index.is_allowed(caller, "", now, in_kernel=True)
        )
        if uncovered or cover(outcome.added, DecisionType.BLOCK):
            raise BadInputError(
                f"that would block {caller}, which your own SSH connection comes from; nothing was changed."
                " Add --force if you mean it"
            )


def _lifted_by(allows: list[Decision]) -> Callable[[Decision], bool]:
    by_site: defaultdict[str, list[Prefix]] = defaultdict(list)
    for allow in allows:
        by_site[allow.site] += [allow.address] if allow.address else []
    ranges = {site: PrefixSet(addresses) for site, addresses in by_site.items()}
    sessions = {(allow.site, allow.session) for allow in allows if allow.session}

    def is_lifted(held: Decision) -> bool:
        return held.type is not DecisionType.ALLOW and any(
            ranges[site].covers(held.address) if held.address else (site, held.session) in sessions
            for site in ranges.keys() & {"", held.site}
        )

    return is_lifted if allows else lambda held: False
