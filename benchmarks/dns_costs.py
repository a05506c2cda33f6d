"""What a forged DNS query costs the whole machine, what its victim gets, and who is still served.

The sender, the kernel, the gateway's programs and BIND all share one core. Each defence has a lab of its own,
and they take turns. Run as root: python -m benchmarks.dns_costs [dnat] [LOAD]... [DEFENCE]...
"""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.one_core import CORE, Frames, absorbed, flooding, on
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.network import Lab
from inline.rules import parse_rules
from netns import forged
from netns.lookups import look_up
from netns.servers import start_bind, start_dnsdist
from netns.victim import SHIPPED
from netns.xdp import XDP

ROUNDS = 5
WARM_UP_SECONDS, SECONDS, FULL_RATE_SECONDS = 0.25, 0.5, 0.25
LIMITS = parse_rules(SHIPPED).dns
LARGE = "large.example.test"
# Each with the rate at which its cost is measured. A defence that fills the core seems cheaper than it is.
# So the flood that drowns BIND runs at full rate first, and is measured before Inline's defence lapses.
RANDOM, DROWNING_SECONDS = "????????.example.test", 2
LOADS = {"one-name": (LARGE, 20_000), "random-names": (RANDOM, 10_000), "drowning-names": (RANDOM, 10_000)}
FORGED = "198.18.5.0/25"
NEIGHBOURS = [f"198.18.5.{host}" for host in range(128, 168)]
STRANGERS = [f"198.18.{network}.7" for network in range(100, 140)]
TRIES, TRY_SECONDS = 2, 0.4
SPIN = "import signal; signal.alarm(600)\nwhile True: pass"


class Round(NamedTuple):
    microseconds: float
    reflected: float  # bytes
    fastest: float  # queries a second
    overflow: float  # the share of those that the server's socket had no room for


def raw_drop(lab):
    start_bind(lab.server)
    lab.gateway.run(f"iptables -t raw -A PREROUTING -s {FORGED} -j DROP")


def bind_alone(lab):
    start_bind(lab.server)


def bind_limiting(lab):
    start_bind(lab.server, limit=LIMITS)


def hashlimit(lab):
    start_bind(lab.server)
    lab.gateway.run(
        "iptables -A FORWARD -p udp --dport 53 -m hashlimit --hashlimit-mode srcip --hashlimit-srcmask 24"
        f" --hashlimit-above {LIMITS.responses_per_second}/second --hashlimit-name dns -j DROP"
    )


def dnsdist(lab):
    start_dnsdist(lab.server, limit=LIMITS)


def inline(lab, rules=SHIPPED):
    start_bind(lab.server)
    Inline(lab.gateway, rules).start()


def xdp(lab):
    inline(lab, SHIPPED + XDP)


def no_offload(lab):
    inline(lab, SHIPPED.replace("\n[dns]\n", "\n[dns]\noffload = false\n"))


DEFENCES = {
    each.__name__: each
    for each in (raw_drop, bind_alone, bind_limiting, hashlimit, dnsdist, no_offload, inline, xdp)
}


def defended_lab(labs, defence, behind_dnat):
    lab = labs.enter_context(Lab())
    lab.client.run(f"iptables -t raw -A PREROUTING -d {FORGED} -j DROP")
    if behind_dnat:
        lab.dnat(53)
    with on(CORE):
        DEFENCES[defence](lab)
    return lab


@contextmanager
def busy_clock():
    """Yields a clock that runs while the core does anything but spin in a loop of the lowest priority.

    The kernel's own figure is sampled, and an idle virtual core is slow to wake, which would count as work.
    """
    with on(CORE):
        spinner = subprocess.Popen([sys.executable, "-c", SPIN])
    os.sched_setscheduler(spinner.pid, os.SCHED_IDLE, os.sched_param(0))
    try:
        yield (
            lambda: (
                time.monotonic() - int(Path(f"/proc/{spinner.pid}/schedstat").read_text().split()[0]) / 1e9
            )
        )
    finally:
        spinner.kill()
        spinner.wait()


def bytes_received(host):
    [line] = [line for line in host.read("/proc/net/dev").splitlines() if "eth0" in line]
    return int(line.split(":")[1].split()[0])


def overflowed(host):
    names, counts = (line.split() for line in host.read("/proc/net/snmp").splitlines() if line[:4] == "Udp:")
    return int(counts[names.index("RcvbufErrors")])


def one_round(lab, frames, rate, busy_seconds):
    with flooding(lab.client, frames, WARM_UP_SECONDS, rate):
        pass
    busy, received = busy_seconds(), bytes_received(lab.client)
    with flooding(lab.client, frames, SECONDS, rate) as flood:
        sent = flood.result()
    busy, received = busy_seconds() - busy, bytes_received(lab.client) - received
    before = overflowed(lab.server)
    fastest = absorbed(lab.client, frames, FULL_RATE_SECONDS)
    overflow = (overflowed(lab.server) - before) / (fastest * FULL_RATE_SECONDS)
    return Round(1e6 * busy / sent, received / sent, fastest, overflow)


def served(lab, frames, server):
    """Under the fastest flood, the shares of real clients served, in its prefix and outside."""

    def share(sources):
        options = {"rate": 100, "follow": True, "tries": TRIES, "timeout": TRY_SECONDS, "flags": 0}
        return look_up(lab.client, sources, LARGE, "TXT", server, **options) / len(sources)

    with flooding(lab.client, frames, WARM_UP_SECONDS + 3 * TRY_SECONDS), ThreadPoolExecutor() as groups:
        time.sleep(WARM_UP_SECONDS)
        return list(groups.map(share, (NEIGHBOURS, STRANGERS)))


def print_rows(load, labs, server):
    name, rate = LOADS[load]
    frames = Frames(forged.queries(20_000, name, "TXT", server, sources=FORGED))
    rounds = {defence: [] for defence in labs}
    drowned = [each for each in labs if load == "drowning-names" and DEFENCES[each] in (inline, xdp)]
    for defence in drowned:
        absorbed(labs[defence].client, frames, 2 * DROWNING_SECONDS)
    with busy_clock() as clock:
        for defence in [*labs] * ROUNDS:
            if defence in drowned:
                absorbed(labs[defence].client, frames, DROWNING_SECONDS)
            rounds[defence].append(one_round(labs[defence], frames, rate, clock))

    def against(defence, other, figure):
        pairs = zip(rounds[defence], rounds[other], strict=True)
        return statistics.median(getattr(own, figure) / getattr(theirs, figure) for own, theirs in pairs)

    for defence, lab in labs.items():
        middle = Round(*map(statistics.median, zip(*rounds[defence], strict=True)))
        inside, outside = served(lab, frames, server)
        print(
            f"| {load} | {defence} | {middle.microseconds:.1f}"
            f" | {against(defence, 'bind_limiting', 'microseconds'):.2f} | {middle.reflected:.0f}"
            f" | {against(defence, 'raw_drop', 'fastest'):.2f} | {middle.overflow:.0%}"
            f" | {inside:.0%} | {outside:.0%} |",
            flush=True,
        )


def main(words):
    print(
        "| Flood | Defence | µs a query | Against BIND's limiting | Bytes at the victim"
        " | Fastest flood, against a raw DROP | Overflows the server | Served in its prefix | Elsewhere |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    wanted = {"raw_drop", "bind_limiting", *(DEFENCES.keys() & words or DEFENCES)}
    with ExitStack() as stack:
        labs = {each: defended_lab(stack, each, "dnat" in words) for each in DEFENCES if each in wanted}
        time.sleep(3)  # the spare worker is still importing
        for load in [each for each in LOADS if each in words] or LOADS:
            print_rows(load, labs, (plan.GATEWAY_WAN if "dnat" in words else plan.SERVER).v4)


if __name__ == "__main__":
    main(sys.argv[1:])
