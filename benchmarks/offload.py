"""The CPU that one prefix's flood costs Inline's processes when they judge it, and when the kernel drops it.

Run as root: python -m benchmarks.offload
"""

import os
import statistics
import sys
import time
from pathlib import Path

from inline.lab.gateway import Inline
from inline.lab.link import Flood
from inline.lab.network import Lab
from netns import forged

RATE = 200_000
ROUNDS = 3
WARM_UP_SECONDS = 1
SECONDS = 5
TARGET = 0.1
RULES = "[dns]\nrequests_per_second = 100\noffload = {}"


def cpu_seconds(pid):
    """User and system time of a process and of its children that have ended, such as ipset."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def cores_used(inline):
    status = inline.json("status")
    pids = [status["pid"], *(worker["pid"] for worker in status["workers"])]
    time.sleep(WARM_UP_SECONDS)
    before = sum(map(cpu_seconds, pids))
    time.sleep(SECONDS)
    return (sum(map(cpu_seconds, pids)) - before) / SECONDS


def under_flood(lab, inline, offload):
    inline.write_rules(RULES.format(str(offload).lower()))
    inline.cli("reload")
    queries = forged.queries(1024, "www.example.test", sources="198.19.9.0/24")
    started = time.monotonic()
    with Flood(lab.client, queries, rate=RATE, seconds=60) as flood:
        cores = cores_used(inline)
    return cores, flood.sent / (time.monotonic() - started)


def main():
    with Lab() as lab, lab.server.listen("::", 53, udp=True):
        inline = Inline(lab.gateway, RULES.format("false")).start()
        idle = cores_used(inline)
        rounds = [[under_flood(lab, inline, offload) for offload in (False, True)] for _ in range(ROUNDS)]
        print(lab.gateway.run(sys.executable, "-m", "inline", "--version").stdout.strip())
    print(f"{'idle':<10} {idle:6.1%} of a core")
    medians = []
    for name, results in zip(("judged", "offloaded"), zip(*rounds, strict=True), strict=True):
        cores, rate = map(statistics.median, zip(*results, strict=True))
        print(f"{name:<10} {cores:6.1%} of a core at {rate:,.0f} queries a second")
        medians.append(cores)
    judged, offloaded = medians
    print(f"offloaded / judged: {offloaded / judged:.3f}, idle cost included (target: under {TARGET})")


if __name__ == "__main__":
    main()
