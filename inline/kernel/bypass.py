"""On a host with a bridge, finds packets that reach a protected server without meeting Inline.

A bridge, a flowtable or a traffic-control redirect can skip every rule, but not a packet socket. So one is
opened for a moment, and the bytes that it sees leave for the servers are compared with all the bytes that
entered Inline's chains meanwhile. If every packet meets Inline, the second figure cannot be the smaller.
"""

import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from inline.engine.address_set import AddressSet
from inline.kernel import netlink
from inline.kernel.firewall import iptables, nftables
from inline.kernel.firewall.chains import CHAIN_PREFIX, JUDGING
from inline.kernel.firewall.flood_chains import TABLE
from inline.kernel.firewall.save_restore import Table
from inline.rules import Rules
from inline.wire.address import address_of, address_text

EVERY_PROTOCOL = socket.htons(3)
VERSIONS = {0x0800: 4, 0x86DD: 6}
HEADER_BYTES = {4: 20, 6: 40}
WINDOW_SECONDS = 0.2
MOST_PACKETS = 256
FEWEST_PACKETS = 4
MARGIN = 2  # segmentation adds headers after the chains have counted
LINK, GET_LINK = 16, 18
BRIDGE_LINKS = bytes([socket.AF_BRIDGE]) + bytes(15)
HOOKS = ("FORWARD", "OUTPUT")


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
    table = JUDGING if rules.dns or (rules.tcp and rules.tcp.ports) else TABLE
    if (table == TABLE and not (rules.floods or rules.filter)) or not _has_bridge():
        return None
    servers = AddressSet(rules.gateway.servers)
    if not next(_departures(servers), None):  # which spares the legacy back end two programs
        return None
    before = _bytes_met(table)
    seen = list(_departures(servers))
    met = _bytes_met(table) - before
    # A packet leaves by each of a stack of interfaces, so they are not added up.
    for interface, packets in Counter(each.interface for each in seen).most_common(1):
        left = [each for each in seen if each.interface == interface]
        if packets >= FEWEST_PACKETS and 0 <= MARGIN * met < sum(each.size for each in left):
            return f"packets for {left[0].server} leave by {interface} without having met Inline"
    return None


def _has_bridge() -> bool:
    """Asked for the links of the bridge family, the kernel lists the ports."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as links:
        links.settimeout(netlink.TIMEOUT_SECONDS)
        links.send(netlink.message(GET_LINK, netlink.REQUEST | netlink.DUMP, BRIDGE_LINKS))
        return any(kind == LINK for kind, _ in netlink.parts(links.recv(netlink.READ_BYTES), netlink.MESSAGE))


def _departures(servers: AddressSet) -> Iterator[Departure]:
    """Packets that leave for a server. What servers on one bridge say to each other does not count."""
    deadline = time.monotonic() + WINDOW_SECONDS
    header = bytearray(max(HEADER_BYTES.values()))
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, EVERY_PROTOCOL) as tap, suppress(TimeoutError):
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


def _bytes_met(table: str) -> int:
    met = 0
    for family in iptables.families():
        for hook in HOOKS:
            native = nftables.native_rules(nftables.FAMILY_OF[family.version], table, hook)
            with suppress(FileNotFoundError):
                met += sum(rule.size for rule in native if rule.jump == CHAIN_PREFIX + hook)
        if table in iptables.legacy_tables(family) and not iptables.uses_nf_tables():
            chains = iptables.read(family, table).get(table, Table()).chains
            rules = (rule for hook in HOOKS for rule in chains.get(hook, ()))
            met += sum(rule.size for rule in rules if rule.spec.startswith(f"-j {CHAIN_PREFIX}"))
    return met
