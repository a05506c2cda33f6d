"""The structures of `program.c`, as bytes. Times are nanoseconds on the monotonic clock."""

import struct
from collections.abc import Iterable
from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import NamedTuple

from inline.engine.dns.offload import LONGEST_QUERY
from inline.engine.floods.filter import Range
from inline.engine.leases import Answer
from inline.engine.tcp.challenge import secrets_of
from inline.engine.tcp.offload import FIRST_SYNS
from inline.rules.tcp import spans_of
from inline.rules.values import IPNetwork
from inline.wire.address import ALL, MAPPED, address_of
from inline.wire.dns import HEADER_SIZE
from inline.wire.hashing import table_seed

MAX_ROWS = 64
QUERIES_PER_SECOND = 8  # of each question go on, to show whether its response is still limited
SAMPLES_PER_SECOND = 100
PEER_CELLS = 1 << 20
FOR_EVER = int(ALL)
BLOCKED, FIRST_FREE_COUNTER = 0, 1

ATTENDED_UNTIL, PEERS_KNOWN_UNTIL = 0, 1  # the first words of the settings, which change by themselves
SETTINGS = struct.Struct("=8Q8192s")  # the rest
INDEX = struct.Struct("=I")
NUMBER = struct.Struct("=Q")
COUNT = struct.Struct("=QQ")
LEASE = struct.Struct("=QII")
SERVICE = struct.Struct("=II")
SAMPLE = struct.Struct("=QIII128s4x")
ROW = struct.Struct("=9QI6H5B3x")
QUESTION = struct.Struct("=QIH?x" + 3 * f"{LONGEST_QUERY}s")
ONLY = INDEX.pack(0)


class RowAction(IntEnum):
    PASS = 1
    DROP = 2
    DROP_UNSOLICITED = 3


class Row(NamedTuple):
    action: RowAction
    to: IPNetwork
    source: IPNetwork
    protocol: int  # 0 for any
    ports: Range  # or ICMP types
    source_ports: Range
    length: Range
    flags_set: int = 0
    flags_clear: int = 0

    def pack(self, until: int, counter: int) -> bytes:
        ranges = (*self.ports, *self.source_ports, *self.length)
        small = (self.action, self.to.version, self.protocol, self.flags_set, self.flags_clear)
        return ROW.pack(*_masked(self.to), *_masked(self.source), until, counter, *ranges, *small)


class Sample(NamedTuple):
    at: int
    inner: str  # where DNAT would have sent it, if that is known
    weight: int
    datagram: bytes

    def after_dnat(self) -> bytes:
        if not self.inner:
            return self.datagram
        address = ip_network(self.inner)[0].packed
        at = 16 if len(address) == 4 else 24
        return self.datagram[:at] + address + self.datagram[at + len(address) :]


def settings(seed: int, buckets: int, challenges_per_second: int, tcp_ports: Iterable[int]) -> bytes:
    """`seed` is the one that the workers' engines are given."""
    rates = challenges_per_second, FIRST_SYNS, QUERIES_PER_SECOND, SAMPLES_PER_SECOND
    bits = sum((2 << last) - (1 << first) for first, last in spans_of(tcp_ports)).to_bytes(8192, "little")
    return SETTINGS.pack(table_seed(seed), *secrets_of(table_seed(seed)), buckets, *rates, bits)


def prefix(version: int, first: int, length: int) -> bytes:
    if version == 4:
        first, length = int(MAPPED) | first, 96 + length
    return struct.pack("=II", 32 + length, version) + first.to_bytes(16)


def endpoint(address: IPv4Address | IPv6Address, port: int) -> bytes:
    return struct.pack("=QQII", *address_of(address), address.version, port)


def service_key(to: IPNetwork, port: int) -> bytes:
    length = 32 + 128 - to.max_prefixlen + to.prefixlen
    return struct.pack("=IHH", length, to.version, port) + struct.pack("!QQ", *address_of(to[0]))


def question_key(server: bytes, clients: IPNetwork) -> bytes:
    """`server` is an `endpoint`."""
    length = 8 * len(server) + 128 - clients.max_prefixlen + clients.prefixlen
    return struct.pack("=I4x", 32 + length) + server + struct.pack("!QQ", *address_of(clients[0]))


def question(what: Answer) -> bytes:
    """The id and the case of the name's letters are left out of the mask, so a slip keeps the query's own."""
    query, slip = bytes.fromhex(what.query), bytes.fromhex(what.slip)
    name = query[HEADER_SIZE:].partition(b"\0")[0]
    letters = bytes(0xDF if bytes([each]).isalpha() else 0xFF for each in name)
    mask = (b"\0\0".ljust(HEADER_SIZE, b"\xff") + letters).ljust(LONGEST_QUERY, b"\xff")
    return QUESTION.pack(0, len(query), what.one_in, what.slips_by_client, mask, query, slip)


def _masked(network: IPNetwork) -> tuple[int, ...]:
    return *address_of(network.network_address), *divmod(int(network.netmask), 1 << 64)
