"""Starting one of Inline's modules as a process of its own, and sending it commands."""

import asyncio
import logging
import os
import pickle
import socket
import struct
import sys
from pathlib import Path

from inline.text import printable

LENGTH = struct.Struct("!I")


async def start_module(
    module: str, link: socket.socket, stdin: int = asyncio.subprocess.DEVNULL
) -> asyncio.subprocess.Process:
    """Its one argument is the descriptor of `link`, which is closed here. Raises OSError."""
    with link:
        return await asyncio.create_subprocess_exec(
            # -P: a root process must not import from whatever folder it was started in.
            *(sys.executable, "-P", "-m", module, str(link.fileno())),
            stdin=stdin,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
            pass_fds=[link.fileno()],
            env=_environment(),
            start_new_session=True,  # the terminal's signals are for the supervisor alone
        )


async def relay_errors(process: asyncio.subprocess.Process, log: logging.Logger, name: str) -> None:
    """Copy its standard error to the log, until it ends."""
    assert process.stderr is not None
    while chunk := await process.stderr.read(4096):
        for line in chunk.decode(errors="replace").splitlines():
            log.error("%s %d: %s", name, process.pid, printable(line, 400))
        await asyncio.sleep(0)


def frame_command(command: tuple[object, ...]) -> bytes:
    body = pickle.dumps(command)
    return LENGTH.pack(len(body)) + body


def ending_of(code: int) -> str:
    return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"


def _environment() -> dict[str, str]:
    """Ours, and a way to this very copy of Inline if that is a checkout in the current folder."""
    home = Path(__file__).parent.parent
    if home != Path.cwd():
        return dict(os.environ)
    search_path = filter(None, [str(home), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}
