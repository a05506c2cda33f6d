"""`inline restart`, and what a daemon that was stopped or killed leaves for the next."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from inline.daemon.control_client import ask
from inline.errors import InlineError
from inline.kernel.nfqueue.queue import Queue
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.link import Flood
from inline.lab.traffic.generate import flood_packets
from netns import faults
from netns.chains import answered, ruleset, take_away_string_match
from netns.faults import bound_queues, status, worker_pids
from netns.syn_flood import Arrivals, start_server, strangers, syn_flood, visit

BLOCKED = "203.0.113.99"
DROPPED, NUMBERED = 5, 7  # columns of the kernel's list of queues
GATE = ("127.0.0.1", 8081)


@contextmanager
def repeating(*probes):
    """Each probe is called over and over. Yields the lists of their results."""
    done, results = threading.Event(), [[] for _ in probes]

    def repeat(probe, outcomes):
        while not done.wait(0.02) and len(outcomes) < 10_000:
            outcomes.append(probe())

    with ThreadPoolExecutor() as threads:
        jobs = [threads.submit(repeat, *each) for each in zip(probes, results, strict=True)]
        try:
            yield results
        finally:
            done.set()
    for job in jobs:
        job.result()


def gate_answers(lab):
    try:
        with lab.gateway.connect(*GATE, timeout=10) as connection:
            connection.sendall(b"GET /auth_request HTTP/1.1\r\n\r\n")
            return connection.recv(100).startswith(b"HTTP/1.1")
    except ConnectionRefusedError:
        return False
    except (
        ConnectionResetError
    ):  # it was waiting to be accepted at the very moment that the old process ended
        return True


def wait_for_defence(lab, inline, client):
    wait_for(lambda: status(inline)["attacks"], "the attack")
    wait_for(lambda: visit(lab.client, [client], patience=0.5).served, "a returning client to get in", 90)


@pytest.mark.parametrize("rate", [1000, pytest.param(10_000, marks=pytest.mark.long)])
def test_a_restart_in_a_flood_leaves_no_gap(lab, run_inline, rate):
    start_server(lab.server, backlog=4096)
    before, arrivals, clients = ruleset(lab.gateway), Arrivals(lab.server), strangers(20, 4)
    inline = run_inline(f"[tcp]\n[http]\nlisten = '127.0.0.1:{GATE[1]}'")
    inline.cli("decisions", "add", BLOCKED, "--type", "block")
    assert len(visit(lab.client, clients).served) == len(clients)
    good = inline.rules_path.read_text()
    inline.rules_path.write_text(good.replace("[tcp]", "[tcp]\nportz = 1"))
    with pytest.raises(InlineError, match=r"the running one goes on:\n.*tcp.portz"):
        ask(inline.state_dir, "restart")
    inline.rules_path.write_text(good)

    with syn_flood(lab, 4, rate=rate, seconds=110):
        wait_for_defence(lab, inline, clients[0])
        old, (attack,) = faults.children(inline.process.pid), status(inline)["attacks"]
        arrived, queued = arrivals.count(), queued_so_far(lab)
        with repeating(
            lambda: len(visit(lab.client, clients, over=0.4, patience=10).served),
            lambda: len(visit(lab.client, [BLOCKED], patience=0.1).served),
            lambda: gate_answers(lab),
        ) as (returning, blocked, gate):
            assert "Restarted" in inline.cli("restart").stdout
        arrived, queued = arrivals.count() - arrived, queued_so_far(lab) - queued
        print(f"{arrived} of about {queued} SYNs passed; {sum(returning)} visits by returning clients")
        # The defence lets a trickle in at any time, which is only under 1% of a fast flood.
        assert arrived < queued / (100 if rate >= 10_000 else 10)
        assert (set(returning), set(blocked), set(gate)) == ({len(clients)}, {0}, {True})
        assert {faults.state_of(pid) for pid in old} == {"Z"}
        assert [each["id"] for each in wait_for(lambda: status(inline)["attacks"], "the attack")] == [
            attack["id"]
        ]
    wait_for(lambda: sent_to_queue(inline) <= queued_so_far(lab), "no packet to have passed a queue", 20)
    assert (status(inline)["pid"], status(inline)["faults"]) == (inline.process.pid, [])
    assert inline.stop() == 0
    assert (ruleset(lab.gateway), bound_queues(lab.gateway)) == (before, [])


def sent_to_queue(inline):
    return sum(
        each["packets"] for each in inline.json("firewall", "show")["rules"] if "NFQUEUE" in each["rule"]
    )


def queued_so_far(lab):
    """The kernel numbers the packets of a queue for as long as it stays bound."""
    queues = lab.gateway.read("/proc/net/netfilter/nfnetlink_queue").splitlines()
    return sum(int(each.split()[NUMBERED]) + int(each.split()[DROPPED]) for each in queues)


@pytest.mark.long
def test_each_reason_not_to_start_is_found_in_the_rehearsal(lab, tmp_path, monkeypatch):
    take_away_string_match(tmp_path, monkeypatch)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    inline = Inline(lab.gateway, "[tcp]").start()
    workers, chains = worker_pids(inline), ruleset(lab.gateway)

    def refusal(rules):
        inline.write_rules(rules)
        with pytest.raises(InlineError, match="the running one goes on") as caught:
            ask(inline.state_dir, "restart")
        assert (worker_pids(inline), ruleset(lab.gateway)) == (workers, chains)
        return str(caught.value)

    with lab.gateway.listen(*GATE):
        assert "Address already in use" in refusal(f"[tcp]\n[http]\nlisten = '127.0.0.1:{GATE[1]}'")
    with lab.gateway.entered(), closing(Queue(5401, 16)):
        assert "queue 5401 is in use" in refusal("gateway.workers = 2\n[tcp]")
    assert "no `absent` extension" in refusal("[tcp]\n[dns]\nresponses_per_second = 5")
    (tmp_path / "typer.py").write_text("raise ImportError('half installed')")
    assert "half installed" in refusal("[tcp]")


# Ends one kind of process, or spoils an import, in the daemon itself and not in its rehearsal.
SABOTAGE = """
import os, pathlib, sys
pid, module = pathlib.Path(__file__).with_name("victim").read_text().split()
if int(pid) == os.getpid() and module.endswith("supervisor"):
    sys.modules[module] = None
elif int(pid) == os.getppid() and module in sys.orig_argv:
    os._exit(1)
"""


@pytest.mark.parametrize(
    "victims",
    [
        ["web.main"],
        pytest.param(["daemon.supervisor", "daemon.worker", "web.main"], marks=pytest.mark.long),
    ],
    ids=["late", "each"],
)
def test_a_version_that_fails_after_its_rehearsal_leaves_the_workers_at_work(
    lab, tmp_path, monkeypatch, victims
):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    (tmp_path / "victim").write_text("0 nobody")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    start_server(lab.server)
    before = ruleset(lab.gateway)
    # These rules drop every second SYN, for as long as a worker judges.
    inline = Inline(
        lab.gateway, f"[tcp]\ndrop_packet = 3\nam_droprate = 2\n[http]\nlisten = '127.0.0.1:{GATE[1]}'"
    )
    inline.start()

    def fail(victim):
        (tmp_path / "victim").write_text(f"{inline.process.pid} inline.{victim}")
        assert "failed after its rehearsal" in inline.cli("restart", check=False).stderr
        with pytest.raises(InlineError, match="the workers go on"):
            ask(inline.state_dir, "status")
        served = visit(lab.client, strangers(10, 4), patience=30).served
        assert len(served) == 10
        assert sum(bool(each.retransmissions) for each in served) >= 5
        assert gate_answers(lab)

    for victim in victims[:-1]:
        fail(victim)
    if victims[:-1]:
        (tmp_path / "victim").write_text("0 nobody")
        wait_for(lambda: inline.process.log.count(" is ready") == 2, "the next try", 120)
    fail(victims[-1])
    children = faults.children(inline.process.pid)
    assert inline.stop() == 0
    assert (ruleset(lab.gateway), bound_queues(lab.gateway)) == (before, [])
    assert {faults.state_of(pid) for pid in children} == {"Z"}


@pytest.mark.long
def test_a_restart_takes_new_workers_keeps_filters_and_tells_systemd(lab, run_inline, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(lab.folder / "notify"))
        systemd.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", str(lab.folder / "notify"))
        rules = "[dns]\n[floods]\npackets_per_second = 500"
        inline = run_inline("gateway.workers = 2\n" + rules)
        lab.server.run("iptables -A INPUT -p udp --sport 123 -j DROP")
        with Flood(lab.client, list(flood_packets("ntp-reflection", 2000)), rate=3000, seconds=100):
            wait_for(lambda: inline.metric("inline_filtered_packets_total") > 3000, "a filter")
            arrived = lab.server.run("iptables -nvxL INPUT 1").stdout
            for workers in (1, 3):
                inline.write_rules(f"gateway.workers = {workers}\n" + rules)
                inline.cli("restart")
                assert sorted(bound_queues(lab.gateway)) == list(range(5300, 5300 + workers))
                assert answered(lab.client, lab.server, plan.SERVER.v4)
            assert lab.server.run("iptables -nvxL INPUT 1").stdout == arrived
        assert inline.stop() == 0
        heard = [systemd.recv(200).split()[0].decode() for _ in range(6)]
    assert heard == ["READY=1", *["RELOADING=1", "READY=1"] * 2, "STOPPING=1"]


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_the_next_daemon_knows_the_attack_and_the_returning_clients(lab, run_inline, ending):
    start_server(lab.server, cookies=True)
    inline, clients = run_inline("[tcp]"), strangers(20, 4)
    assert len(visit(lab.client, clients).served) == len(clients)
    with syn_flood(lab, 4, rate=1000):
        wait_for(lambda: status(inline)["attacks"], "the attack")
        wait_for(lambda: (inline.state_dir / "workers.jsonl").read_text().count("\n") > 2, "the state file")
    inline.process.send_signal(ending)
    inline.process.wait()
    wait_for(lambda: not bound_queues(lab.gateway), "the workers to end")
    inline.start()
    # The flood is over, so only what was saved can have switched the defence on.
    assert wait_for(lambda: status(inline)["defences"], "the defence", 5)
    assert inline.metric("inline_table_entries", table="tcp_known_good") == len(clients)
