"""Which hosts and ports in a capture are the servers."""

import ipaddress
from collections import Counter
from typing import Final, NamedTuple, final

from mypy_extensions import i64, u64

from inline.capture.frame import Frame
from inline.engine.address_set import AddressSet
from inline.engine.outcome import Outcome
from inline.replay.judge import Observer
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.rules.tcp import TcpRules
from inline.rules.values import IPNetwork
from inline.wire.address import Address, ip_of, is_ipv4
from inline.wire.fast import FastReader
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import ACK, RST, SYN, TCP, UDP, Packet

MAX_SERVICES: Final = 8192
MAX_CLIENTS: Final = 16  # remembered for each service
MAX_NETWORKS: Final = 64
MAX_PORTS: Final = 15
INTERNET_CLASS: Final = 1
# NetBIOS and LLMNR look like DNS on the wire.
LOOKALIKE_PORTS: Final = (137, 5355)
# A port this high that takes few connections was opened for one transfer, as FTP does.
EPHEMERAL_PORT: Final = 32768
FEW_CONNECTIONS: Final = 10
# A host that is the only client of this many servers is a resolver or a browser on our own side.
MANY_SERVERS: Final = 4


@final
class Service:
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
        self.services: dict[int, Service] = {}
        self._dns_ports = frozenset(dns_ports)
        self._reader = FastReader()

    def judged(self, frame: Frame, packet: Packet, outcome: Outcome) -> None:
        if packet.protocol == TCP and packet.flags & (SYN | RST) == SYN:
            self._count(packet, packet.flags & ACK != 0)
        elif packet.protocol == UDP and self._is_dns(packet):
            self._count(packet, packet.dns.is_response)

    def _is_dns(self, packet: Packet) -> bool:
        self._reader.read_dns(packet)
        message = packet.dns
        port = packet.source_port if message.is_response else packet.destination_port
        if port in self._dns_ports:
            return message.has_header
        is_plain = message.questions == 1 and message.qclass == INTERNET_CLASS and message.opcode == 0
        return is_plain and not message.malformed and port not in LOOKALIKE_PORTS

    def _count(self, packet: Packet, is_answer: bool) -> None:
        server = packet.source if is_answer else packet.destination
        port = packet.source_port if is_answer else packet.destination_port
        key = int(mix(mix_address(0, server), u64(packet.protocol << 16 | port)) >> 2)
        service = self.services.get(key)
        if service is None:
            if len(self.services) == MAX_SERVICES:
                self._forget_the_quietest()
            service = self.services[key] = Service(packet.protocol, server, port)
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


def _standing(service: Service) -> tuple[int, int]:
    return int(min(service.asked, service.answered)), int(service.asked + service.answered)


class Found(NamedTuple):
    servers: list[IPNetwork]
    dns_ports: list[int]
    tcp_ports: list[int]
    others: list[IPNetwork]  # they answered too, but do not seem to be ours
    from_a_client: bool  # the capture seems to have been taken on a client's side


def choose(discovery: Discovery, rules: Rules) -> Found:
    """If the rules list servers, those are the ones."""
    seen = list(discovery.services.values())
    serving = _serving(seen, UDP, (rules.dns or DnsRules()).ports)
    serving += _serving(seen, TCP, (rules.tcp or TcpRules()).ports)
    if rules.gateway.servers:
        listed = AddressSet(rules.gateway.servers)
        ours = [each for each in serving if listed.holds(each.address, 4 if is_ipv4(each.address) else 6)]
    else:
        ours = _not_upstream(serving) or serving
    addresses = {each.address for each in ours}
    clients = {client for each in ours for client in each.clients}
    return Found(
        servers=_networks(addresses),
        dns_ports=_ports(ours, UDP),
        tcp_ports=_ports(ours, TCP),
        others=_networks({each.address for each in serving} - addresses),
        from_a_client=len(clients) < min(len(addresses), MAX_CLIENTS) and not rules.gateway.servers,
    )


def _serving(seen: list[Service], protocol: int, usual_ports: tuple[int, ...]) -> list[Service]:
    unicast = [each for each in seen if each.protocol == protocol and each.port and _is_unicast(each.address)]
    answering = [
        each
        for each in unicast
        if each.asked and each.answered >= (FEW_CONNECTIONS if each.port >= EPHEMERAL_PORT else 1)
    ]
    if answering:
        return answering
    # Only one direction was captured, and then only the port says who is a server.
    return [each for each in unicast if each.port in usual_ports]


def _is_unicast(address: Address) -> bool:
    ip = ip_of(address)
    return not (ip.is_multicast or ip.is_unspecified or ip == ipaddress.IPv4Address("255.255.255.255"))


def _not_upstream(serving: list[Service]) -> list[Service]:
    """Without the hosts that only our own hosts talk to, such as those that a resolver asks."""
    clients_of: dict[Address, set[Address]] = {}
    for service in serving:
        clients_of.setdefault(service.address, set()).update(service.clients)
    sole = Counter(next(iter(clients)) for clients in clients_of.values() if len(clients) == 1)
    inside = set(clients_of) | {client for client, servers in sole.items() if servers >= MANY_SERVERS}
    return [service for service in serving if not clients_of[service.address] <= inside]


def _ports(services: list[Service], protocol: int) -> list[int]:
    use: Counter[int] = Counter()
    for service in services:
        if service.protocol == protocol:
            use[service.port] += service.answered or service.asked
    return sorted(port for port, _ in use.most_common(MAX_PORTS))


def _networks(addresses: set[Address]) -> list[IPNetwork]:
    """The addresses themselves, or the networks around them if they are too many to list."""
    hosts = [ip_of(address) for address in addresses]
    lengths = {4: 32, 6: 128} if len(hosts) <= MAX_NETWORKS else {4: 24, 6: 64}
    networks = {ipaddress.ip_network((host, lengths[host.version]), strict=False) for host in hosts}
    return sorted(networks, key=lambda network: (network.version, int(network.network_address)))
