"""Who may pass. This is the whole path of a flood's SYN.

While its target is calm, a SYN passes `DIRECT`. Otherwise it takes the first way that is open to it:

| Way           | The SYN                                      | Bounded by                              |
|---------------|----------------------------------------------|-----------------------------------------|
| PROMPT_ANSWER | came again at once, after its answer         | the client's budget for answers         |
| LATE_ANSWER   | came again later, after its answer           | half of that budget                     |
| MOVED_ANSWER  | came again from another address              | a quota of the target's `room`          |
| BYSTANDER     | is for a host that a network's flood spares  | a quota, while that host is idle        |
| KNOWN_GOOD    | is from a client that has connected          | the client's budget, and a quota        |
| SECOND_TRY    | was dropped 0.75 to 6.5 s ago                | a quota; later tries have their own     |
| UNTRIED_PORT  | is a repeat, for a port that may yet be open | a moment for each port, every 6.5 s     |
| SPARE         | is a repeat, for a server that is coping     | the server's answers                    |
| PROBE         | is lucky                                     | the target's probes                     |

If none is, it is dropped. It is also challenged if it is a repeat or from a known-good client, since a flood
has taken the way that should have been theirs, and otherwise while `challenges_per_second` lasts. A repeat
that has ignored one challenge is likely forged, and gets another only at every second try.

An answer is a reset, so it ends the mapping of a NAT, which may give the next try another address. A
challenged SYN is therefore also remembered by its number and IP version alone. Whoever answered for it may
have forged that next try, so it cannot be charged to its own address.

A live host answers the challenges to SYNs that forge its address, and so could be made to spend its budget.
It resets those handshakes too, so a reset refunds a prompt answer. Late ones are not refunded, or a flood
that repeats itself could pass for ever; their half of the budget can be spent, but Linux does not need it.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.guard import Context
from inline.engine.outcome import ACCEPTED, Outcome, Reason
from inline.engine.table import ABSENT
from inline.engine.tcp import reasons
from inline.engine.tcp.caps import ConnectionRate, OpenConnections
from inline.engine.tcp.challenge import Challenger
from inline.engine.tcp.clients import Clients
from inline.engine.tcp.detector import Detector
from inline.engine.tcp.ipvs_defences import IpvsDefences
from inline.engine.tcp.policy import ALWAYS, OFF, Policy
from inline.engine.tcp.room import (
    BYSTANDER,
    DIRECT,
    KNOWN_GOOD,
    LATE_ANSWER,
    MOVED_ANSWER,
    NO_WAY,
    PROBE,
    PROMPT_ANSWER,
    SECOND_TRY,
    SPARE,
    UNTRIED_PORT,
    Room,
    way_of_try,
)
from inline.engine.tcp.segment import Segment
from inline.engine.tcp.sequence import after
from inline.engine.tcp.syn_cache import MAX_COUNT, DroppedSyn, SynCache, port_key, syn_key
from inline.engine.tcp.target import CALM, HOST, NETWORK, ROUND_TRIP, Target
from inline.units import SECOND
from inline.wire.address import full_length

SOONEST_REPEAT: Final = 3 * SECOND // 4
ANSWER_BUDGET: Final = 64
PATIENT_TRIES: Final = 3  # beyond these, each try counts as one more unfinished handshake
PATIENT_EARLY_REPEATS: Final = 7  # the same. Apple's stack makes up to five

EXPLANATIONS: Final = {
    PROMPT_ANSWER: "it has answered its challenge",
    LATE_ANSWER: "it has answered its challenge",
    MOVED_ANSWER: "it has answered its challenge, from another address",
    KNOWN_GOOD: "it is from a known-good client",
    BYSTANDER: "the flood in this network spares its host",
    UNTRIED_PORT: "it is a repeat, and nobody has tried its port lately",
    SPARE: "it is a repeat, and the server answers all that it is given",
    PROBE: "it is one of the few strangers who are let in to see whether they finish",
}


@final
class Admission:
    def __init__(
        self, context: Context, policy: Policy, detector: Detector, ipvs: IpvsDefences, held: OpenConnections
    ) -> None:
        self.syn_cache = SynCache(policy.syn_retry_table_size)
        self.clients = Clients(policy, context.journal)
        self.challenger = Challenger(context)
        self.connection_rate = ConnectionRate(context)
        self._syn = DroppedSyn()  # reused, as the segment is
        self._detector = detector
        self._ipvs = ipvs
        self._held = held
        self._journal = context.journal

    def apply(self, policy: Policy) -> None:
        self.clients.policy = policy

    def judge(
        self, segment: Segment, defender: Target | None, sequence: i64, now: i64
    ) -> tuple[Outcome, i64]:
        """The verdict on a SYN, and its way in."""
        policy, cap = segment.policy, segment.policy.max_open_per_client
        outcome = ACCEPTED
        if policy.connections_per_second > 0:
            outcome = self.connection_rate.judge(segment, now)
        if cap > 0 and outcome is ACCEPTED:
            outcome = self._held.judge(segment, self._journal, now)
        if outcome is not ACCEPTED:
            return outcome, NO_WAY
        # SYNs can be forged, so those that would overshoot the cap are only made to wait for the others.
        is_hasty = cap > 0 and self._held.could_overshoot(segment.cap_key(), cap, now)
        way: i64 = DIRECT
        # A SYN that is queued is bound for the server, so this also covers for a proxy that is not yet on.
        if is_hasty or policy.always_asks or (defender is not None and policy.defends):
            outcome, way = self._ask_for_proof(segment, defender, sequence, is_hasty, now)
            if outcome is not ACCEPTED:
                return outcome, NO_WAY
        if self._ipvs.rate > 0 and (
            policy.drop_packet == ALWAYS or not self._is_vouched_for(segment, way, now)
        ):
            return self._drop_one_in_n(segment, now), way
        return ACCEPTED, way

    def prefetch(self, segment: Segment, sequence: i64) -> None:
        self.syn_cache.prefetch(syn_key(segment.source_key, sequence))
        self.syn_cache.prefetch(syn_key(segment.family_key, sequence))

    def take_answer(self, segment: Segment, number: i64, now: i64) -> bool:
        """If a reset with this number answers a challenge, note that, and say so."""
        sequence = after(number, self.challenger.distance(segment.source_key))
        syn = self.recall(segment, sequence, now)
        if syn is None or not syn.is_challenged:
            return False
        syn.is_answered = True
        self._keep(segment, sequence, now)
        # A firewall that randomises sequence numbers gives the next SYN a new one, but mostly the same port.
        self.syn_cache.mark(port_key(segment.source_key, segment.client_port), now)
        self.clients.open(segment.client_key)
        self._journal.trace("it carries the number of a challenge, so the client's next SYN may pass")
        return True

    def recall(self, segment: Segment, sequence: i64, now: i64) -> DroppedSyn | None:
        """The SYN with this number, if it was dropped lately."""
        key = syn_key(segment.source_key, sequence)
        return self._syn if self.syn_cache.recall(key, self._syn, now) else None

    def refuse(self, segment: Segment, target: Target, reason: Reason, now: i64) -> Outcome:
        outcome, client = segment.policy.outcome(reason), segment.client
        key = segment.source_key ^ target.key
        self._journal.history.note(key, client, full_length(client), outcome, target.name(), 0, 0, now)
        return outcome

    def remember_delay(self, segment: Segment, way: i64, now: i64) -> None:
        """A client that came in this way has proven real, so a flood must not push it out of `inline why`."""
        targets, client = self._detector.targets, segment.client
        target = targets.defender(segment, now) or targets.service(segment, now)
        outcome = segment.policy.outcome(reasons.SYN_CHALLENGE if way >= MOVED_ANSWER else reasons.SYN_RETRY)
        key = segment.source_key ^ target.key
        self._journal.history.note_proven(key, client, full_length(client), outcome, target.name(), now)

    def _ask_for_proof(
        self, segment: Segment, defender: Target | None, sequence: i64, is_hasty: bool, now: i64
    ) -> tuple[Outcome, i64]:
        target = self._detector.targets.service(segment, now) if defender is None else defender
        syn, cache, room = self._syn, self.syn_cache, target.open_room()
        is_remembered = cache.recall(syn_key(segment.source_key, sequence), syn, now)
        was_dropped = is_remembered or cache.recall(syn_key(segment.family_key, sequence), syn, now)
        answered_elsewhere = syn.is_answered and not is_remembered
        syn.is_answered &= is_remembered
        dropped_at = syn.tried_at
        is_early = was_dropped and now - dropped_at < SOONEST_REPEAT
        is_repeat = was_dropped and not is_early
        if is_early:
            syn.early_repeats += 1
        else:
            syn.tries, syn.tried_at = syn.tries + 1, now

        # The kernel may have noted an answer whose reset never came here.
        client = self.clients.open(segment.client_key) if syn.is_answered else self.clients.find(segment)
        is_known = self.clients.is_known_good(client, now)
        way: i64 = NO_WAY
        if client != ABSENT:
            way = self._way_by_answer(segment, client, was_dropped, is_early and syn.tries == 1, now)
        if way == NO_WAY and answered_elsewhere and not room.quotas[MOVED_ANSWER].is_full(segment.policy):
            way = MOVED_ANSWER
        needs_proof = is_hasty or not self._is_by_evidence(target, now)
        if way == NO_WAY and not needs_proof and target.scope == NETWORK:
            way = BYSTANDER if self._is_bystander(segment, room, now) else NO_WAY
        if way == NO_WAY and is_known and not is_hasty:
            way = self._way_by_trust(segment, room, client, now)
        if way == NO_WAY and is_repeat:
            way = self._way_for_repeat(segment, target, room, now)
        if way == NO_WAY and not needs_proof and room.take_probe(segment.policy, now):
            way = PROBE
        if self._journal.explaining:
            self._explain(segment, room, way, syn.tries, is_early, now - dropped_at if was_dropped else -1)

        if way != NO_WAY:
            if was_dropped:
                self._detector.strike_off(segment, defender, dropped_at, now)
                # An answer admits one SYN, and a copy of that must wait as long as any repeat.
                syn.tries, syn.tried_at, syn.early_repeats = max(syn.tries, 2), now, 0
                syn.is_challenged = syn.is_answered = False
                self._keep(segment, sequence, now)
                cache.forget(syn_key(segment.family_key, sequence))
            return ACCEPTED, way
        has_ignored_one = syn.is_challenged and syn.tries % 2 == 1 and syn.tries < MAX_COUNT
        is_challenged = self._may_challenge(segment, now) and (
            is_known or (not has_ignored_one if is_repeat else self.challenger.spend(segment.policy, now))
        )
        syn.is_challenged |= is_challenged
        self._keep(segment, sequence, now)
        if is_repeat and syn.tries <= PATIENT_TRIES:
            self._detector.strike_off(segment, defender, dropped_at, now)
        if not is_early or syn.early_repeats > PATIENT_EARLY_REPEATS:
            self._detector.count(segment, defender, NO_WAY, now)
        if is_challenged:
            self._journal.trace("it is answered with a challenge, to which a real client sends a reset")
            return self.refuse(segment, target, reasons.SYN_CHALLENGE, now), way
        return self.refuse(segment, target, reasons.HALF_OPEN if is_repeat else reasons.SYN_RETRY, now), way

    def _keep(self, segment: Segment, sequence: i64, now: i64) -> None:
        self.syn_cache.keep(syn_key(segment.source_key, sequence), self._syn, now)
        if self._syn.is_challenged:
            self.syn_cache.keep(syn_key(segment.family_key, sequence), self._syn, now)

    def _way_by_answer(
        self, segment: Segment, client: i64, was_dropped: bool, is_prompt: bool, now: i64
    ) -> i64:
        by_port = port_key(segment.source_key, segment.client_port)
        if not self._syn.is_answered and (was_dropped or not self.syn_cache.holds(by_port, now)):
            return NO_WAY
        if not self.clients.spend_answer(client, ANSWER_BUDGET if is_prompt else ANSWER_BUDGET // 2, now):
            self._journal.trace("it has answered a challenge, but its client has left too many unfinished")
            return NO_WAY
        self.syn_cache.forget(by_port)
        return PROMPT_ANSWER if is_prompt else LATE_ANSWER

    def _way_by_trust(self, segment: Segment, room: Room, client: i64, now: i64) -> i64:
        if room.quotas[KNOWN_GOOD].is_full(segment.policy):
            self._journal.trace("the source is known-good, but so were too many that have not finished")
            return NO_WAY
        return KNOWN_GOOD if self.clients.spend_trust(client, now) else NO_WAY

    def _is_bystander(self, segment: Segment, room: Room, now: i64) -> bool:
        """An idle host looks like one that the flood has yet to reach, so those share a quota."""
        is_idle = True
        for target in (segment.service, self._detector.targets.around(segment, HOST, False, now)):
            if target is not None and not target.is_untouched():
                return False
            is_idle &= target is None or target.finished.total == 0
        return not (is_idle and room.quotas[BYSTANDER].is_full(segment.policy))

    def _way_for_repeat(self, segment: Segment, target: Target, room: Room, now: i64) -> i64:
        policy, port = segment.policy, segment.service_key
        way = SECOND_TRY if target.is_crowd() else room.way_for_repeat(self._syn.tries, policy)
        if way != NO_WAY:
            return way
        if target.has_backlog():
            return SPARE if target.is_served and room.take_spare(policy, now) else NO_WAY
        # One SYN, whoever sent it, shows whether a port is open. If it is, it leaves this target.
        was_tried = self.syn_cache.holds(port, now)
        has_had_time = was_tried and self.syn_cache.age_of(port, now) > ROUND_TRIP
        if has_had_time or not room.take_untried_port(policy, now):
            return NO_WAY
        if not was_tried:
            self.syn_cache.mark(port, now)
        return UNTRIED_PORT

    def _is_by_evidence(self, target: Target, now: i64) -> bool:
        """If the defence is on by the operator's word instead, nobody passes without proof."""
        return target.phase != CALM and not target.policy.always_asks and not self._detector.is_triggered(now)

    def _may_challenge(self, segment: Segment, now: i64) -> bool:
        """Unless the operator insists, only in place of a SYN-ACK that the server would have sent."""
        mode, service = segment.policy.syn_challenge, segment.service
        if mode == OFF:
            return False
        return (
            (service is not None and service.is_served) or mode == ALWAYS or self._detector.is_triggered(now)
        )

    def _is_vouched_for(self, segment: Segment, way: i64, now: i64) -> bool:
        if way != DIRECT:
            return True
        client = self.clients.find(segment)
        return self.clients.is_known_good(client, now) and self.clients.spend_trust(client, now)

    def _explain(
        self, segment: Segment, room: Room, way: i64, tries: i64, is_early: bool, waited: i64
    ) -> None:
        trace, gap = self._journal.trace, f"{waited / SECOND:.1f} s"
        if way in EXPLANATIONS:
            trace(f"{EXPLANATIONS[way]}, so it passes")
        elif waited < 0:
            trace("strangers must prove themselves, and this SYN is new: it must come again")
        elif is_early:
            trace(f"this SYN was dropped {gap} ago, which is too soon for a repeat to count")
        else:
            trace(f"this SYN was dropped {gap} ago; this is try {tries}")
            quota = room.quotas[way_of_try(tries) if way == NO_WAY else way]
            size, verdict = quota.size(segment.policy), "refused" if way == NO_WAY else "admitted"
            trace(f"{quota.half_open.total} such repeats are half-open, of {size} allowed: it is {verdict}")

    def _drop_one_in_n(self, segment: Segment, now: i64) -> Outcome:
        is_taken = self._ipvs.takes_next()
        if self._journal.explaining:
            self._journal.trace(
                f"drop_packet drops one new connection in {self._ipvs.rate}, with"
                f" {self._ipvs.available()} entries free; this is {'' if is_taken else 'not '}the one"
            )
        if not is_taken:
            return ACCEPTED
        return self.refuse(segment, self._detector.targets.service(segment, now), reasons.DROP_PACKET, now)
