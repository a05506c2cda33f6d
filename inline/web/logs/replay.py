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
from inline.web.logs.site_rates import SiteRates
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
    sites: list[dict[str, Any]] = field(default_factory=list)
    attacks: list[dict[str, Any]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def render(self) -> str:
        span = f" from {self.first} to {self.last}" if self.first else ""
        counts = f"{self.lines:,} lines{span}; {self.junk:,} could not be read"
        return "\n".join([counts, *self._rule_lines(), *self._site_lines()])

    def _site_lines(self) -> list[str]:
        if not self.sites:
            return []
        rows = [
            (printable(site, 70), *figures) for site, *figures in map(dict.values, self.sites[:MAX_SHOWN])
        ]
        return [
            "",
            *columns(("Site", "Requests", "Peak a second", "Without floods", "Suggested threshold"), rows),
            'To use a threshold, give its [[http.site]] challenge = "auto" and auto_requests_per_second.',
            *(
                f"{each['target']} would have been challenged for a flood from {time_text(each['started'])}"
                f" to {time_text(each['last_seen'])}, of {each['packets']:,} requests"
                for each in self.attacks[:MAX_SHOWN]
            ),
        ]

    def _rule_lines(self) -> list[str]:
        if not self.rules:
            return ["There are no log rules: add an [[http.rule]] table."]
        rules = [
            (rule.matches, rule.fired, rule.decisions, rule.decision, printable(rule.name, 70))
            for rule in self.rules
        ]
        lines = ["", *columns(("Matches", "Fired", "Decisions", "Decision", "Rule"), rules)]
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
        return lines


def replay_log(stream: Readable, rules: Rules) -> LogSummary:
    if not rules.http:
        raise BadInputError("an access log is judged by [[http.rule]] tables, and the rules have no [http]")
    table, cutter = DecisionTable(rules), LineCutter()
    counts: Counter[str] = Counter()
    log_rules = LogRules(rules, rules.http, table.index, Windows(rules.http.max_table_size), counts)
    summary = LogSummary(
        rules=[RuleResult(each.identity, each.rule.decision.value) for each in log_rules.rules]
    )
    rates = SiteRates(rules.http, table.index, not rules.only_reports(rules.http))
    first = last = None
    while (chunk := stream.read(CHUNK_BYTES)) or cutter.unfinished:
        for last, client in log_rules.read(cutter.whole_lines(chunk or b"\n")):
            first = first or last
            rates.count(last, client)
            for match in log_rules.count(log_rules.patterns.found_in(last.text), last, client, last.time):
                summary.rules[match.rule.number].matches += 1
                if match.fired:
                    _decide(match, table, summary)
    summary.junk, summary.lines = counts["junk_lines"], counts["junk_lines"] + counts["read_lines"]
    summary.sites, summary.attacks = [each._asdict() for each in rates.rates()], rates.attacks()
    if first and last:
        summary.first, summary.last = time_text(first.time), time_text(last.time)
    elif summary.junk:
        raise BadInputError(
            "no line is in Banjax's format, the combined format, HAProxy's or JSON with a time and an address"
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
