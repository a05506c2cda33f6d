"""The numbers of DNS, and what a response means once it is read. Both readers share these."""

from typing import Final

from mypy_extensions import i64, u64

from inline.wire.hashing import mix_span
from inline.wire.packet import ERROR, NODATA, NXDOMAIN, REFERRAL, RESPONSE

HEADER_SIZE: Final = 12
QR: Final = 0x8000
AA: Final = 0x0400
TC: Final = 0x0200
RD: Final = 0x0100
RA: Final = 0x0080
CD: Final = 0x0010
DNSSEC_OK: Final = 0x8000  # among the flags of OPT
QUERY: Final = 0

NOERROR: Final = 0
SERVFAIL: Final = 2
NAME_ERROR: Final = 3
BADVERS: Final = 16
BADCOOKIE: Final = 23

NS: Final = 2
CNAME: Final = 5
SOA: Final = 6
PTR: Final = 12
MX: Final = 15
DNAME: Final = 39
OPT: Final = 41
RRSIG: Final = 46
NSEC: Final = 47
NSEC3: Final = 50
NXNAME: Final = 128
TSIG: Final = 250
COOKIE: Final = 10

POINTER: Final = 0xC0
MAX_POINTERS: Final = 127  # one for each label of the longest name
DIGESTED_AT_EACH_END: Final = 32


def categorise(rcode: i64, answers: i64, has_soa: bool, has_ns: bool, denies_name: bool) -> i64:
    """`denies_name` is compact denial (RFC 9824), which says NXDOMAIN in the form of an empty answer."""
    if rcode != NOERROR and rcode != NAME_ERROR:
        return ERROR
    if answers > 0:  # even with NXDOMAIN: BIND counts a CNAME as an answer wherever it leads
        return RESPONSE
    if rcode == NAME_ERROR or denies_name:
        return NXDOMAIN
    return REFERRAL if has_ns and not has_soa else NODATA


def name_offset(record_type: i64) -> i64:
    """Where a record's data ends in a name that may be compressed, or -1."""
    if record_type == MX:
        return 2
    return 0 if record_type == CNAME or record_type == NS or record_type == PTR else -1


def digest(record_type: i64, data: bytes, start: i64, end: i64) -> u64:
    """Tells records apart by type, length and both ends, so a large one costs little more than a small."""
    state = u64(record_type << 16 | (end - start))
    if end - start > 2 * DIGESTED_AT_EACH_END:
        state = mix_span(state, data, start, start + DIGESTED_AT_EACH_END)
        start = end - DIGESTED_AT_EACH_END
    return mix_span(state, data, start, end)


def lists_nxname(bitmap: bytes) -> bool:
    """Whether the type bitmap of an NSEC or NSEC3 record has NXNAME, which is in its first window."""
    byte = NXNAME // 8
    return len(bitmap) > 2 + byte and bitmap[0] == 0 and bitmap[1] > byte and bitmap[2 + byte] >= 0x80
