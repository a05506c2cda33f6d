"""Receivers, against real programs and a real HTTP server on loopback."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from inline.attacks import notify
from inline.attacks.delivery import deliver, new_event
from inline.cli import build_app
from inline.errors import BadInputError, InlineError
from inline.rules import parse_rules
from tests.attacks.samples import NOON, attack

SECRET = "s3cr3t"
FAULT = {"kind": "overloaded", "subject": "", "detail": "too fast", "since": NOON}


@pytest.fixture
def server():
    """Answers with its `statuses` in turn, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.posts.append((self.headers, json.loads(body)))
            self.send_response(server.statuses.pop(0) if server.statuses else 200, SECRET)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.statuses, server.place = [], [], f"127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def tables(*texts):
    return parse_rules("".join(f"[[notify]]\n{text}\n" for text in texts)).notify


def told(tmp_path, keys, script):
    """The events that a command with these keys gets, as the script drives its receiver."""
    log = tmp_path / "events"
    log.touch()

    async def main():
        receivers = notify.Receivers()
        await receivers.apply(tables(f'command = ["tee", "-a", "{log}"]\n{keys}'))
        script(receivers.all[0])
        await receivers.close(60)

    asyncio.run(main())
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_a_script_hears_whether_inline_only_reports_and_when_that_ends(tmp_path):
    def script(receiver):
        for only_reports in (True, True, False):
            receiver.only_reports = lambda _, answer=only_reports: answer
            receiver.attack_goes_on(attack(seconds=2, ended=False).to_json())

    events = told(tmp_path, 'events = ["attack_started", "attack_changed"]', script)
    assert [each["report_only"] for each in events] == [True, False]


def test_a_full_queue_loses_other_events_before_an_end(tmp_path, monkeypatch):
    monkeypatch.setattr(notify, "MAX_WAITING", 3)

    def script(receiver):
        receiver.attack_goes_on(attack(seconds=2, ended=False).to_json())
        receiver.attack_ended(attack(seconds=2).to_json())
        for kind in "abc":
            receiver.fault(FAULT | {"kind": kind})

    assert [each["event"] for each in told(tmp_path, "", script)] == [
        "attack_started",
        "attack_ended",
        "fault",
    ]


def test_attack_is_told_once_it_is_large_enough_and_only_then_its_end(tmp_path):
    def script(receiver):
        for target, rates in (("10.0.0.1", (300,)), ("10.0.0.2", (300, 3000, 6000))):
            for rate in rates:
                receiver.attack_goes_on(attack(target, rate=rate, seconds=2, ended=False).to_json())
            receiver.attack_ended(attack(target, rate=rates[-1], seconds=2).to_json())

    events = told(tmp_path, "min_megabits_per_second = 5\nmin_packets_per_second = 1_000_000", script)
    assert [(each["event"], each["attack"]["target"], each["attack"]["packets"]) for each in events] == [
        ("attack_started", "10.0.0.2", 7000),
        ("attack_ended", "10.0.0.2", 14_000),
    ]


def test_changed_filters_are_told_only_to_those_who_ask(tmp_path):
    def script(receiver):
        record = attack(seconds=2, ended=False)
        receiver.attack_goes_on(record.to_json())
        record.filters[0]["in_force"] = False
        receiver.attack_goes_on(record.to_json())
        receiver.fault(FAULT)

    assert [each["event"] for each in told(tmp_path, 'events = ["attack_changed"]', script)] == [
        "attack_changed"
    ]


def test_storm_of_attacks_or_faults_is_held_back_and_counted(tmp_path):
    def script(receiver):
        for host in range(20):
            record = attack(f"10.0.0.{host}", seconds=2).to_json()
            receiver.attack_goes_on(record)
            receiver.attack_ended(record)
            receiver.fault(FAULT)
        assert receiver.results["held_back"] == 18 + 17

    assert len(told(tmp_path, "max_per_hour = 2", script)) == 2 * 2 + 3


def test_failing_webhook_is_retried_in_order_within_a_bound_and_keeps_its_secret(server, monkeypatch, caplog):
    monkeypatch.setattr(notify, "RETRY_SECONDS", (0,))
    server.statuses += [500, 302, 503]

    async def main():
        receiver = notify.Receiver(*tables(f'webhook = "http://me:{SECRET}%21@{server.place}"'), 1)
        for kind in "ab":
            receiver.fault(FAULT | {"kind": kind})
        await receiver.close(60)
        return receiver.status()

    status = asyncio.run(main())
    assert [event["fault"]["kind"] for _, event in server.posts] == list("aabb")
    assert server.posts[0][0]["Authorization"] == "Basic bWU6czNjcjN0IQ=="
    assert (status["sent"], status["retried"], status["failed"], status["last_error"]) == (1, 2, 1, None)
    assert "answered 302 Found; giving up" in caplog.text and SECRET not in caplog.text


def test_queue_is_capped_and_a_reload_loses_no_end(tmp_path):
    async def main():
        receivers, record = notify.Receivers(), attack(seconds=2).to_json()
        await receivers.apply(tables('command = ["sleep", "60"]\nmax_per_hour = 0'))
        for number in range(notify.MAX_WAITING + 5):
            receivers.all[0].attack_goes_on(record | {"id": number})
        assert receivers.all[0].results["overflowed"] == 5
        await receivers.apply(tables('command = ["true"]', 'command = ["sleep", "60"]\ntimeout = 5'))
        receivers.all[1].attack_ended(record | {"id": 0})
        statuses = [each.status() for each in receivers.all]
        await receivers.close(0)
        return [(each["waiting"], each["overflowed"]) for each in statuses]

    assert asyncio.run(main()) == [(0, 0), (notify.MAX_WAITING, 1)]


def test_hung_command_is_killed():
    with pytest.raises(InlineError, match="did not finish in 1 s"):
        asyncio.run(
            deliver(*tables('command = ["sleep", "600"]\ntimeout = 1'), new_event("fault", fault=FAULT))
        )


def test_a_zones_name_mentions_nobody_in_chat():
    event = new_event("attack_ended", attack=attack("<!channel>@all.test", seconds=2, public="").to_json())
    assert r"\x3c!channel\x3e\x40all.test" in event["text"]
    assert event["attack"]["target"] == "<!channel>@all.test"


def test_notify_test_tries_each_kind_of_receiver(server, tmp_path):
    receivers = (
        f'url = "json://{server.place}"',
        f'webhook = "http://127.0.0.1:1/{SECRET}"',
        f'command = ["/nonexistent/{SECRET}"]',
    )
    (tmp_path / "rules.toml").write_text("".join(f"[[notify]]\n{each}\n" for each in receivers))
    arguments = ["notify", "test", "--rules", str(tmp_path / "rules.toml")]
    result = CliRunner().invoke(build_app(arguments), arguments)
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "notify[1], by url: sent",
        "notify[2], by webhook: NOT SENT: the server cannot be reached: Connection refused",
        "notify[3], by command: NOT SENT: the program cannot be run: No such file or directory",
    ]
    assert server.posts[0][1]["title"].endswith("attack started: NTP reflection on 192.0.2.1")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f'[[notify]]\nwebhook = "ftp://x/{SECRET}"', "webhook: must be an http"),
        (f'[[notify]]\nwebhook = "http://x:{SECRET}/"', "webhook: must be an http"),
        (f'[[notify]]\ncommand = "page {SECRET}"', "command: must be a list"),
        (f'[[notify]]\nurl = "a://{SECRET}"\ncommand = ["x"]', "exactly one of"),
        (f'[notify]\nurl = "a://{SECRET}"', r"write \[\[notify\]\]"),
        (f'notify = ["a://{SECRET}"]', "must be a table"),
        ('[[notify]]\ncommand = ["x"]\nevents = ["attack"]', 'one of "attack_started"'),
        ('[[notify]]\ncommand = ["x"]\n' * 17, "the most is 16"),
    ],
)
def test_wrong_table_is_explained_without_its_secret(text, problem):
    with pytest.raises(BadInputError, match=problem) as refusal:
        parse_rules(text)
    assert SECRET not in str(refusal.value)


def with_filters(*ports):
    filters = [{"source_ports": [port], "in_force": True} for port in ports]
    return attack(seconds=2, ended=False).to_json() | {"filters": filters}


def filters_in(event):
    return {each["source_ports"][0]: each["in_force"] for each in event["attack"]["filters"]}


def test_a_script_hears_the_end_of_a_filter_that_the_record_has_forgotten(tmp_path):
    def script(receiver):
        receiver.attack_goes_on(with_filters(19, 1900))
        receiver.attack_goes_on(with_filters(1900, 389))
        receiver.attack_ended(with_filters())

    events = told(tmp_path, 'events = ["attack_changed", "attack_ended"]', script)
    assert list(map(filters_in, events)) == [
        {1900: True, 389: True, 19: False},
        {1900: False, 389: False, 19: False},
    ]


def test_a_new_table_takes_no_attack_from_one_that_stays(tmp_path):
    log = tmp_path / "events"
    stays = f'command = ["tee", "-a", "{log}"]'

    async def main():
        receivers = notify.Receivers()
        await receivers.apply(tables(stays))
        receivers.all[0].attack_goes_on(record := with_filters(19))
        await receivers.apply(tables(f"{stays}\nevents = ['fault']", stays))
        for each in receivers.all:
            each.attack_ended(record)
        await receivers.close(60)

    asyncio.run(main())
    assert [json.loads(line)["event"] for line in log.read_text().splitlines()] == [
        "attack_started",
        "attack_ended",
    ]


def test_a_receiver_that_leaves_the_rules_in_an_attack_hears_of_its_end(tmp_path):
    log = tmp_path / "events"

    async def main():
        receivers = notify.Receivers()
        await receivers.apply(tables(f'command = ["tee", "-a", "{log}"]'))
        receivers.all[0].attack_goes_on(with_filters(19))
        await receivers.apply(())
        await receivers.close(60)

    asyncio.run(main())
    _, end = map(json.loads, log.read_text().splitlines())
    assert (end["event"], end["attack"]["cut_short"], filters_in(end)) == ("attack_ended", True, {19: False})
    assert end["attack"]["ended"]
