"""The emulated machine itself as the lab's gateway, with Inline as a system service."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from inline.daemon import control_client
from inline.lab import cleanup, host, plan
from inline.lab.network import Lab

RULES = Path("/etc/inline/rules.toml")
SLOW = 300  # seconds for anything at all, under emulation
QUERIES = 60

if "inline.checks" not in Path("/proc/cmdline").read_text().split():
    raise SystemExit("these checks change the machine's own firewall; run them with `sudo make vm`")


def run(command, check=True):
    """A shell command's output. The checks' own import path must not reach the package under test."""
    environment = {**os.environ, "PYTHONPATH": "", "DEBIAN_FRONTEND": "noninteractive"}
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=SLOW, env=environment)
    assert not (check and done.returncode), f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr if done.returncode else done.stdout


def install(name):
    return run(
        f"apt-get install -y --reinstall -o Dpkg::Options::=--force-confold /mnt/share/{name}.deb 2>&1"
    )


def write_rules(more="", limit=1):
    dns = f"[dns]\nresponses_per_second = {limit}\nslip = 0\n"
    RULES.write_text(f"[gateway]\nservers = {json.dumps(plan.SERVERS)}\n{dns}{more}")


def unit(name):
    return run(f"systemctl show inline --value -p {name}").strip()


def ask(command):
    """Much quicker, under emulation, than running the command."""
    return control_client.ask(Path("/var/lib/inline"), command, patience=SLOW)


def wait_for(condition, what):
    """It pauses, because the one emulated processor is needed for whatever is awaited."""
    return host.wait_for(lambda: condition() or time.sleep(2), what, SLOW)


def main_pid():
    pid = int(unit("MainPID"))
    assert pid, "the service is not running"
    return pid


def log():
    return run("journalctl -b -u inline --no-pager -o cat")


class Gateway(Lab):
    """The machine has no network card, so it is as sealed as a lab of namespaces is."""

    def _host(self, name, undo):
        made = super()._host(name, undo)
        if name == "gateway":
            made.namespace = os.open(host.OWN_NAMESPACE, os.O_RDONLY)
            undo.callback(run, "ip link delete wan; ip link delete lan", check=False)
        return made

    def _start_cleanup(self):
        namespaces = [self.client.namespace, self.server.namespace]
        arguments = map(str, (os.getpid(), self.folder, *namespaces))
        return subprocess.Popen(
            [sys.executable, "-I", "-S", cleanup.__file__, *arguments],
            stdin=subprocess.PIPE,
            pass_fds=namespaces,
        )


def answered(lab, to, *, source="", count=QUERIES, listen=None, truncated=False):
    """How many of so many identical queries get their answer, from a server that answers each."""
    question = b"\x03www\x07example\x04test\0\0\1\0\1"
    record = b"\xc0\x0c\0\1\0\1\0\0\1\0\0\4\xc6\x33\x64\x50"
    answers = 0
    with (
        lab.server.listen(listen or plan.SERVER.of(6 if ":" in to else 4), 53, udp=True, timeout=3) as server,
        lab.client.connect(to, 53, source=source, udp=True, timeout=3) as client,
    ):
        for number in range(count):
            client.send(number.to_bytes(2) + b"\0\0\0\1\0\0\0\0\0\0" + question)
        try:
            for _ in range(count):
                query, peer = server.recvfrom(512)
                server.sendto(query[:2] + b"\x84\0\0\1\0\1\0\0\0\0" + question + record, peer)
        except TimeoutError:
            pass
        try:
            for _ in range(count):
                answers += bool(client.recv(512)[2] & 2) == truncated
        except TimeoutError:
            pass
    return answers


def assert_limited(lab, network):
    """A flood from one prefix of each family is cut down, and another prefix is still answered."""
    for version, flooded, other in (
        (4, f"198.18.{network}.1", f"198.18.{network + 1}.1"),
        (6, f"2001:db8:10{network:02}::1", f"2001:db8:10{network + 1:02}::1"),
    ):
        assert 1 <= answered(lab, plan.SERVER.of(version), source=flooded) <= QUERIES // 6
        assert answered(lab, plan.SERVER.of(version), source=other, count=1) == 1


def wait_until_active():
    wait_for(lambda: unit("ActiveState") == "active", "the service")
