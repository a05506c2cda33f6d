"""What the web process has to tell the supervisor, gathered between messages. All of it is bounded."""

from collections import Counter
from typing import Any, NamedTuple

from inline.rules.http import HttpRules, LogRule, RuleDecision
from inline.web.clients import Client
from inline.web.windows import Windows

MAX_WAITING_OFFENCES = 20_000
MAX_ITEMS = 250  # of each kind in one message
MAX_TEXT = 255
# Until its decision comes back from the supervisor, an offender would be named again and again.
REPEAT_SECONDS = 1.0

FAILED_CHALLENGE = "failed challenge sha_inv"
FAILED_PASSWORD = "failed challenge password"
PASSED, FAILED = "ip_passed_challenge", "ip_failed_challenge"


class Penalty(NamedTuple):
    trigger: str  # a rule's label, or the kind of failure
    from_log: bool
    decision: RuleDecision
    seconds: int

    @classmethod
    def of_rule(cls, http: HttpRules, rule: LogRule) -> "Penalty":
        return cls(rule.label[:MAX_TEXT], True, rule.decision, http.duration_of(rule))

    @classmethod
    def of_failure(cls, http: HttpRules, trigger: str) -> "Penalty":
        return cls(trigger, False, RuleDecision.BLOCK, http.block_duration)


class Offence(NamedTuple):
    penalty: Penalty
    client: Client
    host: str
    method: str
    path: str
    agent: str

    def to_json(self) -> dict[str, Any]:
        texts = {name: getattr(self, name)[:MAX_TEXT] for name in ("host", "method", "path", "agent")}
        penalty = self.penalty._asdict() | {"decision": self.penalty.decision.value}
        return {**penalty, **texts, "address": str(self.client.address)}


class MessageBuffer:
    def __init__(self, capacity: int) -> None:
        self.counts: Counter[str] = Counter()
        self.wants_reports = False
        self.report_only = False
        self._offences: list[Offence] = []
        self._reports: list[tuple[str, str, str]] = []
        self._unbans: list[str] = []
        self._recent = Windows(capacity)

    @property
    def is_urgent(self) -> bool:
        return bool(self._offences or self._reports or self._unbans)

    def request_ban(self, offence: Offence, now: float) -> None:
        pause = offence.penalty.seconds if self.report_only else REPEAT_SECONDS
        if len(self._offences) >= MAX_WAITING_OFFENCES:
            self.counts["lost_offences"] += 1
        elif self._recent.hit((offence.client.name, offence.penalty, self.report_only), now, pause) == 1:
            self._offences.append(offence)

    def report(self, name: str, client: Client, host: str) -> None:
        if not self.wants_reports:
            return
        if len(self._reports) < MAX_ITEMS:
            self._reports.append((name, str(client.address), host[:MAX_TEXT]))
        else:
            self.counts["lost_reports"] += 1

    def unban(self, client: Client) -> None:
        self._unbans = [*self._unbans, str(client.address)][:MAX_ITEMS]

    def take(self) -> dict[str, Any]:
        message = {
            "offences": [offence.to_json() for offence in self._offences[:MAX_ITEMS]],
            "reports": self._reports,
            "unbans": self._unbans,
            "counts": dict(self.counts),
        }
        del self._offences[:MAX_ITEMS]
        self._reports, self._unbans = [], []
        self.counts.clear()
        return message
