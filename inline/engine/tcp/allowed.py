"""SYN floods from addresses on the rules' allow list. They are never stopped, but the operator is told."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.attack_counter import AttackCounter
from inline.engine.guard import Context
from inline.engine.tcp.names import target_text
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.segment import Segment
from inline.units import SECOND
from inline.wire.address import address_text, full_length
from inline.wire.packet import ACK, FIN, RST, SYN, Packet

ALLOWED_SAMPLE: Final = 16  # the chains queue one in this many of their SYNs, and of their handshakes' ACKs


@final
class AllowedFlood:
    def __init__(self, context: Context) -> None:
        self._journal = context.journal
        self._attack: AttackCounter | None = None
        self._since: i64 = LONG_AGO
        self._syns: i64 = 0
        self._finished: i64 = 0
        self._flooded_at: i64 = LONG_AGO

    def count(self, packet: Packet, segment: Segment, policy: Policy, now: i64) -> None:
        if now - self._since >= 2 * SECOND:
            self._since, self._syns, self._finished = now, 0, 0
        if packet.flags & (SYN | FIN | RST | ACK) == ACK:
            self._finished += ALLOWED_SAMPLE
        if packet.flags & (SYN | RST | ACK) != SYN:
            return
        self._syns += ALLOWED_SAMPLE
        attack = self._attack
        if attack is not None:
            attack.add(ALLOWED_SAMPLE, ALLOWED_SAMPLE * packet.size, now, now)
        if self._syns < policy.max_unserved + 4 * self._finished or now - self._since < SECOND // 2:
            return
        self._flooded_at = now
        if attack is None:
            target = target_text(segment.server, full_length(segment.server), segment.port)
            attack = self._attack = AttackCounter("allowed_syn_flood", target, "tcp")
            attack.vector = "SYN flood"
            attack.add(self._syns, self._syns * packet.size, self._since, now)
            detail = f"it is not stopped, because decisions.allow holds {address_text(segment.client)}"
            self._journal.start_attack(attack, detail, now)

    def tick(self, policy: Policy, now: i64) -> None:
        attack = self._attack
        if attack is not None and now - self._flooded_at > policy.hold + 2 * SECOND:
            self._attack = None
            self._journal.end_attack(attack, "handshakes are finishing again", now)
