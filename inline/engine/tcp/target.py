"""A target is what a SYN flood can aim at: a service (one address and port), a host or a network.

This is a target's state machine. Each review ends in a finding, and the table gives the next phase.

| Phase    | Strangers           | Why                                                                |
|----------|---------------------|--------------------------------------------------------------------|
| CALM     | pass                |                                                                    |
| ALERT    | meet `admission`    | a backlog fills in milliseconds, too soon to tell flood from crowd |
| ATTACKED | meet `admission`    | the handshakes stayed unfinished, and it was more than a pulse     |

| Finding | Evidence                                                                                 |
|---------|------------------------------------------------------------------------------------------|
| BUSY    | `shows_load` within the last `hold`: too many handshakes are half-open, or are overdue   |
| FLOOD   | that, and `shows_flood`                                                                  |
| QUIET   | neither                                                                                  |

An alert does not delay strangers for longer than the flood lasts, because a few are let in as *probes*, and
each probe that finishes earns two more. In a flood nearly all probes are forged, so they stay a trickle.
After it, they double with each round trip until every stranger is one.
"""

from collections import Counter
from typing import Final, NamedTuple, final

from mypy_extensions import i64, u64

from inline.engine import gcra
from inline.engine.alarm import BUCKET_BITS, BUCKETS, LONG_AGO, SlidingCounter
from inline.engine.attack_counter import AttackCounter
from inline.engine.events import Event
from inline.engine.floods.filter import Match
from inline.engine.leases import service_match
from inline.engine.tcp.asymmetric_route import Route
from inline.engine.tcp.handshake import LATER_TRY, MOVED_ANSWER, NO_WAY, PROBE, SECOND_TRY, parse_table
from inline.engine.tcp.offload import SynOffload
from inline.engine.tcp.policy import LATE, LOST, OVERDUE, Policy
from inline.units import SECOND
from inline.wire.address import Address, address_text, full_length, is_ipv4, prefix_of, prefix_text, same
from inline.wire.packet import TCP

PHASES: Final = ("CALM", "ALERT", "ATTACKED")
CALM: Final = 0
ALERT: Final = 1
ATTACKED: Final = 2

QUIET: Final = 0
BUSY: Final = 1
FLOOD: Final = 2
FINDINGS: Final = 3

TABLE: Final = parse_table(
    """
                QUIET  BUSY   FLOOD
    CALM        .      ALERT  ALERT
    ALERT       CALM   .      ATTACKED
    ATTACKED    CALM   .      .
    """,
    PHASES,
)

# Scopes, from the narrowest.
SERVICE: Final = 0
HOST: Final = 1
NETWORK: Final = 2
SCOPES: Final = 3

# How many handshakes each way in may leave unfinished, in sixteenths of `max_half_open`. Probes come at half
# of the pace that would fill theirs. Together that is the other half of a backlog of twice `max_half_open`.
#                          direct, probe, known-good, second, third and later tries, moved answers
QUOTAS: Final = bytes((0, 4, 6, 4, 2, 2, 4))
LARGE_PULSE: Final = 3  # times the limit
ROUND_TRIP: Final = 3 * SECOND // 10  # most clients of a crowd are nearer than this
PROXY_SAMPLE: Final = 16  # the chains queue one in this many of SYNPROXY's answers
SAMPLE_SIZE: Final = 32
OUTLIERS: Final = 2  # at each end of the sample's addresses


class Syn(NamedTuple):
    server: Address
    port: int
    client: Address


@final
class Quota:
    """A cap on the half-open handshakes that came in one way.

    Each that finishes widens it for a few seconds, so that real clients, however many, can be under way at
    once. The widening is no use to a flood, because handshakes that are late are held to the plain cap.
    """

    def __init__(self, sixteenths: i64) -> None:
        self.half_open = SlidingCounter()
        self._sixteenths = sixteenths
        self._earned: i64 = 0
        self._late: i64 = 0

    def size(self, limit: i64) -> i64:
        plain = (limit * self._sixteenths + 15) // 16
        return plain if self._late >= plain else plain + self._earned

    def is_full(self, limit: i64) -> bool:
        return self.half_open.total >= self.size(limit)

    def widen(self, limit: i64) -> None:
        """Only while it is well used, so that a flood finds no spare room saved up."""
        self._earned += 4 * self.half_open.total >= self.size(limit)

    def advance(self, buckets: i64, memory: i64, now: i64) -> None:
        self.half_open.advance(now, memory)
        self._late = self.half_open.older_than(LATE)
        for _ in range(min(buckets, BUCKETS) if self._earned else 0):
            self._earned = self._earned * 15 // 16


@final
class Target:
    def __init__(self, key: u64, slot: i64, scope: i64, address: Address, port: i64, is_served: bool) -> None:
        self.key = key
        self.slot = slot
        self.scope = scope
        self.address = address
        self.length = full_length(address) if scope != NETWORK else subnet_length(address)
        self.port = port  # 0 for many
        # A service is served once it has accepted a SYN. Each host and network is two targets: one for its
        # served services, and one for all its other ports and addresses, where scans and decoys land.
        self.is_served = is_served
        self.phase: i64 = CALM
        self.busy_at: i64 = LONG_AGO
        self._alerted_at: i64 = LONG_AGO
        self.bucket: i64 = LONG_AGO

        self.half_open = SlidingCounter()  # let through, and unfinished
        self.unfinished = SlidingCounter()  # those, and the SYNs that were dropped and have not come back
        self.finished = SlidingCounter()
        self.uneven = [SlidingCounter() for _ in range(scope)]  # unfinished at a busy service, or host
        self.limit: i64 = 0
        self.rising_since: i64 = 0  # when hardly any handshakes were last unfinished
        self._uncounted: i64 = 0  # half-open handshakes that are too old to count towards the limit
        self._is_doubted = False  # many handshakes are late, so a crowd is not given the benefit
        self._quotas: list[Quota] = []
        self._probes = gcra.Limiter()
        self._resets = gcra.Limiter()
        self._sample: list[Syn] = []
        self._sampled: i64 = 0
        self._name = ""

        # What the detector has said and done about it.
        self.attack: AttackCounter | None = None
        self.defence: Event | None = None
        self.announced_at: i64 = LONG_AGO
        self.saved_at: i64 = LONG_AGO

        # For a service only.
        self.route = Route()
        self.is_proxied = False
        self.proxy_sampled_at: i64 = LONG_AGO
        self.strays = SlidingCounter(buckets=8)
        self.offload: SynOffload | None = None  # while it is defended
        self._match: Match | None = None

    def name(self) -> str:
        if not self._name:
            self._name = target_text(self.address, self.length, self.port)
        return self._name

    def match(self) -> Match:
        if self._match is None:
            self._match = service_match(self.address, TCP, self.port)
        return self._match

    def advance(self, policy: Policy, now: i64) -> None:
        """Call whenever the time enters a new bucket."""
        buckets, self.bucket = (now >> BUCKET_BITS) - self.bucket, now >> BUCKET_BITS
        for counter in (self.half_open, self.unfinished, self.finished, self.route.unseen):
            counter.advance(now, policy.memory)
        for counter in self.uneven:
            counter.advance(now, policy.memory)
        for quota in self._quotas:
            quota.advance(buckets, policy.memory, now)
        if self.scope == SERVICE:
            self.limit = policy.max_half_open
        elif self.is_served:
            # Many services together have many honest handshakes under way, and some that fail.
            self.limit = policy.max_half_open + self.finished.total // 8
        else:
            # No backlog is at stake, and the Internet scans all day, so only the last second counts.
            self.limit, self._uncounted = policy.max_unserved, self.half_open.older_than(SECOND)
        self._is_doubted = 2 * self.half_open.older_than(LATE) >= self.limit

    def begin(self, way: i64, policy: Policy, now: i64) -> None:
        """Count a SYN that came in this way, or found none."""
        if self.phase == CALM and 16 * (self.unfinished.total - self._uncounted) < self.limit:
            self._sampled = 0
            if self.unfinished.total == 0 or now - self.rising_since > LATE:
                self.rising_since = now
        self.unfinished.add(1)
        if way != NO_WAY:
            self.half_open.add(1)
        if PROBE <= way <= MOVED_ANSWER:
            self.quota(way, policy).half_open.add(1)

    def end(self, way: i64, began: i64) -> None:
        """Stop counting a SYN, because its handshake is settled or because it has come again."""
        self.unfinished.take(began)
        if way != NO_WAY:
            self.half_open.take(began)
        if PROBE <= way <= MOVED_ANSWER and self._quotas:
            self._quotas[way].half_open.take(began)

    def reward(self, way: i64, policy: Policy) -> None:
        """A handshake that came in this way has finished. Call before `end`."""
        self.finished.add(1)
        if PROBE <= way <= MOVED_ANSWER:
            self.quota(way, policy).widen(policy.max_half_open)
        if way == PROBE:
            self._probes.booked_until -= 2 * policy.probe_gap

    def quota(self, way: i64, policy: Policy) -> Quota:
        if not self._quotas:
            self._quotas = [Quota(sixteenths) for sixteenths in QUOTAS]
            for quota in self._quotas:
                quota.advance(0, policy.memory, self.bucket << BUCKET_BITS)
        return self._quotas[way]

    def has_room(self, way: i64, policy: Policy) -> bool:
        return not self.quota(way, policy).is_full(policy.max_half_open)

    def way_for_repeat(self, tries: i64, policy: Policy) -> i64:
        """Later tries have quotas of their own, so a real client outlasts a flood that repeats itself."""
        limit = policy.max_half_open
        if self.phase != ATTACKED and not self._is_doubted and 2 * self.finished.total >= limit:
            return SECOND_TRY  # a crowd, which is finishing its handshakes
        for way in range(SECOND_TRY, min(SECOND_TRY + tries - 2, LATER_TRY) + 1):
            if self.has_room(way, policy):
                return way
        return NO_WAY

    def take_probe(self, policy: Policy, now: i64) -> bool:
        return self.has_room(PROBE, policy) and self._probes.allows(policy.probe_gap, policy.probe_burst, now)

    def forgive_reset(self, policy: Policy, now: i64) -> bool:
        """Health checks come at a modest pace. Beyond it, a reset handshake stays unfinished."""
        return self._resets.allows(SECOND // policy.resets_per_second, policy.resets_per_second, now)

    def is_busy(self) -> bool:
        """Whether it has a quarter of its limit. Its SYNs are then its own affair, and not its network's."""
        return 4 * (self.unfinished.total - self._uncounted) >= self.limit

    def is_over_limit(self, policy: Policy) -> bool:
        return self._room(policy) <= 0

    def _room(self, policy: Policy) -> i64:
        counter = self.unfinished if policy.always_defends else self.half_open
        return self.limit - counter.total + self._uncounted

    def shows_load(self, policy: Policy, now: i64) -> bool:
        """The first-hand evidence for BUSY."""
        if self.phase == CALM:
            return self.is_over_limit(policy)
        if self.scope != SERVICE and not self.is_served:
            return 2 * self.unfinished.newer_than(SECOND) >= self.limit
        calm = policy.calm_half_open + self.limit - policy.max_half_open
        return self.half_open.total >= self.limit or self.unfinished_for(OVERDUE, policy, now) >= calm

    def shows_flood(self, policy: Policy, now: i64) -> bool:
        """A crowd finishes its handshakes, if need be after one more SYN, and a pulse is soon over."""
        total, limit = self.unfinished.total, self.limit
        is_lasting = 4 * (total - self.unfinished.heaviest_half_second()) >= 3 * limit
        if not is_lasting and total < LARGE_PULSE * limit:
            return False
        if self.unfinished_for(LOST, policy, now) >= limit:
            return True
        if now - self._alerted_at < ROUND_TRIP:
            return False
        if not self.is_served and self.route.replied_at != LONG_AGO:
            return True  # a closed port, where no handshake can finish
        # The SYNs that raised the alert were a fair sample, and have had time to finish.
        failed = self.half_open.begun_by(self._alerted_at)
        return 2 * failed >= limit and 4 * failed > self.finished.total

    def unfinished_for(self, age: i64, policy: Policy, now: i64) -> i64:
        unfinished = self.unfinished.older_than(age)
        if now - self.proxy_sampled_at < policy.memory:  # allow for the sample's error
            return max(unfinished - PROXY_SAMPLE - self.finished.total // 8, self.half_open.older_than(age))
        return unfinished

    def step(self, finding: i64, policy: Policy, now: i64) -> None:
        before, self.phase = self.phase, TABLE[self.phase * FINDINGS + finding]
        if before == CALM and self.phase == ALERT:
            self._alerted_at = now
            # The first probes only fill what is left of the limit, which is some if another worker alerted.
            spent = policy.probe_burst - max(self._room(policy), 0)
            self._probes.booked_until = max(self._probes.booked_until, now + spent * policy.probe_gap)

    def sample(self, server: Address, port: i64, client: Address, random: u64) -> None:
        """Keep a fair sample of the SYNs since the rise began, to name the attack by."""
        if self._sampled == 0:
            self._sample = []
        self._sampled += 1
        if self._sampled <= SAMPLE_SIZE:
            self._sample.append(Syn(server, port, client))
        elif (at := i64(random >> 1) % self._sampled) < SAMPLE_SIZE:
            self._sample[at] = Syn(server, port, client)

    def narrow_to_sample(self) -> None:
        """Take the name of the smallest thing that holds nearly all of the sample."""
        if self.scope == SERVICE or len(self._sample) < SAMPLE_SIZE // 2:
            return
        inner = sorted(self._sample)[OUTLIERS:-OUTLIERS]
        first, last = inner[0], inner[-1]
        if same(first.server, last.server):
            self.rename(first.server, full_length(first.server), first.port if first.port == last.port else 0)
            return
        length = subnet_length(first.server)
        while not same(prefix_of(first.server, length), prefix_of(last.server, length)):
            length -= 1
        self.rename(first.server, length, 0)

    def rename(self, address: Address, length: i64, port: i64) -> None:
        self.address, self.length, self.port, self._name = address, length, port, ""

    def lone_source(self) -> str:
        """The address that sent most of the sample, if one did."""
        for client, count in Counter(each.client for each in self._sample).most_common(1):
            if 4 * count > 3 * len(self._sample):
                return address_text(client)
        return ""


def subnet_length(address: Address) -> i64:
    return 24 if is_ipv4(address) else 64


def target_text(address: Address, length: i64, port: i64) -> str:
    if length < full_length(address):
        return prefix_text(address, length)
    host = address_text(address)
    return host if port == 0 else f"{host}:{port}" if is_ipv4(address) else f"[{host}]:{port}"
