"""The `[kafka]` table."""

from collections.abc import Iterator
from enum import Enum
from typing import Annotated, Self

from pydantic import model_validator

from inline.rules.decisions import MAX_SECONDS
from inline.rules.section import REQUIRED, Section, key
from inline.rules.site import SiteSection
from inline.rules.values import FilePath, Flag, Text, matching, one_of, seconds, whole

Broker = Annotated[
    str, matching('a host and a port, such as "kafka1:9092"', r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?")
]
Topic = Annotated[str, matching('a topic name, or "" for none', r"[\w.-]{0,249}")]
Lifetime = Annotated[int, seconds(1, MAX_SECONDS)]


class SaslMechanism(Enum):
    PLAIN = "plain"
    SCRAM_SHA_256 = "scram_sha_256"
    SCRAM_SHA_512 = "scram_sha_512"


class KafkaSite(SiteSection):
    block_ip_ttl: Lifetime | None = key(None, "Overrides `[kafka]` for commands that name this site.")
    block_session_ttl: Lifetime | None = key(None, "Overrides `[kafka]` for commands that name this site.")


class KafkaRules(Section):
    brokers: tuple[Broker, ...] = key(REQUIRED, "The brokers, as host:port.", restart=True)
    name: Text = key("", "This gateway's name in messages. Default: the host name.", restart=True)
    decision_topic: Topic = key(
        "inline_decisions", 'Where gateways share decisions; "" shares none.', restart=True
    )
    command_topic: Topic = key(
        "banjax_command_topic", 'Where Baskerville sends commands; "" takes none.', restart=True
    )
    command_partition: Annotated[int, whole(0, 1_000_000)] | None = key(
        None, "The one partition to take commands from. Default: all of them.", restart=True
    )
    report_topic: Topic = key(
        "banjax_report_topic", 'Where reports for Baskerville go; "" sends none.', restart=True
    )
    challenge_ttl: Lifetime = key(300, "How long `challenge_ip` and `challenge_session` last.")
    block_ip_ttl: Lifetime = key(300, "How long `block_ip` denies an address.")
    block_session_ttl: Lifetime = key(300, "How long `block_session` denies a session.")
    tls: Flag | None = key(
        None, "Encrypt, and verify the brokers. Default: on if a `tls_` or `sasl_` key is set.", restart=True
    )
    tls_ca: FilePath | None = key(
        None, "PEM file of the authority that signed the brokers. Default: the system's.", restart=True
    )
    tls_cert: FilePath | None = key(None, "PEM file of this gateway's certificate.", restart=True)
    tls_key: FilePath | None = key(None, "PEM file of that certificate's key.", restart=True)
    tls_key_password: Text = key("", "The password of that key.", restart=True)
    sasl_mechanism: Annotated[SaslMechanism, one_of(SaslMechanism)] = key(
        SaslMechanism.SCRAM_SHA_512, "How to log in, when `sasl_username` is set.", restart=True
    )
    sasl_username: Text = key("", "The account on the brokers.", restart=True)
    sasl_password: Text = key("", "Its password.", restart=True)
    site: tuple[KafkaSite, ...] = key((), "Keys for particular sites, as `[[kafka.site]]` tables.")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.brokers:
            raise ValueError("brokers must list at least one broker")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("needs both tls_cert and tls_key, or neither")
        if bool(self.sasl_username) != bool(self.sasl_password):
            raise ValueError("needs both sasl_username and sasl_password, or neither")
        if self.tls is False and (self.tls_ca or self.tls_cert):
            raise ValueError("names a certificate, but has tls = false")
        if len(set(self.topics)) < len(self.topics):
            raise ValueError("decision_topic, command_topic and report_topic must differ")
        return self

    @property
    def topics(self) -> list[str]:
        return [topic for topic in (self.decision_topic, self.command_topic, self.report_topic) if topic]

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls_ca or self.tls_cert or self.sasl_username) if self.tls is None else self.tls

    def warnings(self) -> Iterator[str]:
        if self.sasl_username and self.sasl_mechanism is SaslMechanism.PLAIN and not self.uses_tls:
            yield "[kafka] sends its password in the clear; set tls = true"
