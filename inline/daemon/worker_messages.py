"""What passes between the supervisor and a worker: commands down, and beats up."""

import ipaddress
import json
from functools import lru_cache
from typing import Any, NamedTuple

from inline.child import Child, Role
from inline.daemon.saved_state import Entry
from inline.engine.attack_counter import AttackReport
from inline.engine.drops import Drops
from inline.engine.events import Event, PeerUpdate, Saved
from inline.engine.floods.filter import Match, Shares, Spared
from inline.engine.leases import Action, Answer, Count, Lease
from inline.kernel.xdp.layout import Sample
from inline.rules import Rules
from inline.rules.values import IPNetwork


class Ping(NamedTuple):
    """Answered by a spare once it has done its imports, and by a worker between two turns."""


class Start(NamedTuple):
    """The command with which a spare process builds the engine for one queue."""

    kind: str
    queue: int
    rules: Rules
    seed: int
    parser: str
    saved: list[Entry]


class TakeOver(NamedTuple):
    """Follows `Start` and the queue's socket: start reading it."""

    syn_cache_size: int = 0  # in bytes, if the descriptor of the BPF program's SYN cache came too


class Release(NamedTuple):
    """Stop reading the queue, so that a new daemon's worker can."""


class Resume(NamedTuple):
    """That daemon has failed, so read it again."""


class Apply(NamedTuple):
    rules: Rules


class SetTracking(NamedTuple):
    host_uses_conntrack: bool


class ReceivePeerUpdates(NamedTuple):
    updates: list[PeerUpdate]


class Charge(NamedTuple):
    """Packets that the kernel has dropped on the worker's behalf."""

    counts: list[Count]


class ReceiveSamples(NamedTuple):
    """Copies of what the BPF program has dropped."""

    samples: list[Sample]


class GetCounts(NamedTuple):
    with_metrics: bool


class GetHeaviest(NamedTuple):
    since: int
    most: int = 10


class GetEpisodes(NamedTuple):
    """Answered with the episodes, the worker's start, and the latest time of an evicted episode."""

    address: ipaddress.IPv4Address | ipaddress.IPv6Address


class GetServices(NamedTuple):
    """Answered with what the flood guard has learned, or by another worker with None."""


class GetHealth(NamedTuple):
    """Likewise, but only for so many services, and with how each fares."""

    most: int


class GetHealthAt(NamedTuple):
    """Answered by the flood guard, with how the services in each network fare."""

    networks: list[IPNetwork]


class GetPackets(NamedTuple):
    """Copies of the next packets: as many as are wanted, or as have come by the deadline."""

    wanted: int
    deadline: int
    only_limited: bool = False


Command = (
    Ping
    | Release
    | Resume
    | Apply
    | SetTracking
    | ReceivePeerUpdates
    | Charge
    | ReceiveSamples
    | GetCounts
    | GetHeaviest
    | GetEpisodes
    | GetServices
    | GetHealth
    | GetHealthAt
    | GetPackets
)


class Beat(NamedTuple):
    received: int
    events: list[Event]
    leases: list[Lease]
    peer_updates: list[PeerUpdate]
    saved: list[Saved]
    attacks: list[AttackReport]
    drops: list[Drops]

    @classmethod
    def parse(cls, body: bytes) -> "Beat":
        received, events, leases, peer_updates, saved, attacks, drops = json.loads(body)
        return cls(
            received,
            [Event(*event) for event in events],
            [_parse_lease(*each) for each in leases],
            [PeerUpdate(topic, tuple(values)) for topic, values in peer_updates],
            [
                Saved(topic, tuple(key), int(ttl), tuple(values), text)
                for topic, key, ttl, values, text in saved
            ],
            [AttackReport(*report) for report in attacks],
            [Drops(*each) for each in drops],
        )


def _parse_lease(
    action: str, match: list[Any], seconds: int, limit: int, retry_limit: int, *rest: Any
) -> Lease:
    """Every field is converted, because it will be written into an iptables rule."""
    _origin, reason, public, answer, spared, shares, services = rest
    numbers = int(seconds), int(limit), int(retry_limit)
    answer = Answer(*answer) if answer else None
    lease = Lease(Action(action), _parse_match(match), *numbers, "automatic", str(reason), _network(public))
    lease = lease._replace(answer=answer, spared=_parse_spared(*spared), services=_parse_services(services))
    return lease._replace(shares=shares and _parse_shares(*shares))


def _parse_spared(
    senders: list[str], ports: list[tuple[str, int]], hosts: bool, queries: list[int]
) -> Spared:
    return Spared(
        tuple(map(_address, senders)), _parse_services(ports), bool(hosts), tuple(map(int, queries))
    )


def _parse_services(services: list[tuple[str, int]]) -> tuple[tuple[str, int], ...]:
    return tuple((_address(host), int(port)) for host, port in services)


def _parse_shares(limit: int, flows: list[tuple[str, int]], networks: list[str], *flags: bool) -> Shares:
    sockets = tuple((_prefix(network), int(port)) for network, port in flows)
    return Shares(int(limit), sockets, tuple(map(_prefix, networks)), *map(bool, flags))


def _prefix(text: str) -> str:
    host, _, length = text.partition("/")
    return f"{_address(host)}/{int(length)}"


@lru_cache(maxsize=1 << 15)  # each renewal brings them all again
def _address(text: str) -> str:
    """By way of its bytes, which leaves out the free text of an IPv6 scope."""
    return str(ipaddress.ip_address(ipaddress.ip_address(text).packed))


def _parse_match(match: list[Any]) -> Match:
    to, source, protocol, *lists, flags_set, flags_clear, icmp_types, fragments = match
    ports, source_ports, length = (tuple((int(first), int(last)) for first, last in each) for each in lists)
    return Match(
        _network(to),
        _network(source),
        None if protocol is None else int(protocol),
        ports,
        source_ports,
        length,
        int(flags_set),
        int(flags_clear),
        tuple(map(int, icmp_types)),
        None if fragments is None else bool(fragments),
    )


def _network(text: str | None) -> IPNetwork | None:
    return None if text is None else ipaddress.ip_network(text)


WORKER = Role("worker process", "inline.daemon.worker", Beat.parse, hung_seconds=1.5, max_bytes=128 << 20)
WorkerProcess = Child[Beat]
