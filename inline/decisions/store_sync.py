"""Keep the store and the ipsets in step with the table, in threads, with neither waiting for the other."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from inline.decisions import ipset_sync
from inline.decisions.index import DecisionIndex
from inline.decisions.model import Key
from inline.decisions.paused_gc import few_collections, slices
from inline.decisions.record import Record
from inline.decisions.store import Position, Store, StoreError, Transaction
from inline.decisions.table import Changes, DecisionTable
from inline.errors import InlineError
from inline.tasks import Complaints, log

T = TypeVar("T")
MOST_TO_UPDATE = 20_000  # beyond this, replacing the sets is quicker
MAX_UNDELETED = 100_000
RENEWAL_SECONDS = 86400  # well inside the longest timeout that the kernel takes


class Sync:
    def __init__(self, subject: str) -> None:
        self.wanted = asyncio.Event()
        self.failures = 0
        self.fault = ""  # why the last attempt failed
        self._subject = subject
        self._complaints = Complaints(subject)

    def _failed(self, error: InlineError) -> None:
        self.failures += 1
        self.fault = str(error)
        self._complaints.add("fault", f"{error}; trying again")

    def _succeeded(self) -> None:
        if self.fault:
            log.info("%s: working again", self._subject)
        self.fault = ""


class StoreSync(Sync):
    """While the store fails, decisions stay in force from memory, and are saved once it works again."""

    def __init__(self, state_dir: Path, table: DecisionTable) -> None:
        super().__init__("decision store")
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
            if not self.fault:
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
            self._failed(error)
            return []
        self._succeeded()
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


class IpsetSync(Sync):
    def __init__(self, index: DecisionIndex) -> None:
        super().__init__("ipsets")
        self.repairs = 0
        self._index = index
        self._last_expiries: dict[str, float] = {}
        self._stale: set[ipset_sync.Member] = set()
        self._refill_at = 0.0
        self.busy = asyncio.Lock()

    def note(self, changes: Changes) -> None:
        if self._refill_at:
            self._stale |= ipset_sync.members_of([*changes.added.values(), *changes.removed.values()])
            if self._stale:
                self.wanted.set()
            if len(self._stale) > MOST_TO_UPDATE:
                self.forget_kernel()

    def forget_kernel(self) -> None:
        """Assume nothing about what the sets hold, so that the next push replaces it all."""
        self._refill_at = 0.0
        self._last_expiries = dict.fromkeys(self._last_expiries, 0.0)

    async def push(self) -> None:
        async with self.busy:
            with few_collections:
                await self._push()

    async def _push(self) -> None:
        stale, self._stale = list(self._stale), set()
        try:
            emptied = await asyncio.to_thread(ipset_sync.emptied, self._last_expiries, time.time())
            if emptied or ipset_sync.needs_refill(stale) or time.monotonic() >= self._refill_at:
                await self._refill()
            elif stale:
                await self._update(stale)
        except InlineError as error:
            self.forget_kernel()
            self._failed(error)
            return
        self._succeeded()
        if any(self._last_expiries[name] > time.time() for name in emptied):
            self.repairs += 1
            self._complaints.add("emptied", f"another tool emptied {min(emptied)}; filled it again")

    async def _refill(self) -> None:
        self._refill_at = time.monotonic() + RENEWAL_SECONDS
        expiries = await asyncio.to_thread(
            ipset_sync.all_expiries, self._index.global_lists, list(self._index)
        )
        await asyncio.to_thread(ipset_sync.refill, expiries, time.time())
        self._last_expiries = await asyncio.to_thread(ipset_sync.last_expiries, expiries)

    async def _update(self, stale: list[ipset_sync.Member]) -> None:
        expiries: ipset_sync.Expiries = {}
        for members in slices(stale):
            expiries |= ipset_sync.expiries_of(members, self._index, time.time())
            await asyncio.sleep(0)
        await asyncio.to_thread(ipset_sync.update, expiries, time.time())
        for name, expires in (await asyncio.to_thread(ipset_sync.last_expiries, expiries)).items():
            self._last_expiries[name] = max(expires, self._last_expiries[name])
        if min(expiries.values()) == 0:
            # These sets were emptied by our own removals, which is no cause for alarm at the next push.
            for name in await asyncio.to_thread(ipset_sync.emptied, self._last_expiries, time.time()):
                self._last_expiries[name] = 0
