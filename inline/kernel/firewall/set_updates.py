"""Writes the engines' set updates to the ipsets, and counts what the kernel dropped on their behalf."""

import ipaddress
import threading
from collections import Counter
from collections.abc import Iterable

from inline.engine.events import Action, DropCount, SetUpdate
from inline.kernel.firewall import ipset
from inline.kernel.firewall.chains import FAMILIES, IPV4, IPV6

STEMS = {
    Action.DROP_QUERIES: "dns-from",
    Action.DROP_RESPONSES: "dns-to",
    Action.QUEUE_QUERIES: "dns-flood",
    Action.DROP_STRAYS: "strays",
    Action.QUEUE_RESETS: "challenging",
    Action.PROXY_SYNS: "synproxy",
    Action.CHECK_COOKIES: "cookies",
    Action.RETRY_SYNS: "retrying",
}
OFFLOADS = (Action.DROP_QUERIES, Action.DROP_RESPONSES, Action.QUEUE_QUERIES)  # their sets hold prefixes
# Their sets count their drops.
COUNTING = (Action.DROP_QUERIES, Action.DROP_RESPONSES, Action.DROP_STRAYS, Action.RETRY_SYNS)
MAX_OFFLOADED = 4096
PORT = ",tcp:"  # between a service's address and its port, in a member
COUNTED = {family.set(STEMS[action]): action for family in FAMILIES for action in COUNTING}

Key = tuple[str, str]  # a set and a member


class SetWriter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: dict[Key, tuple[int, int]] = {}  # each live entry's packets and bytes, when last read
        self._owed: dict[Key, tuple[int, int]] = {}  # read, and not yet taken

    def apply(self, updates: Iterable[SetUpdate]) -> None:
        """An update for a set that is absent or full is let go: the engine still judges those packets."""
        present = ipset.existing()
        latest = {key: update.seconds for update in updates if (key := _key(update))[0] in present}
        with self._lock:
            # An entry that is taken out takes its counters with it, so they are read first.
            live = self._read({name for name, _ in latest} & COUNTED.keys(), present)
            ipset.restore(list(self._commands(latest, live)))

    def take_counts(self) -> list[DropCount]:
        with self._lock:
            if self._last:
                self._read({name for name, _ in self._last}, ipset.existing())
            owed, self._owed = self._owed, {}
        return [_drop_count(key, *counts) for key, counts in owed.items()]

    def _commands(self, latest: dict[Key, int], live: Counter[str]) -> Iterable[str]:
        for (name, member), seconds in latest.items():
            if seconds <= 0:
                yield f"del {name} {member}"
                self._last.pop((name, member), None)
            elif name not in COUNTED or (name, member) in self._last:
                yield f"add {name} {member} timeout {seconds}"
            elif live[name] < MAX_OFFLOADED:
                # Without the zeros, a new entry may inherit the counters of an expired one.
                yield f"add {name} {member} timeout {seconds} packets 0 bytes 0"
                self._last[name, member] = (0, 0)
                live[name] += 1

    def _read(self, names: set[str], present: set[str]) -> Counter[str]:
        """Move what these sets have counted into `_owed`, and return how many entries each has."""
        members = ipset.read(names & present)
        before = self._last
        self._last = {key: counts for key, counts in before.items() if key[0] not in names}
        for name, member, packets, size in members:
            key = (name, _canonical(member))
            # What an entry counted before this process knew it belongs to no account here.
            old_packets, old_size = before.get(key, (packets, size))
            self._last[key] = (packets, size)
            if packets > old_packets:
                owed_packets, owed_size = self._owed.get(key, (0, 0))
                self._owed[key] = (owed_packets + packets - old_packets, owed_size + size - old_size)
        return Counter(member.ipset for member in members)


def _key(update: SetUpdate) -> Key:
    network = ipaddress.ip_network(update.prefix)
    name = (IPV4 if network.version == 4 else IPV6).set(STEMS[update.action])
    is_prefix = update.action in OFFLOADS
    return name, str(network) if is_prefix else f"{network.network_address}{PORT}{update.port:d}"


def _canonical(member: str) -> str:
    """ipset prints a single address without its length, and some IPv6 addresses unlike Python."""
    host, separator, port = member.partition(PORT)
    network = ipaddress.ip_network(host, strict=False)
    return f"{network.network_address}{PORT}{port}" if separator else str(network)


def _drop_count(key: Key, packets: int, size: int) -> DropCount:
    host, _, port = key[1].partition(PORT)
    return DropCount(COUNTED[key[0]], str(ipaddress.ip_network(host)), packets, size, int(port or 0))
