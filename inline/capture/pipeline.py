"""The stages between a capture and the engine, joined up."""

from collections.abc import Iterator
from typing import final

from mypy_extensions import i64

from inline.capture.decap import LINUX_SLL, LINUX_SLL2, unwrap
from inline.capture.dedup import Deduplicator
from inline.capture.fragments import Reassembler
from inline.capture.frame import DATAGRAM, DUPLICATE, UNKNOWN_LINK, UNKNOWN_TYPE, Frame
from inline.capture.merge import Captures
from inline.capture.order import TimeOrder


@final
class Pipeline:
    """What the gateway would have seen: whole datagrams, once each, in time order."""

    def __init__(self, captures: Captures) -> None:
        self.captures = captures
        self.order = TimeOrder()
        self.reassembly = Reassembler()
        self.dedup: Deduplicator | None = None  # only a capture from several places pays for this
        self.unknown_link: i64 = 0  # the last one met
        self.unknown_types: dict[int, int] = {}  # frames by EtherType

    def rounds(self) -> Iterator[tuple[list[Frame], list[Frame]]]:
        """The frames just read, in the order of the files, and the frames that are ready to be judged."""
        while arrived := self.captures.batch():
            yield arrived, self._prepare(arrived)
        ready = self._prepare([])
        self.reassembly.finish(ready)
        yield [], ready

    def _prepare(self, arrived: list[Frame]) -> list[Frame]:
        if self.dedup is None and _from_several_places(arrived):
            self.dedup = Deduplicator()
        dedup = self.dedup
        ready: list[Frame] = []
        for frame in self.order.push(arrived):
            unwrap(frame)
            if frame.kind == UNKNOWN_LINK:
                self.unknown_link = frame.link
            elif frame.kind == UNKNOWN_TYPE:
                self.unknown_types[frame.ether_type] = self.unknown_types.get(frame.ether_type, 0) + 1
            elif dedup is not None and frame.kind == DATAGRAM and dedup.is_duplicate(frame):
                frame.kind = DUPLICATE
            self.reassembly.push(frame, ready)
        return ready


def _from_several_places(frames: list[Frame]) -> bool:
    return any(frame.interface > 0 or frame.link in (LINUX_SLL, LINUX_SLL2) for frame in frames)
