"""Finds recursive resolvers, whose clients repeat themselves far more than an authoritative server's do.

Clients at private addresses are the operator's own, and are exempted. Any other address could be the victim
of a reflection, so there the limits are fitted instead, and a busy client is not taken for an attack.
"""

from ipaddress import ip_network
from typing import Final, NamedTuple, final

from mypy_extensions import i64

from inline.capture.frame import Frame
from inline.engine.address_set import AddressSet
from inline.engine.outcome import Outcome
from inline.replay.judge import Observer
from inline.rules import Rules
from inline.rules.values import IPNetwork
from inline.tune.survey import Prefixes
from inline.wire.address import Address, address_text, ip_of, is_ipv4, prefix_text
from inline.wire.fast import FastReader
from inline.wire.packet import NODATA, RESPONSE, Packet

MAX_PAIRS: Final = 16_384
MAX_EXEMPT: Final = 64  # prefixes; more are written as the ranges that hold them
SMALL_ANSWER: Final = 512  # bytes; a reflection asks for more
PRIVATE: Final = [
    ip_network(each)
    for each in ("10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")
]


class Recursion(NamedTuple):
    resolvers: list[str]
    exempt: list[IPNetwork]
    fitted: set[Address]  # the other clients' prefixes


@final
class _Answers:
    def __init__(self) -> None:
        self.all: i64 = 0
        self.lookups: i64 = 0  # recursive, small, and for a name that exists


@final
class RecursionFinder(Observer):
    def __init__(self, rules: Rules) -> None:
        self._prefixes = Prefixes(rules, "dns")
        self._reader = FastReader()
        self._answers: dict[tuple[Address, Address], _Answers] = {}  # by server and client's prefix

    def judged(self, frame: Frame, packet: Packet, outcome: Outcome) -> None:
        self._reader.read_dns(packet)
        message = packet.dns
        if not (message.is_response and message.recursive):
            return
        pair = packet.source, self._prefixes.of(packet.destination)
        answers = self._answers.get(pair)
        if answers is None:
            if len(self._answers) == MAX_PAIRS:
                busiest = sorted(self._answers.items(), key=lambda item: -item[1].all)
                self._answers = dict(busiest[: MAX_PAIRS // 2])
            answers = self._answers[pair] = _Answers()
        answers.all += 1
        if packet.payload_size <= SMALL_ANSWER and (
            message.category == RESPONSE or message.category == NODATA
        ):
            answers.lookups += 1

    def among(self, servers: list[IPNetwork]) -> Recursion:
        ours = AddressSet(servers)
        pairs = [
            (server, client)
            for (server, client), answers in self._answers.items()
            if 2 * answers.lookups > answers.all and ours.holds(server, 4 if is_ipv4(server) else 6)
        ]
        clients = {client for _, client in pairs}
        ranges = {client: each for client in clients for each in PRIVATE if ip_of(client) in each}
        exempt = set(ranges.values())
        if len(ranges) <= MAX_EXEMPT:
            exempt = {ip_network(prefix_text(client, self._prefixes.length(client))) for client in ranges}
        resolvers = sorted({address_text(server) for server, _ in pairs})
        return Recursion(resolvers, sorted(exempt, key=str), clients.difference(ranges))
