"""Progress through long captures, on standard error."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from inline.capture.merge import Captures

TERMINAL_PAUSE = 0.5
LOG_PAUSE = 2.0  # and it doubles, so that a long run cannot fill a log
ERASE_LINE = "\r\x1b[K"


class Progress:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.stage = ""  # goes in front, for a command that reads its input more than once
        self._clock = clock
        self._in_place = sys.stderr.isatty()
        self._pause = TERMINAL_PAUSE if self._in_place else LOG_PAUSE
        self._started = self._shown = clock()

    def __call__(self, captures: Captures) -> None:
        now = self._clock()
        if now - self._shown < self._pause:
            return
        self._shown = now
        share = f"{min(captures.progress() / captures.length, 1):.0%}: " if captures.length else ""
        line = f"{self.stage}{share}{captures.frames:,} frames read in {now - self._started:.0f} s"
        if self._in_place:
            print(ERASE_LINE + line, end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr)
            self._pause *= 2

    def erase(self) -> None:
        if self._in_place and self._shown > self._started:
            print(ERASE_LINE, end="", file=sys.stderr, flush=True)


@contextmanager
def show_progress() -> Iterator[Progress]:
    progress = Progress()
    try:
        yield progress
    finally:
        progress.erase()


@contextmanager
def stopping_on_interrupt(captures: Captures) -> Iterator[None]:
    """The first Ctrl-C ends the reading and keeps the results. A second one aborts."""

    def stop(*_: object) -> None:
        captures.stopped = True
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
