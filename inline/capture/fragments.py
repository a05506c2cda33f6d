"""Reassembly, as the kernel does it before the queue.

Frames wait in line behind a fragment until its datagram is whole or given up. So each datagram is judged at
the time of its first fragment, and what waits is bounded by the weight of the line.
"""

from collections import deque
from typing import Final, final

from librt.strings import read_u16_be
from mypy_extensions import i64

from inline.capture.decap import MAX_DEPTH, unwrap_datagram
from inline.capture.frame import DATAGRAM, FRAGMENT, TOO_DEEP, WAITING, Frame
from inline.units import SECOND
from inline.wire.fast import DESTINATION_OPTIONS, HOP_BY_HOP, ROUTING
from inline.wire.packet import UDP

PATIENCE_NS: Final = 30 * SECOND  # the kernel's ipfrag_time
MAX_WEIGHT: Final = 1 << 25
MAX_DATAGRAM: Final = 65535

FRAGMENT_HEADER: Final = 44


@final
class Piece:
    """`header` is what the whole datagram would begin with, but for its length."""

    def __init__(self, key: bytes, header: bytes, protocol: i64, offset: i64, size: i64, more: bool) -> None:
        self.key = key
        self.header = header
        self.protocol = protocol
        self.offset = offset
        self.size = size
        self.more = more
        self.payload = b""  # shorter than `size` if the snap length cut it

    def identification(self) -> int:
        return int.from_bytes(self.key[: 2 if self.header[0] >> 4 == 4 else 4])


@final
class Datagram:
    def __init__(self, key: bytes) -> None:
        self.key = key
        self.frames: list[Frame] = []
        self.pieces: dict[int, Piece] = {}
        self.received: i64 = 0
        self.size: i64 = -1  # of the payload, once the last piece is here

    def add(self, frame: Frame, piece: Piece) -> None:
        self.frames.append(frame)
        if piece.offset not in self.pieces:
            self.pieces[piece.offset] = piece
            self.received += piece.size
            if not piece.more:
                self.size = piece.offset + piece.size

    def is_sound(self) -> bool:
        """Whether the pieces meet with no gap and no overlap."""
        reached: i64 = 0
        for offset in sorted(self.pieces):
            if offset != reached:
                return False
            reached += self.pieces[offset].size
        return reached == self.size

    def join(self, size: i64) -> bytes:
        """As much as runs on from the start, under a header that gives `size`. Empty if that is too big."""
        header = self.pieces[0].header
        parts, reached = [], 0
        while reached in self.pieces and self.pieces[reached].payload:
            parts.append(self.pieces[reached].payload)
            reached += len(parts[-1])
        length_at, length = (2, len(header) + size) if header[0] >> 4 == 4 else (4, len(header) - 40 + size)
        if length > MAX_DATAGRAM:
            return b""
        return b"".join([header[:length_at], int(length).to_bytes(2, "big"), header[length_at + 2 :], *parts])


@final
class Reassembler:
    def __init__(self) -> None:
        self.headless: i64 = 0  # fragments that make no datagram
        self.partial: i64 = 0  # datagrams judged by their beginning
        self.incomplete: i64 = 0  # the fragments of both
        self._datagrams: dict[bytes, Datagram] = {}
        self._awaited: dict[int, Datagram] = {}  # by the turn of each waiting frame
        self._line: deque[Frame] = deque()
        self._blocked = False
        self._turn: i64 = 0  # the weight of every frame so far

    def push(self, frame: Frame, ready: list[Frame]) -> None:
        """Take an unwrapped frame, and add to `ready` those that no longer wait."""
        self._turn += frame.weight
        frame.turn = self._turn
        if self._blocked:
            self._release(ready, frame.now)
        if frame.kind == DATAGRAM:
            self._collect(frame, 0)
        if self._blocked or frame.kind == WAITING:
            self._line.append(frame)
            self._blocked = True
        else:
            ready.append(frame)

    def finish(self, ready: list[Frame]) -> None:
        self._turn += MAX_WEIGHT + 1
        self._release(ready, 0)

    def _release(self, ready: list[Frame], now: i64) -> None:
        while self._line:
            frame = self._line[0]
            if frame.kind != WAITING:
                ready.append(self._line.popleft())
            elif now - frame.now > PATIENCE_NS or self._turn - frame.turn > MAX_WEIGHT:
                self._give_up(self._awaited[frame.turn])
            else:
                return
        self._blocked = False

    def _collect(self, frame: Frame, depth: i64) -> None:
        piece = piece_of(frame.ip_data, frame.ip_start, frame.ip_end)
        if piece is None:
            return
        if depth == MAX_DEPTH:
            frame.kind = TOO_DEEP
            return
        datagram = self._datagrams.get(piece.key)
        if datagram is not None and piece.offset == 0 and 0 in datagram.pieces:
            # The identification came round again, or a flood never changes it.
            self._give_up(datagram)
            datagram = None
        if datagram is None:
            datagram = self._datagrams[piece.key] = Datagram(piece.key)
        datagram.add(frame, piece)
        frame.kind = WAITING
        self._awaited[frame.turn] = datagram
        if 0 <= datagram.size <= datagram.received:
            self._close(datagram, datagram.join(datagram.size) if datagram.is_sound() else b"", depth)

    def _give_up(self, datagram: Datagram) -> None:
        """A filter such as `port 53` keeps first fragments only. UDP's own length tells what is missing."""
        first, joined = datagram.pieces.get(0), b""
        if first is not None and first.protocol == UDP and len(first.payload) >= 8:
            joined = datagram.join(i64(read_u16_be(first.payload, 4)))
            self.partial += 1 if joined else 0
        self.incomplete += len(datagram.frames) if joined else 0
        self._close(datagram, joined, MAX_DEPTH - 1)

    def _close(self, datagram: Datagram, joined: bytes, depth: i64) -> None:
        del self._datagrams[datagram.key]
        leader = min(datagram.frames, key=_turn_of)
        for frame in datagram.frames:
            del self._awaited[frame.turn]
            frame.kind = FRAGMENT
            frame.leader = leader if joined and frame is not leader else None
        if not joined:
            self.headless += len(datagram.frames)
            self.incomplete += len(datagram.frames)
            return
        for frame in datagram.frames:
            if frame is not leader:
                leader.pieces += frame.pieces
                leader.pieces_size += frame.pieces_size
        unwrap_datagram(leader, joined)
        if leader.kind == DATAGRAM:
            self._collect(leader, depth + 1)  # a tunnel's fragments may carry a fragment


def _turn_of(frame: Frame) -> int:
    return frame.turn


def piece_of(data: bytes, at: i64, end: i64) -> Piece | None:
    """None if the IP datagram is not a fragment."""
    return _ipv4_piece(data, at, end) if data[at] >> 4 == 4 else _ipv6_piece(data, at, end)


def _ipv4_piece(data: bytes, at: i64, end: i64) -> Piece | None:
    field = i64(read_u16_be(data, at + 6))
    if field & 0x3FFF == 0:
        return None
    body, stop = at + (data[at] & 0x0F) * 4, at + i64(read_u16_be(data, at + 2))
    if body < at + 20 or body > min(stop, end):
        return None
    key = data[at + 4 : at + 6] + data[at + 9 : at + 10] + data[at + 12 : at + 20]
    header = data[at : at + 6] + b"\0\0" + data[at + 8 : body]
    piece = Piece(key, header, data[at + 9], (field & 0x1FFF) * 8, stop - body, field & 0x2000 != 0)
    piece.payload = data[body : min(stop, end)]
    return piece


def _ipv6_piece(data: bytes, at: i64, end: i64) -> Piece | None:
    stop = at + 40 + i64(read_u16_be(data, at + 4))
    end = min(stop, end)
    named_at, header_at = at + 6, at + 40
    while header_at + 8 <= end and data[named_at] in (HOP_BY_HOP, ROUTING, DESTINATION_OPTIONS):
        named_at, header_at = header_at, header_at + 8 + data[header_at + 1] * 8
    body = header_at + 8
    if body > end or data[named_at] != FRAGMENT_HEADER:
        return None
    field = i64(read_u16_be(data, header_at + 2))
    key = data[header_at + 4 : body] + data[at + 8 : at + 40]
    header = data[at:named_at] + data[header_at : header_at + 1] + data[named_at + 1 : header_at]
    piece = Piece(key, header, data[header_at], field & 0xFFF8, stop - body, field & 1 != 0)
    piece.payload = data[body:end]
    return piece
