"""Progress through long captures, on standard error."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import rich.progress

from inline.capture.merge import Captures
from inline.cli._common import err
from inline.units import duration_text

TERMINAL_PAUSE = 0.5
LOG_PAUSE = 2.0  # and it doubles, so that a long run cannot fill a log


class Progress:
    """A bar on a terminal, and otherwise a line now and then. A short run shows neither."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._pause = TERMINAL_PAUSE if err.is_interactive else LOG_PAUSE
        self._started = self._shown = clock()
        self._bar = rich.progress.Progress(
            console=err, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def __call__(self, captures: Captures, stage: str = "") -> None:
        """`stage` goes in front, for a command that reads its input more than once."""
        now = self._clock()
        if now - self._shown < self._pause:
            return
        self._shown = now
        read = f"{captures.frames:,} frames read in {duration_text(now - self._started)}"
        if err.is_interactive:
            self._bar.start()
            done, total = captures.progress(), captures.length or None
            self._bar.update(self._task, description=stage + read, completed=done, total=total, refresh=True)
        else:
            share = f"{min(captures.progress() / captures.length, 1):.0%}: " if captures.length else ""
            err.print(stage + share + read)
            self._pause *= 2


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
