"""What the supervisor makes of a web process that has been taken over."""

import asyncio
import io
import json
import os
import pickle
import socket
import sys
import time

import pytest

from inline.child import Child, FrameKind
from inline.decisions.index import DecisionIndex
from inline.decisions.model import Decision
from inline.decisions.service import DecisionService
from inline.rules.load import parse_rules
from inline.web.logs import ban_log
from inline.web.messages import WEB, Penalty, WebBeat
from inline.web.penalties import Penalties
from inline.web.setup import Setup
from tests.decisions.builders import NoSets
from tests.web.offline import HOME, MARKUP

HONEST = {"trigger": "scraper", "from_log": True, "decision": "deny", "seconds": 300, "address": HOME}
HONEST |= {"host": "example.test", "method": "GET", "path": "/", "agent": "curl"}


def ban(fields):
    penalty = [fields[name] for name in Penalty._fields]
    return [penalty, *(fields[name] for name in ("address", "host", "method", "path", "agent"))]


class Recording(DecisionService):
    def report(self, fields):
        self.reports = [*getattr(self, "reports", []), fields]


class Supervisor:
    def __init__(self, folder):
        self.ban_log = folder / "ban.log"
        rules = parse_rules(f"""
            gateway.state_dir = "{folder}"
            http.ban_log = "{self.ban_log}"
            http.rule = [{{ name = "scraper", regex = "a", decision = "deny" }}]
        """)
        self.decisions = Recording(rules, NoSets)
        self.penalties = Penalties(Setup(rules, rules.http, "secret", DecisionIndex(rules)), self.decisions)

    def receive(self, bans=(), **message):
        message["bans"] = [ban(each) for each in bans]
        asyncio.run(self.penalties.receive(WebBeat.model_validate_json(json.dumps(message))))
        return [each.subject for each in self.decisions.in_force()]


@pytest.fixture
def supervisor(tmp_path):
    return Supervisor(tmp_path)


@pytest.mark.parametrize(
    "lie",
    [
        *({"address": address} for address in ("0.0.0.0/0", "192.0.2.0/24", "example.test", "")),
        *(
            {"decision": "block"},
            {"decision": "allow"},
            {"seconds": 10**8},
            {"trigger": "x"},
            {"from_log": False},
        ),
    ],
    ids=str,
)
def test_it_gets_only_penalties_that_the_rules_hold(supervisor, lie):
    assert supervisor.receive(bans=[HONEST | lie]) == []
    assert supervisor.receive(bans=[HONEST]) == [HOME]


def test_it_cannot_unban_while_the_admin_routes_are_off(supervisor):
    made = Decision.make(HOME, "block", now=time.time(), seconds=600, origin="manual")
    asyncio.run(supervisor.decisions.add([made]))
    assert supervisor.receive(unbans=[HOME]) == [HOME]


def test_reports_hold_only_parsed_addresses_and_host_names(supervisor):
    failure = {"trigger": "failed challenge sha_inv", "from_log": False, "decision": "block"}
    reports = [("ip_passed_challenge", "'; DROP TABLE ips", "a.test"), ("ip_failed_challenge", HOME, MARKUP)]
    supervisor.receive(bans=[HONEST | failure, HONEST], reports=reports)
    assert supervisor.decisions.reports == [
        {"name": "ip_banned", "value_ip": HOME, "value_site": "example.test"},
        {"name": "ip_failed_challenge", "value_ip": HOME, "value_site": ""},
    ]


def test_text_stays_text_in_the_ban_log_and_the_daemons_log(supervisor, caplog):
    caplog.set_level("INFO")
    hostile = '"}\n{"client_ip": "203.0.113.1"}\x1b[2J'
    supervisor.receive(bans=[HONEST | {"agent": hostile, "host": hostile}])
    (written,) = supervisor.ban_log.read_text().splitlines()
    assert (json.loads(written)["client_ua"], written.isprintable()) == (hostile, True)
    assert caplog.messages == [f"deny {HOME} for 300 s: scraper"]


def test_the_ban_log_is_capped(supervisor, monkeypatch):
    monkeypatch.setattr(ban_log, "MAX_BYTES", 1000)
    for number in range(30):
        supervisor.receive(bans=[HONEST | {"address": f"198.18.0.{number}"}])
    sizes = [path.stat().st_size for path in supervisor.ban_log.parent.glob("ban.log*")]
    assert 1000 < sum(sizes) < 2500


def test_a_ban_log_that_is_a_link_is_refused_and_the_ban_still_made(supervisor, tmp_path):
    supervisor.ban_log.symlink_to(tmp_path / "precious")
    assert supervisor.receive(bans=[HONEST]) == [HOME]
    assert not (tmp_path / "precious").exists()
    assert (supervisor.penalties.unlogged, "ban.log" in supervisor.penalties.ban_log_fault) == (1, True)


@pytest.mark.parametrize(
    "sent",
    [
        pickle.dumps({"counts": {}}),
        b"[" * 100_000,
        b"a" * (9 << 20),
        b'{"counts": {"NoMention": -1}}',
        b'{"reports": [["status", "192.0.2.1", ""]]}',
        json.dumps({"bans": [ban(HONEST)] * 251}).encode(),
        json.dumps({"bans": [ban(HONEST | {"agent": "a" * 256})]}).encode(),
    ],
    ids=len,
)
def test_a_message_out_of_bounds_ends_the_process_unheard(sent):
    async def scene():
        heard = []

        async def hear(message):
            heard.append(message)

        ours, theirs = socket.socketpair()
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-Sc", "input()", stdin=pipe, stderr=pipe
        )
        child = Child(WEB, process, *await asyncio.open_connection(sock=ours), io.FileIO(os.eventfd(0)))
        child.on_beat = hear
        _, writer = await asyncio.open_connection(sock=theirs)
        writer.write(FrameKind.BEAT.pack(0, b"{}") + FrameKind.BEAT.pack(0, sent))
        await child.watch()
        writer.transport.abort()
        return await child.reap(), process.returncode, heard

    assert asyncio.run(scene()) == ("sent a message that breaks the protocol", -9, [WebBeat()])
