"""Collects what the page shows while a replay runs, in bounded memory."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.capture.frame import Frame
from inline.engine.address_set import AddressSet
from inline.engine.dns.reasons import SAME_ANSWER_RATE
from inline.engine.engine import Engine
from inline.engine.floods.policy import MEGABITS_KEY, NETWORK_KEY, PACKETS_KEY
from inline.engine.guard import FROM_SERVER, TO_SERVER
from inline.engine.journal import Meter
from inline.engine.outcome import ACCEPT, SLIP, Outcome, Reason
from inline.engine.ports import ports_of
from inline.engine.table import column
from inline.replay.judge import Observer
from inline.replay.report.series import Series
from inline.replay.unsolicited import Loads, Unsolicited
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.rules.tcp import TcpRules
from inline.rules.values import IPNetwork
from inline.units import MILLISECOND, SECOND
from inline.wire.address import Address, is_ipv4, prefix_of
from inline.wire.hashing import mix, mix_address, mix_bytes
from inline.wire.packet import NXDOMAIN, TCP, UDP, Packet

# A packet's fate is its verdict, or this if only `report_only` let it pass.
REPORTED: Final = 3
FATES: Final = 4
MAX_ROWS: Final = 8192
MAX_RATES: Final = 48
# In place of a query type, for names that are counted together.
NO_SUCH_NAME: Final = -1
ONE_ANSWER: Final = -2


@final
class Talker:
    """A prefix and its length; a service, with its protocol and port; or a name and its type."""

    def __init__(self, address: Address, name: bytes, number: i64) -> None:
        self.address = address
        self.name = name
        self.number = number
        self.packets: i64 = 0
        self.size: i64 = 0
        self.fates = column(FATES)


@final
class Ranking:
    """The heaviest of any number of rows. The lighter half is forgotten whenever there are too many."""

    def __init__(self) -> None:
        self.is_exact = True
        self.packets: i64 = 0
        self._rows: dict[int, Talker] = {}

    def count(self, address: Address, name: bytes, number: i64, fate: i64, packets: i64, size: i64) -> None:
        self.packets += packets
        key = int(mix_bytes(mix(mix_address(0, address), u64(number + 2)), name) >> 2)
        row = self._rows.get(key)
        if row is None:
            if len(self._rows) == MAX_ROWS:
                self._rows = dict(sorted(self._rows.items(), key=_heaviest_first)[: MAX_ROWS // 2])
                self.is_exact = False
            row = self._rows[key] = Talker(address, name, number)
        row.packets += packets
        row.size += size
        row.fates[fate] += packets

    def top(self, count: int) -> list[Talker]:
        return [row for _, row in sorted(self._rows.items(), key=_heaviest_first)[:count]]


def _heaviest_first(item: tuple[int, Talker]) -> int:
    return -item[1].packets


@final
class BusiestAccount:
    """The busiest account under one limit, second by second."""

    def __init__(self, rule: str, limit: i64) -> None:
        self.rule = rule
        self.limit = limit
        self.series = Series(1, SECOND, True)
        self.peak: i64 = 0
        self.client: Address = (0, 0)
        self.subject = b""


@final
class _AccountMeter(Meter):
    def __init__(self, rates: list[BusiestAccount]) -> None:
        self._rates = rates

    def measure(
        self, reason: Reason, account: u64, client: Address, subject: bytes, rate: i64, limit: i64, now: i64
    ) -> None:
        self.note(reason.rule, client, subject, rate, limit, now)

    def note(self, rule: str, client: Address, subject: bytes, rate: i64, limit: i64, now: i64) -> None:
        kept = self._rate_of(rule, limit)
        if kept is not None:
            kept.series.add(now, 0, rate)
            if rate > kept.peak:
                kept.peak, kept.client, kept.subject = rate, client, subject

    def _rate_of(self, rule: str, limit: i64) -> BusiestAccount | None:
        for rate in self._rates:
            if rate.limit == limit and rate.rule == rule:
                return rate
        if limit == 0 or len(self._rates) == MAX_RATES:
            return None
        self._rates.append(BusiestAccount(rule, limit))
        return self._rates[-1]


@final
class Recorder(Observer):
    def __init__(self, rules: Rules) -> None:
        self.fates = Series(FATES, 10 * MILLISECOND)
        self.rates: list[BusiestAccount] = []
        self.prefixes = Ranking()
        self.services = Ranking()
        self.answered = Ranking()
        self.asked = Ranking()
        self.cut_off: i64 = 0  # the bytes that slips took out of responses
        self.reported_size: i64 = 0
        # Even where a table is off, it is worth seeing who uses its usual ports.
        dns, tcp = rules.dns or DnsRules(), rules.tcp or TcpRules()
        self._dns_ports = ports_of(dns.ports)
        self._tcp_ports = ports_of(tcp.ports)
        self._ipv4_length: i64 = dns.ipv4_prefix_length
        self._ipv6_length: i64 = dns.ipv6_prefix_length
        self._engine: Engine | None = None
        self._meter = _AccountMeter(self.rates)
        self._rules = rules
        self._nat64 = rules.gateway.nat64()
        self._unsolicited = Unsolicited(rules) if rules.floods else None
        self._loads = Loads(rules)

    def start(self, engine: Engine) -> None:
        self._engine = engine
        engine.journal.meter = self._meter

    def found_servers(self, servers: list[IPNetwork]) -> None:
        if self._unsolicited is not None:
            self._unsolicited.context.servers = AddressSet(servers)

    def judged(self, frame: Frame, packet: Packet, outcome: Outcome) -> None:
        engine = self._engine
        assert engine is not None
        fate = REPORTED if outcome.verdict == ACCEPT and outcome.reason else outcome.verdict
        self.fates.add(frame.now, fate, frame.pieces)
        self._weigh(engine, frame, packet, fate)
        if self._unsolicited is not None and self._unsolicited.holds(packet, frame.now):
            self._measure_load(packet, frame.now)
            self._count_ends(frame, packet, TO_SERVER, fate)
            return
        ports = self._tcp_ports if packet.protocol == TCP else self._dns_ports
        direction = engine.context.direction(packet, ports)
        if direction and packet.protocol == UDP:
            engine.reader.read_dns(packet)
            self._count_name(frame, packet, outcome, fate)
            if packet.dns.is_response and ports.holds(packet.source_port):
                direction = FROM_SERVER  # some clients ask from port 53 too
        if direction or fate != ACCEPT:
            self._count_ends(frame, packet, direction, fate)

    def prefix_length(self, client: Address) -> i64:
        return self._ipv4_length if is_ipv4(client) else self._ipv6_length

    def network_length(self, server: Address) -> i64:
        return self._loads.network_length(server)

    def _weigh(self, engine: Engine, frame: Frame, packet: Packet, fate: i64) -> None:
        if fate == REPORTED:
            self.reported_size += frame.pieces_size
        elif fate == SLIP:
            self.cut_off += max(0, int(packet.size) - len(engine.slip()))

    def _measure_load(self, packet: Packet, now: i64) -> None:
        floods, host = self._rules.floods, packet.destination
        assert floods is not None
        load = self._loads.add(packet, now)
        self._meter.note(PACKETS_KEY, host, b"", load.packets, floods.packets_per_second, now)
        self._meter.note(NETWORK_KEY, host, b"", load.network_packets, floods.network_packets_per_second, now)
        self._meter.note(MEGABITS_KEY, host, b"", load.megabits, floods.megabits_per_second, now)

    def _count_ends(self, frame: Frame, packet: Packet, direction: i64, fate: i64) -> None:
        client, server, port = packet.source, packet.destination, packet.destination_port
        if direction == FROM_SERVER:
            client, server, port = server, client, packet.source_port
        client = self._nat64.client(client)
        length = self.prefix_length(client)
        self.prefixes.count(prefix_of(client, length), b"", length, fate, frame.pieces, frame.pieces_size)
        protocol = b"tcp" if packet.protocol == TCP else b"udp" if packet.protocol == UDP else b""
        self.services.count(server, protocol, port, fate, frame.pieces, frame.pieces_size)

    def _count_name(self, frame: Frame, packet: Packet, outcome: Outcome, fate: i64) -> None:
        message = packet.dns
        name, kind = message.name, message.qtype
        if len(name) == 0:
            return
        # A flood of random names would otherwise be the one thing that the list does not show.
        if message.is_response and message.category == NXDOMAIN and len(message.owner):
            name, kind = message.owner, NO_SUCH_NAME
        elif outcome.reason == SAME_ANSWER_RATE.name:
            name, kind = b"", ONE_ANSWER
        (self.answered if message.is_response else self.asked).count(
            (0, 0), name, kind, fate, frame.pieces, frame.pieces_size
        )
