"""The last second of one UDP service: what it was sent, what reached it, and what it answered.

A service that answers less than it is asked need not be behind. It may ignore junk, limit a sender by itself,
or be taking an upload. But a full queue loses everybody's packets alike. So it is behind only if *witnesses*
go unanswered too: the senders from before the surge or, failing those, the first packets of light senders.
"""

import math
from collections import Counter
from typing import Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.floods.rates import load_of
from inline.engine.floods.sampling import ANSWER, FIRST, PASSED_FIRST, Sample, packets_in
from inline.engine.floods.services import Service
from inline.engine.floods.shares import heavy_senders, prefix_length
from inline.engine.floods.vectors import is_from_reflector
from inline.units import SECOND
from inline.wire.address import Address, is_ipv4, prefix_of

FEWEST_WITNESSES: Final = 6  # samples
# A second. Only a cut can tell junk from a flood of newcomers, and of fewer answers it would show nothing.
FEWEST_ANSWERS: Final = 100
DOMINANT: Final = 0.05  # of the requests; the service may be limiting such a sender
QUIET_SITE: Final = 10  # queries a second from one prefix
REGION_AT_MOST: Final = 0.1  # of the queries, from one /16 or /32
SUFFERS_UNDER: Final = 0.85  # of the usual share
MOSTLY: Final = 0.7
STREAMING: Final = 1.2  # answers to each request, which then say nothing of what is lost
RISEN: Final = 1.5  # times the usual rate
OPENING: Final = 4  # packets at most; a QUIC client with a post-quantum key share sends two
PAUSE: Final = SECOND // 5


class Share(NamedTuple):
    """Of some requests, that was answered."""

    value: float
    error: float  # one standard deviation

    def is_under(self, level: float) -> bool:
        return self.value + 2 * self.error < level


class Reading(NamedTuple):
    passed: float  # requests a second that reached the service
    share: Share  # of those, as a part of the usual share
    is_witnessed: bool  # as falling behind


@final
class Demand:
    def __init__(self, service: Service, is_tracked: bool) -> None:
        """If it `is_tracked`, conntrack tells a flow's first answer from the later ones."""
        self.service = service
        self.requests: list[Sample] = []
        self.passed: list[Sample] = []  # the filters; these are sampled only while it is watched
        self.answers: list[Sample] = []  # turned round
        self.first_answers: list[Sample] = []
        self._is_tracked = is_tracked

    def add_answer(self, sample: Sample) -> None:
        (self.first_answers if sample.role == ANSWER else self.answers).append(sample)

    def forget(self, before: i64) -> None:
        self.requests, self.passed = since(self.requests, before), since(self.passed, before)
        self.answers, self.first_answers = since(self.answers, before), since(self.first_answers, before)

    def seems_short(self, now: i64) -> bool:
        """By the ordinary sample, which is too thin to say more."""
        start = now - SECOND // 4
        return self._overall(since(self.requests, start), start, now).value < SUFFERS_UNDER

    def keeps_up(self, now: i64) -> bool:
        """By the close sample."""
        starts = now - SECOND, now - SECOND // 4
        return all(self._overall(since(self.passed, at), at, now).value > SUFFERS_UNDER for at in starts)

    def has_paused(self, start: i64, now: i64) -> bool:
        """A service that is dead, or stands still for a moment, shows nothing of its capacity."""
        times = [start, *[each.at for each in since(self.answers, start)], now]
        return any(times[at] - times[at - 1] > PAUSE for at in range(1, len(times)))

    def is_denying(self) -> bool:
        """Whether it is a name server under random names, which the DNS guard tells from real ones."""
        return 2 * packets_in([each for each in self.answers if each.is_denial]) > packets_in(self.answers)

    def read(self, known: set[Address], start: i64, now: i64) -> Reading:
        passed, seconds = since(self.passed, start), float(now - start) / SECOND
        overall = self._overall(passed, start, now)
        limited = self._maybe_limited(passed, seconds)
        witnessed = self._of_known(passed, {each for each in known if not _is_in(each, limited)}, start, now)
        is_fair = witnessed is not None or not self._is_filtered(now)
        if witnessed is None and self._works_harder(known, start, now):
            witnessed = self._of_newcomers(passed, limited, start, now)
        is_witnessed = is_fair and witnessed is not None and witnessed.is_under(SUFFERS_UNDER)
        if witnessed is not None and overall.is_under(MOSTLY * witnessed.value - 2 * witnessed.error):
            overall = witnessed  # much of the rest is ignored, and not lost
        return Reading(packets_in(passed) / seconds, overall, is_witnessed)

    def _is_filtered(self, now: i64) -> bool:
        """Real newcomers then come as retries, so the first packets that pass are no fair witnesses."""
        start = now - SECOND // 4
        return 2 * packets_in(since(self.passed, start)) < packets_in(since(self.requests, start))

    def _maybe_limited(self, passed: list[Sample], seconds: float) -> set[Address]:
        """The DNS guard may stop these prefixes' queries once they are sampled, so they are no witnesses."""
        if self._is_tracked:
            return set()
        sites: Counter[Address] = Counter()
        regions: Counter[Address] = Counter()
        for sample in passed:
            site, region = _prefixes(sample.source)
            sites[site] += 1
            regions[region] += sample.packets
        most = REGION_AT_MOST * regions.total()
        busy = {site for site, samples in sites.items() if samples > QUIET_SITE * seconds}
        return busy | {region for region, packets in regions.items() if packets > most}

    def _overall(self, asked: list[Sample], start: i64, now: i64) -> Share:
        """By flows if most requests are in their openings, since an answer may take any number of packets."""
        first = _first(asked)
        if self._is_tracked and OPENING * packets_in(first) > packets_in(asked):
            return self._share(first, since(self.first_answers, start), now)
        return self._share(asked, since(self.answers, start), now)

    def _of_known(self, passed: list[Sample], known: set[Address], start: i64, now: i64) -> Share | None:
        asked = [each for each in passed if each.source in known]
        usual = self.service.usual_load(now) * float(now - start) / SECOND
        calm = known - heavy_senders(asked, RISEN * usual + FEWEST_WITNESSES)
        asked = [each for each in asked if each.source in calm]
        answers = self.answers
        if self._is_tracked and len(_first(asked)) >= FEWEST_WITNESSES:
            asked, answers = _first(asked), self.first_answers
        if len(asked) < FEWEST_WITNESSES:
            return None
        share = self._share(asked, [each for each in since(answers, start) if each.source in calm], now)
        return share if share.value - 2 * share.error < STREAMING else None

    def _of_newcomers(
        self, passed: list[Sample], limited: set[Address], start: i64, now: i64
    ) -> Share | None:
        sent: Counter[Address] = Counter()
        for sample in passed:
            sent[sample.source] += sample.packets
        most = DOMINANT * sent.total()

        def of_light(samples: list[Sample]) -> list[Sample]:
            return [
                each for each in samples if sent[each.source] <= most and not _is_in(each.source, limited)
            ]

        asked = [each for each in of_light(_first(passed)) if not is_from_reflector(each)]
        answers = since(self.first_answers if self._is_tracked else self.answers, start)
        share = self._share(asked, of_light(answers), now)
        return share if len(asked) >= FEWEST_WITNESSES else None

    def _works_harder(self, known: set[Address], start: i64, now: i64) -> bool:
        """Junk brings no more answers, and none to strangers."""
        given = [each for each in since(self.answers, start) if not each.is_denial]
        answers = load_of(given)
        if RISEN * packets_in([each for each in given if each.source in known]) > answers.packets:
            return False
        seconds = float(now - start) / SECOND
        if answers.packets < FEWEST_ANSWERS * seconds:
            return False
        usual = self.service.answered.usual(now) * seconds
        return answers.packets * answers.certainty() > RISEN * usual + 3 * math.sqrt(usual)

    def _share(self, asked: list[Sample], answers: list[Sample], now: i64) -> Share:
        requests, replies = load_of(asked), load_of(answers)
        expected = requests.packets * self.service.usual_share(now)
        if expected <= 0:
            return Share(1.0, 1.0)
        value = replies.packets / expected
        by_chance = max(1.0, expected * value * (1 - value))
        variance = replies.variance + value * value * requests.variance + by_chance
        return Share(value, math.sqrt(variance) / expected)


def since(samples: list[Sample], start: i64) -> list[Sample]:
    return [each for each in samples if each.at >= start]


def _prefixes(address: Address) -> tuple[Address, Address]:
    return prefix_of(address, prefix_length(address)), prefix_of(address, 16 if is_ipv4(address) else 32)


def _is_in(address: Address, prefixes: set[Address]) -> bool:
    return len(prefixes) > 0 and not prefixes.isdisjoint(_prefixes(address))


def _first(samples: list[Sample]) -> list[Sample]:
    return [each for each in samples if each.role in (FIRST, PASSED_FIRST)]
