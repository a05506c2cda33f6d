"""Which packets of a capture `[floods]` would count, and how many of them come in a second."""

from collections import Counter
from typing import Final, NamedTuple, final

from mypy_extensions import i64, u64

from inline.capture.frame import Frame
from inline.engine.floods.sampling import AGAIN, ANSWER, FIRST, LINK_MTU, REFUSAL
from inline.engine.floods.targets import Targets
from inline.engine.guard import Context
from inline.engine.hosts import Hosts
from inline.replay.kernel.flows import NO_ROLE, Flows
from inline.rules import Rules
from inline.units import SECOND
from inline.wire.address import ALL, Address, full_length
from inline.wire.fast import FastReader
from inline.wire.packet import TCP, UDP, Packet

MAX_TARGETS: Final = 1 << 16  # in one second
BYTES_PER_MEGABIT: Final = 125_000


@final
class Unsolicited:
    """Only watches, so that this works whatever the rules say of floods."""

    def __init__(self, rules: Rules) -> None:
        self.context = Context(rules, FastReader(), 0, 1)
        self._flows = Flows(self.context, rules)

    def holds(self, packet: Packet, now: i64) -> bool:
        """Show it every packet, in order."""
        return self.role_of(packet, now) in (FIRST, AGAIN)

    def role_of(self, packet: Packet, now: i64) -> i64:
        """As a gateway that drops nothing would sample it. A DNS query has none."""
        role, flows = NO_ROLE, self._flows
        if packet.version != 0 and self.context.protects(packet.source, packet.version):
            role = flows.leave(packet, now)
        if packet.version != 0 and self.context.protects(packet.destination, packet.version):
            role = NO_ROLE if flows.is_query(packet) else flows.arrive(packet, now)
            if role == FIRST or role == AGAIN:
                flows.admit(packet, role, now)
        return role


def sampled_in(frames: list[Frame], rules: Rules) -> list[tuple[Frame, int]]:
    """The frames that bear on a flood, each with its role: the unsolicited, and what shows their fate.

    An excerpt begins in the middle of its flows, so it is read once to learn them, and again to answer. The
    answers to lookups from before it began are told by the host asking that port about as often.
    """
    watcher, packet = Unsolicited(rules), Packet()
    reader, now = watcher.context.reader, frames[0].now
    asked: Counter[tuple[Address, int]] = Counter()
    candidates: list[tuple[Frame, int]] = []
    fates: list[tuple[Frame, int]] = []
    for frame in frames:
        if frame.is_judged():
            reader.read(packet, frame.ip_data, frame.ip_start, frame.ip_end)
            role = int(watcher.role_of(packet, now))
            if role in (FIRST, AGAIN):
                candidates.append((frame, role))
            elif role == REFUSAL or (role == ANSWER and packet.protocol == TCP):
                fates.append((frame, role))
            if packet.protocol == UDP:
                asked[packet.source, int(packet.destination_port)] += 1
    found: list[tuple[tuple[Frame, int], tuple[Address, int]]] = []
    for frame, role in candidates:
        reader.read(packet, frame.ip_data, frame.ip_start, frame.ip_end)
        if watcher.holds(packet, now):
            port = int(packet.source_port) if packet.protocol == UDP else -1
            found.append(((frame, role), (packet.destination, port)))
    answered = Counter([service for _, service in found])
    return [copy for copy, service in found if answered[service] > 2 * asked[service]] + fates


class SecondSoFar(NamedTuple):
    """What a packet's address, and the widest network around it, have had so far in this whole second."""

    packets: int
    network_packets: int
    megabits: int


@final
class Loads:
    def __init__(self, rules: Rules) -> None:
        self._targets = Targets(Hosts(rules), 0)
        self._second: i64 = -1
        self._sums: dict[int, int] = {}

    def network_length(self, address: Address) -> i64:
        return self._targets.lengths(address)[-1]

    def add(self, packet: Packet, now: i64) -> SecondSoFar:
        if now // SECOND != self._second:
            self._second, self._sums = now // SECOND, {}
        address = packet.destination
        alone = self._targets.key(address, full_length(address))
        network = self._targets.key(address, self.network_length(address))
        packets = 1 if packet.protocol == TCP else 1 + (packet.size - 1) // LINK_MTU
        at_address = self._sum(alone, packets)
        return SecondSoFar(
            at_address,
            at_address if network == alone else self._sum(network, packets),
            self._sum(network ^ ALL, packet.size) // BYTES_PER_MEGABIT,
        )

    def _sum(self, key: u64, amount: i64) -> int:
        short = int(key >> 2)
        total = self._sums.get(short, 0) + int(amount)
        if total > amount or len(self._sums) < MAX_TARGETS:
            self._sums[short] = total
        return total
