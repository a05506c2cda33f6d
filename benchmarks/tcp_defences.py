"""Who connects during a SYN flood, under each defence in turn. Prints the table in docs/benchmarks.md.

Run as root: python -m benchmarks.tcp_defences [4|6]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from inline.lab.gateway import Inline
from inline.lab.network import Lab
from netns.syn_flood import Arrivals, start_server, strangers, syn_flood, visit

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
    repeats: bool = False


DEFENCES = (
    Defence("None"),
    Defence("SYN cookies on the server", cookies=True),
    Defence("Kernel limit of 2,000 SYNs a second, and cookies", cookies=True, iptables=RATE_LIMIT),
    # A small table, so that the flood puts it under pressure before the clients come.
    Defence("IPVS's three defences alone", rules="[tcp]\nsyn_retry = 0\nmax_table_size = 65536"),
    Defence("Plain SYNPROXY", iptables=SYNPROXY),
    Defence("Inline", rules=INLINE),
    Defence("Inline, `syn_proxy = 1`", rules=INLINE + "syn_proxy = 1"),
    Defence("Inline; the flood repeats each SYN", rules=INLINE, repeats=True),
    Defence("Inline, `syn_proxy = 1`; the flood repeats", rules=INLINE + "syn_proxy = 1", repeats=True),
)
HEADINGS = (
    *("Defence", "Returning, at once", "First-time, at once", "First-time, within 3 s"),
    *("Flood at the server", "Replies to forged addresses"),
)


def reflected(lab: Lab, version: int) -> int:
    """The client host drops, and so counts, whatever is sent to a forged address."""
    tool = "iptables" if version == 4 else "ip6tables"
    return int(lab.client.run(f"{tool} -w -t raw -nvxL PREROUTING 1").stdout.split()[0])


def measure(defence: Defence, version: int) -> list[str]:
    with Lab() as lab:
        start_server(lab.server, cookies=defence.cookies)
        arrivals, regulars = Arrivals(lab.server), strangers(CLIENTS, version)
        lab.gateway.sysctl("net.netfilter.nf_conntrack_tcp_loose", int(defence.iptables != SYNPROXY))
        for rule in defence.iptables:
            lab.gateway.iptables(rule)
        if defence.rules:
            Inline(lab.gateway, defence.rules).start()
        assert visit(lab.client, regulars, over=0.5).within(3) == 1
        with syn_flood(lab, version, repeats=defence.repeats) as flood, ThreadPoolExecutor() as pool:
            began = time.monotonic()
            time.sleep(SETTLING_SECONDS)
            returning, first_time = pool.map(
                lambda sources: visit(lab.client, sources, over=2, patience=3),
                (regulars, strangers(CLIENTS, version)),
            )
            seconds = time.monotonic() - began
        print(f"{defence.name}: {flood.sent / seconds:,.0f} SYNs a second", file=sys.stderr)
        clients = (returning.at_once(), first_time.at_once(), first_time.within(3))
        forged = (arrivals.count() / flood.sent, reflected(lab, version) / flood.sent)
    return [defence.name, *(f"{share:.1%}" for share in clients), *(f"{share:.2%}" for share in forged)]


def main(version: int) -> None:
    rows = [HEADINGS, ["---", *["--:"] * 5], *(measure(defence, version) for defence in DEFENCES)]
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4)
