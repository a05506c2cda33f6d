"""`inline restart`, and what a daemon that was stopped or killed leaves for the next."""

import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from inline import __version__
from inline.daemon.control_client import CREDENTIALS, ask
from inline.errors import InlineError
from inline.kernel.nfqueue.binding import Limit
from inline.kernel.nfqueue.queue import Queue
from inline.lab import plan
from inline.lab.gateway import INLINE, Inline
from inline.lab.host import wait_for
from inline.lab.link import Flood
from inline.lab.traffic.generate import flood_packets
from netns import faults
from netns.chains import answered, ruleset, take_away_string_match
from netns.faults import bound_queues, status, worker_pids
from netns.syn_flood import Arrivals, start_server, strangers, syn_flood, visit
from netns.victim import read_links
from netns.xdp import InlineWithXdp, program_on

BLOCKED = "203.0.113.99"
DROPPED, NUMBERED = 5, 7  # columns of the kernel's list of queues
GATE = ("127.0.0.1", 8081)
HTTP = f"[http]\nlisten = '127.0.0.1:{GATE[1]}'"
REPOSITORY = Path(__file__).parents[2]
VERSION_0_2_0 = "2fe49a2"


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


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder that comes first on the Python path of every daemon."""
    (tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    return tmp_path / "site"


def install(site, version):
    """Make `inline` the code of a commit, or with None, the code that is being tested."""
    source = REPOSITORY
    if version:
        source = site.with_name(version)
        archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", version, "inline"])
        source.mkdir()
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    (site / "inline").unlink(missing_ok=True)
    (site / "inline").symlink_to(source / "inline")


@pytest.mark.parametrize(
    ("rate", "old_version"),
    [
        (1000, None),
        pytest.param(10_000, None, marks=pytest.mark.long),
        pytest.param(1000, VERSION_0_2_0, marks=pytest.mark.long, id="from 0.2.0"),
    ],
)
def test_a_restart_in_a_flood_leaves_no_gap(lab, site, rate, old_version):
    start_server(lab.server, backlog=4096)
    before, arrivals, clients = ruleset(lab.gateway), Arrivals(lab.server), strangers(20, 4)
    install(site, old_version)
    inline = Inline(lab.gateway, "[tcp]\n" + HTTP).start()
    inline.cli("decisions", "add", BLOCKED, "--type", "block")
    assert len(visit(lab.client, clients).served) == len(clients)
    faults.wait_for_spare(inline)
    install(site, None)
    good = inline.rules_path.read_text()
    inline.rules_path.write_text(good.replace("[tcp]", "[tcp]\nportz = 1"))
    with pytest.raises(InlineError, match=r"the running one goes on:\n.*tcp.portz"):
        ask(inline.state_dir, "restart")
    inline.rules_path.write_text(good)

    # The SYNs that came before the defence would pass again as retransmissions, so none comes round soon.
    with syn_flood(lab, 4, rate=rate, seconds=110, cycle=30):
        wait_for_defence(lab, inline, clients[0])
        old, (attack,) = faults.children(inline.process.pid), status(inline)["attacks"]
        arrived, sent = arrivals.count(), read_links(lab).offered
        with repeating(
            lambda: len(visit(lab.client, clients, over=0.4, patience=10).served),
            lambda: len(visit(lab.client, [BLOCKED], patience=0.1).served),
            lambda: gate_answers(lab),
        ) as (returning, blocked, gate):
            restarted = inline.json("restart")
        arrived, sent = arrivals.count() - arrived, read_links(lab).offered - sent
        print(f"{arrived} of about {sent} SYNs passed; {sum(returning)} visits by returning clients")
        # The defence lets a trickle in at any time, which is only under 1% of a fast flood.
        assert arrived < sent / (100 if rate >= 10_000 else 10)
        assert (set(returning), set(blocked), set(gate)) == ({len(clients)}, {0}, {True})
        assert {faults.state_of(pid) for pid in old} == {"Z"}
        assert [each["id"] for each in wait_for(lambda: status(inline)["attacks"], "the attack")] == [
            attack["id"]
        ]
    wait_for(lambda: sent_to_queue(inline) <= queued_so_far(lab), "no packet to have passed a queue", 20)
    versions = "0.2.0" if old_version else __version__, __version__
    assert (restarted["previous_version"], restarted["version"]) == versions
    # 0.2.0 becomes the new version. Later ones start it, and the first process stays to wait for it.
    daemons = [inline.process.pid] if old_version else faults.children(inline.process.pid)
    assert ([status(inline)["pid"]], status(inline)["faults"]) == (daemons, [])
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
@pytest.mark.parametrize("old_version", [None, VERSION_0_2_0], ids=["this version", "from 0.2.0"])
def test_each_reason_not_to_start_leaves_the_old_daemon_as_it_was(lab, site, monkeypatch, old_version):
    take_away_string_match(site, monkeypatch)
    install(site, old_version)
    inline = Inline(lab.gateway, "[tcp]").start()
    faults.wait_for_spare(inline)
    install(site, None)
    workers, chains = worker_pids(inline), rules_in_kernel(lab)

    def refusal(rules):
        inline.write_rules(rules)
        with pytest.raises(InlineError, match="the running one goes on") as caught:
            ask(inline.state_dir, "restart")
        assert (worker_pids(inline), rules_in_kernel(lab)) == (workers, chains)
        return str(caught.value)

    with lab.gateway.listen(*GATE):
        assert "Address already in use" in refusal("[tcp]\n" + HTTP)
    with lab.gateway.entered(), closing(Queue([5401], Limit(16, fail_open=True))):
        assert "queue 5401 is in use" in refusal("gateway.workers = 2\n[tcp]")
    assert "no `absent` extension" in refusal("[tcp]\n[dns]\nresponses_per_second = 5")
    (site / "netfilterqueue.py").write_text("raise ImportError('half installed')")
    refusal("[tcp]")
    (site / "prometheus_client.py").write_text("raise ImportError('half installed')")
    assert "half installed" in refusal("[tcp]")


def rules_in_kernel(lab):
    """A set that only a failed version wanted stays, empty and unused, until Inline stops."""
    return [
        sorted(line for line in lab.gateway.run(tool).stdout.splitlines() if line.startswith("-A"))
        for tool in ("iptables-save", "ip6tables-save")
    ]


# Makes every process that starts from now on do something else where it would call one function.
SABOTAGE = """
import importlib, os, signal, sys, time
if {process!r} in sys.orig_argv:
    module, owner, name = {function!r}.rsplit(".", 2)
    setattr(getattr(importlib.import_module(module), owner), name, lambda *_: {action})
"""
OTHER_RULES = f"""
gateway.workers = 2
decisions.block = ["{strangers(1, 4)[0]}"]
[tcp]
ports = [80, 81]
[floods]
[[filter]]
to = "{plan.SERVER.v4}"
protocol = "tcp"
"""
KILLED, HANGS = "os.kill(os.getpid(), signal.SIGKILL)", "time.sleep(100)"
FAILURES = {
    "a worker cannot start": ("inline.daemon.worker", "inline.child.Parent.wait_for_descriptors", "1/0"),
    "a worker dies at its first turn": ("inline.daemon.worker", "inline.child.Parent.receive", KILLED),
    "a worker hangs with the queue": ("inline.daemon.worker", "inline.child.Parent.receive", HANGS),
    "it hangs with a queue unread": ("run", "inline.child.Child.share", HANGS),
    "it is killed with a queue unread": ("run", "inline.child.Child.share", KILLED),
    "the chains are refused": ("run", "inline.kernel.firewall.install.Firewall.install", "1/0"),
    "the web process dies": ("inline.web.main", "inline.child.Parent.wait_for_command", KILLED),
    "it is killed at the last step": ("run", "inline.daemon.restart.RunningDaemon.finish", KILLED),
}


def sabotage(site, process, function, action):
    (site / "sitecustomize.py").write_text(SABOTAGE.format(process=process, function=function, action=action))


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "failures",
    [["it is killed at the last step"], pytest.param(list(FAILURES), marks=pytest.mark.long)],
    ids=["late", "each"],
)
def test_a_new_version_that_fails_leaves_the_old_one_fully_at_work(lab, site, failures):
    start_server(lab.server)
    before = ruleset(lab.gateway)
    # These rules drop every second SYN, for as long as a worker judges.
    inline = Inline(lab.gateway, "[tcp]\ndrop_packet = 3\nam_droprate = 2\n[floods]\n" + HTTP).start()
    faults.wait_for_spare(inline)
    workers, chains = worker_pids(inline), rules_in_kernel(lab)
    inline.write_rules(OTHER_RULES + HTTP)

    for failure in failures:
        sabotage(site, *FAILURES[failure])
        with pytest.raises(InlineError, match="the running one goes on") as caught:
            ask(inline.state_dir, "restart")
        print(f"{failure}: {caught.value}")
        assert (worker_pids(inline), rules_in_kernel(lab)) == (workers, chains)
        served = visit(lab.client, strangers(10, 4), patience=30).served
        assert len(served) == 10
        assert sum(bool(each.retransmissions) for each in served) >= 5
        assert gate_answers(lab)
        assert [each["kind"] for each in status(inline)["faults"]] == ["restart_failed"]
        assert inline.metric("inline_unjudged_packets_total") == 0

    inline.cli("decisions", "add", BLOCKED, "--type", "block")
    assert not visit(lab.client, [BLOCKED], patience=0.3).served
    children = faults.children(inline.process.pid)
    assert inline.stop() == 0
    assert (ruleset(lab.gateway), bound_queues(lab.gateway)) == (before, [])
    assert {faults.state_of(pid) for pid in children} == {"Z"}


@pytest.mark.long
def test_with_xdp_neither_a_failed_restart_nor_a_good_one_lets_a_reflection_pass(lab, site):
    inline = InlineWithXdp(lab.gateway, "[floods]\npackets_per_second = 500").start()
    program = program_on(lab.gateway)
    lab.server.run("iptables -A INPUT -p udp --sport 123 -j DROP")
    with Flood(lab.client, list(flood_packets("ntp-reflection", 2000)), rate=3000, seconds=100):
        wait_for(lambda: inline.metric("inline_filtered_packets_total") > 3000, "a filter")
        arrived, (attack,) = lab.server.run("iptables -nvxL INPUT 1").stdout, status(inline)["attacks"]

        def assert_all_is_filtered():
            enough = inline.metric("inline_filtered_packets_total") + 25_000  # for longer than a lease lasts
            wait_for(lambda: inline.metric("inline_filtered_packets_total") > enough, "more to be filtered")
            assert lab.server.run("iptables -nvxL INPUT 1").stdout == arrived

        sabotage(site, *FAILURES["it is killed at the last step"])
        assert "the running one goes on" in inline.cli("restart", check=False).stderr
        wait_for(lambda: program_on(lab.gateway) == program, "the old program")
        assert_all_is_filtered()
        (site / "sitecustomize.py").unlink()
        inline.cli("restart")
        assert_all_is_filtered()
        assert [(each["id"], each["ended"]) for each in inline.json("attacks")] == [(attack["id"], None)]


@pytest.mark.long
def test_a_stop_in_the_middle_of_a_restart_leaves_nothing(lab, site):
    before, inline = ruleset(lab.gateway), Inline(lab.gateway, "[tcp]").start()
    hangs = "(print('hanging', flush=True), time.sleep(100))"
    sabotage(site, "run", "inline.daemon.restart.RunningDaemon.finish", hangs)
    restart = lab.gateway.start(*INLINE, "restart", "--rules", inline.rules_path)
    wait_for(lambda: "hanging" in inline.process.log, "the new daemon to have it all")
    children = faults.children(inline.process.pid)
    assert (inline.stop(), restart.wait(20)) == (0, 1)
    assert (ruleset(lab.gateway), bound_queues(lab.gateway)) == (before, [])
    assert {faults.state_of(pid) for pid in children} == {"Z"}


@pytest.mark.long
@pytest.mark.parametrize("old_version", [None, VERSION_0_2_0], ids=["this version", "from 0.2.0"])
def test_restarts_take_new_workers_keep_filters_and_pass_signals_on(lab, site, old_version):
    rules = "[dns]\n[floods]\npackets_per_second = 500"
    install(site, old_version)
    inline = Inline(lab.gateway, "gateway.workers = 2\n" + rules).start()
    faults.wait_for_spare(inline)
    install(site, None)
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
    daemon = status(inline)["pid"]
    wait_for(lambda: faults.children(inline.process.pid) == [daemon], "the second daemon to end")
    inline.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "reloaded" in inline.process.log, "a reload")
    inline.process.kill()
    wait_for(lambda: faults.state_of(daemon) == "Z" and not bound_queues(lab.gateway), "the daemon to die")


@pytest.mark.long
def test_systemd_is_told_of_the_new_process_and_hears_only_from_its_main_one(lab, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        systemd.bind(str(lab.folder / "notify"))
        systemd.settimeout(60)

        def hear():
            message, ((*_, credentials),), *_ = systemd.recvmsg(200, 100)
            return CREDENTIALS.unpack(credentials)[0], message.split()[0].decode()

        monkeypatch.setenv("NOTIFY_SOCKET", str(lab.folder / "notify"))
        inline = Inline(lab.gateway, "[dns]")
        as_systemd = ("sh", "-c", 'SYSTEMD_EXEC_PID=$$ exec "$@"', "sh")
        first = lab.gateway.start(*as_systemd, *INLINE, "run", "--rules", inline.rules_path)
        assert hear() == (first.pid, "READY=1")
        inline.cli("restart")
        second = status(inline)["pid"]
        assert first.wait(20) == 0
        os.kill(second, signal.SIGTERM)
        heard = [hear() for _ in range(3)]
    assert heard == [(first.pid, f"MAINPID={second}"), (second, "READY=1"), (second, "STOPPING=1")]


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
