"""Fills the BPF program's maps, and reads what it has counted and sampled."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from inline.engine.leases import Action
from inline.engine.tcp.syn_cache import CELLS
from inline.kernel.enforcer import Dropped, Growth, Held
from inline.kernel.xdp import layout, peers
from inline.kernel.xdp.layout import (
    COUNT,
    INDEX,
    LEASE,
    MAX_ROWS,
    NUMBER,
    ONLY,
    ROW,
    SAMPLE,
    Row,
    RowAction,
    Sample,
)
from inline.kernel.xdp.libbpf import Map, possible_cores
from inline.kernel.xdp.loader import MAX_COUNTERS, MAX_SAMPLES, Loaded
from inline.kernel.xdp.places import Places, Taken
from inline.kernel.xdp.tc import Hook
from inline.rules import Rules
from inline.rules.tcp import TcpRules
from inline.units import SECOND

MAX_BLOCKS = 1 << 18  # a copy takes memory, so the chains alone hold any more
REASONS = ("blocked", "filter", "flood_filter", "tcp_syn_retry", "tcp_syn_challenge", "dns_drop", "dns_slip")


# The reasons under which each action's packets are counted: those that are dropped, and those answered.
SERVICE_REASONS = {
    Action.REFUSE_SYNS: ("tcp_syn_retry", "tcp_syn_challenge"),
    Action.CHALLENGE_SYNS: ("tcp_syn_retry", "tcp_syn_challenge"),
    Action.ANSWER_QUERIES: ("dns_drop", "dns_slip"),
}
ANSWERS = {answered for _, answered in SERVICE_REASONS.values()}


class Name(NamedTuple):
    """Of one of the program's counters."""

    id: str  # its lease's
    inner: str  # the address after DNAT, for its samples, if it may be met at another
    reason: str


BLOCKS = Name("", "", "blocked")


class SharedCache(NamedTuple):
    """The SYN cache, for a worker to map."""

    descriptor: int
    size: int  # in bytes


def deadline(seconds: float) -> int:
    return layout.FOR_EVER if seconds == math.inf else time.monotonic_ns() + int(seconds * SECOND)


class Counters:
    """Gives each filter and service one of the program's counters, for as long as it is in force."""

    def __init__(self, counters: Map, by_reason: Counter[str]) -> None:
        self.indexes = {BLOCKS: layout.BLOCKED}
        self._map = counters
        self._by_reason = by_reason
        self._free = list(range(layout.FIRST_FREE_COUNTER, MAX_COUNTERS))
        self._growth = Growth[int]()
        self._dropped: dict[Name, Dropped] = {}  # read, and not yet taken
        self._cores = possible_cores()

    def index_of(self, name: Name) -> int:
        if name not in self.indexes:
            self.indexes[name] = self._free.pop(0)
        return self.indexes[name]

    def read(self) -> None:
        names = {index: name for name, index in self.indexes.items()}
        # A counter is never zeroed, so the last reading of one that is free must be kept.
        for index, packets, size in self._growth.read(
            self._growth.last | {at: self._total(at) for at in names}
        ):
            name = names[index]
            self._by_reason[name.reason] += packets
            _, owed_packets, owed_size, _ = self._dropped.get(name, Dropped("", 0, 0))
            packets, size = packets + owed_packets, size + owed_size
            self._dropped[name] = Dropped(name.id, packets, size, packets if name.reason in ANSWERS else 0)

    def take(self, in_use: Collection[Name]) -> list[Dropped]:
        """What has been dropped since the last call. The other counters are then free."""
        self.read()
        self._free += [self.indexes.pop(name) for name in self.indexes.keys() - {BLOCKS, *in_use}]
        dropped, self._dropped = self._dropped, {}
        return list(dropped.values())

    def _total(self, index: int) -> tuple[int, int]:
        by_core = list(COUNT.iter_unpack(self._map.get(INDEX.pack(index), self._cores * COUNT.size)))
        return sum(packets for packets, _ in by_core), sum(size for _, size in by_core)


class PrefixList:
    """One of the lists of networks. Its keys are kept here too, since the kernel is slow to list them."""

    def __init__(self, trie: Map, most: float = math.inf) -> None:
        self.keys: set[bytes] = set()
        self._most = most
        self._map = trie

    def add(self, seconds_left: Mapping[bytes, float]) -> None:
        live, room = {}, self._most - len(self.keys)
        for key, seconds in seconds_left.items():
            if seconds > 0 and (key in self.keys or (room := room - 1) >= 0):
                live[key] = NUMBER.pack(deadline(seconds))
        self._map.put_all(live)
        self.keys.update(live)

    def remove(self, keys: Iterable[bytes]) -> None:
        held = self.keys.intersection(keys)
        self._map.delete_all(held)
        self.keys -= held


class Maps:
    def __init__(self, loaded: Loaded, by_reason: Counter[str], seed: int) -> None:
        """The program's drops are added to `by_reason` as they are read."""
        self._file, self._buckets = loaded
        self._maps, self._seed = self._file.maps, seed
        self.xdp, self.ingress, self.egress = (
            self._file.program(f"inline_{each}") for each in ("xdp", "ingress", "egress")
        )
        self._settings = self._maps["the_settings"].mapped(2 * NUMBER.size + layout.SETTINGS.size)
        self._deadlines = self._settings.cast("Q")
        self.syn_cache = SharedCache(self._maps["syn_cache"].descriptor, self._buckets * CELLS * NUMBER.size)
        self.counters = Counters(self._maps["counters"], by_reason)
        self._blocked = PrefixList(self._maps["blocked"], MAX_BLOCKS)
        self._spared = PrefixList(self._maps["spared"])
        self._row_actions: set[RowAction] = set()
        self._services: Places = {}

    def close(self) -> None:
        self.counters.read()
        self._file.close()

    def needs(self) -> dict[Hook, bool]:
        """Where the leases that it holds need the program."""
        return {
            Hook.INGRESS: bool(self._row_actions or self._services),
            Hook.EGRESS: RowAction.DROP_UNSOLICITED in self._row_actions,
        }

    def has_blocks(self) -> bool:
        return bool(self._blocked.keys)

    def set_settings(self, rules: Rules) -> None:
        tcp = rules.tcp or TcpRules()
        packed = layout.settings(self._seed, self._buckets, tcp.challenges_per_second, tcp.ports)
        self._settings[-len(packed) :] = packed

    def attend(self, seconds: float) -> None:
        self._deadlines[layout.ATTENDED_UNTIL] = deadline(seconds) if seconds else 0

    def mark_peers(self) -> None:
        """Call once the program sees all that leaves."""
        cells = self._maps["peers"].mapped(2 * layout.PEER_CELLS).cast("H")
        self._deadlines[layout.PEERS_KNOWN_UNTIL] = peers.mark_peers(cells, self._seed)

    def forget_peers(self) -> None:
        self._deadlines[layout.PEERS_KNOWN_UNTIL] = 0

    def set_lists(
        self, spared: Mapping[bytes, float], blocked: Mapping[bytes, float], is_whole: bool
    ) -> None:
        """Each network has its seconds left. The order never cuts off a spared one inside a blocked one."""
        lists = ((self._spared, spared), (self._blocked, blocked))
        for listed, seconds in lists:
            listed.add(seconds)
        for listed, seconds in reversed(lists):
            listed.remove([key for key in (listed.keys if is_whole else seconds) if seconds.get(key, 0) <= 0])

    def add_known_good(self, clients: Iterable[tuple[int, int]]) -> None:
        """Each is the key that a worker knows it by, and its seconds left."""
        entries = {NUMBER.pack(key): NUMBER.pack(deadline(seconds)) for key, seconds in clients}
        self._maps["known_good"].put_all(entries)

    def set_filters(self, rows: Iterable[tuple[Held, Row]], now: float) -> set[Name]:
        """Rows beyond the most are left to the chains. Returns the counters that are in use."""
        kept, packed, names = list(islice(rows, MAX_ROWS)), b"", set()
        while kept and kept[-1][1].action is RowAction.PASS:
            kept.pop()
        for each, row in kept:
            reason = "flood_filter" if each.is_automatic else "filter"
            name = Name(each.id, str(each.lease.match.to) if each.lease.public else "", reason)
            packed += row.pack(_deadline_of(each, now), self.counters.index_of(name))
            names.add(name)
        if kept:
            self._maps["filters"].put(ONLY, packed.ljust(MAX_ROWS * ROW.size, b"\0"))
        elif self._row_actions:
            self._maps["filters"].delete_all([ONLY])
        self._row_actions = {row.action for _, row in kept}
        return names

    def set_services(self, wanted: Places, now: float) -> set[Name]:
        """What is spared goes in first, and comes out last. Returns the counters that are in use."""
        names, values = set(), {id(None): bytes(LEASE.size + layout.SERVICE.size)}
        # By identity, since a carpet's lease has thousands of places and is slow to hash.
        for key, (held, may_challenge) in {id(each): each for each in wanted.values() if each}.items():
            lease = held.lease
            inner = str(lease.match.to) if lease.is_for_one_service else ""
            own = [Name(held.id, inner, reason) for reason in SERVICE_REASONS[lease.action]]
            names.update(own)
            syns = layout.SERVICE.pack(may_challenge, lease.limit)
            rest = layout.question(lease.answer) if lease.answer else syns
            values[key] = LEASE.pack(_deadline_of(held, now), *map(self.counters.index_of, own)) + rest
        for place, taken in wanted.items():
            if place not in self._services or not _is_same(self._services[place], taken):
                self._maps[place[0]].put(place[1], values[id(taken)])
        for map_name, gone in reversed([each for each in self._services if each not in wanted]):
            self._maps[map_name].delete_all([gone])
        self._services = wanted
        return names

    def take_samples(self) -> list[Sample]:
        inner = {index: name.inner for name, index in self.counters.indexes.items()}
        samples = []
        for _ in range(MAX_SAMPLES):
            if not (value := self._maps["samples"].pop(SAMPLE.size)):
                break
            at, counter, weight, size, datagram = SAMPLE.unpack(value)
            samples.append(Sample(at, inner.get(counter, ""), weight, datagram[:size]))
        return samples


def _deadline_of(held: Held, now: float) -> int:
    return deadline(math.inf if held.expires is None else held.expires - now)


def _is_same(old: Taken | None, new: Taken | None) -> bool:
    return old.held is new.held if old and new else old is new
