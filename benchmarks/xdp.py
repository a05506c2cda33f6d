"""The honest traffic that a gateway forwards with the XDP program attached and no attack, against without it.

Run as root: python -m benchmarks.xdp
"""

import statistics
import time

from benchmarks.floods import FLOWS, ROUNDS, TURN_SECONDS, answered_moves
from benchmarks.one_core import Frames, absorbed
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.network import Lab
from netns.victim import SHIPPED, transfer
from netns.xdp import InlineWithXdp

RULES = SHIPPED.replace("block = []", f'block = ["{plan.SILENT.v4}"]')


def upload(lab):
    return 8 * transfer(lab.client, lab.server, plan.SERVER.v4, TURN_SECONDS) / 1e6


def download(lab):
    return 8 * transfer(lab.server, lab.client, plan.CLIENT.v4, TURN_SECONDS) / 1e6


def print_row(name, unit, measure, labs):
    rounds = [[measure(lab) for lab in labs] for _ in range(ROUNDS)]
    without, with_xdp = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(on / off for off, on in rounds)
    print(f"| {name} | {without:,.0f} {unit} | {with_xdp:,.0f} | {ratio:.2f} |", flush=True)


def main():
    print("| Traffic | Without XDP | With it | Ratio |\n|---|--:|--:|--:|")
    with Lab() as without, Lab() as with_xdp:
        labs = without, with_xdp
        for lab, kind in zip(labs, (Inline, InlineWithXdp), strict=True):
            kind(lab.gateway, RULES).start()
            moves = Frames(answered_moves(lab))
        time.sleep(3)  # the spare workers are still importing
        name = f"Small packets of {FLOWS:,} answered UDP flows"
        print_row(name, "a second", lambda lab: absorbed(lab.client, moves, TURN_SECONDS), labs)
        print_row("TCP from the server", "Mbit/s", download, labs)
        print_row("TCP to the server, in 64 kB segments", "Mbit/s", upload, labs)
        for lab in labs:
            lab.client.run("ethtool -K eth0 tso off gso off")
        print_row("TCP to the server, in packets of the wire's size", "Mbit/s", upload, labs)


if __name__ == "__main__":
    main()
