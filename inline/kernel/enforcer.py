"""The one interface to whatever carries out leases: the sets, the chains, the fragments' table, BPF, and the
simulated kernel of a replay. An operator's filter is held as a lease too, which lasts until its expiry.
"""

import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from inline.engine.floods.filter import Filter, Match, filter_of
from inline.engine.leases import Action, Lease, filter_lease
from inline.rules import Rules
from inline.rules.host import TABLES
from inline.rules.root import remembered
from inline.rules.tcp import Mode
from inline.rules.values import IPNetwork

Endpoint = tuple[IPNetwork, int]  # one address, and a port
Key = TypeVar("Key", bound=Hashable)


class Traits(NamedTuple):
    """What the daemon must know of an action, whoever takes it."""

    drops: tuple[str, str] | None = (
        None  # the verdict and the reason of what it drops, for its guard to hear of
    )
    answers: tuple[str, str] | None = None  # and of what it answers
    is_before_dnat: bool = False
    is_for_a_debt: bool = False  # for which nobody can vouch once its worker is gone


_OFFLOADED, _REFUSED = ("drop", "dns_offloaded"), ("drop", "tcp_syn_retry")
TRAITS = dict.fromkeys(Action, Traits()) | {
    Action.DROP_QUERIES: Traits(_OFFLOADED, is_for_a_debt=True),
    Action.DROP_RESPONSES: Traits(_OFFLOADED, is_for_a_debt=True),
    Action.ANSWER_QUERIES: Traits(
        _OFFLOADED, ("slip", "dns_offloaded"), is_before_dnat=True, is_for_a_debt=True
    ),
    Action.DROP_STRAYS: Traits(("drop", "tcp_stray")),
    Action.DROP_FIRST_SYNS: Traits(_REFUSED, is_before_dnat=True),
    Action.REFUSE_SYNS: Traits(_REFUSED, is_before_dnat=True),
    Action.CHALLENGE_SYNS: Traits(_REFUSED, ("drop", "tcp_syn_challenge"), is_before_dnat=True),
}


class Held(NamedTuple):
    """A lease that is in force."""

    lease: Lease
    expires: float | None = None  # in seconds since 1970
    only_reports: bool = False
    endpoints: tuple[Endpoint, ...] = ()  # all that lead to its service, if it acts before DNAT

    @classmethod
    def of(cls, filter: Filter, expires: float | None = None, only_reports: bool = False) -> "Held":
        return cls(filter_lease(filter), expires, only_reports)

    @property
    def id(self) -> str:
        """The same for as long as the kind and the match are, across reloads and restarts."""
        lease = self.lease
        return _id(lease.origin if lease.action is Action.FILTER else lease.action, lease.match)

    @property
    def filter(self) -> Filter:
        return self.lease.filter

    @property
    def is_automatic(self) -> bool:
        return self.lease.origin == "automatic"

    def to_json(self, packets: int | None = None, size: int | None = None) -> dict[str, Any]:
        state = {
            "expires": self.expires,
            "enforced": not self.only_reports,
            "packets": packets,
            "bytes": size,
        }
        return {"id": self.id, **self.filter.to_json(), "match": self.lease.match.text(), **state}


class Dropped(NamedTuple):
    """What has been kept from the servers under the lease with this id, or would have been."""

    id: str
    packets: int
    size: int  # in bytes
    answered: int = 0  # of those packets, with a slip or a challenge


class Enforcer(Protocol):
    def fit(self, rules: Rules) -> None:
        """Called at first, and whenever the rules or the host's own firewall have changed."""

    def takes(self, lease: Lease) -> bool: ...

    def sync(self, held: Sequence[Held], now: float) -> list[Dropped]:
        """Make these the only leases, the operator's first. Returns what was dropped since the last call."""


class Growth(Generic[Key]):
    """Turns readings of the kernel's counters into what each has gained. Any may start again from zero."""

    def __init__(self) -> None:
        self.last: dict[Key, tuple[int, int]] = {}

    def read(self, readings: Mapping[Key, tuple[int, int]]) -> list[tuple[Key, int, int]]:
        """Each is packets and bytes. A counter that is left out is forgotten."""
        before, self.last, gains = self.last, dict(readings), []
        for key, (packets, size) in readings.items():
            old_packets, old_size = before.get(key, (0, 0))
            if packets < old_packets:
                old_packets = old_size = 0
            if packets > old_packets:
                gains.append((key, packets - old_packets, size - old_size))
        return gains


@remembered
def offered(rules: Rules) -> frozenset[Action]:
    """What the guards can ask for on a gateway, at any host. The chains are planned for no others."""
    return frozenset(action for name in TABLES for each in rules.variants(name) for action in _offered(each))


def static_filters(rules: Rules) -> list[Held]:
    """In the file's order. Of those that have one match, only the first could ever decide."""
    first: dict[str, Held] = {}
    for table in rules.filter:
        each = Held.of(filter_of(table, "static"), None, rules.report_only)
        first.setdefault(each.id, each)
    return list(first.values())


def _offered(rules: Rules) -> Iterator[Action]:
    if rules.floods:
        yield Action.WATCH_SERVICE
    if rules.floods and not rules.only_reports(rules.floods):
        yield Action.FILTER
    if rules.dns and rules.dns.offload:  # a zone may enforce where its table only reports
        yield from (Action.DROP_QUERIES, Action.DROP_RESPONSES, Action.QUEUE_QUERIES, Action.ANSWER_QUERIES)
    tcp = rules.tcp
    if tcp is None or rules.only_reports(tcp):
        return
    if tcp.drop_strays:
        yield Action.DROP_STRAYS
    if tcp.syn_proxy != Mode.OFF:
        yield from (Action.PROXY_SYNS, Action.CHECK_COOKIES)
    if tcp.syn_challenge != Mode.OFF:
        yield Action.QUEUE_RESETS
    if {tcp.syn_retry, tcp.syn_challenge} != {Mode.OFF}:
        yield from (Action.DROP_FIRST_SYNS, Action.REFUSE_SYNS, Action.CHALLENGE_SYNS)


@lru_cache(maxsize=16384)
def _id(kind: str, match: Match) -> str:
    return hashlib.sha256(f"{kind} {match.text()}".encode()).hexdigest()[:8]
