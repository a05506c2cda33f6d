"""Keeps the store in step with the table, in a thread, so that the event loop never waits for the disk."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from inline.decisions.clock import Clock
from inline.decisions.log import MOST_NAMED, LogEntry, LogSection
from inline.decisions.model import Decision, Key
from inline.decisions.prefix import Prefix
from inline.decisions.record import Record
from inline.decisions.store import Store, StoreError
from inline.decisions.table import Changes, DecisionTable
from inline.decisions.transaction import Position, Transaction
from inline.tasks import Attempts

T = TypeVar("T")
Unlogged = dict[LogSection, list[LogEntry]]
MAX_UNDELETED = 100_000

log = logging.getLogger(__name__)


class StoreSync:
    """While the store fails, decisions stay in force from memory, and are saved once it works again."""

    def __init__(self, state_dir: Path, table: DecisionTable, clock: Clock) -> None:
        self.wanted = asyncio.Event()
        self.attempts = Attempts("decision store")
        self.store = Store(state_dir, partial(log.warning, "%s"), patience=2, clock=clock)
        self._table = table
        self._clock = clock
        self._position: Position | None = None
        self._unsaved: dict[Key, Record] = {}
        self._undeleted: dict[Key, Record] = {}
        self._unlogged: Unlogged = {}

    @property
    def unsaved(self) -> int:
        return len(self._unsaved)

    def note(self, changes: Changes, *, from_store: bool) -> None:
        for key, record in changes.forgotten.items():
            self._unsaved.pop(key, None)
            # A row that is not deleted now is pruned once it has expired.
            if len(self._undeleted) < MAX_UNDELETED or not self.attempts.fault:
                self._undeleted[key] = record
        if not from_store:
            self._note_for_log(changes)
        if changes.written and not from_store:
            self._unsaved |= changes.written
            if not self.attempts.fault:
                self.wanted.set()

    async def allows(self) -> list[Decision]:
        """The stored allows alone, which is quick however many blocks there are."""
        records: list[Record] = await self._peek(Transaction.allows, [])
        return [record.decision for record in records if not record.removed]

    async def own_blocks(self) -> list[tuple[Prefix, float]]:
        return await self._peek(Transaction.own_blocks, [])

    async def count(self) -> int:
        return await self._peek(Transaction.count, 0)

    async def renew_anchor(self) -> None:
        """Tell the store the time, as every write does."""
        with suppress(StoreError):
            await asyncio.to_thread(self._transact, Transaction.position, True)
        self.wanted.set()  # which may have brought decisions back

    async def exchange(self) -> list[Record]:
        """Save what is new here, and return what is new there. Not to be run twice at once."""
        saving, deleting = list(self._unsaved.values()), list(self._undeleted.values())
        unlogged, self._unlogged = self._unlogged, {}
        work = partial(_exchange, self._position, saving, deleting, unlogged)
        try:
            position, fresh, continuous = await asyncio.to_thread(
                self._transact, work, bool(saving or deleting or unlogged)
            )
        except StoreError as error:
            self.attempts.failed(error)
            since, self._unlogged = self._unlogged, unlogged
            for section, entries in since.items():
                for entry in entries:
                    self._add_to_log(section, entry)
            return []
        self.attempts.succeeded()
        for waiting, done in ((self._unsaved, saving), (self._undeleted, deleting)):
            for record in done:
                if waiting.get(record.decision.key) is record:
                    del waiting[record.decision.key]
        if not continuous and self._position:
            self._unsaved = dict(self._table.records)
            self.wanted.set()
        self._position = position
        return fresh

    def _note_for_log(self, changes: Changes) -> None:
        now = self._clock.now()
        for decision, who, action in _log_entries(changes, now):
            self._add_to_log(_section_of(decision, action), LogEntry.of(decision, who, action, now))

    def _add_to_log(self, section: LogSection, entry: LogEntry) -> None:
        entries = self._unlogged.setdefault(section, [])
        if len(entries) <= MOST_NAMED:
            entries.append(entry)
        else:
            entries[-1] = entries[-1].counting(entries[-1].total + entry.total)

    async def _peek(self, work: Callable[[Transaction], T], otherwise: T) -> T:
        with suppress(StoreError):  # `exchange` reports it
            if self.store.exists():
                return await asyncio.to_thread(self._transact, work, False)
        return otherwise

    def _transact(self, work: Callable[[Transaction], T], writing: bool) -> T:
        result = self.store.transact(work, writing=writing)
        self.store.keep_reserve()
        return result


def _section_of(decision: Decision, action: str) -> LogSection:
    if decision.is_from_feed:
        return LogSection.FEEDS
    return LogSection.TRAFFIC if decision.automatic and action != "deleted" else LogSection.OPERATORS


def _log_entries(changes: Changes, now: float) -> Iterator[tuple[Decision, str, str]]:
    """Who did what to which decision, for the changes that no command has logged already."""
    for key, record in changes.written.items():
        decision = record.decision
        if record.removed and key in changes.removed:
            yield decision, "web gate's admin" if record.local else "another gateway", "deleted"
        elif key in changes.added:
            who = decision.origin if record.local else f"gateway {decision.gateway}"
            yield decision, who, "renewed" if key in changes.removed else "added"
    for key, decision in changes.removed.items():
        if key in changes.forgotten and decision.expires > now:
            who, action = (decision.origin, "deleted") if decision.is_from_feed else ("inline", "dropped")
            yield decision, who, action


def _exchange(
    last: Position | None,
    saving: list[Record],
    deleting: list[Record],
    unlogged: Unlogged,
    transaction: Transaction,
) -> tuple[Position, list[Record], bool]:
    continuous = last is not None and transaction.position().follows(last)
    if not continuous:
        transaction.check()
    fresh = transaction.records(after=last.serial if last and continuous else 0)
    fresh.sort(key=attrgetter("changed"))  # the table evicts in the order of arrival
    for section, entries in unlogged.items():
        transaction.log(entries, section)
    if saving or deleting:
        transaction.write(saving, deleting)
        if not continuous or transaction.position().serial % 256 == 0:
            transaction.prune()
    return transaction.position(), fresh, continuous
