"""Every run-time decision: admitted, versioned, bounded and expired. No I/O and no clock."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from inline.decisions.index import DecisionIndex
from inline.decisions.model import Decision, DecisionType, Key
from inline.decisions.record import Record
from inline.decisions.safeguards import Refusal, Safeguards, softened
from inline.rules import Rules

MAX_BY_OPERATORS = 500_000


@dataclass
class Changes:
    """What one call did. To mirror the index, apply `removed` and then `added`."""

    added: dict[Key, Decision] = field(default_factory=dict)
    removed: dict[Key, Decision] = field(default_factory=dict)
    written: dict[Key, Record] = field(default_factory=dict)
    forgotten: dict[Key, Record] = field(default_factory=dict)


class DecisionTable:
    def __init__(self, rules: Rules) -> None:
        self.index = DecisionIndex(rules)
        self.records: dict[Key, Record] = {}
        self.refusals: Counter[Refusal] = Counter()
        self.evictions = 0
        self.wall_lead = 0  # how far the wall clock, which dates new versions, is ahead of `now`
        self.safeguards = Safeguards(rules)
        self._max_automatic = rules.decisions.max_automatic
        self._automatic: OrderedDict[Key, None] = OrderedDict()  # oldest first
        self._deadlines: list[tuple[int, int, Record]] = []  # a heap, which may hold replaced records
        self._tie_breaker = count()

    @property
    def automatic(self) -> int:
        return len(self._automatic)

    @property
    def room(self) -> int:
        """For how many more decisions by operators."""
        return MAX_BY_OPERATORS - len(self.records) + self.automatic

    def apply(self, rules: Rules, safeguards: Safeguards | None = None) -> None:
        """Take new rules. `review` then drops the decisions that they would have refused."""
        self.index.apply(rules)
        self.safeguards = safeguards or Safeguards(rules)
        self._max_automatic = rules.decisions.max_automatic

    def review(self, keys: Iterable[Key], now: float) -> Changes:
        changes = Changes()
        for key in keys:
            if (record := self.records.get(key)) and self._refusal(record, now):
                self._forget(record, changes)
        self._evict(changes)
        return changes

    def propose(self, decisions: Iterable[Decision], now: float) -> Changes:
        """Decisions made on this gateway. Those that were taken are in `added`."""
        changes = Changes()
        for decision in decisions:
            taken = softened(decision) if decision.automatic else decision
            previous = self.records.get(taken.key)
            if taken.expires > now and not (previous and is_repeat(taken, previous, now)):
                self._admit(Record.after(previous, taken, now + self.wall_lead), now, changes)
        return changes

    def withdraw(self, decisions: Iterable[Decision], now: float) -> Changes:
        changes = Changes()
        for decision in decisions:
            previous = self.records.get(decision.key)
            if previous and previous.in_force(now):
                removal = Record.after(previous, previous.decision, now + self.wall_lead, removed=True)
                self._admit(removal, now, changes)
        return changes

    def forget(self, keys: Iterable[Key]) -> Changes:
        """Remove decisions and keep no record of it, which is safe for those that no other gateway has."""
        changes = Changes()
        for key in keys:
            if record := self.records.get(key):
                self._forget(record, changes)
        return changes

    def restore(self, records: Iterable[Record], now: float) -> None:
        """Take records as they are, unvetted, so that an operator can delete whatever the store holds."""
        for record in records:
            self._keep(record, now, Changes())

    def merge(self, records: Iterable[Record], now: float) -> Changes:
        """Records from the store or from other gateways, in any order and any number of times."""
        changes = Changes()
        for record in records:
            previous = self.records.get(record.decision.key)
            if previous is None:
                if record.keep_until > now:
                    self._admit(record, now, changes)
            elif record.changed > previous.changed:
                keep_until = max(record.keep_until, previous.keep_until)
                self._admit(record._replace(keep_until=keep_until), now, changes)
        return changes

    def expire(self, now: float, limit: int | None = None) -> Changes:
        """Let go of what has run out; with a `limit`, call again while `is_due`."""
        changes = Changes()
        while self.is_due(now) and (limit is None or (limit := limit - 1) >= 0):
            record = heapq.heappop(self._deadlines)[2]
            if self.records.get(record.decision.key) is not record:
                continue
            if record.keep_until > now:
                self._hide(record.decision, changes)
                self._schedule(record, now)
            else:
                self._forget(record, changes)
        return changes

    def is_due(self, now: float) -> bool:
        return bool(self._deadlines) and self._deadlines[0][0] <= now

    def _refusal(self, record: Record, now: float) -> Refusal | None:
        decision, automatic = record.decision, record.decision.automatic
        if record.removed or (record.local and not automatic and not decision.is_from_feed):
            return None  # `inline decisions` has already asked this gateway's operator for --force
        if harm := self.safeguards.harm(decision):
            return harm
        if automatic and decision.address and decision.type is not DecisionType.ALLOW:
            return Refusal.ALLOWED if self.index.is_allowed(decision.address, decision.site, now) else None
        return None

    def _admit(self, record: Record, now: float, changes: Changes) -> None:
        decision = record.decision
        no_room = not (record.local or self.room > 0 or decision.automatic or decision.key in self.records)
        if refusal := Refusal.FULL if no_room else self._refusal(record, now):
            self.refusals[refusal] += 1
        else:
            self._keep(record, now, changes)
            self._evict(changes)

    def _keep(self, record: Record, now: float, changes: Changes) -> None:
        decision, key = record.decision, record.decision.key
        previous = self.records.get(key)
        self.records[key] = changes.written[key] = record
        changes.forgotten.pop(key, None)
        if previous:
            self._hide(decision, changes)
        if record.in_force(now):
            self.index.add(decision)
            changes.added[key] = decision
        self._schedule(record, now)
        if decision.automatic:
            self._automatic[key] = None
            self._automatic.move_to_end(key)

    def _evict(self, changes: Changes) -> None:
        while len(self._automatic) > self._max_automatic:
            self._forget(self.records[next(iter(self._automatic))], changes)
            self.evictions += 1

    def _hide(self, decision: Decision, changes: Changes) -> None:
        if held := self.index.remove(decision):
            changes.added.pop(held.key, None)
            changes.removed[held.key] = held

    def _forget(self, record: Record, changes: Changes) -> None:
        key = record.decision.key
        self._hide(record.decision, changes)
        del self.records[key]
        self._automatic.pop(key, None)
        changes.written.pop(key, None)
        changes.forgotten[key] = record

    def _schedule(self, record: Record, now: float) -> None:
        due = record.decision.expires if record.in_force(now) else record.keep_until
        heapq.heappush(self._deadlines, (due, next(self._tie_breaker), record))
        if len(self._deadlines) > 2 * len(self.records) + 64:
            current = self.records
            self._deadlines = [
                each for each in self._deadlines if current.get(each[2].decision.key) is each[2]
            ]
            heapq.heapify(self._deadlines)


def is_repeat(decision: Decision, previous: Record, now: float) -> bool:
    """An offender trips a rule again and again, so it is renewed only when that doubles the time left."""
    left = previous.decision.expires - now
    return decision.automatic and previous.in_force(now) and decision.expires - now < 2 * left
