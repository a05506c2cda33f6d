"""Noticing a flood of requests at a site, and whom its challenge spares. No I/O and no clock.

Each request adds to a bucket that drains at `threshold` a second. It is a flood once two seconds' worth have
come without the bucket ever being empty. So one page's many requests start nothing, any rate above the
threshold is noticed within 2 s, and ten times it within 0.2 s. The flood is dated from when the bucket was
last empty, and it is over `hold` after the bucket has drained.

Visitors whose session is older than the flood are spared the challenge. Bots could collect sessions first, so
those visitors have a limit too: together they must stay under the threshold, as they did before the flood.
No client counts for more than a quarter of that, so that one bot cannot end the sparing of everybody else.
"""

from collections import Counter

from inline.decisions.model import MANUAL
from inline.decisions.prefix import Prefix
from inline.engine import gcra
from inline.engine.alarm import Alarm
from inline.engine.attack_counter import AttackCounter, AttackReport
from inline.units import SECOND
from inline.web.windows import Windows

# `inline challenge` makes decisions of this origin on these networks, so that it is stored like any other.
SITE_CHALLENGE = f"{MANUAL}:challenge"
EVERYONE = {4: Prefix.parse("0.0.0.0/0"), 6: Prefix.parse("::/0")}
KIND, PROTOCOL, REASON = "http_flood", "http", "challenge"
BURST_SECONDS = 2
SPARED_PER_MINUTE = 600  # for each client
STOPPED = "Newcomers must solve the challenge."
NOT_STOPPED = "Most requests are not challenged: they have solutions or logins, or are for exempt paths."


class _Rate:
    def __init__(self) -> None:
        self.since = 0  # when there was last no excess
        self.requests = 0  # since then
        self.alarm = Alarm()
        self._booked_until = 0

    def count(self, threshold: int, now: int) -> bool:
        """True if the threshold is exceeded."""
        if self._booked_until <= now or now < self.since:
            self.since, self.requests, self._booked_until = now, 0, now
        self.requests += 1
        # No further ahead than a burst, so that it drains soon, whatever the flood or the clock has done.
        booked_until = gcra.book(self._booked_until, SECOND // threshold, now)
        self._booked_until = min(booked_until, now + BURST_SECONDS * SECOND)
        if self.requests <= BURST_SECONDS * threshold:
            return False
        self.alarm.busy_at = now
        return True


class SiteLoad:
    """The requests of one site."""

    def __init__(self, name: str) -> None:
        self._flooded_since = self._asked_since = 0.0
        self._name = name
        self._threshold = 1
        self._hold = self._counted_at = 0
        self._all, self._spared = _Rate(), _Rate()
        self._lately: Counter[str] = Counter()

    def count(self, threshold: int, hold: int, now: float) -> None:
        self._threshold, self._hold = threshold, hold * SECOND
        self._counted_at = at = int(now * SECOND)
        is_exceeded = self._all.count(threshold, at)
        if counter := self._all.alarm.counter:
            counter.add(1, 0, at, at)
            self._lately["requests"] += 1
        elif is_exceeded:
            self._flooded_since = self._all.since / SECOND
            counter = self._all.alarm.counter = AttackCounter(KIND, self._name, PROTOCOL, floor=threshold)
            counter.add(self._all.requests, 0, self._all.since, at)

    def challenged_since(self, asked_at: int, now: float) -> float:
        """0 while the challenge is off. `asked_at` is the second in which an operator turned it on, or 0."""
        if not asked_at <= self._asked_since <= asked_at + 1:
            # The first request that meets the decision gives the moment within that second.
            self._asked_since = min(max(now, float(asked_at)), asked_at + 1.0) if asked_at else 0.0
        asked, flooded = self._asked_since, self._flooded_since
        return min(asked, flooded) if asked and flooded else asked or flooded

    def count_challenged(self, enforced: bool) -> None:
        """The request that was last counted did not reach the origin, or under report-only would not have."""
        if counter := self._all.alarm.counter:
            counter.add_drops(1, REASON, enforced, self._counted_at, self._counted_at)
            self._lately["challenged"] += 1

    def spares(self, client: str, requests: Windows, now: float) -> bool:
        """Whether a client who was there first may go on without a solution."""
        if requests.hit((client, self._name), now, 60) > SPARED_PER_MINUTE:
            return False
        if requests.hit((client, self._name, "second"), now, 1) <= max(1, self._threshold // 4):
            self._spared.count(self._threshold, self._counted_at)
        return not self._spared.alarm.is_held(self._hold, self._counted_at)

    def report(self, now: int) -> AttackReport | None:
        alarm = self._all.alarm
        if not (counter := alarm.counter):
            return None
        is_over = not alarm.is_held(self._hold, now)
        if self._lately["requests"] >= BURST_SECONDS * self._threshold and alarm.is_held(SECOND, now):
            is_stopped = 2 * self._lately["challenged"] >= self._lately["requests"]
            counter.detail, self._lately = STOPPED if is_stopped else NOT_STOPPED, Counter()
        if is_over:
            alarm.counter, self._flooded_since = None, 0.0
        return counter.report(now, is_over)

    def is_idle(self, now: int) -> bool:
        is_unused = abs(now - self._counted_at) > self._hold + BURST_SECONDS * SECOND
        return is_unused and not self._all.alarm.counter


class Floods:
    """Only sites that the rules or an operator have named are watched, so traffic cannot make this grow."""

    def __init__(self) -> None:
        self._loads: dict[str, SiteLoad] = {}

    def load_of(self, name: str) -> SiteLoad:
        return self._loads.get(name) or self._loads.setdefault(name, SiteLoad(name))

    def reports(self, now: float) -> list[AttackReport]:
        """Call it a few times a second, because it also ends the floods that are over."""
        at = int(now * SECOND)
        found = [report for load in self._loads.values() if (report := load.report(at))]
        self._loads = {name: load for name, load in self._loads.items() if not load.is_idle(at)}
        return found
