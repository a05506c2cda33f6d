"""Decisions in the kernel of a gateway, made as an operator makes them."""

import itertools
import select
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import pytest

from inline.kernel.firewall.address_sets import MAX_TIMEOUT
from inline.lab import plan
from inline.lab.gateway import INLINE, Inline
from inline.lab.host import wait_for
from netns.blocks import gets_through, timeouts, write_list
from netns.xdp import InlineWithXdp

OFFENDER = plan.Pair("203.0.113.7", "2001:db8:7::7")
NETWORK = plan.Pair("203.0.113.0/24", "2001:db8:7::/48")
BYSTANDER = "198.18.0.1"


def kill(inline):
    inline.process.kill()
    inline.process.wait()


def test_a_block_covers_forwarded_and_local_traffic_and_an_allow_lifts_it(lab, run_inline):
    inline = run_inline("")
    inline.cli("decisions", "add", *NETWORK, BYSTANDER)
    for offender in OFFENDER:
        assert not gets_through(lab, offender)
        assert not gets_through(lab, offender, to=lab.gateway)
    assert gets_through(lab, "198.18.0.2")

    inline.cli("decisions", "add", OFFENDER.v6, "--type", "allow")
    inline.write_rules(f'decisions.allow = ["{OFFENDER.v4}"]')
    inline.cli("reload")
    assert [gets_through(lab, each) for each in (*OFFENDER, "203.0.113.8", BYSTANDER)] == [
        True,
        True,
        False,
        False,
    ]

    inline.cli("decisions", "delete", "--all")
    assert timeouts(lab, "block") == {}
    assert timeouts(lab, "allow") == {OFFENDER.v4: 0}
    assert inline.metric("inline_decision_set_repairs_total") == 0


@pytest.mark.parametrize("kind", [Inline, InlineWithXdp])
def test_a_block_spares_an_open_ssh_session_with_the_gateway_and_nothing_else(lab, kind):
    inline = kind(lab.gateway, "").start()
    ends = [
        (lab.gateway, plan.GATEWAY_WAN, 22),
        (lab.gateway, plan.GATEWAY_WAN, 80),
        (lab.server, plan.SERVER, 22),
    ]
    with ExitStack() as stack:
        sessions = []
        for version, (host, address, port) in itertools.product((4, 6), ends):
            listener = stack.enter_context(host.listen(address.of(version), port))
            client = lab.client.connect(address.of(version), port, source=OFFENDER.of(version))
            sessions.append((stack.enter_context(client), stack.enter_context(listener.accept()[0])))
        inline.cli("decisions", "add", *OFFENDER)
        for client, _ in sessions:
            client.send(b"ls")
        with pytest.raises(TimeoutError):
            lab.client.connect(plan.GATEWAY_WAN.v4, 22, source=OFFENDER.v4, timeout=0.3)
        heard = select.select([server for _, server in sessions], [], [], 0)[0]
        assert [server in heard for _, server in sessions] == [True, False, False] * 2


def test_a_member_lasts_as_long_as_its_longest_decision(lab, run_inline):
    inline = run_inline(f'decisions.block = ["{BYSTANDER}"]')
    (lab.folder / "list").write_text(OFFENDER.v4)
    inline.cli("decisions", "import", lab.folder / "list")
    inline.cli("decisions", "add", OFFENDER.v4, BYSTANDER, "--duration", "90d")
    inline.cli("decisions", "add", OFFENDER.v6, "--site", "example.test")
    held = timeouts(lab, "block")
    assert held.keys() == {OFFENDER.v4, BYSTANDER}
    assert (held[OFFENDER.v4], held[BYSTANDER]) == (pytest.approx(MAX_TIMEOUT, abs=100), 0)

    inline.cli("decisions", "delete", "--origin", "manual")
    assert timeouts(lab, "block") == {OFFENDER.v4: pytest.approx(4 * 3600, abs=100), BYSTANDER: 0}

    lab.gateway.run("ipset flush inline-block4")
    wait_for(lambda: inline.metric("inline_decision_set_repairs_total"), "the repair")
    assert timeouts(lab, "block").keys() == {OFFENDER.v4, BYSTANDER}


def test_with_the_daemon_dead_blocks_hold_expire_and_can_be_changed(lab, run_inline):
    inline = run_inline("")
    inline.cli("decisions", "add", *OFFENDER, "--reason", "kept")
    kill(inline)
    assert not gets_through(lab, OFFENDER.v4)
    inline.cli("decisions", "delete", OFFENDER.v6)
    assert gets_through(lab, OFFENDER.v6)
    inline.cli("decisions", "add", BYSTANDER, "--duration", "3s")
    assert BYSTANDER in timeouts(lab, "block")
    wait_for(lambda: gets_through(lab, BYSTANDER), "the kernel to lift the block")

    (before,) = inline.json("decisions", "list", "--type", "block", *OFFENDER)
    lab.gateway.run("ipset flush")  # as a reboot would
    inline.start()
    assert inline.json("why", OFFENDER.v4)["decisions"] == [before]
    left = datetime.fromisoformat(before["expires"]).timestamp() - time.time()
    assert timeouts(lab, "block")[OFFENDER.v4] == pytest.approx(left, abs=30)


def test_a_broken_rules_file_does_not_stop_an_operator(lab, run_inline):
    inline = run_inline("")
    inline.rules_path.write_text("[dns\n")
    assert "going on without that file" in inline.cli("decisions", "add", OFFENDER.v4).stderr
    assert not gets_through(lab, OFFENDER.v4)


def test_commands_judge_by_the_rules_in_force_and_a_feed_reaches_the_kernel(lab):
    listed = lab.folder / "drop.txt"
    listed.write_text(f"{OFFENDER.v4}\n198.18.9.0/24\n")
    inline = Inline(lab.gateway, f"[[decisions.feed]]\nname = 'drop'\nurl = '{listed}'")
    inline.start("--server", "198.18.9.9")
    wait_for(lambda: OFFENDER.v4 in timeouts(lab, "block"), "the feed")
    assert "feed drop skips 198.18.9.0/24, which covers a protected server" in inline.cli("status").stdout
    assert "covers a protected server" in inline.cli("decisions", "add", "198.18.9.9", BYSTANDER).stderr
    assert not gets_through(lab, "64:ff9b::c612:1")  # the bystander, behind NAT64
    assert gets_through(lab, "64:ff9b::c612:2")


def test_on_a_full_disk_a_block_can_be_lifted_and_new_ones_are_saved_later(lab):
    log = lab.folder / "access.log"
    log.touch()
    inline = Inline(
        lab.gateway, f"[http]\naccess_log = '{log}'\nrule = [{{ regex = 'x', decision = 'block' }}]"
    )
    inline.state_dir.mkdir()
    # The small disk exists only in a mount namespace of the daemon's own, which the commands join.
    mounting = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4m small "$0" && exec "$@"')
    daemon = lab.gateway.start(*mounting, inline.state_dir, *INLINE, "run", "--rules", inline.rules_path)
    daemon.wait_until(lambda: "is ready" in daemon.log, "Inline to start")
    filler = Path(f"/proc/{daemon.pid}/root{inline.state_dir}/filler")

    def decisions(*words):
        joined = ("nsenter", "--mount", "--target", daemon.pid, f"--wd={Path.cwd()}", *INLINE)
        return lab.gateway.run(*joined, "decisions", *words, "--rules", inline.rules_path, check=False)

    def fill_disk():
        with filler.open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
            for _ in range(2000):
                file.write(bytes(4096))

    assert decisions("add", OFFENDER.v4).returncode == 0
    fill_disk()
    assert decisions("delete", OFFENDER.v4).returncode == 0
    assert gets_through(lab, OFFENDER.v4)

    fill_disk()
    refused = decisions("add", OFFENDER.v4)
    assert (refused.returncode, "disk is full" in refused.stderr) == (1, True)
    log.write_text(f"{time.time():.3f} {BYSTANDER} GET example.test GET /x HTTP/1.1 curl | 200\n")
    wait_for(lambda: BYSTANDER in timeouts(lab, "block"), "the rule's block")
    wait_for(lambda: inline.metric("inline_decision_store_up") == 0, "the fault to show")
    filler.unlink()
    wait_for(lambda: BYSTANDER in decisions("list").stdout, "the block to be saved")


@pytest.mark.parametrize("count", [25_000, pytest.param(100_000, marks=pytest.mark.long)])
def test_a_long_list_survives_a_kill_with_its_lifetimes(lab, run_inline, count):
    inline = run_inline("dns.responses_per_second = 10")
    inline.cli("decisions", "import", write_list(lab, count), "--duration", "1h")
    assert not gets_through(lab, "240.0.0.2")
    assert inline.metric("inline_worker_restarts_total") == 0
    kill(inline)
    lab.gateway.run("ipset flush")
    inline.start()
    held = timeouts(lab, "block")
    assert len(held) == count
    assert 3000 < min(held.values()) <= max(held.values()) <= 3601
