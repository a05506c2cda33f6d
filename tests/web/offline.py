"""A gate with no sockets and no clock, and visitors that play a browser's part by hand."""

import asyncio
import hashlib
import itertools
import re
from urllib.parse import quote

from inline.decisions.index import DecisionIndex
from inline.decisions.model import Decision
from inline.rules.load import parse_rules
from inline.web.clients import ClientCache
from inline.web.gate.answers import GateAnswer
from inline.web.gate.http_server import HttpRequest
from inline.web.gate.state import GateState
from inline.web.gate.verdict import Gate
from inline.web.setup import Setup

NOW = 2_000_000_000
PASSWORD = "corréct horse"
HASH = "$scrypt$ln=4,r=8,p=1$ET1zVJsm2tzGIV3f7tgp4g$eQpl+xMr9K+mtk0m1zd192qSawddAn0dTLM9MHVxJ9I"
BROWSER = "Mozilla/5.0 (X11; Linux x86_64) Firefox/140.0"
HOME, AWAY = "192.0.2.1", "203.0.113.9"
# Of /wp-admin, to one origin or another.
SPELLINGS = [
    *("/wp-admin/", "/wp-admin", "/%77p-admin/x", "/a/../wp-admin/x", "//wp-admin/", "/a%2f%2e%2e/wp-admin"),
    *("/WP-ADMIN/", "/wp-admin/style.css", "/a/..;/wp-admin/", "/\\wp-admin", "http://example.test/wp-admin"),
    *(
        "/wp-admin/../a",
        "/wp-admin/x%2f..%2f..%2fa",
        "/a%2fb/../wp-admin",
        "/;a%2fb/wp-admin",
        "//a/wp-admin",
    ),
    *("/wp-adm%C4%B1n", "/a#/../wp-admin", "/wp-admin%0a%7c=/wp-admin%7c%0a/wp-admin"),
]
MARKUP = '<script>alert("x")</script>\'$host&'


class OfflineGate:
    def __init__(self, toml="", secret="a secret for tests", **pages):
        rules = parse_rules(toml if "[http" in toml else f"{toml}\n[http]")
        self.state = GateState(DecisionIndex(rules), rules.http.max_table_size)
        self.setup = Setup(rules, rules.http, secret, self.state.index, **pages)
        self.state.pending.wants_reports = True
        self.state.pending.report_only = self.setup.report_only
        self.gate = Gate(self.setup, self.state)

    def ask(self, path="/", *, ip=HOME, host="example.test", agent="Firefox", at=0, **more):
        described = {"x_client_ip": ip, "x_requested_host": host, "x_requested_path": path}
        headers = {**described, "x_client_user_agent": agent, **more}
        headers = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
        return self.gate.answer(
            HttpRequest("GET", "/auth_request?private=yes", "HTTP/1.1", headers), NOW + at
        )

    def get(self, *path, **details):
        reply = self.ask(*path, **details)
        return reply if isinstance(reply, GateAnswer) else asyncio.run(reply)

    def says(self, *path, **details):
        return self.get(*path, **details).reason

    def decide(self, kind, address=HOME, origin="manual", **scope):
        self.state.index.add(Decision.make(address, kind, now=NOW, seconds=60, origin=origin, **scope))

    def solve(self, *path, **details):
        return f"deflect_challenge3={solution_to(self.get(*path, **details).body.decode())}"

    def guess(self, password, **details):
        """Asks again for as long as it is told to wait, as the page does."""
        answers = (self.get("/wp-admin/", x_inline_password=quote(password), **details) for _ in range(60))
        return next(answer for answer in answers if answer.status != 202)

    def log_in(self, password=PASSWORD, **details):
        return header(self.guess(password, **details), "Set-Cookie").partition(";")[0]

    def impose(self):
        """Make the decisions that have been asked for, as the supervisor would."""
        for ban in self.message()["bans"]:
            client = ClientCache(self.setup.rules, self.setup.http).at(ban.address)
            self.state.index.add(ban.penalty.decision_on(client, ban.host, NOW))
        return [(each.type, each.subject) for each in self.state.index]

    def message(self):
        return self.state.pending.take()


def header(answer, name):
    return dict(line.split(": ", 1) for line in answer.headers.split("\r\n") if line).get(name)


def zero_bits(solution):
    return 256 - int.from_bytes(hashlib.sha256(bytes.fromhex(solution)).digest()).bit_length()


def attempts(page):
    puzzle = re.search(r'data-puzzle="(\w+)"', page)[1]
    return (f"{puzzle}{counter:08x}" for counter in range(1 << 22))


def solution_to(page, skip=0):
    difficulty = int(re.search(r'data-difficulty="(\d+)"', page)[1])
    return next(
        itertools.islice((each for each in attempts(page) if zero_bits(each) >= difficulty), skip, None)
    )
