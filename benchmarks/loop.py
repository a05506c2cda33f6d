"""The verdict loop beside its yardsticks.

Packets are queued while a listener is paused, and the CPU time that it takes to drain them is measured.
The listeners take turns in every round, on the same packets, so that noise falls on all alike.
Arguments narrow the run to the loads whose names contain them.
"""

import sys
import time
from contextlib import ExitStack, closing, contextmanager
from ipaddress import IPv4Network
from random import Random
from statistics import median

from benchmarks.listeners import Floor, InlineLoop, ScapyCallback, Yardstick
from benchmarks.loads import LOADS
from inline.engine.engine import Engine
from inline.engine.outcome import DROP
from inline.kernel.enforcer import offered
from inline.kernel.firewall import address_sets
from inline.kernel.firewall.install import Firewall, queue_numbers
from inline.kernel.firewall.steering import STRANGERS_OFFSET
from inline.lab import plan
from inline.lab.link import Link, addresses
from inline.lab.network import Lab
from inline.lab.stamp import packed
from inline.wire import packet

PACKETS = 8000
SCAPY_PACKETS = 200
ROUNDS = 9
SERVER = {packed(address) for address in plan.SERVER}


@contextmanager
def bench_lab(rules):
    """A lab with Inline's chains and no daemon, whose ends swallow all that reaches them."""
    if packet.__file__.endswith(".py"):
        sys.exit("Inline is not compiled; run `make bench`")
    with Lab() as lab, lab.gateway.entered():
        for host in (lab.client, lab.server):
            host.iptables("-t raw -I PREROUTING -j DROP")
        Firewall(rules).install()
        yield lab


def fill(lab, packets):
    with Link(lab.client, listening=False) as client, Link(lab.server, listening=False) as server:
        for each in packets:
            (server if addresses(each)[0] in SERVER else client).send(each)


def accepts_of(engine, packets):
    now = time.monotonic_ns()
    engine.tick(now)
    return bytes(engine.judge(each, 0, len(each), now).verdict != DROP for each in packets)


def drain_rate(lab, rules, listener, argument, packets):
    """Packets for each second of CPU time."""
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(closing(listener(number, kind == "dns", argument)))
            for kind, numbers in queue_numbers(rules).items()
            for number in (*numbers, *(first + STRANGERS_OFFSET for first in numbers if kind == "tcp"))
        ]
        fill(lab, packets)
        before = time.thread_time()
        drained = sum(each.drain() for each in listeners)
        spent = time.thread_time() - before
    if drained < len(packets) / 4:
        raise RuntimeError(f"only {drained} of {len(packets)} packets were queued")
    return drained / spent


def measure(load):
    rules, random = load.rules, Random(1)
    # The twin sees the same packets, and tells the yardsticks which to accept.
    engine, twin = Engine(rules, offered=offered), Engine(rules, offered=offered)
    warm_up = [load.packet(random) for _ in range(load.warm_up)]
    rounds = []
    with bench_lab(rules) as lab:
        blocks = [(IPv4Network((248 << 24) + 3 * index), 3600) for index in range(load.decisions)]
        address_sets.replace("block", blocks)
        for each in (engine, twin):
            accepts_of(each, warm_up)
        for _ in range(ROUNDS):
            packets = [load.packet(random) for _ in range(PACKETS)]
            accepts = accepts_of(twin, packets)
            engine.tick(time.monotonic_ns())
            rounds.append(
                {
                    "accepted": sum(accepts) / PACKETS,
                    "floor": drain_rate(lab, rules, Floor, accepts, packets),
                    "C": drain_rate(lab, rules, Yardstick, accepts, packets),
                    "Inline": drain_rate(lab, rules, InlineLoop, engine, packets),
                    "Scapy": drain_rate(lab, rules, ScapyCallback, accepts, packets[:SCAPY_PACKETS]),
                }
            )
    return rounds


def row(load, rounds):
    middle = {name: median(each[name] for each in rounds) for name in rounds[0]}
    ratio = median(each["Inline"] / each["C"] for each in rounds)
    rates = " | ".join(f"{round(middle[name], -2):,.0f}" for name in ("Scapy", "C", "floor", "Inline"))
    verdict = "" if ratio >= load.target else ", missed"
    return f"| {load.name} | {middle['accepted']:.0%} | {rates} | {ratio:.2f} | {load.target}{verdict} |"


def main(wanted):
    print(f"Packets for each second of CPU time; medians of {ROUNDS} rounds of {PACKETS:,} packets.\n")
    print("| Load | Forwarded | Scapy | C yardstick | Batch floor | Inline | Inline / C | Target |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for load in LOADS:
        if not wanted or any(word in load.name for word in wanted):
            print(row(load, measure(load)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
