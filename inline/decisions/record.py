"""A decision with its version, so that the store, the daemon and other gateways agree in any order."""

from typing import NamedTuple

from inline.decisions.model import Decision

MICROSECONDS = 1_000_000


class Record(NamedTuple):
    """The latest word on one key. A removal is a record too, or an old copy could bring the decision back."""

    decision: Decision
    changed: int  # microseconds since 1970 by the wall clock, which gateways share; the later version wins
    keep_until: int  # when every earlier version has expired as well
    removed: bool = False
    local: bool = True  # whether this gateway made this version

    @classmethod
    def after(
        cls, previous: "Record | None", decision: Decision, now: float, *, removed: bool = False
    ) -> "Record":
        """A version that beats `previous`, even if that came from a clock which is ahead of ours."""
        changed = int(now * MICROSECONDS)
        if previous is None:
            return cls(decision, changed, decision.expires, removed)
        return cls(
            decision, max(changed, previous.changed + 1), max(decision.expires, previous.keep_until), removed
        )

    def shifted(self, seconds: int) -> "Record":
        """The same record, by a clock that is so far ahead. Its version is not a time to be shifted."""
        if not seconds:
            return self
        return self._replace(decision=self.decision.shifted(seconds), keep_until=self.keep_until + seconds)

    def in_force(self, now: float) -> bool:
        return not self.removed and self.decision.expires > now
