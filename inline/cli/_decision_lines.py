"""Decisions as lines for a terminal."""

from collections.abc import Iterator, Sequence

from inline.decisions.index import DecisionIndex
from inline.decisions.model import Decision, DecisionType
from inline.decisions.safeguards import Refusal
from inline.units import duration_text

HARMS = {Refusal.SERVER: "covers a protected server", Refusal.GATEWAY: "covers an address of this gateway"}
HEADINGS = ("ADDRESS", "TYPE", "SITE", "LEFT", "ORIGIN", "REASON")


def described(decision: Decision, now: float) -> str:
    where = f" on {decision.site}" if decision.site else ""
    return f"{decision.type} {decision.subject}{where} for {duration_text(int(decision.expires - now))}"


def is_overruled(decision: Decision, index: DecisionIndex, now: float) -> bool:
    address = decision.address
    return bool(
        address and decision.type is not DecisionType.ALLOW and index.is_allowed(address, decision.site, now)
    )


def table(decisions: Sequence[Decision], index: DecisionIndex, now: float) -> Iterator[str]:
    """Padded by hand, because `inline.columns` takes a minute over 100,000 rows."""
    rows = [HEADINGS] + [
        (
            decision.subject,
            f"{decision.type} (overruled)" if is_overruled(decision, index, now) else decision.type.value,
            decision.site or "all",
            duration_text(int(decision.expires - now)),
            f"{decision.origin} at {decision.gateway}" if decision.gateway else decision.origin,
            decision.reason,
        )
        for decision in decisions
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
