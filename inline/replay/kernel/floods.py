"""The part of `kernel.firewall.flood_chains`: which packets are sampled, and which are filtered."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.engine import Engine
from inline.engine.floods.guard import FloodGuard
from inline.engine.floods.policy import policies_of
from inline.engine.floods.sampling import (
    ADMITTED,
    ADMITTED_ONE_IN,
    AGAIN,
    ANSWER,
    BACK,
    EXEMPT,
    FIRST,
    GLIMPSE,
    OUTGOING,
    PASSED_FIRST,
    PASSED_LATER,
    SAMPLING,
    THIN_SAMPLING,
    Level,
    Sample,
    closely,
    is_dhcp_answer,
    is_link_control,
)
from inline.engine.leases import Action
from inline.engine.outcome import ACCEPT, ACCEPTED, OPERATORS_FILTER, Outcome
from inline.replay.kernel.flows import NO_ROLE, Flows
from inline.replay.kernel.leases import Installed, Limit, SimulatedLeases
from inline.rules import Rules
from inline.wire.hashing import mix
from inline.wire.packet import ACK, RST, SYN, UDP, Packet

NOWHERE: Final = Level(1, 0, 0)


@final
class Sampler:
    def __init__(self, levels: tuple[Level, ...], seed: u64) -> None:
        self._limits = [Limit(level.per_second, level.burst) for level in levels]
        self._thinning = u64(levels[-1].weight // levels[-2].weight if len(levels) > 1 else 1)
        self._random = seed

    def weight(self, now: i64) -> i64:
        """How many packets the next one stands for; 0 if it is not sampled."""
        weight: i64 = 1
        for limit in self._limits:
            if limit.takes(now):
                return weight
            self._random = mix(self._random, 1)
            if self._random % self._thinning != 0:
                return 0
            weight *= i64(self._thinning)
        return 0


@final
class FloodChains:
    def __init__(self, engine: Engine, leases: SimulatedLeases, rules: Rules) -> None:
        self.matched: i64 = 0
        self._engine = engine
        self._context = context = engine.context
        self._leases = leases
        self._guard: FloodGuard | None = None
        self._operators_outcome = ACCEPTED
        self._policies = policies_of(context.hosts, 0)
        self._flows = Flows(context, rules)
        ladders = (SAMPLING, SAMPLING, THIN_SAMPLING, THIN_SAMPLING, (GLIMPSE,), SAMPLING)
        first, again, answer, flow, refusal, outgoing = [
            Sampler(each, mix(context.seed, u64(at))) for at, each in enumerate(ladders)
        ]
        admitted = Sampler((NOWHERE, GLIMPSE._replace(weight=ADMITTED_ONE_IN)), context.seed)
        # By role. A capture does not show what an operator would keep untracked.
        self._samplers = [first, again, answer, flow, flow, refusal, admitted, first, first, outgoing]
        close = [closely(SAMPLING if role <= AGAIN else THIN_SAMPLING) for role in range(PASSED_LATER)]
        self._close = [Sampler(each, mix(context.seed, u64(~at & 255))) for at, each in enumerate(close)]
        self._dhcp = Limit(EXEMPT.per_second, EXEMPT.burst)

    def apply(self, rules: Rules) -> None:
        guard = self._engine.guards.get("floods")
        self._guard = guard if rules.floods and isinstance(guard, FloodGuard) else None
        self._policies = policies_of(self._context.hosts, 0)
        self._operators_outcome = OPERATORS_FILTER.reported if rules.report_only else OPERATORS_FILTER.dropped
        self._flows.apply(rules)

    def judge(self, packet: Packet, now: i64) -> Outcome:
        guard, context = self._guard, self._context
        outcome = self._meet_operators(packet, now) if len(self._leases.operators) > 0 else ACCEPTED
        if guard is None:
            return outcome
        is_from_host = context.protects(packet.source, packet.version)
        if is_from_host:
            self.matched += 1
            role = self._flows.leave(packet, now)
            self._sample(guard, packet, role, now)
            if role == ANSWER:
                self._sample(guard, packet, BACK, now)
        if not context.protects(packet.destination, packet.version):
            if is_from_host and self._flows.is_outgoing and outcome.verdict == ACCEPT:
                self._sample(guard, packet, OUTGOING, now)
            return outcome
        self.matched += 1
        role = self._flows.arrive(packet, now)
        is_watched = self._is_watched(packet, False, now)
        if is_watched and role == FIRST and self._flows.address_has_come(packet, now):
            role = AGAIN
        if role != FIRST and role != AGAIN:
            self._sample(guard, packet, role, now)
            is_rationed = (
                is_watched and outcome.verdict == ACCEPT and self._meets_ration(guard, packet, role, now)
            )
            return self._policies.of(packet.destination).outcome if is_rationed else outcome
        if not self._flows.is_query(packet):
            context.journal.trace("it belongs to no flow that the protected host started or answered")
        is_dropped = outcome.verdict != ACCEPT
        if guard.has_floods() or len(self._leases.automatic) > 0:
            whole = Sample(packet, 1, now, role)
            if not is_dropped and not self._is_exempt(packet, now):
                is_dropped = self._meets_automatic(whole, packet)
                outcome = self._policies.of(packet.destination).outcome if is_dropped else outcome
            # Before the sample, so that a packet which starts a flood is not counted twice.
            guard.count(whole, outcome)
        self._sample(guard, packet, role, now)
        if is_watched and not is_dropped and self._meets_ration(guard, packet, role, now):
            return self._policies.of(packet.destination).outcome
        if not is_dropped:
            is_unfiltered = is_watched and not self._hides_answer(packet, role, now)
            self._flows.admit(
                packet, FIRST if is_unfiltered and not self._flows.is_kept(packet, now) else role, now
            )
            self._sample(guard, packet, NO_ROLE if packet.flags & (SYN | ACK | RST) == SYN else ADMITTED, now)
        return outcome

    def _sample(self, guard: FloodGuard, packet: Packet, role: i64, now: i64) -> None:
        if role == NO_ROLE:
            return
        is_close = role >= PASSED_FIRST or (
            role <= BACK and self._is_watched(packet, role in (ANSWER, BACK), now)
        )
        weight = (self._close[min(role, PASSED_FIRST)] if is_close else self._samplers[role]).weight(now)
        if weight > 0:
            guard.sample(packet, weight, (0, 0), now, role)

    def _is_watched(self, packet: Packet, is_from_it: bool, now: i64) -> bool:
        if packet.protocol != UDP or packet.is_fragment:
            return False
        host = packet.source if is_from_it else packet.destination
        port = packet.source_port if is_from_it else packet.destination_port
        return self._leases.for_service(Action.WATCH_SERVICE, host, port, now) is not None

    def _meets_ration(self, guard: FloodGuard, packet: Packet, role: i64, now: i64) -> bool:
        """Returns whether it is dropped. What passes is sampled."""
        whole, is_allowed = (
            Sample(packet, 1, now, role),
            self._context.allowed.holds(packet.source, packet.version),
        )
        met = None if is_allowed else self._leases.met_by(whole, self._leases.rations)
        if met is not None and self._drops(met, whole):
            shares = met.held.lease.shares
            if shares is not None and shares.retries_by_address:
                self._flows.drop_by_address(packet, now)
            else:
                self._flows.drop(packet, now)
            return True
        self._sample(guard, packet, PASSED_LATER if self._flows.is_kept(packet, now) else PASSED_FIRST, now)
        return False

    def _is_exempt(self, packet: Packet, now: i64) -> bool:
        is_allowed = self._context.allowed.holds(packet.source, packet.version)
        return is_allowed or is_link_control(packet) or (is_dhcp_answer(packet) and self._dhcp.takes(now))

    def _meet_operators(self, packet: Packet, now: i64) -> Outcome:
        """The first filter that the packet fits decides. One that names no address is for the servers."""
        if is_link_control(packet):
            return ACCEPTED
        whole, is_inbound = Sample(packet, 1, now), self._context.protects(packet.destination, packet.version)
        for each in self._leases.operators:
            if each.fits(whole) and (is_inbound or each.names_an_address):
                if not self._drops(each, whole):
                    break
                self.matched += 1
                return self._operators_outcome
        return ACCEPTED

    def _hides_answer(self, packet: Packet, role: i64, now: i64) -> bool:
        """Only a filter that lets retries through keeps their answers from the sample."""
        met = self._leases.met_by(Sample(packet, 1, now, role), self._leases.automatic)
        return met is not None and met.spares_retries

    def _meets_automatic(self, whole: Sample, packet: Packet) -> bool:
        met = self._leases.met_by(whole, self._leases.automatic)
        if met is None or not self._drops(met, whole):
            return False
        if met.spares_retries:
            self._flows.drop(packet, whole.at)
        return True

    def _drops(self, filter: Installed, packet: Sample) -> bool:
        if filter.passes(packet):
            return False
        filter.count(packet.length)
        if self._context.journal.explaining:
            lease = filter.held.lease
            kind = f"automatic filter for {lease.reason}:" if filter.held.is_automatic else "static filter"
            self._context.journal.trace(f"it fits the {kind} {lease.match.text()}")
        return True
