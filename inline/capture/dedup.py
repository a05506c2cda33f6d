"""Telling a second sighting of one packet from a second packet.

`tcpdump -i any` records a forwarded packet on its way in and again on its way out. A flood can repeat one
packet byte for byte, so being identical proves nothing. What counts is the place, an interface and a
direction: the fifth sighting at one place is a duplicate only if another place has already had five.
"""

from typing import Final, final

from librt.strings import read_u16_be, read_u32_be
from mypy_extensions import i64, u64

from inline.capture.decap import LINUX_SLL, LINUX_SLL2
from inline.capture.frame import Frame
from inline.engine.table import ABSENT, Table, column
from inline.wire.hashing import mix, mix_span
from inline.wire.packet import TCP, UDP

CAPACITY: Final = 1 << 17
CROSSING_NS: Final = 500_000_000  # the longest that a packet takes to cross a host; less than any retry
STACKED_NS: Final = 100_000  # from a port to the bond, bridge or VLAN on top of it
COMPARED: Final = 256  # bytes after the IP header
OUTGOING: Final = 4  # Linux's packet type


@final
class Deduplicator:
    def __init__(self) -> None:
        self.pairs: i64 = 0  # packets seen exactly twice in one place, which may be two interfaces in SLL
        self._packets = Table(CAPACITY)
        self._originals = column(CAPACITY)
        self._first = column(CAPACITY)
        self._last = column(CAPACITY)
        self._last_arrived = column(CAPACITY)
        self._places = Table(CAPACITY)
        self._seen = column(CAPACITY)

    def is_duplicate(self, frame: Frame) -> bool:
        key = _fingerprint(frame.ip_data, frame.ip_start, frame.ip_end)
        packet = self._packet(key, frame.now)
        interface, direction = _place_of(frame)
        place = self._place(mix(mix(key, u64(self._first[packet])), u64(interface << 8 | direction)))
        arrived = frame.link in (LINUX_SLL, LINUX_SLL2) and direction != OUTGOING
        # A packet arrives at a host once, so a later arrival is another packet, on whatever interface.
        anew = arrived and self._last_arrived[packet] == 1 and frame.now - self._last[packet] > STACKED_NS
        if self._seen[place] < self._originals[packet] and not anew:
            self._seen[place] += 1
            return True
        self._originals[packet] += 1
        self._seen[place] = self._originals[packet]
        self._last[packet] = frame.now
        self._last_arrived[packet] = 1 if arrived else 0
        if frame.link == LINUX_SLL:
            self.pairs += 1 if self._seen[place] == 2 else -1 if self._seen[place] == 3 else 0
        return False

    def _packet(self, key: u64, now: i64) -> i64:
        slot = self._packets.find(key)
        if slot == ABSENT:
            slot = self._packets.insert(key)
        else:
            self._packets.touch(slot)
            if now - self._last[slot] <= CROSSING_NS:
                return slot
        self._originals[slot] = self._last_arrived[slot] = 0
        self._first[slot] = self._last[slot] = now
        return slot

    def _place(self, key: u64) -> i64:
        slot = self._places.find(key)
        if slot == ABSENT:
            slot = self._places.insert(key)
            self._seen[slot] = 0
        else:
            self._places.touch(slot)
        return slot


def _place_of(frame: Frame) -> tuple[i64, i64]:
    if frame.link == LINUX_SLL2:
        index = i64(read_u32_be(frame.data, frame.start + 4))
        return frame.interface << 32 | index, frame.data[frame.start + 10]
    if frame.link == LINUX_SLL:
        return frame.interface, frame.data[frame.start + 1]
    return frame.interface, 0


def _fingerprint(data: bytes, at: i64, end: i64) -> u64:
    """Of what forwarding leaves alone: not the hop limit, the traffic class or any checksum."""
    if data[at] >> 4 == 4:
        key = mix_span(mix_span(0, data, at + 2, at + 8), data, at + 12, at + 20)
        protocol, body, size = data[at + 9], at + (data[at] & 0x0F) * 4, i64(read_u16_be(data, at + 2))
    else:
        key = mix_span(mix_span(0, data, at + 4, at + 7), data, at + 8, at + 40)
        protocol, body, size = data[at + 6], at + 40, 40 + i64(read_u16_be(data, at + 4))
    end = min(min(end, at + size), body + COMPARED)
    checksum = min(end, body + (6 if protocol == UDP else 16 if protocol == TCP else COMPARED))
    key = mix_span(key, data, min(body, checksum), checksum)
    return mix_span(key, data, min(checksum + 2, end), end)
