"""One flood under way: its latest samples, its filters, and its counts.

Filters are only ever added. At each review, the chooser gets the last second's samples that no filter covers,
so a flood that changes its vector, or whose tail the first sample missed, gets one more. A filter that has
had nothing to do for the hold goes. Each is leased from the kernel for a few seconds at a time.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.attack_counter import AttackCounter
from inline.engine.events import SYN_FLOOD_TOPIC, PeerUpdate, Saved
from inline.engine.floods import vectors
from inline.engine.floods.chooser import ENOUGH_SAMPLES, STEADY_SENDER, Evidence, choose
from inline.engine.floods.filter import Filter
from inline.engine.floods.matcher import Matcher, Prefix
from inline.engine.floods.policy import FLOOD_FILTER, Policy
from inline.engine.floods.rates import Rate
from inline.engine.floods.sampling import Sample, packets_in
from inline.engine.floods.targets import target_of
from inline.engine.guard import Context
from inline.engine.leases import Action, filter_lease
from inline.engine.outcome import Outcome
from inline.rules.values import IPNetwork, network_text
from inline.units import MILLISECOND, SECOND
from inline.wire.address import full_length, same

SAVED_FLOOD: Final = "flood"  # the key is the address's halves, and the prefix length
MAX_FILTERS: Final = 16
MAX_VECTORS: Final = 8
LEASE_SECONDS: Final = 6
WINDOW: Final = SECOND
MAJOR_VECTOR: Final = 0.1  # a smaller share of the samples is counted with the largest vector
PATIENCE: Final = 2 * SECOND  # before a flood that still passes is said to be unstopped


@final
class ActiveFilter:
    def __init__(self, filter: Filter, now: i64) -> None:
        self.filter = filter
        self.matcher = Matcher(filter.match)
        self.since = now
        self.used_at = now
        self.rate = Rate()


@final
class Flood:
    def __init__(self, target: Prefix, context: Context, now: i64) -> None:
        self.target = target
        self.is_network = target.length < full_length(target.address)
        self.rate = Rate()
        self.filters: list[ActiveFilter] = []
        self.usual: list[Sample] = []
        self.usual_seconds = 1.0
        self.is_one_way = False
        self._public: IPNetwork | None = None
        # A burst is found before its rate has had the second that it needs to rise.
        self.busy_until: i64 = now + SECOND
        self._journal = context.journal
        self._leases = context.leases
        self._is_exact = context.counts_every_packet
        self._found_at = now
        self._window: list[Sample] = []
        self._uncounted: list[Sample] = []
        self._counters: dict[str, AttackCounter] = {}
        self._stopped_at: i64 = LONG_AGO  # when less than the threshold was last passing
        self._dropped_at: i64 = (
            LONG_AGO  # when a sample was last of dropped packets, which the window then leaves out
        )
        self._announced_at: i64 = LONG_AGO
        self._saved_at: i64 = LONG_AGO

    def add(self, sample: Sample) -> None:
        self.rate.add(sample)
        if sample.is_dropped:
            self._dropped_at = sample.at
        else:
            self._window.append(sample)
        self._uncounted.append(sample)
        if self._public is None and not same(sample.public, sample.destination):
            self._public = target_of(sample.public, self.target.length).network

    def count(self, packet: Sample, outcome: Outcome) -> None:
        """From the moment of detection, these take the samples' place in the figures."""
        self._counter_for(packet).count(packet.length, outcome, packet.at)

    def absorb(self, part: "Flood", policy: Policy, now: i64) -> None:
        """Take over a flood that turns out to be a part of this one. Its filters stay in force."""
        self.rate.include(part.rate, now)
        self.filters += part.filters
        self._window = sorted(self._window + part._window, key=lambda each: each.at)
        self.usual += part.usual
        part.filters = []
        part.end(f"it is a part of a flood at {self.target.network}", policy, now)

    def review(self, policy: Policy, room: i64, now: i64) -> None:
        """`room` is how many more filters the gateway can take."""
        self.rate.advance(now)
        if policy.is_over(self.rate, self.is_network, 1.0):
            self.busy_until = max(self.busy_until, now)
        self._window = [each for each in self._window if now - each.at < WINDOW]
        if len(self._window) >= ENOUGH_SAMPLES or not self._counters:
            self._name_vectors(policy, now)
        self._count_samples(policy)
        for each in self.filters[:]:
            if now - each.used_at > policy.hold:
                self._remove(each)
        self._add_filters(policy, room, now)
        self._lease(now)
        self._save(now)
        self._describe(policy, now)

    def end(self, detail: str, policy: Policy, now: i64) -> None:
        self._count_samples(policy)
        self._journal.save(Saved(SAVED_FLOOD, self._key(), 0))
        for each in self.filters[:]:
            self._remove(each)
        for counter in self._counters.values():
            counter.filters = []
            self._journal.end_attack(counter, detail, now)

    def _name_vectors(self, policy: Policy, now: i64) -> None:
        dropped = [each for each in self._uncounted if each.is_dropped]
        samples = dropped if dropped and not self._counters else self._window or self._uncounted
        for vector, own in vectors.vectors_in(samples):
            is_new = vector not in self._counters and len(self._counters) < MAX_VECTORS
            is_due = vector == vectors.SYN_FLOOD and now - self._announced_at >= SECOND
            is_major = (
                (is_new or is_due) and samples is self._window and self._is_major(vector, own, policy, now)
            )
            if not self._counters or (is_major and is_new):
                self._start_counting(vector, own[0].protocol, policy, now)
            if is_major and is_due:
                self._announced_at = now
                self._journal.announce(PeerUpdate(SYN_FLOOD_TOPIC, self._key()))

    def _is_major(self, vector: str, own: list[Sample], policy: Policy, now: i64) -> bool:
        """A share is not enough: at a busy host, or as a flood ends, honest traffic has a large one."""
        if len(own) < MAJOR_VECTOR * len(self._window) or self.busy_until < now:
            return False
        threshold, rate = policy.harmless_rate(self.is_network), Rate()
        for sample in sorted(own, key=lambda each: each.at):
            rate.add(sample)
        whole = self.rate.packets if now - self._dropped_at < WINDOW else min(self.rate.packets, threshold)
        usual = packets_in([each for each in self.usual if vectors.vector_of(each) == vector])
        least = max(MAJOR_VECTOR * whole, min(2 * usual / self.usual_seconds, threshold))
        return rate.packets * rate.certainty() >= least

    def _start_counting(self, vector: str, protocol: int, policy: Policy, now: i64) -> None:
        name = network_text(self.target.network)
        counter = AttackCounter(vectors.kind_of(vector), name, vectors.protocol_word(protocol), sees_all=True)
        counter.vector = vector
        self._counters[vector] = counter
        self._describe(policy, now)
        self._journal.start_attack(counter, counter.detail, now)

    def _counter_for(self, sample: Sample) -> AttackCounter:
        return self._counters.get(vectors.vector_of(sample)) or next(iter(self._counters.values()))

    def _count_samples(self, policy: Policy) -> None:
        """Drops are estimated from the sample, as packets are, so that report-only can give them too."""
        samples, self._uncounted = self._uncounted, []
        for sample in samples if self._counters else []:
            active, dropped = self._filter_for(sample), 0
            if active is not None and sample.at >= active.since:
                active.rate.add(sample)
                dropped = round(float(sample.packets) * max(0, 1 - active.filter.limit / active.rate.packets))
                if dropped > 0 or active.filter.reason == STEADY_SENDER:
                    active.used_at = sample.at
            if not self._is_exact or sample.at <= self._found_at:
                counter = self._counter_for(sample)
                counter.add(sample.packets, sample.size, sample.at, sample.at)
                if dropped > 0:
                    counter.add_drops(
                        dropped, FLOOD_FILTER.name, not policy.only_reports, sample.at, sample.at
                    )

    def _filter_for(self, sample: Sample) -> ActiveFilter | None:
        for each in self.filters:
            if each.matcher.fits(sample):
                return each
        return None

    def _rate_of_a_sample(self, some: list[Sample], now: i64) -> float:
        """For some of the window. When a flood leaves the sample, the rest must not inherit its weight."""
        span = max(now - self._window[0].at, 20 * MILLISECOND)
        return min(_mean_weight(some), _mean_weight(self._window)) * SECOND / float(span)

    def _uncovered(self) -> list[Sample]:
        return [each for each in self._window if not each.is_syn() and self._filter_for(each) is None]

    def _add_filters(self, policy: Policy, room: i64, now: i64) -> None:
        uncovered = self._uncovered()
        # During the hold, what comes is honest traffic.
        if len(uncovered) < ENOUGH_SAMPLES or self.busy_until < now:
            return
        threshold = policy.harmless_rate(self.is_network)
        rate = self._rate_of_a_sample(uncovered, now)
        evidence = Evidence(self.target.network, rate, self.usual, self.usual_seconds, threshold)
        for filter in choose(uncovered, evidence):
            # Where replies are not seen, those who were there first cannot be told from newcomers.
            if (self.is_one_way and filter.limit > 0) or filter in [each.filter for each in self.filters]:
                continue
            if len(self.filters) >= MAX_FILTERS or room <= 0:
                idlest = min(self.filters, key=lambda each: each.used_at, default=None)
                if idlest is None or now - idlest.used_at < WINDOW:
                    return
                self._remove(idlest)
            room -= 1
            self.filters.append(ActiveFilter(filter, now))

    def _lease(self, now: i64) -> None:
        public = None if self.is_network else self._public
        # Of two filters with one match, the later has the better limit.
        for each in {each.filter.match: each.filter for each in self.filters}.values():
            self._leases.ask(filter_lease(each, LEASE_SECONDS, public), now)

    def _save(self, now: i64) -> None:
        if self.busy_until >= now and now - self._saved_at >= SECOND:
            self._saved_at = now
            self._journal.save(Saved(SAVED_FLOOD, self._key(), LEASE_SECONDS))

    def _key(self) -> tuple[int, ...]:
        high, low = self.target.address
        return int(high), int(low), int(self.target.length)

    def _remove(self, active: ActiveFilter) -> None:
        self.filters.remove(active)
        if active.filter.match not in [each.filter.match for each in self.filters]:
            self._leases.withdraw(Action.FILTER, active.filter.match)

    def _describe(self, policy: Policy, now: i64) -> None:
        filters = [each.filter.to_json() for each in self.filters]
        detail = self._detail(policy, now)
        for counter in self._counters.values():
            counter.filters = filters
            counter.public_address = "" if self._public is None else network_text(self._public)
            if self.busy_until >= now or not counter.detail:
                counter.detail = detail + (
                    self._about_syns(policy) if counter.vector == vectors.SYN_FLOOD else ""
                )

    def _detail(self, policy: Policy, now: i64) -> str:
        detail = f"unsolicited traffic is over {policy.threshold_text(self.rate, self.is_network)}"
        if not self._passes_too_much(policy, now) or self._stopped_at == LONG_AGO:
            self._stopped_at = now
        if now - self._stopped_at >= PATIENCE:
            cause = "replies do not cross this gateway" if self.is_one_way else "no filter fits it"
            return f"{detail}; NOT STOPPED, because {cause}"
        limit = sum([each.filter.limit for each in self.filters])
        if limit > 0:
            return f"{detail}; some of it looks like newcomers, so {limit:,} packets a second still pass"
        return detail

    def _passes_too_much(self, policy: Policy, now: i64) -> bool:
        uncovered, passing = self._uncovered(), Rate()
        if uncovered:
            passing.packets = len(uncovered) * self._rate_of_a_sample(uncovered, now)
            mean_size = sum([float(each.size) / float(each.packets) for each in uncovered]) / len(uncovered)
            passing.megabits = passing.packets * mean_size * 8e-6
        return policy.is_over(passing, self.is_network, 1.0)

    def _about_syns(self, policy: Policy) -> str:
        syns = [each for each in self._window if each.is_syn()]
        if 2 * len([each for each in syns if policy.defends_port(each.port)]) >= len(syns):
            return ""
        return '; NOT STOPPED, because [tcp] does not defend these ports: set tcp.ports = "all"'


def _mean_weight(samples: list[Sample]) -> float:
    return packets_in(samples) / len(samples)
