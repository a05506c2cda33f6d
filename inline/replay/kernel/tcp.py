"""The part of `kernel.firewall.tcp_chains`: which packets are queued, and what the leases do to the rest.

In a recording, flows go on whatever the verdicts, because recorded hosts cannot react to a drop.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine import gcra
from inline.engine.engine import Engine
from inline.engine.guard import TO_SERVER, UNRELATED
from inline.engine.leases import Action
from inline.engine.outcome import ACCEPTED, DROP, Outcome, Reason
from inline.engine.table import ABSENT, Table, column
from inline.engine.tcp import reasons
from inline.engine.tcp.allowed import ALLOWED_SAMPLE
from inline.engine.tcp.policy import ALWAYS, OFF, Policy, policies_of
from inline.engine.tcp.segment import CLIENT_LENGTH
from inline.engine.tcp.sequence import UNKNOWN, end_of, is_near
from inline.engine.tcp.target import PROXY_SAMPLE
from inline.engine.ttl_set import TtlSet
from inline.kernel.firewall.tcp_chains import (
    ADOPTIONS_PER_SECOND,
    DROPPED_SECONDS,
    REFUSED_SECONDS,
    data_adoptions_per_second,
)
from inline.replay.kernel.leases import SimulatedLeases
from inline.rules import Rules
from inline.rules.tcp import TcpRules
from inline.units import SECOND
from inline.wire.address import Address, full_length, is_ipv4, prefix_of
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import ACK, BEFORE_ROUTING, FIN, RST, SYN, Packet

MAX_SET: Final = 1 << 18
PSH: Final = 0x08
MIN_FLOWS: Final = 65_536

# A flow's phase.
CALLED: Final = 0
ANSWERED: Final = 1
ADOPTED: Final = 2  # first seen in mid-stream
OPEN: Final = 3

# Lanes. As in the kernel, a flood pushes out other unfinished flows and not the working ones.
UNSURE: Final = 0
ASSURED: Final = 1


@final
class Conntrack:
    def __init__(self, policy: Policy) -> None:
        size = max(policy.max_table_size, MIN_FLOWS)
        self._table = Table(size, 2)
        self._phase = column(size)
        self._client_next = column(size)
        self._server_next = column(size)
        self._sent_invalid = column(size)

    def has_flow(self, key: u64) -> bool:
        return self._table.find(key) != ABSENT

    def is_open(self, key: u64) -> bool:
        slot = self._table.find(key)
        return slot != ABSENT and self._phase[slot] == OPEN

    def forget_call(self, key: u64) -> None:
        """A flow whose first packet is dropped leaves no entry."""
        slot = self._table.find(key)
        if slot != ABSENT and self._phase[slot] == CALLED:
            self._table.remove(slot)

    def is_stray(self, packet: Packet, key: u64) -> bool:
        """For a client's packet that is no SYN."""
        slot = self._table.find(key)
        return slot == ABSENT or not self._is_valid(packet, slot)

    def queues_from_client(self, packet: Packet, key: u64) -> bool:
        flags, slot = packet.flags, self._table.find(key)
        is_flagged = flags & (SYN | FIN | RST) != 0
        if flags & (SYN | ACK | RST) == SYN:
            if slot == ABSENT or self._table.lane_of(slot) == UNSURE:
                self._begin(key, CALLED, end_of(packet), UNKNOWN)
        elif slot == ABSENT:
            if not is_flagged and flags & ACK:
                self._begin(key, ADOPTED, end_of(packet), packet.acknowledgement)
        elif not self._is_valid(packet, slot):
            is_first, self._sent_invalid[slot] = not self._sent_invalid[slot], 1
            return is_flagged or (is_first and flags & ACK != 0)
        else:
            self._client_next[slot] = end_of(packet)
            finishes = self._phase[slot] == ANSWERED and not flags & RST
            self._follow(slot, OPEN if finishes else self._phase[slot], flags)
            return is_flagged or finishes
        return is_flagged

    def queues_from_server(self, packet: Packet, key: u64) -> bool:
        flags, slot = packet.flags, self._table.find(key)
        client_next = packet.acknowledgement if flags & ACK else UNKNOWN
        if flags & RST:
            if slot != ABSENT and self._phase[slot] == ADOPTED:
                self._table.remove(slot)
            elif slot != ABSENT:
                self._table.touch(slot, UNSURE)
        elif flags & SYN:
            self._begin(key, ANSWERED if flags & ACK else OPEN, client_next, end_of(packet))
        elif slot == ABSENT:
            self._begin(key, OPEN, client_next, end_of(packet))
        elif self._phase[slot] == ANSWERED:
            return True
        else:
            self._server_next[slot] = end_of(packet)
            self._follow(slot, OPEN, flags)
        return flags & (SYN | FIN | RST) != 0

    def _is_valid(self, packet: Packet, slot: i64) -> bool:
        if packet.flags & RST:
            return is_near(packet.sequence, self._client_next[slot])
        if self._phase[slot] >= ADOPTED:
            return True
        is_ack = packet.flags & (SYN | ACK) == ACK
        return is_ack and is_near(packet.acknowledgement, self._server_next[slot])

    def _begin(self, key: u64, phase: i64, client_next: i64, server_next: i64) -> None:
        table = self._table
        slot = table.find(key)
        if slot == ABSENT:
            if table.is_full():
                table.remove(table.expendable(UNSURE, ASSURED))
            slot = table.insert(key, UNSURE)
        self._client_next[slot], self._server_next[slot] = client_next, server_next
        self._sent_invalid[slot] = 0
        self._follow(slot, phase, 0)

    def _follow(self, slot: i64, phase: i64, flags: i64) -> None:
        self._phase[slot] = phase
        self._table.touch(slot, ASSURED if phase == OPEN and not flags & (FIN | RST) else UNSURE)


@final
class TcpChains:
    def __init__(self, engine: Engine, leases: SimulatedLeases, rules: Rules) -> None:
        self.matched: i64 = 0  # of the packets that are not queued
        self._engine = engine
        self._context = engine.context
        self._leases = leases
        self._policies = policies_of(engine.context.hosts, 1)
        self._policy = policy = self._policies.default
        self._conntrack = Conntrack(policy)
        self._clients = TtlSet("clients", MAX_SET, policy.known_good_timeout)
        self._dropped = TtlSet("dropped", MAX_SET, DROPPED_SECONDS * SECOND)
        self._refused = TtlSet("refused", MAX_SET, REFUSED_SECONDS * SECOND)
        self._known_adoptions = gcra.Limiter()
        self._data_adoptions = gcra.Limiter()
        self._data_rate: i64 = 1
        self._repeated_adoptions = gcra.Limiter()
        self._proxied: i64 = 0
        self._allowed_syns: i64 = 0
        self._allowed_acks: i64 = 0

    def apply(self, rules: Rules) -> None:
        self._policies = policies_of(self._context.hosts, 1)
        self._policy = self._policies.default
        self._data_rate = data_adoptions_per_second(rules.tcp or TcpRules())

    def judge(self, packet: Packet, now: i64) -> Outcome:
        context = self._context
        direction = context.direction(packet, self._policy.ports)
        if direction == UNRELATED:
            return ACCEPTED
        to_server = direction == TO_SERVER
        if not packet.flags & SYN and self._is_known_the_other_way(packet, to_server):
            to_server = not to_server
        key = self._flow_key(packet, to_server)
        if context.allowed.holds(packet.source if to_server else packet.destination, packet.version):
            return self._judge_allowed(packet, key, to_server, now)
        if to_server:
            return self._judge_from_client(packet, key, now)
        if packet.flags & (RST | ACK) == RST:
            self._refused.add(key, now)
        return self._queue(self._conntrack.queues_from_server(packet, key), now)

    def _judge_from_client(self, packet: Packet, key: u64, now: i64) -> Outcome:
        conntrack, is_syn = self._conntrack, packet.flags & (SYN | ACK | RST) == SYN
        outcome = ACCEPTED if is_syn else self._drop_stray(packet, key, now)
        if outcome is not ACCEPTED:
            return outcome
        is_queued = conntrack.queues_from_client(packet, key)
        if is_syn:
            outcome = self._stand_in(packet, now)
        elif is_queued and packet.flags & (FIN | RST) == 0 and conntrack.is_open(key):
            self._clients.add(self._client_key(packet), now)
        if outcome is ACCEPTED:
            outcome = self._queue(is_queued, now)
        if is_syn and outcome.verdict == DROP and not self._context.drops_arrive:
            conntrack.forget_call(key)
        return outcome

    def _queue(self, is_queued: bool, now: i64) -> Outcome:
        if is_queued:
            return self._engine.judge_packet(now)
        self.matched += 1
        self._context.journal.trace(
            "the kernel would pass it without asking: it neither opens nor closes a connection"
        )
        return ACCEPTED

    def _judge_allowed(self, packet: Packet, key: u64, to_server: bool, now: i64) -> Outcome:
        """A sample of their SYNs, and of their handshakes' ACKs, is queued."""
        count: i64 = 1
        if not to_server:
            self._conntrack.queues_from_server(packet, key)
        elif self._conntrack.queues_from_client(packet, key) and packet.flags & (FIN | RST) == 0:
            self._allowed_syns += packet.flags & SYN != 0
            self._allowed_acks += packet.flags & SYN == 0
            count = self._allowed_syns if packet.flags & SYN else self._allowed_acks
        if count % ALLOWED_SAMPLE == 0:
            return self._engine.judge_packet(now)
        self.matched += 1
        self._context.journal.trace("the client is on the allow list")
        return ACCEPTED

    def _drop_stray(self, packet: Packet, key: u64, now: i64) -> Outcome:
        lease = self._leases.for_service(Action.DROP_STRAYS, packet.destination, packet.destination_port, now)
        if lease is None:
            return ACCEPTED
        if not self._conntrack.is_stray(packet, key) or self._adopts(packet, key, now):
            return ACCEPTED
        policy = self._policies.of(packet.destination)
        if packet.flags & RST and policy.syn_challenge != OFF:  # it is queued first, for an answer
            outcome = self._engine.judge_packet(now, BEFORE_ROUTING)
            if outcome is not reasons.STRAY.dropped:
                return outcome
        lease.count(packet.size)
        why = "it belongs to no connection, and while the attack lasts the kernel would drop it"
        return self._refuse(packet, reasons.STRAY, why, now)

    def _adopts(self, stray: Packet, key: u64, now: i64) -> bool:
        if stray.flags & (SYN | RST | ACK) != ACK:
            return False
        gap, burst = SECOND // ADOPTIONS_PER_SECOND, ADOPTIONS_PER_SECOND
        is_new = not stray.flags & FIN and not self._conntrack.has_flow(key)
        is_known = is_new and self._clients.holds(self._client_key(stray), now)
        if is_known and self._known_adoptions.allows(gap, burst, now):
            return True
        rate = self._data_rate
        if is_new and stray.flags & PSH and self._data_adoptions.allows(SECOND // rate, rate, now):
            return True
        if self._refused.holds(key, now):
            self._refused.add(key, now)
            return False
        return self._comes_again(stray, now) and self._repeated_adoptions.allows(gap, burst, now)

    def _comes_again(self, packet: Packet, now: i64) -> bool:
        """If not, it is dropped, and is remembered so that the next one does."""
        sender = mix(mix_address(self._context.seed, packet.source), u64(packet.source_port))
        was_dropped = self._dropped.holds(sender, now)
        if not was_dropped:
            self._dropped.add(sender, now)
        return was_dropped

    def _stand_in(self, syn: Packet, now: i64) -> Outcome:
        """What the kernel does with a SYN in a worker's place."""
        leases, server, port = self._leases, syn.destination, syn.destination_port
        lease = leases.for_service(Action.DROP_FIRST_SYNS, server, port, now)
        is_stranger = lease is not None and not self._clients.holds(self._client_key(syn), now)
        if lease is not None and is_stranger and not self._comes_again(syn, now):
            lease.count(syn.size)
            return self._refuse(syn, reasons.SYN_RETRY, "the kernel drops a stranger's first SYN", now)
        if (
            self._policy.syn_proxy != ALWAYS
            and leases.for_service(Action.PROXY_SYNS, server, port, now) is None
        ):
            return ACCEPTED
        if self._proxied % PROXY_SAMPLE == 0:
            self._show_proxy_answer(syn, now)
        self._proxied += 1
        why = "syn_proxy is on: the kernel would answer, and connect a real client at once"
        return self._refuse(syn, reasons.SYN_PROXY, why, now)

    def _show_proxy_answer(self, syn: Packet, now: i64) -> None:
        """A sample of SYNPROXY's answers is queued. The engine reads only their ends, flags and window."""
        engine, data, start, end = self._engine, syn.data, syn.start, syn.end
        answer, at = bytearray(data[start:end]), syn.transport_at - start
        first, size = (12, 4) if syn.version == 4 else (8, 16)
        for one, length in ((first, size), (int(at), 2)):
            other = one + length
            answer[one : other + length] = answer[other : other + length] + answer[one:other]
        answer[at + 13 : at + 16] = bytes([SYN | ACK, 0, 0])
        engine.judge(bytes(answer), 0, len(answer), now)
        engine.reader.read(syn, data, start, end)

    def _refuse(self, packet: Packet, reason: Reason, why: str, now: i64) -> Outcome:
        context, outcome = self._context, self._policies.of(packet.destination).outcome(reason)
        client = context.nat64.client(packet.source)
        key = mix_address(context.seed ^ u64(outcome.index), client)
        context.journal.history.note(key, client, full_length(client), outcome, "", 0, 0, now)
        context.journal.trace(why)
        self.matched += 1
        return outcome

    def _is_known_the_other_way(self, packet: Packet, to_server: bool) -> bool:
        """Between two protected hosts the direction is a guess, unless the flow is known."""
        context, version = self._context, packet.version
        are_both = context.protects(packet.source, version) and context.protects(packet.destination, version)
        return are_both and self._conntrack.has_flow(self._flow_key(packet, not to_server))

    def _flow_key(self, packet: Packet, to_server: bool) -> u64:
        client: Address = packet.source if to_server else packet.destination
        server: Address = packet.destination if to_server else packet.source
        client_port = packet.source_port if to_server else packet.destination_port
        port = packet.destination_port if to_server else packet.source_port
        return mix(
            mix_address(mix_address(self._context.seed, client), server), u64(client_port << 16 | port)
        )

    def _client_key(self, packet: Packet) -> u64:
        source = packet.source
        return mix_address(
            self._context.seed, source if is_ipv4(source) else prefix_of(source, CLIENT_LENGTH)
        )
