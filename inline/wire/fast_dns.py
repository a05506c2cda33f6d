"""The DNS reader on the packet path. It steps over every record and expands only the names that matter."""

from typing import Final, final

from librt.strings import read_u16_be
from mypy_extensions import i64

from inline.wire.address import ALL
from inline.wire.dns import (
    COOKIE,
    DNAME,
    HEADER_SIZE,
    MAX_POINTERS,
    NS,
    NSEC,
    NSEC3,
    OPT,
    POINTER,
    QR,
    RA,
    RD,
    RRSIG,
    SOA,
    TC,
    TSIG,
    categorise,
    digest,
    lists_nxname,
    name_offset,
)
from inline.wire.names import FOLD, MAX_LABEL, MAX_NAME, label_count, last_labels
from inline.wire.packet import Message, Packet

# In place of an offset. Faults are values because raising would make bad packets the slow ones.
RAN_OUT: Final = -1
BROKEN: Final = -2
FIXED_FIELDS: Final = 10  # type, class, TTL and length


@final
class MessageReader:
    def __init__(self) -> None:
        self._data = b""
        self._start: i64 = 0
        self._end: i64 = 0
        self._broken = False  # a name that had to be expanded could not be
        self._has_soa = False
        self._has_ns = False
        self._denies_name = False

    def read(self, packet: Packet, start: i64) -> None:
        data, message = packet.data, packet.dns
        if start + HEADER_SIZE > packet.end:
            return
        self._data, self._start, self._end = data, start, packet.end
        self._broken = self._has_soa = self._has_ns = self._denies_name = False
        flags = i64(read_u16_be(data, start + 2))
        message.has_header = True
        message.id = i64(read_u16_be(data, start))
        message.is_response = flags & QR != 0
        message.truncated = flags & TC != 0
        message.recursive = flags & (RD | RA) == RD | RA
        message.opcode = flags >> 11 & 15
        message.rcode = flags & 15
        message.questions = i64(read_u16_be(data, start + 4))
        answers = i64(read_u16_be(data, start + 6))
        message.records = answers + i64(read_u16_be(data, start + 8)) + i64(read_u16_be(data, start + 10))
        at = self._read_questions(message)
        at = self._read_records(message, at, answers)
        may_run_out = message.truncated or packet.end - start < packet.payload_size
        if self._broken or at == BROKEN or (at == RAN_OUT and not may_run_out):
            message.clear_records()
            message.rcode = flags & 15
            message.malformed = True
        else:
            message.category = categorise(
                message.rcode, answers, self._has_soa, self._has_ns, self._denies_name
            )

    def _read_questions(self, message: Message) -> i64:
        at = self._start + HEADER_SIZE
        for index in range(message.questions):
            fields = self._skip_name(at)
            if fields < 0 or fields + 4 > self._end:
                return fields if fields < 0 else i64(RAN_OUT)
            if index == 0:
                message.name = self._name(at)
                if self._broken:
                    return BROKEN
                message.qtype = i64(read_u16_be(self._data, fields))
                message.qclass = i64(read_u16_be(self._data, fields + 2))
                message.question_end = fields + 4 - self._start
            at = fields + 4
        return at

    def _read_records(self, message: Message, at: i64, answers: i64) -> i64:
        if at < 0:
            return at
        data = self._data
        before_additional = answers + i64(read_u16_be(data, self._start + 8))
        for index in range(before_additional + i64(read_u16_be(data, self._start + 10))):
            fields = self._skip_name(at)
            if fields < 0 or fields + FIXED_FIELDS > self._end:
                return fields if fields < 0 else i64(RAN_OUT)
            kind = i64(read_u16_be(data, fields))
            first = fields + FIXED_FIELDS
            last = first + i64(read_u16_be(data, fields + 8))
            if last > self._end:
                return RAN_OUT
            if index < answers:
                self._read_answer(message, kind, at, first, last)
            elif index >= before_additional:
                self._read_additional(message, kind, fields, last)
            elif answers == 0:
                self._read_authority(message, kind, at, first, last)
            if self._broken:
                return BROKEN
            at = last
        return at

    def _read_answer(self, message: Message, kind: i64, owner: i64, first: i64, last: i64) -> None:
        if kind == RRSIG:
            # A signature over fewer labels than its owner has was made for a wildcard (RFC 4035, 5.3.4).
            if last - first > 3 and len(message.wildcard) == 0:
                labels: i64 = self._data[first + 3]
                if labels < label_count(message.name) and self._name(owner) == message.name:
                    message.wildcard = last_labels(message.name, labels)
            return
        if kind == DNAME and len(message.wildcard) == 0:
            message.wildcard = self._name(owner)
        offset = name_offset(kind)
        if offset >= 0 and first + offset < last:
            target = self._name(first + offset)
            record = digest(kind, target, 0, len(target))
        else:
            record = digest(kind, self._data, first, last)
        message.answer_digest = (message.answer_digest + record) & ALL

    def _read_authority(self, message: Message, kind: i64, owner: i64, first: i64, last: i64) -> None:
        if kind == SOA and not self._has_soa:
            self._has_soa = True
            message.owner = self._name(owner)
        elif kind == NS and not self._has_ns:
            self._has_ns = True
            if not self._has_soa:
                message.owner = self._name(owner)
        elif (kind == NSEC or kind == NSEC3) and message.rcode == 0:
            bitmap = self._skip_name(first) if kind == NSEC else self._skip_hashes(first, last)
            if 0 <= bitmap < last and lists_nxname(self._data[bitmap:last]):
                self._denies_name = True

    def _read_additional(self, message: Message, kind: i64, fields: i64, last: i64) -> None:
        if kind == TSIG:
            message.has_tsig = True
        elif kind == OPT and message.opt_at == 0:
            data = self._data
            message.opt_at = fields - self._start
            message.rcode |= i64(data[fields + 4]) << 4
            at = fields + FIXED_FIELDS
            while at + 4 <= last:
                after = at + 4 + i64(read_u16_be(data, at + 2))
                if i64(read_u16_be(data, at)) == COOKIE and after <= last:
                    message.cookie = data[at + 4 : after]
                    return
                at = after

    def _skip_hashes(self, first: i64, last: i64) -> i64:
        """Past an NSEC3 record's parameters, salt and next hash."""
        at = first + 4
        for _ in range(2):
            if at >= last:
                return RAN_OUT
            at += 1 + i64(self._data[at])
        return at

    def _skip_name(self, at: i64) -> i64:
        data = self._data
        while at < self._end:
            length: i64 = data[at]
            if length == 0:
                return at + 1
            if length >= POINTER:
                return at + 2 if at + 2 <= self._end else i64(RAN_OUT)
            if length > MAX_LABEL:
                return BROKEN
            at += length + 1
        return RAN_OUT

    def _name(self, at: i64) -> bytes:
        """Expand and fold a name. Each pointer must land before the last, so it cannot loop."""
        data = self._data
        name = b""
        for _ in range(MAX_POINTERS + 1):
            run = at
            while at < self._end and 0 < i64(data[at]) <= MAX_LABEL:
                at += i64(data[at]) + 1
            if at >= self._end or len(name) + at - run >= MAX_NAME:
                break
            if data[at] == 0:
                labels = data[run : at + 1]
                return (name + labels if len(name) else labels).translate(FOLD)
            if data[at] < POINTER or at + 2 > self._end:
                break
            if at > run:
                name += data[run:at]
            at = self._start + (i64(read_u16_be(data, at)) & 0x3FFF)
            if at >= run:
                break
        self._broken = True
        return b""
