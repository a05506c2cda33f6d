"""Keeps the store in step with the table, in a thread, so that the event loop never waits for the disk."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from inline.decisions.health import Health
from inline.decisions.model import Key
from inline.decisions.record import Record
from inline.decisions.store import Position, Store, StoreError, Transaction
from inline.decisions.table import Changes, DecisionTable

T = TypeVar("T")
MAX_UNDELETED = 100_000

log = logging.getLogger(__name__)


class StoreSync:
    """While the store fails, decisions stay in force from memory, and are saved once it works again."""

    def __init__(self, state_dir: Path, table: DecisionTable) -> None:
        self.wanted = asyncio.Event()
        self.health = Health("decision store")
        self.store = Store(state_dir, partial(log.warning, "%s"), patience=2)
        self._table = table
        self._position: Position | None = None
        self._unsaved: dict[Key, Record] = {}
        self._undeleted: dict[Key, Record] = {}

    @property
    def unsaved(self) -> int:
        return len(self._unsaved)

    def note(self, changes: Changes, *, from_store: bool) -> None:
        for key, record in changes.forgotten.items():
            self._unsaved.pop(key, None)
            # A row that is not deleted now is pruned once it has expired.
            if len(self._undeleted) < MAX_UNDELETED:
                self._undeleted[key] = record
        if changes.written and not from_store:
            self._unsaved |= changes.written
            if not self.health.fault:
                self.wanted.set()

    async def exchange(self) -> list[Record]:
        """Save what is new here, and return what is new there. Not to be run twice at once."""
        saving, deleting = list(self._unsaved.values()), list(self._undeleted.values())
        work = partial(_exchange, self._position, saving, deleting)
        try:
            position, fresh, continuous = await asyncio.to_thread(
                self._transact, work, bool(saving or deleting)
            )
        except StoreError as error:
            self.health.failed(error)
            return []
        self.health.succeeded()
        for waiting, done in ((self._unsaved, saving), (self._undeleted, deleting)):
            for record in done:
                if waiting.get(record.decision.key) is record:
                    del waiting[record.decision.key]
        if not continuous and self._position:
            self._unsaved = dict(self._table.records)
            self.wanted.set()
        self._position = position
        return fresh

    def _transact(self, work: Callable[[Transaction], T], writing: bool) -> T:
        result = self.store.transact(work, writing=writing)
        self.store.keep_reserve()
        return result


def _exchange(
    last: Position | None, saving: list[Record], deleting: list[Record], transaction: Transaction
) -> tuple[Position, list[Record], bool]:
    continuous = last is not None and transaction.position().follows(last)
    if not continuous:
        transaction.check()
    fresh = transaction.records(after=last.serial if last and continuous else 0)
    fresh.sort(key=attrgetter("changed"))  # the table evicts in the order of arrival
    if saving or deleting:
        transaction.write(saving, deleting)
        if not continuous or transaction.position().serial % 256 == 0:
            transaction.prune(time.time())
    return transaction.position(), fresh, continuous
