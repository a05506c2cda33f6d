"""The reference reader's DNS, declared in Scapy's fields.

Scapy's own DNS layer returns a broken name as far as it was read, and a verdict must not rest on a guess.
"""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from scapy.fields import BitField, ByteField, ShortField
from scapy.packet import Packet as Layer

from inline.wire import dns
from inline.wire.names import MAX_LABEL, MAX_NAME, ROOT, label_count, last_labels
from inline.wire.packet import Message


class DnsHeader(Layer):  # type: ignore[misc]
    fields_desc: ClassVar = [
        ShortField("id", 0),
        BitField("qr", 0, 1),
        BitField("opcode", 0, 4),
        BitField("aa", 0, 1),
        BitField("tc", 0, 1),
        BitField("rd", 0, 1),
        BitField("ra", 0, 1),
        BitField("other_flags", 0, 3),
        BitField("rcode", 0, 4),
        *[ShortField(count, 0) for count in ("qdcount", "ancount", "nscount", "arcount")],
    ]


class DnsQuestion(Layer):  # type: ignore[misc]
    fields_desc: ClassVar = [ShortField("qtype", 0), ShortField("qclass", 0)]


class RecordFields(Layer):  # type: ignore[misc]
    fields_desc: ClassVar = [
        ShortField("type", 0),
        ShortField("rclass", 0),
        ByteField("extended_rcode", 0),  # in OPT; elsewhere the top of the TTL
        BitField("ttl", 0, 24),
        ShortField("length", 0),
    ]


class Option(Layer):  # type: ignore[misc]
    fields_desc: ClassVar = [ShortField("code", 0), ShortField("length", 0)]


class BrokenError(Exception):
    """The message breaks the format."""


class RanOutError(Exception):
    """The message ends before its counts say it should."""


class DnsRecord(NamedTuple):
    owner_at: int
    fields: Any
    data_at: int
    data: bytes


class Cursor:
    def __init__(self, wire: bytes, at: int = 0) -> None:
        self.wire, self.at = wire, at

    def take(self, count: int) -> bytes:
        self.at += count
        if self.at > len(self.wire):
            raise RanOutError
        return self.wire[self.at - count : self.at]

    def labels(self) -> tuple[bytes, int | None]:
        """The labels written here, and the pointer that ends them if there is one."""
        labels = b""
        while length := self.take(1)[0]:
            if length >= dns.POINTER:
                return labels, (length - dns.POINTER) << 8 | self.take(1)[0]
            if length > MAX_LABEL:
                raise BrokenError
            labels += bytes([length]) + self.take(length)
        return labels, None

    def records(self, count: int) -> Iterator[DnsRecord]:
        for _ in range(count):
            owner_at = self.at
            self.labels()
            fields = RecordFields(self.take(10))
            yield DnsRecord(owner_at, fields, self.at, self.take(fields.length))

    def name_at(self, at: int) -> bytes:
        name = b""
        for _ in range(dns.MAX_POINTERS + 1):
            try:
                labels, pointer = Cursor(self.wire, at).labels()
            except RanOutError:
                break
            name += labels
            if len(name) >= MAX_NAME or (pointer is not None and pointer >= at):
                break
            if pointer is None:
                return name.lower() + ROOT
            at = pointer
        raise BrokenError


def read_message(message: Message, wire: bytes, *, is_cut: bool) -> None:
    if len(wire) < dns.HEADER_SIZE:
        return
    cursor = Cursor(wire)
    header = DnsHeader(cursor.take(dns.HEADER_SIZE))
    message.has_header, message.id, message.questions = True, header.id, header.qdcount
    message.is_response, message.truncated = bool(header.qr), bool(header.tc)
    message.opcode, message.rcode = header.opcode, header.rcode
    message.recursive = bool(header.rd and header.ra)
    message.records = header.ancount + header.nscount + header.arcount
    authority: set[int] = set()
    try:
        _read_questions(message, cursor)
        for record in cursor.records(header.ancount):
            _read_answer(message, cursor, record)
        for record in cursor.records(header.nscount):
            if not header.ancount:
                _read_authority(message, cursor, record, authority)
        for record in cursor.records(header.arcount):
            _read_additional(message, record)
    except BrokenError:
        message.malformed = True
    except RanOutError:
        message.malformed = not (is_cut or message.truncated)
    if message.malformed:
        message.clear_records()
        message.rcode = header.rcode
    else:
        message.category = dns.categorise(
            message.rcode, header.ancount, dns.SOA in authority, dns.NS in authority, dns.NXNAME in authority
        )


def _read_questions(message: Message, cursor: Cursor) -> None:
    for index in range(message.questions):
        cursor.labels()
        question = DnsQuestion(cursor.take(4))
        if index == 0:
            message.name = cursor.name_at(dns.HEADER_SIZE)
            message.qtype, message.qclass, message.question_end = question.qtype, question.qclass, cursor.at


def _read_answer(message: Message, cursor: Cursor, record: DnsRecord) -> None:
    kind, data = record.fields.type, record.data
    if kind == dns.RRSIG:
        short = len(data) > 3 and data[3] < label_count(message.name)
        if short and not message.wildcard and cursor.name_at(record.owner_at) == message.name:
            message.wildcard = last_labels(message.name, data[3])
        return
    if kind == dns.DNAME and not message.wildcard:
        message.wildcard = cursor.name_at(record.owner_at)
    if 0 <= dns.name_offset(kind) < len(data):
        data = cursor.name_at(record.data_at + dns.name_offset(kind))
    message.answer_digest = (message.answer_digest + dns.digest(kind, data, 0, len(data))) % 2**64


def _read_authority(message: Message, cursor: Cursor, record: DnsRecord, seen: set[int]) -> None:
    kind = record.fields.type
    if kind in (dns.SOA, dns.NS):
        if not seen & {kind, dns.SOA}:
            message.owner = cursor.name_at(record.owner_at)
        seen.add(kind)
    elif kind in (dns.NSEC, dns.NSEC3) and message.rcode == 0 and dns.lists_nxname(_type_bitmap(record)):
        seen.add(dns.NXNAME)


def _type_bitmap(record: DnsRecord) -> bytes:
    cursor = Cursor(record.data)
    try:
        if record.fields.type == dns.NSEC:
            cursor.labels()
        else:
            cursor.take(4)
            cursor.take(cursor.take(1)[0])  # the salt
            cursor.take(cursor.take(1)[0])  # the next hash
    except (BrokenError, RanOutError):
        return b""
    return record.data[cursor.at :]


def _read_additional(message: Message, record: DnsRecord) -> None:
    message.has_tsig |= record.fields.type == dns.TSIG
    if record.fields.type != dns.OPT or message.opt_at:
        return
    message.opt_at = record.data_at - 10
    message.rcode |= record.fields.extended_rcode << 4
    options = record.data
    while len(options) >= 4:
        option, options = Option(options[:4]), options[4:]
        if option.code == dns.COOKIE and option.length <= len(options):
            message.cookie = options[: option.length]
            return
        options = options[option.length :]
