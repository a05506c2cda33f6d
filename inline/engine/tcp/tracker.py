"""Follows each connection: through `handshake`'s table for the counts, and through IPVS's for its timeout.

This module reads the packets, and decides by their sequence numbers which event each is.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.guard import Context
from inline.engine.hosts import ByHost
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.table import ABSENT
from inline.engine.tcp import handshake, ipvs_states, reasons
from inline.engine.tcp.admission import Admission
from inline.engine.tcp.connections import Connections
from inline.engine.tcp.detector import Detector
from inline.engine.tcp.handshake import CALLING, OPEN, REPLIED, UNSEEN, awaits_proof, is_half_open
from inline.engine.tcp.ipvs_defences import IpvsDefences
from inline.engine.tcp.ipvs_states import IN, ON_ACK, ON_FIN, ON_RST, ON_SYN, ONLY, OUT
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.room import DIRECT, LATE_ANSWER, PROMPT_ANSWER, SECOND_TRY, SPARE, UNTRIED_PORT
from inline.engine.tcp.segment import Segment
from inline.engine.tcp.sequence import UNKNOWN, after, end_of, is_near
from inline.engine.tcp.target import ATTACKED, SCOPES, SERVICE, Target
from inline.units import SECOND
from inline.wire.packet import ACK, FROM_GATEWAY, RST, SYN, Packet

WINDOW_AT: Final = 14
THIRD_SYN_ACK: Final = 5 * SECOND // 2  # servers send it after 3 s
MAX_OWN_SYNS: Final = 8  # more than any stack sends while a handshake still counts


@final
class Tracker:
    def __init__(self, context: Context, policies: ByHost[Policy]) -> None:
        self.policy = policy = policies.default
        self.connections = Connections(policy, context.seed)
        self.ipvs = IpvsDefences(policy, self.connections, context.journal)
        self.detector = Detector(context, policies)
        self.admission = Admission(context, policy, self.detector, self.ipvs, self.connections.held)
        self.opened: i64 = 0
        self.proven: i64 = 0
        self._targets = self.detector.targets
        self._context = context
        self._journal = context.journal

    def apply(self, policies: ByHost[Policy]) -> None:
        self.policy = self.connections.policy = policy = policies.default
        self.ipvs.apply(policy)
        self.admission.apply(policy)
        self.detector.apply(policies)

    def from_client(self, packet: Packet, segment: Segment, now: i64) -> Outcome:
        if packet.flags & (SYN | ACK | RST) == SYN:
            return self._client_syn(packet, segment, now)
        slot = self.connections.find(segment.key, now)
        if slot == ABSENT:
            self._client_without_entry(packet, segment, now)
        else:
            self._client_with_entry(packet, segment, slot, now)
        return ACCEPTED

    def from_server(self, packet: Packet, segment: Segment, now: i64) -> Outcome:
        slot = self.connections.find(segment.key, now)
        if packet.flags & (SYN | ACK | RST) == SYN | ACK:
            service = self._targets.service(segment, now)
            if self.policy.syn_proxy and _has_no_window(packet):
                self.detector.count_proxy_reply(service, now)
                return ACCEPTED
            if slot != ABSENT and self._is_abandoned(segment, slot, now):
                self.connections.remove(slot)  # it still counts as unfinished
                return reasons.ABANDONED.dropped
            self._server_syn_ack(packet, segment, service, slot, now)
        elif packet.flags & (SYN | ACK | RST) == SYN:
            slot = self.connections.open(segment.key, now)
            self.connections.server_next[slot] = end_of(packet)
            self._step(slot, OUT + ON_SYN, now)
        elif slot != ABSENT:
            self._server_with_entry(packet, segment, slot, now)
        elif packet.flags & (RST | ACK) == RST:  # what a stray ACK or SYN-ACK draws from a server
            self.detector.strays.count(self._targets.service(segment, now), packet.size, now)
        if segment.service is not None:
            segment.service.route.replied_at = now
        return ACCEPTED

    def _client_syn(self, packet: Packet, segment: Segment, now: i64) -> Outcome:
        table = self.connections
        # SYNPROXY calls the server once a client has returned its cookie, which it relays in this field.
        if packet.hook == FROM_GATEWAY and packet.acknowledgement != 0 and self.policy.syn_proxy:
            self._prove_untracked(packet, segment, now)
            return ACCEPTED
        defender = self.detector.defender(segment, now)
        if defender is not None:
            self.admission.prefetch(segment, packet.sequence)
        slot = table.find(segment.key, now)
        outcome = ACCEPTED
        if slot != ABSENT and self._repeats_own_syn(packet, slot, now):
            table.packets[slot] += 1
            self._step(slot, self._side(segment, slot, now) + ON_SYN, now)
        else:
            outcome, way = self.admission.judge(segment, defender, packet.sequence, now)
            if outcome is ACCEPTED and slot != ABSENT and self._is_established(slot):
                # Anyone can send a SYN. If the server answers it, the old connection is really gone.
                self._journal.trace(
                    "the connection is established, so its entry waits for the server's answer"
                )
            elif outcome is ACCEPTED:
                self._open(packet, segment, defender, way, now)
        if defender is not None and defender.alarm.counter is not None:
            defender.alarm.counter.count(packet.size, outcome, now)
            defender.judged += 1
        return outcome

    def _repeats_own_syn(self, packet: Packet, slot: i64, now: i64) -> bool:
        """The exemption is short, or a flood could live in the table."""
        table = self.connections
        if table.stage[slot] == CALLING and table.way[slot] in (UNTRIED_PORT, SPARE):
            return False  # it was let in to see whether the server replies, and the server has not
        return (
            table.first[slot] == packet.sequence
            and table.state(slot) <= ipvs_states.ESTABLISHED
            and table.packets[slot] < MAX_OWN_SYNS
            and now - table.opened[slot] < self.policy.memory
        )

    def _is_established(self, slot: i64) -> bool:
        table = self.connections
        return table.state(slot) == ipvs_states.ESTABLISHED and not awaits_proof(table.stage[slot])

    def _open(self, packet: Packet, segment: Segment, defender: Target | None, way: i64, now: i64) -> None:
        table = self.connections
        slot = table.open(segment.key, now)
        table.first[slot], table.client_next[slot] = packet.sequence, end_of(packet)
        table.stage[slot], table.way[slot] = CALLING, way
        self._count(segment, defender, slot, now)
        if segment.policy.max_open_per_client > 0:
            table.held.begin(segment.cap_key(), now)
        self.opened += 1
        self._step(slot, self._side(segment, slot, now) + ON_SYN, now)
        meter = self._journal.meter
        if meter is not None:
            level, limit = self._targets.service(segment, now).half_open.total, segment.policy.max_half_open
            meter.measure(reasons.HALF_OPEN, segment.service_key, segment.server, b"", level, limit, now)

    def _client_with_entry(self, packet: Packet, segment: Segment, slot: i64, now: i64) -> None:
        table, event = self.connections, ipvs_states.event_of(packet.flags)
        if awaits_proof(table.stage[slot]) and packet.flags & (SYN | ACK) == ACK:
            if self._is_proof(packet, slot):
                self._advance(segment, slot, handshake.PROOF, now)
                # IPVS's secure table waits for the server's next packet, which is not queued. This stands in.
                self._step(slot, OUT + ON_ACK, now)
            elif is_near(packet.sequence, table.client_next[slot]) and not self.policy.symmetric:
                self._advance(segment, slot, handshake.BLIND_ACK, now)
        if event == ON_RST and self._is_believable_reset(packet, segment, slot, now):
            self._advance(segment, slot, handshake.CLIENT_RESET, now)
        if event >= ON_FIN and not _fits(packet, table.client_next[slot], table.server_next[slot]):
            self._journal.trace("its numbers do not fit the connection, so the entry stays as it is")
        elif event != ON_SYN or table.state(slot) == ipvs_states.SYN_SENT:
            table.packets[slot] += 1
            self._step(slot, self._side(segment, slot, now) + event, now)

    def _is_proof(self, packet: Packet, slot: i64) -> bool:
        table, number = self.connections, packet.acknowledgement
        if number == table.server_next[slot] or number == table.earlier_reply[slot]:
            return True
        # After Fast Open the server may send data at once, and the first ACK to arrive may cover it.
        took_data = table.client_next[slot] != after(table.first[slot], 1)
        return took_data and is_near(number, table.server_next[slot])

    def _is_believable_reset(self, packet: Packet, segment: Segment, slot: i64, now: i64) -> bool:
        table = self.connections
        if table.stage[slot] != REPLIED:
            return True  # an open connection's numbers are not followed, and to forget one harms nobody
        if packet.sequence != table.client_next[slot]:
            return False
        if table.way[slot] == PROMPT_ANSWER:
            table.way[slot] = LATE_ANSWER  # so that it is refunded once
            self.admission.clients.refund_answer(segment)
        # Health checks come at a modest pace. Beyond it, a reset handshake stays unfinished.
        rate = segment.policy.resets_per_second
        return self._targets.service(segment, now).resets.allows(SECOND // rate, rate, now)

    def _client_without_entry(self, packet: Packet, segment: Segment, now: i64) -> None:
        """A SYN reaches the server without an entry by fail-open or report-only, or in a recording."""
        admission, service = self.admission, segment.service
        dropped = admission.recall(segment, after(packet.sequence, -1), now)
        syn_ack = segment.syn_ack_key(packet.acknowledgement)
        if packet.flags & (SYN | RST):
            if dropped is None:  # or else it is part of the SYN flood
                self.detector.strays.count(self._targets.service(segment, now), packet.size, now)
        elif packet.flags & ACK:
            if admission.syn_cache.holds(syn_ack, now):
                admission.syn_cache.forget(syn_ack)
                if dropped is not None:
                    self._strike_off(segment, dropped.tried_at, now)
                    admission.connection_rate.charge(segment, now)
                self._prove_untracked(packet, segment, now)
                return
            is_one_way = service is not None and service.route.is_one_way
            if dropped is not None and is_one_way and not self._do_drops_hold(segment):
                self._strike_off(segment, dropped.tried_at, now)
        self._journal.trace("the connection has no entry, and needs none to pass")

    def _strike_off(self, segment: Segment, began: i64, now: i64) -> None:
        self.detector.strike_off(segment, self._targets.defender(segment, now), began, now)

    def _prove_untracked(self, packet: Packet, segment: Segment, now: i64) -> None:
        table, service = self.connections, self._targets.service(segment, now)
        defender = self._targets.defender(segment, now)
        if now - service.proxy_sampled_at < self.policy.memory:
            service.unfinished.add(-1)
        service.reward(DIRECT)
        if defender is not None and defender is not service:
            defender.reward(DIRECT)
        slot = table.open(segment.key, now)
        table.client_next[slot] = end_of(packet)
        if packet.flags & SYN:
            table.first[slot] = packet.sequence
        else:
            table.server_next[slot] = packet.acknowledgement
        self._count_proof(segment, slot, now)
        self._step(slot, IN + ON_ACK, now)

    def _do_drops_hold(self, segment: Segment) -> bool:
        return not (segment.policy.only_reports or self._context.drops_arrive)

    def _is_abandoned(self, segment: Segment, slot: i64, now: i64) -> bool:
        """Whether a SYN-ACK is the second to a spare SYN, or the third to one of those that began an attack.

        A real client would have finished by now, and the server would keep its backlog filled for a minute.
        """
        table = self.connections
        if table.stage[slot] != REPLIED or not self._do_drops_hold(segment):
            return False
        if table.way[slot] == DIRECT and now - table.opened[slot] >= THIRD_SYN_ACK and segment.policy.defends:
            defender = self._targets.defender(segment, now)
            return defender is not None and defender.phase == ATTACKED
        return table.way[slot] == SPARE

    def _count_spare_reply(self, slot: i64, now: i64) -> None:
        for scope in range(SCOPES):
            counted_by = self.connections.counted_by(slot, scope)
            room = None if counted_by == ABSENT else self._targets.at(counted_by, now).room
            if room is not None:
                room.spares.count_reply(self.connections.opened[slot])

    def _server_syn_ack(self, packet: Packet, segment: Segment, service: Target, slot: i64, now: i64) -> None:
        table = self.connections
        if slot == ABSENT or not self._acknowledges_syn(packet, slot):
            if slot != ABSENT and not awaits_proof(table.stage[slot]):
                table.remove(slot)  # its ports are in use again
            self.detector.mark_served(service, now)
            self.admission.syn_cache.mark(segment.syn_ack_key(end_of(packet)), now)
            self._journal.trace(
                "it answers a SYN that made no entry; the client's ACK can still prove the handshake"
            )
            return
        if not awaits_proof(table.stage[slot]):
            return  # a late copy, of a SYN-ACK that was already acknowledged
        self.detector.mark_served(service, now)
        if table.way[slot] == SPARE and table.stage[slot] == CALLING:
            self._count_spare_reply(slot, now)
        self._advance(segment, slot, handshake.SYN_ACK, now)
        if table.server_next[slot] != end_of(packet):
            table.earlier_reply[slot] = table.server_next[slot]
            table.server_next[slot] = end_of(packet)
        table.client_next[slot] = packet.acknowledgement
        self._step(slot, OUT + ON_SYN, now)

    def _acknowledges_syn(self, packet: Packet, slot: i64) -> bool:
        """With or without the SYN's data."""
        table, number = self.connections, packet.acknowledgement
        return packet.flags & ACK != 0 and (
            number == after(table.first[slot], 1) or number == table.client_next[slot]
        )

    def _server_with_entry(self, packet: Packet, segment: Segment, slot: i64, now: i64) -> None:
        table, event = self.connections, ipvs_states.event_of(packet.flags)
        if event == ON_RST and awaits_proof(table.stage[slot]):
            # A blind ACK draws a reset too, yet the half-open connection stays in the server's backlog.
            fits = self._acknowledges_syn(packet, slot) or packet.sequence == table.server_next[slot]
        else:
            fits = _fits(packet, table.server_next[slot], table.client_next[slot])
        closes = event != ON_ACK and (fits or table.stage[slot] == OPEN)
        self._advance(segment, slot, handshake.SERVER_CLOSE if closes else handshake.SERVER_OTHER, now)
        if event == ON_ACK:
            return
        if not fits:
            self._journal.trace("its numbers do not fit the connection, so the entry stays as it is")
            return
        table.server_next[slot] = end_of(packet)
        if packet.flags & ACK:
            table.client_next[slot] = packet.acknowledgement
        self._step(slot, OUT + event, now)

    def _advance(self, segment: Segment, slot: i64, event: i64, now: i64) -> None:
        """Take a step through the handshake's table: leave the old stage's count, and enter the new one's."""
        table = self.connections
        before = table.stage[slot]
        stage = handshake.next_stage(before, event)
        if stage == before:
            return
        if before == CALLING and stage == REPLIED and self._is_counted_as_served(slot, now):
            table.stage[slot] = stage
            return
        service = self._targets.service(segment, now)
        if is_half_open(before):
            # Either the reply took another route, or this ACK is blind and the reply will give it away.
            is_silent = now - service.route.replied_at > self.policy.memory
            is_trusted = stage == UNSEEN and (service.route.is_one_way or is_silent)
            was_refused = before == CALLING and stage == handshake.CLOSED
            self._uncount(slot, stage == OPEN or is_trusted, was_refused, now)
        elif before == UNSEEN:
            service.route.unseen.take(table.opened[slot])
        table.enter(slot, stage)
        if is_half_open(stage):
            table.opened[slot] = now
            self._count(segment, self._targets.defender(segment, now), slot, now)
        elif stage == UNSEEN:
            self._journal.trace("no reply was seen, so the handshake counts as finished unless one turns up")
            table.opened[slot] = now
            service.route.unseen.add(1)
            self._targets.file(service)
        elif stage == OPEN:
            self._count_proof(segment, slot, now)
            self.admission.connection_rate.charge(segment, now)
            if table.way[slot] >= SECOND_TRY:
                self.admission.remember_delay(segment, table.way[slot], now)

    def _count(self, segment: Segment, defender: Target | None, slot: i64, now: i64) -> None:
        table = self.connections
        table.set_counted(slot, self.detector.count(segment, defender, table.way[slot], now))

    def _uncount(self, slot: i64, has_finished: bool, was_refused: bool, now: i64) -> None:
        table = self.connections
        for scope in range(SCOPES):
            if table.counted_by(slot, scope) != ABSENT:
                target = self._targets.at(table.counted_by(slot, scope), now)
                if has_finished:
                    target.reward(table.way[slot])
                # SYNs to closed ports are just what an unserved host or network is there to count.
                if not was_refused or scope == SERVICE or target.is_served:
                    target.end(table.way[slot], table.opened[slot])

    def _is_counted_as_served(self, slot: i64, now: i64) -> bool:
        """If not, the service has just accepted its first SYNs, and they move to the served targets."""
        for scope in range(SERVICE + 1, SCOPES):
            counted_by = self.connections.counted_by(slot, scope)
            if counted_by != ABSENT and not self._targets.at(counted_by, now).is_served:
                return False
        return True

    def _count_proof(self, segment: Segment, slot: i64, now: i64) -> None:
        self._journal.trace(
            "it acknowledges the server's sequence number, which proves the handshake and the address"
        )
        self.connections.hold(slot, segment)
        self._targets.service(segment, now).route.proven_at = now
        self.admission.clients.learn(segment, now)
        self.proven += 1

    def _side(self, segment: Segment, slot: i64, now: i64) -> i64:
        service = segment.service
        is_hidden = service is not None and service.route.hides_replies(now)
        return ONLY if is_hidden and self.connections.server_next[slot] == UNKNOWN else IN

    def _step(self, slot: i64, column: i64, now: i64) -> None:
        is_secure, before = self.ipvs.secure_tcp.is_on(), self.connections.state(slot)
        state = ipvs_states.next_state(
            ipvs_states.SECURE if is_secure else ipvs_states.NORMAL, before, column
        )
        self.connections.move(slot, state, now)
        if self._journal.explaining:
            table, old, new = (
                "secure" if is_secure else "normal",
                *map(ipvs_states.state_name, (before, state)),
            )
            change = f"stays in {new}" if old == new else f"goes from {old} to {new}"
            self._journal.trace(f"by the {table} table, the entry {change}")


def _fits(packet: Packet, own_next: i64, peer_next: i64) -> bool:
    """The data between is not queued, but most connections send little in one direction or the other."""
    return is_near(packet.sequence, own_next) or (
        packet.flags & ACK != 0 and is_near(packet.acknowledgement, peer_next)
    )


def _has_no_window(packet: Packet) -> bool:
    """SYNPROXY's SYN-ACK offers no window, since it has nowhere to put data. A server's always does."""
    at = packet.transport_at + WINDOW_AT
    return at + 2 <= packet.end and packet.data[at] == 0 and packet.data[at + 1] == 0
