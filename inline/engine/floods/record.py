"""What is said of one flood: its vectors, its counts, and what was or was not done about it."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import FOREVER, LONG_AGO, Alarm
from inline.engine.attack_counter import AttackCounter
from inline.engine.floods import vectors
from inline.engine.floods.conduct import Conduct
from inline.engine.floods.filters import Filters
from inline.engine.floods.matcher import Prefix
from inline.engine.floods.policy import Policy
from inline.engine.floods.rates import Load
from inline.engine.floods.record_drops import FilteredPart, note_reported
from inline.engine.floods.sampling import Sample
from inline.engine.floods.traffic import Traffic
from inline.engine.guard import Context
from inline.engine.leases import Count
from inline.engine.outcome import ACCEPTED, Outcome
from inline.rules.values import IPNetwork, network_text
from inline.units import SECOND
from inline.wire.address import full_length
from inline.wire.hashing import mix_address

MAX_VECTORS: Final = 8
MAJOR_VECTOR: Final = 0.1  # of the flood and of the threshold; a smaller one is counted with the first
PATIENCE: Final = 2 * SECOND  # before a flood that still passes is said to be unstopped
MOSTLY_DROPPED: Final = 0.5
UNDEFENDED: Final = '; NOT STOPPED, because [tcp] does not defend these ports: set tcp.ports = "all"'


@final
class FloodRecord:
    def __init__(self, target: Prefix, context: Context) -> None:
        """Under `counts_every_packet`, `count` will be told of each from the moment of detection."""
        self.alarm = Alarm()
        self.filtered = FilteredPart()
        self._target = target
        self._name = network_text(target.network)
        self._journal = context.journal
        self._seed = mix_address(context.seed, target.address)
        self._counters: dict[str, AttackCounter] = {}
        self._is_exact = context.counts_every_packet
        self._sampled_until: i64 = FOREVER
        self._stopped_at: i64 = LONG_AGO  # when less than the threshold was last passing

    def is_open(self) -> bool:
        return self.alarm.counter is not None

    def name(self, attack: list[tuple[Traffic, Conduct]], whole: Load, policy: Policy, now: i64) -> None:
        """Start to count the major vectors that are new."""
        loads: dict[tuple[str, int], Load] = {}
        for traffic, _ in attack:
            loads.setdefault((traffic.name(), traffic.kind.protocol), Load()).include(traffic.load)
        least = MAJOR_VECTOR * max(1.0, policy.level(whole, self._target))
        ranked = sorted(loads, key=lambda each: policy.level(loads[each], self._target), reverse=True)
        major = [
            each
            for each in ranked
            if policy.level(loads[each], self._target) * loads[each].certainty() >= least
        ]
        if not major and not self._counters:
            major = [(vectors.MIXED_FLOOD, ranked[0][1])] if len(ranked) > MAX_VECTORS else ranked[:1]
        for vector, protocol in major:
            if vector not in self._counters and len(self._counters) < MAX_VECTORS:
                word = vectors.protocol_word(protocol)
                floor = policy.trickle(self._target.is_network)
                counter = AttackCounter(vectors.kind_of(vector), self._name, word, floor, sees_all=True)
                counter.vector, self._counters[vector] = vector, counter

    def describe(
        self, detail: str, about_syns: str, filters: Filters, public: IPNetwork | None, now: i64
    ) -> None:
        """An empty `detail` leaves the last one."""
        in_force = [each.filter.to_json() for each in filters.in_force()]
        for counter in self._counters.values():
            counter.filters = in_force
            counter.public_address = "" if public is None else network_text(public)
            if detail:
                counter.detail = detail + (about_syns if counter.vector == vectors.SYN_FLOOD else "")
            if not self.is_open():
                self._sampled_until, self._stopped_at = now if self._is_exact else FOREVER, now
                self.alarm.start(counter, counter.detail, self._journal, now)
            self._journal.start_attack(counter, counter.detail, now)

    def outcome_text(self, filters: Filters, policy: Policy, now: i64) -> str:
        if not self.is_open() or policy.level(filters.uncovered, self._target) < 1:
            self._stopped_at = now
        if now - self._stopped_at >= PATIENCE:
            return f"; NOT STOPPED, because {filters.why_uncovered}"
        limited = [each for each in filters.in_force() if each.filter.limit > 0]
        if not limited:
            return ""
        limit = sum([each.passing() for each in limited])
        return f"; {limited[0].row.why}, so {limit:,} packets a second still pass"

    def count(self, packet: Sample, outcome: Outcome) -> None:
        vector = vectors.vector_of(packet)
        if self._is_exact and (outcome is not ACCEPTED or vector in self._counters or packet.is_fragment):
            self._counter_for(vector).count(packet.length, outcome, packet.at)

    def count_samples(self, traffic: Traffic, row: Conduct, filters: Filters, policy: Policy) -> None:
        fresh = [each for each in traffic.samples if not each.is_counted]
        counter = self._counter_for(traffic.name() if fresh else "")
        for sample in fresh:
            sample.is_counted = True
            counter.note_sender(sample.source, sample.packets)
            if sample.at > self._sampled_until:
                continue
            met = filters.meeting(sample, row.treatment)
            if met is None or sample.at <= met.since or met.is_lifted:
                counter.add(sample.packets, sample.size, sample.at, sample.at)
                continue
            share = met.dropped_share(sample, traffic.seconds())
            if policy.only_reports:
                note_reported(sample, share, counter, policy, self._journal)
            else:
                self.filtered.add(sample, counter, 1 - share)
            if share >= MOSTLY_DROPPED:
                self._note_loss(sample, policy)

    def charge(self, count: Count, filters: Filters) -> None:
        is_ours = any(each.filter.match == count.lease.match for each in filters.active)
        if not self._is_exact and (is_ours or count.lease.origin != "automatic"):
            self.filtered.charge(count)

    def _note_loss(self, sample: Sample, policy: Policy) -> None:
        """For `why`. Only the packet that was sampled is sure to be that sender's."""
        source, history = sample.source, self._journal.history
        key = mix_address(self._seed, source)
        history.note(key, source, full_length(source), policy.outcome, self._name, 0, 0, sample.at)

    def end(self, detail: str, now: i64) -> None:
        self.filtered.settle(now, is_last=True)
        for counter in self._counters.values():
            counter.filters = []
            self._journal.end_attack(counter, detail, now)
        self.alarm.end(detail, self._journal, now)

    def _counter_for(self, vector: str) -> AttackCounter:
        return self._counters.get(vector) or next(iter(self._counters.values()))
