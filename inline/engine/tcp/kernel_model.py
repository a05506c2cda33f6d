"""The kernel's part, for replay: which packets `tcp_chains` would queue, and which are strays.

Flows follow the recording, whatever the verdicts, because recorded hosts cannot react to a drop.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine import gcra
from inline.engine.table import ABSENT, Table, column
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.sequence import UNKNOWN, end_of, is_near
from inline.units import SECOND
from inline.wire.packet import ACK, FIN, RST, SYN, Packet

KNOWN_ADOPTIONS_PER_SECOND: Final = 5000  # see `kernel.firewall.tcp_chains`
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
class KernelModel:
    def __init__(self, policy: Policy) -> None:
        size = max(policy.max_table_size, MIN_FLOWS)
        self.policy = policy
        self._table = Table(size, 2)
        self._phase = column(size)
        self._client_next = column(size)
        self._server_next = column(size)
        self._sent_invalid = column(size)
        self._adoptions = gcra.Limiter()
        self._known_adoptions = gcra.Limiter()

    def has_flow(self, key: u64) -> bool:
        return self._table.find(key) != ABSENT

    def is_stray(self, packet: Packet, key: u64, is_known_good: bool, now: i64) -> bool:
        """For a client's packet, while strays are being dropped."""
        if packet.flags & (SYN | ACK | RST) == SYN:
            return False
        slot = self._table.find(key)
        if slot != ABSENT:
            return not self._is_valid(packet, slot)
        if packet.flags & (SYN | FIN | RST | ACK) != ACK:
            return True
        known_rate, rate = KNOWN_ADOPTIONS_PER_SECOND, self.policy.adoptions_per_second
        if is_known_good and self._known_adoptions.allows(SECOND // known_rate, known_rate, now):
            return False
        return not (packet.flags & PSH and self._adoptions.allows(SECOND // rate, rate, now))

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
