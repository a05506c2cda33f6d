"""DNS messages in bulk. Scapy builds the header and the records once; each copy gets its id and name."""

import struct
from functools import cache
from typing import Any, NamedTuple

from scapy.layers.dns import DNS, DNSRR, DNSRRMX, DNSRROPT, DNSRRSOA, EDNS0TLV

from inline.lab import plan

ZONE = "example.test"
CHILD = f"child.{ZONE}"
TTL = 300

A, MX, TXT, AAAA, HTTPS, ANY = 1, 15, 16, 28, 65, 255
NXDOMAIN, REFUSED = 3, 5
CLASS_IN = 1
COOKIE_OPTION = 10
QUESTION_NAME = b"\xc0\x0c"


class Reply(NamedTuple):
    """All of a response that does not depend on the question."""

    rcode: int = 0
    answers: tuple[bytes, ...] = ()
    authority: tuple[bytes, ...] = ()
    authoritative: bool = True


class Question(NamedTuple):
    id: int
    name: str
    type: int = A
    edns: bool = True
    cookie: bytes = b""

    def query(self) -> bytes:
        return self._message(_header(None, self.edns), b"", self.cookie)

    def response(self, reply: Reply, server_cookie: bytes = b"") -> bytes:
        cookie = self.cookie[:8] + server_cookie if self.cookie and server_cookie else self.cookie
        return self._message(_header(reply, self.edns), b"".join(reply.answers + reply.authority), cookie)

    def _message(self, header: bytes, records: bytes, cookie: bytes) -> bytes:
        name = b"".join([bytes([len(label)]) + label for label in self.name.encode().split(b".")])
        question = name + struct.pack("!BHH", 0, self.type, CLASS_IN)
        opt = _opt(len(cookie)) + cookie if self.edns else b""
        return self.id.to_bytes(2) + header + question + records + opt


def address(text: str) -> Reply:
    return _answer(DNSRR(type=AAAA if ":" in text else A, ttl=TTL, rdata=text))


def texts(count: int, size: int, tag: str = "") -> Reply:
    data = [f"{tag}{number}".ljust(size, "x") for number in range(count)]
    return _answer(*(DNSRR(type=TXT, ttl=TTL, rdata=[text]) for text in data))


def _answer(*records: Any) -> Reply:
    # Scapy gives each record the root as its owner, which is one byte.
    return Reply(answers=tuple(QUESTION_NAME + bytes(record)[1:] for record in records))


_SOA = bytes(DNSRRSOA(rrname=ZONE, ttl=TTL, mname=f"ns.{ZONE}", rname=f"hostmaster.{ZONE}", minimum=TTL))
MAIL = _answer(DNSRRMX(ttl=TTL, preference=10, exchange=f"mail.{ZONE}"))
WWW = address(plan.SERVER.v4)
LARGE = texts(5, 220)
NO_DATA = Reply(authority=(_SOA,))
NO_NAME = Reply(NXDOMAIN, authority=(_SOA,))
REFERRAL = Reply(
    authority=(bytes(DNSRR(rrname=CHILD, type="NS", ttl=TTL, rdata=f"ns.{CHILD}")),), authoritative=False
)
REFUSAL = Reply(REFUSED, authoritative=False)


@cache
def _header(reply: Reply | None, edns: bool) -> bytes:
    """The header after its id."""
    header = DNS(rd=0, qdcount=1, ancount=0, nscount=0, arcount=int(edns), qd=[])
    if reply:
        header.qr, header.aa, header.rcode = 1, int(reply.authoritative), reply.rcode
        header.ancount, header.nscount = len(reply.answers), len(reply.authority)
    return bytes(header)[2:]


@cache
def _opt(cookie_size: int) -> bytes:
    """The OPT record up to its cookie."""
    options = [EDNS0TLV(optcode=COOKIE_OPTION, optdata=bytes(cookie_size))] if cookie_size else []
    record = bytes(DNSRROPT(rclass=1232, z=0, rdata=options))
    return record[: len(record) - cookie_size]
