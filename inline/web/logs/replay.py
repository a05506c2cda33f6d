"""Trying the log rules on an old access log, on its own clock."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from inline.columns import columns
from inline.decisions.table import DecisionTable
from inline.errors import BadInputError
from inline.rules import Rules
from inline.text import printable
from inline.units import time_text
from inline.web.logs.follow import CHUNK_BYTES, LineCutter
from inline.web.logs.rules import LogRules, RuleMatch
from inline.web.windows import Windows

MAX_LISTED = 1000
MAX_SHOWN = 20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass
class RuleResult:
    name: str
    decision: str
    matches: int = 0
    fired: int = 0
    decisions: int = 0  # fewer than `fired`, since a repeat within one's duration makes no new one


@dataclass
class LogSummary:
    lines: int = 0
    junk: int = 0
    first: str | None = None
    last: str | None = None
    rules: list[RuleResult] = field(default_factory=list)
    decision_count: int = 0
    decisions: list[dict[str, Any]] = field(default_factory=list)  # the first thousand

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def render(self) -> str:
        span = f" from {self.first} to {self.last}" if self.first else ""
        lines = [f"{self.lines:,} lines{span}; {self.junk:,} could not be read"]
        if not self.rules:
            return "\n".join([*lines, "There are no log rules: add an [[http.rule]] table."])
        rules = [
            (rule.matches, rule.fired, rule.decisions, rule.decision, printable(rule.name, 70))
            for rule in self.rules
        ]
        lines += ["", *columns(("Matches", "Fired", "Decisions", "Decision", "Rule"), rules)]
        if shown := self.decisions[:MAX_SHOWN]:
            rows = [
                (each["created"], each["type"], each["address"], printable(each["reason"], 70))
                for each in shown
            ]
            lines += ["", *columns(("Time", "Decision", "Client", "Rule"), rows)]
        if self.decision_count > MAX_SHOWN:
            lines.append(
                f"and {self.decision_count - MAX_SHOWN:,} more; --json lists the first {MAX_LISTED:,}"
            )
        return "\n".join(lines)


def replay_log(stream: Readable, rules: Rules) -> LogSummary:
    if not rules.http:
        raise BadInputError("an access log is judged by [[http.rule]] tables, and the rules have no [http]")
    table, cutter = DecisionTable(rules), LineCutter()
    counts: Counter[str] = Counter()
    log_rules = LogRules(rules, rules.http, table.index, Windows(rules.http.max_table_size), counts)
    summary = LogSummary(
        rules=[RuleResult(each.identity, each.rule.decision.value) for each in log_rules.rules]
    )
    while (chunk := stream.read(CHUNK_BYTES)) or cutter.unfinished:
        for match in log_rules.run(cutter.whole_lines(chunk or b"\n")):
            summary.rules[match.rule.number].matches += 1
            if match.fired:
                _decide(match, table, summary)
    summary.junk, summary.lines = counts["junk_lines"], counts["junk_lines"] + counts["read_lines"]
    if log_rules.first_time is not None and log_rules.last_time is not None:
        summary.first, summary.last = time_text(log_rules.first_time), time_text(log_rules.last_time)
    elif summary.junk:
        raise BadInputError(
            "no line is in Banjax's format, the combined format or JSON with a time and an address"
        )
    return summary


def _decide(match: RuleMatch, table: DecisionTable, summary: LogSummary) -> None:
    now, penalty, result = match.line.time, match.rule.penalty, summary.rules[match.rule.number]
    decision = penalty.decision_on(match.client, match.line.host, now)
    result.fired += 1
    table.expire(now)
    for taken in table.propose([decision], now).added.values():
        result.decisions += 1
        summary.decision_count += 1
        if len(summary.decisions) < MAX_LISTED:
            summary.decisions.append(taken.to_json())
