"""Who connects during a SYN flood, under each defence in turn. Prints the table in docs/benchmarks.md.

Run as root: python -m benchmarks.tcp_defences [4|6 [WORD IN THE ROWS' NAMES]]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple

from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.link import Flood
from inline.lab.network import Lab
from netns import middleboxes
from netns.syn_flood import (
    BACKLOG,
    RATE,
    SSH_PORT,
    Arrivals,
    behind_a_firewall,
    forging,
    greeting_seconds,
    start_server,
    start_sshd,
    strangers,
    syn_flood,
    visit,
)
from netns.victim import SHIPPED

CLIENTS = 200
SETTLING_SECONDS = 3
INLINE = "[tcp]\nmax_half_open = 128\n"
SYNS = "-p tcp --dport 80 --syn"
RATE_LIMIT = (f"-A FORWARD {SYNS} -m limit --limit 2000/s -j ACCEPT", f"-A FORWARD {SYNS} -j DROP")
SYNPROXY = (
    f"-t raw -A PREROUTING {SYNS} -j CT --notrack",
    "-A FORWARD -p tcp --dport 80 -m conntrack --ctstate INVALID,UNTRACKED"
    " -j SYNPROXY --sack-perm --timestamp --wscale 7 --mss 1440",
    "-A FORWARD -m conntrack --ctstate INVALID -j DROP",
)


class Defence(NamedTuple):
    name: str
    cookies: bool = False
    iptables: tuple[str, ...] = ()
    rules: str = ""
    times: int = 1  # that each SYN is sent
    rate: int = RATE
    has_firewall: bool = False
    forges_regulars: bool = False
    is_behind_pf: bool = False
    backlog: int = BACKLOG


BEHIND_DNAT = Defence("", rules=SHIPPED, has_firewall=True, backlog=511)
DEFENCES = (
    Defence("None"),
    Defence("SYN cookies on the server", cookies=True),
    Defence("Kernel limit of 2,000 SYNs a second, and cookies", cookies=True, iptables=RATE_LIMIT),
    # A small table, so that the flood puts it under pressure before the clients come.
    Defence("IPVS's three defences alone", rules="[tcp]\nsyn_retry = 0\nmax_table_size = 65536"),
    Defence("Plain SYNPROXY", iptables=SYNPROXY),
    Defence("Inline, `syn_challenge = 0`", rules=INLINE + "syn_challenge = 0"),
    Defence("Inline", rules=INLINE),
    Defence("Inline, `syn_proxy = 1`", rules=INLINE + "syn_proxy = 1"),
    Defence("Inline, `syn_proxy = 1`; each SYN three times", rules=INLINE + "syn_proxy = 1", times=3),
    BEHIND_DNAT._replace(name="Shipped rules behind DNAT; 3,000 a second", rate=3000),
    BEHIND_DNAT._replace(name="Shipped rules behind DNAT; 3,000 a second, pf", rate=3000, is_behind_pf=True),
    BEHIND_DNAT._replace(name="Shipped rules behind DNAT; each SYN three times", times=3),
    BEHIND_DNAT._replace(
        name="The same, and 400 a second forge the returning", times=3, forges_regulars=True
    ),
)
HEADINGS = (
    *("Defence", "Returning, in 100 ms", "First-time, in 100 ms", "In 1.5 s", "In 3 s"),
    *("Flood at the server", "Replies to forged addresses"),
)


def reflected(lab: Lab, version: int) -> int:
    """The client host drops, and so counts, whatever is sent to a forged address."""
    tool = "iptables" if version == 4 else "ip6tables"
    return int(lab.client.run(f"{tool} -w -t raw -nvxL PREROUTING 1").stdout.split()[0])


def measure(defence: Defence, version: int) -> list[str]:
    with Lab() as lab:
        start_server(lab.server, cookies=defence.cookies, backlog=defence.backlog)
        arrivals, regulars = Arrivals(lab.server), strangers(CLIENTS, version)
        lab.gateway.sysctl("net.netfilter.nf_conntrack_tcp_loose", int(defence.iptables != SYNPROXY))
        for rule in defence.iptables:
            lab.gateway.iptables(rule)
        public = behind_a_firewall(lab) if defence.has_firewall else plan.SERVER
        server = public.of(version)
        if defence.rules:
            Inline(lab.gateway, defence.rules).start()
        assert visit(lab.client, regulars, over=0.5, server=server).within(3) == 1
        if defence.forges_regulars:
            Flood(lab.client, forging(regulars, 8000, server), rate=400, seconds=20)
        flood = syn_flood(lab, version, rate=defence.rate, times=defence.times, server=public)
        middlebox = middleboxes.pf(lab.client) if defence.is_behind_pf else nullcontext()
        with flood, middlebox, ThreadPoolExecutor() as pool:
            began = time.monotonic()
            time.sleep(SETTLING_SECONDS)
            returning, first_time = pool.map(
                lambda sources: visit(lab.client, sources, over=2, patience=3, server=server),
                (regulars, strangers(CLIENTS, version)),
            )
            seconds = time.monotonic() - began
        print(f"{defence.name}: {flood.sent / seconds:,.0f} SYNs a second", file=sys.stderr)
        clients = (returning.within(0.1), *map(first_time.within, (0.1, 1.5, 3)))
        forged = (arrivals.count() / flood.sent, reflected(lab, version) / flood.sent)
    return [defence.name, *(f"{share:.1%}" for share in clients), *(f"{share:.2%}" for share in forged)]


def slowest_greeting(version: int) -> float:
    with Lab() as lab:
        start_sshd(lab.server)
        Inline(lab.gateway, f"[tcp]\nports = [{SSH_PORT}]\nsyn_proxy = 3").start()
        return max(greeting_seconds(lab.client, plan.SERVER.of(version)) for _ in range(20))


def main(version: str = "4", word: str = "") -> None:
    measured = (measure(defence, int(version)) for defence in DEFENCES if word in defence.name)
    print("\n".join(f"| {' | '.join(row)} |" for row in [HEADINGS, ["---", *["--:"] * 6], *measured]))
    print(f"\nsshd's slowest greeting of 20, under syn_proxy: {slowest_greeting(int(version)) * 1000:.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
