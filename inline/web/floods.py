"""Noticing a flood of requests at a site, and whom its challenge spares. No I/O and no clock.

Each request adds to a bucket that drains at `threshold` a second. It is a flood once two seconds' worth have
come without the bucket ever being empty. So one page's many requests start nothing, any rate above the
threshold is noticed within 2 s, and ten times it within 0.2 s. A sliding count would add that page to the
ordinary traffic before it. The flood is dated from when the bucket was last empty, and the challenge ends
`hold` after the bucket has drained. The attack's record goes on while lists and decisions refuse its senders.

Visitors who were admitted before the flood are spared the challenge. Bots could be admitted first, so those
visitors have a limit too: together they must stay under the threshold, as they did before the flood.
No client counts for more than a quarter of that, so that one bot cannot end the sparing of everybody else.
"""

import math
from collections import Counter

from inline.decisions.model import MANUAL
from inline.decisions.prefix import BITS, Prefix
from inline.engine import gcra
from inline.engine.alarm import Alarm
from inline.engine.attack_counter import AttackCounter, AttackReport
from inline.units import SECOND
from inline.web.windows import Windows
from inline.wire.address import address_of

# `inline challenge` makes decisions of this origin on these networks, so that it is stored like any other.
SITE_CHALLENGE = f"{MANUAL}:challenge"
EVERYONE = {4: Prefix.parse("0.0.0.0/0"), 6: Prefix.parse("::/0")}
KIND, PROTOCOL = "http_flood", "http"
CHALLENGED, DENIED = "challenge", "deny"  # why a request did not reach the origin
BURST_SECONDS = 2
SPARED_PER_MINUTE = 600  # for each visitor
SPARED_VISITORS = 8  # at that rate, at one address
STOPPED = "Newcomers must solve the challenge."
NOT_STOPPED = "Most requests are not challenged: they have solutions or logins, or are for exempt paths."


class _Rate:
    def __init__(self) -> None:
        self.since = 0  # when there was last no excess
        self.requests = 0  # since then
        self.alarm = Alarm()  # with no counter, or ordinary traffic at half of the threshold would hold it on
        self._booked_until = 0

    def count(self, threshold: int, now: int) -> bool:
        """True if the threshold is exceeded."""
        if self._booked_until <= now or now < self.since:
            self.since, self.requests, self._booked_until = now, 0, now
        self.requests += 1
        # No further ahead than a burst, so that it drains soon, whatever the flood or the clock has done.
        booked_until = gcra.book(self._booked_until, SECOND // threshold, now)
        self._booked_until = min(booked_until, now + BURST_SECONDS * SECOND)
        return self.alarm.measure(self.requests, BURST_SECONDS * threshold + 1, now)


class SiteLoad:
    """The requests of one site."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._threshold = 1
        self._hold = self._counted_at = 0
        self._since = 0.0
        self._all, self._spared, self._with_refused = _Rate(), _Rate(), _Rate()
        self._counter: AttackCounter | None = None
        self._lately: Counter[str] = Counter()

    def count(self, threshold: int, hold: int, now: float, *, is_asked: bool = False) -> float:
        """0 if the challenge is off. Otherwise, it spares those who were admitted before this time."""
        self._threshold, self._hold = threshold, hold * SECOND
        self._counted_at = at = int(now * SECOND)
        if self._all.count(threshold, at):
            self._since = self._since or self._all.since / SECOND
            if not self._counter:
                self._counter = AttackCounter(KIND, self._name, PROTOCOL, floor=threshold)
                self._counter.add(self._all.requests - 1, 0, self._all.since, at)
        elif not self._all.alarm.is_held(self._hold, at):
            # Nobody is admitted during a challenge, so an operator's needs no date.
            self._since = (self._since or math.inf) if is_asked else 0.0
        self._record()
        return self._since

    def note_sender(self, client: Prefix) -> None:
        """Of the request that was last counted."""
        if self._counter:
            self._counter.note_sender(address_of(client.first.to_bytes(BITS[client.version] // 8)), 1)

    def count_stopped(self, reason: str, enforced: bool) -> None:
        """The request that was last counted did not reach the origin, or under report-only would not have."""
        if self._counter:
            self._counter.add_drops(1, reason, enforced, self._counted_at, self._counted_at)
            self._lately["stopped"] += 1

    def count_refused(self, reason: str, enforced: bool, now: float) -> None:
        """A request that a list or a decision has stopped. It prolongs the record, but no challenge."""
        self._counted_at = int(now * SECOND)
        self._record()
        self.count_stopped(reason, enforced)

    def spares(self, client: str, admission: str, requests: Windows, now: float) -> bool:
        """Whether a visitor who was there first may go on without a solution."""
        if (
            requests.hit((client, admission), now, 60) > SPARED_PER_MINUTE
            or requests.hit((client, self._name), now, 60) > SPARED_PER_MINUTE * SPARED_VISITORS
        ):
            return False
        if requests.hit((client, self._name, "second"), now, 1) <= max(1, self._threshold // 4):
            self._spared.count(self._threshold, self._counted_at)
        return not self._spared.alarm.is_held(self._hold, self._counted_at)

    def report(self, now: int) -> AttackReport | None:
        if not (counter := self._counter):
            return None
        is_over = not any(each.alarm.is_held(self._hold, now) for each in (self._all, self._with_refused))
        is_flooded = self._all.alarm.is_held(SECOND, now)
        if is_flooded and self._lately["requests"] >= BURST_SECONDS * self._threshold:
            is_stopped = 2 * self._lately["stopped"] >= self._lately["requests"]
            counter.detail, self._lately = STOPPED if is_stopped else NOT_STOPPED, Counter()
        if is_over:
            self._counter = None
        return counter.report(now, is_over)

    def is_idle(self, now: int) -> bool:
        return not self._counter and abs(now - self._counted_at) > self._hold + BURST_SECONDS * SECOND

    def _record(self) -> None:
        if self._counter:
            self._counter.add(1, 0, self._counted_at, self._counted_at)
            self._with_refused.count(self._threshold, self._counted_at)
            self._lately["requests"] += 1


class Floods:
    """Only sites that the rules or an operator have named are watched, so traffic cannot make this grow."""

    def __init__(self) -> None:
        self.loads: dict[str, SiteLoad] = {}

    def load_of(self, name: str) -> SiteLoad:
        return self.loads.get(name) or self.loads.setdefault(name, SiteLoad(name))

    def reports(self, now: float) -> list[AttackReport]:
        """Call it a few times a second, because it also ends the floods that are over."""
        at = int(now * SECOND)
        found = [report for load in self.loads.values() if (report := load.report(at))]
        self.loads = {name: load for name, load in self.loads.items() if not load.is_idle(at)}
        return found
