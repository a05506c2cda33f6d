"""A captured packet with the lab's addresses. Whatever could hold an original address is mapped or zeroed."""

from collections.abc import Callable

from inline.capture.fragments import Piece
from inline.lab import stamp
from inline.lab.link import ICMP_OF, addresses
from inline.wire.packet import TCP, UDP, Packet

Ends = tuple[bytes, bytes]  # the source and the destination

# The ICMP types that are sent. Others, such as redirects, have addresses in their own fields.
ECHOES = {4: (0, 8), 6: (128, 129)}
ERRORS = {4: (3, 11, 12), 6: (1, 2, 3, 4)}
KEPT_BYTES = 8  # ICMP's header, or the ports of a packet that is only quoted or begun


def rewritten(packet: Packet, ends: Ends, map_beside_source: Callable[[bytes], bytes], tag: int) -> bytes:
    """Empty if it cannot be sent. `map_beside_source` maps an address that is on the sender's side."""
    segment = packet.data[packet.header_at : packet.size]
    size = packet.size - packet.header_at
    if packet.ip_protocol in (TCP, UDP):
        kept = segment if packet.protocol == packet.ip_protocol else None
    elif packet.ip_protocol in ICMP_OF.values():
        kept = _icmp(packet, segment, ends[1], map_beside_source)
    else:
        kept = b""
    if kept is None or not packet.header_at or size < 0:
        return b""
    return stamp.datagram(*ends, packet.ip_protocol, bytearray(kept.ljust(size, b"\0")), tag)


def rewritten_fragment(piece: Piece, ends: Ends) -> bytes:
    has_ports = piece.offset == 0 and piece.protocol in (TCP, UDP)
    body = piece.payload[: KEPT_BYTES if has_ports else 0].ljust(piece.size, b"\0")
    return stamp.fragment(*ends, piece.protocol, body, piece.identification(), piece.offset, piece.more)


def _icmp(
    packet: Packet, message: bytes, destination: bytes, map_beside_source: Callable[[bytes], bytes]
) -> bytes | None:
    version, (header, quote) = packet.version, (message[:KEPT_BYTES], message[KEPT_BYTES:])
    if packet.ip_protocol != ICMP_OF[version] or len(header) < KEPT_BYTES:
        return None
    if header[0] in ECHOES[version]:
        return header
    length = 20 if version == 4 else 40
    is_plain = len(quote) >= length and (quote[0] == 0x45 if version == 4 else quote[0] >> 4 == 6)
    if header[0] not in ERRORS[version] or not is_plain:
        return None
    # An error goes back to whoever sent the packet that it quotes.
    ends = destination + map_beside_source(addresses(quote)[1])
    inner = bytearray(quote[: length - len(ends)] + ends)
    if version == 4:
        inner[10:12] = bytes(2)
        inner[10:12] = stamp.checksum(inner).to_bytes(2)
    return header + inner + quote[length : length + KEPT_BYTES]
