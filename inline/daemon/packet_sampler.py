"""Copies of packets, for evidence and for `top`. Several requests can share the queue's one sample."""

import base64
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

# A large sample goes up in pieces, so that encoding it never pauses the loop for long.
PIECE_PACKETS = 200
PIECE_BYTES = 1 << 17
MAX_SAMPLE_BYTES = 16 << 20

# The wall time in ns, the IP datagram, its size on the wire, and whether it was limited.
Sampled = tuple[int, bytes, int, bool]


class SampledQueue(Protocol):
    def start_sample(self, count: int) -> None: ...
    def take_sample(self) -> list[Sampled]: ...


class SamplePiece(NamedTuple):
    ticket: int
    packets: list[tuple[int, str, int]]  # the time, the datagram in base64, and its size
    more: bool


@dataclass
class _Request:
    ticket: int
    count: int
    deadline: int
    only_limited: bool
    size: int = 0
    packets: deque[Sampled] = field(default_factory=deque)


class QueueSampler:
    def __init__(self, source: SampledQueue) -> None:
        self._source = source
        self._open: list[_Request] = []
        self.finished: deque[_Request] = deque()

    def request(
        self, ticket: int, count: int, deadline: int, now: int, *, only_limited: bool = False
    ) -> None:
        self.collect(now)
        self._open.append(_Request(ticket, count, deadline, only_limited))
        self.collect(now)

    def collect(self, now: int) -> None:
        if not self._open:
            return
        packets = self._source.take_sample()
        for request in list(self._open):
            taken = [each for each in packets if each[3] or not request.only_limited]
            taken = taken[: request.count - len(request.packets)]
            request.packets += taken
            request.size += sum(len(packet[1]) for packet in taken)
            if (
                len(request.packets) == request.count
                or request.size >= MAX_SAMPLE_BYTES
                or now >= request.deadline
            ):
                self._open.remove(request)
                self.finished.append(request)
        # Few of the next packets may be limited, so the copies do not dwindle with what is missing.
        self._source.start_sample(max((request.count for request in self._open), default=0))

    def next_piece(self) -> SamplePiece:
        """Part of the answer to the oldest finished request."""
        request = self.finished[0]
        piece: list[tuple[int, str, int]] = []
        size = 0
        while request.packets and len(piece) < PIECE_PACKETS and size < PIECE_BYTES:
            at, datagram, wire_size, _ = request.packets.popleft()
            piece.append((at, base64.b64encode(datagram).decode(), wire_size))
            size += len(datagram)
        if not request.packets:
            self.finished.popleft()
        return SamplePiece(request.ticket, piece, bool(request.packets))
