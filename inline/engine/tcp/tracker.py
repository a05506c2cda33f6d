"""Follows each connection through the state tables, and tells its service how the handshake went.

The tables read only flags, which anyone can forge. So sequence numbers decide which packets the tables get
to see, and the counts that start a defence depend on proof alone, whatever state an entry is in.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.guard import Context
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.table import ABSENT
from inline.engine.tcp import ipvs_states, reasons
from inline.engine.tcp.admission import Admission
from inline.engine.tcp.connections import Connections
from inline.engine.tcp.detector import Detector
from inline.engine.tcp.ipvs_defences import IpvsDefences
from inline.engine.tcp.ipvs_states import IN, ON_ACK, ON_FIN, ON_RST, ON_SYN, ONLY, OUT
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.segment import Segment
from inline.engine.tcp.sequence import UNKNOWN, after, end_of, is_near
from inline.engine.tcp.service import DIRECT, RETRIED, SETTLED, UNSEEN, Service
from inline.wire.packet import ACK, RST, SYN, Packet

WINDOW_AT: Final = 14
# What a cached SYN-ACK says about the SYN before it.
NOT_JUDGED: Final = 1
REFUSED: Final = 2


@final
class Tracker:
    def __init__(self, context: Context, policy: Policy) -> None:
        self.policy = policy
        self.connections = Connections(policy, context.seed)
        self.ipvs = IpvsDefences(policy, self.connections, context.journal)
        self.admission = Admission(context, policy, self.ipvs)
        self.detector = Detector(context, policy)
        self.opened: i64 = 0
        self.proven: i64 = 0
        self._journal = context.journal
        self._is_live = context.live

    def apply(self, policy: Policy) -> None:
        self.policy = self.connections.policy = policy
        self.ipvs.apply(policy)
        self.admission.apply(policy)
        self.detector.apply(policy)

    def from_client(self, packet: Packet, segment: Segment, now: i64) -> Outcome:
        if packet.flags & (SYN | ACK | RST) == SYN:
            return self._client_syn(packet, segment, now)
        slot = self.connections.find(segment.key, now)
        if slot == ABSENT:
            self._client_without_entry(packet, segment, now)
        else:
            self._client_with_entry(packet, segment, slot, now)
        return ACCEPTED

    def from_server(self, packet: Packet, segment: Segment, now: i64) -> None:
        slot, service = self.connections.find(segment.key, now), segment.service
        is_answer = packet.flags & (SYN | ACK | RST) == SYN | ACK
        if is_answer and self._is_live and self.policy.syn_proxy and _has_no_window(packet):
            service.count_proxy_answer(now)
            return
        service.replied_at = now
        if packet.flags & (SYN | ACK | RST) == SYN:
            slot = self.connections.open(segment.key, now)
            self.connections.server_next[slot] = end_of(packet)
            self._step(slot, OUT + ON_SYN, now)
        elif is_answer:
            self._server_answer(packet, segment, slot, now)
        elif slot != ABSENT:
            self._server_with_entry(packet, service, slot, now)
        elif packet.flags & (RST | ACK) == RST:  # what a stray ACK or SYN-ACK draws from a server
            self.detector.count_stray(service, now)

    def _client_syn(self, packet: Packet, segment: Segment, now: i64) -> Outcome:
        table, service = self.connections, segment.service
        if service.is_alert:
            self.admission.syn_cache.prefetch(segment.syn_key(packet.sequence))
        slot = table.find(segment.key, now)
        if slot != ABSENT and self._repeats_own_syn(packet, slot, now):
            table.packets[slot] += 1
            self._step(slot, self._side(service, slot, now) + ON_SYN, now)
            return ACCEPTED
        outcome, handshake = self.admission.judge(segment, packet.sequence, now)
        if outcome is not ACCEPTED:
            return outcome
        if slot != ABSENT and self._is_proven_and_open(slot):
            # Anyone can send a SYN. If the server answers it, the old connection is really gone.
            self._journal.trace("the connection is established, so its entry waits for the server's answer")
        else:
            self._open(packet, segment, handshake, now)
        return ACCEPTED

    def _repeats_own_syn(self, packet: Packet, slot: i64, now: i64) -> bool:
        """The exemption ends when the handshake stops counting, or a flood could live in the table."""
        table = self.connections
        return (
            table.first[slot] == packet.sequence
            and table.state(slot) <= ipvs_states.ESTABLISHED
            and now - table.opened[slot] < self.policy.memory
        )

    def _is_proven_and_open(self, slot: i64) -> bool:
        return (
            self.connections.state(slot) == ipvs_states.ESTABLISHED
            and self.connections.handshake[slot] == SETTLED
        )

    def _open(self, packet: Packet, segment: Segment, handshake: i64, now: i64) -> None:
        table, service = self.connections, segment.service
        slot = table.open(segment.key, now)
        table.first[slot], table.client_next[slot] = packet.sequence, end_of(packet)
        table.handshake[slot] = handshake
        service.counter_of(table.handshake[slot]).add(1)
        self.opened += 1
        self._step(slot, self._side(service, slot, now) + ON_SYN, now)
        self.detector.check_level(service, now)
        meter = self._journal.meter
        if meter is not None:
            level, limit = service.half_open(), self.policy.max_half_open
            meter.measure(reasons.HALF_OPEN, segment.service_key, service.address, b"", level, limit, now)

    def _client_with_entry(self, packet: Packet, segment: Segment, slot: i64, now: i64) -> None:
        table, service, event = self.connections, segment.service, ipvs_states.event_of(packet.flags)
        if table.handshake[slot] != SETTLED and packet.flags & (SYN | ACK) == ACK:
            if self._is_proof(packet, slot):
                self._prove(segment, slot, now)
            elif table.server_next[slot] == UNKNOWN and is_near(packet.sequence, table.client_next[slot]):
                self._take_on_trust(service, slot, now)
        if event >= ON_FIN and not _fits(packet, table.client_next[slot], table.server_next[slot]):
            self._journal.trace("its numbers do not fit the connection, so the entry stays as it is")
        elif event != ON_SYN or table.state(slot) == ipvs_states.SYN_SENT:
            table.packets[slot] += 1
            self._step(slot, self._side(service, slot, now) + event, now)

    def _is_proof(self, packet: Packet, slot: i64) -> bool:
        table, number = self.connections, packet.acknowledgement
        if number == table.server_next[slot] or number == table.earlier_answer[slot]:
            return True
        # After Fast Open the server may send data at once, and the first ACK to arrive may cover it.
        took_data = table.client_next[slot] != after(table.first[slot], 1)
        return took_data and is_near(number, table.server_next[slot])

    def _prove(self, segment: Segment, slot: i64, now: i64) -> None:
        segment.service.reward(self.connections.handshake[slot], self.policy.max_half_open)
        self._settle(segment.service, slot)
        self._count_proof(segment, now)
        self.admission.connection_rate.charge(segment.client, now)
        # IPVS's secure table waits for the server's next packet, which is not queued. Proof stands in for it.
        self._step(slot, OUT + ON_ACK, now)

    def _count_proof(self, segment: Segment, now: i64) -> None:
        self._journal.trace(
            "it acknowledges the server's sequence number, which proves the handshake and the address"
        )
        segment.service.finished.add(1)
        segment.service.proven_at = now
        self.admission.known_good.learn(segment, now)
        self.proven += 1

    def _take_on_trust(self, service: Service, slot: i64, now: i64) -> None:
        """Either the reply took another route, or this ACK is blind and the reply will give it away."""
        table = self.connections
        if table.handshake[slot] == UNSEEN or self.policy.symmetric:
            return
        self._journal.trace("no reply was seen, so the handshake counts as finished unless one turns up")
        if service.is_one_way:
            service.reward(table.handshake[slot], self.policy.max_half_open)
        if service.is_one_way or service.replied_at < now - self.policy.memory:
            service.finished.add(1)
        self._recount(service, slot, UNSEEN, now)
        self.detector.keep_active(service)

    def _client_without_entry(self, packet: Packet, segment: Segment, now: i64) -> None:
        if packet.flags & (SYN | RST):
            self.detector.count_stray(segment.service, now)
        elif packet.flags & ACK:
            # A SYN reaches the server without an entry by proxy, fail-open or report-only, or in a recording.
            answer, began = self.admission.syn_cache.look(segment.answer_key(packet.acknowledgement), now)
            if answer > 0:
                self._prove_untracked(packet, segment, answer, began, now)
                return
            if segment.service.is_one_way and (self.policy.only_reports or not self._is_live):
                self.admission.strike_off(segment, after(packet.sequence, -1), now)
        self._journal.trace("the connection has no entry, and needs none to pass")

    def _prove_untracked(self, packet: Packet, segment: Segment, answer: i64, began: i64, now: i64) -> None:
        service = segment.service
        self.admission.syn_cache.note(segment.answer_key(packet.acknowledgement), 0, now, now)
        if answer == REFUSED:
            service.refused.take(began)
            self.admission.connection_rate.charge(segment.client, now)
        if service.is_sampled:
            service.refused.add(-1)
        self._count_proof(segment, now)
        slot = self.connections.open(segment.key, now)
        self.connections.client_next[slot] = end_of(packet)
        self.connections.server_next[slot] = packet.acknowledgement
        self._step(slot, IN + ON_ACK, now)

    def _server_answer(self, packet: Packet, segment: Segment, slot: i64, now: i64) -> None:
        table = self.connections
        if slot == ABSENT or not self._answers(packet, slot):
            if slot != ABSENT and table.handshake[slot] == SETTLED:
                table.remove(slot)  # its ports are in use again
            self._expect_untracked(packet, segment, now)
            return
        if table.handshake[slot] == SETTLED:
            return  # a late copy, of an answer that was already acknowledged
        if table.handshake[slot] == UNSEEN:
            self._recount(segment.service, slot, RETRIED if segment.service.is_alert else DIRECT, now)
            self.detector.check_level(segment.service, now)
        if table.server_next[slot] != end_of(packet):
            table.earlier_answer[slot] = table.server_next[slot]
            table.server_next[slot] = end_of(packet)
        table.client_next[slot] = packet.acknowledgement
        self._step(slot, OUT + ON_SYN, now)

    def _answers(self, packet: Packet, slot: i64) -> bool:
        """Whether the packet acknowledges the entry's SYN, with or without its data."""
        table, number = self.connections, packet.acknowledgement
        return packet.flags & ACK != 0 and (
            number == after(table.first[slot], 1) or number == table.client_next[slot]
        )

    def _expect_untracked(self, packet: Packet, segment: Segment, now: i64) -> None:
        syn_cache = self.admission.syn_cache
        refusals, began = syn_cache.look(segment.syn_key(after(packet.acknowledgement, -1)), now)
        key = segment.answer_key(end_of(packet))
        syn_cache.note(key, REFUSED if refusals else NOT_JUDGED, began if refusals else now, now)
        self._journal.trace(
            "it answers a SYN that made no entry; the client's ACK can still prove the handshake"
        )

    def _server_with_entry(self, packet: Packet, service: Service, slot: i64, now: i64) -> None:
        table, event = self.connections, ipvs_states.event_of(packet.flags)
        if table.handshake[slot] == UNSEEN:
            self._recount(service, slot, DIRECT, now)
        if event == ON_ACK:
            return
        if event == ON_RST and table.handshake[slot] != SETTLED:
            # A blind ACK draws a reset too, yet the half-open connection stays in the server's backlog.
            fits = self._answers(packet, slot) or packet.sequence == table.server_next[slot]
        else:
            fits = _fits(packet, table.server_next[slot], table.client_next[slot])
        if not fits:
            self._journal.trace("its numbers do not fit the connection, so the entry stays as it is")
            return
        self._settle(service, slot)
        table.server_next[slot] = end_of(packet)
        if packet.flags & ACK:
            table.client_next[slot] = packet.acknowledgement
        self._step(slot, OUT + event, now)

    def _settle(self, service: Service, slot: i64) -> None:
        table = self.connections
        handshake, table.handshake[slot] = table.handshake[slot], SETTLED
        if handshake != SETTLED:
            service.counter_of(handshake).take(table.opened[slot])

    def _recount(self, service: Service, slot: i64, handshake: i64, now: i64) -> None:
        self._settle(service, slot)
        self.connections.handshake[slot], self.connections.opened[slot] = handshake, now
        service.counter_of(handshake).add(1)

    def _side(self, service: Service, slot: i64, now: i64) -> i64:
        return ONLY if service.hides_replies(now) and self.connections.server_next[slot] == UNKNOWN else IN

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
