"""The facts that verdicts are made from, and the contract of the two readers that fill them in.

One `Packet` is reused for every datagram, so the packet path allocates almost nothing.
"""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr, u64

from inline.wire.address import Address

UNREAD: Final = -1
ICMP: Final = 1
TCP: Final = 6
UDP: Final = 17
ICMPV6: Final = 58

FIN: Final = 0x01
SYN: Final = 0x02
RST: Final = 0x04
ACK: Final = 0x10

# A response's category is an index into CATEGORIES.
RESPONSE: Final = 0
NODATA: Final = 1
NXDOMAIN: Final = 2
REFERRAL: Final = 3
ERROR: Final = 4
CATEGORIES: Final = ("response", "nodata", "nxdomain", "referral", "error")

# Where the kernel queued a packet, by netfilter's numbers.
BEFORE_ROUTING: Final = 0
FORWARDED: Final = 2
FROM_GATEWAY: Final = 3


@final
class Message:
    """A DNS message. Offsets count from the start of its header; names are as in `names`."""

    def __init__(self) -> None:
        self.has_header = False  # when false, every other fact is blank
        self.is_response = False
        self.truncated = False
        self.malformed = False  # when true, only the header and a readable question are known
        self.id: i64 = 0
        self.recursive = False  # recursion was asked for, and the sender offers it
        self.opcode: i64 = 0
        self.rcode: i64 = 0  # with the extended bits from OPT
        self.questions: i64 = 0
        self.name = b""  # of the first question; empty if there is none
        self.qtype: i64 = 0
        self.qclass: i64 = 0
        self.question_end: i64 = 0
        self.records: i64 = 0  # in the other three sections, by the header's counts
        self.category: i64 = ERROR
        self.owner = b""  # of the authority's SOA, or else of its first NS
        self.wildcard = b""  # the parent of a signed wildcard, or the owner of a DNAME, that made the answer
        self.answer_digest: u64 = 0  # of the answer's data, whatever its owners, TTLs and order
        self.opt_at: i64 = 0  # the type field of the OPT record, or 0
        self.cookie = b""  # the data of the COOKIE option
        self.has_tsig = False

    def clear(self) -> None:
        self.has_header = self.is_response = self.truncated = self.recursive = self.malformed = False
        self.id = self.opcode = self.rcode = self.questions = self.records = 0
        self.qtype = self.qclass = self.question_end = 0
        self.name = b""
        self.clear_records()

    def clear_records(self) -> None:
        self.category = ERROR
        self.owner = self.wildcard = self.cookie = b""
        self.has_tsig = False
        self.answer_digest = 0
        self.opt_at = 0


@final
class Packet:
    """An IP datagram at `data[start:end]`. Other offsets count from the start of `data` too."""

    def __init__(self) -> None:
        self.data = b""
        self.start: i64 = 0
        self.end: i64 = 0  # of the bytes at hand, without link padding
        self.size: i64 = 0  # on the wire; more than is at hand if the copy was cut
        self.version: i64 = 0  # 4 or 6, or 0 if this is not IP
        self.is_fragment = False
        self.source: Address = (0, 0)
        self.destination: Address = (0, 0)
        self.ip_protocol: i64 = UNREAD  # whatever the IP headers say comes next
        self.header_at: i64 = 0  # where that begins; 0 in a later fragment, which does not hold it
        self.protocol: i64 = UNREAD  # TCP or UDP if its header could be read
        self.transport_at: i64 = 0
        self.source_port: i64 = 0
        self.destination_port: i64 = 0
        self.payload_size: i64 = 0  # on the wire
        self.flags: i64 = 0
        self.sequence: i64 = 0
        self.acknowledgement: i64 = 0
        self.hook: i64 = FORWARDED  # no reader can tell, so `Engine.judge` is told
        self.dns_is_read = False
        self.dns = Message()

    def reset(self, data: bytes, start: i64, end: i64) -> None:
        self.data = data
        self.start = start
        self.end = end
        self.size = end - start
        self.version = self.header_at = self.transport_at = self.payload_size = 0
        self.is_fragment = self.dns_is_read = False
        self.source = (0, 0)
        self.destination = (0, 0)
        self.ip_protocol = self.protocol = UNREAD
        self.source_port = self.destination_port = 0
        self.flags = self.sequence = self.acknowledgement = 0


@mypyc_attr(allow_interpreted_subclasses=True)
class Reader:
    """Fills in a `Packet`. No input makes a reader raise."""

    def read(self, packet: Packet, data: bytes, start: i64, end: i64) -> None:
        """Read the IP and transport headers."""
        raise NotImplementedError

    def read_dns(self, packet: Packet) -> None:
        """Read a UDP packet's payload into `packet.dns`, unless that has been done."""
        raise NotImplementedError
