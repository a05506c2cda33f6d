"""Whole services against the mock broker."""

import asyncio
import socket

import pytest
from confluent_kafka import KafkaError

from inline.decisions.editor import Editor
from inline.decisions.kafka import client, sync
from inline.errors import BadInputError, InlineError
from inline.rules.load import parse_rules
from tests.decisions.builders import live, metric_value, rules_in, serving, summary, until
from tests.decisions.kafka.broker import FETCH, PRODUCE, Broker, Relay

ME, OTHER = "203.0.113.7", "203.0.113.8"
MESSAGES = "inline_kafka_messages_total"


@pytest.fixture
def broker():
    return Broker()


def block_ip(address):
    return {"Name": "block_ip", "Value": address}


async def holds(service, *expected):
    await until(lambda: summary(service.in_force()) == sorted(expected))


async def settled(service):
    await until(lambda: (kafka := service.status()["kafka"])["caught_up"] and not kafka["unsent"])


def test_decisions_and_removals_travel_both_ways_with_no_loop(broker, tmp_path):
    async def story():
        # Both have the host's name, as two containers might.
        async with serving(tmp_path / "a", broker.rules) as a, serving(tmp_path / "b", broker.rules) as b:
            (made,) = await a.add([live("block", ME, reason="scraper")])
            await b.add([live("challenge", OTHER)])
            await holds(b, f"block {ME}", f"challenge {OTHER}")
            assert b.about(ME) == [made._replace(gateway=socket.gethostname())]
            await b.remove(b.about(ME))
            await holds(a, f"challenge {OTHER}")
            await until(
                lambda: all(metric_value(each, MESSAGES, "decision", "received") == 3 for each in (a, b))
            )

    asyncio.run(story())
    assert len(broker.read("inline_decisions")) == 3


def test_a_new_gateway_catches_up_and_an_old_one_sends_only_what_is_missing(broker, tmp_path):
    async def story():
        async with serving(tmp_path / "a", broker.rules) as a:
            _, removed = await a.add([live("block", ME), live("block", OTHER)])
            await settled(a)
            await a.remove([removed])
            await settled(a)
        Editor(rules_in(tmp_path / "a"), pytest.fail).add([live("deny", "198.18.0.1", origin="manual")])
        async with serving(tmp_path / "a", broker.rules) as a:
            await settled(a)
        async with serving(tmp_path / "new", broker.rules) as new:
            await settled(new)
            assert summary(new.in_force()) == [f"block {ME}", "deny 198.18.0.1"]

    asyncio.run(story())
    assert len(broker.read("inline_decisions")) == 4


def test_commands_get_through_junk_and_are_not_passed_on(broker, tmp_path, caplog):
    async def story():
        async with serving(tmp_path, f"gateway.servers = ['{OTHER}']\n{broker.rules}") as service:
            await settled(service)
            broker.send("inline_decisions", b"junk", None)
            broker.command(
                *[b"\xff"] * 1000, {"Name": "rate_limit"}, block_ip(OTHER), block_ip(ME), partition=3
            )
            await holds(service, f"deny {ME}")
            await until(lambda: metric_value(service, MESSAGES, "decision", "invalid") == 2)
            outcomes = [
                metric_value(service, MESSAGES, "command", each)
                for each in ("invalid", "ignored", "received")
            ]
            assert outcomes == [1000, 1, 2]
            await settled(service)
            assert metric_value(service, MESSAGES, "decision", "sent") == 0

    asyncio.run(story())
    assert len([record for record in caplog.records if "skipped a message" in record.getMessage()]) == 2


def test_earlier_commands_count_from_when_they_were_sent_and_stay_deleted(broker, tmp_path):
    broker.command(block_ip("198.18.0.1"), age=301, partition=1)
    broker.command(block_ip(ME), block_ip(OTHER), age=100, partition=1)
    broker.command(block_ip("198.18.0.2"), partition=2)
    rules = broker.rules + "command_partition = 1\ndecision_topic = ''"

    async def story():
        async with serving(tmp_path, rules) as service:
            await holds(service, f"deny {ME}", f"deny {OTHER}")
            assert service.about(ME)[0].expires <= live("deny", ME, 200).expires
            await service.remove(service.about(OTHER))
        async with serving(tmp_path, rules) as service:
            await until(lambda: metric_value(service, MESSAGES, "command", "received") == 3)
            assert summary(service.in_force()) == [f"deny {ME}"]

    asyncio.run(story())


def test_a_command_that_arrives_late_counts_from_when_it_was_sent(broker, tmp_path):
    async def story():
        async with serving(tmp_path, broker.rules) as service:
            broker.command(block_ip(OTHER))
            await holds(service, f"deny {OTHER}")
            await service.remove(service.about(OTHER))
            broker.command(block_ip("198.18.0.1"), age=6 * 3600)
            broker.command(block_ip(OTHER), block_ip(ME), age=100)
            await until(lambda: metric_value(service, MESSAGES, "command", "received") == 4)
            assert summary(service.in_force()) == [f"deny {ME}"]
            assert service.about(ME)[0].expires <= live("deny", ME, 200).expires

    asyncio.run(story())


def test_a_removal_stays_the_topics_last_word_when_an_old_version_follows_it(broker, tmp_path, monkeypatch):
    monkeypatch.setattr(sync, "CORRECTION_SECONDS", 0)

    async def story():
        async with serving(tmp_path, broker.rules) as service:
            await settled(service)
            for change in (service.add, service.remove):
                await change([live("block", ME)])
                await settled(service)
            old = broker.messages("inline_decisions")[0]
            broker.send("inline_decisions", old.value(), partition=old.partition())
            await until(lambda: broker.read("inline_decisions")[-1]["removed"])
            assert service.in_force() == []

    asyncio.run(story())


def kafka_health(service, topic):
    up = metric_value(service, "inline_kafka_up"), metric_value(service, "inline_kafka_topic_up", topic)
    return *up, service.status()["kafka"]["last_fault"]


@pytest.mark.parametrize(
    ("topic", "error", "words"),
    [
        ("banjax_command_topic", KafkaError.UNKNOWN_TOPIC_OR_PART, "does not exist"),
        ("inline_decisions", KafkaError.TOPIC_AUTHORIZATION_FAILED, "is forbidden"),
    ],
)
def test_a_topic_that_cannot_be_used_is_named_until_it_can(broker, tmp_path, caplog, topic, error, words):
    async def story():
        async with serving(tmp_path, broker.rules) as service:
            await until(lambda: service.status()["kafka"]["topic_faults"])
            *up, fault = kafka_health(service, topic)
            assert (up, fault.startswith(f"topic {topic} {words}")) == ([0, 0], True)
            broker.spoil(topic, 0)
            await until(lambda: kafka_health(service, topic) == (1, 1, None))

    broker.spoil(topic, error)
    asyncio.run(story())
    assert f"topic {topic} {words}" in caplog.text


@pytest.mark.parametrize("request_kind", [FETCH, PRODUCE], ids=["read", "write"])
def test_so_is_one_that_may_be_seen_but_not_used(broker, tmp_path, monkeypatch, request_kind):
    monkeypatch.setattr(client, "SURVEY_SECONDS", 0.3)
    monkeypatch.setattr(sync, "RETRY_SECONDS", 0.1)

    async def story():
        async with serving(tmp_path, broker.rules + "report_topic = ''\ncommand_topic = ''") as service:
            await service.add([live("block", ME)])
            await until(lambda: "forbidden" in (kafka_health(service, "inline_decisions")[2] or ""))
            broker.stop_refusing(request_kind)
            await until(lambda: kafka_health(service, "inline_decisions") == (1, 1, None))

    broker.refuse(request_kind, KafkaError.TOPIC_AUTHORIZATION_FAILED, 500)
    asyncio.run(story())


def test_reports_are_spread_over_the_partitions(broker, tmp_path):
    async def story():
        async with serving(tmp_path, broker.rules) as service:
            await settled(service)
            for _ in range(4):
                service.report({"name": "status"})
            await until(lambda: metric_value(service, MESSAGES, "report", "sent") >= 5)

    asyncio.run(story())
    assert {message.partition() for message in broker.messages("banjax_report_topic")} == {0, 1, 2, 3}


def test_reports_are_banjaxs(broker, tmp_path):
    async def story():
        async with serving(tmp_path, broker.rules + "name = 'edge1'") as service:
            service.report({"name": "ip_failed_challenge", "value_ip": ME, "value_site": "example.org"})
            await until(lambda: metric_value(service, MESSAGES, "report", "sent") >= 2)

    asyncio.run(story())
    reports = {report.pop("name"): report for report in broker.read("banjax_report_topic")}
    assert all(type(report.pop("timestamp")) is int for report in reports.values())
    assert reports == {
        "status": {"id": "edge1"},
        "ip_failed_challenge": {"id": "edge1", "value_ip": ME, "value_site": "example.org"},
    }


def test_with_the_broker_down_decisions_hold_and_reports_are_capped(broker, tmp_path):
    async def story(relay):
        async with serving(tmp_path, f"kafka.brokers = ['127.0.0.1:{relay.port}']") as service:
            await service.add([live("block", ME)])
            for _ in range(10_050):
                service.report({"name": "status"})
            assert metric_value(service, MESSAGES, "report", "failed") >= 50
            await until(lambda: service.status()["kafka"]["last_fault"])
            assert (metric_value(service, "inline_kafka_up"), service.status()["kafka"]["unsent"]) == (0, 1)
            relay.up = True
            await settled(service)

    with Relay(lambda: socket.create_connection(("127.0.0.1", broker.port))) as relay:
        relay.cut()
        asyncio.run(story(relay))
    assert [message["decision"]["address"] for message in broker.read("inline_decisions")] == [ME]


def test_a_login_is_never_skipped(broker, tmp_path):
    """The mock broker knows no SASL, so all that it can show is that Inline insists on it."""
    login = "tls = false\nsasl_username = 'inline'\nsasl_password = 'not-a-real-one'"

    async def story():
        async with serving(tmp_path, broker.rules + login) as service:
            await until(lambda: "SASL" in (service.status()["kafka"]["last_fault"] or ""))
            assert not service.status()["kafka"]["connected"]

    asyncio.run(story())


@pytest.mark.parametrize(("content", "complaint"), [(None, "does not exist"), ("junk", "cannot be set up")])
def test_a_bad_certificate_file_stops_the_start(tmp_path, content, complaint):
    if content:
        (tmp_path / "ca.pem").write_text(content)
    rules = f"[kafka]\nbrokers = ['127.0.0.1:1']\ntls_ca = '{tmp_path}/ca.pem'"
    with pytest.raises(InlineError, match=complaint):
        asyncio.run(serving(tmp_path, rules).__aenter__())


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("brokers = []", "at least one broker"),
        ("brokers = ['a:1,b:2']", "a host and a port"),
        ("brokers = ['a:1']\ntls_cert = 'c'", "both tls_cert and tls_key"),
        ("brokers = ['a:1']\ntls_ca = 'c'\ntls = false", "has tls = false"),
        ("brokers = ['a:1']\nsasl_username = 'u'", "both sasl_username and sasl_password"),
        ("brokers = ['a:1']\nreport_topic = 'inline_decisions'", "must differ"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, complaint):
    with pytest.raises(BadInputError, match=complaint):
        parse_rules(f"[kafka]\n{keys}")
