"""Joins the table to Kafka. Nothing here makes the event loop wait for a broker.

A gateway sends only the versions that it made itself, so no message is ever passed on, and a
message that comes twice changes nothing.
"""

import asyncio
import logging
import socket
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from inline.decisions.clock import Clock
from inline.decisions.kafka import messages
from inline.decisions.kafka.client import BATCH, connect
from inline.decisions.model import BASKERVILLE, Decision, Key
from inline.decisions.record import Record
from inline.decisions.table import Changes, DecisionTable
from inline.rules.kafka import KafkaRules
from inline.tasks import repeat
from inline.text import printable
from inline.throttle import Throttle

STATUS_SECONDS = 19  # as Banjax sends it
RESEND_SECONDS = 86400  # so that a decision outlives the topic's retention
RETRY_SECONDS = 2
MAX_REPORTS_WAITING = 10_000

log = logging.getLogger(__name__)


@dataclass
class Batch:
    records: list[Record] = field(default_factory=list)
    commands: list[Decision] = field(default_factory=list)
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)


class KafkaSync:
    def __init__(
        self, rules: KafkaRules, table: DecisionTable, commit: Callable[[Changes], None], clock: Clock
    ) -> None:
        self.name = rules.name or socket.gethostname()
        self.outcomes: Counter[tuple[str, str]] = Counter()  # by kind of message, and what became of it
        self.last_fault: str | None = None
        self.caught_up = False
        self._throttle = Throttle()
        self._rules = rules
        self._table = table
        self._commit = commit
        self._clock = clock
        self._commands = messages.CommandReader(rules)
        self._producer, self._reader = connect(rules, self.name, self._fault)
        self._thread = ThreadPoolExecutor(1, "kafka")
        self._outbox: OrderedDict[Key, None] = OrderedDict()
        # What we held at the start waits until the topic has been read, since most of it is there.
        self._unconfirmed: set[Key] = set()
        self._in_flight: Counter[str] = Counter()
        self._retry_at = 0.0
        self._to_send = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def connected(self) -> bool:
        return self._reader.connected

    @property
    def unsent(self) -> int:
        return len(self._outbox) + len(self._unconfirmed) + self._in_flight["decision"]

    def start(self) -> None:
        self._unconfirmed = set(self._ours())
        self._tasks = [
            repeat(self._receive, 0),
            repeat(self._send, 0.1, self._to_send),
            repeat(self._send_status, STATUS_SECONDS),
            repeat(self._resend, RESEND_SECONDS),
        ]

    def apply(self, rules: KafkaRules) -> None:
        self._commands = messages.CommandReader(rules)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._send()
        # What has not left by then is in the store, and leaves after the next start.
        for _ in range(50):
            if not self.connected or not len(self._producer):
                break
            await asyncio.sleep(0.02)
            self._producer.poll(0)
        self._producer.purge()
        self._producer.poll(0)
        await asyncio.get_running_loop().run_in_executor(self._thread, self._reader.close)
        self._thread.shutdown()

    def share(self, changes: Changes) -> None:
        for key in changes.forgotten:
            self._outbox.pop(key, None)
        for key, record in changes.written.items() if self._tasks else ():
            if self._is_ours(record):
                self._outbox[key] = None
                self._to_send.set()

    def report(self, fields: Mapping[str, Any]) -> None:
        """Reports are dropped when the broker cannot keep up, and always leave room for decisions."""
        if not self._rules.report_topic:
            return
        with suppress(ValueError):
            payload = messages.write_report(fields, self.name, time.time())
            has_room = self._in_flight["report"] < MAX_REPORTS_WAITING
            if has_room and self._produce(self._rules.report_topic, messages.REPORT_KEY, payload, None):
                return
        self.outcomes["report", "failed"] += 1

    def _is_ours(self, record: Record) -> bool:
        # Baskerville chooses which gateways hear a command, but an operator's removal is for them all.
        wanted = record.removed or record.decision.origin != BASKERVILLE
        return record.local and wanted and bool(self._rules.decision_topic)

    def _ours(self) -> list[Key]:
        return [key for key, record in self._table.records.items() if self._is_ours(record)]

    def _fault(self, kind: str, details: str) -> None:
        self.last_fault = printable(details, 400)
        if self._throttle.allows(kind):
            log.warning("kafka: %s", self.last_fault)

    async def _receive(self) -> None:
        batch = await asyncio.get_running_loop().run_in_executor(self._thread, self._read)
        self.outcomes += batch.outcomes
        for record in batch.records if self._unconfirmed else ():
            held = self._table.records.get(record.decision.key)
            if held and record.changed >= held.changed:
                self._unconfirmed.discard(record.decision.key)
        now, lead = self._clock.now(), self._clock.wall_lead()
        self._commit(self._table.merge((record.shifted(-lead) for record in batch.records), now))
        self._commit(self._table.propose((decision.shifted(-lead) for decision in batch.commands), now))
        if not self.caught_up and self._reader.caught_up:
            self.caught_up = True
            self._outbox.update(dict.fromkeys(self._unconfirmed))
            self._unconfirmed.clear()

    def _read(self) -> Batch:
        """Runs in the thread."""
        batch = Batch()
        for topic, payload, old_as_of in self._reader.read():
            kind, now = "command" if topic == self._rules.command_topic else "decision", time.time()
            outcome = "received"
            try:
                if kind == "decision":
                    batch.records.append(messages.read_record(payload, now))
                elif not (decision := self._commands.read(payload, at := min(old_as_of or now, now))):
                    outcome = "ignored"
                elif old_as_of is None:
                    batch.commands.append(decision)
                else:
                    # Dated by when it was sent, it cannot undo a removal that came after it.
                    batch.records.append(Record.after(None, decision, at))
            except ValueError as error:
                outcome = "invalid"
                self._fault(kind, f"skipped a message on {topic}: {error}")
            batch.outcomes[kind, outcome] += 1
        return batch

    async def _send(self) -> None:
        self._producer.poll(0)
        if time.monotonic() < self._retry_at:
            return
        for _ in range(min(BATCH, len(self._outbox))):
            key, _ = self._outbox.popitem(last=False)
            record = self._table.records.get(key)
            if record is None or not self._is_ours(record):
                continue
            if not self._produce(
                self._rules.decision_topic,
                *messages.write_record(record.shifted(self._clock.wall_lead()), self.name),
                record,
            ):
                self._outbox[key] = None
                return
        if self._outbox:
            self._to_send.set()

    def _produce(self, topic: str, key: bytes, payload: bytes, record: Record | None) -> bool:
        try:
            self._producer.produce(topic, payload, key, on_delivery=partial(self._delivered, record))
        except BufferError:
            return False
        except KafkaException as error:
            self._fault("send", f"cannot send to {topic}: {error.args[0].str()}")
            return False
        self._in_flight["decision" if record else "report"] += 1
        return True

    def _delivered(self, record: Record | None, error: KafkaError | None, message: Any) -> None:
        kind = "decision" if record else "report"
        self._in_flight[kind] -= 1
        self.outcomes[kind, "failed" if error else "sent"] += 1
        if error is None or error.code() in (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT):
            return
        self._fault("send", f"cannot send to {message.topic()}: {error.str()}")
        if record and record.decision.key in self._table.records:
            self._outbox[record.decision.key] = None
            self._retry_at = time.monotonic() + RETRY_SECONDS

    async def _send_status(self) -> None:
        self.report({"name": "status"})

    async def _resend(self) -> None:
        if self.caught_up:
            self._outbox.update(dict.fromkeys(self._ours()))
