"""librdkafka's settings, and the blocking half of the consumer."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition

from inline.errors import InlineError
from inline.rules.kafka import KafkaRules

BATCH = 500
POLL_SECONDS = 0.1
SURVEY_SECONDS = 5
METADATA_PATIENCE = 1.0
OFFSET_FROM_THE_END = -2000  # less a number of messages, as librdkafka's RD_KAFKA_OFFSET_TAIL has it
COMMANDS_TO_CATCH_UP = 50_000

MISSING = 'does not exist; create it, correct its name in [kafka], or set that to ""'
# Errors that lie with one topic, and stay until somebody mends it.
TOPIC_FAULTS = {
    KafkaError.UNKNOWN_TOPIC_OR_PART: MISSING,
    KafkaError._UNKNOWN_TOPIC: MISSING,
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "is forbidden to this gateway; check the broker's ACLs",
    KafkaError.TOPIC_EXCEPTION: "has a name that the broker does not take",
}

Complain = Callable[[str, str], None]  # takes a kind of fault and its details


class Received(NamedTuple):
    topic: str
    payload: bytes | None
    sent: float | None
    is_backlog: bool  # whether it was there before we had read to the end


def settings(rules: KafkaRules, name: str, complain: Complain) -> dict[str, Any]:
    login = "sasl_" if rules.sasl_username else ""
    chosen: dict[str, Any] = {
        "bootstrap.servers": ",".join(rules.brokers),
        "client.id": name,
        "security.protocol": login + ("ssl" if rules.uses_tls else "plaintext"),
        "enable.ssl.certificate.verification": True,
        "ssl.endpoint.identification.algorithm": "https",
        "ssl.ca.location": str(rules.tls_ca or "probe"),
        "socket.keepalive.enable": True,
        "reconnect.backoff.max.ms": 2000,
        "enable.metrics.push": False,
        "log_level": 0,
        "logger": logging.getLogger("inline.decisions.librdkafka"),
        "error_cb": lambda error: complain(error.name(), error.str()),
    }
    if rules.tls_cert:
        chosen |= {"ssl.certificate.location": str(rules.tls_cert), "ssl.key.location": str(rules.tls_key)}
        # Even an empty password stops OpenSSL from asking for one on the terminal.
        chosen["ssl.key.password"] = rules.tls_key_password
    if rules.sasl_username:
        chosen["sasl.mechanism"] = rules.sasl_mechanism.name.replace("_", "-")
        chosen |= {"sasl.username": rules.sasl_username, "sasl.password": rules.sasl_password}
    return chosen


def connect(rules: KafkaRules, name: str, complain: Complain) -> tuple[Producer, "TopicReader"]:
    """Returns at once: the connections are made, and made again, in librdkafka's own threads."""
    for key in ("tls_ca", "tls_cert", "tls_key"):
        if (path := getattr(rules, key)) and not path.exists():
            raise InlineError(f"kafka.{key}: {path} does not exist")
    shared = settings(rules, name, complain)
    producing = {"message.timeout.ms": 30_000, "queue.buffering.max.messages": 20_000, "linger.ms": 5}
    consuming = {
        "group.id": "inline",  # required, but never joined: every gateway reads everything
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "auto.offset.reset": "earliest",
        "fetch.wait.max.ms": 100,
        "fetch.queue.backoff.ms": 50,
        "queued.max.messages.kbytes": 16_384,
    }
    try:
        producer = Producer(shared | producing | {"compression.type": "lz4"})
        return producer, TopicReader(Consumer(shared | consuming), producer, rules, complain)
    except KafkaException as error:
        raise InlineError(f"[kafka] cannot be set up: {error.args[0].str()}") from None


class TopicReader:
    """Reads all of the decision topic and the end of the command topic, and then follows both."""

    def __init__(self, consumer: Consumer, producer: Producer, rules: KafkaRules, complain: Complain) -> None:
        self.connected = False
        self.partitions: dict[str, list[int]] = {}
        self._consumer = consumer
        self._producer = producer
        self._rules = rules
        self._complain = complain
        self._at_end: dict[tuple[str, int], bool] = {}  # for each partition: has it ever been read out?
        self._undescribed: dict[str, str] = {}  # why, for each such topic
        self._unread: dict[str, str] = {}
        self._surveyed = False
        self._next_survey = 0.0

    @property
    def caught_up(self) -> bool:
        topic = self._rules.decision_topic
        ends = (done for (name, _), done in self._at_end.items() if name == topic)
        return self._surveyed and topic not in self._unread and all(ends)

    @property
    def topic_faults(self) -> dict[str, str]:
        return self._unread | self._undescribed

    def read(self) -> list[Received]:
        """Blocks for a few seconds at most."""
        if time.monotonic() >= self._next_survey:
            self._survey()
        received = []
        for message in self._consumer.consume(BATCH, POLL_SECONDS):
            topic, error = message.topic() or "", message.error()
            place = (topic, message.partition() or 0)
            if error is None:
                sent = milliseconds / 1000 if (milliseconds := message.timestamp()[1]) > 0 else None
                received.append(Received(topic, message.value(), sent, not self._at_end.get(place)))
                self._unread.pop(topic, None)
            elif error.code() == KafkaError._PARTITION_EOF:
                if place in self._at_end:
                    self._at_end[place] = True
                    self._unread.pop(topic, None)
            elif topic and error.code() in TOPIC_FAULTS:
                self._unread[topic] = TOPIC_FAULTS[error.code()]
                self._unfollow(topic)
            else:
                self._complain(error.name(), error.str())
        return received

    def close(self) -> None:
        self._consumer.close()

    def _survey(self) -> None:
        """Learn whether a broker answers and each topic is there, and start on any partition that is new."""
        try:
            faults = {topic: fault for topic in self._rules.topics if (fault := self._follow(topic))}
            if not self._rules.topics:
                self._consumer.list_topics(None, METADATA_PATIENCE)
        except KafkaException:
            self.connected = False
        else:
            self._undescribed = faults
            self.connected = self._surveyed = True
        self._next_survey = time.monotonic() + (
            SURVEY_SECONDS if self.connected and not self._undescribed else 1
        )

    def _follow(self, topic: str) -> str:
        """What is wrong with the topic, if anything."""
        # A broker that makes topics on demand does so only for a producer.
        client = self._consumer if topic == self._rules.command_topic else self._producer
        described = client.list_topics(topic, METADATA_PATIENCE).topics[topic]
        if error := described.error:
            if error.code() in TOPIC_FAULTS:
                self._unfollow(topic)
            return TOPIC_FAULTS.get(error.code(), f"cannot be used: {error.str()}")
        numbers = self.partitions[topic] = list(described.partitions)
        offset = OFFSET_BEGINNING
        if topic == self._rules.report_topic:
            return ""
        if topic == self._rules.command_topic:
            offset = OFFSET_FROM_THE_END - COMMANDS_TO_CATCH_UP
            if (only := self._rules.command_partition) is not None:
                if only not in numbers:
                    return f"has no partition {only}; check command_partition"
                numbers = [only]
        if new := [number for number in numbers if (topic, number) not in self._at_end]:
            self._consumer.incremental_assign([TopicPartition(topic, number, offset) for number in new])
            self._at_end |= {(topic, number): False for number in new}
        return ""

    def _unfollow(self, topic: str) -> None:
        """The next survey starts on it afresh, which shows whether it has been mended, or made anew."""
        if places := [place for place in self._at_end if place[0] == topic]:
            self._consumer.incremental_unassign([TopicPartition(*place) for place in places])
            self._at_end = {place: done for place, done in self._at_end.items() if place[0] != topic}
