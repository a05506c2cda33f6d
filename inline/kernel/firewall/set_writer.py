"""Enforces the leases that are members of an ipset, which the planned chains look in."""

import ipaddress
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from inline.engine.leases import MAX_HELD, Action, Lease
from inline.kernel.enforcer import TRAITS, Dropped, Growth, Held
from inline.kernel.firewall import ipset
from inline.kernel.firewall.chains import FAMILIES, IPV4, IPV6
from inline.rules import Rules
from inline.wire.packet import UDP

STEMS = {
    Action.WATCH_SERVICE: "watched",
    Action.DROP_QUERIES: "dns-from",
    Action.DROP_RESPONSES: "dns-to",
    Action.QUEUE_QUERIES: "dns-flood",
    Action.DROP_STRAYS: "strays",
    Action.QUEUE_RESETS: "challenging",
    Action.PROXY_SYNS: "synproxy",
    Action.CHECK_COOKIES: "cookies",
    Action.DROP_FIRST_SYNS: "retrying",
}
COUNTING_SETS = {family.set(STEMS[action]) for family in FAMILIES for action in STEMS if TRAITS[action].drops}
PORT = ",tcp:"  # between a service's address and its port, in a member
UDP_PORT = ",udp:"

Member = tuple[str, str]  # a set's name, and what it holds


class SetWriter:
    def __init__(self) -> None:
        self._written: dict[Member, Held] = {}
        self._growth = Growth[Member]()
        self._is_stale = False

    def fit(self, rules: Rules) -> None:
        self._is_stale = True  # the sets may have been made anew

    def takes(self, lease: Lease) -> bool:
        return lease.action in STEMS

    def sync(self, held: Sequence[Held], now: float) -> list[Dropped]:
        """A lease for a set that is absent or full is let go: the engine still judges those packets."""
        present = ipset.existing()
        wanted = {member: each for each in held for member in _members(each) if member[0] in present}
        # An entry that is taken out takes its counters with it, so they are read first.
        counting = {name for name, _ in self._written} & COUNTING_SETS & present
        entries = {
            (name, _canonical(text)): (packets, size) for name, text, packets, size in ipset.read(counting)
        }
        gains = self._growth.read({member: entries[member] for member in entries.keys() & self._written})
        dropped = [Dropped(self._written[member].id, packets, size) for member, packets, size in gains]
        commands = [f"del {name} {text}" for name, text in self._written.keys() - wanted if name in present]
        ipset.restore([*commands, *self._additions(wanted, now)])
        self._written, self._is_stale = wanted, False
        return dropped

    def _additions(self, wanted: dict[Member, Held], now: float) -> Iterator[str]:
        sizes = Counter[str]()
        for member, each in wanted.items():
            name, text = member
            sizes[name] += 1
            if sizes[name] <= MAX_HELD and (self._is_stale or self._written.get(member) != each):
                # Without the zeros, a new entry may inherit the counters of an expired one.
                zeros = " packets 0 bytes 0" * (name in COUNTING_SETS and member not in self._growth.last)
                yield f"add {name} {text} timeout {max(1, math.ceil((each.expires or now) - now))}{zeros}"


def _members(held: Held) -> Iterator[Member]:
    match = held.lease.match
    network = match.to or match.source
    assert network is not None
    name = (IPV4 if network.version == 4 else IPV6).set(STEMS[held.lease.action])
    if not match.ports:
        yield name, str(network)
        return
    for address, port in held.endpoints or [(network, match.ports[0][0])]:
        yield name, f"{address.network_address}{UDP_PORT if match.protocol == UDP else PORT}{port:d}"


def _canonical(member: str) -> str:
    """ipset prints a single address without its length, and some IPv6 addresses unlike Python."""
    host, separator, port = member.partition(PORT)
    network = ipaddress.ip_network(host, strict=False)
    return f"{network.network_address}{PORT}{port}" if separator else str(network)
