"""`inline run` and the commands that control it, as an operator uses them."""

import base64
import contextlib
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from inline.cli._render import status_lines
from inline.daemon.control_client import ask
from inline.kernel.nfqueue.binding import Limit
from inline.kernel.nfqueue.queue import Queue
from inline.lab import plan
from inline.lab.gateway import INLINE, Inline
from inline.lab.host import wait_for
from inline.lab.link import Flood, Link, send
from netns import faults, forged
from netns.faults import bound_queues, paused, status, worker_pids

LIMIT_REQUESTS = "[dns]\nrequests_per_second = 5\noffload = false\n"
CAP_NET_ADMIN = 1 << 12


def queries(count, sources="198.19.5.0/24"):
    return forged.queries(count, "www.example.test", sources=sources)


def ruleset(host):
    saved = (
        host.run("iptables-save").stdout + host.run("ip6tables-save").stdout + host.run("ipset save").stdout
    )
    return [line.partition(" [")[0] for line in saved.splitlines() if not line.startswith("#")]


def judged(inline, count):
    def verdicts():
        counts = status(inline)["verdicts"]
        return sum(counts.values()) >= count and counts

    return wait_for(verdicts, f"{count} verdicts")


@pytest.fixture
def sink(lab):
    """The server takes queries and answers none, so that each is judged exactly once."""
    with lab.server.listen("::", 53, udp=True):
        yield


def test_status_why_and_metrics_are_whole_across_workers(lab, run_inline, sink):
    inline = run_inline(f'gateway.workers = 2\ndecisions.deny = ["198.19.6.0/24"]\n{LIMIT_REQUESTS}')
    send(lab.client, queries(200, "198.19.5.0/24") + queries(100, "198.19.6.0/24"))
    verdicts = judged(inline, 300)
    assert sum(verdicts.values()) == 300 and 10 <= verdicts["accept"] <= 20
    assert [each["network"] for each in status(inline)["heaviest"]] == ["198.19.5.0/24", "198.19.6.0/24"]
    assert inline.metric("inline_verdicts_total", verdict="drop") == verdicts["drop"]
    received = [inline.metric("inline_queue_received_packets_total", worker=f"dns-{n}") for n in (0, 1)]
    assert sorted(received) == [100, 200]
    lab.gateway.run("promtool", "check", "metrics", input=inline.scrape())

    first, second = inline.json("why", "198.19.5.77"), inline.json("why", "198.19.6.77")
    assert first["limited"][0]["packets"] + second["limited"][0]["packets"] == verdicts["drop"]
    assert abs(first["limited"][0]["last"] - time.time()) < 60
    told = inline.cli("why", "198.19.6.77").stdout
    for words in ("deny 198.19.6.0/24, from rules", "by dns.requests_per_second", "against a limit of 5"):
        assert words in told

    # With no rules file in sight, the command finds the daemon by itself.
    shown = lab.gateway.run(*INLINE, "status", cwd=lab.folder, env=importable()).stdout
    assert "enforcing; fails open" in shown and "0 passed, 0 dropped" in shown and "dns-1 process" in shown


def importable():
    return {**os.environ, "PYTHONPATH": str(Path(sys.modules["inline"].__file__).parent.parent)}


def test_report_only_with_scapy_counts_and_drops_nothing(lab, run_inline, sink):
    options = ("--report-only", "--parser", "scapy", "--server", plan.SERVER.v4)
    inline = run_inline(f'gateway.servers = ["192.0.2.99"]\n{LIMIT_REQUESTS}report_only = false', *options)
    with Link(lab.server) as tap:
        send(lab.client, queries(50))
        assert judged(inline, 50) == {"accept": 50, "slip": 0, "drop": 0}
        assert len(tap.take()) == 50
    assert status(inline)["mode"] == "report_only"
    assert not ask(inline.state_dir, "why", address="198.19.5.1")["limited"][0]["enforced"]


def test_reloads_keep_accounts_switch_tables_and_undo_themselves(lab, run_inline, sink):
    inline = run_inline(LIMIT_REQUESTS)
    send(lab.client, queries(500))
    accepted = judged(inline, 500)["accept"]

    inline.write_rules(LIMIT_REQUESTS + "[tcp]")
    inline.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "reloaded" in inline.process.log, "SIGHUP to reload")
    send(lab.client, queries(10))
    assert judged(inline, 510)["accept"] == accepted  # still in debt
    assert list(worker_pids(inline)) == ["dns-0", "tcp-0"]

    good, chains = status(inline)["rules"]["version"], ruleset(lab.gateway)
    inline.write_rules(f'decisions.block = ["{plan.CLIENT.v4}"]')
    assert "will be undone in 1s" in inline.cli("reload", "--confirm", "1s").stdout
    wait_for(lambda: "not confirmed in time" in inline.process.log, "the reload to be undone")
    assert status(inline)["rules"]["version"] == good
    assert sorted(line for line in ruleset(lab.gateway) if not line.startswith("create")) == sorted(
        line for line in chains if not line.startswith("create")
    )
    assert len(bound_queues(lab.gateway)) == 3 and status(inline)["verdicts"]["accept"] == accepted

    ask(inline.state_dir, "reload", confirm=600)
    assert "Confirmed" in inline.cli("confirm").stdout
    assert status(inline)["rules"]["confirm_within_seconds"] is None and bound_queues(lab.gateway) == []

    inline.rules_path.write_text("not TOML at all")
    refusal = inline.cli("reload", check=False)
    assert refusal.returncode == 2 and "line 1" in refusal.stderr
    assert inline.metric("inline_reloads_total", result="failed") == 1


def test_lockout_is_undone_even_if_the_web_layer_cannot_go_back(lab, run_inline):
    inline = run_inline("[http]")
    inline.write_rules(f'decisions.block = ["{plan.CLIENT.v4}"]')
    ask(inline.state_dir, "reload", confirm=600)
    assert plan.CLIENT.v4 in lab.gateway.run("ipset save").stdout
    with lab.gateway.listen("127.0.0.1", 8081):
        ask(inline.state_dir, "reload", confirm=0.1)
        wait_for(lambda: "not confirmed in time" in inline.process.log, "the reload to be undone")
    assert "the web layer keeps" in inline.process.log
    assert plan.CLIENT.v4 not in lab.gateway.run("ipset save").stdout


def test_unconfirmed_run_removes_itself(lab, run_inline):
    before = ruleset(lab.gateway)
    inline = run_inline(f'decisions.block = ["{plan.CLIENT.v4}"]', "--confirm", "1s")
    assert inline.process.wait(30) == 1
    assert "`inline confirm` did not follow in time" in inline.process.log
    assert ruleset(lab.gateway) == before


def refusal(host, rules_path, *before):
    done = host.run(*before, *INLINE, "run", "--rules", rules_path, check=False)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


def test_second_daemon_disturbs_nothing_and_workers_hold_one_capability(lab, run_inline):
    inline = run_inline(LIMIT_REQUESTS + "[tcp]")
    chains, pids = ruleset(lab.gateway), worker_pids(inline)
    assert f"already running on this host, as process {inline.process.pid}" in refusal(
        lab.gateway, inline.rules_path
    )
    assert "another Inline is using" in refusal(lab.server, inline.rules_path)
    assert (ruleset(lab.gateway), worker_pids(inline)) == (chains, pids)
    for pid in pids.values():
        facts = dict(line.split(":\t") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        assert {int(facts[name], 16) for name in ("CapEff", "CapPrm")} == {CAP_NET_ADMIN}
        assert facts["NoNewPrivs"] == "1"

    os.kill(pids["dns-0"], signal.SIGSTOP)
    inline.process.kill()
    wait_for(lambda: not bound_queues(lab.gateway), "even a stopped worker to die with its supervisor")


@pytest.mark.long
def test_an_idle_daemon_runs_no_programs(lab, run_inline):
    inline = run_inline("[dns]\n[tcp]\n[floods]\n[[filter]]\nprotocol = 'udp'\nports = [9]")
    inline.cli("decisions", "add", "203.0.113.99", "--type", "block")
    faults.wait_for_spare(inline)
    time.sleep(3)
    before = faults.programs_run(inline.process.pid)
    time.sleep(9)
    assert faults.programs_run(inline.process.pid) == before
    inline.scrape()
    assert faults.programs_run(inline.process.pid) > before


def test_each_fault_at_the_start_gets_one_line_and_changes_nothing(lab):
    gateway, before = lab.gateway, ruleset(lab.gateway)
    path = Inline(gateway, LIMIT_REQUESTS).rules_path
    assert "needs root" in refusal(gateway, path, "setpriv", "--bounding-set=-net_admin")
    with gateway.listen("127.0.0.1", 9153):
        assert "cannot listen on 127.0.0.1:9153: Address already in use" in refusal(gateway, path)
    with gateway.entered(), contextlib.closing(Queue([5300], Limit(16, fail_open=True))):
        assert "5300" in refusal(gateway, path)
    assert ruleset(gateway) == before


def test_systemd_hears_of_every_phase_on_a_web_only_host(lab, run_inline, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(lab.folder / "notify"))
        systemd.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", systemd.getsockname())
        monkeypatch.setenv("WATCHDOG_USEC", "30000000")

        def hear(*, besides=None):
            return next(said for _ in range(200) if (said := systemd.recv(4096).split()[0]) != besides)

        inline = run_inline("[http]")
        assert [hear(), hear()] == [b"READY=1", b"WATCHDOG=1"]
        assert "gate on 127.0.0.1:8081, process" in "\n".join(status_lines(status(inline), time.time()))
        inline.process.send_signal(signal.SIGHUP)
        assert [hear(besides=b"WATCHDOG=1") for _ in range(2)] == [b"RELOADING=1", b"READY=1"]
        inline.process.terminate()
        assert hear(besides=b"WATCHDOG=1") == b"STOPPING=1"
    assert inline.process.wait(30) == 0


@pytest.mark.parametrize("fail_open", [True, False], ids=["open", "closed"])
def test_full_queue_follows_the_policy_and_every_unjudged_packet_is_counted(lab, run_inline, sink, fail_open):
    gateway = f"[gateway]\nqueue_length = 100\nfail_open = {str(fail_open).lower()}\n"
    inline = run_inline(gateway + LIMIT_REQUESTS)
    with Link(lab.server) as tap, paused(inline.process.pid, worker_pids(inline)["dns-0"]):
        send(lab.client, queries(1000))
        assert len(tap.take()) == (900 if fail_open else 0)
    assert sum(judged(inline, 100).values()) == 100
    assert status(inline)["unjudged"] == {"passed": 900 * fail_open, "dropped": 900 * (not fail_open)}
    assert inline.metric("inline_queue_kernel_drops_total", cause="queue_full") == 900 * (not fail_open)


def test_worker_survives_a_full_socket_buffer_and_the_loss_is_reported(lab, run_inline, sink):
    lab.gateway.iptables("-A FORWARD -m conntrack --ctstate INVALID -j DROP")  # so that fragments are joined
    inline = run_inline("[gateway]\nqueue_length = 4000\nfail_open = false\n" + LIMIT_REQUESTS)
    pids = worker_pids(inline)
    with (
        paused(inline.process.pid, pids["dns-0"]),
        lab.client.connect(plan.SERVER.v4, 53, source="198.18.1.1", udp=True) as client,
    ):
        for _ in range(2000):
            client.send(bytes(60_000))
    lost = inline.metric("inline_queue_kernel_drops_total", cause="socket_full")
    assert lost > 0
    accepted = judged(inline, 2000 - lost)["accept"]
    assert status(inline)["unjudged"] == {"passed": 0, "dropped": lost}
    send(lab.client, queries(1))
    assert judged(inline, 2001 - lost)["accept"] == accepted + 1
    assert worker_pids(inline) == pids


@pytest.mark.parametrize("rounds", [2, pytest.param(25, marks=pytest.mark.long)])
@pytest.mark.parametrize("rate", [1, 5000], ids=["idle", "busy"])
def test_sigterm_always_ends_it_and_frees_the_queues(lab, sink, rate, rounds):
    lab.gateway.iptables("-A FORWARD -p tcp --dport 23 -j DROP")
    before = ruleset(lab.gateway)
    inline = Inline(lab.gateway, LIMIT_REQUESTS + "[tcp]")
    with Flood(lab.client, queries(100) + forged.segments(100), rate=rate, seconds=300):
        for _ in range(rounds):
            inline.start()
            started = faults.children(inline.process.pid)
            assert inline.stop() == 0
            assert {faults.state_of(pid) for pid in started} == {"Z"} and bound_queues(lab.gateway) == []
            assert ruleset(lab.gateway) == before
            assert "error" not in inline.process.log


def test_kernel_drops_for_a_heavy_hitter_are_charged_back(lab, run_inline, sink):
    inline = run_inline("[dns]\nrequests_per_second = 5\nwindow = 5")
    with Flood(lab.client, queries(100), rate=2000, seconds=60):
        wait_for(lambda: "198.19.5.0/24" in lab.gateway.run("ipset save inline-dns-from4").stdout, "offload")
        wait_for(lambda: inline.metric("inline_dns_offloaded_packets_total") > 1000, "the kernel's count")


def test_attack_is_one_attack_across_workers_and_leaves_evidence(lab, run_inline):
    inline = run_inline("gateway.workers = 2\nevidence.packets = 50\n[tcp]\nmax_half_open = 64")
    with lab.server.listen("::", 80), Flood(lab.client, forged.segments(5000), rate=1000, seconds=60):
        [attack] = wait_for(lambda: status(inline)["attacks"], "the attack to show")
        wait_for(lambda: "saved a sample" in inline.process.log, "evidence")
        packets = ask(inline.state_dir, "sample")["packets"]
        assert f"SYN flood on {plan.SERVER.v4}:80" in inline.cli("status").stdout
    assert attack["kind"] == "syn_flood" and inline.process.log.count("attack started") == 1
    assert len(list((inline.state_dir / "evidence").glob("*.pcap"))) == 1
    assert packets and all(socket.inet_aton(plan.SERVER.v4) in base64.b64decode(row[1]) for row in packets)


def test_dns_worker_hears_of_a_handshake_that_a_tcp_worker_saw(lab, run_inline):
    inline = run_inline("[tcp]\n[dns]\nnxdomain_surge_per_second = 100")
    assert status(inline)["tables"]["dns_proven_clients"]["entries"] == 0
    with lab.server.listen("::", 53), lab.client.connect(plan.SERVER.v4, 53):
        wait_for(lambda: status(inline)["tables"]["dns_proven_clients"]["entries"] == 1, "the news to arrive")
