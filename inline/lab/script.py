"""A capture made fit to send: the packets that cross a gateway, each with the lab's addresses."""

from collections import Counter
from collections.abc import Iterator, Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple

import tomli
import tomlkit

from inline.capture.fragments import piece_of
from inline.capture.frame import Frame
from inline.capture.merge import Captures
from inline.capture.pipeline import Pipeline
from inline.engine.address_set import AddressSet
from inline.engine.guards import GUARDS
from inline.errors import BadInputError
from inline.lab import plan
from inline.lab.link import addresses
from inline.lab.mapping import AddressMap
from inline.lab.rewrite import rewritten, rewritten_fragment
from inline.replay.servers import ServerFinder, choose_layer
from inline.rules import parse_rules
from inline.rules.dns import DnsRules
from inline.rules.tcp import TcpRules
from inline.rules.values import parse_network
from inline.units import SECOND
from inline.wire.address import address_of
from inline.wire.fast import FastReader
from inline.wire.packet import ACK, SYN, TCP, UDP, Packet

MAX_FRAMES = 1_000_000
MAX_MIB = 512
MTU = 65_535
MAX_FILTER_COPIES = 16

NOT_IP = "not IP, or a duplicate"
UNSAFE = "malformed, or ICMP that could hold an original address"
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
            for frame in self._frames_of(captures):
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
            raise BadInputError(f"none of the {self.frames:,} frames is to or from {where}")

    def lab_rules(self) -> str:
        """The rules for packets, in the lab's addresses. Nothing is kept that names a file or a broker."""
        given = tomli.loads(self._rules_text)
        kept: dict[str, Any] = {name: given[name] for name in (*GUARDS, "gateway") if name in given}
        kept["filter"] = [copy for table in given.get("filter", ()) for copy in self._mapped_filter(table)]
        kept.setdefault("gateway", {})["servers"] = list(plan.SERVER_RANGES)
        if "dns" in kept:  # the recorded response to an intercepted query would still be sent
            kept["dns"]["offload"] = False
        decisions = self._rules.decisions
        kept["decisions"] = {
            "report_only": self._rules.only_reports(decisions),
            "allow": self._mapped_members(AddressSet(decisions.allow)),
            "block": self._mapped_members(AddressSet(decisions.block)),
        }
        return tomlkit.dumps({"report_only": self._rules.report_only, "evidence": {"packets": 0}, **kept})

    def _mapped_filter(self, table: dict[str, Any]) -> list[dict[str, Any]]:
        """The members of a network are scattered in the lab, so each needs a copy of the filter."""
        copies = [table]
        for end in table.keys() & {"to", "from"}:
            network = parse_network(table[end])
            members = self._mapped_members(AddressSet([network])) if network.prefixlen else [table[end]]
            copies = [copy | {end: member} for copy in copies for member in members[: MAX_FILTER_COPIES + 1]]
        if len(copies) > MAX_FILTER_COPIES:
            raise BadInputError(
                f"a [[filter]] covers more of the capture's addresses than the lab's limit of"
                f" {MAX_FILTER_COPIES}; take its `to` or `from` out"
            )
        return copies

    def _frames_of(self, captures: Captures) -> Iterator[Frame]:
        finder = None if self._servers.ranges else ServerFinder(self._rules)
        for _, ready in Pipeline(captures).rounds():
            if finder and finder.look(ready):
                self._servers = AddressSet(finder.servers())
            yield from ready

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
        if frame.is_judged():
            inner = frame.ip_start
            choose_layer(frame, self._servers, None, self._reader, self._packet)
            data = frame.ip()
            if frame.ip_start < inner:  # a tunnel's packet, with original addresses inside
                data = data[: inner - frame.ip_start].ljust(len(data), b"\0")
            self.add(frame.number, frame.now, data)
            return
        self.frames += 1
        if frame.leader is None:
            self.left_out[NOT_IP] += 1
        else:
            self.leaders[frame.number] = frame.leader.number

    def add(self, frame: int, time: int, data: bytes) -> None:
        self.frames += 1
        packet = self._packet
        self._reader.read(packet, data, 0, len(data))
        if not packet.version:
            self.left_out[NOT_IP] += 1
        elif (from_server := self._is_from_server(packet)) is None:
            self.left_out[NOT_CROSSING] += 1
        elif packet.size > MTU:
            self.left_out[TOO_LARGE] += 1
        elif mapped := self._rewritten(packet, from_server):
            self.packets.append(Scheduled(frame, time, from_server, mapped))
            self._bytes += packet.size
        else:
            self.left_out[UNSAFE] += 1

    def _is_from_server(self, packet: Packet) -> bool | None:
        """None if neither end is a server."""
        ports = self._ports.get(packet.protocol, ())
        source, destination = packet.source_port in ports, packet.destination_port in ports
        if self._servers.ranges:
            inside = [self._servers.holds(end, packet.version) for end in (packet.source, packet.destination)]
            if not all(inside):
                source, destination = inside
        if source != destination:
            return source
        if not source:
            return None
        known = [address in self.map.servers for address in addresses(packet.data)]
        if known[0] != known[1]:
            return known[0]
        if packet.protocol == TCP:
            return packet.flags & (SYN | ACK) == SYN | ACK
        self._reader.read_dns(packet)
        return packet.dns.is_response

    def _rewritten(self, packet: Packet, from_server: bool) -> bytes:
        near, far = (self.map.server, self.map.client) if from_server else (self.map.client, self.map.server)
        source, destination = addresses(packet.data)
        ends = near(source), far(destination)
        if piece := piece_of(packet.data, 0, len(packet.data)):
            return rewritten_fragment(piece, ends)
        # Only a DNS verdict depends on a payload.
        self._padded += packet.protocol == UDP and len(packet.data) < packet.size
        # The tag tells a flood's identical packets apart when they arrive.
        return rewritten(packet, ends, near, tag=len(self.packets) % 0xFFFF + 1)
