"""SYN floods from addresses on the rules' allow list. They are never stopped, but the operator is told."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import Alarm, SlidingCounter
from inline.engine.attack_counter import AttackCounter
from inline.engine.guard import Context
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.segment import Segment
from inline.units import SECOND
from inline.wire.address import address_text
from inline.wire.packet import ACK, FIN, RST, SYN, Packet

ALLOWED_SAMPLE: Final = 16  # the chains queue one in this many of their SYNs, and of their handshakes' ACKs


@final
class AllowedFlood:
    def __init__(self, context: Context) -> None:
        self._journal = context.journal
        self._alarm = Alarm()
        self._syns = SlidingCounter(buckets=8)
        self._finished = SlidingCounter(buckets=8)

    def count(self, packet: Packet, segment: Segment, policy: Policy, now: i64) -> None:
        if packet.flags & (SYN | FIN | RST | ACK) == ACK:
            self._finished.count(ALLOWED_SAMPLE, now)
        if packet.flags & (SYN | RST | ACK) != SYN:
            return
        syns, attack = self._syns.count(ALLOWED_SAMPLE, now), self._alarm.counter
        if attack is not None:
            attack.add(ALLOWED_SAMPLE, ALLOWED_SAMPLE * packet.size, now, now)
        # Both counts are samples, so the margin is wide. A crowd's first handshakes need time to finish.
        unfinished = syns - 4 * self._finished.count(0, now)
        is_lasting = self._syns.older_than(SECOND // 2) > 0
        if is_lasting and self._alarm.measure(unfinished, policy.max_unserved, now) and attack is None:
            attack = AttackCounter("allowed_syn_flood", segment.service_name(), "tcp")
            attack.vector = "SYN flood"
            attack.add(syns, syns * packet.size, now - self._syns.age_of_oldest(), now)
            detail = f"it is not stopped, because decisions.allow holds {address_text(segment.client)}"
            self._alarm.start(attack, detail, self._journal, now)

    def tick(self, policy: Policy, now: i64) -> None:
        if not self._alarm.is_held(policy.hold, now):
            self._alarm.end("handshakes are finishing again", self._journal, now)
