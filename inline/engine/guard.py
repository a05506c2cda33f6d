"""What the engine needs from the part that judges one protocol."""

from typing import Any, Final, final

from mypy_extensions import i64, u64

from inline.engine.address_set import AddressSet
from inline.engine.events import PeerUpdate, Saved
from inline.engine.hosts import Hosts
from inline.engine.journal import Journal
from inline.engine.leases import Count, Leases
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.ports import Ports
from inline.metrics import MetricSample
from inline.rules import Rules
from inline.wire.address import Address
from inline.wire.packet import ACK, SYN, TCP, UNREAD, Packet, Reader

ANY_PROTOCOL: Final = 256

# Which way a packet is going, for a protected service.
UNRELATED: Final = 0
TO_SERVER: Final = 1
FROM_SERVER: Final = 2


@final
class Context:
    """What the guards of one engine share."""

    def __init__(self, rules: Rules, reader: Reader, seed: u64, workers: i64) -> None:
        self.reader = reader
        self.seed = seed  # the same in every worker, so keys can travel in peer updates
        self.workers = workers  # this engine sees one in so many of the client prefixes
        self.counts_every_packet = False  # true if the flood guard is told of each, besides its sample
        self.drops_arrive = False  # true of a recording, whose hosts got what is now dropped
        self.epoch: i64 = 0  # added to `now` it gives Unix time, which cookies carry
        self.can_reply = True  # false while this host refuses to send what a guard builds
        self.is_behind = False  # packets come faster than this engine can judge them
        self.journal = Journal()
        self.leases = Leases()
        self.servers = AddressSet(rules.gateway.servers)
        self.hosts = Hosts(rules)
        self.nat64 = rules.gateway.nat64()
        self.allowed = AddressSet(self.nat64.with_translations(rules.decisions.allow))

    def apply(self, rules: Rules) -> None:
        self.servers = AddressSet(rules.gateway.servers)
        self.hosts = Hosts(rules)
        self.nat64 = rules.gateway.nat64()
        self.allowed = AddressSet(self.nat64.with_translations(rules.decisions.allow))

    def protects(self, address: Address, version: i64) -> bool:
        """With no servers listed, whoever is on a listed port is taken for one."""
        return self.servers.ranges == 0 or self.servers.holds(address, version)

    def direction(self, packet: Packet, ports: Ports) -> i64:
        if ports.holds(packet.destination_port) and self.protects(packet.destination, packet.version):
            if packet.protocol == TCP and self.is_from_service(packet, ports):
                return _direction_between_servers(packet)
            return TO_SERVER
        return FROM_SERVER if self.is_from_service(packet, ports) else UNRELATED

    def is_from_service(self, packet: Packet, ports: Ports) -> bool:
        return ports.holds(packet.source_port) and self.protects(packet.source, packet.version)


def _direction_between_servers(packet: Packet) -> i64:
    """Either end could be the service. A handshake's flags tell which; later, the lower port is a guess."""
    if packet.flags & SYN:
        return FROM_SERVER if packet.flags & ACK else TO_SERVER
    return FROM_SERVER if packet.source_port < packet.destination_port else TO_SERVER


class Guard:
    """A guard judges one kind of traffic, and is registered in `guards`. This base judges nothing."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.protocol: i64 = UNREAD  # of the packets that the engine shows it
        self.matched: i64 = 0  # packets to or from a protected service

    def apply(self, rules: Rules) -> None:
        """Take new rules, and keep all state."""

    def judge(self, packet: Packet, now: i64) -> Outcome:
        return ACCEPTED

    def sample(self, packet: Packet, weight: i64, public: Address, now: i64, role: i64) -> None:
        """Take in a copy that stands for `weight` packets. `public` is where it went before DNAT, or 0.

        `floods.sampling` has the roles.
        """

    def replacement(self, packet: Packet) -> bytes:
        """After a slip: what goes on in the packet's place. Empty if a `reply` goes back instead."""
        return b""

    def reply(self, packet: Packet) -> bytes:
        return b""

    def placeholder(self, packet: Packet) -> bytes:
        """What goes on beside a reply, and means nothing to the server.

        Conntrack forgets a dropped packet, and could then neither know its reply nor undo DNAT on it.
        """
        return b""

    def charge(self, count: Count, subject: Any, now: i64) -> None:
        """Take in what the kernel dropped under a lease. Another guard's is ignored."""

    def tick(self, now: i64) -> None:
        """Do a bounded amount of timed work. Called ten times a second; a gap can be any length."""

    def receive(self, update: PeerUpdate, now: i64) -> None:
        """Take in what another guard announced. Unknown topics are ignored."""

    def restore(self, saved: Saved, now: i64) -> None:
        """Before the first packet: take back what a worker of this kind saved, with the seconds now left.

        Each topic comes oldest first. Unknown topics are ignored.
        """

    def metrics(self) -> list[MetricSample]:
        return []
