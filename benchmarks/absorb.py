"""The rate of each flood that one core absorbs, against a `raw` DROP, and the real clients served meanwhile.

Each defence has a lab of its own, with a stateful gateway and nginx without SYN cookies. They take turns.
Run as root: python -m benchmarks.absorb [LOAD]... [DEFENCE]...
With no defence named, it measures Inline as shipped.
"""

import operator
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from ipaddress import ip_network
from random import Random
from typing import NamedTuple

from benchmarks.one_core import CORE, OTHER_CORES, Frames, flooding, on
from benchmarks.tcp_defences import SYNPROXY
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.network import Lab
from inline.lab.stamp import address_in, tcp
from inline.lab.traffic.generate import flood_packets
from netns import forged
from netns.syn_flood import start_server, strangers, visit
from netns.victim import SHIPPED, read_links
from netns.xdp import InlineWithoutBpf, InlineWithXdp

ROUNDS = 5
SECONDS = 0.8
WARM_UP_SECONDS = dict.fromkeys(("inline", "xdp", "no_bpf"), 2.2)  # for a flood's third tries to come
CLIENTS, PATIENCE_SECONDS = 200, 3
NGINX_BACKLOG = 511
STATEFUL = "-A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT"
HASHLIMIT = "-m hashlimit --hashlimit-above 1000/second --hashlimit-mode dstip --hashlimit-name flood"


class Load(NamedTuple):
    frames: Callable[[], Frames]
    peers: tuple[str, ...] = ("hashlimit",)
    rules: str = SHIPPED


def shape(kind):
    return lambda: Frames(list(flood_packets(kind, 50_000)))


def spread(hosts, ports):
    def frames():
        random = Random(1)
        ends = ((random.choice(hosts), random.choice(ports)) for _ in range(200_000))
        return Frames([tcp(source(random), end, "S", random.getrandbits(32)) for end in ends], tries=1)

    return frames


def source(random):
    return address_in(plan.SILENT.v4, random), random.randrange(1024, 65536)


# The gateway has an address there too.
NETWORK = [str(each) for each in ip_network(plan.SERVERS.v4).hosts() if str(each) != plan.GATEWAY_LAN.v4]
LOADS = {
    "forged-syns": Load(lambda: Frames(forged.segments(200_000), tries=1), ("synproxy", "hashlimit")),
    "repeated-syns": Load(lambda: Frames(forged.segments(600_000), tries=3), ("synproxy", "hashlimit")),
    "random-ports": Load(spread([plan.SERVER.v4], range(1, 65536))),
    "carpet": Load(spread(NETWORK, [80])),
    "reflection": Load(shape("ntp-reflection")),
    "reflection-with-icmp": Load(shape("snmp-reflection")),
    "fragments": Load(shape("fragments")),
    "blocked": Load(shape("udp"), (), SHIPPED.replace("block = []", f'block = ["{plan.SILENT.v4}"]')),
}


def raw_drop(lab, load):
    lab.gateway.run(f"iptables -t raw -A PREROUTING -s {plan.SILENT.v4} -j DROP")


def synproxy(lab, load):
    lab.gateway.sysctl("net.netfilter.nf_conntrack_tcp_loose", 0)
    for rule in SYNPROXY:
        lab.gateway.iptables(rule)


def hashlimit(lab, load):
    lab.gateway.iptables(f"-A FORWARD -m conntrack --ctstate NEW {HASHLIMIT} -j DROP")


def inline(lab, load):
    Inline(lab.gateway, load.rules).start()


def xdp(lab, load):
    InlineWithXdp(lab.gateway, load.rules).start()


def no_bpf(lab, load):
    InlineWithoutBpf(lab.gateway, load.rules).start()


DEFENCES = {each.__name__: each for each in (raw_drop, synproxy, hashlimit, inline, xdp, no_bpf)}


def defended_lab(labs, defence, load):
    lab = labs.enter_context(Lab())
    with on(OTHER_CORES):
        start_server(lab.server, backlog=NGINX_BACKLOG)
    lab.gateway.iptables(STATEFUL)
    with on(CORE):
        DEFENCES[defence](lab, load)
    return lab


def one_round(lab, frames, warm_up):
    """The rate, and the share of the flood that reached the server."""
    with flooding(lab.client, frames, warm_up + SECONDS + 0.05):
        time.sleep(warm_up)
        before = read_links(lab)
        time.sleep(SECONDS)
        seconds, offered, passed = map(operator.sub, read_links(lab), before)
    return offered / seconds, passed / offered


def served(lab, frames):
    """The share of first-time clients."""
    with flooding(lab.client, frames, 2 + PATIENCE_SECONDS):
        time.sleep(1)
        visits = visit(lab.client, strangers(CLIENTS, 4), over=1, patience=PATIENCE_SECONDS)
    return visits.within(PATIENCE_SECONDS)


def print_rows(name, wanted):
    load, rounds = LOADS[name], {}
    frames = load.frames()
    defences = ["raw_drop", *(each for each in (*load.peers, *WARM_UP_SECONDS) if each in wanted)]
    with ExitStack() as stack:
        labs = {defence: defended_lab(stack, defence, load) for defence in defences}
        time.sleep(3)  # the spare workers are still importing
        shares = {defence: served(labs[defence], frames) for defence in defences[1:]}
        for defence in defences * ROUNDS:
            result = one_round(labs[defence], frames, WARM_UP_SECONDS.get(defence, 0.1))
            rounds.setdefault(defence, []).append(result)
    for defence, results in rounds.items():
        rate, passed = map(statistics.median, zip(*results, strict=True))
        ratios = sorted(own / floor for (own, _), (floor, _) in zip(results, rounds["raw_drop"], strict=True))
        ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        clients = f"{shares[defence]:.1%}" if defence in shares else ""
        print(f"| {name} | {defence} | {rate:,.0f} | {ratio} | {passed:.2%} | {clients} |", flush=True)


def main(words):
    print("| Flood | Defence | Packets a second | Against a raw DROP | Reaches the server | Clients in 3 s |")
    print("|---|---|--:|--:|--:|--:|")
    for name in [each for each in LOADS if each in words] or LOADS:
        print_rows(name, DEFENCES.keys() & words or ["inline"])


if __name__ == "__main__":
    main(sys.argv[1:])
