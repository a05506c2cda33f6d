"""Joins the table to Kafka. Nothing here makes the event loop wait for a broker.

A gateway sends the versions that it made itself, and a message that comes twice changes nothing. There is
one exception. A compacted topic keeps the last message for each key, which is not the latest version if a
gateway that was cut off has just sent an old one. So a gateway that reads an older version than it holds, and
nothing better soon after, sends its own again. Only later versions are ever sent that way, so it cannot loop.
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
from itertools import count
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from inline.decisions.clock import Clock
from inline.decisions.kafka import messages
from inline.decisions.kafka.client import BATCH, TOPIC_FAULTS, Received, connect
from inline.decisions.model import BASKERVILLE, Key
from inline.decisions.record import Record
from inline.decisions.safeguards import softened
from inline.decisions.table import Changes, DecisionTable, is_repeat
from inline.metrics import MetricSample, counter, gauge
from inline.rules.kafka import KafkaRules
from inline.tasks import cancel_all, repeat
from inline.text import printable
from inline.throttle import Throttle
from inline.units import duration_text

STATUS_SECONDS = 19  # as Banjax sends it
RETRY_SECONDS = 2
CORRECTION_SECONDS = 2
FAULT_SECONDS = 60  # for which `status` shows a fault that has not come again
MAX_REPORTS_WAITING = 10_000
BY_KEY = -1  # in place of a partition

KAFKA_UP = gauge("inline_kafka_up", "Whether a broker answers, and every topic can be used.")
KAFKA_TOPIC_UP = gauge("inline_kafka_topic_up", "0 while a topic is missing or forbidden.", "topic")
KAFKA_UNSENT = gauge("inline_kafka_unsent_decisions", "Changes that the broker has not yet confirmed.")
KAFKA_MESSAGES = counter("inline_kafka_messages_total", "Messages read and written.", "kind", "outcome")

KAFKA_OUTCOMES = {
    "command": ("received", "ignored", "invalid"),
    "decision": ("received", "invalid", "sent", "failed"),
    "report": ("sent", "failed"),
}

log = logging.getLogger(__name__)


@dataclass
class Batch:
    records: list[Record] = field(default_factory=list)
    commands: list[Record] = field(default_factory=list)
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)


class KafkaSync:
    def __init__(
        self,
        rules: KafkaRules,
        table: DecisionTable,
        commit: Callable[[Changes], None],
        clock: Clock,
        on_filter: messages.OnFilter | None,
    ) -> None:
        self.name = rules.name or socket.gethostname()
        self.outcomes: Counter[tuple[str, str]] = Counter()  # by kind of message, and what became of it
        self._last_fault = ("", 0.0)  # and when it is no longer worth showing
        self._unwritten: dict[str, str] = {}  # why, for each such topic
        self._topic_faults: dict[str, str] = {}
        self.caught_up = False
        self._throttle = Throttle()
        self._rules = rules
        self._table = table
        self._commit = commit
        self._clock = clock
        self._on_filter = on_filter
        self._commands = messages.CommandReader(rules)
        self._producer, self._reader = connect(rules, self.name, self._fault)
        self._thread = ThreadPoolExecutor(1, "kafka")
        self._outbox: OrderedDict[Key, None] = OrderedDict()
        # What we held at the start waits until the topic has been read, since most of it is there.
        self._unconfirmed: set[Key] = set()
        self._outdated: dict[Key, float] = {}  # on the topic, and when to correct that
        self._report_numbers = count()
        self._in_flight: Counter[str] = Counter()
        self._retry_at = 0.0
        self._to_send = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def unsent(self) -> int:
        return len(self._outbox) + len(self._unconfirmed) + self._in_flight["decision"]

    def status(self) -> dict[str, Any]:
        fault, until = self._last_fault
        is_current = time.monotonic() < until or not self._reader.connected
        return {
            "name": self.name,
            "connected": self._reader.connected,
            "caught_up": self.caught_up,
            "unsent": self.unsent,
            "topic_faults": self._topic_faults,
            "last_fault": next(iter(self._topic_faults.values()), fault if is_current else "") or None,
        }

    def metrics(self) -> list[MetricSample]:
        return [
            KAFKA_UP.sample(int(self._reader.connected and not self._topic_faults)),
            *(
                KAFKA_TOPIC_UP.sample(int(each not in self._topic_faults), each)
                for each in self._rules.topics
            ),
            KAFKA_UNSENT.sample(self.unsent),
            *(
                KAFKA_MESSAGES.sample(self.outcomes[kind, outcome], kind, outcome)
                for kind, outcomes in KAFKA_OUTCOMES.items()
                for outcome in outcomes
            ),
        ]

    def start(self) -> None:
        self._unconfirmed = set(self._ours())
        self._tasks = [
            repeat(self._receive, 0),
            repeat(self._send, 0.1, self._to_send),
            repeat(self._send_status, STATUS_SECONDS),
            repeat(self._resend, messages.RESEND_SECONDS),
        ]

    def apply(self, rules: KafkaRules) -> None:
        self._commands = messages.CommandReader(rules)

    async def stop(self) -> None:
        await cancel_all(self._tasks)
        await self._send()
        # What has not left by then is in the store, and leaves after the next start.
        for _ in range(50):
            if not self._reader.connected or not len(self._producer):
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
            self._outdated.pop(key, None)
        for key, record in changes.written.items() if self._tasks else ():
            if self._is_ours(record):
                self._outbox[key] = None
                self._to_send.set()
            else:  # a later version has come from elsewhere
                self._outbox.pop(key, None)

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

    def send_filter(self, key: bytes, payload: bytes, not_sent: Callable[[], None]) -> None:
        def delivered(error: KafkaError | None, _: Any) -> None:
            self.outcomes["decision", "failed" if error else "sent"] += 1
            if error:
                self._cannot_send(self._rules.decision_topic, error)
                not_sent()

        try:
            self._producer.produce(self._rules.decision_topic, payload, key, on_delivery=delivered)
        except (BufferError, KafkaException):
            not_sent()

    def _is_ours(self, record: Record) -> bool:
        # Baskerville chooses which gateways hear a command, but an operator's removal is for them all.
        wanted = record.removed or record.decision.origin != BASKERVILLE
        return (
            record.local and wanted and not record.decision.is_from_feed and bool(self._rules.decision_topic)
        )

    def _ours(self) -> list[Key]:
        return [key for key, record in self._table.records.items() if self._is_ours(record)]

    def _fault(self, kind: str, details: str) -> None:
        self._last_fault = printable(details, 400), time.monotonic() + FAULT_SECONDS
        if self._throttle.allows(kind):
            log.warning("kafka: %s", self._last_fault[0])

    async def _receive(self) -> None:
        was_connected = self._reader.connected
        batch = await asyncio.get_running_loop().run_in_executor(self._thread, self._read)
        if self._reader.connected and not was_connected and not batch.outcomes:
            self._last_fault = ("", 0.0)
        self._watch_topics()
        self.outcomes += batch.outcomes
        now, lead = self._clock.now(), self._clock.wall_lead()
        self._commit(self._table.merge((record.shifted(-lead) for record in batch.records), now))
        self._compare(batch.records)
        commands = (record.shifted(-lead) for record in batch.commands)
        self._commit(self._table.merge((each for each in commands if self._changes_anything(each, now)), now))
        if not self.caught_up and self._reader.caught_up:
            self.caught_up = True
            self._outbox.update(dict.fromkeys(self._unconfirmed))
            self._unconfirmed.clear()
        if not batch.records and self._reader.caught_up:
            for key in [key for key, due in self._outdated.items() if due <= now]:
                del self._outdated[key]
                self._outbox[key] = None

    def _compare(self, records: list[Record]) -> None:
        """Note whether the topic's last word on each key is the latest version."""
        for record in records:
            key = record.decision.key
            if (held := self._table.records.get(key)) and record.changed < held.changed:
                self._outdated[key] = self._clock.now() + CORRECTION_SECONDS
            else:
                self._outdated.pop(key, None)
                self._unconfirmed.discard(key)

    def _changes_anything(self, command: Record, now: float) -> bool:
        held = self._table.records.get(command.decision.key)
        return command.in_force(now) and not (held and is_repeat(command.decision, held, now))

    def _watch_topics(self) -> None:
        faults = self._unwritten | self._reader.topic_faults
        named = {topic: f"topic {topic} {fault}" for topic, fault in faults.items()}
        for topic in self._rules.topics:
            if named.get(topic) != self._topic_faults.get(topic) and self._throttle.allows(
                named.get(topic, topic)
            ):
                log.warning("kafka: %s", named.get(topic, f"topic {topic} works again"))
        self._topic_faults = named

    def _read(self) -> Batch:
        """Runs in the thread."""
        batch = Batch()
        for message in self._reader.read():
            kind = "command" if message.topic == self._rules.command_topic else "decision"
            outcome = "received"
            try:
                if kind == "decision":
                    if record := messages.read_record(message.payload, time.time(), self._on_filter):
                        batch.records.append(record)
                elif command := self._command_in(message):
                    batch.commands.append(command)
                else:
                    outcome = "ignored"
            except ValueError as error:
                outcome = "invalid"
                self._fault(kind, f"skipped a message on {message.topic}: {error}")
            batch.outcomes[kind, outcome] += 1
        return batch

    def _command_in(self, message: Received) -> Record | None:
        """Dated by when it was sent, a command neither starts afresh nor undoes a later removal."""
        now = time.time()
        sent = min(message.sent or (0 if message.is_backlog else now), now)
        if not (decision := self._commands.read(message.payload, sent)):
            return None
        if decision.expires <= now and not message.is_backlog:
            self._fault(
                "stale", f"skipped a command that was sent {duration_text(now - sent)} ago, and has run out"
            )
        return Record.after(None, softened(decision), sent)

    async def _send(self) -> None:
        self._producer.poll(0)
        if time.monotonic() < self._retry_at:
            return
        for _ in range(min(BATCH, len(self._outbox))):
            key, _ = self._outbox.popitem(last=False)
            record = self._table.records.get(key)
            if record is None:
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
            partitions = None if record else self._reader.partitions.get(topic)
            partition = partitions[next(self._report_numbers) % len(partitions)] if partitions else BY_KEY
            self._producer.produce(
                topic, payload, key, partition, on_delivery=partial(self._delivered, record)
            )
        except BufferError:
            return False
        except KafkaException as error:
            self._cannot_send(topic, error.args[0])
            return False
        self._in_flight["decision" if record else "report"] += 1
        return True

    def _delivered(self, record: Record | None, error: KafkaError | None, message: Any) -> None:
        kind = "decision" if record else "report"
        self._in_flight[kind] -= 1
        self.outcomes[kind, "failed" if error else "sent"] += 1
        if error is None:
            self._unwritten.pop(message.topic(), None)
        if error is None or error.code() in (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT):
            return
        self._cannot_send(message.topic(), error)
        if record and record.decision.key in self._table.records:
            self._outbox[record.decision.key] = None
            self._retry_at = time.monotonic() + RETRY_SECONDS

    def _cannot_send(self, topic: str, error: KafkaError) -> None:
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:  # nothing but a write shows this
            self._unwritten[topic] = TOPIC_FAULTS[error.code()]
        elif topic not in self._topic_faults:
            self._fault("send", f"cannot send to {topic}: {error.str()}")

    async def _send_status(self) -> None:
        self.report({"name": "status"})

    async def _resend(self) -> None:
        if self.caught_up:
            self._outbox.update(dict.fromkeys(self._ours()))
