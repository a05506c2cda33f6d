"""How a guard asks the kernel for help.

A guard says what it wants in a `Lease`, as often as it finds that still worth it. `Leases` sends the first
request at once, and a renewal when a third of the lease has passed, so that a lost message or a replaced
worker leaves no gap. A lease that is no longer asked for lapses, so a dead Inline leaves nothing on. What the
kernel drops under a lease comes back to the guard as a `Count`.

No guard knows who enforces. It knows only which actions are on offer, and asking for another does nothing.
"""

from collections import Counter
from collections.abc import Collection
from enum import StrEnum, auto
from ipaddress import ip_network
from typing import Any, Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.floods.filter import Filter, Match, Origin, Shares, Spared
from inline.engine.gcra import Limiter
from inline.engine.hosts import ByHost
from inline.rules.values import IPNetwork
from inline.units import SECOND
from inline.wire.address import Address, ip_of

MAX_HELD: Final = 4096  # of each action
NEW_PER_SECOND: Final = 256  # the same
COUNTED_EVERY: Final = SECOND // 2  # while the kernel drops anything
LONGEST_COUNT: Final = 2 * SECOND  # also how long after a lease its last count may come


class Action(StrEnum):
    """What the kernel can do, with no worker's help, to the packets that fit a match."""

    FILTER = (
        auto()
    )  # drop all but a limit; unless it is a ration, an automatic one meets only what is unsolicited
    WATCH_SERVICE = auto()  # sample it closely, and show its packets to the rations
    DROP_QUERIES = auto()
    DROP_RESPONSES = auto()
    QUEUE_QUERIES = auto()  # since they may be intercepted
    ANSWER_QUERIES = auto()  # drop or slip the copies of one question
    DROP_STRAYS = auto()
    QUEUE_RESETS = auto()  # to a service's public address, since they may answer a challenge
    PROXY_SYNS = auto()  # answer them with cookies
    CHECK_COOKIES = auto()  # look for those cookies in ACKs that belong to no connection
    DROP_FIRST_SYNS = auto()  # of strangers, and let every repeat through
    REFUSE_SYNS = auto()  # drop those that `admission` would, with its own memory of them
    CHALLENGE_SYNS = auto()  # that, and answer them with its challenges


# Their match names a client, or an address before DNAT.
NOT_AT_A_HOST: Final = (Action.DROP_RESPONSES, Action.QUEUE_RESETS)


class Answer(NamedTuple):
    """What a DNS query gets under ANSWER_QUERIES. Its id and its letters' case may vary."""

    query: str  # the DNS message, in hexadecimal
    slip: str  # the same, and as long
    one_in: int  # of the queries, gets the slip; 0 is none
    slips_by_client: bool


class Lease(NamedTuple):
    """A later lease with the same action and match takes this one's place."""

    action: Action
    match: Match
    seconds: int  # 0 ends it now
    limit: int = 0  # packets a second that still pass: of a filter, or of each try of refused SYNs
    retry_limit: int = 0  # these three are a filter's
    origin: Origin = "automatic"
    reason: str = ""
    public: IPNetwork | None = None  # `match.to` before DNAT, if the guard has seen that
    answer: Answer | None = None
    spared: Spared = Spared()  # by a filter, or by a refusal of SYNs to a whole host or network
    shares: Shares | None = None
    services: tuple[tuple[str, int], ...] = ()  # if there are any, such a refusal is for their ports alone

    @property
    def is_for_one_service(self) -> bool:
        return len(self.match.ports) == 1 and self.match.ports[0][0] == self.match.ports[0][1]

    @property
    def filter(self) -> Filter:
        return Filter(
            self.match, self.limit, self.origin, self.reason, self.retry_limit, self.spared, self.shares
        )


def filter_lease(filter: Filter, seconds: int = 0, public: IPNetwork | None = None) -> Lease:
    match, limit, origin, reason, retry_limit, spared, shares = filter
    return Lease(
        Action.FILTER, match, seconds, limit, retry_limit, origin, reason, public, None, spared, shares
    )


def service_match(address: Address, protocol: int, port: int) -> Match:
    return Match(to=ip_network(ip_of(address)), protocol=protocol, ports=((port, port),))


class Count(NamedTuple):
    """What the kernel has kept from the servers under one lease, since it last said."""

    lease: Lease
    packets: int
    size: int  # in bytes
    read_at: int = 0  # if that was some time before it is charged
    since: int = 0  # `Leases.charge` fills in both


@final
class Request:
    """A lease as its guard last asked for it."""

    def __init__(self, lease: Lease, now: i64) -> None:
        self.lease = lease
        self.subject: Any = None  # what the guard will need to make sense of a count
        self.sent_at = now
        self.counted_at = now
        self.until: i64 = now + lease.seconds * SECOND


@final
class Leases:
    def __init__(self) -> None:
        self.offered: frozenset[Action] = frozenset()
        self.unsent: list[Lease] = []
        self._by_host: ByHost[frozenset[Action]] | None = None
        self._requests: dict[tuple[Action, Match], Request] = {}
        self._held: Counter[Action] = Counter()
        self._new = {action: Limiter() for action in Action}

    def offer(self, actions: frozenset[Action], by_host: ByHost[frozenset[Action]] | None = None) -> None:
        """Some hosts may be offered fewer of them."""
        self.offered, self._by_host = actions, by_host
        for action, match in list(self._requests):
            if not self.is_offered(action, match):
                self.withdraw(action, match)

    def is_offered(self, action: Action, match: Match) -> bool:
        if self._by_host is None or match.to is None or action in NOT_AT_A_HOST:
            return action in self.offered
        return action in self._by_host.of_network(match.to)

    def ask(self, lease: Lease, now: i64, subject: Any = None, most: i64 = MAX_HELD) -> i64:
        """Returns when it lapses, or would have. `most` caps the leases of its action."""
        action = lease.action
        request, fresh = self._requests.get((action, lease.match)), Request(lease, now)
        if not self.is_offered(action, lease.match) or len(self.unsent) >= MAX_HELD:
            return fresh.until
        if request is None:
            if self._held[action] >= most or not self._may_add(action, now):
                return fresh.until
            self._held[action] += 1
        elif now < request.until:
            request.subject, fresh.counted_at = subject, request.counted_at
            is_same = lease._replace(seconds=request.lease.seconds) == request.lease
            if is_same and 3 * (now - request.sent_at) < request.until - request.sent_at:
                return request.until
        fresh.subject = subject
        self._requests[action, lease.match] = fresh
        self.unsent.append(lease)
        return fresh.until

    def holds(self, action: Action, match: Match, now: i64) -> bool:
        request = self._requests.get((action, match))
        return request is not None and now < request.until

    def held(self, action: Action) -> list[Request]:
        """Those that have lately lapsed are among them."""
        return [each for each in self._requests.values() if each.lease.action is action]

    def count(self, action: Action) -> int:
        return self._held[action]

    def withdraw(self, action: Action, match: Match) -> None:
        request = self._requests.pop((action, match), None)
        if request is not None:
            self._held[action] -= 1
            self.unsent.append(request.lease._replace(seconds=0))

    def withdraw_all(self, actions: Collection[Action]) -> None:
        for action, match in [key for key in self._requests if key[0] in actions]:
            self.withdraw(action, match)

    def charge(self, count: Count, now: i64) -> tuple[Count, Any]:
        """The count with its times, and the lease's subject. An earlier worker's lease has none."""
        read_at = count.read_at or int(now)
        request = self._requests.get((count.lease.action, count.lease.match))
        if request is None:
            return count._replace(read_at=read_at, since=read_at - COUNTED_EVERY), None
        since, request.counted_at = max(int(request.counted_at), read_at - LONGEST_COUNT), read_at
        return count._replace(read_at=read_at, since=since), request.subject

    def tick(self, now: i64) -> None:
        for key in [key for key, each in self._requests.items() if now >= each.until + LONGEST_COUNT]:
            del self._requests[key]
            self._held[key[0]] -= 1

    def take_unsent(self) -> list[Lease]:
        unsent, self.unsent = self.unsent, []
        return unsent

    def _may_add(self, action: Action, now: i64) -> bool:
        return self._new[action].allows(SECOND // NEW_PER_SECOND, NEW_PER_SECOND, now)
