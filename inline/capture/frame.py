"""One record of a capture, and what each stage of a replay learns about it."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from inline.engine.outcome import Outcome

# What a frame turned out to hold.
NOT_IP: Final = 0
DATAGRAM: Final = 1  # a whole one, or the first fragment to arrive, which speaks for the rest
FRAGMENT: Final = 2  # takes the verdict of its `leader`, if it has one
DUPLICATE: Final = 3
UNKNOWN_LINK: Final = 4
TOO_DEEP: Final = 5
TOO_SHORT: Final = 6
WAITING: Final = 7  # for the other fragments
UNKNOWN_TYPE: Final = 8  # an EtherType that may well hold IP
KINDS: Final = 9

OVERHEAD: Final = 256  # roughly the bytes that a Frame itself takes


@final
@mypyc_attr(acyclic=True)
class Frame:
    """The captured bytes are `data[start:end]`. Neighbouring frames share `data`, so none is copied."""

    def __init__(self, data: bytes, start: i64, end: i64, size: i64, time: i64, link: i64) -> None:
        self.data = data
        self.start = start
        self.end = end
        self.size = size  # on the wire
        self.time = time  # as recorded, in nanoseconds since 1970
        self.link = link  # a LINKTYPE number
        self.interface: i64 = 0
        self.number: i64 = 0  # from 1
        self.weight: i64 = OVERHEAD  # the memory that keeping this frame can pin

        self.now = time  # on the replay's clock, which never goes back
        self.turn: i64 = 0  # grows in the order of judging
        self.kind: i64 = NOT_IP
        self.wrapped = False  # in PPPoE, MPLS or a tunnel
        self.ip_data = data
        self.ip_start: i64 = 0
        self.ip_end: i64 = 0
        self.tunnel_start: i64 = 0  # of the outermost IP datagram, which is `ip_start` if there is no tunnel
        self.ether_type: i64 = 0  # if it is unknown
        self.pieces: i64 = 1  # a leader stands for this many frames,
        self.pieces_size = size  # and for this many bytes on the wire
        self.leader: Frame | None = None
        self.outcome: Outcome | None = None
        self.slip = b""

    def is_stray_fragment(self) -> bool:
        """Whether it is part of a datagram that could not be put together."""
        return self.kind == FRAGMENT and self.leader is None

    def is_judged(self) -> bool:
        """Whether the engine sees it. Any other frame is accepted, or follows its leader."""
        return self.kind == DATAGRAM or self.is_stray_fragment()

    def raw(self) -> bytes:
        return self.data[self.start : self.end]

    def ip(self) -> bytes:
        """The innermost IP datagram, once `decap.unwrap` has looked for it; empty if there is none."""
        return self.ip_data[self.ip_start : self.ip_end]
