"""The daemon's list of the filters in force, of all three origins, with what each has dropped."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import Any, Protocol

from inline.decisions.clock import Clock
from inline.engine.events import FilterUpdate
from inline.errors import InlineError
from inline.filters.store import FilterStore, ManualFilter, operators_filters
from inline.kernel.firewall.filter_chains import KernelFilter
from inline.kernel.firewall.filter_writer import Counts, FilterWriter
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.rules.filters import MAX_FILTERS, FilterRules

ORIGINS = ("static", "manual", "automatic")
ACTIONS = ("drop", "report")
IN_FORCE = gauge("inline_filters", "Filters in force.", "origin")
PACKETS = counter(
    "inline_filtered_packets_total",
    "Packets that filters dropped, or only counted under report-only.",
    "origin",
    "action",
)
BYTES = counter("inline_filtered_bytes_total", "The size of those packets.", "origin", "action")

log = logging.getLogger(__name__)


class Enforcer(Protocol):
    """What drops some of the filters' packets before the chains see them."""

    def set_filters(self, filters: Sequence[KernelFilter]) -> None: ...
    def take_filter_counts(self) -> Counts: ...


class FilterService:
    def __init__(self, rules: Rules, xdp: Enforcer | None = None) -> None:
        self.changed = asyncio.Event()
        self.store_fault: str | None = None
        self.has_chains = False
        self._rules = rules
        self._store = FilterStore(rules.gateway.state_dir, partial(log.error, "%s"))
        self._clock = Clock()
        self._wall_lead = 0  # when the store was read
        self._writer = FilterWriter()
        self._xdp = xdp
        self._writing = asyncio.Lock()
        self._stored: list[ManualFilter] = []
        self._operators: list[KernelFilter] = []
        self._automatic: dict[str, tuple[KernelFilter, float]] = {}  # and when it lapses, on a steady clock
        self._asked: list[KernelFilter] | None = None  # what the kernel has, if that is known
        self._counts: dict[str, tuple[int, int]] = {}  # the packets and bytes of each, by id
        self._packets: Counter[tuple[str, str]] = Counter()  # by origin and action
        self._bytes: Counter[tuple[str, str]] = Counter()

    @property
    def manual(self) -> list[FilterRules]:
        return [each.table for each in self._stored]

    async def load(self) -> None:
        """Read the store. If it cannot be read, the filters that were read before stay."""
        self._wall_lead = self._clock.wall_lead()
        try:
            self._stored, self.store_fault = await asyncio.to_thread(self._store.read), None
        except InlineError as error:
            if self.store_fault != str(error):
                log.error("%s", error)
            self.store_fault = str(error)

    def needs_chains(self, rules: Rules) -> bool:
        return bool(rules.floods or rules.filter or self._stored)

    async def apply(self, rules: Rules) -> None:
        """Call once the chains that these rules and the manual filters need are in the kernel."""
        self._rules, self.has_chains = rules, self.needs_chains(rules)
        self._operators = operators_filters(rules, self._stored)
        if self.has_chains:
            await asyncio.to_thread(self._writer.fit, rules.gateway.servers)
        await self.sync()

    def receive(self, updates: Iterable[FilterUpdate]) -> None:
        for update in updates:
            public = ip_network(update.public) if update.public else None
            asked = KernelFilter(update.filter, time.time() + update.seconds, public=public)
            held = self._automatic.get(asked.id)
            if update.seconds > 0 and (held or len(self._automatic) < MAX_FILTERS):
                self._automatic[asked.id] = asked, time.monotonic() + update.seconds
            elif held and held[0].filter == update.filter:  # and not its successor, with another limit
                del self._automatic[asked.id]
            self.changed.set()

    async def prolong(self, seconds: int) -> None:
        """Keep the automatic filters in force while nobody renews them."""
        automatic = [each for each in self._in_force() if each.is_automatic]
        self.receive([FilterUpdate(each.filter, seconds, str(each.public or "")) for each in automatic])
        await self.sync()

    async def keep_up(self) -> None:
        """Carry out what has been asked for, and take out what has lapsed."""
        # The kernel ends a manual filter by the wall clock. The store knows how long each really has left.
        if self.has_chains and self._clock.wall_lead() != self._wall_lead:
            await self.load()
            await self.apply(self._rules)
        if self._in_force() != self._asked:
            await self.sync()

    async def sync(self) -> None:
        """Bring the kernel's filters, and our counts of them, up to date."""
        async with self._writing:
            before, filters, self._asked = self._asked or [], self._in_force(), None
            if self._xdp:
                self._xdp.set_filters(filters)
            if not self.has_chains or await asyncio.to_thread(self._writer.sync, filters):
                self._asked = filters
            counted = self._writer.take_counts()
            for total, more in zip(counted, self._xdp.take_filter_counts(), strict=True) if self._xdp else ():
                total.update(more)
            for name, each in {each.id: each for each in (*filters, *before)}.items():
                labels = each.filter.origin, ACTIONS[each.only_reports]
                self._packets[labels] += counted.packets[name]
                self._bytes[labels] += counted.size[name]
            earlier = {each.id: self._counts.get(each.id, (0, 0)) for each in filters}
            self._counts = {
                name: (packets + counted.packets[name], size + counted.size[name])
                for name, (packets, size) in earlier.items()
            }

    async def stop(self) -> None:
        """A write that a cancelled task left running must not put back what is about to be removed."""
        await asyncio.to_thread(self._writer.wait_until_idle)

    def to_json(self, address: IPv4Address | IPv6Address | None = None) -> list[dict[str, Any]]:
        """Every filter, or those that can drop packets to or from an address."""
        is_server = address is not None and any(address in server for server in self._rules.gateway.servers)

        def touches(each: KernelFilter) -> bool:
            to, source = each.filter.match.to, each.filter.match.source
            if address is None or any(network and address in network for network in (to, source)):
                return True
            is_same_family = to is None or to.version == address.version
            return source is None and is_same_family and (to is None or not is_server)

        return [
            each.to_json(*self._counts.get(each.id, (0, 0))) for each in self._in_force() if touches(each)
        ]

    def metrics(self) -> list[MetricSample]:
        in_force = Counter[str](each.filter.origin for each in self._in_force())
        labels = [(origin, action) for origin in ORIGINS for action in ACTIONS]
        return [
            *(IN_FORCE.sample(in_force[origin], origin) for origin in ORIGINS),
            *(PACKETS.sample(self._packets[each], *each) for each in labels),
            *(BYTES.sample(self._bytes[each], *each) for each in labels),
        ]

    def _in_force(self) -> list[KernelFilter]:
        rules, now, steady = self._rules, time.time(), time.monotonic()
        is_on = rules.floods is not None and not rules.only_reports(rules.floods)
        self._automatic = {name: held for name, held in self._automatic.items() if is_on and held[1] > steady}
        current = (each for each in self._operators if each.expires is None or each.expires > now)
        return [*current, *(each for each, _ in self._automatic.values())]
