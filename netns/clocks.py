"""A wall clock that can be stepped for the programs under test, and for nothing else on the machine."""

import os
from contextlib import contextmanager
from unittest.mock import patch

from inline.files import write_atomically

HOOK = """
import pathlib, time

_wall, _lead = time.time_ns, pathlib.Path(__file__).with_name("lead")
time.time_ns = lambda: _wall() + int(_lead.read_text()) * 10**9
time.time = lambda: time.time_ns() / 1e9
"""


@contextmanager
def steppable_clock(folder):
    """Yields a function that puts the clock of each Python started meanwhile so many seconds ahead."""
    hooks = folder / "clock"
    hooks.mkdir()
    (hooks / "sitecustomize.py").write_text(HOOK)
    (hooks / "lead").write_text("0")
    search_path = os.pathsep.join(filter(None, [str(hooks), os.environ.get("PYTHONPATH")]))
    with patch.dict(os.environ, PYTHONPATH=search_path):
        yield lambda seconds: write_atomically(hooks / "lead", str(seconds).encode())
