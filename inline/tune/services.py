"""Which hosts and ports in a capture are the servers."""

import ipaddress
from collections import Counter
from typing import Final, NamedTuple, final

from mypy_extensions import i64, u64

from inline.capture.frame import Frame
from inline.engine.address_set import AddressSet
from inline.engine.outcome import Outcome
from inline.engine.ttl_set import TtlSet
from inline.replay.judge import Observer
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.rules.tcp import TcpRules
from inline.rules.values import IPNetwork
from inline.units import SECOND
from inline.wire.address import Address, address_of, ip_of, is_ipv4
from inline.wire.fast import FastReader
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import ACK, RST, SYN, TCP, UDP, Packet

MAX_SERVICES: Final = 8192
MAX_CLIENTS: Final = 16  # remembered for each service
MAX_NETWORKS: Final = 64
MAX_DNS_PORTS: Final = 15
MAX_FLOWS: Final = 1 << 16
FLOW_NS: Final = 60 * SECOND
# In place of a protocol, for UDP that is not DNS. Either end may have sent the first captured packet,
# so such a service must have a few clients.
OTHER_UDP: Final = 0
FEW_CLIENTS: Final = 4
INTERNET_CLASS: Final = 1
# NetBIOS and LLMNR look like DNS on the wire.
LOOKALIKE_PORTS: Final = (137, 5355)
# A port this high that takes few connections was opened for one transfer, as FTP does.
EPHEMERAL_PORT: Final = 32768
FEW_CONNECTIONS: Final = 10
# A host that is the only client of this many servers is a resolver or a browser on our own side.
MANY_SERVERS: Final = 4


@final
class SeenService:
    def __init__(self, protocol: i64, address: Address, port: i64) -> None:
        self.protocol = protocol
        self.address = address
        self.port = port
        self.asked: i64 = 0
        self.answered: i64 = 0
        self.clients: set[Address] = set()


@final
class Discovery(Observer):
    def __init__(self, dns_ports: tuple[int, ...]) -> None:
        self.services: dict[int, SeenService] = {}
        self._dns_ports = frozenset(dns_ports)
        self._reader = FastReader()
        self._opened = TtlSet("opened_flows", MAX_FLOWS, FLOW_NS)
        self._answered = TtlSet("answered_flows", MAX_FLOWS, FLOW_NS)

    def judged(self, frame: Frame, packet: Packet, outcome: Outcome) -> None:
        if packet.protocol == TCP and packet.flags & (SYN | RST) == SYN:
            self._count(packet, TCP, packet.flags & ACK != 0)
        elif packet.protocol == UDP and self._is_dns(packet):
            self._count(packet, UDP, packet.dns.is_response)
        elif packet.protocol == UDP:
            self._follow_flow(packet, frame.now)

    def _follow_flow(self, packet: Packet, now: i64) -> None:
        """Whoever speaks first is the client."""
        sender = mix(mix_address(0, packet.source), u64(packet.source_port))
        receiver = mix(mix_address(0, packet.destination), u64(packet.destination_port))
        forth, back = mix(mix(0, sender), receiver), mix(mix(0, receiver), sender)
        if self._opened.holds(back, now):
            if self._answered.add(back, now):
                self._count(packet, OTHER_UDP, True)
        elif self._opened.add(forth, now):
            self._count(packet, OTHER_UDP, False)

    def _is_dns(self, packet: Packet) -> bool:
        self._reader.read_dns(packet)
        message = packet.dns
        port = packet.source_port if message.is_response else packet.destination_port
        if port in self._dns_ports:
            return message.has_header
        is_plain = message.questions == 1 and message.qclass == INTERNET_CLASS and message.opcode == 0
        return is_plain and not message.malformed and port not in LOOKALIKE_PORTS

    def _count(self, packet: Packet, protocol: i64, is_answer: bool) -> None:
        server = packet.source if is_answer else packet.destination
        port = packet.source_port if is_answer else packet.destination_port
        key = int(mix(mix_address(0, server), u64(protocol << 16 | port)) >> 2)
        service = self.services.get(key)
        if service is None:
            if len(self.services) == MAX_SERVICES:
                self._forget_the_quietest()
            service = self.services[key] = SeenService(protocol, server, port)
        if is_answer:
            service.answered += 1
        else:
            service.asked += 1
        if len(service.clients) < MAX_CLIENTS:
            service.clients.add(packet.destination if is_answer else packet.source)

    def _forget_the_quietest(self) -> None:
        """Scans and reflected floods name countless hosts, but only a server is both asked and answering."""
        ranked = sorted(self.services.items(), key=lambda item: _standing(item[1]), reverse=True)
        self.services = dict(ranked[: MAX_SERVICES // 2])


def _standing(service: SeenService) -> tuple[int, int]:
    return int(min(service.asked, service.answered)), int(service.asked + service.answered)


class Found(NamedTuple):
    servers: list[IPNetwork]
    name_servers: set[Address]
    dns_ports: list[int]
    tcp_ports: list[int]
    others: list[IPNetwork]  # they answered too, but do not seem to be ours
    from_a_client: bool  # the capture seems to have been taken on a client's side


def choose(discovery: Discovery, targets: list[IPNetwork], rules: Rules) -> Found:
    """If the rules list servers, those are the ones. `targets` are where replay saw traffic converge."""
    inside = AddressSet(targets)
    # A reflector answers what nobody here asked.
    seen = [
        each for each in discovery.services.values() if each.asked or not _all_within(each.clients, inside)
    ]
    serving = _serving(seen, UDP, (rules.dns or DnsRules()).ports)
    serving += _serving(seen, TCP, (rules.tcp or TcpRules()).ports)
    serving += [each for each in _serving(seen, OTHER_UDP, ()) if len(each.clients) >= FEW_CLIENTS]
    if rules.gateway.servers:
        listed = AddressSet(rules.gateway.servers)
        ours = [each for each in serving if _all_within({each.address}, listed)]
    else:
        ours = _not_upstream(serving) or serving
    addresses = {each.address for each in ours}
    others = {each.address for each in serving} - addresses
    # A victim is ours even if it answered nothing.
    victims = [] if rules.gateway.servers else [each for each in targets if address_of(each[0]) not in others]
    clients = {client for each in ours for client in each.clients}
    return Found(
        servers=_networks(addresses, victims),
        name_servers={each.address for each in ours if each.protocol == UDP},
        dns_ports=sorted(_ports(ours, UDP)[:MAX_DNS_PORTS]),
        tcp_ports=sorted(_ports(ours, TCP)),
        others=_networks(others, []),
        from_a_client=len(clients) < min(len(addresses), MAX_CLIENTS) and not rules.gateway.servers,
    )


def _all_within(addresses: set[Address], networks: AddressSet) -> bool:
    return all(networks.holds(address, 4 if is_ipv4(address) else 6) for address in addresses)


def _serving(seen: list[SeenService], protocol: int, usual_ports: tuple[int, ...]) -> list[SeenService]:
    unicast = [each for each in seen if each.protocol == protocol and each.port and _is_unicast(each.address)]
    answering = [
        each
        for each in unicast
        if each.asked and each.answered >= (FEW_CONNECTIONS if each.port >= EPHEMERAL_PORT else 1)
    ]
    if answering:
        return answering
    # Only one direction was captured, and then only the port says who is a server.
    usual = set(usual_ports)
    return [each for each in unicast if each.port in usual]


def _is_unicast(address: Address) -> bool:
    ip = ip_of(address)
    return not (ip.is_multicast or ip.is_unspecified or ip == ipaddress.IPv4Address("255.255.255.255"))


def _not_upstream(serving: list[SeenService]) -> list[SeenService]:
    """Without the hosts that only our own hosts talk to, such as those that a resolver asks."""
    clients_of: dict[Address, set[Address]] = {}
    for service in serving:
        clients_of.setdefault(service.address, set()).update(service.clients)
    sole = Counter(next(iter(clients)) for clients in clients_of.values() if len(clients) == 1)
    inside = set(clients_of) | {client for client, servers in sole.items() if servers >= MANY_SERVERS}
    return [service for service in serving if not clients_of[service.address] <= inside]


def _ports(services: list[SeenService], protocol: int) -> list[int]:
    """The busiest first."""
    use: Counter[int] = Counter()
    for service in services:
        if service.protocol == protocol:
            use[service.port] += service.answered or service.asked
    return [port for port, _ in use.most_common()]


def _networks(addresses: set[Address], more: list[IPNetwork]) -> list[IPNetwork]:
    """The addresses themselves, or the networks around them if they are too many to list."""
    covered = AddressSet(more)
    hosts = [ip_of(address) for address in addresses if not _all_within({address}, covered)]
    lengths = {4: 32, 6: 128} if len(hosts) <= MAX_NETWORKS else {4: 24, 6: 64}
    networks = {ipaddress.ip_network((host, lengths[host.version]), strict=False) for host in hosts}
    return sorted({*networks, *more}, key=lambda network: (network.version, int(network.network_address)))
