"""What the gate remembers about clients, and the penalties that follow from it. It outlives a reload.

A puzzle that was served is not a puzzle that was failed: a browser that restores 30 tabs is sent 30 before it
solves one. So there are two penalties.

- A *failure* is a wrong password, or a puzzle sent to a program that cannot run it. Too many earn a `deny`,
  which only turns those programs' puzzles into 403. Browsers at the same address notice nothing.
- Every refusal counts towards a rate. A client that keeps up a high one gets a `block`, in the kernel. That
  would also cut off whoever has passed at its address, so then it takes a rate that could swamp the gate.
"""

import math
import re
from collections import OrderedDict

from inline.decisions.index import DecisionIndex
from inline.decisions.model import FAILED_CHALLENGE
from inline.rules.http import HttpRules, RuleDecision
from inline.web.clients import Client, is_allowed
from inline.web.floods import Floods
from inline.web.gate.passwords import PasswordChecks
from inline.web.gate.request import GateRequest
from inline.web.gate.urls import normal_path
from inline.web.messages import MAX_TEXT, MessageBuffer, Penalty
from inline.web.windows import Windows

TABLES = (
    "web_failures",
    "web_refusals",
    "web_guesses",
    "web_solutions",
    "web_free_requests",
    "web_rule_hits",
)
BLOCK_INTERVAL = 10
# Refusals a second. A few such clients would make every site fail open, and one solution must not buy that.
SWAMPING_RATE = 2000
# A User-Agent that a log cannot spell in another way.
PLAIN_AGENT = re.compile(r"[\w ()/.,;:+-]+", re.ASCII)


class GateState:
    def __init__(self, index: DecisionIndex, capacity: int) -> None:
        self.index = index
        self.pending = MessageBuffer(capacity)
        self.floods = Floods()
        self.password_checks = PasswordChecks()
        self.failures = Windows(capacity)
        self.refusals = Windows(capacity)
        self.guesses = Windows(capacity)
        self.solution_uses = Windows(capacity)
        self.free_requests = Windows(capacity)  # let past a challenge without a solution
        self.rule_hits = Windows(capacity)
        self._capacity = capacity
        self._passed_at: OrderedDict[str, float] = OrderedDict()  # by client, the longest ago first
        # By client: the User-Agent that tripped a log rule, if only one did, and until when that counts.
        self._offenders: OrderedDict[str, tuple[str | None, float]] = OrderedDict()

    def tables(self) -> dict[str, Windows]:
        tables = self.failures, self.refusals, self.guesses, self.solution_uses, self.free_requests
        return dict(zip(TABLES, (*tables, self.rule_hits), strict=True))

    def count_refusal(
        self, request: GateRequest, http: HttpRules, trigger: str, *, is_guess: bool = False
    ) -> bool:
        """Note a request that had no valid cookie. True if it gets 403, and not a chance to pass."""
        client, now, limits = request.visitor.client, request.now, http.challenge
        if (
            not limits.max_failures
            or self.pending.report_only
            or is_allowed(self.index, client, request.visitor.host, now)
        ):
            return False
        rate = limits.block_requests_per_second
        if now - self._passed_at.get(client.name, -math.inf) < limits.lifetime:
            rate = max(rate, SWAMPING_RATE)
        if self.refusals.hit(client.name, now, BLOCK_INTERVAL) > rate * BLOCK_INTERVAL:
            kind = RuleDecision.BLOCK
        elif not is_guess and request.is_from_browser():
            return False
        elif not is_guess and any(
            each.origin == FAILED_CHALLENGE for each in self.index.exactly(client.network, now)
        ):
            return True
        elif self.failures.hit(client.name, now, limits.failure_interval) > limits.max_failures:
            kind = RuleDecision.DENY
        else:
            return False
        described = request.visitor.host, request.method, normal_path(request.target), request.visitor.agent
        self.pending.request_ban(Penalty.of_failure(http, trigger, kind), client, described, now)
        return True

    def note_pass(self, request: GateRequest) -> None:
        """A solution, a login or an earlier visit has let somebody in at this address."""
        name = request.visitor.client.name
        self._passed_at[name] = request.now
        self._passed_at.move_to_end(name)
        if len(self._passed_at) > self._capacity:
            self._passed_at.popitem(last=False)

    def note_offender(self, client: Client, agent: str, seconds: int, now: float) -> None:
        """A bot that changes its User-Agent trips the rule again, and then nobody is a bystander."""
        agent = agent[-MAX_TEXT:]
        known, until = self._offenders.pop(client.name, (agent, 0))
        is_one = agent not in ("", "-") and (known == agent or until < now)
        self._offenders[client.name] = agent if is_one else None, max(until, now + seconds)
        if len(self._offenders) > self._capacity:
            self._offenders.popitem(last=False)

    def is_bystander(self, request: GateRequest) -> bool:
        """Whether it was plainly another program at this address that tripped a log rule."""
        offender, until = self._offenders.get(request.visitor.client.name, (None, 0))
        if not offender or until < request.now or not PLAIN_AGENT.fullmatch(request.visitor.agent):
            return False
        # Not equality: a path can be made to look as if the User-Agent began within it.
        return request.visitor.agent[-MAX_TEXT:] not in offender
