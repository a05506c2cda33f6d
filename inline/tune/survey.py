"""Measures a capture with the engine's own accounts, so that a peak means what a limit means."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.capture.frame import Frame
from inline.engine.engine import Engine
from inline.engine.guard import TO_SERVER
from inline.engine.hosts import Hosts
from inline.engine.journal import Meter
from inline.engine.outcome import Outcome, Reason
from inline.engine.ports import ports_of
from inline.engine.ttl_set import TtlSet
from inline.replay.judge import Observer
from inline.replay.unsolicited import Loads, Unsolicited
from inline.rules import Rules
from inline.tune.limits import (
    ERRORS,
    HOST_PACKETS,
    LARGE_ANSWERS,
    MEGABITS,
    NETWORK_PACKETS,
    UNANSWERED,
    UNFINISHED,
    Place,
    places,
    with_values,
)
from inline.tune.peaks import Peaks
from inline.units import SECOND
from inline.wire.address import Address, full_length, is_ipv4, prefix_of
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import ACK, ERROR, RST, SYN, TCP, UDP, Packet

# Each limit is set beyond reach, and to a value of its own, which tells its charges from the others'.
BEYOND_REACH: Final = 2_000_000_000
LARGE_BYTES: Final = 1000
HANDSHAKES: Final = 1 << 16
HANDSHAKE_NS: Final = 10 * SECOND
SYNS: Final = b"SYNs"  # the subject of a rate of unsolicited packets, if a SYN reached its peak


@final
class Prefixes:
    """Groups clients as a table does."""

    def __init__(self, rules: Rules, table: str) -> None:
        self._nat64 = rules.gateway.nat64()
        self._ipv4: i64 = getattr(getattr(rules, table), "ipv4_prefix_length", 24)
        self._ipv6: i64 = getattr(getattr(rules, table), "ipv6_prefix_length", 56)

    def length(self, client: Address) -> i64:
        return self._ipv4 if is_ipv4(client) else self._ipv6

    def of(self, address: Address) -> Address:
        client = self._nat64.client(address)
        return prefix_of(client, self.length(client))


@final
class _Meter(Meter):
    def __init__(self, rates: list[Peaks], rules: Rules) -> None:
        self._rates = rates
        self._is_service = [peaks.place.limit.scope == "service" for peaks in rates]
        self._prefixes = [Prefixes(rules, peaks.place.limit.table) for peaks in rates]

    def measure(
        self, reason: Reason, account: u64, client: Address, subject: bytes, rate: i64, limit: i64, now: i64
    ) -> None:
        index = limit - BEYOND_REACH
        if 0 <= index < len(self._rates):
            who = client if self._is_service[index] else self._prefixes[index].of(client)
            self._rates[index].note(who, subject, rate, now)


@final
class _FloodRates:
    def __init__(self, rules: Rules, fitted: list[Peaks]) -> None:
        by_place = {peaks.place: peaks for peaks in fitted}
        self._hosts = Hosts(rules)
        # By host, and the last is for all others. What a host has switched off is measured for nobody.
        self._peaks: list[list[Peaks]] = []
        limits = [HOST_PACKETS, NETWORK_PACKETS, MEGABITS]
        for host in range(len(rules.host)):
            own = [Place(limit, None, host) for limit in limits]
            own = [Place(each.limit) if each.written(rules) is None else each for each in own]
            self._peaks.append([by_place.get(each) or Peaks(each) for each in own])
        self._peaks.append([by_place[Place(limit)] for limit in limits])
        self._unsolicited = Unsolicited(rules)
        self._loads = Loads(rules)

    def count(self, packet: Packet, now: i64) -> bool:
        """Whether it was unsolicited."""
        if not self._unsolicited.holds(packet, now):
            return False
        load, host = self._loads.add(packet, now), packet.destination
        length = self._loads.network_length(host)
        network = prefix_of(host, length)
        at_host, at_network, megabits = self._peaks[self._hosts.index_of(host)]
        subject = SYNS if packet.flags & (SYN | ACK | RST) == SYN else b""
        at_host.note(host, subject, load.packets, now)
        if length < full_length(host):
            at_network.note(network, subject, load.network_packets, now)
        megabits.note(network, subject, load.megabits, now)
        return True


@final
class Survey(Observer):
    """Replay with `rules`, which limit nothing, and then read the peaks."""

    def __init__(self, rules: Rules) -> None:
        self.fitted = [Peaks(place) for place in places(rules)]
        self.rules = with_values(
            rules, {peaks.place: BEYOND_REACH + index for index, peaks in enumerate(self.fitted)}
        ).but(floods=None)
        self._floods = _FloodRates(rules, self.fitted) if rules.floods else None
        self._large = Peaks(Place(LARGE_ANSWERS))
        self._errors = Peaks(Place(ERRORS))
        self._unanswered = Peaks(Place(UNANSWERED))
        self._unfinished = Peaks(Place(UNFINISHED))
        # A flood that raises several is named after the first, and those of `[floods]` say the least.
        self.rates = [*self.fitted, self._large, self._errors, self._unanswered, self._unfinished]
        self.rates.sort(key=lambda peaks: peaks.place.limit.table == "floods")
        self.engine: Engine | None = None
        self.queries = 0
        self.responses = 0
        self.connections = 0  # attempts, finished or not
        self.finished = 0
        self.inbound = 0  # packets to the servers
        self.seconds = 0  # in which a protected service had any traffic
        self._dns_ports = ports_of(rules.dns.ports if rules.dns else ())
        self._tcp_ports = ports_of(rules.tcp.ports if rules.tcp else ())
        self._handshakes = TtlSet("handshakes", HANDSHAKES, HANDSHAKE_NS)
        self._second: i64 = -1
        self._large_now: i64 = 0
        self._errors_now: i64 = 0
        self._unanswered_now: i64 = 0
        self._unfinished_now: dict[int, int] = {}  # by port

    def start(self, engine: Engine) -> None:
        self.engine = engine
        engine.journal.meter = _Meter(self.fitted, self.rules)

    def judged(self, frame: Frame, packet: Packet, outcome: Outcome) -> None:
        engine = self.engine
        assert engine is not None
        ports = self._tcp_ports if packet.protocol == TCP else self._dns_ports
        direction = engine.context.direction(packet, ports)
        floods = self._floods
        if engine.context.protects(packet.destination, packet.version):
            self.inbound += 1
        if not (floods is not None and floods.count(packet, frame.now)) and not direction:
            return
        if frame.now // SECOND != self._second:
            self.end_second()
            self._second = frame.now // SECOND
            self.seconds += 1
        if packet.protocol == TCP and direction == TO_SERVER:
            self._count_segment(packet, frame.now)
        elif packet.protocol == UDP and direction:
            self._count_message(packet, frame.now)

    def end_second(self) -> None:
        for port, count in self._unfinished_now.items():
            if count > 0:
                self._unfinished.note((0, 0), port.to_bytes(2, "big"), count, self._second * SECOND)
        if self._unanswered_now > 0:
            self._unanswered.note((0, 0), b"", self._unanswered_now, self._second * SECOND)
        self._large_now = self._errors_now = self._unanswered_now = 0
        self._unfinished_now = {}

    def _count_message(self, packet: Packet, now: i64) -> None:
        if not packet.dns.is_response:
            self.queries += 1
            self._unanswered_now += 1
            return
        self._unanswered_now -= 1
        self.responses += 1
        if packet.dns.category == ERROR:
            self._errors_now += 1
            self._errors.note((0, 0), b"", self._errors_now, now)
        elif packet.size >= LARGE_BYTES:
            self._large_now += 1
            self._large.note((0, 0), b"", self._large_now, now)

    def _count_segment(self, packet: Packet, now: i64) -> None:
        port = int(packet.destination_port)
        key = mix(mix_address(0, packet.source), u64(packet.source_port << 16 | packet.destination_port))
        if packet.flags & SYN:
            self._handshakes.add(key, now)
            self.connections += 1
            self._unfinished_now[port] = self._unfinished_now.get(port, 0) + 1
        elif packet.flags & (ACK | RST) == ACK and self._handshakes.holds(key, now):
            self._handshakes.forget(key)
            self.finished += 1
            self._unfinished_now[port] = self._unfinished_now.get(port, 0) - 1
