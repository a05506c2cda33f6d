"""The gate's verdict on one request. No I/O and no clock.

The first of these that has something to say decides:

1. a denial of the address or the session, unless it is automatic and spares this visitor;
2. the password, on a site that has one: a login grants everything, and a protected path needs one;
3. the site's address lists, and then its User-Agent lists;
4. the global address lists, and then the global User-Agent lists;
5. run-time decisions;
6. the site-wide challenge, which is on always, in a flood, or for as long as an operator has asked.

A request that cannot be judged goes to the origin, unless it might be for a protected path.
"""

import logging
from collections.abc import Coroutine
from functools import partial
from typing import Any

from inline.decisions.index import Ruling
from inline.decisions.model import BASKERVILLE, FAILED_CHALLENGE, LOG, Decision, DecisionType
from inline.rules.http import SiteChallenge
from inline.rules.http_values import bare_host
from inline.throttle import Throttle
from inline.web.clients import ClientCache
from inline.web.denial_references import NO_ADDRESS, cause_of, denial
from inline.web.floods import CHALLENGED, DENIED, EVERYONE, SITE_CHALLENGE
from inline.web.gate.answers import GateAnswer, GateReason, grant, text
from inline.web.gate.challenge import Challenges
from inline.web.gate.http_server import HttpRequest, Reply
from inline.web.gate.login import Logins
from inline.web.gate.request import GateRequest, Visitor, read_cookies
from inline.web.gate.sessions import Sessions
from inline.web.gate.sites import AgentLists, Sites, twin
from inline.web.gate.state import GateState
from inline.web.setup import Setup

ROUTE = "/auth_request"  # a prefix: without a `?` in proxy_pass, nginx appends the visitor's path
MAX_HOST_LENGTH = 255
MAX_VISITORS = 4096
MAX_VISITOR_BYTES = 4096
# A flood could otherwise choose the paths that every site leaves open.
EXEMPT_PER_MINUTE = 60
# What each source of a verdict answers when it allows, and why it refuses.
ANSWERS = {
    "site": (grant(GateReason.SITE_ALLOW), GateReason.SITE_DENY),
    "site agent": (grant(GateReason.SITE_AGENT_ALLOW), GateReason.SITE_AGENT_DENY),
    "global": (grant(GateReason.GLOBAL_ALLOW), GateReason.GLOBAL_DENY),
    "global agent": (grant(GateReason.GLOBAL_AGENT_ALLOW), GateReason.GLOBAL_AGENT_DENY),
    "runtime": (grant(GateReason.RUNTIME_ALLOW), GateReason.RUNTIME_DENY),
}
NO_MENTION = grant(GateReason.NO_MENTION)
REPORT_ONLY = grant(GateReason.REPORT_ONLY)
EARLIER_VISITOR = grant(GateReason.EARLIER_VISITOR)
FAILED_OPEN = GateAnswer(500, "X-Accel-Redirect: @fail_open\r\n", b"", GateReason.FAILED_OPEN)
MISSING = {
    "x-client-ip": "no valid address in X-Client-IP; add proxy_set_header X-Client-IP $remote_addr",
    "x-requested-host": "no X-Requested-Host; add proxy_set_header X-Requested-Host $host",
    "x-requested-path": "no X-Requested-Path; add proxy_set_header X-Requested-Path $request_uri",
}

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, setup: Setup, state: GateState) -> None:
        self._http = setup.http
        self._state = state
        self._clients = ClientCache(setup.rules, setup.http)
        self._enforcing = not setup.report_only
        self._index = state.index
        self._counts = state.pending.counts
        self._sites = Sites(setup.http)
        self._agents = AgentLists(setup.http.user_agents)
        self._sessions = Sessions(setup, state.index)
        self._challenges = Challenges(setup, state)
        self._logins = Logins(setup, state, self._sites)
        self._throttle = Throttle()
        self._visitors: dict[tuple[str, str, str, str], Visitor] = {}

    def answer(self, sent: HttpRequest, now: float) -> Reply:
        if not sent.target.startswith(ROUTE):
            return text(404, f"the gate answers only {ROUTE}")
        try:
            reply = self._answer(sent, now)
        except Exception as error:
            reply = self._failure(sent, now, "a bug in Inline; see its log", error)
        return self._counted(reply) if isinstance(reply, GateAnswer) else self._counted_later(reply)

    def _answer(self, sent: HttpRequest, now: float) -> Reply:
        headers = sent.headers
        described = (
            headers.get("x-client-ip", ""),
            headers.get("x-requested-host", ""),
            headers.get("x-client-user-agent", ""),
            headers.get("cookie", ""),
        )
        if not (visitor := self._visitors.get(described) or self._meet(described)):
            return self._failure(sent, now, MISSING["x-client-ip"])
        request = GateRequest(visitor, sent, now)
        host, target = visitor.host, request.target
        if not (host and target):
            problem = MISSING["x-requested-path" if host else "x-requested-host"]
            if self._sites.may_protect(host, target):
                return self._failure(sent, now, problem)
            # A visitor can make either empty, so failing open would be a way round every denial.
            self._log_fault(problem)
        reply = self._judge(request)
        if not isinstance(reply, GateAnswer):
            return reply
        return reply.with_headers(self._sessions.headers_for(request, reply))

    def _meet(self, described: tuple[str, str, str, str]) -> Visitor | None:
        """None if there is no valid address. Nothing here depends on the time, or on a decision."""
        address, written_host, agent, cookies = described
        try:
            client, host = self._clients.at(address), _host(written_host)
        except ValueError:
            return None
        visitor = Visitor(client, host, self._sites.get(host), agent, read_cookies(cookies))
        self._sessions.read(visitor)
        visitor.solutions = self._challenges.solutions_of(visitor)
        if len(self._visitors) >= MAX_VISITORS:
            self._visitors.clear()
        if sum(map(len, described)) <= MAX_VISITOR_BYTES:
            self._visitors[described] = visitor
        return visitor

    def _judge(self, request: GateRequest) -> Reply:
        visitor, heeds = request.visitor, partial(self._heeds, request)
        client, host, session = visitor.client, visitor.host, visitor.session
        ruling = self._index.ruling(client.address, host, session, request.now, heeds)
        if client.translated and not ruling:
            ruling = self._index.ruling(client.translated, host, session, request.now, heeds)
        denied = self._by_ruling(request, ruling) if ruling and ruling.type.refuses else None
        may_log_in = visitor.site.has_password and not (denied and self._enforcing)
        if may_log_in and (reply := self._logins.answer(request)):
            return reply
        if not (answer := denied or self._by_lists(request, ruling)):
            return self._site_wide(request)
        if answer.status == 200 and answer is not REPORT_ONLY:
            return answer
        if load := self._state.floods.loads.get(_watched_name(visitor)):
            load.count_refused(DENIED if answer.status == 403 else CHALLENGED, self._enforcing, request.now)
            load.note_sender(client.address)
        return answer if self._enforcing else REPORT_ONLY

    def _heeds(self, request: GateRequest, decision: Decision) -> bool:
        """An automatic denial names an address, which honest visitors may share with whatever earned it."""
        if decision.origin == BASKERVILLE:
            return not request.visitor.site.rules.ignore_baskerville
        if decision.origin == FAILED_CHALLENGE:
            # The denial acts only where a puzzle would be sent: see `state`.
            return decision.type is DecisionType.BLOCK and not self._needs_no_puzzle(request)
        if decision.origin == LOG and decision.type.refuses:
            return not (self._state.is_bystander(request) and self._needs_no_puzzle(request))
        return decision.origin != SITE_CHALLENGE

    def _needs_no_puzzle(self, request: GateRequest) -> bool:
        return (
            any(request.now < expiry for _, expiry in request.visitor.solutions)
            or self._logins.login_of(request) is not None
            or request.visitor.site.is_challenge_exception(request.target)
            or self._sites.is_exempt_everywhere(request.target)
        )

    def _by_lists(self, request: GateRequest, ruling: Ruling | None) -> GateAnswer | None:
        for source, agents in (("site", request.visitor.site.agents), ("global", self._agents)):
            if ruling and ruling.source == source:
                return self._by_ruling(request, ruling)
            if entry := agents.entry_for(request.visitor.agent):
                return self._apply(request, f"{source} agent", *entry)
        if (
            ruling
            and ruling.type is DecisionType.CHALLENGE
            and request.visitor.site.is_challenge_exception(request.target)
        ):
            return grant(GateReason.CHALLENGE_EXCEPTION)
        return ruling and self._by_ruling(request, ruling)

    def _by_ruling(self, request: GateRequest, ruling: Ruling) -> GateAnswer:
        cause = cause_of(ruling.decision) if ruling.decision and ruling.type.refuses else ""
        return self._apply(request, ruling.source, ruling.type, cause)

    def _apply(self, request: GateRequest, source: str, kind: DecisionType, cause: str) -> GateAnswer:
        granted, reason = ANSWERS[source]
        if kind is DecisionType.CHALLENGE:
            return self._pass(request, GateReason.CHALLENGE_EXCEPTION) or self._refuse(request)
        return denial(reason, request.visitor.client.address, request.now, cause) if kind.refuses else granted

    def _site_wide(self, request: GateRequest) -> GateAnswer:
        mode, now = request.visitor.site.rules.challenge, request.now
        if mode is SiteChallenge.BLOCK or mode is SiteChallenge.NO_BLOCK:
            return self._pass_site(request) or self._refuse(request, may_punish=mode is SiteChallenge.BLOCK)
        is_asked, visitor = self._is_asked(request), request.visitor
        if mode is SiteChallenge.OFF and not is_asked:
            return NO_MENTION
        load = self._state.floods.load_of(_watched_name(visitor))
        threshold = self._http.flood_threshold(visitor.site.rules)
        if not (since := load.count(threshold, self._http.challenge.auto_hold, now, is_asked=is_asked)):
            return NO_MENTION
        load.note_sender(visitor.client.address)
        if granted := self._pass_site(request):
            return granted
        if self._sessions.was_admitted_before(request, since) and load.spares(
            visitor.client.name, visitor.admission, self._state.free_requests, now
        ):
            self._state.note_pass(request)
            return EARLIER_VISITOR
        load.count_stopped(CHALLENGED, self._enforcing)
        return self._refuse(request)

    def _is_asked(self, request: GateRequest) -> bool:
        """Whether `inline challenge` has named this host or, if no site lists it, its twin."""
        visitor = request.visitor
        for decision in self._index.exactly(EVERYONE[visitor.client.address.version], request.now):
            is_alias = decision.site == twin(visitor.host) and visitor.host not in visitor.site.rules.names
            if decision.origin == SITE_CHALLENGE and (decision.site == visitor.host or is_alias):
                return True
        return False

    def _pass_site(self, request: GateRequest) -> GateAnswer | None:
        site = request.visitor.site
        if site.is_password_exception(request.target) or site.is_challenge_exception(request.target):
            return grant(GateReason.SITE_WIDE_EXCEPTION)
        return self._pass(request, GateReason.SITE_WIDE_EXCEPTION)

    def _pass(self, request: GateRequest, if_exempt: GateReason) -> GateAnswer | None:
        if self._enforcing and (granted := self._challenges.passed(request)):
            return granted
        if not self._sites.is_exempt_everywhere(request.target):
            return None
        # By site and not by host, or each name under a wildcard would bring a new allowance.
        key = request.visitor.client.name, request.visitor.site.rules.names[0], "exempt"
        allowance = EXEMPT_PER_MINUTE * len(request.visitor.site.rules.names)
        return grant(if_exempt) if self._state.free_requests.hit(key, request.now, 60) <= allowance else None

    def _refuse(self, request: GateRequest, *, may_punish: bool = True) -> GateAnswer:
        return self._challenges.refuse(request, may_punish=may_punish) if self._enforcing else REPORT_ONLY

    def _failure(
        self, sent: HttpRequest, now: float, problem: str, error: Exception | None = None
    ) -> GateAnswer:
        """Failing closed is a denial, because many nginx configs send every 500 on to the origin."""
        self._log_fault(problem, error)
        answer = FAILED_OPEN
        if self._sites.may_protect(
            _host(sent.headers.get("x-requested-host", "")), sent.headers.get("x-requested-path", "")
        ):
            answer = denial(GateReason.FAILED_CLOSED, NO_ADDRESS, now)
        return answer.with_headers(f"X-Banjax-Error: {problem}\r\n")

    def _log_fault(self, problem: str, error: Exception | None = None) -> None:
        if self._throttle.allows(problem):
            log.error("the gate could not fully judge a request: %s", problem, exc_info=error)

    def _counted(self, answer: GateAnswer) -> GateAnswer:
        if answer.reason:
            self._counts[answer.reason] += 1
        return answer

    async def _counted_later(self, reply: Coroutine[Any, Any, GateAnswer]) -> GateAnswer:
        return self._counted(await reply)


def _watched_name(visitor: Visitor) -> str:
    site = visitor.site.rules
    return site.names[0] if site.challenge is SiteChallenge.AUTO else visitor.host


def _host(written: str) -> str:
    """An overlong name keeps its end, which is what a wildcard matches."""
    return bare_host(written)[-MAX_HOST_LENGTH:]
