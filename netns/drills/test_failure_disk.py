"""Packets are judged whatever happens to the disk or to the log."""

import fcntl
import os
from pathlib import Path

import pytest

from inline.daemon.control_client import ask
from inline.lab.gateway import INLINE, Inline
from inline.lab.host import wait_for
from inline.lab.link import Link, send
from netns import forged
from netns.faults import bound_queues, status

RULES = "[dns]\nrequests_per_second = 5\noffload = false"


def is_limiting(lab, sources="198.19.5.0/24"):
    with lab.server.listen("::", 53, udp=True), Link(lab.server) as tap:
        send(lab.client, forged.queries(100, "www.example.test", sources=sources))
        wait_for(
            lambda: lab.gateway.read("/proc/net/netfilter/nfnetlink_queue").split()[2] == "0", "verdicts"
        )
        return 0 < len(tap.take()) <= 10


def test_full_disk_stops_no_judging_and_commands_work_once_there_is_room(lab):
    inline = Inline(lab.gateway, RULES)
    inline.state_dir.mkdir()
    # The tiny disk exists only in the daemon's own mount namespace, and ends with it.
    script = 'mount -t tmpfs -o size=1m,nr_inodes=8 full "$0" && touch "$0"/{1..7} && exec "$@"'
    daemon = inline.process = lab.gateway.start(
        "unshare",
        "--mount",
        "bash",
        "-c",
        script,
        inline.state_dir,
        *INLINE,
        "run",
        "--rules",
        inline.rules_path,
    )
    daemon.wait_until(lambda: "is ready" in daemon.log, "Inline to start")
    assert "No space left on device" in daemon.log
    assert is_limiting(lab)
    assert inline.metric("inline_verdicts_total", verdict="drop") >= 90
    [first] = inline.cli("status").stdout.splitlines()[1:2]
    assert first.startswith("FAULTS     not_saved") and first.endswith("is full")

    disk = Path(f"/proc/{daemon.pid}/root{inline.state_dir}")
    for name in "1234567":
        (disk / name).unlink()
    daemon.wait_until(lambda: "opened the control socket" in daemon.log, "the control socket")
    wait_for(lambda: ask(disk, "status")["decisions"]["store_fault"] is None, "the store to recover")
    daemon.wait_until(lambda: "fault over: not_saved" in daemon.log, "the fault to end")


def test_a_first_start_with_a_read_only_state_dir_protects_and_takes_commands(lab):
    inline = Inline(lab.gateway, RULES + "\n[http]")
    inline.state_dir.mkdir()
    script = 'mount -t tmpfs -o ro read-only "$0" && exec "$@"'
    command = (*INLINE, "run", "--rules", inline.rules_path)
    daemon = lab.gateway.start("unshare", "--mount", "sh", "-c", script, inline.state_dir, *command)
    daemon.wait_until(lambda: "is ready" in daemon.log, "Inline to start")
    assert "Read-only file system" in daemon.log
    assert is_limiting(lab)
    status = inline.json("status")
    assert status["web"]["up"] and status["faults"][0]["detail"].endswith("is read-only")
    assert daemon.stop() == 0


def test_damaged_database_is_kept_and_stops_no_judging(lab, run_inline):
    inline = run_inline(RULES)
    inline.cli("decisions", "add", "203.0.113.99")
    inline.stop()
    [database] = inline.state_dir.glob("*.db")
    damage = b"not a database " * 1000
    database.write_bytes(damage)
    inline.start()
    assert is_limiting(lab)
    assert damage in [path.read_bytes() for path in inline.state_dir.iterdir() if path.is_file()]
    assert status(inline)["verdicts"]["drop"] >= 90


@pytest.mark.parametrize("fault", ["stalled", "closed"])
def test_log_that_cannot_be_written_stops_nothing(lab, fault):
    inline = Inline(lab.gateway, RULES)
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)))
    with os.fdopen(reading, "rb") as reader, os.fdopen(writing, "wb") as writer:
        if fault == "closed":
            reader.close()
        daemon = lab.gateway.start(*INLINE, "run", "--rules", inline.rules_path, stderr=writer)
        daemon.wait_until(lambda: "NFQUEUE" in lab.gateway.run("iptables-save").stdout, "the chains")
        assert ask(inline.state_dir, "reload")["last_reload_error"] is None
        assert is_limiting(lab)
        assert daemon.stop() == 0 and bound_queues(lab.gateway) == []
