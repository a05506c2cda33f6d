"""The clock, the socket and the keyboard."""

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from inline.daemon.control_client import ask
from inline.errors import InlineError
from inline.top.figures import Figures
from inline.top.screen import frame

QUIT_KEYS = frozenset(b"qQ\x04")
LINES_WITHOUT_A_SCREEN = 40


def read(figures: Figures, state_dir: Path) -> None:
    sample = ask(state_dir, "sample")
    figures.update(ask(state_dir, "status"), sample, time.monotonic())


def snapshot(state_dir: Path, interval: float) -> Figures:
    """Two readings, since a rate is their difference."""
    figures, started = Figures(), time.monotonic()
    read(figures, state_dir)
    time.sleep(max(0, started + interval - time.monotonic()))
    read(figures, state_dir)
    return figures


class View:
    def __init__(self, figures: Figures, is_live: bool) -> None:
        self.figures = figures
        self.trouble = ""
        self._is_live = is_live

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self.trouble:
            yield Text(f"{self.trouble}. Trying again; q quits.", "bold red")
            return
        height = console.height if self._is_live else LINES_WITHOUT_A_SCREEN
        yield frame(self.figures, options.max_width, height, time.time(), not options.ascii_only)


def follow(state_dir: Path, interval: float, console: Console) -> None:
    """Redraw until the user quits. A daemon that restarts is waited for."""
    view = View(Figures(), is_live=True)
    read(view.figures, state_dir)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
    with (
        contextlib.suppress(KeyboardInterrupt),
        _single_keys() as keyboard,
        Live(view, console=console, screen=True, auto_refresh=False) as live,
    ):
        due = time.monotonic() + interval
        while not _quits(keyboard, due):
            due = time.monotonic() + interval
            try:
                read(view.figures, state_dir)
                view.trouble = ""
            except InlineError as error:
                view.trouble = str(error)
            live.refresh()


@contextlib.contextmanager
def _single_keys() -> Iterator[list[int]]:
    if not (sys.stdin and sys.stdin.isatty()):
        yield []
        return
    keyboard = sys.stdin.fileno()
    settings = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    try:
        yield [keyboard]
    finally:
        with contextlib.suppress(termios.error):  # the terminal has hung up
            termios.tcsetattr(keyboard, termios.TCSAFLUSH, settings)


def _quits(keyboard: list[int], deadline: float) -> bool:
    while select.select(keyboard, [], [], max(0, deadline - time.monotonic()))[0]:
        keys = os.read(keyboard[0], 64)
        if not keys or not QUIT_KEYS.isdisjoint(keys):
            return True
    return False
