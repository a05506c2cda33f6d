"""What the gate remembers about clients. It outlives a reload."""

from inline.decisions.index import DecisionIndex
from inline.rules.http import HttpRules
from inline.web.gate.request import GateRequest
from inline.web.gate.urls import normal_path
from inline.web.messages import FAILED, MessageBuffer, Penalty
from inline.web.windows import Windows

TABLES = ("web_failures", "web_guesses", "web_solutions", "web_rule_hits")


class GateState:
    def __init__(self, index: DecisionIndex, capacity: int) -> None:
        self.index = index
        self.pending = MessageBuffer(capacity)
        self.failures = Windows(capacity)
        self.guesses = Windows(capacity)
        self.solution_uses = Windows(capacity)
        self.rule_hits = Windows(capacity)
        self.passwords_waiting = 0

    def tables(self) -> dict[str, Windows]:
        tables = self.failures, self.guesses, self.solution_uses, self.rule_hits
        return dict(zip(TABLES, tables, strict=True))

    def count_failure(
        self, request: GateRequest, http: HttpRules, trigger: str, *, counts: bool = True
    ) -> bool:
        """Note a request that had no valid cookie. True if that was one too many."""
        client, limits = request.client, http.challenge
        self.pending.report(FAILED, client, request.host)
        if not counts or not limits.max_failures or self.pending.report_only:
            return False
        if self.index.is_allowed(client.address, request.host, request.now):
            return False
        if self.failures.hit(client.name, request.now, limits.failure_interval) <= limits.max_failures:
            return False
        described = request.host, request.method, normal_path(request.target), request.agent
        self.pending.request_ban(Penalty.of_failure(http, trigger), client, described, request.now)
        return True
