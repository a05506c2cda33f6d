"""What is known about one server address and port."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.table import column
from inline.engine.tcp.policy import Policy
from inline.units import SECOND
from inline.wire.address import Address, address_text, is_ipv4

BUCKET_BITS: Final = 28  # a bucket is about a quarter of a second
BUCKETS: Final = 64

LONG_AGO: Final = -(1 << 61)
LATE: Final = 6 * SECOND // 10  # longer than nearly every round trip
OVERDUE: Final = 2 * SECOND  # time enough to repeat a SYN and finish
LOST: Final = 4 * SECOND  # the same, for stacks that wait three seconds
PROXY_SAMPLE: Final = 16  # the chains queue one in this many of SYNPROXY's answers

# Where an entry's handshake stands, and so which of its service's counters holds it.
SETTLED: Final = 0
DIRECT: Final = 1  # unfinished; its SYN passed at the first try
RETRIED: Final = 2  # unfinished; its SYN passed `syn_retry`
PERSISTED: Final = 3  # unfinished; its SYN passed `syn_retry` within the quota for third tries
UNSEEN: Final = 4  # the client acknowledged a reply that did not come through the gateway
OVER_QUOTA: Final = -1


@final
class SlidingCounter:
    """Recent handshakes, counted by when each began, so that old ones fall away without a sweep."""

    def __init__(self) -> None:
        self.total: i64 = 0
        self._counts = column(BUCKETS)
        self._is_blank = True
        self._bucket: i64 = 0
        self._span: i64 = 1

    def clear(self) -> None:
        if not self._is_blank:
            for at in range(i64(BUCKETS)):
                self._counts[at] = 0
        self._is_blank = True
        self.total = 0

    def advance(self, now: i64, memory: i64) -> None:
        """From here on, count only what began in the last `memory` nanoseconds."""
        bucket = now >> BUCKET_BITS
        if not self._is_blank:
            for passed in range(max(self._bucket, bucket - BUCKETS), bucket):
                self._counts[(passed + 1) & (BUCKETS - 1)] = 0
        self._bucket = bucket
        self._span = memory >> BUCKET_BITS
        self.total = self._sum(0)

    def add(self, count: i64) -> None:
        self._counts[self._bucket & (BUCKETS - 1)] += count
        self._is_blank = False
        self.total += count

    def take(self, began: i64) -> None:
        """Stop counting one that began at this time, if it still counts."""
        bucket = min(began >> BUCKET_BITS, self._bucket)
        if self._bucket - bucket < self._span and self._counts[bucket & (BUCKETS - 1)] > 0:
            self._counts[bucket & (BUCKETS - 1)] -= 1
            self.total -= 1

    def older_than(self, age: i64) -> i64:
        """Those certain to be at least this old, give or take the rounding of `age` to buckets."""
        return self._sum((age >> BUCKET_BITS) + 1)

    def _sum(self, youngest: i64) -> i64:
        total: i64 = 0
        if not self._is_blank:
            for age in range(youngest, self._span):
                total += self._counts[(self._bucket - age) & (BUCKETS - 1)]
        return total


@final
class Quota:
    """A cap on the half-open connections that `syn_retry` has admitted. Each that finishes widens it."""

    def __init__(self, quarters: i64) -> None:
        self.half_open = SlidingCounter()
        self.earned: i64 = 0
        self._quarters = quarters

    def size(self, limit: i64) -> i64:
        return (limit * self._quarters + 3) // 4 + self.earned

    def is_full(self, limit: i64) -> bool:
        return self.half_open.total >= self.size(limit)

    def widen(self, limit: i64) -> None:
        """Only while it is well used, so that a flood finds no spare room saved up."""
        self.earned += 4 * self.half_open.total >= self.size(limit)

    def shrink(self, buckets: i64) -> None:
        for _ in range(min(buckets, BUCKETS) if self.earned else 0):
            self.earned = self.earned * 15 // 16


@final
class Service:
    def __init__(self) -> None:
        self.direct = SlidingCounter()  # unfinished, and passed at the first try
        self.retried = Quota(quarters=2)  # of `max_half_open`
        self.persisted = Quota(quarters=1)
        self.refused = SlidingCounter()  # kept from the server, and not heard from since
        self.finished = SlidingCounter()
        self.unseen = SlidingCounter()  # finished, says the client, though no reply came through
        quotas = [self.retried.half_open, self.persisted.half_open]
        self._counters = [self.direct, *quotas, self.refused, self.finished, self.unseen]
        self.reset(0, (0, 0), 0)

    def reset(self, slot: i64, address: Address, port: i64) -> None:
        self.slot = slot
        self.address = address
        self.port = port
        self.bucket: i64 = LONG_AGO
        self.retried.earned = self.persisted.earned = 0
        self.is_doubted = False  # many handshakes are late, so a crowd is not given the benefit
        self.is_alert = False
        self.is_attacked = False
        self.is_one_way = False
        self.is_proxied = False
        self.is_sampled = False  # `refused` holds an estimate, from SYNPROXY's answers
        self.defence = ""  # as last logged
        self.busy_at: i64 = LONG_AGO
        self.announced_at: i64 = LONG_AGO
        self.replied_at: i64 = LONG_AGO
        self.proven_at: i64 = LONG_AGO
        self.unseen_at: i64 = LONG_AGO
        self.sampled_at: i64 = LONG_AGO
        self.proxy_until: i64 = LONG_AGO
        self.strays: i64 = 0
        self.strays_since: i64 = LONG_AGO
        self.has_stray_flood = False
        self.strays_dropped_until: i64 = LONG_AGO
        self._name = ""
        for counter in self._counters:
            counter.clear()

    def name(self) -> str:
        if not self._name:
            host = address_text(self.address)
            self._name = f"{host}:{self.port}" if is_ipv4(self.address) else f"[{host}]:{self.port}"
        return self._name

    def advance(self, policy: Policy, now: i64) -> None:
        bucket = now >> BUCKET_BITS
        self.retried.shrink(bucket - self.bucket)
        self.persisted.shrink(bucket - self.bucket)
        self.bucket = bucket
        for counter in self._counters:
            counter.advance(now, policy.memory)
        self.is_sampled = now - self.sampled_at < policy.memory
        self.is_doubted = 2 * self.half_open_for(LATE) >= policy.max_half_open

    def count_proxy_answer(self, now: i64) -> None:
        self.refused.add(PROXY_SAMPLE)
        self.is_sampled, self.sampled_at = True, now

    def counter_of(self, handshake: i64) -> SlidingCounter:
        if handshake == DIRECT:
            return self.direct
        if handshake == UNSEEN:
            return self.unseen
        return (self.retried if handshake == RETRIED else self.persisted).half_open

    def half_open(self) -> i64:
        return self.direct.total + self.retried.half_open.total + self.persisted.half_open.total

    def half_open_for(self, age: i64) -> i64:
        repeats = self.retried.half_open.older_than(age) + self.persisted.half_open.older_than(age)
        return self.direct.older_than(age) + repeats

    def unfinished_for(self, age: i64) -> i64:
        """Handshakes that were begun, whether or not the server saw them, and that nobody finished."""
        refused = self.refused.older_than(age)
        if self.is_sampled:  # allow for the sample's error
            refused -= PROXY_SAMPLE + self.finished.total // 8
        return self.half_open_for(age) + max(refused, 0)

    def shows_attack(self, limit: i64) -> bool:
        """A crowd finishes its handshakes, if need be after one more SYN. A flood does not."""
        overdue = self.half_open_for(OVERDUE)
        if 2 * overdue >= limit and 4 * overdue > self.finished.total:
            return True
        return self.unfinished_for(LOST) >= limit

    def quota_for_repeat(self, tries: i64, limit: i64) -> i64:
        """RETRIED, PERSISTED or OVER_QUOTA. A real client outlasts a flood that repeats only once."""
        is_crowd = not (self.is_attacked or self.is_doubted) and 2 * self.finished.total >= limit
        if is_crowd or not self.retried.is_full(limit):
            return RETRIED
        return PERSISTED if tries > 2 and not self.persisted.is_full(limit) else OVER_QUOTA

    def reward(self, handshake: i64, limit: i64) -> None:
        """A handshake that stood here has finished."""
        if handshake == RETRIED:
            self.retried.widen(limit)
        elif handshake == PERSISTED:
            self.persisted.widen(limit)

    def hides_replies(self, now: i64) -> bool:
        """Whether every reply goes around the gateway, so that no handshake can be proven."""
        return self.is_one_way and now - self.replied_at > LOST
