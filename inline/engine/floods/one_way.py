"""Traffic that only looks unsolicited, because the host's replies go around the gateway.

Conntrack sees half of such a connection, and takes every packet of it for a stranger's. Two things give it
away: the TCP guard's finding that a server's handshakes finish with no reply in sight, and a flow whose
sequence numbers move steadily on, as a long transfer's do and a flood's do not.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.table import ABSENT, Table, column
from inline.engine.tcp.sequence import WRAP
from inline.engine.ttl_set import TtlSet
from inline.units import SECOND
from inline.wire.address import Address
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import Packet

MAX_HOSTS: Final = 4096
HOST_TIMEOUT: Final = 120 * SECOND
MAX_FLOWS: Final = 4096
LONGEST_STEP: Final = 1 << 26  # bytes between two samples of one flow


@final
class OneWay:
    def __init__(self, seed: u64) -> None:
        self._seed = seed
        self._hosts = TtlSet("flood_one_way_hosts", MAX_HOSTS, HOST_TIMEOUT)
        self._flows = Table(MAX_FLOWS)
        self._sequence = column(MAX_FLOWS)
        self._acknowledgement = column(MAX_FLOWS)

    def add_host(self, address: Address, now: i64) -> None:
        self._hosts.add(mix_address(self._seed, address), now)

    def has_host(self, address: Address, now: i64) -> bool:
        return self._hosts.holds(mix_address(self._seed, address), now)

    def follow(self, packet: Packet) -> bool:
        """Note a sampled ACK, and say whether it carries on from the last one of its flow."""
        ends = mix_address(mix_address(self._seed, packet.source), packet.destination)
        key = mix(ends, u64(packet.source_port << 16 | packet.destination_port))
        slot = self._flows.find(key)
        carries_on = False
        if slot == ABSENT:
            slot = self._flows.insert(key)
        else:
            self._flows.touch(slot)
            sent = (packet.sequence - self._sequence[slot]) & WRAP
            received = (packet.acknowledgement - self._acknowledgement[slot]) & WRAP
            carries_on = 0 < sent + received < LONGEST_STEP
        self._sequence[slot], self._acknowledgement[slot] = packet.sequence, packet.acknowledgement
        return carries_on
