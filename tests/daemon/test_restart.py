"""What one version of the daemon tells the next, with real processes that need no privileges."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from inline.daemon import restart
from inline.daemon.restart import VARIABLE, Inheritance, NewDaemon, find_old_daemon
from inline.errors import InlineError
from inline.rules import Rules

VERSION_1 = """{"version": 1, "state_dir": "/var/lib/inline", "metrics_listen": "127.0.0.1:9153",
    "queues": {"5300": 11}, "children": {"dns-0": [4242, [12, 13, 14]]},
    "saved_at": 7.5, "is_rehearsal": false}"""

# It speaks version 2 by hand, so that a change to either side of the released format fails here.
NEW_VERSION = """
import json, os, signal, socket, sys, time
told = json.loads(os.environ["INLINE_INHERITANCE"])
assert (told["version"], told["state_dir"]) == (2, "/state")
channel = socket.socket(fileno=told["channel"])
def ask(step, argument=""):
    channel.send(json.dumps([step, argument]).encode())
    answer, descriptors, *_ = socket.recv_fds(channel, 1000, 10)
    return json.loads(answer), descriptors
for step in sys.argv[1:]:
    exec(step)
"""
STEPS = ["answer = ask('pause')", "ask('release', 'dns-0')", "ask('judging')", "ask('ready')"]


def test_version_1_is_read_whole_and_not_passed_on_to_children():
    environment = {VARIABLE: VERSION_1}
    old = find_old_daemon(environment)
    assert (old.state_dir, old.has_ended, environment) == (Path("/var/lib/inline"), True, {})
    assert asyncio.run(old.pause(Rules())) == Inheritance(7.5, {5300: 11})
    assert find_old_daemon(environment) is None


@pytest.mark.parametrize(
    "text", [VERSION_1.replace('"version": 1', '"version": 3'), "", "[]", '{"version": 1}', '{"version": 2}']
)
def test_what_cannot_be_read_is_refused_with_advice(text):
    with pytest.raises(InlineError, match="stop Inline, and start it"):
        find_old_daemon({VARIABLE: text})


def give_way(program, *steps, inheritance=None):
    """The workers that were released on the way to `ready`."""

    async def scene():
        new, released = NewDaemon([sys.executable, "-c", program, *steps], Path("/state"), 0), []

        async def release(worker):
            released.append(worker)

        try:
            await new.prepared()
            await new.take_over(inheritance or Inheritance(), release)
        finally:
            await new.kill()
        return released

    return asyncio.run(scene())


def test_version_2_passes_the_queues_and_the_links_in_that_order():
    (queue_out, queue), (link_out, link) = os.pipe(), os.pipe()
    show = "for each in answer[1]: os.write(each, json.dumps([answer[0], answer[1].index(each)]).encode())"
    inheritance = Inheritance(7.5, {5300: queue}, {"eth0": (link, "driver")})
    assert give_way(NEW_VERSION, STEPS[0], show, *STEPS[1:], inheritance=inheritance) == ["dns-0"]
    told = [7.5, [5300], {"eth0": "driver"}]
    assert [json.loads(os.read(each, 100)) for each in (queue_out, link_out)] == [[told, 0], [told, 1]]


def test_this_version_takes_over_from_itself():
    program = """if True:
        import asyncio, os
        from inline.daemon import restart
        async def start(old):
            inheritance = await old.pause(None)
            for number, descriptor in inheritance.queues.items():
                async with old.releasing(f"at {number}"):
                    os.write(descriptor, inheritance.xdp_links["eth0"][1].encode())
            await old.finish()
        asyncio.run(start(restart.find_old_daemon(os.environ)))
    """
    out, queue = os.pipe()
    inheritance = Inheritance(0, {5300: queue, 5400: queue}, {"eth0": (out, "generic")})
    assert give_way(program, inheritance=inheritance) == ["at 5300", "at 5400"]
    assert os.read(out, 100) == b"generic" * 2


@pytest.mark.parametrize("done", range(len(STEPS)))
@pytest.mark.parametrize(
    ("failure", "complaint"),
    [
        ("sys.exit(3)", "exited with status 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was ended by signal 9"),
        ("ask('failed', 'no\\x1b[2J\\nroom')", r"^no[^\x1b]*2J\nroom$"),
    ],
)
def test_a_failure_at_any_step_is_named(done, failure, complaint):
    with pytest.raises(InlineError, match=complaint):
        give_way(NEW_VERSION, *STEPS[:done], failure)


@pytest.mark.parametrize(
    ("done", "patience", "task"),
    [
        (0, "PREPARING_SECONDS", "prepare"),
        (1, "PAUSED_SECONDS", "take over"),
        (2, "UNREAD_SECONDS", "start worker dns-0"),
    ],
)
def test_each_step_has_a_deadline(monkeypatch, done, patience, task):
    monkeypatch.setattr(restart, patience, 0.05)
    with pytest.raises(InlineError, match=f"too long to {task}"):
        give_way(NEW_VERSION, *STEPS[:done], "time.sleep(100)")


def test_a_program_that_has_been_removed_is_named():
    with pytest.raises(InlineError, match="/nowhere/inline cannot be run"):
        NewDaemon(["/nowhere/inline"], Path("/state"), 0)


# Each generation starts the next. The third says so, and exits with status 7 at SIGTERM.
GENERATIONS = """
import asyncio, os, pathlib, signal, sys
from inline.daemon import restart

async def run(generation):
    if old := restart.find_old_daemon(os.environ):
        await old.pause(None)
        await old.finish()
        await old.gone()
    if generation == 3:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        print("ready", flush=True)
        await asyncio.sleep(100)
    command = [sys.executable, sys.argv[0], str(generation + 1)]
    new = restart.NewDaemon(command, pathlib.Path("/state"), old and old.waiter)
    await new.prepared()
    await new.take_over(restart.Inheritance(), None)
    new.let_go()
    return new

asyncio.run(run(int(sys.argv[1]))).exit_after_it()
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 7), (signal.SIGKILL, -9)])
def test_outside_systemd_the_first_process_stands_for_the_latest_daemon(tmp_path, number, status):
    (tmp_path / "daemon.py").write_text(GENERATIONS)
    with subprocess.Popen([sys.executable, tmp_path / "daemon.py", "1"], stdout=subprocess.PIPE) as first:
        assert (first.stdout.readline(), first.poll()) == (b"ready\n", None)
        first.send_signal(number)
        # The pipe ends only with the last process that has it.
        assert (first.communicate(timeout=60)[0], first.returncode) == (b"", status)
