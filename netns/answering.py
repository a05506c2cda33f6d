"""A UDP service that answers everybody, the floods that it answers, and what becomes of its clients."""

import socket
import sys
import time
from ipaddress import ip_address
from random import Random
from typing import NamedTuple

from inline.lab import plan
from inline.lab.link import SO_RCVBUFFORCE, Flood
from inline.lab.stamp import address_in, udp
from inline.lab.traffic.exchanges import any_port
from netns.probes import running
from netns.victim import HELLO_BYTES, Echoes

GAME = 27020
REQUEST = b"status?".ljust(HELLO_BYTES)
HEADERS = {4: 28, 6: 48}
ANYWHERE = plan.Pair(plan.SPARE_CLIENTS, plan.SILENT.v6)
VICTIMS = plan.Pair("198.19.7.0/24", "2001:db8:8000:700::/56")
REACTION = 2  # seconds


def start_service(host, *, gain=1, capacity=None):
    """It echoes each request, padded to `gain` times the bytes of its datagram."""
    process = host.start(sys.executable, "-m", __name__, str(gain))
    process.wait_until(lambda: "answering" in process.log, "the service to start")
    if capacity:
        slow_down(host, GAME, capacity)
    return process


def slow_down(host, port, capacity, match=""):
    """As if, on any machine, it could take only so many datagrams a second, with a tenth of that queued."""
    limit = f"--hashlimit-above {capacity}/s --hashlimit-burst {capacity // 10} --hashlimit-name capacity"
    for tool in ("iptables", "ip6tables"):
        host.run(f"{tool} -w -A INPUT -p udp --dport {port} {match} -m hashlimit {limit} -j DROP")


def requests(count, to, *, sources=None, hosts=0, port=None):
    """Forged anywhere in `sources`, or from so many `hosts` there. Without a `port`, each has its own."""
    random, sources = Random(1), sources or ANYWHERE.of(ip_address(to).version)
    fixed = [address_in(sources, random) for _ in range(hosts)]
    addresses = (fixed[n % hosts] if hosts else address_in(sources, random) for n in range(count))
    return [udp((address, port or any_port(random)), (to, GAME), REQUEST) for address in addresses]


def clients(version, first=0):
    """Addresses, each in a prefix of its own, with any port."""
    for number in range(first, first + 10_000):
        third, host = number % 256, 1 + number // 256
        yield f"198.18.{third}.{host}" if version == 4 else f"2001:db8:2:{third:x}00::{host}", 0


class Served(NamedTuple):
    known: tuple[int, int]  # served, and tried
    newcomers: tuple[int, int]

    def shares(self):
        return [served / tried for served, tried in self]


def serve_through(lab, to, flood, rate, seconds):
    """20 known clients ask 100 times a second. After `REACTION`, 20 newcomers a second try up to 3 times."""
    version = ip_address(to).version
    with (
        Echoes(lab.client, None, to, GAME, flows=20, every=2, sources=clients(version)) as known,
        Echoes(lab.client, None, to, GAME, tries=3, every=10, sources=clients(version, 20)) as newcomers,
        running(known),
    ):
        time.sleep(2)
        with Flood(lab.client, flood, rate=rate, seconds=60):
            time.sleep(REACTION)
            first = known.tried
            with running(newcomers):
                time.sleep(seconds)
            last, served = known.tried, newcomers.served()
            time.sleep(0.3)
        return Served((known.served_among(range(first, last)), last - first), (served, newcomers.tried))


def reflect(lab, to, flood, rate, seconds):
    """The bytes that the victims get for each that is sent, from `REACTION` on, and their served clients.

    The clients are newcomers in the same prefix, who try up to 3 times.
    """
    version = ip_address(to).version
    victims = VICTIMS.of(version)
    homes = ((str(ip_address(address_in(victims, Random(n)))), 0) for n in range(100, 10_000))
    for host, side in ((lab.client, "d"), (lab.gateway, "s")):
        host.run(f"ip{'6' * (version == 6)}tables -w -t raw -I PREROUTING -{side} {victims} -p udp -j ACCEPT")

    def counted():
        return [_bytes_at(host, version) for host in (lab.client, lab.gateway)]

    with (
        Echoes(lab.client, None, to, GAME, tries=3, every=40, sources=homes) as neighbours,
        Flood(lab.client, flood, rate=rate, seconds=60),
    ):
        time.sleep(REACTION)
        before = counted()
        with running(neighbours):
            time.sleep(seconds)
        after = counted()
        return (after[0] - before[0]) / (after[1] - before[1]), (neighbours.served(), neighbours.tried)


def _bytes_at(host, version):
    rule = host.run(f"ip{'6' * (version == 6)}tables -w -t raw -v -S PREROUTING 1").stdout.split()
    return int(rule[rule.index("-c") + 2])


def _serve(gain):
    with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 24)
        sock.bind(("::", GAME))
        print("answering", flush=True)
        while True:
            request, peer = sock.recvfrom(2048)
            headers = HEADERS[4 if "." in peer[0] else 6]
            sock.sendto(request.ljust(gain * (headers + len(request)) - headers), peer)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
