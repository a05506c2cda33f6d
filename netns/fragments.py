"""Fragmented traffic, honest and not."""

from inline.lab import plan
from inline.lab.traffic.generate import flood_packets
from netns.chains import exchange

LARGE = bytes(3000)
STATEFUL_FIREWALL = (
    "-P FORWARD DROP",
    "-A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED,DNAT -j ACCEPT",
    "-A FORWARD -i lan -j ACCEPT",
)


def behind_nat(lab, *ports):
    """Forward these ports to the server, drop all else from outside, and return the public address."""
    for rule in STATEFUL_FIREWALL:
        lab.gateway.iptables(rule)
    for port in ports:
        lab.dnat(port)
    return plan.GATEWAY_WAN


def unfinished(count, target=plan.SERVER, versions=(4,)):
    """Fragments that never complete a datagram. 6,000 of a family are more than the kernel has room for."""
    return list(flood_packets("fragments", count, versions=versions, target=target))


def large_answers(lab, count, version=4, public=plan.SERVER):
    """How many of so many 3 kB answers from the server's DNS port arrive. It gives up at the third loss."""
    arrived = 0
    with lab.server.listen(plan.SERVER.of(version), 53, udp=True) as server:
        for tried in range(count):
            if tried - arrived < 3:
                with lab.client.connect(public.of(version), 53, udp=True, timeout=1) as client:
                    arrived += exchange(client, server, answer=LARGE)
    return arrived
