"""What a capture holds, whatever the rules do with it."""

from typing import Final, final

from mypy_extensions import i64

from inline.capture.frame import FRAGMENT, Frame
from inline.engine.ports import ports_of
from inline.engine.table import column
from inline.rules import Rules
from inline.wire.fast import UDP_HEADER
from inline.wire.packet import ACK, CATEGORIES, SYN, TCP, UDP, UNREAD, Packet, Reader

IP_PROTOCOLS: Final = 256


def _is_cut_in_header(packet: Packet) -> bool:
    if packet.version == 0 or packet.end - packet.start >= packet.size:
        return False
    return packet.data[packet.start + (9 if packet.version == 4 else 6)] in (TCP, UDP)


@final
class Counts:
    def __init__(self, rules: Rules, reader: Reader) -> None:
        self.frames = column(IP_PROTOCOLS)  # by IP protocol
        self.sizes = column(IP_PROTOCOLS)
        self.queries: i64 = 0
        self.responses: i64 = 0
        self.categories = column(len(CATEGORIES))
        self.cut_messages: i64 = 0
        self.cut_headers: i64 = 0
        self.tcp: i64 = 0
        self.syns: i64 = 0
        self.syn_acks: i64 = 0
        self._ports = ports_of((53, *rules.dns.ports) if rules.dns else (53,))
        self._reader = reader

    def count(self, frame: Frame, packet: Packet) -> None:
        if packet.ip_protocol != UNREAD:
            self.frames[packet.ip_protocol] += frame.pieces
            self.sizes[packet.ip_protocol] += frame.pieces_size
        if frame.kind == FRAGMENT:
            return
        if packet.protocol == TCP:
            self.tcp += 1
            if packet.flags & (SYN | ACK) == SYN:
                self.syns += 1
            elif packet.flags & SYN:
                self.syn_acks += 1
        elif packet.protocol == UDP and (
            self._ports.holds(packet.source_port) or self._ports.holds(packet.destination_port)
        ):
            self._count_dns(packet)
        elif packet.protocol == UNREAD and _is_cut_in_header(packet):
            self.cut_headers += 1

    def _count_dns(self, packet: Packet) -> None:
        self._reader.read_dns(packet)
        message = packet.dns
        if packet.end - packet.transport_at - UDP_HEADER < packet.payload_size:
            self.cut_messages += 1
        if not message.has_header:
            return
        if message.is_response and self._ports.holds(packet.source_port):
            self.responses += 1
            self.categories[message.category] += 1
        elif not message.is_response and self._ports.holds(packet.destination_port):
            self.queries += 1
