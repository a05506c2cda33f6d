"""The TCP guard. Live, it is shown SYNs, FINs, RSTs and each handshake's last ACK; in replay, everything."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.events import PeerUpdate
from inline.engine.guard import TO_SERVER, UNRELATED, Context, Guard
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.table import ABSENT
from inline.engine.tcp.detector import SERVICE_TOPIC
from inline.engine.tcp.kernel_model import KernelModel
from inline.engine.tcp.metrics import read_metrics
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.reasons import STRAY
from inline.engine.tcp.segment import Segment
from inline.engine.tcp.tracker import Tracker
from inline.metrics import MetricSample
from inline.rules import Rules
from inline.units import SECOND
from inline.wire.address import Address, address_text
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import SYN, Packet

TICK: Final = SECOND // 10
EXPIRIES_PER_TICK: Final = 16_384  # about a millisecond's work


@final
class TcpGuard(Guard):
    def __init__(self, context: Context, rules: Rules) -> None:
        super().__init__(context)
        self._policy = Policy(rules, context.workers)
        self._tracker = Tracker(context, self._policy)
        self._conntrack = None if context.live else KernelModel(self._policy.max_table_size)
        self._segment = Segment()
        self._ticked: i64 = -1

    def apply(self, rules: Rules) -> None:
        self._policy = Policy(rules, self.context.workers)
        self._tracker.apply(self._policy)

    def judge(self, packet: Packet, now: i64) -> Outcome:
        direction = self.context.direction(packet, self._policy.ports)
        if direction == UNRELATED:
            return ACCEPTED
        self.matched += 1
        segment, to_server = self._segment, direction == TO_SERVER
        if not packet.flags & SYN and self._is_known_the_other_way(packet, to_server):
            to_server = not to_server
        if to_server:
            self._identify(
                packet.source, packet.source_port, packet.destination, packet.destination_port, now
            )
        else:
            self._identify(
                packet.destination, packet.destination_port, packet.source, packet.source_port, now
            )
        if self.context.journal.explaining:
            self._introduce(to_server)
        if self.context.allowed.holds(segment.client, packet.version):
            self.context.journal.trace("the client is on the allow list")
            return ACCEPTED
        conntrack = self._conntrack
        if conntrack is not None:
            return self._judge_recorded(packet, conntrack, to_server, now)
        return self._judge_queued(packet, to_server, now)

    def tick(self, now: i64) -> None:
        elapsed = TICK if self._ticked < 0 else now - self._ticked
        self._ticked = now
        # A gap in a capture stands for many ticks. Live, a late tick must not make the next one later.
        if self.context.live:
            elapsed = min(elapsed, 2 * TICK)
        budget = EXPIRIES_PER_TICK * max(elapsed // TICK, 1)
        tracker = self._tracker
        tracker.connections.expire(now, budget)
        tracker.admission.known_good.tick(now, budget)
        tracker.ipvs.tick(now, elapsed)
        tracker.detector.tick(now)

    def receive(self, update: PeerUpdate, now: i64) -> None:
        if update.topic == SERVICE_TOPIC:
            self._tracker.detector.receive(update, now)

    def metrics(self) -> list[MetricSample]:
        return read_metrics(self._tracker)

    def _is_known_the_other_way(self, packet: Packet, to_server: bool) -> bool:
        """Between two protected hosts the direction is a guess, unless the handshake was seen."""
        context = self.context
        if not (
            context.protects(packet.source, packet.version)
            and context.protects(packet.destination, packet.version)
        ):
            return False
        client, server = packet.source, packet.destination
        client_port, port = packet.source_port, packet.destination_port
        if to_server:
            client, server, client_port, port = server, client, port, client_port
        ends = mix_address(context.seed, client) ^ self._tracker.detector.key_of(server, port)
        key, conntrack = mix(ends, u64(client_port)), self._conntrack
        if conntrack is not None:
            return conntrack.has_flow(key)
        return self._tracker.connections.table.find(key) != ABSENT

    def _identify(self, client: Address, client_port: i64, server: Address, port: i64, now: i64) -> None:
        segment, detector = self._segment, self._tracker.detector
        segment.client = client
        segment.client_key = mix_address(self.context.seed, client)
        segment.service_key = detector.key_of(server, port)
        segment.key = mix(segment.client_key ^ segment.service_key, u64(client_port))
        segment.service = detector.service(segment.service_key, server, port, now)

    def _judge_queued(self, packet: Packet, to_server: bool, now: i64) -> Outcome:
        if to_server:
            return self._tracker.from_client(packet, self._segment, now)
        self._tracker.from_server(packet, self._segment, now)
        return ACCEPTED

    def _judge_recorded(self, packet: Packet, conntrack: KernelModel, to_server: bool, now: i64) -> Outcome:
        segment, tracker = self._segment, self._tracker
        if not to_server:
            is_queued = conntrack.queues_from_server(packet, segment.key)
        elif tracker.detector.drops_strays(segment.service, now) and conntrack.is_stray(
            packet, segment.key, now
        ):
            self.context.journal.trace(
                "it belongs to no connection, and while the attack lasts the kernel would drop it"
            )
            return tracker.admission.refuse(segment, STRAY, 0, 0, now)
        else:
            is_queued = conntrack.queues_from_client(packet, segment.key)
        if is_queued:
            return self._judge_queued(packet, to_server, now)
        self.context.journal.trace(
            "the kernel would pass it without asking: it neither opens nor closes a connection"
        )
        return ACCEPTED

    def _introduce(self, to_server: bool) -> None:
        service, client = self._segment.service, address_text(self._segment.client)
        ends = f"{client} to the service {service.name()}" if to_server else f"{service.name()} to {client}"
        condition = "under attack" if service.is_attacked else "alert" if service.is_alert else "calm"
        self.context.journal.trace(f"TCP from {ends}")
        self.context.journal.trace(
            f"the service is {condition}, with {service.half_open()} handshakes half-open;"
            f" max_half_open is {self._policy.max_half_open}"
        )
