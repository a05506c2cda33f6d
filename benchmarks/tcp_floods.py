"""Under the shipped rules: SYN floods of each shape through the real kernel, and idle sockets.

Run as root: python -m benchmarks.tcp_floods [RATE]
"""

import sys
import time
from contextlib import ExitStack
from pathlib import Path

from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.link import Flood
from inline.lab.network import Lab
from inline.lab.traffic.generate import flood_packets
from netns.syn_flood import RATE, Arrivals, dial, start_server, strangers, visit

SHIPPED = (Path(__file__).parents[1] / "rules.toml").read_text()
SHAPES = ("forged-syn", "forged-syn-ecn", "one-host-syn", "syn-with-data")
CARPET_RATE = 5000
CLIENTS = 200
NGINX_BACKLOG = 511


def flood_row(kind: str, rate: int) -> str:
    with Lab() as lab:
        start_server(lab.server, backlog=NGINX_BACKLOG)
        arrivals, inline = Arrivals(lab.server), Inline(lab.gateway, SHIPPED).start()
        packets = list(flood_packets(kind, 4 * rate, sources=plan.SILENT))
        with Flood(lab.client, packets, rate=rate, seconds=10) as flood:
            time.sleep(1)
            before, began = arrivals.count(), time.monotonic()
            visits = visit(lab.client, strangers(CLIENTS, 4), over=1.5, patience=3)
            passed = (arrivals.count() - before) / (rate * (time.monotonic() - began))
        attacks = ", ".join(f"{each['kind']} on {each['target']}" for each in inline.json("attacks"))
    return f"| `{kind}` | {rate:,} | {flood.sent:,} | {attacks} | {1 - passed:.1%} | {visits.within(3):.1%} |"


def served_beside_idle_sockets(cap: int) -> float:
    """nginx may have 512 files open, and three addresses each try to hold 300 connections."""
    with Lab() as lab, ExitStack() as idle:
        start_server(lab.server, backlog=1024, main="worker_rlimit_nofile 512;")
        rules = SHIPPED.replace("max_open_per_client = 0", f"max_open_per_client = {cap}")
        Inline(lab.gateway, rules).start()
        with lab.client.entered():
            for source in strangers(3, 4) * 300:
                idle.enter_context(dial(source, (plan.SERVER.v4, 80)))
        time.sleep(1.5)
        return visit(lab.client, strangers(CLIENTS, 4), over=1, patience=3).within(3)


def main(rate: int) -> None:
    print("| Flood | A second | Sent | Attacks | Stopped after 1 s | Clients served in 3 s |")
    print("|---|--:|--:|---|--:|--:|")
    for kind, each_rate in (*((shape, rate) for shape in SHAPES), ("syn-carpet", CARPET_RATE)):
        print(flood_row(kind, each_rate), flush=True)
    for cap in (0, 50):
        print(f"Served beside idle sockets, with a cap of {cap}: {served_beside_idle_sockets(cap):.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else RATE)
