"""Finds packets that cross this host to a protected server without meeting Inline, whatever carried them.

A bridge, a flowtable or a traffic-control redirect can skip every rule, but not a packet socket. So one is
opened for a moment, and the bytes that it sees leave for the servers are compared with those that Inline's
chains counted meanwhile. If every packet meets Inline, the second figure cannot be the smaller. A packet that
is dropped anywhere, even before netfilter, never leaves, and so raises no alarm.
"""

import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from inline.engine.address_set import AddressSet
from inline.kernel.firewall import iptables, nftables
from inline.kernel.firewall.chains import ARRIVED, JUDGING
from inline.kernel.firewall.save_restore import Table
from inline.rules import Rules
from inline.wire.address import address_of, address_text

EVERY_PROTOCOL = socket.htons(3)
VERSIONS = {0x0800: 4, 0x86DD: 6}
HEADER_BYTES = {4: 20, 6: 40}
WINDOW_SECONDS = 0.2
MOST_PACKETS = 1000
FEWEST_PACKETS = 4
MARGIN = 2  # segmentation adds headers after the chains have counted


class Departure(NamedTuple):
    interface: str
    server: str
    size: int


def packets_sent() -> int:
    """By every interface but loopback. While this stands still, there is nothing to look for."""
    rows = (line.split(":") for line in (iptables.PROC_NET / "dev").read_text().splitlines()[2:])
    return sum(int(counts.split()[9]) for name, counts in rows if name.strip() != "lo")


def find(rules: Rules) -> str | None:
    """Says where such packets go. Those that were waiting in a queue look the same, so ask more than once."""
    servers = AddressSet(rules.gateway.servers)
    with _tap() as tap:
        if not next(_departures(tap, servers), None):  # which spares the legacy back end its programs
            return None
    before = _bytes_arrived()
    with _tap() as tap:
        seen = list(_departures(tap, servers))
        arrived = _bytes_arrived() - before  # now, because closing a tap takes many milliseconds
    # A packet leaves by each of a stack of interfaces, so they are not added up.
    for interface, packets in Counter(each.interface for each in seen).most_common(1):
        left = [each for each in seen if each.interface == interface]
        if packets >= FEWEST_PACKETS and 0 <= MARGIN * arrived < sum(each.size for each in left):
            return f"packets for {left[0].server} leave by {interface} without having met Inline"
    return None


def _tap() -> socket.socket:
    return socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, EVERY_PROTOCOL)


def _departures(tap: socket.socket, servers: AddressSet) -> Iterator[Departure]:
    """Packets that leave for a server. What servers on one bridge say to each other does not count."""
    deadline = time.monotonic() + WINDOW_SECONDS
    header = bytearray(max(HEADER_BYTES.values()))
    with suppress(TimeoutError):
        for _ in range(MOST_PACKETS):
            if (remaining := deadline - time.monotonic()) <= 0:
                return
            tap.settimeout(remaining)
            size, (interface, protocol, kind, *_) = tap.recvfrom_into(header, 0, socket.MSG_TRUNC)
            version = VERSIONS.get(protocol)
            if version and kind == socket.PACKET_OUTGOING and size >= HEADER_BYTES[version]:
                ends = (header[12:16], header[16:20]) if version == 4 else (header[8:24], header[24:40])
                source, server = (address_of(bytes(each)) for each in ends)
                if servers.holds(server, version) and not servers.holds(source, version):
                    yield Departure(interface, address_text(server), size)


def _bytes_arrived() -> int:
    arrived = 0
    for family in iptables.families():
        with suppress(FileNotFoundError):
            native = nftables.native_rules(nftables.FAMILY_OF[family.version], JUDGING, ARRIVED)
            arrived += sum(rule.size for rule in native)
        if JUDGING in iptables.legacy_tables(family) and not iptables.uses_nf_tables():
            chains = iptables.read(family, JUDGING).get(JUDGING, Table()).chains
            arrived += sum(rule.size for rule in chains.get(ARRIVED, ()))
    return arrived
