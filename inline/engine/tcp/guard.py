"""The TCP guard. It is shown SYNs, FINs, RSTs and each handshake's last ACK."""

from typing import Any, Final, final

from mypy_extensions import i64, u64

from inline.engine.events import PeerUpdate, Saved
from inline.engine.guard import TO_SERVER, UNRELATED, Context, Guard
from inline.engine.leases import Action, Count
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.table import ABSENT
from inline.engine.tcp import offload
from inline.engine.tcp.allowed import AllowedFlood
from inline.engine.tcp.metrics import read_metrics
from inline.engine.tcp.policy import challenges_anywhere, policies_of
from inline.engine.tcp.reasons import CHALLENGE_ANSWER, STRAY
from inline.engine.tcp.segment import CLIENT_LENGTH, Segment
from inline.engine.tcp.target import SERVICE
from inline.engine.tcp.tracker import Tracker
from inline.metrics import MetricSample
from inline.rules import Rules
from inline.units import SECOND
from inline.wire.address import Address, address_of, address_text, is_ipv4, prefix_of, same
from inline.wire.hashing import mix, mix_address, mix_bytes
from inline.wire.packet import ACK, BEFORE_ROUTING, RST, SYN, Packet
from inline.wire.tcp_reply import tcp_reply

TICK: Final = SECOND // 10
EXPIRIES_PER_TICK: Final = 16_384  # about a millisecond's work
PHASE_WORDS: Final = ("calm", "alert", "under attack")


@final
class TcpGuard(Guard):
    def __init__(self, context: Context, rules: Rules) -> None:
        super().__init__(context)
        self._policies = policies_of(context.hosts, context.workers)
        self._policy = self._policies.default
        self._challenges = challenges_anywhere(rules)
        self._tracker = Tracker(context, self._policies)
        self._targets = self._tracker.detector.targets
        self._allowed_flood = AllowedFlood(context)
        self._segment = Segment(self._policy)
        self._ticked: i64 = -1

    def apply(self, rules: Rules) -> None:
        self._policies = policies_of(self.context.hosts, self.context.workers)
        self._policy, self._challenges = self._policies.default, challenges_anywhere(rules)
        self._segment.policy, self._segment.host_key = self._policy, 0
        self._tracker.apply(self._policies)

    def judge(self, packet: Packet, now: i64) -> Outcome:
        if packet.flags & RST and self._challenges:
            outcome = self._judge_as_answer(packet, now)
            if outcome is not ACCEPTED:
                self.matched += 1
                return outcome
        direction = self.context.direction(packet, self._policy.ports)
        if direction == UNRELATED:
            return ACCEPTED
        self.matched += 1
        to_server = direction == TO_SERVER
        if not packet.flags & SYN and self._is_known_the_other_way(packet, to_server):
            to_server = not to_server
        self._identify(packet, to_server)
        segment = self._segment
        segment.service = self._targets.find(segment.service_key, now)
        if self.context.journal.explaining:
            self._introduce(to_server, now)
        if self.context.allowed.holds(packet.source if to_server else packet.destination, packet.version):
            self.context.journal.trace("the client is on the allow list")
            if to_server:
                self._allowed_flood.count(packet, segment, segment.policy, now)
            return ACCEPTED
        if to_server:
            return self._tracker.from_client(packet, segment, now)
        return self._tracker.from_server(packet, segment, now)

    def reply(self, packet: Packet) -> bytes:
        """The reset to a SYN-ACK, or the challenge to a SYN, which now bears the address that was called."""
        if packet.flags & ACK:
            return tcp_reply(packet, RST, packet.acknowledgement, 0)
        segment, now = self._segment, self._ticked
        defender = self._targets.defender(segment, now)
        attack = None if defender is None else defender.alarm.counter
        if attack is not None and not attack.public_address and not same(packet.destination, segment.server):
            attack.public_address = address_text(packet.destination)
        challenger = self._tracker.admission.challenger
        # On a one-way route real resets are invalid too, and no DNAT or stateful rule loses an answer.
        if segment.service is None or not segment.service.route.is_one_way:
            challenger.listen(packet.destination, packet.destination_port, now)
        return challenger.challenge(packet, segment.source_key)

    def tick(self, now: i64) -> None:
        # A late tick must not make the next one later.
        elapsed = TICK if self._ticked < 0 else min(now - self._ticked, 2 * TICK)
        self._ticked = now
        budget = EXPIRIES_PER_TICK * max(elapsed // TICK, 1)
        tracker = self._tracker
        tracker.connections.expire(now, budget)
        tracker.admission.clients.tick(now, budget)
        tracker.ipvs.tick(now, elapsed)
        tracker.detector.tick(now)
        self._allowed_flood.tick(self._policy, now)

    def receive(self, update: PeerUpdate, now: i64) -> None:
        self._tracker.detector.receive(update, now)

    def restore(self, saved: Saved, now: i64) -> None:
        self._tracker.detector.restore(saved, now)
        self._tracker.admission.clients.restore(saved, now)

    def charge(self, count: Count, subject: Any, now: i64) -> None:
        action, match, detector = count.lease.action, count.lease.match, self._tracker.detector
        is_ours = action is Action.DROP_STRAYS or action in offload.ACTIONS
        if not is_ours or match.to is None or count.packets == 0:
            return
        if not count.lease.is_for_one_service:
            wide = None if subject is None else self._targets.find(u64(subject), now)
            if wide is not None:
                detector.offload.charge(wide, count, now)
            return
        service = self._targets.open(SERVICE, address_of(match.to[0]), match.ports[0][0], False, now)
        if action is Action.DROP_STRAYS:
            detector.strays.charge(service, count, now)
        else:
            detector.offload.charge(service, count, now)

    def share_syn_cache(self, cells: memoryview) -> None:
        """From now on, keep the SYN cache where the kernel does."""
        self._tracker.admission.syn_cache.share(cells)

    def metrics(self) -> list[MetricSample]:
        return read_metrics(self._tracker)

    def _judge_as_answer(self, packet: Packet, now: i64) -> Outcome:
        """An answer goes to the address that the client used, which behind DNAT is no protected server's."""
        self._identify(packet, True)
        # To accept a packet that was queued this early would take it past the operator's own rules.
        is_early = packet.hook == BEFORE_ROUTING
        if self._tracker.admission.take_answer(self._segment, packet.sequence, now):
            is_final = is_early and not self.context.drops_arrive
            return CHALLENGE_ANSWER.dropped if is_final else self._segment.policy.outcome(CHALLENGE_ANSWER)
        return STRAY.dropped if is_early else ACCEPTED

    def _is_known_the_other_way(self, packet: Packet, to_server: bool) -> bool:
        """Between two protected hosts the direction is a guess, unless the handshake was seen."""
        context, version = self.context, packet.version
        if not (context.protects(packet.source, version) and context.protects(packet.destination, version)):
            return False
        self._identify(packet, not to_server)
        return self._tracker.connections.table.find(self._segment.key) != ABSENT

    def _identify(self, packet: Packet, to_server: bool) -> None:
        segment, seed = self._segment, self.context.seed
        source: Address = packet.source if to_server else packet.destination
        segment.client_port = packet.source_port if to_server else packet.destination_port
        segment.server = packet.destination if to_server else packet.source
        segment.port = packet.destination_port if to_server else packet.source_port
        segment.client = source
        segment.client_key = segment.source_key = mix_address(seed, source)
        segment.family_key = seed ^ u64(packet.version)
        if packet.version == 6:
            client = segment.client = self.context.nat64.client(source)
            segment.client_key = mix_address(
                seed, client if is_ipv4(client) else prefix_of(client, CLIENT_LENGTH)
            )
        if self._policies.differs:
            host = self.context.hosts.index_of(segment.server)
            label = self._policies.label_at(host)
            segment.policy = self._policies.at(host)
            segment.host_key = mix_bytes(seed, label) if len(label) else u64(0)
        segment.service_key = self._targets.service_key(segment.server, segment.port)
        segment.key = mix(segment.source_key ^ segment.service_key, u64(segment.client_port))

    def _introduce(self, to_server: bool, now: i64) -> None:
        segment, trace = self._segment, self.context.journal.trace
        client, service = address_text(segment.client), segment.service_name()
        trace(
            f"TCP from {client} to the service {service}" if to_server else f"TCP from {service} to {client}"
        )
        if segment.policy is not self._policy:
            trace(f'the rules of host "{self.context.hosts.name_of(segment.server)}" apply')
        target = self._targets.defender(segment, now) or segment.service
        subject = "the service" if target is None or target.scope == SERVICE else target.name()
        phase, half_open = (0, 0) if target is None else (int(target.phase), int(target.half_open.total))
        trace(
            f"{subject} is {PHASE_WORDS[phase]}, with {half_open} handshakes half-open;"
            f" max_half_open is {segment.policy.max_half_open}"
        )
