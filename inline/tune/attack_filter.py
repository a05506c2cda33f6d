"""Parts the packets of suspected attacks from the rest, and counts what rules do to each part."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.capture.frame import Frame
from inline.engine.engine import Engine
from inline.engine.guard import TO_SERVER
from inline.engine.outcome import ACCEPT, BLOCKED, Outcome
from inline.engine.ports import ports_of
from inline.engine.ttl_set import TtlSet
from inline.replay.judge import Observer
from inline.replay.unsolicited import Loads, Unsolicited
from inline.rules import Rules
from inline.tune.limits import ERRORS, LARGE_ANSWERS
from inline.tune.survey import LARGE_BYTES, SYNS, Prefixes
from inline.tune.suspects import Suspect
from inline.units import SECOND
from inline.wire.address import Address, prefix_of, same
from inline.wire.fast import FastReader
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import ACK, ERROR, NXDOMAIN, RST, SYN, TCP, UDP, Packet

STOPPED_QUERIES: Final = 1 << 16
ANSWER_NS: Final = 5 * SECOND


@final
class AttackFilter:
    def __init__(self, suspects: list[Suspect], rules: Rules) -> None:
        self.is_empty = not suspects
        self._dns_prefixes = Prefixes(rules, "dns")
        self._tcp_prefixes = Prefixes(rules, "tcp")
        self._dns_ports = ports_of(rules.dns.ports if rules.dns else ())
        self._reader = FastReader()
        self._packet = Packet()
        self._waiting = sorted(suspects, key=lambda suspect: -suspect.first)
        self._second: i64 = -1
        self._current: list[Suspect] = []
        self._dns_clients: set[Address] = set()
        self._tcp_clients: set[Address] = set()
        self._spread: list[Suspect] = []
        self._floods: list[Suspect] = []
        self._loads = Loads(rules)
        has_floods = any(suspect.limit.scope == "target" for suspect in suspects)
        self._unsolicited = Unsolicited(rules) if has_floods else None

    def ordinary(self, frames: list[Frame]) -> list[Frame]:
        return frames if self.is_empty else [frame for frame in frames if not self._catches(frame)]

    def holds(self, packet: Packet, now: i64) -> bool:
        """Whether the packet is part of an attack. `now` never goes back."""
        if now // SECOND != self._second:
            self._advance(now // SECOND)
        is_unsolicited = self._unsolicited is not None and self._unsolicited.holds(packet, now)
        if not self._current:
            return False
        for flood in self._floods:
            if self._is_part_of(flood, packet, is_unsolicited):
                return True
        if packet.protocol == UDP:
            if not (
                self._dns_ports.holds(packet.source_port) or self._dns_ports.holds(packet.destination_port)
            ):
                return False
            self._reader.read_dns(packet)
            client = packet.destination if packet.dns.is_response else packet.source
            if self._dns_prefixes.of(client) in self._dns_clients:
                return True
        elif packet.protocol == TCP:
            for end in (packet.source, packet.destination):
                if self._tcp_prefixes.of(end) in self._tcp_clients:
                    return True
        return any(_shows_symptom(packet, suspect) for suspect in self._spread)

    def _is_part_of(self, flood: Suspect, packet: Packet, is_unsolicited: bool) -> bool:
        """Honest SYNs cannot be told from a flood's, and a connection makes no sense without its SYN."""
        if flood.subject == SYNS and packet.protocol == TCP:
            return self._is_at(flood, packet.destination) or self._is_at(flood, packet.source)
        is_syn = packet.flags & (SYN | ACK | RST) == SYN
        return is_unsolicited and not is_syn and self._is_at(flood, packet.destination)

    def _is_at(self, flood: Suspect, address: Address) -> bool:
        return same(flood.who, address) or same(
            flood.who, prefix_of(address, self._loads.network_length(address))
        )

    def _catches(self, frame: Frame) -> bool:
        if not frame.is_judged():
            return False
        self._reader.read(self._packet, frame.ip_data, frame.ip_start, frame.ip_end)
        return self.holds(self._packet, frame.now)

    def _advance(self, second: i64) -> None:
        self._second = second
        while self._waiting and self._waiting[-1].first <= second:
            self._current.append(self._waiting.pop())
        self._current = [suspect for suspect in self._current if suspect.last >= second]
        named = [suspect for suspect in self._current if not suspect.is_spread]
        self._dns_clients = {suspect.who for suspect in named if suspect.limit.table == "dns"}
        self._tcp_clients = {suspect.who for suspect in named if suspect.limit.table == "tcp"}
        self._spread = [suspect for suspect in self._current if suspect.is_spread]
        self._floods = [suspect for suspect in self._current if suspect.limit.scope == "target"]


def _shows_symptom(packet: Packet, suspect: Suspect) -> bool:
    """A flood from everywhere has no address to tell it by, so honest packets that look like it go too."""
    if suspect.limit.table == "tcp":
        port = int.from_bytes(suspect.subject, "big")
        return packet.protocol == TCP and (packet.source_port == port or packet.destination_port == port)
    message = packet.dns
    if packet.protocol != UDP:
        return False
    if not message.is_response:
        return message.name.endswith(suspect.subject)
    if suspect.limit is LARGE_ANSWERS:
        return packet.size >= LARGE_BYTES
    if suspect.limit is ERRORS:
        return message.category == ERROR
    return message.category == NXDOMAIN and message.owner == suspect.subject and len(suspect.subject) > 0


@final
class Score:
    def __init__(self) -> None:
        self.seen = 0
        self.stopped = 0

    def count(self, is_stopped: bool) -> None:
        self.seen += 1
        if is_stopped:
            self.stopped += 1


@final
class Trial(Observer):
    """How much of an attack some rules stop. With an empty filter, everything counts as the attack."""

    def __init__(self, attack: AttackFilter, rules: Rules) -> None:
        self.responses = Score()
        self.queries = Score()
        self.syns = Score()
        self.unsolicited = Score()  # apart from SYNs
        self.others = Score()  # packets that are no part of it
        self._attack = attack
        self._engine: Engine | None = None
        self._unsolicited = Unsolicited(rules)
        self._dns_ports = ports_of(rules.dns.ports if rules.dns else ())
        self._tcp_ports = ports_of(rules.tcp.ports if rules.tcp else ())
        self._stopped_queries = TtlSet("stopped_queries", STOPPED_QUERIES, ANSWER_NS)

    def start(self, engine: Engine) -> None:
        self._engine = engine

    def judged(self, frame: Frame, packet: Packet, outcome: Outcome) -> None:
        engine = self._engine
        assert engine is not None
        direction = engine.context.direction(
            packet, self._tcp_ports if packet.protocol == TCP else self._dns_ports
        )
        is_attack = self._attack.is_empty or self._attack.holds(packet, frame.now)
        is_unsolicited = self._unsolicited.holds(packet, frame.now)
        if not direction and not is_unsolicited:
            return
        is_stopped = outcome.verdict != ACCEPT
        if not is_attack:
            self.others.count(is_stopped and outcome is not BLOCKED.dropped)
        elif is_unsolicited and packet.flags & (SYN | ACK | RST) != SYN:
            self.unsolicited.count(is_stopped)
        elif packet.protocol == TCP:
            if (direction == TO_SERVER or is_unsolicited) and packet.flags & SYN:
                self.syns.count(is_stopped)
        elif packet.dns.is_response:
            # The recording has the answer to a query that the server would never have seen.
            asked = _query_key(packet.destination, packet.destination_port, packet.dns.id)
            self.responses.count(is_stopped or self._stopped_queries.holds(asked, frame.now))
        else:
            self.queries.count(is_stopped)
            if is_stopped:
                self._stopped_queries.add(
                    _query_key(packet.source, packet.source_port, packet.dns.id), frame.now
                )

    def delayed(self, packet: Packet, syns: i64) -> None:
        """The client was real, so its SYNs were no part of the attack."""
        real = min(int(syns), self.syns.stopped)
        self.syns.seen -= real
        self.syns.stopped -= real


def _query_key(client: Address, port: i64, identifier: i64) -> u64:
    return mix(mix_address(0, client), u64(port << 16 | identifier))
