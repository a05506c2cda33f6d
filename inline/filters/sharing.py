"""Manual filters on Kafka's topic of decisions. For each match, the latest change wins.

A gateway sends a change of its own operator's whenever the topic's last word on that match is older. That one
rule covers a new change, one made while Inline was stopped, and a peer that comes back with an old one.
"""

import asyncio
import json
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from inline.decisions.kafka.messages import FILTER_FORMAT, RESEND_SECONDS, check_times
from inline.decisions.service import DecisionService
from inline.filters.store import LONGEST_SECONDS, FilterChange, FilterStore, ManualFilter
from inline.rules.filters import FilterRules
from inline.text import printable

MAX_WAITING = 4096
MAX_MATCH = 2000


class FilterSharing:
    def __init__(self, store: FilterStore, decisions: DecisionService) -> None:
        self.is_due = True  # the store or the topic may have changed
        self._store = store
        self._decisions = decisions
        self._heard: deque[FilterChange] = deque(maxlen=MAX_WAITING)  # filled by Kafka's thread
        self._on_topic: dict[str, int] = {}  # for each match, when its last message was changed
        self._resend_at = time.monotonic() + RESEND_SECONDS
        decisions.on_filter_message = lambda fields: self._heard.append(read_change(fields, time.time()))

    async def exchange(self) -> bool:
        """Whether anything was heard, so that the store must be read again. Raises InlineError."""
        if not (kafka := self._decisions.kafka):
            return False
        is_caught_up = kafka.caught_up  # asked first: all that it has read is then in `_heard`
        if heard := [self._heard.popleft() for _ in range(len(self._heard))]:
            try:
                await asyncio.to_thread(self._store.merge, heard)
            except BaseException:
                self._heard.extendleft(reversed(heard))
                raise
            self._on_topic |= {each.match: each.changed for each in heard}
            self.is_due = True
        if time.monotonic() > self._resend_at:
            self._on_topic, self.is_due, self._resend_at = {}, True, time.monotonic() + RESEND_SECONDS
        if self.is_due and is_caught_up:
            await self._send(kafka.name, kafka.send_filter)
        return bool(heard)

    async def _send(self, gateway: str, send: Callable[[bytes, bytes, Callable[[], None]], None]) -> None:
        self.is_due = False
        try:
            own = await asyncio.to_thread(self._store.own_changes)
        except BaseException:
            self.is_due = True
            raise
        known, self._on_topic = self._on_topic, {}
        for change in own:
            last = known.get(change.match, 0)
            self._on_topic[change.match] = max(last, change.changed)
            if last < change.changed:
                send(*write_change(change, gateway), partial(self._not_sent, change.match))

    def _not_sent(self, match: str) -> None:
        self._on_topic.pop(match, None)
        self.is_due = True


def write_change(change: FilterChange, gateway: str) -> tuple[bytes, bytes]:
    """The key and the message."""
    manual = change.manual
    message = {
        "format": FILTER_FORMAT,
        "match": change.match,
        "changed": change.changed * 1000,
        "keep_until": change.keep_until,
        "gateway": gateway,
        "filter": manual and manual.table.model_dump(mode="json", exclude_defaults=True, by_alias=True),
        "expires": manual.expires if manual else 0,
    }
    return f"filter {change.match}".encode(), json.dumps(message, separators=(",", ":")).encode()


def read_change(fields: Mapping[str, Any], now: float) -> FilterChange:
    """Raises ValueError."""
    kinds = {"match": str, "gateway": str, "changed": int, "keep_until": int, "expires": int}
    if "filter" not in fields or any(type(fields.get(name)) is not kind for name, kind in kinds.items()):
        raise ValueError("a field of its filter is missing or of the wrong kind")
    match, gateway, changed, keep_until, expires = (fields[name] for name in kinds)
    check_times(changed, expires, keep_until, now, LONGEST_SECONDS)
    manual = None
    if fields["filter"] is not None:
        try:
            manual = ManualFilter(FilterRules.model_validate(fields["filter"]), expires)
        except ValueError:
            raise ValueError("its filter is not valid") from None
    match = manual.match if manual else printable(match, MAX_MATCH)
    return FilterChange(match, changed // 1000, keep_until, manual, printable(gateway, 64))
