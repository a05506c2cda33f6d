"""Banjax's admin routes. They have a port of their own, and exist only if `admin_listen` is set.

Long lists are written in a thread, so that the gate goes on answering.
"""

import asyncio
import email.message  # noqa: F401 (the parser would import it late, when the installation may be unreadable)
import json
from collections.abc import Awaitable, Callable, Iterable
from email.parser import Parser
from itertools import islice
from urllib.parse import parse_qsl

from inline.decisions.model import BASKERVILLE, Decision, DecisionType
from inline.decisions.static_lists import StaticLists
from inline.errors import BadInputError
from inline.rules.http_values import bare_host
from inline.text import printable
from inline.units import time_text
from inline.web.clients import Client, ClientCache
from inline.web.gate.answers import NO_CACHE, GateAnswer, text
from inline.web.gate.http_server import HttpRequest, Reply
from inline.web.gate.state import GateState
from inline.web.setup import MAX_LISTED, Setup
from inline.web.windows import Windows

BANJAX_NAMES = dict(zip(DecisionType, ("Allow", "Challenge", "NginxBlock", "IptablesBlock"), strict=True))
UNBAN_SECONDS = 5
# Set by a proxy or a web page, neither of which has any business here.
FOREIGN_HEADERS = ("x-client-ip", "x-forwarded-for", "x-real-ip", "forwarded", "origin")
Fields = dict[str, str]
Route = Callable[[Fields, float], Awaitable[GateAnswer]]


def liftable(decisions: Iterable[Decision], client: Client) -> list[Decision]:
    """What `/unban` removes: not an allow, nor a decision on a wider network than the client's own."""
    return [
        each
        for each in decisions
        if each.type is not DecisionType.ALLOW and each.address and client.network.covers(each.address)
    ]


class Admin:
    def __init__(self, setup: Setup, state: GateState) -> None:
        self._http = setup.http
        self._clients = ClientCache(setup.rules, setup.http)
        self._state = state
        self._index = state.index
        self._routes: dict[tuple[str, str], Route] = {
            ("GET", "/info"): self._info,
            ("GET", "/decision_lists"): self._decision_lists,
            ("GET", "/rate_limit_states"): self._rate_limit_states,
            ("GET", "/is_banned"): self._is_banned,
            ("GET", "/banned"): self._banned,
            ("GET", "/ipset/list"): self._ipset_list,
            ("POST", "/unban"): self._unban,
        }

    def answer(self, request: HttpRequest, now: float) -> Reply:
        if any(name in request.headers for name in FOREIGN_HEADERS):
            return _json(403, error="the admin routes do not answer through a proxy or to a web page")
        path, _, query = request.target.partition("?")
        if not (route := self._routes.get((request.method, path))):
            return _json(404, error="no such route", routes=[" ".join(each) for each in self._routes])
        return self._answer(route, dict(parse_qsl(query)) | _form(request), now)

    async def _answer(self, route: Route, fields: Fields, now: float) -> GateAnswer:
        try:
            return await route(fields, now)
        except BadInputError as error:
            return _json(400, error=str(error))

    async def _info(self, fields: Fields, now: float) -> GateAnswer:
        return _json(200, config_version=self._http.config_version)

    async def _decision_lists(self, fields: Fields, now: float) -> GateAnswer:
        sites = self._index.site_lists.items()
        expiring = (
            f"{each.subject}: {BANJAX_NAMES[each.type]} until {time_text(each.expires)}"
            for each in self._in_force(now)
        )
        return await asyncio.to_thread(
            _dump,
            ("per_site", (f"{host} {line}" for host, lists in sites for line in _listed(lists))),
            ("global", _listed(self._index.global_lists)),
            ("expiring", expiring),
        )

    async def _rate_limit_states(self, fields: Fields, now: float) -> GateAnswer:
        state = self._state
        return await asyncio.to_thread(
            _dump, ("regexes", _states(state.rule_hits)), ("failed challenges", _states(state.failures))
        )

    async def _is_banned(self, fields: Fields, now: float) -> GateAnswer:
        client = self._client(fields)
        harshest = _harshest(self._index.about(client.address, now))
        expiring = harshest and {
            "Decision": harshest.type.severity,
            "Expires": time_text(harshest.expires),
            "IpAddress": harshest.subject,
        }
        banned = {"Entries": await asyncio.to_thread(self._blocks, now)}
        return _json(200, ip=str(client.address), banned=banned, expiringDecision=expiring)

    async def _banned(self, fields: Fields, now: float) -> GateAnswer:
        domain = bare_host(_required(fields, "domain"))
        entries = (
            {
                "ip": each.session or each.subject,
                "decision": BANJAX_NAMES[each.type],
                "expires": time_text(each.expires),
                "from_baskerville": each.origin == BASKERVILLE,
            }
            for each in self._in_force(now)
            if domain in (each.site, each.seen_on) and each.type is not DecisionType.ALLOW
        )
        listed = await asyncio.to_thread(lambda: list(islice(entries, MAX_LISTED)))
        return _json(200, domain=domain, entries=listed or None)

    async def _ipset_list(self, fields: Fields, now: float) -> GateAnswer:
        return _json(200, entries=await asyncio.to_thread(self._blocks, now))

    async def _unban(self, fields: Fields, now: float) -> GateAnswer:
        client = self._client(fields)
        harshest = _harshest(liftable(self._index.about(client.address, now), client))
        if not harshest:
            return _json(
                400,
                ip=str(client.address),
                found_in_decision_list=False,
                decision="",
                unban=False,
                error="ip is not banned",
            )
        self._state.pending.unban(client)
        decision = BANJAX_NAMES[harshest.type]
        for _ in range(UNBAN_SECONDS * 50):
            await asyncio.sleep(0.02)
            if is_gone := not liftable(self._index.about(client.address, now), client):
                break
        status = 200 if is_gone else 503
        return _json(
            status, ip=str(client.address), found_in_decision_list=True, decision=decision, unban=is_gone
        )

    def _client(self, fields: Fields) -> Client:
        try:
            return self._clients.at(_required(fields, "ip").strip())
        except ValueError as error:
            raise BadInputError(error) from None

    def _in_force(self, now: float) -> Iterable[Decision]:
        return (each for each in self._index if each.expires > now)

    def _blocks(self, now: float) -> list[str]:
        blocks = (each for each in self._in_force(now) if each.for_packets and each.type.refuses)
        return [f"{each.subject} timeout {int(each.expires - now)}" for each in islice(blocks, MAX_LISTED)]


def _form(request: HttpRequest) -> Fields:
    body = request.body
    form = Parser().parsestr(f"Content-Type: {request.headers.get('content-type', '')}\r\n\r\n{body}")
    if not form.is_multipart():
        return dict(parse_qsl(body))
    return {
        str(part.get_param("name", header="content-disposition")): str(part.get_payload())
        for part in form.walk()
    }


def _required(fields: Fields, name: str) -> str:
    if not fields.get(name):
        raise BadInputError(f"{name} is required")
    return fields[name]


def _harshest(decisions: list[Decision]) -> Decision | None:
    return max(decisions, key=lambda each: each.type.severity, default=None)


def _listed(lists: StaticLists) -> Iterable[str]:
    return (f"{each}: {BANJAX_NAMES[kind]}" for kind, listed in lists.listed.items() for each in listed)


def _states(windows: Windows) -> Iterable[str]:
    """The entries are copied at once, and only their spelling is left for later."""
    return (
        f"{' '.join(key) if isinstance(key, tuple) else key}: {count} since {time_text(start)}"
        for key, count, start in windows.newest(MAX_LISTED)
    )


def _dump(*sections: tuple[str, Iterable[str]]) -> GateAnswer:
    lines = []
    for title, entries in sections:
        lines += [f"{title}:", *(f"\t{printable(entry, 600)}" for entry in islice(entries, MAX_LISTED))]
    return text(200, "\n".join(lines))


def _json(status: int, **fields: object) -> GateAnswer:
    headers = f"Content-Type: application/json\r\nX-Content-Type-Options: nosniff\r\n{NO_CACHE}"
    return GateAnswer(status, headers, json.dumps(fields).replace("<", "\\u003c").encode())
