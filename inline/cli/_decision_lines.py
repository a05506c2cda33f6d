"""Decisions as lines for a terminal."""

from collections.abc import Sequence

from inline.columns import columns
from inline.decisions.index import DecisionIndex
from inline.decisions.log import FILTER, LogEntry
from inline.decisions.model import GATE_ONLY, Decision, DecisionType
from inline.units import duration_text, time_text

HEADINGS = ("ADDRESS", "TYPE", "SITE", "LEFT", "ORIGIN", "REASON")
LOG_HEADINGS = ("TIME", "WHO", "ACTION", "TYPE", "WHAT", "SITE", "FOR", "ORIGIN", "REASON")


def described(decision: Decision, now: float) -> str:
    where = f" on {decision.site}" if decision.site else ""
    return f"{decision.type} {decision.subject}{where} for {duration_text(int(decision.expires - now))}"


def is_overruled(decision: Decision, index: DecisionIndex, now: float) -> bool:
    address = decision.address
    return bool(
        address
        and decision.type is not DecisionType.ALLOW
        and index.is_allowed(address, decision.site, now, in_kernel=decision.for_packets)
    )


def table(decisions: Sequence[Decision], index: DecisionIndex, now: float) -> list[str]:
    rows = [
        (
            decision.subject,
            f"{decision.type} (overruled)" if is_overruled(decision, index, now) else decision.type.value,
            _sites(decision.site),
            duration_text(int(decision.expires - now)),
            f"{decision.origin} at {decision.gateway}" if decision.gateway else decision.origin,
            decision.reason,
        )
        for decision in decisions
    ]
    return columns(HEADINGS, rows)


def log_table(entries: Sequence[LogEntry], now: float) -> list[str]:
    rows = [
        (
            time_text(entry.time),
            entry.who,
            entry.action,
            entry.type,
            entry.subject or f"{entry.total:,} more",
            "" if entry.type == FILTER else _sites(entry.site),
            _lifetime(entry, now),
            entry.origin,
            entry.reason,
        )
        for entry in entries
    ]
    return columns(LOG_HEADINGS, rows)


def _lifetime(entry: LogEntry, now: float) -> str:
    if entry.action in ("deleted", "dropped") or not entry.expires:
        return ""
    return duration_text(int(entry.expires - entry.time)) + (" (expired)" if entry.expires <= now else "")


def _sites(site: str) -> str:
    return {"": "all", GATE_ONLY: "all (gate only)"}.get(site, site)
