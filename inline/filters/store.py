"""The manual filters in `decisions.db`. Commands write them, with or without a daemon; the daemon reads them.

Each row holds the keys of a `[[filter]]` table as JSON, so the format is that of the rules file. The log's
last entry for a match is its version, by which changes from other gateways are taken or passed over.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from inline.decisions.clock import Clock
from inline.decisions.host import operator
from inline.decisions.log import FILTER, LogEntry
from inline.decisions.store import Store
from inline.decisions.transaction import Transaction
from inline.engine.floods.filter import filter_of
from inline.errors import BadInputError, InlineError
from inline.kernel.enforcer import Held, static_filters
from inline.rules import Rules
from inline.rules.filters import MAX_FILTERS, FilterRules
from inline.times import DAY

LONGEST_SECONDS = 3650 * DAY
FROM_KAFKA = "kafka:"  # and then the gateway, as the log names who made such a change
LIMIT = ", limit "  # after the match, in the log

log = logging.getLogger(__name__)


class ManualFilter(NamedTuple):
    table: FilterRules
    expires: int  # in seconds since 1970

    @property
    def id(self) -> str:
        return self.in_kernel().id

    @property
    def match(self) -> str:
        return self.in_kernel().filter.match.text()

    def in_kernel(self, only_reports: bool = False) -> Held:
        return Held.of(filter_of(self.table, "manual"), self.expires, only_reports)


class FilterChange(NamedTuple):
    match: str
    changed: int  # in milliseconds since 1970
    keep_until: int  # the last expiry of any version
    manual: ManualFilter | None  # None for a removal
    gateway: str = ""


class FilterStore:
    def __init__(self, state_dir: Path, warn: Callable[[str], object]) -> None:
        self._store = Store(state_dir, warn)
        self._warn = warn

    def read(self) -> list[ManualFilter]:
        return self._store.read(lambda transaction: list(self._rows(transaction).values()))

    def renew_anchor(self) -> None:
        """Tell the store the time, which brings back the filters that a wrong clock at boot had ended."""
        with suppress(InlineError):
            if self._store.exists():
                self._store.transact(Transaction.position, writing=True)

    def add(self, added: ManualFilter) -> list[ManualFilter]:
        """Returns the filter with the same match that this one replaces, if there is one."""

        def work(transaction: Transaction) -> list[ManualFilter]:
            held = self._rows(transaction)
            replaced = {row: each for row, each in held.items() if each.id == added.id}
            if len(held) - len(replaced) >= MAX_FILTERS:
                raise BadInputError(f"there are {MAX_FILTERS} manual filters, which is the most; delete one")
            for row in replaced:
                transaction.delete_filter(row)
            _insert(transaction, added)
            _log_own(transaction, [added], "added")
            return list(replaced.values())

        return self._store.transact(work, writing=True, urgent=True)

    def delete(self, is_named: Callable[[ManualFilter], bool], *, logged: bool = True) -> list[ManualFilter]:
        """What is not `logged` is no new version, so other gateways keep those filters."""

        def work(transaction: Transaction) -> list[ManualFilter]:
            named = {row: each for row, each in self._rows(transaction).items() if is_named(each)}
            for row in named:
                transaction.delete_filter(row)
            _log_own(transaction, named.values() if logged else (), "deleted")
            return list(named.values())

        return self._store.transact(work, writing=True, urgent=True) if self._store.exists() else []

    def own_changes(self) -> list[FilterChange]:
        """For each match that this gateway's operator was the last to change, while that still matters."""

        def work(transaction: Transaction) -> list[FilterChange]:
            held = {each.match: each for each in self._rows(transaction).values()}
            now, changes = time.time(), []
            for match, (entry, keep_until) in _versions(transaction).items():
                manual = held.get(match)
                is_known = manual or entry.action == "deleted" or entry.expires <= now
                if is_known and keep_until > now and not entry.who.startswith(FROM_KAFKA):
                    keep_until = max(keep_until, manual.expires if manual else 0)
                    changes.append(FilterChange(match, _changed(entry), keep_until, manual))
            return changes

        return self._store.read(work)

    def merge(self, changes: Iterable[FilterChange]) -> None:
        """Take those of other gateways' changes that are later than what is known here."""
        latest = {each.match: each for each in sorted(changes, key=lambda each: each.changed)}
        # Removals go first, since they make room.
        current = sorted(latest.values(), key=lambda each: each.manual is not None)

        def work(transaction: Transaction) -> None:
            versions, now = _versions(transaction), time.time()
            rows = {each.match: row for row, each in self._rows(transaction).items()}
            for match, changed, keep_until, manual, gateway in current:
                if keep_until <= now or (match in versions and changed <= _changed(versions[match][0])):
                    continue
                if match in rows:
                    transaction.delete_filter(rows.pop(match))
                entry = LogEntry(0, "", "deleted", FILTER, match, "", "manual", "", keep_until)
                if manual and manual.expires > now:
                    if len(rows) >= MAX_FILTERS:
                        self._warn(f"there are {MAX_FILTERS} manual filters; one from {gateway} is left out")
                        continue
                    rows[match], entry = _insert(transaction, manual), _entry(manual, "added")
                transaction.log([entry._replace(time=changed / 1000, who=FROM_KAFKA + gateway)])

        self._store.transact(work, writing=True)

    def _rows(self, transaction: Transaction) -> dict[int, ManualFilter]:
        rows = {}
        for row, seconds, body in transaction.filters():
            try:
                rows[row] = ManualFilter(FilterRules.model_validate_json(body), round(time.time() + seconds))
            except ValueError:
                self._warn(f"{self._store.path}: row {row} of its filters is not a filter, and is ignored")
        return rows


class ManualFilters:
    """The daemon's copy of the store."""

    def __init__(self, state_dir: Path) -> None:
        self.stored: list[ManualFilter] = []
        self.fault: str | None = None
        self.store = FilterStore(state_dir, partial(log.error, "%s"))
        self._clock = Clock()
        self._wall_lead = 0  # when the store was read

    def tables(self) -> list[FilterRules]:
        return [each.table for each in self.stored]

    def has_clock_stepped(self) -> bool:
        return self._clock.wall_lead() != self._wall_lead

    async def load(self) -> None:
        """If the store cannot be read, the filters that were read before stay."""
        has_stepped, self._wall_lead = self.has_clock_stepped(), self._clock.wall_lead()
        if has_stepped:
            await asyncio.to_thread(self.store.renew_anchor)
        try:
            self.stored, self.fault = await asyncio.to_thread(self.store.read), None
        except InlineError as error:
            if self.fault != str(error):
                log.error("%s", error)
            self.fault = str(error)


def operators_filters(rules: Rules, manual: Iterable[ManualFilter]) -> list[Held]:
    """The first that a packet fits decides. A manual filter is added in need, so none may shadow it."""
    strictest_first = sorted(manual, key=lambda each: each.table.limit)
    return [each.in_kernel(rules.report_only) for each in strictest_first] + static_filters(rules)


def _insert(transaction: Transaction, manual: ManualFilter) -> int:
    body = manual.table.model_dump_json(exclude_defaults=True)
    return transaction.add_filter(body, manual.expires - time.time() - 0.5)  # which the store rounds up


def _versions(transaction: Transaction) -> dict[str, tuple[LogEntry, int]]:
    """For each match, the log's last entry, and the last expiry in any."""
    versions: dict[str, tuple[LogEntry, int]] = {}
    for entry in transaction.read_log(only_filters=True):
        match = entry.subject.partition(LIMIT)[0]
        last, keep_until = versions.get(match, (entry, 0))
        versions[match] = last, max(keep_until, round(entry.expires))
    return versions


def _changed(entry: LogEntry) -> int:
    return round(entry.time * 1000)


def _log_own(transaction: Transaction, filters: Iterable[ManualFilter], action: str) -> None:
    """A change comes after the one that it undoes, even if that came from a clock that is ahead."""
    versions = _versions(transaction)
    for manual in filters:
        entry, earlier = _entry(manual, action), versions.get(manual.match)
        changed = max(_changed(entry), _changed(earlier[0]) + 1 if earlier else 0)
        transaction.log([entry._replace(time=changed / 1000)])


def _entry(manual: ManualFilter, action: str) -> LogEntry:
    match, limit, origin, reason, *_ = manual.in_kernel().filter
    subject = f"{match.text()}{LIMIT}{limit}" if limit else match.text()
    return LogEntry(time.time(), operator(), action, FILTER, subject, "", origin, reason, manual.expires)
