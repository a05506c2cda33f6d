"""What passes between the supervisor and a worker: commands down, and beats up."""

import ipaddress
import json
from typing import Any, NamedTuple

from inline.child import Child, Role
from inline.daemon.saved_state import Entry
from inline.engine.attack_counter import AttackReport
from inline.engine.events import (
    Action,
    DropCount,
    Event,
    FilterUpdate,
    Interception,
    PeerUpdate,
    Saved,
    SetUpdate,
)
from inline.engine.floods.filter import Filter, Match
from inline.kernel.xdp.layout import Sample
from inline.rules import Rules


class Start(NamedTuple):
    """The first command, with which a spare process builds the engine for one queue."""

    kind: str
    queue: int
    rules: Rules
    seed: int
    parser: str
    saved: list[Entry]


class TakeOver(NamedTuple):
    """The second command, which follows the queue's socket: start reading it."""

    syn_cache_size: int = 0  # in bytes, if the descriptor of the XDP program's SYN cache came too


class Apply(NamedTuple):
    rules: Rules


class SetTracking(NamedTuple):
    dns_is_tracked: bool


class ReceivePeerUpdates(NamedTuple):
    updates: list[PeerUpdate]


class Charge(NamedTuple):
    """Packets that the kernel has dropped on the worker's behalf."""

    counts: list[DropCount]


class ReceiveSamples(NamedTuple):
    """Copies of what the XDP program has dropped."""

    samples: list[Sample]


class GetCounts(NamedTuple):
    with_metrics: bool


class GetHeaviest(NamedTuple):
    since: int


class GetEpisodes(NamedTuple):
    """Answered with the episodes, the worker's start, and the latest time of an evicted episode."""

    address: ipaddress.IPv4Address | ipaddress.IPv6Address


class GetPackets(NamedTuple):
    """Copies of the next packets: as many as are wanted, or as have come by the deadline."""

    wanted: int
    deadline: int
    only_limited: bool = False


Command = (
    Apply
    | SetTracking
    | ReceivePeerUpdates
    | Charge
    | ReceiveSamples
    | GetCounts
    | GetHeaviest
    | GetEpisodes
    | GetPackets
)


class Beat(NamedTuple):
    received: int
    events: list[Event]
    set_updates: list[SetUpdate]
    filter_updates: list[FilterUpdate]
    peer_updates: list[PeerUpdate]
    saved: list[Saved]
    attacks: list[AttackReport]

    @classmethod
    def parse(cls, body: bytes) -> "Beat":
        received, events, set_updates, filter_updates, peer_updates, saved, attacks = json.loads(body)
        return cls(
            received,
            [Event(*event) for event in events],
            [_parse_set_update(*each) for each in set_updates],
            [
                FilterUpdate(_parse_filter(*each), int(ttl), str(public))
                for each, ttl, public in filter_updates
            ],
            [PeerUpdate(topic, tuple(values)) for topic, values in peer_updates],
            [
                Saved(topic, tuple(key), int(ttl), tuple(values), text)
                for topic, key, ttl, values, text in saved
            ],
            [AttackReport(*report) for report in attacks],
        )


def _parse_set_update(action: str, prefix: str, seconds: int, port: int, what: list[Any] | None) -> SetUpdate:
    return SetUpdate(Action(action), prefix, seconds, port, Interception(*what) if what else None)


def _parse_filter(match: list[Any], limit: int, _origin: str, reason: str, retry_limit: int) -> Filter:
    """Every field is converted, because it will be written into an iptables rule."""
    to, source, protocol, *lists, flags_set, flags_clear, icmp_types, fragments = match
    ports, source_ports, length = (tuple((int(first), int(last)) for first, last in each) for each in lists)
    parsed = Match(
        ipaddress.ip_network(to),
        None if source is None else ipaddress.ip_network(source),
        None if protocol is None else int(protocol),
        ports,
        source_ports,
        length,
        int(flags_set),
        int(flags_clear),
        tuple(map(int, icmp_types)),
        None if fragments is None else bool(fragments),
    )
    return Filter(parsed, int(limit), "automatic", str(reason), int(retry_limit))


WORKER = Role("worker process", "inline.daemon.worker", Beat.parse, hung_seconds=1.5, max_bytes=128 << 20)
WorkerProcess = Child[Beat]
