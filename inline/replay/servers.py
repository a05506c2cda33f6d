"""Which hosts are the servers, when the rules list none.

The engine then takes whoever is on a listed port for a server. In a capture taken at the victim of a
reflection, those are the reflectors. So each batch of frames is looked over before it is judged, for a
network at which traffic converges: many strangers write to it, one opens many flows, or name servers all over
the Internet answer it. Only the inside of a gateway looks like that. Once there is such a place, the servers
are its hosts, and whoever else serves somebody other than them. Nothing is read twice, so this works on a
pipe.
"""

import ipaddress
from collections import Counter
from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from inline.capture.frame import Frame
from inline.engine.address_set import AddressSet
from inline.engine.ports import ports_of
from inline.rules import Rules
from inline.rules.values import IPNetwork
from inline.wire.address import Address, ip_of, is_ipv4, prefix_of
from inline.wire.fast import FastReader
from inline.wire.hashing import mix_address
from inline.wire.packet import ACK, SYN, TCP, UDP, Packet, Reader

# In one batch, of some thousands of frames.
MANY_STRANGERS: Final = 16
MANY_OPENINGS: Final = 100
MANY_AUTHORITIES: Final = 64  # networks, which is more than any gateway has name servers in
CARPET: Final = 16  # addresses; with more, the whole network is taken
MAX_SERVERS: Final = 1024


@final
@mypyc_attr(acyclic=True)
class HostPair:
    """What one host sent to another in a batch."""

    def __init__(self, source: Address, destination: Address, spoke_first: bool) -> None:
        self.source = source
        self.destination = destination
        self.spoke_first = spoke_first
        self.is_answered = False
        self.syns: i64 = 0
        self.others: i64 = 0  # packets that are neither TCP nor a DNS response
        self.asks = False
        self.answers = False

    def openings(self) -> int:
        return self.syns + (0 if self.is_answered or not self.spoke_first else self.others)


@final
class ServerFinder:
    def __init__(self, rules: Rules) -> None:
        self.targets: list[IPNetwork] = []  # where traffic converges
        self._inside = AddressSet([])
        self._serving: set[Address] = set()
        self._tunnels: set[int] = set()  # each way that wrapped packets have gone between two hosts
        self._dns_ports = ports_of(rules.dns.ports if rules.dns else (53,))
        self._reader = FastReader()
        self._packet = Packet()

    def servers(self) -> list[IPNetwork]:
        others = [_network(each) for each in self._serving if not self._is_inside(each)]
        return sorted([*self.targets, *others], key=_in_order)

    def look(self, frames: list[Frame]) -> bool:
        """Whether the frames change `servers`."""
        before = len(self.targets), len(self._serving)
        pairs = self._pairs_in(frames)
        places = list(dict.fromkeys(_targets_among(pairs) + _resolvers_among(pairs)))
        if found := places[: MAX_SERVERS - len(self.targets)]:
            self.targets += found
            self._inside = AddressSet(self.targets)
        for pair in pairs if self.targets else []:
            is_ours = self._is_inside(pair.source) or self._is_inside(pair.destination)
            if (pair.asks or pair.answers) and not is_ours and len(self._serving) < MAX_SERVERS:
                self._serving.add(pair.source if pair.answers else pair.destination)
        return before != (len(self.targets), len(self._serving))

    def is_tunnel(self, outside: Packet) -> bool:
        """A tunnel carries packets both ways, and a mirror port's feed only one."""
        return _key(outside.destination, outside.source) in self._tunnels

    def _is_inside(self, address: Address) -> bool:
        return self._inside.holds(address, 4 if is_ipv4(address) else 6)

    def _pairs_in(self, frames: list[Frame]) -> list[HostPair]:
        pairs: dict[int, HostPair] = {}
        for frame in frames:
            if not frame.is_judged():
                continue
            if frame.tunnel_start != frame.ip_start:
                # A mirror port's feed opens nothing, but a flood of tunnel packets has many sources.
                self._pair_at(frame, frame.tunnel_start, pairs)
                if len(self._tunnels) < MAX_SERVERS:
                    self._tunnels.add(_key(self._packet.source, self._packet.destination))
                if self.is_tunnel(self._packet):
                    continue
            pair = self._pair_at(frame, frame.ip_start, pairs)
            if pair is not None:
                self._count(pair, self._packet)
        return list(pairs.values())

    def _pair_at(self, frame: Frame, start: i64, pairs: dict[int, HostPair]) -> HostPair | None:
        """None if there is nothing to learn from the packet."""
        packet = self._packet
        self._reader.read(packet, frame.ip_data, start, frame.ip_end)
        source, destination = packet.source, packet.destination
        if packet.version == 0 or _is_for(self._inside, packet):
            return None
        key = _key(source, destination)
        pair = pairs.get(key)
        if pair is None:
            reverse = pairs.get(_key(destination, source))
            pair = pairs[key] = HostPair(source, destination, reverse is None)
            if reverse is not None:
                reverse.is_answered = True
        return pair

    def _count(self, pair: HostPair, packet: Packet) -> None:
        if packet.protocol == TCP:
            if packet.flags & (SYN | ACK) == SYN:
                pair.syns += 1
                pair.asks = True
            elif packet.flags & SYN:
                pair.answers = True
        elif packet.protocol == UDP and self._dns_ports.holds(packet.source_port):
            pair.answers = True
        elif not packet.is_fragment:
            pair.others += 1
            pair.asks = pair.asks or self._dns_ports.holds(packet.destination_port)


def choose_layer(
    frame: Frame, servers: AddressSet, finder: ServerFinder | None, reader: Reader, spare: Packet
) -> None:
    """A gateway sees only the outside of a tunnel, unless it unwraps that for a server inside."""
    reader.read(spare, frame.ip_data, frame.ip_start, frame.ip_end)
    if not _is_for(servers, spare):
        reader.read(spare, frame.ip_data, frame.tunnel_start, frame.ip_end)
        if _is_for(servers, spare) or (finder is not None and finder.is_tunnel(spare)):
            frame.ip_start = frame.tunnel_start


def _is_for(servers: AddressSet, packet: Packet) -> bool:
    """In either direction."""
    return servers.holds(packet.source, packet.version) or servers.holds(packet.destination, packet.version)


def _key(source: Address, destination: Address) -> int:
    return int(mix_address(mix_address(0, source), destination) >> 2)


def _targets_among(pairs: list[HostPair]) -> list[IPNetwork]:
    by_network: dict[Address, list[HostPair]] = {}
    for pair in pairs:
        if pair.spoke_first or pair.syns:
            by_network.setdefault(prefix_of(pair.destination, _length(pair.destination)), []).append(pair)
    targets: list[IPNetwork] = []
    for first, members in by_network.items():
        hosts = Counter([pair.destination for pair in members])
        strangers = len({pair.source for pair in members}) if len(members) >= MANY_STRANGERS else 0
        openings: Counter[Address] = Counter()
        for pair in members:
            openings[pair.destination] += pair.openings()
        busy = [host for host in hosts if hosts[host] >= MANY_STRANGERS or openings[host] >= MANY_OPENINGS]
        if len(hosts) > CARPET and (strangers >= 4 * MANY_STRANGERS or openings.total() >= MANY_OPENINGS):
            targets.append(ipaddress.ip_network((ip_of(first), _length(first))))
        else:
            targets += map(_network, busy)
    return [each for each in targets if not each.is_multicast and str(each) != "255.255.255.255/32"]


def _resolvers_among(pairs: list[HostPair]) -> list[IPNetwork]:
    asked = {
        (pair.source, prefix_of(pair.destination, _length(pair.destination)))
        for pair in pairs
        if pair.asks and pair.is_answered and not pair.syns
    }
    networks = Counter([source for source, _ in asked])
    return [_network(source) for source in networks if networks[source] >= MANY_AUTHORITIES]


def _length(address: Address) -> int:
    return 24 if is_ipv4(address) else 64


def _network(address: Address) -> IPNetwork:
    return ipaddress.ip_network(ip_of(address))


def _in_order(network: IPNetwork) -> tuple[int, int]:
    return network.version, int(network.network_address)
