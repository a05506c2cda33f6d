"""The defences that a new connection meets, in order. This is the whole path of a flood's SYN."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.guard import Context
from inline.engine.outcome import ACCEPTED, Outcome, Reason
from inline.engine.tcp import reasons
from inline.engine.tcp.connection_rate import ConnectionRate
from inline.engine.tcp.ipvs_defences import IpvsDefences
from inline.engine.tcp.known_good import KnownGood
from inline.engine.tcp.policy import ALWAYS, Policy
from inline.engine.tcp.segment import Segment
from inline.engine.tcp.service import DIRECT, OVER_QUOTA, RETRIED
from inline.engine.tcp.syn_cache import SynCache
from inline.units import SECOND
from inline.wire.address import full_length

SOONEST_REPEAT: Final = 3 * SECOND // 4


@final
class Admission:
    def __init__(self, context: Context, policy: Policy, ipvs: IpvsDefences) -> None:
        self.policy = policy
        self.syn_cache = SynCache(policy.syn_retry_table_size)
        self.known_good = KnownGood(policy, context.journal)
        self.connection_rate = ConnectionRate(context, policy)
        self._ipvs = ipvs
        self._journal = context.journal
        self._is_live = context.live

    def apply(self, policy: Policy) -> None:
        self.policy = self.known_good.policy = self.connection_rate.policy = policy

    def judge(self, segment: Segment, sequence: i64, now: i64) -> tuple[Outcome, i64]:
        """The verdict, and where the handshake stands if the SYN is admitted."""
        policy, service = self.policy, segment.service
        if service.is_proxied and not self._is_live:
            return self._proxy(segment, sequence, now), DIRECT
        if policy.connections_per_second > 0:
            attempts = self.connection_rate.refuse(segment.client, now)
            if attempts > 0:
                return self._refuse_prefix(segment, attempts, now), DIRECT
        # A SYN that is queued is bound for the server, so `syn_retry` also covers for a proxy not yet on.
        must_repeat = policy.syn_retry == ALWAYS or (service.is_alert and policy.defends)
        drop_rate = self._ipvs.rate
        is_trusted = (must_repeat or drop_rate > 0) and self.known_good.spend(segment.client_key, now)
        handshake: i64 = DIRECT
        if must_repeat and is_trusted:
            self.strike_off(segment, sequence, now)
        elif must_repeat:
            outcome, handshake = self._ask_for_repeat(segment, sequence, now)
            if outcome is not ACCEPTED:
                return outcome, handshake
        is_vouched_for = is_trusted or handshake != DIRECT
        if drop_rate > 0 and (policy.drop_packet == ALWAYS or not is_vouched_for):
            return self._drop_one_in_n(segment, now), handshake
        return ACCEPTED, handshake

    def refuse(self, segment: Segment, reason: Reason, rate: i64, limit: i64, now: i64) -> Outcome:
        outcome, client = self.policy.outcome(reason), segment.client
        key = segment.client_key ^ segment.service_key
        self._journal.history.note(
            key, client, full_length(client), outcome, segment.service.name(), rate, limit, now
        )
        return outcome

    def _ask_for_repeat(self, segment: Segment, sequence: i64, now: i64) -> tuple[Outcome, i64]:
        service, key = segment.service, segment.syn_key(sequence)
        count, seen_at = self.syn_cache.look(key, now)
        tries: i64 = 1
        if count > 0 and now - seen_at >= SOONEST_REPEAT:
            tries = count + 1
            service.refused.take(seen_at)
        handshake = service.quota_for_repeat(tries, self.policy.max_half_open) if tries > 1 else OVER_QUOTA
        if self._journal.explaining:
            self._explain_repeat(segment, tries, handshake, now - seen_at if count else -1)
        self.syn_cache.note(key, tries, now, now)
        if handshake != OVER_QUOTA:
            return ACCEPTED, handshake
        service.refused.add(1)
        reason = reasons.SYN_RETRY if tries == 1 else reasons.HALF_OPEN
        return self.refuse(segment, reason, 0, 0, now), handshake

    def strike_off(self, segment: Segment, sequence: i64, now: i64) -> None:
        """The source may have been a stranger when it first sent this SYN."""
        count, seen_at = self.syn_cache.look(segment.syn_key(sequence), now)
        if count > 0:
            segment.service.refused.take(seen_at)

    def _explain_repeat(self, segment: Segment, tries: i64, handshake: i64, waited: i64) -> None:
        service, limit = segment.service, self.policy.max_half_open
        gap = f"{waited / SECOND:.1f} s"
        if waited < 0:
            self._journal.trace("syn_retry is on, and this SYN has not been seen lately: it must be repeated")
        elif tries == 1:
            self._journal.trace(
                f"syn_retry saw this SYN {gap} ago, which is sooner than a real client repeats"
            )
        else:
            self._journal.trace(f"syn_retry saw this SYN {gap} ago; this is try {tries}")
            quota = service.persisted if tries > 2 and handshake != RETRIED else service.retried
            self._journal.trace(
                f"{quota.half_open.total} such repeats are still half-open, and the cap is"
                f" {quota.size(limit)}: it is {'refused' if handshake == OVER_QUOTA else 'admitted'}"
            )

    def _drop_one_in_n(self, segment: Segment, now: i64) -> Outcome:
        is_taken = self._ipvs.takes_next()
        if self._journal.explaining:
            self._journal.trace(
                f"drop_packet drops one new connection in {self._ipvs.rate}, with"
                f" {self._ipvs.available()} entries free; this is {'' if is_taken else 'not '}the one"
            )
        return self.refuse(segment, reasons.DROP_PACKET, 0, 0, now) if is_taken else ACCEPTED

    def _refuse_prefix(self, segment: Segment, attempts: i64, now: i64) -> Outcome:
        client, limit = segment.client, self.policy.connections_per_second
        outcome, length = (
            self.policy.outcome(reasons.CONNECTION_RATE),
            self.connection_rate.length_for(client),
        )
        self._journal.history.note(
            self.connection_rate.key_of(client),
            client,
            length,
            outcome,
            segment.service.name(),
            attempts,
            limit,
            now,
        )
        if self._journal.explaining:
            self._journal.trace(
                f"the client's /{length} has used its burst of {self.policy.connection_burst} connections,"
                f" and earns {limit} a second; this is attempt {attempts} in this second"
            )
        return outcome

    def _proxy(self, segment: Segment, sequence: i64, now: i64) -> Outcome:
        self.syn_cache.note(segment.syn_key(sequence), 1, now, now)
        segment.service.refused.add(1)
        if self._journal.explaining:
            self._journal.trace("syn_proxy is on: the kernel would answer, and connect a real client at once")
        return self.refuse(segment, reasons.SYN_PROXY, 0, 0, now)
