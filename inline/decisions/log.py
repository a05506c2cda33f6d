"""The log of who changed which decision or filter. It is kept in the store, and outlasts what it names."""

from collections.abc import Collection
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple

from inline.decisions.model import Decision
from inline.units import time_text

MAX_ENTRIES = 30_000  # in each section
MOST_NAMED = 1000  # of the decisions in one change; a single entry counts the rest
FILTER = "filter"  # the type of an entry that is about no decision


class LogSection(StrEnum):
    """Each has its own room, so that a flood of bans cannot push out what an operator did."""

    OPERATORS = "operators"
    FEEDS = "feeds"
    TRAFFIC = "traffic"


class LogEntry(NamedTuple):
    time: float
    who: str
    action: str
    type: str
    subject: str  # an address, a session or a filter's match; empty if it only counts
    site: str = ""
    origin: str = ""
    reason: str = ""
    expires: float = 0
    total: int = 1

    @classmethod
    def of(cls, decision: Decision, who: str, action: str, now: float) -> "LogEntry":
        details = (decision.site, decision.origin, decision.reason, decision.expires)
        return cls(now, who, action, decision.type.value, decision.subject, *details)

    def counting(self, total: int) -> "LogEntry":
        """An entry that stands for so many, of which this is the first."""
        return self._replace(subject="", reason="", total=total)

    def shifted(self, seconds: int) -> "LogEntry":
        return self._replace(time=self.time + seconds, expires=self.expires and self.expires + seconds)

    def to_json(self) -> dict[str, Any]:
        return {
            "time": time_text(self.time),
            "who": self.who,
            "action": self.action,
            "type": self.type,
            "subject": self.subject or None,
            "site": self.site or None,
            "origin": self.origin,
            "reason": self.reason,
            "expires": time_text(self.expires) if self.expires else None,
            "count": self.total,
        }


def entries_of(decisions: Collection[Decision], who: str, action: str, now: float) -> list[LogEntry]:
    entries = [LogEntry.of(decision, who, action, now) for decision in islice(decisions, MOST_NAMED + 1)]
    if len(decisions) > len(entries):
        entries[-1] = entries[-1].counting(len(decisions) - MOST_NAMED)
    return entries
