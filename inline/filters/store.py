"""The manual filters in `decisions.db`. Commands write them, with or without a daemon; the daemon reads them.

Each row holds the keys of a `[[filter]]` table as JSON, so the format is that of the rules file.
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
from inline.decisions.log import FILTER, Entry
from inline.decisions.store import Store
from inline.decisions.transaction import Transaction
from inline.engine.floods.filter import filter_of
from inline.errors import BadInputError, InlineError
from inline.kernel.enforcer import Held, static_filters
from inline.rules import Rules
from inline.rules.filters import MAX_FILTERS, FilterRules

log = logging.getLogger(__name__)


class ManualFilter(NamedTuple):
    table: FilterRules
    expires: int  # in seconds since 1970

    @property
    def id(self) -> str:
        return self.in_kernel().id

    def in_kernel(self, only_reports: bool = False) -> Held:
        return Held.of(filter_of(self.table, "manual"), self.expires, only_reports)


class FilterStore:
    def __init__(self, state_dir: Path, warn: Callable[[str], object]) -> None:
        self._store = Store(state_dir, warn)
        self._warn = warn

    def read(self) -> list[ManualFilter]:
        return list(self._store.transact(self._rows, writing=False).values()) if self._store.exists() else []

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
            body = added.table.model_dump_json(exclude_defaults=True)
            transaction.add_filter(body, added.expires - time.time() - 0.5)  # which the store rounds up
            transaction.log([_entry(added, "added")])
            return list(replaced.values())

        return self._store.transact(work, writing=True, urgent=True)

    def delete(self, is_named: Callable[[ManualFilter], bool]) -> list[ManualFilter]:
        def work(transaction: Transaction) -> list[ManualFilter]:
            named = {row: each for row, each in self._rows(transaction).items() if is_named(each)}
            for row in named:
                transaction.delete_filter(row)
            transaction.log(_entry(each, "deleted") for each in named.values())
            return list(named.values())

        return self._store.transact(work, writing=True, urgent=True) if self._store.exists() else []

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
        self._store = FilterStore(state_dir, partial(log.error, "%s"))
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
            await asyncio.to_thread(self._store.renew_anchor)
        try:
            self.stored, self.fault = await asyncio.to_thread(self._store.read), None
        except InlineError as error:
            if self.fault != str(error):
                log.error("%s", error)
            self.fault = str(error)


def operators_filters(rules: Rules, manual: Iterable[ManualFilter]) -> list[Held]:
    """The first that a packet fits decides. A manual filter is added in need, so none may shadow it."""
    strictest_first = sorted(manual, key=lambda each: each.table.limit)
    return [each.in_kernel(rules.report_only) for each in strictest_first] + static_filters(rules)


def _entry(manual: ManualFilter, action: str) -> Entry:
    match, limit, origin, reason, *_ = manual.in_kernel().filter
    subject = f"{match.text()}, limit {limit}" if limit else match.text()
    return Entry(time.time(), operator(), action, FILTER, subject, "", origin, reason, manual.expires)
