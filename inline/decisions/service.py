"""The decisions of a running gateway. Lives in the supervisor's event loop, and never blocks it.

Its callers and subscribers deal in wall times. Inside, all runs on a clock that cannot be stepped.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from inline.decisions.clock import Clock
from inline.decisions.feeds.sync import FeedSync
from inline.decisions.host import own_addresses
from inline.decisions.index import DecisionIndex
from inline.decisions.ipset_sync import IpsetSync, Mirror, allow_entries
from inline.decisions.kafka.messages import OnFilter
from inline.decisions.model import Decision, DecisionType
from inline.decisions.needed_hosts import dependencies
from inline.decisions.paused_gc import SLICE, few_collections, slices
from inline.decisions.prefix import Prefix
from inline.decisions.record import Record
from inline.decisions.safeguards import Refusal, Safeguards
from inline.decisions.store_sync import StoreSync
from inline.decisions.table import Changes, DecisionTable
from inline.errors import InlineError
from inline.kernel.firewall.address_sets import Entry
from inline.metrics import MetricSample, counter, gauge, table_metrics
from inline.rules import Rules
from inline.rules.kafka import KafkaRules
from inline.tasks import cancel_all, repeat
from inline.units import duration_text

if TYPE_CHECKING:
    from inline.decisions.kafka.sync import KafkaSync

Subscriber = Callable[[list[Decision], list[Decision]], object]
BATCH_SECONDS = 0.05
MOST_TO_WAIT_FOR = 120_000  # stored decisions; the start goes on without more
ANCHOR_SECONDS = 3600
LOOK_UP_SECONDS = 300
TABLE = "automatic_decisions"

IN_FORCE = gauge("inline_decisions", "Run-time decisions in force.", "type")
REFUSED = counter(
    "inline_decisions_refused_total",
    "Decisions from traffic or other gateways that were not taken.",
    "reason",
)
UNSAVED = gauge("inline_decisions_unsaved", "Changes that are in force, but not yet in the store.")
STORE_UP = gauge("inline_decision_store_up", "Whether the last use of the store worked.")
STORE_REPAIRS = counter("inline_decision_store_repairs_total", "Damaged stores that were set aside.")
SET_REPAIRS = counter("inline_decision_set_repairs_total", "Times that another tool emptied the ipsets.")
FAILURES = counter(
    "inline_decision_failures_total", "Failed attempts to use the store or to fill the ipsets.", "part"
)

log = logging.getLogger(__name__)


class DecisionService:
    def __init__(self, rules: Rules, sets: type[IpsetSync] = IpsetSync) -> None:
        self.on_filter_message: OnFilter | None = None  # called in Kafka's thread; set it before `start`
        self._rules = rules
        self._own_addresses: frozenset[Prefix] = frozenset()
        self._dependencies: dict[Prefix, str] = {}
        self._dependencies_known = asyncio.Event()
        self._dependencies_wanted = asyncio.Event()
        self._clock = Clock()
        self._table = DecisionTable(rules)
        self._store = StoreSync(rules.gateway.state_dir, self._table, self._clock)
        self._exchanging = asyncio.Lock()
        self._kernel = sets(self._table.index, self._clock)
        self._kafka: KafkaSync | None = None
        self._feeds = FeedSync(
            rules.gateway.state_dir, self._table, self._commit, self._clock, self._dependencies_known
        )
        self._subscribers: list[Subscriber] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._loading: asyncio.Task[None] | None = None
        self._is_cut_short = False  # by a stop, before all was loaded
        self._told_lead = 0
        self._anchor_wanted = asyncio.Event()

    @property
    def kafka(self) -> "KafkaSync | None":
        """The link to the other gateways, if decisions are shared."""
        return self._kafka if self._rules.kafka and self._rules.kafka.decision_topic else None

    @property
    def is_loading(self) -> bool:
        return self._loading is not None and not self._loading.done()

    async def allowed(self, rules: Rules) -> list[Entry]:
        """What the kernel must allow before these rules limit anything. It can be asked before `start`."""
        stored = await self._store.allows()
        lists = await asyncio.to_thread(DecisionIndex, rules)
        return await asyncio.to_thread(allow_entries, lists, stored, self._clock.now())

    async def start(self) -> None:
        """Returns with the stored decisions in force, unless they are so many that the rest would wait long.

        A faulty store or broker does not stop it.
        """
        self._dependencies = dependencies(self._rules, look_up=False)
        await self._watch_addresses()
        if self._rules.kafka:
            self._kafka = self._connect(self._rules.kafka)
        is_long = await self._store.count() > MOST_TO_WAIT_FOR
        self._loading = asyncio.create_task(self._load(is_long))
        if is_long:
            log.info("the stored decisions are still being loaded; the allows among them are in force")
            self._loading.add_done_callback(lambda _: log.info("the stored decisions are loaded"))
        else:
            await self._loaded()

    async def _load(self, is_long: bool) -> None:
        try:
            if is_long:
                await self._kernel.fill_early(self._store.own_blocks)
            await self.refresh()
            await self._feeds.apply(self._rules.decisions.feed)
        except Exception:
            log.exception("a bug in loading the decisions")
        if self._kafka:
            self._kafka.start()
        self._tasks = [
            # The store is polled too, in case a command was killed between writing it and telling us.
            repeat(self._exchange, 4, self._store.wanted, BATCH_SECONDS),
            repeat(self._expire, 1),
            repeat(self._follow_wall_clock, 1),
            repeat(self._watch_addresses, 4),
            repeat(self._watch_dependencies, LOOK_UP_SECONDS, self._dependencies_wanted),
            repeat(self._renew_anchor, ANCHOR_SECONDS, self._anchor_wanted),
            repeat(self._kernel.push, 4, self._kernel.wanted, BATCH_SECONDS),
        ]

    async def stop(self) -> None:
        self._is_cut_short = self.is_loading
        await self._loaded()
        await self._feeds.stop()
        if self._kafka:
            await self._kafka.stop()
            self._kafka = None
        # A thread cannot be cancelled, and one left running could bring the sets back after their removal.
        async with self._exchanging, self._kernel.busy:
            await cancel_all(self._tasks)
        if self._tasks:
            self._tasks = []
            await self.refresh()
            await self._renew_anchor()

    async def apply(self, rules: Rules) -> None:
        self._rules = rules
        if self._kafka and rules.kafka:
            self._kafka.apply(rules.kafka)
        await self._loaded()
        self._dependencies_known.clear()
        self._dependencies_wanted.set()
        await self._review()
        await self._feeds.apply(rules.decisions.feed)
        await self.resync()

    async def add(self, decisions: Iterable[Decision]) -> list[Decision]:
        """Returns those that were taken. The store, the kernel and the fleet follow in the background."""
        taken: list[Decision] = []
        lead = self._wall_lead()
        for part in slices([decision.shifted(-lead) for decision in decisions]):
            changes = self._table.propose(part, self._clock.now())
            self._commit(changes)
            taken += changes.added.values()
            await asyncio.sleep(0)
        return self._by_wall(taken)

    async def remove(self, decisions: Iterable[Decision]) -> None:
        for part in slices(list(decisions)):
            self._commit(self._table.withdraw(part, self._clock.now()))
            await asyncio.sleep(0)
        await self.refresh()

    async def refresh(self) -> None:
        """Returns once the store, the table and the kernel agree, or have failed to."""
        with few_collections:
            await self._exchange()
            if not self._is_cut_short:
                await self._kernel.push()

    async def resync(self) -> None:
        """Fill the ipsets anew."""
        await self._loaded()
        self._kernel.forget_kernel()
        await self._kernel.push()

    def mirror_lists(self, mirror: Mirror) -> None:
        """It is called, in a thread, with each change that the ipsets are about to be given."""
        self._kernel.mirror = mirror

    def subscribe(self, callback: Subscriber) -> None:
        """It is called with what was added and what was removed; a mirror applies the removals first."""
        self._subscribers.append(callback)

    def in_force(self) -> list[Decision]:
        now = self._clock.now()
        return self._by_wall(decision for decision in self._table.index if decision.expires > now)

    def about(self, address: object) -> list[Decision]:
        return self._by_wall(self._table.index.about(Prefix.parse(str(address)), self._clock.now()))

    def static_about(self, address: object) -> list[dict[str, Any]]:
        """The entries of the rules file that cover the address, in the form of `Decision.to_json`."""
        wanted, index = Prefix.parse(str(address)), self._table.index
        networks = [
            wider for each in (wanted, *index.translations.inner(wanted)) for wider in each.and_wider()
        ]
        return [
            dict.fromkeys(Decision._fields)
            | {"address": str(network), "type": kind.value, "origin": "rules", "reason": "", "site": site}
            for site, lists in [(None, index.global_lists), *index.site_lists.items()]
            for kind, listed in lists.listed.items()
            for network in listed.intersection(networks)
        ]

    def report(self, fields: Mapping[str, Any]) -> None:
        if self._kafka:
            self._kafka.report(fields)

    def status(self) -> dict[str, Any]:
        counts = self._table.index.counts
        return {
            "in_force": {kind.value: counts[kind] for kind in DecisionType},
            "loading": self.is_loading,
            "unsaved": self._store.unsaved,
            "store_fault": self._store.attempts.fault or None,
            "store_repair": self._store.store.last_repair,
            "kernel_fault": self._kernel.attempts.fault or None,
            "feeds": self._feeds.status(),
            "kafka": self._kafka and self._kafka.status(),
        }

    def metrics(self) -> list[MetricSample]:
        table, store = self._table, self._store
        return [
            *(IN_FORCE.sample(table.index.counts[kind], kind.value) for kind in DecisionType),
            *(REFUSED.sample(table.refusals[why], why.value) for why in Refusal),
            *table_metrics(TABLE, table.automatic, self._rules.decisions.max_automatic, table.evictions),
            UNSAVED.sample(store.unsaved),
            STORE_UP.sample(int(not store.attempts.fault)),
            STORE_REPAIRS.sample(store.store.repairs),
            SET_REPAIRS.sample(self._kernel.repairs),
            FAILURES.sample(store.attempts.failures, "store"),
            FAILURES.sample(self._kernel.attempts.failures, "kernel"),
            *self._feeds.metrics(),
            *(self._kafka.metrics() if self._kafka else ()),
        ]

    def _connect(self, rules: KafkaRules) -> "KafkaSync":
        try:
            from inline.decisions.kafka.sync import KafkaSync
        except ImportError:
            raise InlineError("[kafka] needs confluent-kafka: pip install 'inline-gateway[kafka]'") from None
        return KafkaSync(rules, self._table, self._commit, self._clock, self.on_filter_message)

    def _commit(self, changes: Changes, *, from_store: bool = False) -> None:
        self._store.note(changes, from_store=from_store)
        self._kernel.note(changes)
        if self._kafka:
            self._kafka.share(changes)
        if changes.added or changes.removed:
            self._tell(self._by_wall(changes.added.values()), self._by_wall(changes.removed.values()))

    def _tell(self, added: list[Decision], removed: list[Decision]) -> None:
        for subscriber in self._subscribers:
            subscriber(added, removed)

    def _by_wall(self, decisions: Iterable[Decision]) -> list[Decision]:
        lead = self._wall_lead()
        return [decision.shifted(lead) for decision in decisions] if lead else list(decisions)

    def _wall_lead(self) -> int:
        self._table.wall_lead = self._clock.wall_lead()
        return self._table.wall_lead

    async def _follow_wall_clock(self) -> None:
        """After a step, the mirrors are told each decision's new wall time."""
        if step := self._wall_lead() - self._told_lead:
            self._told_lead += step
            way = "forward" if step > 0 else "back"
            log.warning(
                "the clock went %s by %s; decisions keep the time that they had left",
                way,
                duration_text(abs(step)),
            )
            self._anchor_wanted.set()
            for keys in slices(list(self._table.records)):
                now, records = self._clock.now(), filter(None, map(self._table.records.get, keys))
                self._tell(self._by_wall(record.decision for record in records if record.in_force(now)), [])
                await asyncio.sleep(0)

    async def _renew_anchor(self) -> None:
        async with self._exchanging:
            await self._store.renew_anchor()

    async def _loaded(self) -> None:
        if self._loading:
            await asyncio.wait([self._loading])

    async def _exchange(self) -> None:
        async with self._exchanging:
            with few_collections:
                fresh = await self._store.exchange()
                # The kernel gets a long list once, and not again after each slice.
                async with self._kernel.busy if len(fresh) > SLICE else nullcontext():
                    for records in slices(fresh):
                        if self._is_cut_short:
                            return
                        self._take_stored(records)
                        await asyncio.sleep(0)

    def _take_stored(self, records: Sequence[Record]) -> None:
        changes = self._table.merge(records, self._clock.now())
        if len(changes.written) < len(records):
            # Rows that have expired, or that today's rules refuse, leave the store.
            held = self._table.records
            changes.forgotten |= {row.decision.key: row for row in records if row.decision.key not in held}
        self._commit(changes, from_store=True)

    async def _expire(self) -> None:
        while self._table.is_due(self._clock.now()):
            self._commit(self._table.expire(self._clock.now(), SLICE))
            await asyncio.sleep(0)

    async def _watch_addresses(self) -> None:
        with suppress(OSError):
            if (addresses := await asyncio.to_thread(own_addresses)) != self._own_addresses:
                self._own_addresses = addresses
                await self._review()

    async def _watch_dependencies(self) -> None:
        found = await asyncio.to_thread(dependencies, self._rules, look_up=True)
        if found != self._dependencies:
            self._dependencies = found
            await self._review()
        if not self._dependencies_wanted.is_set():
            self._dependencies_known.set()

    async def _review(self) -> None:
        self._table.apply(self._rules, Safeguards(self._rules, self._own_addresses, self._dependencies))
        for keys in slices(list(self._table.records)):
            self._commit(self._table.review(keys, self._clock.now()))
            await asyncio.sleep(0)
