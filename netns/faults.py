"""A gateway at work, and the things that go wrong with it. The drills assert; `bench.gaps` measures."""

import contextlib
import os
import signal
import time
from pathlib import Path

import dns.message

from inline.daemon.control_client import ask
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.link import send
from inline.lab.stamp import udp
from netns.probes import Lookups, Transfer, running
from netns.servers import start_bind

FIREWALLED = "203.0.113.66"
BLOCKED = "203.0.113.99"
OPERATORS_RULESET = f"""
*raw
COMMIT
*mangle
COMMIT
*security
COMMIT
*filter
-A FORWARD -s {FIREWALLED} -j DROP
COMMIT
"""


def rules(fail_open=True, queue_length=8192, limit=10_000):
    return f"""
        [gateway]
        fail_open = {str(fail_open).lower()}
        queue_length = {queue_length}
        [dns]
        responses_per_second = {limit}
        [[dns.zone]]
        names = ["www.example.test"]
        responses_per_second = 1
        slip = 0
        [tcp]
    """


def status(inline):
    return ask(inline.state_dir, "status")


def worker_pids(inline):
    return {worker["name"]: worker["pid"] for worker in status(inline)["workers"]}


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def state_of(pid):
    """The letter that `ps` shows, or Z for a process that is gone altogether."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "Z"


def programs_run(pid):
    """Grows with each program that the process has run, being the page faults of its ended children."""
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[8])


def bound_queues(host):
    with contextlib.suppress(FileNotFoundError):
        return [
            int(line.split()[0]) for line in host.read("/proc/net/netfilter/nfnetlink_queue").splitlines()
        ]
    return []


def wait_for_spare(inline):
    def is_waiting(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/comm").read_text() == "inline-spare\n"

    wait_for(lambda: any(map(is_waiting, children(inline.process.pid))), "a spare worker")


@contextlib.contextmanager
def paused(*pids):
    """With the supervisor first, a worker can stay paused for any time without being replaced."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
        wait_for(lambda pid=pid: state_of(pid) == "T", "a process to stop")
    try:
        yield
    finally:
        for pid in reversed(pids):
            os.kill(pid, signal.SIGCONT)


class Scene:
    """BIND behind Inline, a transfer, and four streams of lookups, of which only `honest` should work."""

    def __init__(self, lab, **settings):
        self.lab = lab
        self.settings = settings
        start_bind(lab.server)
        lab.gateway.run("iptables-restore", input=OPERATORS_RULESET)
        self.inline = Inline(lab.gateway, rules(**settings)).start()
        self.inline.cli("decisions", "add", BLOCKED, "--type", "block", "--duration", "1h")
        hosts = [f"host{number}.example.test" for number in range(100)]
        self.honest = Lookups(lab, "198.18.1.1", hosts)
        self.flood = Lookups(lab, "198.18.66.1", ["www.example.test"])
        self.firewalled = Lookups(lab, FIREWALLED, hosts)
        self.blocked = Lookups(lab, BLOCKED, hosts)
        self.transfer = Transfer(lab)

    def suffer(self, mishap):
        """Run a mishap amid the traffic. Returns when it began, and when all was seen to be well again."""
        with running(self.honest, self.flood, self.firewalled, self.blocked, self.transfer):
            self._settle()
            start = time.monotonic()
            mishap(self)
            self.mishap_seconds = time.monotonic() - start
            return start, self._settle()

    def _settle(self):
        """Wait for 50 lookups in a row to work, while the flood and the blocked address get nothing."""
        since = time.monotonic()

        def is_well():
            end = self.honest.asked[max(self.honest.answered, default=0)] if self.honest.asked else 0
            honest, flood, blocked = (
                each.outcomes(since, end)[-50:] for each in (self.honest, self.flood, self.blocked)
            )
            return len(honest) == 50 and all(honest) and not any(flood + blocked) and end

        return wait_for(is_well, "lookups to work and the flood to be cut")


def _replace_worker(scene, name, signal_number):
    os.kill(worker_pids(scene.inline)[name], signal_number)
    wait_for(lambda: f"worker {name} is judging again" in scene.inline.process.log, "a new worker")


def kill_dns_worker(scene):
    _replace_worker(scene, "dns-0", signal.SIGKILL)


def kill_tcp_worker(scene):
    _replace_worker(scene, "tcp-0", signal.SIGKILL)


def stop_dns_worker(scene):
    _replace_worker(scene, "dns-0", signal.SIGSTOP)


def kill_and_restart_daemon(scene):
    scene.inline.process.kill()
    scene.inline.process.wait()
    wait_for(lambda: not bound_queues(scene.lab.gateway), "the workers to die with their supervisor")
    scene.inline.start()


def overflow_queue(scene):
    """Pause the DNS worker for half a second or so, while ten queues' worth of answers arrive."""
    answer = dns.message.make_response(dns.message.make_query("host1.example.test", "A")).to_wire()
    burst = [udp((plan.SERVER.v4, 53), ("198.19.0.1", 5353), answer)] * 10 * scene.settings["queue_length"]
    with paused(scene.inline.process.pid, worker_pids(scene.inline)["dns-0"]):
        send(scene.lab.server, burst, rate=20_000)
        time.sleep(0.5)


def flush_ruleset(scene):
    """What a reload of the operator's own firewall does."""
    scene.lab.gateway.run("iptables-restore", input=OPERATORS_RULESET)
    wait_for(lambda: "put back" in scene.inline.process.log, "the chains to be put back")


def reload_often(scene, times=100):
    for number in range(times):
        scene.inline.write_rules(rules(**scene.settings, limit=10_001 + number))
        ask(scene.inline.state_dir, "reload")


def reload_bad_rules(scene):
    good = scene.inline.rules_path.read_text()
    scene.inline.rules_path.write_text(good.replace("slip = 0", "slip = 99"))
    scene.refusal = scene.inline.cli("reload", check=False)
    scene.inline.rules_path.write_text(good)
