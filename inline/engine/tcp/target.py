"""A target is what a SYN flood can aim at: a service (one address and port), a host or a network.

This module counts a target's handshakes, and says what the counts show. Each review ends in a finding, and
the table gives the next phase.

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
"""

from ipaddress import ip_network
from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine import gcra
from inline.engine.alarm import BUCKET_BITS, LONG_AGO, Alarm, SlidingCounter
from inline.engine.floods.filter import Match
from inline.engine.leases import service_match
from inline.engine.tcp.asymmetric_route import Route
from inline.engine.tcp.handshake import parse_table
from inline.engine.tcp.names import SynSample, subnet_length, target_text
from inline.engine.tcp.policy import LATE, LOST, OFF, OVERDUE, Policy
from inline.engine.tcp.room import NO_WAY, Room
from inline.units import SECOND
from inline.wire.address import Address, full_length, prefix_text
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

LARGE_PULSE: Final = 3  # times the limit
ROUND_TRIP: Final = 3 * SECOND // 10  # most clients of a crowd are nearer than this
PROXY_SAMPLE: Final = 16  # the chains queue one in this many of SYNPROXY's answers


@final
class Target:
    def __init__(
        self, key: u64, slot: i64, scope: i64, address: Address, port: i64, is_served: bool, policy: Policy
    ) -> None:
        self.policy = policy  # of its host
        self.key = key
        self.slot = slot
        self.scope = scope
        self.address = address
        self.length = full_length(address) if scope != NETWORK else subnet_length(address)
        self.port = port  # 0 for many
        # A service is served once it has accepted a SYN. Each host and network is two targets: one for its
        # served services, and one for all its other ports and addresses, where scans and decoys land.
        self.is_served = is_served
        self._name = ""

        self.phase: i64 = CALM
        self.alarm = Alarm()
        self.room: Room | None = None  # once a SYN has needed a way in
        self._alerted_at: i64 = LONG_AGO

        self.bucket: i64 = LONG_AGO  # that the counts have been advanced to
        self.limit: i64 = 0
        self.half_open = SlidingCounter()  # let through, and unfinished
        self.unfinished = SlidingCounter()  # those, and the SYNs that were dropped and have not come back
        self.finished = SlidingCounter()
        self.uneven = [SlidingCounter() for _ in range(scope)]  # unfinished at a busy service, or host
        self.rising_since: i64 = 0  # when hardly any handshakes were last unfinished
        self.sample = SynSample()  # of the SYNs since then
        self._too_old: i64 = 0  # half-open handshakes that no longer count towards the limit

        self.judged: i64 = 0  # SYNs, while it was their defender
        self.repeats: i64 = 0  # among them

        # For a service only.
        self.route = Route()
        self.strays = SlidingCounter(buckets=8)
        self.resets = gcra.Limiter()
        self.proxy_sampled_at: i64 = LONG_AGO

    def name(self) -> str:
        if not self._name:
            self._name = target_text(self.address, self.length, self.port)
        return self._name

    def rename(self, address: Address, length: i64, port: i64) -> None:
        self.address, self.length, self.port, self._name = address, length, port, ""

    def match(self) -> Match:
        """A host's or a network's two targets are told apart by the ports."""
        if self.scope == SERVICE:
            return service_match(self.address, TCP, self.port)
        network = ip_network(prefix_text(self.address, self.length))
        return Match(to=network, protocol=TCP, ports=((1, 0xFFFF),) if self.is_served else ())

    def open_room(self) -> Room:
        room = self.room
        if room is None:
            room = self.room = Room(self.has_backlog())
            room.advance(0, self.policy, self.bucket << BUCKET_BITS)
        return room

    def advance(self, now: i64) -> None:
        """Call whenever the time enters a new bucket."""
        buckets, self.bucket = (now >> BUCKET_BITS) - self.bucket, now >> BUCKET_BITS
        for counter in (self.half_open, self.unfinished, self.finished, self.route.unseen):
            counter.advance(now, self.policy.memory)
        for counter in self.uneven:
            counter.advance(now, self.policy.memory)
        if self.room is not None:
            self.room.advance(buckets, self.policy, now)
        if self.scope == SERVICE:
            self.limit = self.policy.max_half_open
        elif self.is_served:
            # Many services together have many honest handshakes under way, and some that fail.
            self.limit = self.policy.max_half_open + self.finished.total // 8
        else:
            # No backlog is at stake, and the Internet scans all day, so only the last second counts.
            self.limit, self._too_old = self.policy.max_unserved, self.half_open.older_than(SECOND)

    def begin(self, way: i64, now: i64) -> None:
        """Count a SYN that came in this way, or found none."""
        if self.phase == CALM and self.unfinished.total - self._too_old < (self.limit + 15) // 16:
            self.sample.offered = 0
            if self.unfinished.total == 0 or now - self.rising_since > LATE:
                self.rising_since = now
        self.unfinished.add(1)
        if way != NO_WAY:
            self.half_open.add(1)
            if self.room is not None:
                self.room.quotas[way].half_open.add(1)

    def end(self, way: i64, began: i64) -> None:
        """Stop counting a SYN, because its handshake is settled or because it has come again."""
        self.unfinished.take(began)
        if way != NO_WAY:
            self.half_open.take(began)
            if self.room is not None:
                self.room.quotas[way].half_open.take(began)

    def reward(self, way: i64) -> None:
        """A handshake that came in this way has finished. Call before `end`."""
        self.finished.add(1)
        if self.room is not None:
            self.room.reward(way, self.policy)

    def step(self, finding: i64, now: i64) -> None:
        before, self.phase = self.phase, TABLE[self.phase * FINDINGS + finding]
        if before == CALM and self.phase == ALERT:
            self._alerted_at = now
            # Some of the limit is left if another worker raised the alert.
            self.open_room().limit_first_probes(max(self._left_of_limit(), 0), self.policy, now)

    def has_backlog(self) -> bool:
        """Not a host or a network of ports that have never accepted a SYN."""
        return self.scope == SERVICE or self.is_served

    def is_untouched(self) -> bool:
        """Whether no more is unfinished than honest clients leave, so a flood nearby is not aimed here."""
        return self.unfinished.total <= self.finished.total // 8 and not self.is_over_limit()

    def is_proxied(self) -> bool:
        can_proxy = self.scope == SERVICE and self.is_served and not self.route.is_one_way
        return can_proxy and self.phase != CALM and self.policy.syn_proxy != OFF

    def is_busy(self) -> bool:
        """Whether it has a quarter of its limit. Its SYNs are then its own affair, and not its network's."""
        return 4 * (self.unfinished.total - self._too_old) >= self.limit

    def is_over_limit(self) -> bool:
        return self._left_of_limit() <= 0

    def is_crowd(self) -> bool:
        """Whether half a limit's worth of handshakes have finished, and fewer than that are late."""
        if self.phase == ATTACKED or 2 * self.finished.total < self.policy.max_half_open:
            return False
        return 2 * self.half_open.older_than(LATE) < self.limit

    def shows_load(self, now: i64) -> bool:
        """The first-hand evidence for BUSY."""
        if self.phase == CALM:
            return self.is_over_limit()
        if not self.has_backlog():
            return 2 * self.unfinished.newer_than(SECOND) >= self.limit
        calm = self.policy.calm_half_open + self.limit - self.policy.max_half_open
        return self.half_open.total >= self.limit or self._unfinished_for(OVERDUE, now) >= calm

    def shows_flood(self, now: i64) -> bool:
        """Tells a flood from a pulse, which is soon over, and from a crowd, which finishes its handshakes.

        The SYNs that raised the alert all passed, so they are a fair sample, and after one round trip their
        fate tells. Failing that, it takes a limit's worth that even a repeated SYN has not finished.
        """
        if self._is_pulse():
            return False
        if self._unfinished_for(LOST, now) >= self.limit:
            return True
        if now - self._alerted_at < ROUND_TRIP:
            return False
        is_closed_port = not self.is_served and self.route.replied_at != LONG_AGO
        return is_closed_port or self._have_first_handshakes_failed()

    def _is_pulse(self) -> bool:
        """Whether little came outside one half second, and not very much within it."""
        total = self.unfinished.total
        outside = total - self.unfinished.heaviest_half_second()
        return outside < (3 * self.limit + 3) // 4 and total < LARGE_PULSE * self.limit

    def _have_first_handshakes_failed(self) -> bool:
        """Half of them, and too many to be the usual losses among those that finish."""
        failed = self.half_open.begun_by(self._alerted_at)
        usual_losses = self.finished.total // 4
        return 2 * failed >= self.limit and failed > usual_losses

    def _left_of_limit(self) -> i64:
        counter = self.unfinished if self.policy.always_defends else self.half_open
        return self.limit - counter.total + self._too_old

    def _unfinished_for(self, age: i64, now: i64) -> i64:
        unfinished = self.unfinished.older_than(age)
        if now - self.proxy_sampled_at < self.policy.memory:  # allow for the sample's error
            return max(unfinished - PROXY_SAMPLE - self.finished.total // 8, self.half_open.older_than(age))
        return unfinished
