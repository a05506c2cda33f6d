"""Keeps the decisions of each feed in step with its list.

They are ordinary decisions with the origin `feed:NAME`, so they are stored, and outlive a restart and a
dead server. Each gateway follows its own feeds, and shares none of their decisions.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from inline.child import Child, Role
from inline.decisions.clock import Clock
from inline.decisions.feeds import cache
from inline.decisions.feeds.changes import Update, template_of, unwanted, update_of
from inline.decisions.model import Key
from inline.decisions.paused_gc import few_collections, slices
from inline.decisions.prefix import Prefix
from inline.decisions.table import Changes, DecisionTable
from inline.errors import InlineError
from inline.metrics import MetricSample, counter, gauge
from inline.rules.decisions import FeedRules
from inline.tasks import Attempts, cancel_all, repeat
from inline.text import counted
from inline.units import MEBIBYTE

DOWNLOAD_SECONDS = 300
FIRST_RETRY_SECONDS = 30
MOST_NAMED = 5
DOWNLOADER = Role("download", "inline.decisions.feeds.download", bytes, DOWNLOAD_SECONDS, 256 * MEBIBYTE)

FEED_UP = gauge(
    "inline_feed_up", "0 while a feed keeps its old list, because the last download was bad.", "feed"
)
FEED_FAILURES = counter("inline_feed_failures_total", "Downloads that failed or were not believed.", "feed")
FEED_ENTRIES = gauge(
    "inline_feed_entries", "Addresses and networks taken from the last good download.", "feed"
)
FEED_REFRESHED = gauge("inline_feed_refreshed_timestamp_seconds", "When the last good download was.", "feed")

log = logging.getLogger(__name__)


class Feed:
    def __init__(self, rules: FeedRules, *, is_moved: bool) -> None:
        self.rules = rules
        self.attempts = Attempts(f"feed {rules.name}")
        self.is_moved = is_moved  # a reload has changed its URL, so the list may be quite another
        self.listed: dict[Prefix, str] = {}  # the last good list, with each entry's reason
        self.digest = ""  # of that list as it was downloaded
        self.entries: int | None = None
        self.skipped: list[str] = []
        self.refreshed: float | None = None
        self.wanted = asyncio.Event()
        self.retry_seconds = 0

    def status(self) -> dict[str, Any]:
        return {
            "name": self.rules.name,
            "entries": self.entries,
            "skipped": self.skipped,
            "refreshed": self.refreshed,
            "fault": self.attempts.fault or None,
        }


class FeedSync:
    def __init__(
        self,
        state_dir: Path,
        table: DecisionTable,
        commit: Callable[[Changes], None],
        clock: Clock,
        safeguarded: asyncio.Event,
    ) -> None:
        """`safeguarded` is set while the table's safeguards know what the gateway depends on."""
        self._state_dir = state_dir
        self._table = table
        self._commit = commit
        self._clock = clock
        self._safeguarded = safeguarded
        self._feeds: dict[str, tuple[Feed, asyncio.Task[None]]] = {}
        self._taking = asyncio.Lock()

    async def apply(self, wanted: Sequence[FeedRules]) -> None:
        """A feed that is new, changed or failing is fetched at once."""
        before = {name: feed.rules for name, (feed, _) in self._feeds.items()}
        await self._end([name for name, rules in before.items() if rules not in wanted])
        await asyncio.to_thread(cache.keep_only, self._state_dir, wanted)
        records = list(self._table.records.values())
        await self._forget(await asyncio.to_thread(unwanted, wanted, records, self._clock.now()))
        for rules in wanted:
            if rules.name not in self._feeds:
                feed = Feed(rules, is_moved=before.get(rules.name, rules).url != rules.url)
                self._feeds[rules.name] = feed, self._follow(feed)
            elif (feed := self._feeds[rules.name][0]).attempts.fault:
                feed.wanted.set()

    async def stop(self) -> None:
        await self._end(list(self._feeds))

    def status(self) -> list[dict[str, Any]]:
        return [feed.status() for feed, _ in self._feeds.values()]

    def metrics(self) -> list[MetricSample]:
        return [
            metric.sample(value, name)
            for name, (feed, _) in self._feeds.items()
            for metric, value in (
                (FEED_UP, int(not feed.attempts.fault)),
                (FEED_FAILURES, feed.attempts.failures),
                (FEED_ENTRIES, feed.entries),
                (FEED_REFRESHED, feed.refreshed),
            )
            if value is not None
        ]

    def _follow(self, feed: Feed) -> asyncio.Task[None]:
        async def follow_feed() -> None:
            feed.wanted.clear()
            pause = await self._try_refresh(feed)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await feed.wanted.wait()

        return repeat(follow_feed, 0)

    async def _end(self, names: list[str]) -> None:
        await cancel_all([self._feeds.pop(name)[1] for name in names])

    async def _try_refresh(self, feed: Feed) -> float:
        """Returns the seconds until the next try."""
        try:
            await self._refresh(feed)
        except Exception as error:
            if not isinstance(error, InlineError):  # a bug must not have the publisher asked every second
                log.exception("a bug in feed %s", feed.rules.name)
            feed.attempts.failed(InlineError(f"keeps its old list: {error}"))
            feed.retry_seconds = min(2 * feed.retry_seconds or FIRST_RETRY_SECONDS, feed.rules.every)
            return feed.retry_seconds
        feed.attempts.succeeded()
        feed.refreshed, feed.retry_seconds, feed.is_moved = time.time(), 0, False
        return feed.rules.every

    async def _refresh(self, feed: Feed) -> None:
        listed, digest = await _download(feed.rules, cache.Cache(self._state_dir, feed.rules), feed.digest)
        listed = listed or feed.listed
        await self._safeguarded.wait()
        async with self._taking:
            with few_collections:
                table, template = self._table, template_of(feed.rules, self._clock.now())
                known = list(table.records.values()), table.safeguards, table.room
                update = await asyncio.to_thread(
                    update_of, template, listed, *known, expect_change=feed.is_moved
                )
                for decisions in slices(update.new):
                    self._commit(table.propose(decisions, self._clock.now()))
                    await asyncio.sleep(0)
                await self._forget(update.gone)
        _log(feed, update)
        feed.listed, feed.digest = listed, digest
        feed.entries, feed.skipped = update.entries, update.skipped[:MOST_NAMED]

    async def _forget(self, keys: list[Key]) -> None:
        for part in slices(keys):
            self._commit(self._table.forget(part))
            await asyncio.sleep(0)


async def _download(rules: FeedRules, kept: cache.Cache, known: str) -> tuple[dict[Prefix, str], str]:
    """The list, which is empty if it is still the known one, and its digest."""
    child = await Child.spawn(DOWNLOADER)
    try:
        *rows, digest = await child.ask((rules, kept, known), within=DOWNLOAD_SECONDS)
    finally:
        await child.reap()
    return await asyncio.to_thread(lambda: {Prefix(*row[:3]): row[3] for row in rows}), digest


def _log(feed: Feed, update: Update) -> None:
    name = feed.rules.name
    if update.new or update.gone:
        changes = len(update.new), len(update.gone)
        log.info(
            "feed %s: %d in force, after %d added or renewed and %d removed", name, update.entries, *changes
        )
    if update.skipped and update.skipped[:MOST_NAMED] != feed.skipped:
        named = "; ".join(update.skipped[:MOST_NAMED])
        log.warning("feed %s: skipped %s: %s", name, counted(len(update.skipped), "line"), named)
