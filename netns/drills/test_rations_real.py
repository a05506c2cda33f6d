"""Real servers that fall behind, under the shipped rules. `-s` shows the figures."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice

import pytest

from inline.lab import plan
from inline.lab.link import Flood
from netns import forged
from netns.answering import REACTION, clients, slow_down
from netns.lookups import look_up
from netns.probes import running
from netns.quic import FILE_BYTES, Visitors, download, initials, start_quic
from netns.servers import start_bind, start_unbound
from netns.victim import SHIPPED

pytestmark = pytest.mark.long
CAPACITY, RATE, SECONDS = 2000, 8000, 5
RELAYS = [f"127.0.1.{n}" for n in range(1, 5)]


def test_a_quic_server_serves_through_forged_handshakes(lab, run_inline):
    start_quic(lab.server)
    flood, inline = initials(12_000), run_inline(SHIPPED)
    with (
        Visitors(lab.client, clients(4), every=8, patience=2) as known,
        Visitors(lab.client, clients(4, 100), every=20, patience=5) as newcomers,
    ):
        with running(known):
            time.sleep(0.8)
        known.stay()
        with running(known):
            time.sleep(2)
        with Flood(lab.client, flood, rate=2000, seconds=12):
            with running(known):
                time.sleep(REACTION)
            known.count_afresh()
            with running(known, newcomers):
                time.sleep(SECONDS)
            served = known.wait(), newcomers.wait()
    print(f"\nknown and new QUIC clients, served and tried: {served}")
    assert_served(*served)
    assert [each["vector"] for each in inline.json("attacks")] == ["UDP request flood"]


def test_a_quic_download_is_untouched(lab, run_inline):
    start_quic(lab.server)
    inline = run_inline(SHIPPED)
    assert download(lab.client) == FILE_BYTES
    assert (inline.json("attacks"), inline.json("filters", "list")) == ([], [])


def assert_served(known, newcomers):
    assert known[0] >= 0.99 * known[1] > 0
    assert newcomers[0] >= 0.95 * newcomers[1] > 0


@contextmanager
def through_unbounds(lab):
    """A stub asks each in turn, and waits for no answer."""
    queries = [packet[28:] for packet in forged.queries(12 * RATE, "????????.example.test")]
    done = threading.Event()

    def ask(sock):
        began = time.monotonic()
        for number, (query, relay) in enumerate(zip(queries, cycle(RELAYS))):
            if number % 20 == 0 and done.wait(max(0, began + number / RATE - time.monotonic())):
                return
            sock.sendto(query[:2] + b"\1" + query[3:], (relay, 53))  # with recursion

    with lab.client.listen("127.0.0.1", 0, udp=True) as sock, ThreadPoolExecutor() as threads:
        asking = threads.submit(ask, sock)
        try:
            yield
        finally:
            done.set()
        asking.result()


def forging(name):
    return lambda lab: Flood(
        lab.client, forged.queries(8 * RATE, name, sources="240.0.0.0/4"), rate=RATE, seconds=60
    )


@pytest.mark.parametrize(
    ("flood", "kind"),
    [
        pytest.param(forging("????????.example.test"), "nxdomain_surge", id="forged"),
        pytest.param(through_unbounds, "nxdomain_surge", id="relayed"),
        pytest.param(forging("www.example.test"), "udp_request_flood", id="a name that exists"),
    ],
)
def test_bind_serves_through_a_flood_of_names(lab, run_inline, flood, kind):
    start_bind(lab.server)
    slow_down(lab.server, 53, CAPACITY, "-m length --length 49:65535")  # not the queries that Inline empties
    for number, relay in enumerate(RELAYS if flood is through_unbounds else ()):
        start_unbound(lab.client, f"198.18.{250 + number}.53", listen=relay)
    inline, addresses = run_inline(SHIPPED), [address for address, _ in islice(clients(4), 220)]

    def served(sources, name, rate, tries):
        habits = {"rate": rate, "tries": tries, "timeout": 1, "follow": True}
        return look_up(lab.client, sources, name, "A", plan.SERVER.v4, **habits), len(sources)

    served(addresses[:20] * 4, "www.example.test", 40, 1)
    with flood(lab), ThreadPoolExecutor() as threads:
        time.sleep(REACTION)
        known = threads.submit(served, addresses[:20] * 2 * SECONDS, "www.example.test", 40, 1)
        newcomers = served(addresses[20 : 20 + 20 * SECONDS], "host{}.example.test", 20, 3)
        print(f"\nknown and new resolvers, served and tried: {known.result()}, {newcomers}")
    assert_served(known.result(), newcomers)
    assert kind in [each["kind"] for each in inline.json("attacks")]
