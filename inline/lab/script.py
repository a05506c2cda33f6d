"""A capture made fit to send: the packets that cross a gateway, each with the lab's addresses."""

from collections import Counter
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple

import tomli
import tomlkit

from inline.capture.frame import DATAGRAM, Frame
from inline.capture.merge import Captures
from inline.capture.pipeline import Traffic
from inline.engine.address_set import AddressSet
from inline.errors import BadInputError
from inline.lab import plan
from inline.lab.link import addresses
from inline.lab.mapping import AddressMap
from inline.lab.stamp import datagram
from inline.rules import parse_rules
from inline.rules.dns import DnsRules
from inline.rules.tcp import TcpRules
from inline.units import SECOND
from inline.wire.address import address_of
from inline.wire.fast import FastReader
from inline.wire.packet import ACK, SYN, TCP, UDP, Packet

MAX_FRAMES = 1_000_000
MAX_MIB = 512
MTU = 65_535

# Other protocols stay behind because they can quote the original addresses, as ICMP does.
NOT_TCP_OR_UDP = "not TCP or UDP, or a duplicate"
NOT_CROSSING = "not to or from a server"
TOO_LARGE = "too large for a link"


class Scheduled(NamedTuple):
    frame: int
    time: int  # nanoseconds on the capture's clock
    from_server: bool
    data: bytes


class Script:
    def __init__(self, rules_text: str) -> None:
        self._rules_text = rules_text
        self._rules = rules = parse_rules(rules_text)
        self._servers = AddressSet(rules.gateway.servers)
        self._ports = {UDP: set((rules.dns or DnsRules()).ports), TCP: set((rules.tcp or TcpRules()).ports)}
        self._reader, self._packet = FastReader(), Packet()
        self._bytes = self._padded = 0
        self.map = AddressMap(rules)
        self.packets: list[Scheduled] = []
        self.frames = 0
        self.leaders: dict[int, int] = {}  # for a fragment, the frame that stands for its datagram
        self.left_out: Counter[str] = Counter()
        self.warnings: list[str] = []

    def read(self, paths: Sequence[Path], seconds: int) -> None:
        captures = Captures(paths)
        try:
            for frame in (frame for _, ready in Traffic(captures).rounds() for frame in ready):
                if limit := self._limit_reached(frame, seconds):
                    self.warnings.append(f"only the first {self.frames:,} frames are replayed: {limit}")
                    break
                self._add_frame(frame)
        finally:
            captures.close()
        self.warnings += captures.warnings
        if self._padded:
            self.warnings.append(
                f"the snap length cut {self._padded:,} packets short; they are filled with zeros,"
                " which can change their verdicts"
            )

    @property
    def seconds(self) -> float:
        return (self.packets[-1].time - self.packets[0].time) / SECOND

    def require_packets(self) -> None:
        if not self.packets:
            where = "gateway.servers" if self._servers.ranges else "a port that the rules list"
            raise BadInputError(f"none of the {self.frames:,} frames is TCP or UDP to or from {where}")

    def lab_rules(self) -> str:
        """The rules for packets, in the lab's addresses. Nothing is kept that names a file or a broker."""
        given = tomli.loads(self._rules_text)
        kept: dict[str, Any] = {name: given[name] for name in ("dns", "tcp", "gateway") if name in given}
        kept.setdefault("gateway", {})["servers"] = list(plan.SERVER_RANGES)
        decisions = self._rules.decisions
        kept["decisions"] = {
            "report_only": self._rules.only_reports(decisions),
            "allow": self._mapped_members(AddressSet(decisions.allow)),
            "block": self._mapped_members(AddressSet(decisions.block)),
        }
        return tomlkit.dumps({"report_only": self._rules.report_only, "evidence": {"packets": 0}, **kept})

    def _mapped_members(self, listed: AddressSet) -> list[str]:
        return [
            str(ip_address(mapped))
            for original, mapped in (*self.map.clients.items(), *self.map.servers.items())
            if listed.ranges and listed.holds(address_of(original), 4 if len(original) == 4 else 6)
        ]

    def _limit_reached(self, frame: Frame, seconds: int) -> str:
        if self.packets and frame.now - self.packets[0].time > seconds * SECOND:
            return f"the rest come after --seconds {seconds}"
        if self.frames >= MAX_FRAMES or self._bytes >> 20 >= MAX_MIB:
            return f"the lab's limit is {MAX_FRAMES:,} frames or {MAX_MIB} MiB"
        return ""

    def _add_frame(self, frame: Frame) -> None:
        if frame.kind == DATAGRAM:
            self.add(frame.number, frame.now, frame.ip())
            return
        self.frames += 1
        if frame.leader is None:
            self.left_out[NOT_TCP_OR_UDP] += 1
        else:
            self.leaders[frame.number] = frame.leader.number

    def add(self, frame: int, time: int, data: bytes) -> None:
        self.frames += 1
        packet = self._packet
        self._reader.read(packet, data, 0, len(data))
        if packet.protocol not in (TCP, UDP):
            self.left_out[NOT_TCP_OR_UDP] += 1
        elif (from_server := self._is_from_server(packet)) is None:
            self.left_out[NOT_CROSSING] += 1
        elif packet.size > MTU:
            self.left_out[TOO_LARGE] += 1
        else:
            self.packets.append(Scheduled(frame, time, from_server, self._rewritten(packet, from_server)))
            self._bytes += packet.size

    def _is_from_server(self, packet: Packet) -> bool | None:
        """None if neither end is a server."""
        ports = self._ports[packet.protocol]
        source, destination = packet.source_port in ports, packet.destination_port in ports
        if self._servers.ranges:
            inside = [self._servers.holds(end, packet.version) for end in (packet.source, packet.destination)]
            if not all(inside):
                source, destination = inside
        if source != destination:
            return source
        if not source:
            return None
        if packet.protocol == TCP:
            return packet.flags & (SYN | ACK) == SYN | ACK
        self._reader.read_dns(packet)
        return packet.dns.is_response

    def _rewritten(self, packet: Packet, from_server: bool) -> bytes:
        source, destination = addresses(packet.data)
        if from_server:
            ends = self.map.server(source), self.map.client(destination)
        else:
            ends = self.map.client(source), self.map.server(destination)
        segment = bytearray(packet.data[packet.transport_at : packet.size])
        if missing := packet.size - packet.transport_at - len(segment):
            segment += bytes(missing)
            self._padded += packet.protocol == UDP  # No verdict depends on TCP's payload.
        # The tag tells a flood's identical packets apart when they arrive.
        return datagram(*ends, packet.protocol, segment, tag=len(self.packets) % 0xFFFF + 1)
