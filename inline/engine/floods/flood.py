"""One target whose unsolicited traffic is over a threshold. That says where to look, and proves nothing.

Each review sorts the last second's samples into kinds of traffic, and `conduct` gives each its row. The
target is under attack while the traffic that those rows act on is itself over the threshold, or while `harm`
blames some of the rest. Until then nothing is filtered or recorded, and what passes in doubt gets a notice.
"""

from typing import Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.events import Event, Saved
from inline.engine.floods import vectors
from inline.engine.floods.conduct import HARMFUL, LIGHT, Conduct, Treatment, row_for
from inline.engine.floods.filters import LEASE_SECONDS, LEAST_DOUBTFUL, Filters
from inline.engine.floods.harm import SAME_TIME, Harm
from inline.engine.floods.matcher import Prefix
from inline.engine.floods.policy import CAPACITY_KEY, Policy
from inline.engine.floods.rates import USUAL_SECONDS, Load, Trend, load_of
from inline.engine.floods.record import UNDEFENDED, FloodRecord
from inline.engine.floods.sampling import ABSENT, ANSWER, Sample, onset
from inline.engine.floods.senders import Senders
from inline.engine.floods.services import Services
from inline.engine.floods.targets import target_of
from inline.engine.floods.traffic import LIGHT_SERVICES, Traffic, sort
from inline.engine.guard import Context
from inline.engine.outcome import ACCEPTED, Outcome
from inline.rules.values import IPNetwork, network_text
from inline.units import MILLISECOND, SECOND
from inline.wire.address import same
from inline.wire.packet import UDP

SAVED_FLOOD: Final = "flood"  # the key is the address's halves, and the prefix length
WINDOW: Final = SECOND
CALM_REVIEWS: Final = SECOND // 5  # apart, unless there is a hurry
ONSET_ERROR: Final = SECOND // 10
NOTICES_APART: Final = 60 * SECOND
HEAVY: Final = 0.5  # of the threshold
SEEN_WITHIN: Final = SECOND // 4  # if heavy traffic reaches the host, the sample shows that so soon
CROWD_GETS_IN: Final = 3 * SECOND // 2
RISE: Final = 1.2  # times the peak before it
PEAK_DECAY: Final = 0.9  # at each review, towards a load that has fallen
FIRST_SECONDS: Final = 3 * SECOND  # after a start, until the usual rates have been learned
THOUSANDTHS: Final = 1000

Judged = list[tuple[Traffic, Conduct]]


class Learned(NamedTuple):
    """What the guard knows, for all of its floods."""

    services: Services
    senders: Senders


@final
class Flood:
    def __init__(self, target: Prefix, usual: Trend, learned: Learned, context: Context, now: i64) -> None:
        """`usual` counts the new flows to the target's ports that are no service."""
        self.target = target
        self.usual = usual
        self.filters = Filters(target, context.leases)
        self.record = FloodRecord(target, context)
        self.began: i64 = now  # the latest surge; senders from before it are known
        self.started_at: i64 = LONG_AGO  # when Inline did, if it knew nothing then
        self.is_mute = True  # it has sent nothing through this gateway
        self.is_reached = False  # the gateway's firewall has let something through to it
        self.attack = Load()  # the traffic that is acted on
        self.passing = Load()  # and the rest, with what is only limited because it does harm
        self._services, self._senders = learned
        self._journal = context.journal
        self._harm = Harm(target, self._services)
        self._window: list[Sample] = []
        self._public: IPNetwork | None = None
        self._peak = 0.0
        self._wanted_places: set[int] = set()
        self._spared_for: i64 = LONG_AGO  # the cutoff of harm, when the spared were last listed
        self._resumed_at: i64 = LONG_AGO
        self._opened_at = now
        self._heavy_at = now
        self._rose_at = now
        self._reviewed_at: i64 = LONG_AGO
        self._noticed_at: i64 = LONG_AGO
        self._spared_at: i64 = LONG_AGO
        self._saved_at: i64 = LONG_AGO

    def is_attacked(self, now: i64) -> bool:
        return self.record.is_open() or now - self._resumed_at < FIRST_SECONDS

    def is_limited_for_links(self) -> bool:
        return self._harm.for_links < 1

    def is_over(self, policy: Policy, now: i64) -> bool:
        if self.record.is_open():
            return not self.record.alarm.is_held(policy.hold, now)
        return now - self._heavy_at > FIRST_SECONDS

    def add(self, sample: Sample) -> None:
        self._window.append(sample)
        sample.is_watched = True
        if sample.role == ANSWER:
            self.is_mute = False
        elif self._public is None and not same(sample.public, sample.destination):
            self._public = target_of(sample.public, self.target.length).network

    def count(self, packet: Sample, outcome: Outcome) -> None:
        place = int(self._services.key(packet.destination, packet.protocol, packet.port))
        if self.record.is_open() and (outcome is not ACCEPTED or place not in self._wanted_places):
            self.record.count(packet, outcome)

    def release(self, part: Prefix) -> None:
        """Leave a part of the target to a flood of its own."""
        self._window = [each for each in self._window if not part.holds(each.destination)]

    def absorb(self, part: "Flood", now: i64) -> None:
        """Take over a flood that turns out to be a part of this one. Its filters stay in force."""
        self._window = sorted(self._window + part._window, key=lambda each: each.at)
        self.began, self.is_mute = min(self.began, part.began), self.is_mute and part.is_mute
        self.filters.active += part.filters.active
        self._resumed_at, self._reviewed_at, part.filters.active = now, LONG_AGO, []
        part.end(f"it is a part of a flood at {self.target.network}", now)

    def resume(self, saved: Saved, now: i64) -> None:
        """The filters are chosen again within a second, well within the old ones' leases."""
        self._resumed_at = now
        if saved.values:  # a flood that 0.2.0 saved has none
            began, cutoff, share = saved.values
            self.began = min(began, now)
            self._harm.resume(cutoff, share / THOUSANDTHS, saved.text, now)

    def review(self, policy: Policy, room: i64, excess: float, now: i64) -> float:
        """`room` is how many filters this flood may have.

        `excess` is the bytes a second that the links have no room for. Returns what this flood leaves of it.
        """
        # What may be honest must get through as soon as the host answers it.
        is_urgent = now - self._rose_at <= WINDOW or any(each.filter.limit for each in self.filters.active)
        if not is_urgent and now - self._reviewed_at < CALM_REVIEWS - 10 * MILLISECOND:
            return excess
        self._reviewed_at = now
        self._window = [each for each in self._window if now - each.at < WINDOW]
        self._follow_surges(policy, now)
        judged = self._judge(policy, now)
        self.passing = _load_in([each for each in judged if not each[1].is_attack()])
        excess = self._weigh_harm(judged, policy, excess, now)
        judged = [part for traffic, row in judged for part in self._split_off_blamed(traffic, row)]
        attack = [each for each in judged if each[1].is_attack()]
        self.attack = _load_in(attack)
        is_busy = self._sound_alarm(policy, now)
        if is_busy or self.record.is_open():
            self._defend(judged, is_busy, policy, room, now)
            self._report(attack, is_busy, policy, now)
        self._tell_of_passing(judged, policy, now)
        return excess

    def end(self, detail: str, now: i64) -> None:
        if self._saved_at != LONG_AGO:
            self._journal.save(Saved(SAVED_FLOOD, self._key(), 0))
        self.filters.lift_all(now)
        self.record.end(detail, now)

    def _follow_surges(self, policy: Policy, now: i64) -> None:
        unsolicited = [each for each in self._window if each.role != ANSWER]
        load = load_of(unsolicited)
        level = policy.level(load, self.target)
        if level >= HEAVY:
            self._heavy_at = now
        self._peak = max(PEAK_DECAY * self._peak, min(self._peak, level))
        if level * load.certainty() > RISE * self._peak:
            if not self.is_attacked(now) and (self._peak == 0 or now - self._rose_at > WINDOW):
                self.began = onset(unsolicited, load.packets, now)
            self._rose_at = now
        if now - self._rose_at <= WINDOW:  # until the window is full of it
            self._peak = max(self._peak, level)

    def _judge(self, policy: Policy, now: i64) -> Judged:
        least = LEAST_DOUBTFUL * policy.harmless_rate(self.target.is_network)
        judged = []
        for traffic in sort(self._window, self._known_before(), least, self._services, now):
            self._describe(traffic, policy, now)
            judged.append((traffic, row_for(traffic)))
        # A reflection must not lower the bar for honest traffic beside it.
        if policy.level(_load_in([each for each in judged if each[1].is_doubtful()]), self.target) < HEAVY:
            return [(traffic, LIGHT if row.is_doubtful() else row) for traffic, row in judged]
        return judged

    def _describe(self, traffic: Traffic, policy: Policy, now: i64) -> None:
        service = traffic.service
        trend = self.usual if service is None else service.opened
        traffic.usual, traffic.is_old = trend.usual(now), trend.since <= self._usual_until(now)
        traffic.is_heavy = policy.level(traffic.load, self.target) >= HEAVY
        traffic.limit = self._limit_on(traffic)
        traffic.was_there_first = self._known_before() - self.started_at < ONSET_ERROR and (
            now - self.started_at < FIRST_SECONDS
        )
        traffic.is_newly_defended = now - self.began < CROWD_GETS_IN and _is_defended(
            traffic.samples[0], policy
        )
        traffic.host_is_mute = self.is_mute
        traffic.host_is_reached = self.is_reached or now - self._opened_at < SEEN_WITHIN
        if service is not None:
            # Only of much traffic is it sure that some would have been seen to pass.
            traffic.is_shut_out = traffic.is_heavy and service.is_shut_out(now)
            if service.protocol == UDP and service.port in policy.dns_ports and not traffic.is_queries():
                traffic.usual = 0.0  # since that is of its queries
        elif traffic.kind.place == LIGHT_SERVICES and traffic.is_heavy:
            alike = [
                each
                for each in self._services.within(self.target, now)
                if each.protocol == traffic.kind.protocol
            ]
            traffic.usual, traffic.is_old = sum([each.opened.usual(now) for each in alike], 0.0), False

    def _usual_until(self, now: i64) -> i64:
        """Whatever was there at the start, or has long been, is usual."""
        return max(self.started_at + SAME_TIME, min(now, self._harm.cutoff) - USUAL_SECONDS * SECOND)

    def _limit_on(self, traffic: Traffic) -> int:
        """Of a filter that the traffic has lately met for want of answers; 0 if there is none."""
        met = None if traffic.kind.is_known else self.filters.meeting(traffic.samples[-1])
        return met.filter.limit if met is not None and met.row.is_doubtful() else 0

    def _weigh_harm(self, judged: Judged, policy: Policy, excess: float, now: i64) -> float:
        usual_until = self._usual_until(now)
        doubtful = [traffic for traffic, row in judged if row.treatment is Treatment.PASS_UNTIL_HARM]
        suspects = [each for traffic in doubtful for each in traffic.samples if each.surged_at > usual_until]
        if policy.level(load_of(suspects), self.target) < LEAST_DOUBTFUL:
            if now - self._resumed_at < WINDOW:
                return excess
            suspects = []
        excess = self._harm.spare_links(suspects, excess, self._known_before())
        self._harm.spare_services(suspects, self._known_before(), self._rose_at, policy, now)
        self._harm.settle(usual_until)
        return excess

    def _split_off_blamed(self, traffic: Traffic, row: Conduct) -> Judged:
        if row.treatment is not Treatment.PASS_UNTIL_HARM or self._harm.share() >= 1:
            return [(traffic, row)]
        blamed = traffic.part([each for each in traffic.samples if self._harm.blames(each)])
        rest = traffic.part([each for each in traffic.samples if not self._harm.blames(each)])
        return [each for each in ((rest, row), (blamed, HARMFUL)) if each[0].samples]

    def _sound_alarm(self, policy: Policy, now: i64) -> bool:
        level = policy.level(self.attack, self.target)
        if self._harm.share() < 1 and level > 0:
            level = 1.0
        elif not self.record.is_open():
            level *= self.attack.certainty()
        return self.record.alarm.measure(int(level * THOUSANDTHS), THOUSANDTHS, now)

    def _defend(self, judged: Judged, is_busy: bool, policy: Policy, room: i64, now: i64) -> None:
        filters = self.filters
        for traffic, row in judged:
            for sample in traffic.regulars() if row.treatment is Treatment.DROP_FIRST_PACKETS else []:
                self._senders.count_as_known(sample, self._known_before())
        if now - self._spared_at >= SECOND // 2 or self._spared_for != self._harm.cutoff:
            self._spare(judged, now)
        for (traffic, row), uncovered in zip(judged, filters.review(judged, policy, now), strict=True):
            if is_busy:  # during the hold, what comes is honest traffic
                filters.cover(uncovered, traffic, row, policy, now)
        filters.fit(room, policy, now)
        filters.limit_to(self._harm.share(), min(1.0, max(0.1, (now - self.began) / SECOND)), policy, now)
        filters.lease(None if self.target.is_network else self._public, now)
        self._wanted_places = {traffic.kind.place for traffic, row in judged if not row.is_attack()}
        self._wanted_places -= {traffic.kind.place for traffic, row in judged if row.is_attack()}
        if is_busy and now - self._saved_at >= SECOND:
            self._saved_at, harm = now, self._harm
            values = int(self.began), int(harm.cutoff), round(THOUSANDTHS * harm.for_services)
            self._journal.save(Saved(SAVED_FLOOD, self._key(), LEASE_SECONDS, values, harm.cause))

    def _spare(self, judged: Judged, now: i64) -> None:
        self._spared_at, self._spared_for = now, self._harm.cutoff
        senders = self._senders.before(self._known_before(), self.target)
        services = self._services.within(self.target, now)
        services += [
            traffic.service for traffic, _ in judged if traffic.service and not traffic.samples[0].is_reply
        ]
        self.filters.spare(
            [each for each in senders if each.surged_at < self._harm.cutoff],
            {int(self._services.key(each.address, each.protocol, each.port)): each for each in services},
        )

    def _report(self, attack: Judged, is_busy: bool, policy: Policy, now: i64) -> None:
        record, detail, about_syns = self.record, "", ""
        # A flood's last second, which is only partly in the window, must not rewrite its story.
        if is_busy and (self._harm.cause or policy.level(self.attack, self.target) >= 1):
            record.name(attack, self.attack, policy, now)
            threshold = policy.threshold_text(self.attack, self.target.is_network)
            detail = self._harm.cause or f"unsolicited traffic is over {threshold}"
            detail += record.outcome_text(self.filters, policy, now)
            syns = [each for traffic, _ in attack for each in traffic.samples if each.is_syn()]
            if 2 * len([each for each in syns if _is_defended(each, policy)]) < len(syns):
                about_syns = UNDEFENDED
        record.describe(detail, about_syns, self.filters, self._public, now)
        for traffic, row in attack:
            record.count_samples(traffic, row, self.filters, policy)
        record.filtered.settle(now)

    def _tell_of_passing(self, judged: Judged, policy: Policy, now: i64) -> None:
        """Show each heavy service's state, and say once for each surge what passes in doubt."""
        for traffic, row in reversed(judged):
            is_in_force = self.record.is_open() or not row.is_attack()
            is_heavy = policy.level(traffic.load, self.target) >= LEAST_DOUBTFUL
            if traffic.service is not None and row.state and is_in_force and is_heavy:
                traffic.service.show_as(row.state, now)
        doubtful = [each for each in judged if each[1].why and not each[1].is_attack()]
        # Whether those SYNs pass is for the TCP guard to say.
        doubtful = [each for each in doubtful if not _is_defended(each[0].samples[0], policy)]
        load = _load_in(doubtful)
        is_due = self._noticed_at + NOTICES_APART < self.began and now - self.began >= 2 * WINDOW
        if is_due and policy.is_over(load, self.target.is_network):
            self._noticed_at, (traffic, row) = now, doubtful[0]
            to, service = network_text(self.target.network), traffic.service
            port = "" if service is None or service.port == ABSENT else f" --port {service.port}"
            protocol = vectors.protocol_word(traffic.kind.protocol)
            detail = (
                f"{load.packets:,.0f} unsolicited packets a second pass, because {row.why}."
                f" To stop them: inline filters add --to {to} --protocol {protocol}{port} --limit N."
                f" To have them limited before they fill a link, set {CAPACITY_KEY}"
            )
            self._journal.record(Event(now, "notice", "unfiltered_traffic", to, detail))

    def _known_before(self) -> i64:
        return self.began - ONSET_ERROR

    def _key(self) -> tuple[int, ...]:
        high, low = self.target.address
        return int(high), int(low), int(self.target.length)


def _is_defended(sample: Sample, policy: Policy) -> bool:
    return sample.is_syn() and policy.defends_port(sample.port)


def _load_in(judged: Judged) -> Load:
    load = Load()
    for traffic, _ in judged:
        load.include(traffic.load)
    return load
