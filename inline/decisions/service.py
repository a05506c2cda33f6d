"""The decisions of a running gateway. Lives in the supervisor's event loop, and never blocks it."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from inline.decisions import metrics
from inline.decisions.host import own_addresses
from inline.decisions.ipset_sync import IpsetSync
from inline.decisions.model import Decision, DecisionType
from inline.decisions.paused_gc import SLICE, few_collections, slices
from inline.decisions.prefix import Prefix
from inline.decisions.record import Record
from inline.decisions.safeguards import Refusal
from inline.decisions.store_sync import StoreSync
from inline.decisions.table import Changes, DecisionTable
from inline.errors import InlineError
from inline.metrics import MetricSample, table_metrics
from inline.rules import Rules
from inline.rules.kafka import KafkaRules
from inline.tasks import repeat

if TYPE_CHECKING:
    from inline.decisions.kafka.sync import KafkaSync

Subscriber = Callable[[list[Decision], list[Decision]], object]
BATCH_SECONDS = 0.05
TABLE = "automatic_decisions"


class DecisionService:
    def __init__(self, rules: Rules, kernel: bool = True) -> None:
        self._rules = rules
        self._own_addresses: frozenset[Prefix] = frozenset()
        self._table = DecisionTable(rules)
        self._store = StoreSync(rules.gateway.state_dir, self._table)
        self._exchanging = asyncio.Lock()
        self._kernel = IpsetSync(self._table.index) if kernel else None
        self._kafka: KafkaSync | None = None
        self._subscribers: list[Subscriber] = []
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Returns with the stored decisions in force. A faulty store or broker does not stop it."""
        await self._watch_addresses()
        await self.refresh()
        if self._rules.kafka:
            self._kafka = self._connect(self._rules.kafka)
            self._kafka.start()
        self._tasks = [
            # The store is polled too, in case a command was killed between writing it and telling us.
            repeat(self._exchange, 1, self._store.wanted, BATCH_SECONDS),
            repeat(self._expire, 0.25),
            repeat(self._watch_addresses, 5),
        ]
        if self._kernel:
            self._tasks.append(repeat(self._kernel.push, 2, self._kernel.wanted, BATCH_SECONDS))

    async def stop(self) -> None:
        if self._kafka:
            await self._kafka.stop()
            self._kafka = None
        # A thread cannot be cancelled, and one left running could bring the sets back after their removal.
        async with self._exchanging, self._kernel_held():
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._tasks:
            self._tasks = []
            await self.refresh()

    async def apply(self, rules: Rules) -> None:
        self._rules = rules
        if self._kafka and rules.kafka:
            self._kafka.apply(rules.kafka)
        await self._review()
        await self.resync()

    async def add(self, decisions: Iterable[Decision]) -> list[Decision]:
        """Returns those that were taken. The store, the kernel and the fleet follow in the background."""
        taken: list[Decision] = []
        for part in slices(list(decisions)):
            changes = self._table.propose(part, time.time())
            self._commit(changes)
            taken += changes.added.values()
            await asyncio.sleep(0)
        return taken

    async def remove(self, decisions: Iterable[Decision]) -> None:
        for part in slices(list(decisions)):
            self._commit(self._table.withdraw(part, time.time()))
            await asyncio.sleep(0)
        await self.refresh()

    async def refresh(self) -> None:
        """Returns once the store, the table and the kernel agree, or have failed to."""
        with few_collections:
            await self._exchange()
            if self._kernel:
                await self._kernel.push()

    async def resync(self) -> None:
        """Fill the ipsets anew."""
        if self._kernel:
            self._kernel.forget_kernel()
            await self._kernel.push()

    def subscribe(self, callback: Subscriber) -> None:
        """It is called with what was added and what was removed; a mirror applies the removals first."""
        self._subscribers.append(callback)

    def in_force(self) -> list[Decision]:
        now = time.time()
        return [decision for decision in self._table.index if decision.expires > now]

    def about(self, address: object) -> list[Decision]:
        return self._table.index.about(Prefix.parse(str(address)), time.time())

    def static_about(self, address: object) -> list[dict[str, Any]]:
        """The entries of the rules file that cover the address, in the form of `Decision.to_json`."""
        wanted, index = Prefix.parse(str(address)), self._table.index
        networks = [wanted.widened(length) for length in range(wanted.length + 1)]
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
        kafka, counts = self._kafka, self._table.index.counts
        return {
            "in_force": {kind.value: counts[kind] for kind in DecisionType},
            "unsaved": self._store.unsaved,
            "store_fault": self._store.health.fault or None,
            "kernel_fault": self._kernel.health.fault or None if self._kernel else None,
            "kafka": kafka
            and {
                "name": kafka.name,
                "connected": kafka.connected,
                "caught_up": kafka.caught_up,
                "unsent": kafka.unsent,
                "last_fault": kafka.last_fault,
            },
        }

    def metrics(self) -> list[MetricSample]:
        table, store, kafka = self._table, self._store, self._kafka
        samples = [
            *(metrics.IN_FORCE.sample(table.index.counts[kind], kind.value) for kind in DecisionType),
            *(metrics.REFUSED.sample(table.refusals[why], why.value) for why in Refusal),
            *table_metrics(TABLE, table.automatic, self._rules.decisions.max_automatic, table.evictions),
            metrics.UNSAVED.sample(store.unsaved),
            metrics.STORE_UP.sample(int(not store.health.fault)),
            metrics.STORE_REPAIRS.sample(store.store.repairs),
            metrics.SET_REPAIRS.sample(self._kernel.repairs if self._kernel else 0),
            metrics.FAILURES.sample(store.health.failures, "store"),
            metrics.FAILURES.sample(self._kernel.health.failures if self._kernel else 0, "kernel"),
        ]
        if kafka:
            samples += [
                metrics.KAFKA_UP.sample(int(kafka.connected)),
                metrics.KAFKA_UNSENT.sample(kafka.unsent),
            ]
            samples += [
                metrics.KAFKA_MESSAGES.sample(kafka.outcomes[kind, outcome], kind, outcome)
                for kind, outcomes in metrics.KAFKA_OUTCOMES.items()
                for outcome in outcomes
            ]
        return samples

    def _connect(self, rules: KafkaRules) -> "KafkaSync":
        try:
            from inline.decisions.kafka.sync import KafkaSync
        except ImportError:
            raise InlineError("[kafka] needs confluent-kafka: pip install 'inline-gateway[kafka]'") from None
        return KafkaSync(rules, self._table, self._commit)

    def _commit(self, changes: Changes, *, from_store: bool = False) -> None:
        self._store.note(changes, from_store=from_store)
        if self._kernel:
            self._kernel.note(changes)
        if self._kafka:
            self._kafka.share(changes)
        if changes.added or changes.removed:
            for subscriber in self._subscribers:
                subscriber(list(changes.added.values()), list(changes.removed.values()))

    async def _exchange(self) -> None:
        async with self._exchanging:
            with few_collections:
                fresh = await self._store.exchange()
                # The kernel gets a long list once, and not again after each slice.
                async with self._kernel_held() if len(fresh) > SLICE else nullcontext():
                    for records in slices(fresh):
                        self._take_stored(records)
                        await asyncio.sleep(0)

    def _kernel_held(self) -> AbstractAsyncContextManager[None]:
        return self._kernel.busy if self._kernel else nullcontext()

    def _take_stored(self, records: Sequence[Record]) -> None:
        changes = self._table.merge(records, time.time())
        if len(changes.written) < len(records):
            # Rows that have expired, or that today's rules refuse, leave the store.
            held = self._table.records
            changes.forgotten |= {row.decision.key: row for row in records if row.decision.key not in held}
        self._commit(changes, from_store=True)

    async def _expire(self) -> None:
        while self._table.is_due(time.time()):
            self._commit(self._table.expire(time.time(), SLICE))
            await asyncio.sleep(0)

    async def _watch_addresses(self) -> None:
        with suppress(OSError):
            if (addresses := await asyncio.to_thread(own_addresses)) != self._own_addresses:
                self._own_addresses = addresses
                await self._review()

    async def _review(self) -> None:
        self._table.apply(self._rules, self._own_addresses)
        for keys in slices(list(self._table.records)):
            self._commit(self._table.review(keys, time.time()))
            await asyncio.sleep(0)
