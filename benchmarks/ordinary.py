"""What honest traffic pays on a day with no attack: its rate behind the shipped rules, against a stateful
gateway's.

The clients, the kernel, Inline and the servers all share one core. Each gateway has a lab of its own, and
they take turns. Run as root: python -m benchmarks.ordinary [LOAD]... [xdp]
"""

import re
import statistics
import sys
import time
from contextlib import ExitStack
from functools import cache

from benchmarks.absorb import STATEFUL
from benchmarks.one_core import CORE, Frames, on
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.link import send
from inline.lab.network import Lab
from inline.lab.stamp import udp
from netns import forged
from netns.servers import start_bind
from netns.syn_flood import start_server
from netns.victim import SHIPPED, transfer
from netns.xdp import InlineWithXdp

TURN_SECONDS = 0.1
FULL_RATE = 1e8
GAME = plan.SERVER.v4, 9000
PLAYERS = [(plan.CLIENT.v4, 10_000 + number) for number in range(2000)]
RESOLVERS = "240.0.0.0/5"  # so many that none nears its allowance


@cache
def moves():
    return [udp(each, GAME, bytes(18)) for each in PLAYERS], [udp(GAME, each, bytes(18)) for each in PLAYERS]


@cache
def move_frames():
    return [*map(Frames, moves())]


@cache
def questions():
    return Frames(forged.queries(50_000, "www.example.test", sources=RESOLVERS))


def small_packets(lab):
    """Of answered UDP flows, each way in turn."""
    ends = zip((lab.client, lab.server), move_frames(), strict=True)
    return sum(frames.offer(host, FULL_RATE, TURN_SECONDS / 2) for host, frames in ends) / TURN_SECONDS


def upload(lab):
    return 8 * transfer(lab.client, lab.server, plan.SERVER.v4, TURN_SECONDS) / 1e6


def download(lab):
    return 8 * transfer(lab.server, lab.client, plan.CLIENT.v4, TURN_SECONDS) / 1e6


def dns_queries(lab):
    return questions().converse(lab.client, 3 * TURN_SECONDS) / (3 * TURN_SECONDS)


def connections(lab):
    """Each fetches one small page."""
    wrk = "wrk", "-t1", "-c32", "-d1", "-H", "Connection: close", f"http://{plan.SERVER.v4}/"
    report = lab.client.run(*wrk).stdout
    assert "Socket errors" not in report, report
    return float(re.search(r"Requests/sec:\s*(\S+)", report)[1])


# Each with its unit and its rounds.
LOADS = {
    "small-packets": (small_packets, "a second", 51),
    "upload": (upload, "Mbit/s", 41),
    "download": (download, "Mbit/s", 41),
    "dns-queries": (dns_queries, "a second", 15),
    "connections": (connections, "a second", 5),
}


def ready_lab(labs, kind):
    lab = labs.enter_context(Lab())
    lab.gateway.iptables(STATEFUL)
    lab.client.iptables("-t raw -A PREROUTING -p udp -j DROP")  # a packet socket has seen them by then
    lab.server.iptables(f"-t raw -A PREROUTING -p udp --dport {GAME[1]} -j DROP")
    start_bind(lab.server)
    start_server(lab.server, cookies=True, backlog=511)
    inline = kind and kind(lab.gateway, SHIPPED).start()
    for host, packets in zip((lab.client, lab.server), moves(), strict=True):
        send(host, packets)
    return lab, inline


def main(words):
    print("| Traffic | A stateful gateway | With Inline | Ratio (middle half) |\n|---|--:|--:|--:|")
    with on(CORE), ExitStack() as labs:
        bare, _ = ready_lab(labs, None)
        shielded, inline = ready_lab(labs, InlineWithXdp if "xdp" in words else Inline)
        time.sleep(3)  # the spare workers are still importing
        for name in [each for each in LOADS if each in words] or LOADS:
            measure, unit, count = LOADS[name]
            rounds = [(measure(bare), measure(shielded)) for _ in range(count)]
            without, with_inline = map(statistics.median, zip(*rounds, strict=True))
            low, middle, high = statistics.quantiles(own / theirs for theirs, own in rounds)
            ratio = f"{middle:.2f} ({low:.2f} to {high:.2f})"
            print(f"| {name} | {without:,.0f} {unit} | {with_inline:,.0f} | {ratio} |", flush=True)
        assert not (attacks := inline.json("attacks")), f"the day was not ordinary: {attacks}"


if __name__ == "__main__":
    main(sys.argv[1:])
