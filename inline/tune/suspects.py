"""Telling an attack from a busy hour.

Ordinary clients form a smooth tail: the heaviest is not far above the next, and one second is much like
another. An attack stands apart, in time or among its peers, and is large in absolute terms too.
"""

from collections.abc import Container
from itertools import pairwise
from typing import NamedTuple

from inline.attacks import record
from inline.tune.limits import HOST_PACKETS, UNANSWERED, UNFINISHED, Limit
from inline.tune.peaks import LEADERS, Peaks
from inline.tune.survey import Survey
from inline.wire.address import Address, ip_of

ABOVE_USUAL = 8  # times the rate of a usual second
ABOVE_PEERS = 10  # times the peak of the next prefix
BLATANT = 5  # times the least suspicious rate: what it takes when there is no calm to compare with
LASTING = 5  # seconds at the threshold, or fewer that add up to as much
BUSIEST_STUBS = 20  # times the least suspicious rate, for one prefix of a resolver's clients
CROWD = 10  # prefixes: with fewer, one of them carrying nearly everything is no surprise
OVERWHELMING = 0.85  # of all responses or connections; even a root server's NXDOMAINs stay below this
# Over a longer capture the quiet hours would make the busy ones look odd, so "usual" is set higher.
SHORT_SECONDS = 3600
USUAL_SHARE = {"short": 0.5, "long": 0.9}
MARGIN_SECONDS = 2  # for the edges of an attack, which are below the threshold


class Suspect(NamedTuple):
    """One prefix's part in an attack, a flood from everywhere, or a flood at one target."""

    limit: Limit  # the rate that gave it away
    who: Address
    subject: bytes  # a domain name, a TCP port in two bytes, or `survey.SYNS`
    first: int  # whole seconds
    last: int
    peak: int

    @property
    def is_spread(self) -> bool:
        return self.limit.scope == "everyone"

    def is_in(self, attack: record.Attack) -> bool:
        """For a flood at a target, which may be a network around the attack's."""
        network, who = attack.network, ip_of(self.who)
        if network is None or self.last < attack.started or attack.last_seen < self.first:
            return False
        return who in network or (self.limit is not HOST_PACKETS and who.version == network.version)


class SuspectedAttack(NamedTuple):
    """Suspects of one kind at one time, the heaviest first."""

    suspects: list[Suspect]
    first: int
    last: int


def threshold(peaks: Peaks, survey: Survey) -> int:
    """The rate from which this traffic looks like an attack, or 0 if none of it does."""
    limit, peak = peaks.place.limit, peaks.peak()
    if not 0 < limit.suspicious <= peak:
        return 0
    usual = peaks.usual(survey.seconds, USUAL_SHARE["short" if survey.seconds < SHORT_SECONDS else "long"])
    if peak >= ABOVE_USUAL * usual:
        return max(limit.suspicious, ABOVE_USUAL * usual)
    if limit.scope in ("everyone", "target"):
        return limit.suspicious if _share(peaks, survey) >= OVERWHELMING else 0
    return _gap(peaks)


def _share(peaks: Peaks, survey: Survey) -> float:
    if peaks.place.limit is UNFINISHED:
        return 1 - survey.finished / survey.connections
    if peaks.place.limit is UNANSWERED:
        # With no response at all, only one direction was captured.
        return 1 - survey.responses / survey.queries if survey.responses else 0
    return peaks.readings / max(
        1, survey.inbound if peaks.place.limit.scope == "target" else survey.responses
    )


def _gap(peaks: Peaks) -> int:
    """For an attack that lasts for most of the capture: a cliff between some prefixes and the rest."""
    limit, rates = peaks.place.limit, [int(peak.rate) for peak in peaks.leaders()]
    if len(rates) < LEADERS:
        rates.append(0)
    for rank, (above, below) in enumerate(pairwise(rates), start=1):
        if above < BLATANT * limit.suspicious or (limit.scope == "prefix" and len(rates) - rank <= CROWD):
            break
        if above >= ABOVE_PEERS * below:
            return above // BLATANT
    return 0


def is_busy_stub(suspect: Suspect, stubs: Container[Address]) -> bool:
    """Programs repeat a question to their resolver at rates that would be an attack elsewhere."""
    is_plausible = suspect.peak <= BUSIEST_STUBS * suspect.limit.suspicious
    return suspect.limit.table == "dns" and suspect.who in stubs and is_plausible


def arm(peaks: Peaks, level: int) -> None:
    peaks.threshold = level
    peaks.least_volume = LASTING * max(level, 2 * peaks.place.limit.suspicious)


def suspects_in(survey: Survey) -> list[Suspect]:
    """From a survey whose thresholds were set."""
    found = [
        Suspect(
            peaks.place.limit,
            run.peak.who,
            run.peak.subject,
            run.first - MARGIN_SECONDS,
            run.last + MARGIN_SECONDS,
            run.peak.rate,
        )
        for peaks in survey.rates
        for run in peaks.runs()
    ]
    return _distinct(found)


def _distinct(found: list[Suspect]) -> list[Suspect]:
    """One flood raises several rates. The first tells most; the rest are read again without its traffic."""
    kept: list[Suspect] = []
    by_client: dict[Address, list[Suspect]] = {}
    for suspect in found:
        is_general = suspect.is_spread or suspect.limit.scope == "target"
        rivals = kept if is_general else by_client.setdefault(suspect.who, [])
        if not any(_explains(rival, suspect) for rival in rivals):
            kept.append(suspect)
            by_client.setdefault(suspect.who, []).append(suspect)
    return kept


def _explains(one: Suspect, other: Suspect) -> bool:
    overlap = one.first <= other.last and other.first <= one.last
    return overlap and other.limit.table in (one.limit.table, "floods") and one.limit is not other.limit


def attacks_of(suspects: list[Suspect]) -> list[SuspectedAttack]:
    groups: list[list[Suspect]] = []
    end = 0
    for suspect in sorted(suspects, key=lambda each: (each.limit.key, each.first)):
        if not groups or groups[-1][0].limit is not suspect.limit or suspect.first > end:
            groups.append([])
            end = 0
        groups[-1].append(suspect)
        end = max(end, suspect.last)
    attacks = [
        SuspectedAttack(
            sorted(group, key=lambda each: -each.peak),
            group[0].first + MARGIN_SECONDS,
            max(each.last for each in group) - MARGIN_SECONDS,
        )
        for group in groups
    ]
    return sorted(attacks, key=lambda attack: attack.first)
