"""The whole daemon under load: the rate it keeps up with, and the delay it adds."""

import os
import socket
import threading
import time
from contextlib import contextmanager
from functools import partial
from random import Random
from statistics import quantiles

from benchmarks.loads import DROPS, SMALL, random_victim, response
from benchmarks.offload import cpu_seconds
from benchmarks.one_core import offer
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.network import Lab

VICTIM = "198.19.0.7"
RATES = range(50_000, 1_000_001, 25_000)
UDP_SEGMENT = 103
SEGMENTS = 32
FLOOD = 100_000
PROBES = 1500


@contextmanager
def running(lab, rules):
    inline = Inline(lab.gateway, rules).start()
    try:
        time.sleep(2)  # its spare worker is still importing
        yield inline
    finally:
        inline.stop()


def offer_segmented(host, rate, seconds):
    """One victim's responses, many to a send: the kernel then does little for each, until it queues them."""
    sent, start = 0, time.monotonic()
    with host.listen(plan.SERVER.v4, 53, udp=True) as server:
        server.setsockopt(socket.SOL_UDP, UDP_SEGMENT, len(SMALL))
        while (elapsed := time.monotonic() - start) < seconds:
            if sent > rate * elapsed:
                time.sleep(20e-6)
            else:
                server.sendto(SMALL * SEGMENTS, (VICTIM, 4000))
                sent += SEGMENTS
    return sent


def highest_rate(inline, worker, send, seconds=2):
    """Raise the rate until a packet goes unjudged or the sender falls behind, and return a table's cells."""
    cells = "0 |"
    for rate in RATES:
        judged, spent = inline.metric("inline_verdicts_total"), cpu_seconds(worker)
        sent = send(rate, seconds)
        time.sleep(0.3)
        if inline.metric("inline_verdicts_total") - judged < sent:
            return f"{cells} | packets passed unjudged at {round(sent / seconds, -3):,.0f}"
        cells = f"{round(sent / seconds, -3):,.0f} | {(cpu_seconds(worker) - spent) / seconds:.0%}"
        if sent < 0.95 * rate * seconds:
            break
    return f"{cells} | the sender's core was full"


def print_highest_rates(lab):
    random, cores = Random(1), sorted(os.sched_getaffinity(0))
    senders = {
        "one victim": partial(offer, lab.server, [response(VICTIM)]),
        f"one victim, {SEGMENTS} datagrams to a send": partial(offer_segmented, lab.server),
        "random victims and names": partial(
            offer, lab.server, [random_victim(random) for _ in range(1 << 18)]
        ),
    }
    lab.client.iptables("-t raw -I PREROUTING -j DROP")
    print("\n| Load | Highest rate with nothing unjudged | The worker's core | Stopped because |")
    print("|---|--:|--:|---|")
    with running(lab, DROPS) as inline:
        [worker] = (each["pid"] for each in inline.json("status")["workers"])
        os.sched_setaffinity(worker, cores[-1:])
        os.sched_setaffinity(0, cores[:1])
        for name, send in senders.items():
            print(f"| {name} | {highest_rate(inline, worker, send)} |", flush=True)


def delays(lab, flood):
    """The median and 99th percentile, in microseconds, from the server's socket to a bystander's."""
    sender = threading.Thread(target=offer, args=(lab.server, [response(VICTIM)], flood, 3 * bool(flood)))
    taken = []
    with (
        lab.server.listen(plan.SERVER.v4, 53, udp=True) as server,
        lab.client.listen("0.0.0.0", 4000, udp=True) as client,
    ):
        client.settimeout(2)
        sender.start()
        for count in range(PROBES):
            time.sleep(0.001)
            start = time.perf_counter()
            server.sendto(SMALL, (f"240.{count >> 8}.{count & 255}.1", 4000))
            client.recv(512)
            taken.append(1e6 * (time.perf_counter() - start))
    sender.join()
    percentiles = quantiles(taken, n=100)
    return percentiles[49], percentiles[98]


def print_delays(lab):
    floods = {"idle": 0, f"under {FLOOD:,} a second": FLOOD}
    bare = {name: delays(lab, flood) for name, flood in floods.items()}
    print("| Delay added, µs | p50 | p99 |\n|---|--:|--:|")
    with running(lab, DROPS):
        for name, flood in floods.items():
            median, tail = (
                judged - plain for judged, plain in zip(delays(lab, flood), bare[name], strict=True)
            )
            print(f"| {name} | {median:.0f} | {tail:.0f} |")


def main():
    with Lab() as lab:
        print_delays(lab)
        print_highest_rates(lab)


if __name__ == "__main__":
    main()
