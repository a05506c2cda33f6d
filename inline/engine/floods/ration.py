"""One ration: the filter that holds a service's requests to a budget, and the attack's record."""

from collections import deque
from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO, Alarm
from inline.engine.attack_counter import AttackCounter
from inline.engine.floods import vectors
from inline.engine.floods.filter import Filter, Match, Spared
from inline.engine.floods.filters import LEASE_SECONDS
from inline.engine.floods.policy import Policy
from inline.engine.floods.rates import load_of
from inline.engine.floods.record_drops import FilteredPart, note_reported
from inline.engine.floods.sampling import Sample, packets_in
from inline.engine.floods.shares import Division
from inline.engine.guard import Context
from inline.engine.leases import Action, Count, filter_lease
from inline.rules.values import network_text
from inline.units import SECOND
from inline.wire.address import Address, address_text

LEAD_IN_REVIEWS: Final = 150  # half a minute
TAKES_EFFECT: Final = 3 * SECOND // 10  # a new budget
REWRITTEN_AFTER: Final = SECOND // 3
CLOSE_ENOUGH: Final = 0.015  # of the budget; each new limit lets a burst through


@final
class LeadIn:
    """What a surge has brought beyond the usual, while its service was not yet known to be behind."""

    def __init__(self) -> None:
        self.parts: deque[tuple[int, int, int, int]] = deque(maxlen=LEAD_IN_REVIEWS)  # as `AttackCounter.add`

    def note(self, requests: list[Sample], usual: float, began: i64, now: i64) -> None:
        since: i64 = self.parts[-1][3] if self.parts else max(began, now - SECOND)
        load = load_of([each for each in requests if each.at > since])
        extra = max(0.0, 1 - usual / max(1, packets_in(requests)))
        self.parts.append((round(extra * load.packets), round(extra * load.size), since, now))


@final
class Ration:
    def __init__(self, match: Match, vector: str, target: str, known: set[Address], context: Context) -> None:
        self.match = match
        self.known = known
        self.division = Division(match.source is not None)
        self.alarm = Alarm()
        self.counter = AttackCounter(vectors.kind_of(vector), target, "udp", sees_all=True)
        self.counter.vector = vector
        if match.to is not None and match.source is not None:
            self.counter.server = network_text(match.to)
        self.filter: Filter | None = None  # while it is in force
        self._context = context
        self._filtered = FilteredPart()
        self.budget = 0.0
        self.dropped = 0  # by the kernel's count
        self._usual = 0.0  # packets that are still to be left out of the record
        self._written_at: i64 = LONG_AGO
        self._counted_at: i64 = LONG_AGO

    def hold_to(
        self,
        budget: float,
        requests: list[Sample],
        seconds: float,
        policy: Policy,
        now: i64,
        usual: float = 0.0,
    ) -> None:
        """The requests are those of the last so many seconds. The `usual` rate is no part of the attack."""
        if budget != self.budget or self.filter is None or now - self._written_at >= REWRITTEN_AFTER:
            self.division.fit(requests, self.known, seconds, budget, now)
            fresh = self._filter(self.match.ports[0][0] in policy.dns_ports)
            self.filter = fresh if self.filter is None else _keeping_limits(self.filter, fresh, budget)
            self.budget, self._written_at = budget, now
        self._context.leases.ask(filter_lease(self.filter, LEASE_SECONDS), now)
        self.alarm.busy_at = now
        self._count(requests, seconds, usual, policy, now)

    def begin_with(self, lead_in: LeadIn, now: i64) -> None:
        for packets, size, since, until in lead_in.parts:
            self.counter.add(packets, size, since, until)
        self._counted_at = now
        lead_in.parts.clear()

    def describe(self, detail: str, now: i64) -> None:
        self.counter.detail = detail
        if self.alarm.counter is None:
            self.alarm.start(self.counter, detail, self._context.journal, now)

    def charge(self, count: Count, now: i64) -> None:
        self.dropped += count.packets
        self._filtered.charge(count)
        self._filtered.settle(now)

    def lift(self) -> None:
        if self.filter is not None:
            self.filter = None
            self._context.leases.withdraw(Action.FILTER, self.match)

    def end(self, detail: str, now: i64) -> None:
        self.lift()
        self._filtered.settle(now, is_last=True)
        self.alarm.end(detail, self._context.journal, now)

    def _filter(self, is_dns: bool) -> Filter:
        """A resolver asks again from a new port."""
        division = self.division
        spared = Spared(tuple(sorted([address_text(each) for each in division.known])))
        whole, first, _ = division.limits
        return Filter(
            self.match, first, "automatic", self.counter.vector, whole, spared, division.shares(is_dns)
        )

    def _count(self, requests: list[Sample], seconds: float, usual: float, policy: Policy, now: i64) -> None:
        fresh = [each for each in requests if each.at > self._counted_at]
        offered = max(1, packets_in(requests)) / seconds
        share = min(1.0, self.division.excess / max(1.0, offered - usual))
        is_counted = self._context.leases.is_offered(Action.FILTER, self.match)
        for sample in fresh:
            self._usual += float(sample.packets) * min(1.0, usual / offered)
            if self._usual >= float(sample.packets):
                self._usual -= float(sample.packets)
            elif is_counted:
                self._filtered.add(sample, self.counter, 1 - share)
            else:
                note_reported(sample, share, self.counter, policy, self._context.journal)
            if self.match.source is None and self.division.is_heavy(sample):
                self.counter.note_sender(sample.source, sample.packets)
        self._filtered.settle(now)
        self._counted_at = now


def _keeping_limits(old: Filter, new: Filter, budget: float) -> Filter:
    def limit(before: int, after: int) -> int:
        return before if abs(after - before) <= CLOSE_ENOUGH * budget else after

    assert old.shares is not None and new.shares is not None
    return new._replace(
        limit=limit(old.limit, new.limit),
        retry_limit=limit(old.retry_limit, new.retry_limit),
        shares=new.shares._replace(limit=limit(old.shares.limit, new.shares.limit)),
    )
