"""Floods that a UDP service answers, under the shipped rules. `-s` shows the figures."""

import time
from contextlib import suppress
from random import Random

import pytest

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood
from inline.lab.stamp import udp
from netns.answering import GAME, REQUEST, VICTIMS, reflect, requests, serve_through, start_service
from netns.harm.scenarios.services import behind_dnat
from netns.probes import running
from netns.streams import Sink
from netns.victim import SHIPPED, Echoes

long = pytest.mark.long
SENDERS = {
    "forged": {},
    "1 socket": {"hosts": 1, "port": 4444},
    "10 hosts": {"hosts": 10},
    "250 sockets": {"hosts": 250, "port": 4444},
}
FORGERIES = {
    "a socket": {"hosts": 1, "port": 4444},
    "an address": {"hosts": 1},
    "a prefix": {},
    "a port of a prefix": {"port": 4444},
}


def named(inline):
    return [(each["vector"], each["target"]) for each in inline.json("attacks")]


def assert_was_no_attack(inline):
    [attack] = inline.json("attacks")
    assert attack["vectors"][0]["detail"].startswith("it was no attack")


def address_of(lab, route):
    return behind_dnat(lab, GAME) if route == "dnat" else plan.SERVER.of(6 if route == "ipv6" else 4)


@pytest.mark.parametrize(
    ("senders", "capacity", "rate", "route"),
    [
        ("forged", 300, 1500, "dnat"),
        pytest.param("10 hosts", 300, 1500, "ipv6", marks=long),
        pytest.param("1 socket", 2000, 30_000, "routed", marks=long),
        *(pytest.param(each, 2000, 8000, "routed", marks=long) for each in SENDERS),
    ],
)
def test_a_service_that_falls_behind_is_rationed(lab, run_inline, senders, capacity, rate, route):
    """On a busy machine the first reading may be disturbed, so the small drill allows more."""
    to, is_small = address_of(lab, route), capacity < 2000
    start_service(lab.server, capacity=capacity)
    inline = run_inline(SHIPPED)
    flood = requests(min(12 * rate, 100_000), to, **SENDERS[senders])
    served = serve_through(lab, to, flood, rate, 2 if is_small else 6)
    print(f"\n{senders}, {rate} at {capacity}: {served}")
    known, newcomers = served.shares()
    assert known >= (0.8 if is_small else 0.99)
    assert newcomers >= (0.8 if is_small else 0.95)
    host = f"[{plan.SERVER.v6}]" if route == "ipv6" else plan.SERVER.v4
    assert named(inline) == [("UDP request flood", f"{host}:{GAME}")]


@pytest.mark.parametrize(
    ("forged", "rate", "route"),
    [
        ("a socket", 1500, "dnat"),
        pytest.param("an address", 1500, "ipv6", marks=long),
        *(pytest.param(each, 15_000, "routed", marks=long) for each in FORGERIES),
    ],
)
def test_a_service_does_not_amplify(lab, run_inline, forged, rate, route):
    to, victims = address_of(lab, route), VICTIMS.of(6 if route == "ipv6" else 4)
    start_service(lab.server, gain=30)
    inline = run_inline(SHIPPED)
    flood = requests(12 * rate, to, sources=victims, **FORGERIES[forged])
    gain, (served, tried) = reflect(lab, to, flood, rate, 2.5 if rate < 2000 else 4)
    print(f"\n{forged}, {rate} a second: {gain:.2f} bytes for each; {served} of {tried} neighbours served")
    assert gain <= 1
    assert served == tried > 0
    assert named(inline) == [("UDP amplification", victims)]
    wait_for(lambda: "saved a sample" in inline.process.log, "evidence")


def test_a_poller_that_waits_for_each_answer_is_soon_let_be(lab, run_inline):
    to = address_of(lab, "dnat")
    start_service(lab.server, gain=30)
    inline = run_inline(SHIPPED)

    def is_answered():
        time.sleep(0.003)
        with suppress(TimeoutError), lab.client.connect(to, GAME, udp=True, timeout=1) as sock:
            sock.send(REQUEST)
            return len(sock.recv(2048)) > len(REQUEST)
        return False

    deadline, lost = time.monotonic() + 30, 0
    while "attack ended" not in inline.process.log:
        assert time.monotonic() < deadline
        lost += not is_answered()
    print(f"\nit lost {lost} requests")
    assert all(is_answered() for _ in range(400))
    assert_was_no_attack(inline)


@long
def test_a_poller_that_retries_is_served(lab, run_inline):
    to = address_of(lab, "dnat")
    start_service(lab.server, gain=30)
    inline = run_inline(SHIPPED)
    with Echoes(lab.client, None, to, GAME, tries=4, wait=1) as poller:
        with running(poller):
            time.sleep(4.5)
        assert poller.served() == poller.tried > 500
    assert_was_no_attack(inline)


@long
def test_honest_traffic_that_looks_like_these_floods_is_untouched(lab, run_inline):
    """Each begins suddenly, at a service that has answered a little. At the end that service is killed."""
    service, to, random = start_service(lab.server), (plan.SERVER.v4, GAME), Random(1)
    inline, arrived = run_inline(SHIPPED), Sink(lab.server, f"-p udp --dport {GAME}", "")
    homes = [("198.19.7.9", 5000 + n) for n in range(100)]
    crowd, sent = requests(20_000, to[0]), 0

    def send(packets, rate):
        nonlocal sent
        sent += Flood(lab.client, packets, rate=rate, seconds=3).wait()

    send(crowd[:1000], 300)
    send(crowd[1000:], 3000)
    send([udp(homes[0], to, random.randbytes(1300)) for _ in range(20_000)], 6000)  # a VPN
    send([udp(home, to, bytes(172)) for home in homes], 5000)  # calls, on hold
    with Flood(lab.server, [udp(to, home, bytes(1316)) for home in homes], rate=5000, seconds=5):
        send([udp(home, to, b"still here") for home in homes], 200)
    service.stop()
    send(requests(30_000, to[0])[20_000:], 3000)
    assert arrived.count() == sent
    assert inline.json("attacks") == []
