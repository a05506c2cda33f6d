"""Many captures as one: rotated files in the order of their clocks, and overlapping ones merged."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Final, final

from mypy_extensions import i64

from inline.capture.formats import open_format
from inline.capture.frame import Frame
from inline.capture.source import STANDARD_INPUT, Source
from inline.errors import BadInputError
from inline.units import SECOND

MAX_FILES: Final = 100_000
MAX_OVERLAPPING: Final = 256
MAX_WARNINGS: Final = 20
BATCH_WEIGHT: Final = 1 << 21  # about 5,000 small frames


@final
class Input:
    """One file. It is closed while it waits for its turn, unless it is a pipe."""

    def __init__(self, source: Source) -> None:
        self.format = open_format(source)
        self.head = self.format.next()  # the next frame to hand over
        self.first: i64 = 0 if self.head is None else self.head.time
        self.path = source.path
        self.name = source.name
        self.asleep = False

    def sleep(self) -> None:
        if self.format.source.reopens:
            self.format.release()
            self.head = None
            self.asleep = True

    def wake(self) -> None:
        if self.asleep:
            self.format = open_format(Source(self.path))
            self.head = self.format.next()


@final
class Captures:
    """Every file is opened and recognised at once, so that a bad one is refused before any work is done."""

    def __init__(self, paths: Sequence[Path], first: Source | None = None) -> None:
        """`first` is the first file, if the caller has already opened it: a pipe cannot be opened again."""
        self.warnings: list[str] = []
        self.frames: i64 = 0
        self.length: int | None = 0  # stored bytes in all; unknown for a pipe
        self.link_types: set[int] = set()  # -1 stands for pcapng, where each interface has its own
        self.nanoseconds = False  # whether any clock may be finer than a microsecond
        self.stopped = False  # set it to end the reading early
        self._finished = 0
        self._open: list[Input] = []
        self._waiting: list[Input] = []  # the earliest is last
        self._warned_of_overlap = False
        files = expand(paths)
        for index, file in enumerate(files):
            self._admit(first if first and index == 0 else Source(file), len(files) > 1)
        if not self.link_types:
            raise BadInputError("every file is empty")
        self._waiting.sort(key=lambda waiting: waiting.first)
        self._waiting.reverse()

    def batch(self) -> list[Frame]:
        """The next frames, numbered; empty at the end."""
        frames: list[Frame] = []
        weight: i64 = 0
        if self.stopped:
            self._warn(f"interrupted after {self.frames:,} frames. The results cover those")
            return frames
        while weight < BATCH_WEIGHT:
            frame = self._next()
            if frame is None:
                break
            self.frames += 1
            frame.number = self.frames
            weight += frame.weight
            frames.append(frame)
        return frames

    def progress(self) -> int:
        """Stored bytes read so far."""
        return self._finished + sum(file.format.source.taken for file in self._open)

    def close(self) -> None:
        for file in self._open + self._waiting:
            file.format.release()
        self._open, self._waiting = [], []

    def _admit(self, source: Source, one_of_many: bool) -> None:
        if one_of_many and not source.head and not source.fault:
            # tcpdump leaves one behind when it is stopped just after rotating.
            self._warn(f"{source.name} is empty")
            source.close()
            return
        try:
            file = Input(source)
        except BadInputError:
            source.close()
            raise
        self.link_types.add(file.format.link)
        self.nanoseconds |= file.format.tick == 1
        self.length = None if self.length is None or source.length is None else self.length + source.length
        if one_of_many:
            file.sleep()
        self._waiting.append(file)

    def _next(self) -> Frame | None:
        while True:
            earliest: Input | None = None
            frame: Frame | None = None
            for file in self._open:
                head = file.head
                if head is not None and (frame is None or head.time < frame.time):
                    earliest, frame = file, head
            if self._waiting and (frame is None or self._waiting[-1].first < frame.time):
                self._start(self._waiting.pop())
                continue
            if earliest is not None:
                earliest.head = earliest.format.next()
                if earliest.head is None:
                    self._finish(earliest)
                elif len(self._open) > 1:
                    self._note_overlap(earliest)
            return frame

    def _start(self, file: Input) -> None:
        if len(self._open) == MAX_OVERLAPPING:
            raise BadInputError(
                f"{file.name}: more than the limit of {MAX_OVERLAPPING} files overlap in time;"
                " join them with mergecap"
            )
        file.wake()
        self._open.append(file)
        if file.head is None:
            self._finish(file)

    def _finish(self, file: Input) -> None:
        self._open.remove(file)
        self._finished += file.format.source.taken
        file.format.release()
        if file.format.problem:
            self._warn(
                f"{file.name} could not be read past its frame {file.format.frames:,}: {file.format.problem}."
                " The results cover what came before"
            )

    def _note_overlap(self, file: Input) -> None:
        head, newest = file.head, self._open[-1]
        if self._warned_of_overlap or file is newest or head is None:
            return
        if head.time > newest.first + SECOND:
            self._warned_of_overlap = True
            self._warn(f"{file.name} and {newest.name} overlap in time, so their frames were merged by time")

    def _warn(self, warning: str) -> None:
        if len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(warning)
        elif len(self.warnings) == MAX_WARNINGS:
            self.warnings.append("more files are empty or damaged than are listed here")


def expand(paths: Sequence[Path]) -> list[Path]:
    """The inputs, with each folder replaced by the captures in it."""
    files = [file for path in paths for file in _files_at(path)]
    if len(files) > MAX_FILES:
        raise BadInputError(f"{len(files):,} files are more than the limit of {MAX_FILES:,}")
    seen = set()
    for file in files:
        if (real := os.path.realpath(file)) in seen:
            raise BadInputError(f"{file}: is given twice, which would double every rate in it")
        seen.add(real)
    return files


def _files_at(folder: Path) -> list[Path]:
    if folder == STANDARD_INPUT or not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir can raise)
        return [folder]
    found = sorted(path for path in folder.glob("[!.]*.*cap*") if path.is_file())
    if not found:
        raise BadInputError(f"{folder}: is a folder with no .pcap, .pcapng or .cap file in it")
    return found
