"""The machine as an IPVS director, with a service for each mode and each way of naming it in the rules."""

import json
import re
import socket
import struct
from pathlib import Path
from typing import NamedTuple

import pytest

from inline.lab import plan
from inline.lab.link import send
from inline.lab.plan import Pair
from inline.lab.stamp import tcp, udp
from vm.machine import QUERIES, RULES, answered, ask, run

# The server answers these clients by a cable of their own, as direct routing needs.
DIRECT_CLIENTS = Pair("198.18.128.0/17", "2001:db8:2000::/36")
UNBALANCED = plan.SERVER.v4
QUERY_LIMIT = 10
MAX_HALF_OPEN = 16


class Service(NamedTuple):
    number: int
    version: int
    is_direct: bool
    named_by: str = "virtual"
    has_mark: bool = False

    @property
    def virtual(self):
        return self._address(100)

    @property
    def real(self):
        return self._address(200)

    def client(self, network):
        assert network < 16, "beyond these, the address would be one of DIRECT_CLIENTS"
        prefix = 128 * self.is_direct + 8 * network + self.number
        return f"198.18.{prefix}.1" if self.version == 4 else f"2001:db8:{1 + self.is_direct}{prefix:03}::1"

    def answered(self, lab, network, **options):
        listen = self.virtual if self.is_direct else self.real
        return answered(lab, self.virtual, source=self.client(network), listen=listen, **options)

    def commands(self):
        """For `ipvsadm --restore`."""
        virtual, real = (f"[{each}]" if self.version == 6 else each for each in (self.virtual, self.real))
        by_port = [(f"-u {virtual}:53", f"{real}:53"), (f"-t {virtual}:80", f"{real}:80")]
        for service, server in [(f"-f {self.number}", real)] if self.has_mark else by_port:
            yield f"-A {service} -s rr\n-a {service} -r {server} {'-g' if self.is_direct else '-m'}\n"

    def _address(self, base):
        return f"{'198.51.100.' if self.version == 4 else '2001:db8:53::'}{base + self.number}"


NAT = [
    Service(0, 4, False),
    Service(1, 4, False, "real"),
    Service(2, 6, False),
    Service(3, 4, False, has_mark=True),
]
DIRECT = [Service(4, 4, True), Service(5, 6, True, "real"), Service(6, 4, True, has_mark=True)]


def set_up(lab):
    run("ipvsadm --clear; iptables -t mangle -F PREROUTING")
    for each in NAT + DIRECT:
        run(f"ip address add {each.virtual} dev wan" + " nodad" * (each.version == 6))
        if each.has_mark:
            run(f"iptables -t mangle -A PREROUTING -d {each.virtual} -j MARK --set-mark {each.number}")
    lab.gateway.run(
        "ipvsadm --restore", input="".join(line for each in NAT + DIRECT for line in each.commands())
    )
    far = f"peer name back address {plan.HOST_MAC} netns /proc/self/fd/{lab.client.namespace}"
    cable = f"ip link add back up address {plan.HOST_MAC} arp off type veth {far}"
    lab.server.run(cable, pass_fds=[lab.client.namespace])
    lab.client.run("ip link set back up")
    for network in DIRECT_CLIENTS:
        lab.server.run(f"ip route add {network} dev back table local")


def protect(tables):
    servers = [UNBALANCED, *(getattr(each, each.named_by) for each in NAT + DIRECT)]
    RULES.write_text(f"[gateway]\nservers = {json.dumps(servers)}\n{tables}")
    ask("reload")


def assert_responses_are_limited(lab):
    protect("[dns]\nresponses_per_second = 1\nslip = 2\n")
    for each in NAT:
        assert 1 <= each.answered(lab, 0) <= QUERIES // 6, each
        assert QUERIES // 3 <= each.answered(lab, 13, truncated=True) <= QUERIES // 2, each
        assert each.answered(lab, 1, count=1) == 1, each


def assert_queries_are_limited(lab):
    protect(f"[dns]\nrequests_per_second = {QUERY_LIMIT}\nresponses_per_second = {QUERY_LIMIT}\nslip = 0\n")
    for each in NAT + DIRECT:
        assert 1 <= each.answered(lab, 2) <= QUERIES // 2, each
        assert each.answered(lab, 3, count=QUERY_LIMIT) == QUERY_LIMIT, each  # so none is charged twice


def visit(lab, listener, service, network):
    """The server speaks, and then the client resets the connection."""
    with (
        lab.client.connect(service.virtual, 80, source=service.client(network), timeout=30) as client,
        listener.accept()[0] as server,
    ):
        server.settimeout(10)
        server.send(b"hello")
        assert client.recv(5) == b"hello"
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
        with pytest.raises(ConnectionResetError):
            server.recv(1)


def assert_clients_are_no_attack(lab):
    protect(f"[tcp]\nmax_half_open = {MAX_HALF_OPEN}\nsymmetric = true\n[floods]\n")
    before = _unsolicited()
    with lab.server.listen("::", 80) as listener:
        for each in NAT + DIRECT:
            for _ in range(3 * MAX_HALF_OPEN):
                visit(lab, listener, each, 4)
    status = ask("status")
    assert [reason for reason in status["reasons"] if reason.startswith("tcp")] == status["defences"] == []
    assert {each["kind"] for each in status["attacks"]} <= {"dns_flood"}  # of the checks before this one
    # The SYNs alone, a few of which a slow emulator may have had repeated. Any other segment would add 48.
    assert 0 <= _unsolicited() - before - 3 * MAX_HALF_OPEN * len(NAT + DIRECT) < 8
    assert status["tables"]["tcp_known_good"]["entries"] >= len(NAT)


def assert_a_syn_flood_is_stopped(lab, service, network):
    """Forged SYNs cost IPVS no entry, and a stranger gets in by the challenge."""
    protect(f"[tcp]\nmax_half_open = {MAX_HALF_OPEN}\nsyn_retry = 0\nsyn_challenge = 1\n")

    def flood(numbers):
        ends = ((f"198.19.{network}.{number % 250}", 2000 + number) for number in numbers)
        send(lab.client, [tcp(end, (service.virtual, 80), "S", 7919 * end[1]) for end in ends])

    def entries():
        return Path("/proc/net/ip_vs_conn").read_text().count(f"TCP C613{network:02X}")

    def answers():
        return ask("status")["reasons"].get("tcp_challenge_answer", 0)

    with lab.server.listen("::", 80) as listener:
        visit(lab, listener, service, network)
        flood(range(100))
        assert ask("status")["defences"]
        before = entries()
        flood(range(100, 600))
        visit(lab, listener, service, network + 1)
        assert MAX_HALF_OPEN <= before <= entries() < before + 10

        # That stranger may have been let in as a probe, of which mode 3 has none.
        protect("[tcp]\nsyn_retry = 0\nsyn_challenge = 3\n")
        before = answers()
        visit(lab, listener, service, network + 2)
        assert answers() > before


def assert_filters_charge_once_and_other_ports_are_watched(lab):
    protect(f'[floods]\n[[filter]]\nprotocol = "udp"\nports = [53]\nlimit = {QUERY_LIMIT}\n')
    before = _unsolicited()
    assert DIRECT[0].answered(lab, 5, count=QUERY_LIMIT) == QUERY_LIMIT
    assert DIRECT[0].answered(lab, 5) <= QUERIES // 2
    send(lab.client, [udp(("198.19.0.1", 123), (DIRECT[0].virtual, 4000), b"")] * 7)
    assert _unsolicited() - before == 7


def _unsolicited():
    saved = run("iptables-save -c -t mangle; ip6tables-save -c -t mangle")
    return sum(map(int, re.findall(r"\[(\d+):\d+\] -A INLINE-UNSOLICITED -j INLINE-SAMPLE", saved)))
