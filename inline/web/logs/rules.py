"""Running the rate rules on lines of an access log. No I/O, and windows run on the log's own clock.

Each rule that matches counts the line against its client, in a fixed window that opens with the first hit.
With `hits_per_interval = 2`, the third hit fires the rule, and the count starts again in the same window.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from inline.decisions.index import DecisionIndex
from inline.decisions.static_lists import for_host
from inline.rules import Rules
from inline.rules.http import HttpRules, LogRule, Site
from inline.web.clients import Client, ClientCache, is_allowed, trusted_proxies
from inline.web.logs.formats import NO_HOST, LogLine, read_line
from inline.web.messages import Penalty
from inline.web.windows import Windows


class NumberedRule(NamedTuple):
    number: int
    identity: str  # keeps its counters across a reload, and apart from those of a namesake
    site: Site | None
    rule: LogRule
    skipped: dict[str, bool]
    penalty: Penalty


class RuleMatch(NamedTuple):
    rule: NumberedRule
    line: LogLine
    client: Client
    fired: bool


class LogRules:
    def __init__(
        self, rules: Rules, http: HttpRules, index: DecisionIndex, hits: Windows, counts: Counter[str]
    ) -> None:
        self.rules = list(_rules(http))
        self.patterns = http.patterns()
        self._http = http
        self._clients = ClientCache(rules, http)
        self._index = index
        self._hits = hits
        self._counts = counts
        self._proxies = trusted_proxies(http)
        self._sites = {name: site for site in http.site for name in site.names}
        self._by_regex: dict[str, list[NumberedRule]] = {}
        for rule in self.rules:
            self._by_regex.setdefault(rule.rule.pattern, []).append(rule)

    def read(self, lines: bytes) -> Iterator[tuple[LogLine, Client]]:
        usual_host = self._http.log_host or NO_HOST
        for raw in lines.split(b"\n"):
            line = read_line(raw, usual_host) if raw else None
            if line and (client := self._client(line)):
                self._counts["read_lines"] += 1
                yield line, client
            elif raw.strip():
                self._counts["junk_lines"] += 1

    def _client(self, line: LogLine) -> Client | None:
        """Of several addresses, the nearest that is not a trusted proxy: it could have made up the rest."""
        with suppress(ValueError):
            return self._clients.at(line.address)
        with suppress(ValueError):
            for client in map(self._clients.at, line.hops()):
                if not self._proxies.covers(client.address):
                    break
            return client
        return None

    def count(self, found: list[str], line: LogLine, client: Client, now: float) -> Iterator[RuleMatch]:
        """`found` is what `patterns` found in the line, and `now` says which run-time allows are in force."""
        if not found or is_allowed(self._index, client, line.host, now):
            return
        site = for_host(self._sites, line.host)
        for rule in sorted(rule for regex in found for rule in self._by_regex[regex]):
            if (rule.site is None or rule.site is site) and not for_host(rule.skipped, line.host):
                key = client.name, rule.identity
                fired = self._hits.hit(key, line.time, rule.rule.interval) > rule.rule.hits_per_interval
                if fired:
                    self._hits.zero(key)
                yield RuleMatch(rule, line, client, fired)


def _rules(http: HttpRules) -> Iterator[NumberedRule]:
    seen: Counter[str] = Counter()
    for number, (site, rule) in enumerate(http.every_rule()):
        name = f"{site.names[0]}: {rule.label}" if site else rule.label
        seen[name] += 1
        identity = name if seen[name] == 1 else f"{name} #{seen[name]}"
        skipped = dict.fromkeys(rule.hosts_to_skip, True)
        yield NumberedRule(number, identity, site, rule, skipped, Penalty.of_rule(http, rule))
