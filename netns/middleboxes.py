"""What may stand between real clients and the gateway, set up on the lab's client host."""

import selectors
import threading
import time
from contextlib import contextmanager

from netfilterqueue import NetfilterQueue

from inline.lab import plan
from inline.lab.link import Link
from netns.syn_flood import strangers
from tests.network.pf import Pf

LONGEST_SECONDS = 120


@contextmanager
def pf(host):
    """The host's own TCP packets go through the model of pf."""
    model, done = Pf(), threading.Event()

    def judge(way, queued):
        sent = way(queued.get_payload(), time.monotonic_ns())
        queued.accept() if sent.onward else queued.drop()
        for reset in sent.back if way == model.from_outside else ():
            link.send(reset)

    def run():
        deadline = time.monotonic() + LONGEST_SECONDS
        while not done.is_set() and time.monotonic() < deadline:
            for key, _ in selector.select(0.05):
                key.data.run(block=False)

    with Link(host, listening=False) as link, selectors.DefaultSelector() as selector:
        for number, (chain, way) in enumerate(
            {"OUTPUT": model.from_client, "INPUT": model.from_outside}.items()
        ):
            with host.entered():
                queue = NetfilterQueue()
                queue.bind(number, lambda queued, way=way: judge(way, queued))
            selector.register(queue.get_fd(), selectors.EVENT_READ, queue)
            host.iptables(f"-A {chain} -p tcp -j NFQUEUE --queue-num {number}")
        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield
        finally:
            host.iptables("-F")
            done.set()
            thread.join()
            for key in selector.get_map().values():
                key.data.unbind()


def nat_pool(host, addresses):
    """Each connection takes one of the addresses at random. A reset ends a connection, and so its mapping."""
    for left, address in zip(range(len(addresses), 0, -1), addresses, strict=True):
        chance = f"-m statistic --mode random --probability {1 / left}"
        host.run(f"iptables -w -t nat -A POSTROUTING -p tcp {chance} -j SNAT --to-source {address}")


def strict_conntrack(host):
    for chain in ("INPUT", "OUTPUT"):
        host.iptables(f"-A {chain} -m conntrack --ctstate INVALID -j DROP")


def no_resets(host):
    """So the clients can prove themselves only by repeating their SYN."""
    host.iptables("-A OUTPUT -p tcp --tcp-flags RST RST -j DROP")


def each_in_turn(host):
    """Sets up each middlebox that should answer a challenge, and yields a stranger who is behind it."""
    for set_up in (strict_conntrack, lambda host: nat_pool(host, strangers(16, 4))):
        set_up(host)
        yield strangers(1, 4)[0]
        for table in ("filter", "nat"):
            host.iptables(f"-t {table} -F")
    with pf(host):
        yield strangers(1, 4)[0]


def route_replies_around(lab):
    """A cable from the server straight to the client, which only replies use."""
    far = f"/proc/self/fd/{lab.client.namespace}"
    lab.server.run(f"ip link add back type veth peer name back netns {far}", pass_fds=[lab.client.namespace])
    lab.client.run("ip link set back address 02:00:00:00:00:03 up")
    lab.server.run("ip link set back up")
    for hop, networks in (
        ("169.254.0.1", ("198.18.0.0/16", plan.SILENT.v4)),
        ("fe80::99", ("2001:db8:2::/48", plan.SILENT.v6)),
    ):
        lab.server.run(f"ip neighbour add {hop} lladdr 02:00:00:00:00:03 dev back nud permanent")
        for clients in networks:
            lab.server.run(f"ip route add {clients} via {hop} dev back onlink table local")
    for host in (lab.client, lab.server):
        host.run("ip link show back")
