"""Fills the XDP program's maps, and reads what it has counted and sampled."""

import math
import operator
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from ipaddress import ip_network
from itertools import islice
from typing import NamedTuple, TypeVar

from inline.engine.events import SYN_HANDOVERS, Action, SetUpdate
from inline.engine.tcp.syn_cache import WAYS
from inline.kernel.firewall.filter_chains import KernelFilter
from inline.kernel.xdp import layout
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
from inline.kernel.xdp.loader import MAX_COUNTERS, MAX_SAMPLES, MAX_SERVICES, Loaded
from inline.units import SECOND

REASONS = ("blocked", "filter", "flood_filter", "tcp_syn_retry", "tcp_syn_challenge", "dns_drop", "dns_slip")


class Service(NamedTuple):
    """As a set update names it."""

    action: Action
    prefix: str
    port: int
    inner: str  # the address after DNAT, for its samples
    reason: str
    key: bytes  # in its map


class FilterName(NamedTuple):
    id: str
    inner: str  # empty unless it also has rows for a public address
    reason: str


Name = Service | FilterName | None  # of a counter; None is that of the blocks
NameT = TypeVar("NameT", Service, FilterName)


class SharedCache(NamedTuple):
    """The SYN cache, for a worker to map."""

    descriptor: int
    size: int  # in bytes


def deadline(seconds: float) -> int:
    return layout.FOR_EVER if seconds == math.inf else time.monotonic_ns() + int(seconds * SECOND)


class Counters:
    """Gives each filter and service one of the program's counters, for as long as it is in force."""

    def __init__(self, counters: Map, by_reason: Counter[str]) -> None:
        self.indexes: dict[Name, int] = {None: layout.BLOCKED}
        self._map = counters
        self._by_reason = by_reason
        self._free = list(range(layout.FIRST_FREE_COUNTER, MAX_COUNTERS))
        self._last = [(0, 0)] * MAX_COUNTERS
        self._owed: dict[Name, tuple[int, int]] = {}  # packets and bytes that are read, and not yet taken
        self._cores = possible_cores()

    def index_of(self, name: Name) -> int:
        if name not in self.indexes:
            self.indexes[name] = self._free.pop(0)
        return self.indexes[name]

    def read(self) -> None:
        for name, index in self.indexes.items():
            by_core = COUNT.iter_unpack(self._map.get(INDEX.pack(index), self._cores * COUNT.size))
            total = tuple(map(sum, zip(*by_core, strict=True)))
            packets, size = map(operator.sub, total, self._last[index])
            self._last[index] = total[0], total[1]
            self._by_reason[name.reason if name else "blocked"] += packets
            if name and packets:
                owed_packets, owed_size = self._owed.get(name, (0, 0))
                self._owed[name] = owed_packets + packets, owed_size + size

    def take(self, kind: type[NameT]) -> dict[NameT, tuple[int, int]]:
        """What each of this kind has dropped since it was last taken."""
        self.read()
        return {name: self._owed.pop(name) for name in list(self._owed) if isinstance(name, kind)}

    def release(self, names: Collection[Name]) -> None:
        if names:
            self.read()
            self._free += [self.indexes.pop(name) for name in names]


class PrefixList:
    """One of the lists of networks. Its keys are kept here too, since the kernel is slow to list them."""

    def __init__(self, trie: Map) -> None:
        self.keys: set[bytes] = set()
        self._map = trie

    def add(self, seconds_left: Mapping[bytes, float]) -> None:
        live = {key: NUMBER.pack(deadline(seconds)) for key, seconds in seconds_left.items() if seconds > 0}
        self._map.put_all(live)
        self.keys.update(live)

    def remove(self, keys: Iterable[bytes]) -> None:
        held = self.keys.intersection(keys)
        self._map.delete_all(held)
        self.keys -= held


class Maps:
    def __init__(self, loaded: Loaded, by_reason: Counter[str]) -> None:
        """The program's drops are added to `by_reason` as they are read."""
        self.program, self.asks_conntrack, self._buckets = loaded
        self._maps = self.program.maps
        self.syn_cache = SharedCache(self._maps["syn_cache"].descriptor, self._buckets * WAYS * NUMBER.size)
        self.counters = Counters(self._maps["counters"], by_reason)
        self._blocked, self._spared = PrefixList(self._maps["blocked"]), PrefixList(self._maps["spared"])
        self._filters: set[FilterName] = set()
        self._services: dict[bytes, tuple[Service, int]] = {}  # and when each lapses

    def close(self) -> None:
        self.counters.read()
        self.program.close()

    def set_settings(self, seed: int, challenges_per_second: int) -> None:
        self._maps["settings"].put(ONLY, layout.settings(seed, self._buckets, challenges_per_second))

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

    def set_filters(self, rows: Iterable[tuple[KernelFilter, Row]]) -> None:
        """Rows beyond the most are left to the chains."""
        kept, packed, names = list(islice(rows, MAX_ROWS)), b"", set()
        while kept and kept[-1][1].action is RowAction.PASS:
            kept.pop()
        for each, row in kept:
            reason = "flood_filter" if each.is_automatic else "filter"
            name = FilterName(each.id, str(each.filter.match.to) if each.public else "", reason)
            until = deadline(math.inf if each.expires is None else each.expires - time.time())
            packed += row.pack(until, self.counters.index_of(name))
            names.add(name)
        if kept:
            self._maps["filters"].put(ONLY, packed.ljust(MAX_ROWS * ROW.size, b"\0"))
        elif self._filters:
            self._maps["filters"].delete_all([ONLY])
        self.counters.release(self._filters - names)
        self._filters = names

    def set_services(self, updates: Iterable[tuple[SetUpdate, str]]) -> None:
        """Each has its server's inner address. Those for which there is no room are left to the workers."""
        for update, inner in updates:
            what, until = update.interception, deadline(update.seconds)
            key = layout.endpoint(ip_network(what.server if what else update.prefix)[0], update.port)
            key = layout.question_key(key, ip_network(update.prefix)) if what else key
            reason = "dns_drop" if what else "tcp_syn_retry"
            name = Service(update.action, update.prefix, update.port, inner, reason, key)
            if key in self._services and self._services[key][0] != name:
                self._remove_services([key])
            if key in self._services or len(self._services) < MAX_SERVICES:
                lease = LEASE.pack(until, *map(self.counters.index_of, _counters_of(name)))
                rest = layout.question(what) if what else NUMBER.pack(update.action is Action.XDP_CHALLENGE)
                self._map_of(name).put(key, lease + rest)
                self._services[key] = name, until
        self._remove_services([key for key, (_, until) in self._services.items() if until <= deadline(0)])

    def clear_syn_services(self) -> None:
        self._remove_services(
            [key for key, (name, _) in self._services.items() if name.action in SYN_HANDOVERS]
        )

    def take_samples(self) -> list[Sample]:
        inner = {index: name.inner for name, index in self.counters.indexes.items() if name}
        samples = []
        for _ in range(MAX_SAMPLES):
            if not (value := self._maps["samples"].pop(SAMPLE.size)):
                break
            at, counter, weight, size, datagram = SAMPLE.unpack(value)
            samples.append(Sample(at, inner.get(counter, ""), weight, datagram[:size]))
        return samples

    def _map_of(self, service: Service) -> Map:
        return self._maps["services" if service.action in SYN_HANDOVERS else "questions"]

    def _remove_services(self, keys: list[bytes]) -> None:
        removed = [self._services.pop(key)[0] for key in keys]
        for each in removed:
            self._map_of(each).delete_all([each.key])
        self.counters.release([name for each in removed for name in _counters_of(each)])


def _counters_of(service: Service) -> tuple[Service, Service]:
    """For the packets that are dropped, and for those that are answered."""
    return service, service._replace(
        reason="tcp_syn_challenge" if service.action in SYN_HANDOVERS else "dns_slip"
    )
