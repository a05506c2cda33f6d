"""Builds the small truncated reply that sends a real client to TCP and gives a forger nothing."""

from typing import Final

from librt.strings import BytesWriter, read_u16_be, write_u16_be
from mypy_extensions import i64, u8, u16

from inline.wire.dns import AA, COOKIE, DNSSEC_OK, HEADER_SIZE, OPT, QR, RA, TC
from inline.wire.dns_form import flags_of
from inline.wire.fast import IPV4_HEADER, IPV6_HEADER, UDP_HEADER
from inline.wire.packet import UDP, Packet

ECHOED_FLAGS: Final = 0x7910  # opcode, RD and CD
EDNS_SIZE: Final = 1232
CLIENT_COOKIE: Final = 8
BARE_OPT: Final = 11  # bytes
# By this the chains know a slip that has had its verdict, and do not queue it. It is no system's default.
JUDGED_HOP_LIMIT: Final = 83
DONT_FRAGMENT: Final = 0x4000


def can_slip(packet: Packet) -> bool:
    """A changed message fails its TSIG, and a first fragment cannot be made into a datagram."""
    message = packet.dns
    return (
        message.questions == 1
        and message.question_end > 0
        and not (message.malformed or message.has_tsig or packet.is_fragment)
    )


def amplifies(response: Packet) -> bool:
    """Whether it is over three times the smallest query for it, which is also QUIC's limit."""
    headers = response.size - response.payload_size
    return response.size > 3 * (headers + response.dns.question_end + BARE_OPT)


def truncated_response(packet: Packet) -> bytes:
    """The response with its question, OPT and cookie, and no other record. It is never longer."""
    data, start, message = packet.data, packet.start, packet.dns
    header = packet.transport_at + UDP_HEADER
    out = BytesWriter()
    out.write(data[start : header + message.question_end])
    if message.opt_at:
        opt = header + message.opt_at
        out.append(0)
        out.write(data[opt : opt + 8])
        _write_cookie(out, message.cookie)
    _set_header(out, header - start, flags_of(packet), message.opt_at > 0)
    return _finished(out, packet.version, packet.transport_at - start)


def truncated_reply(query: Packet) -> bytes:
    """A truncated reply to a query, as if from its server. It is never longer than the query."""
    return foreseen_slip(query, flags_of(query) & ECHOED_FLAGS | QR)


def emptied_query(query: Packet) -> bytes:
    """The query, empty and with a wrong checksum: conntrack records it, and the server's kernel drops it."""
    transport = query.transport_at - query.start
    out = BytesWriter()
    out.write(query.data[query.start : query.transport_at + UDP_HEADER])
    right = _word(_finished(out, query.version, transport), transport + 6)
    _set(out, transport + 6, 2 if right == 1 else 1)
    return out.getvalue()


def foreseen_slip(query: Packet, flags: i64) -> bytes:
    """What `truncated_response` would make of a response with these flags, to a query with no cookie."""
    data, start, message = query.data, query.start, query.dns
    header = query.transport_at + UDP_HEADER
    out = BytesWriter()
    if query.version == 4:
        _write_words(out, [0x4500, 0, 0, DONT_FRAGMENT, JUDGED_HOP_LIMIT << 8 | UDP, 0])
        out.write(data[start + 16 : start + 20] + data[start + 12 : start + 16])
    else:
        _write_words(out, [0x6000, 0, 0, UDP << 8 | JUDGED_HOP_LIMIT])
        out.write(data[start + 24 : start + 40] + data[start + 8 : start + 24])
    transport: i64 = len(out)
    _write_words(out, [query.destination_port, query.source_port, 0, 0])
    out.write(data[header : header + message.question_end])
    if message.opt_at:
        out.append(0)
        _write_words(out, [OPT, EDNS_SIZE, 0, _word(data, header + message.opt_at + 6) & DNSSEC_OK])
        # A reply with a client cookie alone is malformed (RFC 7873, 5.3), and we have no server cookie.
        _write_cookie(out, message.cookie if len(message.cookie) > CLIENT_COOKIE else b"")
    _set_header(out, transport + UDP_HEADER, flags, message.opt_at > 0)
    return _finished(out, query.version, transport)


def _write_cookie(out: BytesWriter, cookie: bytes) -> None:
    """The data length of OPT, and its one option. Clients that have had a cookie distrust replies without."""
    if len(cookie):
        _write(out, 4 + len(cookie))
        _write(out, COOKIE)
    _write(out, len(cookie))
    out.write(cookie)


def _set_header(out: BytesWriter, header: i64, flags: i64, has_opt: bool) -> None:
    # glibc takes an empty reply with neither AA nor RA for a lame server's, before it looks at TC.
    _set(out, header + 2, flags | TC | (0 if flags & RA else AA))
    _set(out, header + 6, 0)
    _set(out, header + 8, 0)
    _set(out, header + HEADER_SIZE - 2, 1 if has_opt else 0)


def _finished(out: BytesWriter, version: i64, transport: i64) -> bytes:
    """Set every length and checksum: the kernel repairs none."""
    size: i64 = len(out)
    _set(out, transport + 4, size - transport)
    _set(out, transport + 6, 0)
    if version == 4:
        _set(out, 2, size)
        _set(out, 10, 0)
        _set(out, 10, _checksum(_sum(out, 0, transport)))
        addresses = _sum(out, 12, IPV4_HEADER)
    else:
        _set(out, 4, size - IPV6_HEADER)
        addresses = _sum(out, 8, IPV6_HEADER)
    checksum = _checksum(addresses + UDP + size - transport + _sum(out, transport, size))
    _set(out, transport + 6, checksum if checksum else 0xFFFF)
    return out.getvalue()


def _sum(out: BytesWriter, at: i64, end: i64) -> i64:
    total: i64 = 0
    while at + 1 < end:
        total += i64(out[at]) << 8 | i64(out[at + 1])
        at += 2
    return total + (i64(out[at]) << 8) if at < end else total


def _checksum(total: i64) -> i64:
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return total ^ 0xFFFF


def _word(data: bytes, at: i64) -> i64:
    return i64(read_u16_be(data, at))


def _set(out: BytesWriter, at: i64, word: i64) -> None:
    out[at] = u8(word >> 8 & 0xFF)
    out[at + 1] = u8(word & 0xFF)


def _write(out: BytesWriter, word: i64) -> None:
    write_u16_be(out, u16(word))


def _write_words(out: BytesWriter, words: list[i64]) -> None:
    for word in words:
        _write(out, word)
