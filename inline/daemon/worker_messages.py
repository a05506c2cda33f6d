"""What passes between the supervisor and a worker: commands down, and beats up."""

import ipaddress
import json
from typing import NamedTuple

from inline.child import Child, Role
from inline.daemon.saved_state import Entry
from inline.engine.events import Action, DropCount, Event, PeerUpdate, Saved, SetUpdate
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


class Apply(NamedTuple):
    rules: Rules


class SetTracking(NamedTuple):
    dns_is_tracked: bool


class ReceivePeerUpdates(NamedTuple):
    updates: list[PeerUpdate]


class Charge(NamedTuple):
    """Packets that the kernel has dropped on the worker's behalf."""

    counts: list[DropCount]


class GetCounts(NamedTuple):
    with_metrics: bool


class GetHeaviest(NamedTuple):
    since: int


class GetEpisodes(NamedTuple):
    address: ipaddress.IPv4Address | ipaddress.IPv6Address


class GetPackets(NamedTuple):
    """Copies of the next packets: as many as are wanted, or as have come by the deadline."""

    wanted: int
    deadline: int


Command = (
    Apply | SetTracking | ReceivePeerUpdates | Charge | GetCounts | GetHeaviest | GetEpisodes | GetPackets
)


class Beat(NamedTuple):
    received: int
    events: list[Event]
    set_updates: list[SetUpdate]
    peer_updates: list[PeerUpdate]
    saved: list[Saved]

    @classmethod
    def parse(cls, body: bytes) -> "Beat":
        received, events, set_updates, peer_updates, saved = json.loads(body)
        return cls(
            received,
            [Event(*event) for event in events],
            [SetUpdate(Action(action), *rest) for action, *rest in set_updates],
            [PeerUpdate(topic, tuple(values)) for topic, values in peer_updates],
            [
                Saved(topic, tuple(key), int(ttl), tuple(values), text)
                for topic, key, ttl, values, text in saved
            ],
        )


WORKER = Role("worker process", "inline.daemon.worker", Beat.parse, hung_seconds=1.5, max_bytes=128 << 20)
WorkerProcess = Child[Beat]
