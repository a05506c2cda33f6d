"""The request rates of each site in an old access log: a threshold to suggest, and the floods that it held.

Requests are counted in steps of 2 s, which is the burst that the gate allows. The suggestion is twice the
rate of the busiest step, leaving out floods, which would otherwise teach it to ignore the next one. A flood
here is a run of steps that jumps to five times the usual rate, and holds more requests than any one page
would.
"""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from inline.decisions.index import DecisionIndex
from inline.decisions.static_lists import for_host
from inline.replay.attacks import AttackList
from inline.rules.http import HttpRules, Site, SiteChallenge
from inline.units import SECOND
from inline.web.clients import Client, is_allowed
from inline.web.floods import BURST_SECONDS, CHALLENGED, Floods
from inline.web.logs.formats import LogLine

LOWEST_THRESHOLD = 20
JUMP = 5
SMALLEST_FLOOD = 500
MEMORY_STEPS = 30  # of the usual rate
MAX_SITES = 1000
MAX_STEPS = 500_000  # of all sites together; eleven days of one that is never idle
REPORT_SECONDS = 1
LATE_SECONDS = 60  # a line may be logged so much out of order


class SiteRate(NamedTuple):
    site: str
    requests: int
    peak_requests_per_second: int
    ordinary_peak_requests_per_second: int
    auto_requests_per_second: int  # the suggestion


class SiteRates:
    def __init__(self, http: HttpRules, index: DecisionIndex, enforced: bool) -> None:
        self._http, self._index, self._enforced = http, index, enforced
        self._sites = {name: site for site in http.site for name in site.names}
        self._steps: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._room = MAX_STEPS
        self._floods, self._attacks = Floods(), AttackList()
        self._now = self._reported_at = 0.0

    def count(self, line: LogLine, client: Client) -> None:
        site = for_host(self._sites, line.host)
        name, step = site.names[0] if site else line.host, int(line.time // BURST_SECONDS)
        if self._room and (site or name in self._steps or len(self._steps) < MAX_SITES):
            self._room -= step not in self._steps[name]
            self._steps[name][step] += 1
        is_watched = site and site.challenge is SiteChallenge.AUTO
        if site and is_watched and not is_allowed(self._index, client, line.host, line.time):
            self._detect(site, line.time)

    def rates(self) -> list[SiteRate]:
        """The busiest site first."""
        rates = (_rate(name, steps) for name, steps in self._steps.items())
        return sorted(rates, key=lambda each: -each.requests)

    def attacks(self) -> list[dict[str, Any]]:
        """What `challenge = "auto"` would have recorded, if no request had a session or a solution."""
        self._report(self._now + REPORT_SECONDS)
        return [each.to_json() for each in self._attacks.finish([], int(self._reported_at * SECOND))]

    def _detect(self, site: Site, time: float) -> None:
        now = self._now = max(time, self._now) if time > self._now - LATE_SECONDS else time
        if abs(now - self._reported_at) >= REPORT_SECONDS:
            self._report(now)
        load = self._floods.load_of(site.names[0])
        load.count(self._http.flood_threshold(site), self._http.challenge.auto_hold, now)
        load.count_stopped(CHALLENGED, self._enforced)

    def _report(self, now: float) -> None:
        self._reported_at = now
        self._attacks.tick(self._floods.reports(now), int(now * SECOND))


def _rate(name: str, steps: Counter[int]) -> SiteRate:
    ordinary = _ordinary_peak(steps) / BURST_SECONDS
    unit = 10 ** max(1, len(str(int(2 * ordinary))) - 2)
    suggestion = max(LOWEST_THRESHOLD, unit * math.ceil(2 * ordinary / unit))
    peak = max(steps.values()) / BURST_SECONDS
    return SiteRate(name, steps.total(), math.ceil(peak), math.ceil(ordinary), suggestion)


def _ordinary_peak(steps: Counter[int]) -> int:
    order = sorted(steps)
    usual = float(max(steps[step] for step in order[:2]))  # the first may be only a part of a step
    runs: list[list[int]] = []
    for step in order:
        if steps[step] <= max(JUMP * usual, LOWEST_THRESHOLD * BURST_SECONDS):
            usual += (steps[step] - usual) / MEMORY_STEPS
        elif runs and runs[-1][-1] == step - 1:
            runs[-1].append(step)
        else:
            runs.append([step])
    floods = [run for run in runs if sum(steps[step] for step in run) >= SMALLEST_FLOOD]
    # A flood also fills a part of the step before it, and of the one after.
    flooded = {step for run in floods for step in range(run[0] - 1, run[-1] + 2)}
    return max((steps[step] for step in order if step not in flooded), default=0)
