"""What decides the response to a DNS query, besides its question. The readers leave it until it is needed.

Each function takes a packet whose message has been read, and is not malformed.
"""

from typing import Final

from librt.strings import read_u16_be
from mypy_extensions import i64

from inline.wire.dns import CD, DNSSEC_OK, RD
from inline.wire.fast import UDP_HEADER
from inline.wire.packet import Packet

WITHOUT_EDNS: Final = 512  # bytes in a response
# The fields of OPT, by their distance from its type.
UDP_SIZE: Final = 2
VERSION: Final = 4  # after the extended rcode
EDNS_FLAGS: Final = 6
OPTIONS_SIZE: Final = 8


def flags_of(packet: Packet) -> i64:
    return _word(packet, 2)


def form_of(packet: Packet) -> i64:
    """RD, CD, DO, and whether it has OPT and a cookie. A response has the form of its query."""
    message, form = packet.dns, flags_of(packet) & (RD | CD)
    if message.opt_at:
        form |= _word(packet, message.opt_at + EDNS_FLAGS) & DNSSEC_OK | (2 if len(message.cookie) else 1)
    return form


def has_plain_edns(packet: Packet) -> bool:
    """No OPT, or that of version 0 with no option but a cookie."""
    opt, cookie = packet.dns.opt_at, len(packet.dns.cookie)
    return opt == 0 or (
        _word(packet, opt + VERSION) == 0
        and _word(packet, opt + OPTIONS_SIZE) == (4 + cookie if cookie else 0)
    )


def largest_response(query: Packet) -> i64:
    offered = _word(query, query.dns.opt_at + UDP_SIZE) if query.dns.opt_at else i64(0)
    return offered if offered > WITHOUT_EDNS else i64(WITHOUT_EDNS)


def _word(packet: Packet, at: i64) -> i64:
    return i64(read_u16_be(packet.data, packet.transport_at + UDP_HEADER + at))
