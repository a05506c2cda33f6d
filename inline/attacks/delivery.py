"""One attempt to hand one event to one receiver. Each runs as a process, so none can hold up the daemon."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import time
from subprocess import DEVNULL, PIPE

from inline.attacks import words
from inline.attacks.record import Json
from inline.errors import InlineError
from inline.rules.attacks import NotifyRules
from inline.text import printable

# With these, systemd would take a command's messages for the daemon's.
SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM")
LEVELS = {"attack_ended": "success", "fault": "failure"}


def new_event(name: str, **subject: object) -> Json:
    """`text` is the event in one line, which is also what Slack and its like show of a webhook."""
    event = {"event": name, "gateway": socket.gethostname(), "time": round(time.time(), 3), **subject}
    return event | {"text": ". ".join(_in_words(event))}


async def deliver(receiver: NotifyRules, event: Json, stderr: int | None = DEVNULL) -> None:
    """Raises InlineError, whose message holds no URL, argument or output: any of them could be a secret."""
    command, request = _invocation(receiver, event)
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=PIPE,
            stdout=DEVNULL if receiver.command else PIPE,
            stderr=stderr if receiver.command else DEVNULL,
            env={name: value for name, value in os.environ.items() if name not in SYSTEMD_VARIABLES},
            start_new_session=True,
        )
    except OSError as error:
        raise InlineError(f"the program cannot be run: {error.strerror}") from None
    try:
        said, _ = await asyncio.wait_for(
            process.communicate(f"{json.dumps(request)}\n".encode()), receiver.timeout
        )
    except TimeoutError:
        raise InlineError(f"it did not finish in {receiver.timeout} s") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
    if process.returncode:
        raise InlineError(
            printable(said.decode().strip()) if said else f"it exited with status {process.returncode}"
        )


def _invocation(receiver: NotifyRules, event: Json) -> tuple[tuple[str, ...], Json]:
    poster = (sys.executable, "-P", "-m", "inline.attacks.post")
    if receiver.webhook:
        return poster, {"url": receiver.webhook, "body": json.dumps(event)}
    if receiver.url:
        title, body = _in_words(event)
        return poster, {
            "url": receiver.url,
            "title": title,
            "body": body,
            "level": LEVELS.get(event["event"], "warning"),
        }
    return receiver.command, event


def _in_words(event: Json) -> tuple[str, str]:
    source = f"Test from {event['gateway']}" if event.get("test") else event["gateway"]
    if fault := event.get("fault"):
        return f"{source}: Inline is not fully protecting", _inert(fault["detail"])
    attack = event["attack"]
    title = f"{source}: {event['event'].replace('_', ' ')}: {attack['vector']} on {words.victim(attack)}"
    if attack["merged_into"]:
        return _inert(title), f"It goes on as part of attack {attack['merged_into']}."
    figures = f"{'So far ' * (attack['ended'] is None)}{words.figures(attack)}."
    body = " ".join(map(_inert, [figures, *words.aftermath(attack)]))
    return _inert(title), f"{body} See `inline attacks show {attack['id']}`."


def _inert(text: str) -> str:
    """A zone's or a site's name may be an attacker's choice, and chat reads these as links and mentions."""
    return printable(text, 600).translate({ord(char): f"\\x{ord(char):02x}" for char in "<>@&"})
