"""What is known about one server address and port."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.tcp.policy import Policy
from inline.engine.tcp.sliding_counter import BEAT_BITS, BEATS, SlidingCounter
from inline.units import SECOND
from inline.wire.address import Address, address_text, is_ipv4

LONG_AGO: Final = -(1 << 61)
LATE: Final = 6 * SECOND // 10  # longer than nearly every round trip
OVERDUE: Final = 2 * SECOND  # time enough to repeat a SYN and finish
LOST: Final = 4 * SECOND  # the same, for stacks that wait three seconds
PROXY_SAMPLE: Final = 16  # the chains queue one in this many of SYNPROXY's answers

# What an entry's handshake is waiting for, and so which of its service's tallies counts it.
SETTLED: Final = 0
DIRECT: Final = 1  # proof; its SYN passed at the first try
RETRIED: Final = 2  # proof; its SYN passed `syn_retry`
PERSISTED: Final = 3  # proof; its SYN passed `syn_retry` into the room that is kept for third tries
UNSEEN: Final = 4  # the client acknowledged a reply that did not come through the gateway
NO_ROOM: Final = -1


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

    def shrink(self, beats: i64) -> None:
        for _ in range(min(beats, BEATS) if self.earned else 0):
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
        rooms = [self.retried.half_open, self.persisted.half_open]
        self._tallies = [self.direct, *rooms, self.refused, self.finished, self.unseen]
        self.reset(0, (0, 0), 0)

    def reset(self, slot: i64, address: Address, port: i64) -> None:
        self.slot = slot
        self.address = address
        self.port = port
        self.beat: i64 = LONG_AGO
        self.retried.earned = self.persisted.earned = 0
        self.is_doubted = False  # many handshakes are late, so a crowd is not given the benefit
        self.is_alert = False
        self.is_attacked = False
        self.is_one_way = False
        self.is_proxied = False
        self.is_sampled = False  # `refused` holds an estimate, from SYNPROXY's answers
        self.defence = ""  # as last logged
        self.busy_at: i64 = LONG_AGO
        self.told_at: i64 = LONG_AGO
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
        for tally in self._tallies:
            tally.clear()

    def name(self) -> str:
        if not self._name:
            host = address_text(self.address)
            self._name = f"{host}:{self.port}" if is_ipv4(self.address) else f"[{host}]:{self.port}"
        return self._name

    def advance(self, policy: Policy, now: i64) -> None:
        beat = now >> BEAT_BITS
        self.retried.shrink(beat - self.beat)
        self.persisted.shrink(beat - self.beat)
        self.beat = beat
        for tally in self._tallies:
            tally.advance(now, policy.memory)
        self.is_sampled = now - self.sampled_at < policy.memory
        self.is_doubted = 2 * self.half_open_for(LATE) >= policy.max_half_open

    def count_proxy_answer(self, now: i64) -> None:
        self.refused.add(PROXY_SAMPLE)
        self.is_sampled, self.sampled_at = True, now

    def tally_of(self, waiting: i64) -> SlidingCounter:
        if waiting == DIRECT:
            return self.direct
        if waiting == UNSEEN:
            return self.unseen
        return (self.retried if waiting == RETRIED else self.persisted).half_open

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

    def room_for_repeat(self, tries: i64, limit: i64) -> i64:
        """RETRIED, PERSISTED or NO_ROOM. A real client outlasts a flood that repeats each SYN only once."""
        is_crowd = not (self.is_attacked or self.is_doubted) and 2 * self.finished.total >= limit
        if is_crowd or not self.retried.is_full(limit):
            return RETRIED
        return PERSISTED if tries > 2 and not self.persisted.is_full(limit) else NO_ROOM

    def reward(self, waiting: i64, limit: i64) -> None:
        """A handshake that was waiting in this way has finished."""
        if waiting == RETRIED:
            self.retried.widen(limit)
        elif waiting == PERSISTED:
            self.persisted.widen(limit)

    def hides_replies(self, now: i64) -> bool:
        """Whether every reply goes around the gateway, so that no handshake can be proven."""
        return self.is_one_way and now - self.replied_at > LOST
