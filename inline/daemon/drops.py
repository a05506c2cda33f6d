"""Keeps the account of what was dropped, whether by a worker or by the kernel, and saves it now and then."""

import asyncio
import logging
import time
from collections import Counter
from functools import lru_cache

from inline.attacks.drops import ANY_SERVER, HOUR, MAX_EPISODES, DropStore, Hour, Key
from inline.attacks.record import Json, Network
from inline.daemon.kernel_tables import UNFINISHED
from inline.daemon.pool import WorkerPool
from inline.daemon.worker_messages import GetHeaviest
from inline.daemon.worker_slot import UNJUDGED
from inline.engine.drops import Drops
from inline.engine.events import Episode
from inline.engine.floods.filter import Match
from inline.engine.hosts import Hosts
from inline.engine.leases import Action, Lease
from inline.engine.outcome import BLOCKED, REASONS, VERDICTS
from inline.errors import InlineError
from inline.kernel.enforcer import Growth
from inline.kernel.firewall.install import BLOCKED_PACKETS
from inline.metrics import MetricSample, counter
from inline.rules import Rules
from inline.rules.values import network_text
from inline.units import MEBIBYTE, SECOND
from inline.wire.address import address_of, address_text

SAVING_SECONDS = 10
MAX_UNSAVED_HOURS = 48
# Their match names only a client. The guard knows the server, and counts them when it is charged.
COUNTED_BY_GUARD = (Action.DROP_QUERIES, Action.DROP_RESPONSES)

BY_HOST = counter(
    "inline_host_limited_packets_total",
    "Packets of one `[[host]]` that were dropped or slipped, or that only report-only accepted.",
    "host",
    "verdict",
    "reason",
)

log = logging.getLogger(__name__)


class DropService:
    def __init__(self, rules: Rules, pool: WorkerPool) -> None:
        self.store_fault: str | None = None
        self._pool = pool
        self._store = DropStore(rules.gateway.state_dir)
        self._unsaved: dict[int, Hour] = {}
        self._saving = asyncio.Lock()
        self._by_host = Counter[tuple[str, str, str]]()
        self._growth = Growth[tuple[str, tuple[str, ...]]]()
        self._episodes_read_at = 0
        self._pruned_for = 0  # the hour
        self.apply(rules)

    def apply(self, rules: Rules) -> None:
        self._rules, self._hosts, self._pruned_for = rules, Hosts(rules), 0
        names = set(self._hosts.names)
        self._by_host = Counter({key: count for key, count in self._by_host.items() if key[0] in names})

    def receive(self, drops: list[Drops]) -> None:
        for high, low, verdict, reason, packets in drops:
            if verdict in VERDICTS and reason in REASONS:
                key = Key(_address_text(high, low) if high or low else ANY_SERVER, verdict, reason)
                self._add(key, self._hosts.name_of((high, low)), packets)

    def count_leased(self, lease: Lease, verdict: str, reason: str, packets: int) -> None:
        if lease.action in COUNTED_BY_GUARD:
            return
        server = lease.match.to if lease.origin == "automatic" else self._server_in(lease.match)
        if server is None:
            self._add(Key(ANY_SERVER, verdict, reason), "", packets)
        else:
            first, last = (self._hosts.name_of(address_of(server[at])) for at in (0, -1))
            self._add(Key(network_text(server), verdict, reason), first if first == last else "", packets)

    def count_unleased(self, samples: list[MetricSample]) -> None:
        """The kernel has one counter of each of these for the whole gateway."""
        keys = {(each.metric, each.labels): key for each in samples if (key := self._key_of(each))}
        readings = {
            (name, labels): (int(value), 0) for name, labels, value in samples if (name, labels) in keys
        }
        for series, packets, _ in self._growth.read(self._growth.last | readings):
            self._add(keys[series], "", packets)

    async def read(self, since: float) -> tuple[dict[int, Hour], int | None]:
        async with self._saving:
            hours, oldest = await asyncio.to_thread(self._store.read, log.warning, since)
            for start, unsaved in self._unsaved.items():
                if start + HOUR > since:
                    hours.setdefault(start, Hour()).include(unsaved)
            return hours, min(self._unsaved, default=None) if oldest is None else oldest

    async def save(self) -> None:
        # Shielded, since a write that is cancelled would go on in its thread, and then be made again.
        await asyncio.shield(self._save())

    def metrics(self) -> list[MetricSample]:
        return [BY_HOST.sample(count, *labels) for labels, count in self._by_host.items()]

    def _add(self, key: Key, host: str, packets: int) -> None:
        if packets > 0:
            self._this_hour().add(key, packets)
            if host:
                self._by_host[host, key.verdict, key.reason] += packets

    def _this_hour(self) -> Hour:
        start = int(time.time()) // HOUR * HOUR
        if start not in self._unsaved:
            if len(self._unsaved) >= MAX_UNSAVED_HOURS:
                del self._unsaved[min(self._unsaved)]
            self._unsaved[start] = Hour()
        return self._unsaved[start]

    def _server_in(self, match: Match) -> Network | None:
        """An operator's filter may name a server at either end, or by an address that DNAT will change."""
        servers = self._rules.gateway.servers
        ends = (each for each in (match.to, match.source) if each)
        return next((end for end in ends if any(map(end.overlaps, servers))), None)

    def _key_of(self, sample: MetricSample) -> Key | None:
        rules = self._rules
        if sample.metric == BLOCKED_PACKETS.name:
            return Key(ANY_SERVER, "drop" if sample.labels == ("drop",) else "accept", BLOCKED.name)
        if sample.metric == UNFINISHED.name and rules.floods and not rules.only_reports(rules.floods):
            return Key(ANY_SERVER, "drop", "unfinished_fragment")
        is_unjudged = sample.metric == UNJUDGED.name and sample.labels[1] == "dropped"
        return Key(ANY_SERVER, "drop", "unjudged") if is_unjudged else None

    async def _save(self) -> None:
        async with self._saving:
            if self._unsaved:
                await self._read_episodes()
            for start in sorted(self._unsaved):
                hour = self._unsaved.pop(start)
                try:
                    await asyncio.to_thread(self._store.add, start, hour)
                except InlineError as error:
                    self._unsaved.setdefault(start, Hour()).include(hour)
                    self.store_fault = str(error)
                    raise
            self.store_fault = None
            if self._pruned_for != (now := int(time.time()) // HOUR):
                self._pruned_for, limits = now, self._rules.attacks
                await asyncio.to_thread(self._store.prune, limits.keep, limits.quota_mib * MEBIBYTE)

    async def _read_episodes(self) -> None:
        since, self._episodes_read_at = self._episodes_read_at, time.monotonic_ns()
        answers = await self._pool.ask_all(GetHeaviest(since, MAX_EPISODES))
        episodes = [episode_json(Episode(*row)) for rows in answers.values() for row in rows]
        self._this_hour().include(Hour(episodes=episodes))


def wall_time(monotonic_ns: int) -> float:
    return round(time.time() - (time.monotonic_ns() - monotonic_ns) / SECOND, 3)


def episode_json(episode: Episode) -> Json:
    times = {"first": wall_time(episode.first), "last": wall_time(episode.last)}
    return {**episode._asdict(), **times, "meaning": REASONS[episode.reason].meaning}


@lru_cache(maxsize=4096)
def _address_text(high: int, low: int) -> str:
    return address_text((high, low))
