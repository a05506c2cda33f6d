"""A model of pf's `keep state` for TCP, as it stands before the clients of an OPNsense or pfSense network.

It has the behaviour that matters to a challenge. pf believes the first packet from the server's side whose
acknowledgement is within about 64 KiB of the client's number, and from then on holds that side to it. It
passes a reset only with the exact number. A packet that does not fit during the handshake is dropped, is
answered with pf's own reset, and is forgotten.
"""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from inline.lab.link import addresses, parts
from inline.lab.stamp import tcp
from inline.units import SECOND
from inline.wire.packet import ACK, FIN, RST, SYN, TCP

SKEW = 0xFFFF + 1500  # how far an acknowledgement may be from what the other side has sent
WINDOW_SCALE = 3  # the option's kind
OPENING, ESTABLISHED, CLOSED = 30 * SECOND, 86_400 * SECOND, 90 * SECOND  # how long an idle state lasts


class Sent(NamedTuple):
    onward: list[bytes]
    back: list[bytes]  # to where the packet came from


class Segment(NamedTuple):
    source: tuple[bytes, int]
    destination: tuple[bytes, int]
    sequence: int
    acknowledgement: int
    flags: int
    window: int
    length: int  # in sequence numbers
    scale: int | None


@dataclass
class Side:
    sent: int | None = None  # the number after its last; None until it has been heard
    may_send: int | None = None  # up to here, by the other side's windows
    window: int = 1
    scale: int | None = None
    is_acknowledged: bool = False
    is_closed: bool = False


@dataclass
class State:
    client: Side = field(default_factory=Side)
    server: Side = field(default_factory=Side)
    until: int = 0

    def is_closed(self):
        return self.client.is_closed and self.server.is_closed

    def lifetime(self):
        is_open = self.client.is_acknowledged and self.server.is_acknowledged
        return CLOSED if self.is_closed() else ESTABLISHED if is_open else OPENING


class Pf:
    """Clients may open TCP connections, and nobody else may. Other protocols pass. Times are nanoseconds."""

    def __init__(self):
        self._states = {}

    def from_client(self, packet, now):
        if parts(packet)[0] != TCP:
            return Sent([packet], [])
        segment = _read(packet)
        ends = segment.source, segment.destination
        state = self._find(ends, now)
        if segment.flags & (SYN | ACK) == SYN and (state is None or state.is_closed()):
            state = self._states[ends] = State()
        return _track(state, state.client, state.server, packet, segment, now) if state else Sent([], [])

    def from_outside(self, packet, now):
        if parts(packet)[0] != TCP:
            return Sent([packet], [])
        segment = _read(packet)
        state = self._find((segment.destination, segment.source), now)
        return _track(state, state.server, state.client, packet, segment, now) if state else Sent([], [])

    def _find(self, ends, now):
        state = self._states.get(ends)
        return state if state and now < state.until else None


def _track(state, sender, receiver, packet, segment, now):
    if sender.sent is None:
        sender.sent, sender.scale = segment.sequence, segment.scale
        sender.may_send = segment.sequence + segment.length + receiver.window
    is_scaled = None not in (sender.scale, receiver.scale) and not segment.flags & SYN
    scale = sender.scale if is_scaled else 0
    if not _fits(segment, sender, receiver, scale):
        if receiver.sent is None or sender.is_acknowledged or receiver.is_acknowledged:
            return Sent([], [])
        sender.sent = None
        reset = tcp(segment.destination, segment.source, "R", segment.acknowledgement)
        return Sent([], [] if segment.flags & RST else [reset])

    sender.sent += max(_ahead(segment.sequence + segment.length, sender.sent), 0) * (segment.length > 0)
    sender.window = max(sender.window, segment.window << scale)
    if segment.flags & ACK and receiver.sent is not None:
        receiver.is_acknowledged = True
        receiver.may_send += max(_ahead(segment.acknowledgement + sender.window, receiver.may_send), 0)
    sender.is_closed |= bool(segment.flags & (FIN | RST))
    receiver.is_closed |= bool(segment.flags & RST)
    state.until = now + state.lifetime()
    return Sent([packet], [])


def _fits(segment, sender, receiver, scale):
    if segment.flags & RST and abs(_ahead(segment.sequence, sender.sent)) > 1:
        return False
    if segment.length and (
        _ahead(segment.sequence + segment.length, sender.may_send) > 0
        or _ahead(sender.sent, segment.sequence) > receiver.window
    ):
        return False
    if not segment.flags & ACK or receiver.sent is None:
        return True
    return -SKEW <= _ahead(receiver.sent, segment.acknowledgement) <= SKEW << scale


def _ahead(number, of):
    """How far one sequence number is ahead of another. Behind is negative."""
    return (number - of + 2**31) % 2**32 - 2**31


def _read(packet):
    (source, destination), segment = addresses(packet), parts(packet)[2]
    source_port, port, sequence, acknowledgement, offset, flags, window = struct.unpack_from(
        "!HHIIBBH", segment
    )
    header = (offset >> 4) * 4
    length = len(segment) - header + bool(flags & SYN) + bool(flags & FIN)
    scale = _scale_in(segment[20:header]) if flags & SYN else None
    ends = (source, source_port), (destination, port)
    return Segment(*ends, sequence, acknowledgement, flags, window, length, scale)


def _scale_in(options):
    while len(options) > 2 and options[0]:
        if options[0] == WINDOW_SCALE:
            return options[2]
        options = options[1 if options[0] == 1 else max(options[1], 2) :]
    return None
