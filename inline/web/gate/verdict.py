"""The gate's verdict on one request. No I/O and no clock.

The first of these that has something to say decides:

1. a denial of the address or the session;
2. the password, on a site that has one: a login grants everything, and a protected path needs one;
3. the site's address lists, and then its User-Agent lists;
4. the global address lists, and then the global User-Agent lists;
5. run-time decisions;
6. the site-wide challenge.

A request that cannot be judged goes to the origin, unless it might be for a protected path.
"""

import logging
from collections.abc import Coroutine
from typing import Any

from inline.decisions.index import Ruling
from inline.decisions.model import BASKERVILLE, DecisionType
from inline.rules.http import SiteChallenge
from inline.rules.http_values import bare_host
from inline.throttle import Throttle
from inline.web.clients import client_at
from inline.web.gate.answers import Answer, Reason, deny, failure, grant, text
from inline.web.gate.challenge import Challenges
from inline.web.gate.http_server import HttpRequest, Reply
from inline.web.gate.login import Logins
from inline.web.gate.request import GateRequest, read_cookies
from inline.web.gate.sessions import Sessions
from inline.web.gate.sites import AgentLists, Sites
from inline.web.gate.state import GateState
from inline.web.setup import Setup

ROUTE = "/auth_request"  # a prefix: without a `?` in proxy_pass, nginx appends the visitor's path
MAX_HOST_LENGTH = 255
# What each source of a verdict answers when it allows, and when it refuses.
ANSWERS = {
    "site": (grant(Reason.SITE_ALLOW), deny(Reason.SITE_DENY)),
    "site agent": (grant(Reason.SITE_AGENT_ALLOW), deny(Reason.SITE_AGENT_DENY)),
    "global": (grant(Reason.GLOBAL_ALLOW), deny(Reason.GLOBAL_DENY)),
    "global agent": (grant(Reason.GLOBAL_AGENT_ALLOW), deny(Reason.GLOBAL_AGENT_DENY)),
    "runtime": (grant(Reason.RUNTIME_ALLOW), deny(Reason.RUNTIME_DENY)),
}
NO_MENTION = grant(Reason.NO_MENTION)
MISSING = {
    "x-client-ip": "no valid address in X-Client-IP; add proxy_set_header X-Client-IP $remote_addr",
    "x-requested-host": "no X-Requested-Host; add proxy_set_header X-Requested-Host $host",
    "x-requested-path": "no X-Requested-Path; add proxy_set_header X-Requested-Path $request_uri",
}

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, setup: Setup, state: GateState) -> None:
        self._ipv6_prefix_length = setup.http.ipv6_prefix_length
        self._enforcing = not setup.report_only
        self._index = state.index
        self._counts = state.pending.counts
        self._sites = Sites(setup.http)
        self._agents = AgentLists(setup.http.user_agents)
        self._sessions = Sessions(setup)
        self._challenges = Challenges(setup, state)
        self._logins = Logins(setup, state, self._sites)
        self._throttle = Throttle()

    def answer(self, sent: HttpRequest, now: float) -> Reply:
        if not sent.target.startswith(ROUTE):
            return text(404, f"the gate answers only {ROUTE}")
        try:
            reply = self._answer(sent, now)
        except Exception as error:
            reply = self._failure(sent, "a bug in Inline; see its log", error)
        return self._counted(reply) if isinstance(reply, Answer) else self._counted_later(reply)

    def _answer(self, sent: HttpRequest, now: float) -> Reply:
        headers = sent.headers
        try:
            client = client_at(headers.get("x-client-ip", ""), self._ipv6_prefix_length)
        except ValueError:
            return self._failure(sent, MISSING["x-client-ip"])
        host, target = _host(sent), headers.get("x-requested-path", "")
        if not (host and target):
            problem = MISSING["x-requested-path" if host else "x-requested-host"]
            if self._sites.may_protect(host, target):
                return self._failure(sent, problem)
            # A visitor can make either empty, so failing open would be a way round every denial.
            self._log_fault(problem)
        method = headers.get("x-requested-method", sent.method)
        agent = headers.get("x-client-user-agent", "")
        cookies = read_cookies(headers.get("cookie", ""))
        request = GateRequest(
            client, host, self._sites.get(host), method, target, agent, headers, cookies, now
        )
        session, session_headers = self._sessions.identify(request)
        reply = self._judge(request, session)
        return reply.with_headers(session_headers) if isinstance(reply, Answer) else reply

    def _judge(self, request: GateRequest, session: str) -> Reply:
        """Denials of the address or session, then passwords, and then everything else."""
        heeds = (lambda each: each.origin != BASKERVILLE) if request.site.rules.ignore_baskerville else None
        ruling = self._index.ruling(request.client.address, request.host, session, request.now, heeds)
        denial = ANSWERS[ruling.source][1] if ruling and ruling.type.refuses else None
        if denial and self._enforcing:
            return denial
        if request.site.has_password and (reply := self._logins.answer(request)):
            return reply
        answer = denial or self._by_lists(request, ruling) or self._site_wide(request)
        return answer if self._enforcing or answer.status == 200 else grant(Reason.REPORT_ONLY)

    def _by_lists(self, request: GateRequest, ruling: Ruling | None) -> Answer | None:
        if ruling and ruling.source == "site":
            return self._apply(request, ruling.type, "site")
        if kind := request.site.agents.type_of(request.agent):
            return self._apply(request, kind, "site agent")
        if ruling and ruling.source == "global":
            return self._apply(request, ruling.type, "global")
        if kind := self._agents.type_of(request.agent):
            return self._apply(request, kind, "global agent")
        if (
            ruling
            and ruling.type is DecisionType.CHALLENGE
            and request.site.is_challenge_exception(request.target)
        ):
            return grant(Reason.CHALLENGE_EXCEPTION)
        return ruling and self._apply(request, ruling.type, "runtime")

    def _site_wide(self, request: GateRequest) -> Answer:
        site = request.site
        if site.rules.challenge is SiteChallenge.OFF:
            return NO_MENTION
        if site.is_password_exception(request.target) or site.is_challenge_exception(request.target):
            return grant(Reason.SITE_WIDE_EXCEPTION)
        return self._challenge(request, may_block=site.rules.challenge is SiteChallenge.BLOCK)

    def _apply(self, request: GateRequest, kind: DecisionType, source: str) -> Answer:
        return self._challenge(request) if kind is DecisionType.CHALLENGE else ANSWERS[source][kind.refuses]

    def _challenge(self, request: GateRequest, *, may_block: bool = True) -> Answer:
        if not self._enforcing:
            return grant(Reason.REPORT_ONLY)
        return self._challenges.answer(request, may_block=may_block)

    def _failure(self, sent: HttpRequest, problem: str, error: Exception | None = None) -> Answer:
        self._log_fault(problem, error)
        target = sent.headers.get("x-requested-path", "")
        return failure(problem, closed=self._sites.may_protect(_host(sent), target))

    def _log_fault(self, problem: str, error: Exception | None = None) -> None:
        if self._throttle.allows(problem):
            log.error("the gate could not fully judge a request: %s", problem, exc_info=error)

    def _counted(self, answer: Answer) -> Answer:
        if answer.reason:
            self._counts[answer.reason] += 1
        return answer

    async def _counted_later(self, reply: Coroutine[Any, Any, Answer]) -> Answer:
        return self._counted(await reply)


def _host(sent: HttpRequest) -> str:
    """An overlong name keeps its end, which is what a wildcard matches."""
    return bare_host(sent.headers.get("x-requested-host", ""))[-MAX_HOST_LENGTH:]
