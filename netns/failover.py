"""Two gateways under keepalived, in place of the lab's one, which becomes their upstream router.

                                      +-- wan  first   lan --+
client -- router (the broker too) -- outside               inside -- server
                                      +-- wan  second  lan --+

The client and the server hold whole ranges, and would answer ARP for any address in them. So the two
bridges have link-local networks, in which .1 is the address that moves.
"""

import os
import re
from contextlib import ExitStack, contextmanager
from pathlib import Path

from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.network import Lab
from netns.fleet import start_broker
from tests.decisions.kafka.broker import Relay

RECIPE = Path(__file__).parents[1] / "deploy/keepalived.conf"
OUTSIDE, INSIDE = "169.254.1", "169.254.2"
FAR_END = 254  # the router outside, and the server inside
CLIENTS = [each for each in plan.CLIENT_RANGES if ":" not in each]
FIREWALL = (
    "-P INPUT DROP",
    "-A INPUT -i lo -j ACCEPT",
    "-A INPUT -i lan -p vrrp -j ACCEPT",
    "-P FORWARD DROP",
    "-A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT",
    "-A FORWARD -i wan -m conntrack --ctstate NEW -j ACCEPT",
    "-A FORWARD -i lan -j ACCEPT",
)


class Member:
    def __init__(self, host, rules):
        self.host = host
        self.inline = Inline(host, rules)
        self.keepalived = None

    def start_keepalived(self):
        recipe = RECIPE.read_text().replace(plan.GATEWAY_WAN.v4, f"{OUTSIDE}.1")
        stem = self.host.folder / f"{self.host.name}-keepalived"
        stem.with_suffix(".conf").write_text(recipe.replace(plan.GATEWAY_LAN.v4, f"{INSIDE}.1"))
        options = f"--vrrp -n -l -G -f {stem}.conf -p {stem}.pid -r {stem}-vrrp.pid"
        self.keepalived = self.host.start("keepalived", *options.split())
        self.keepalived.wait_until(lambda: "Script(inline) succeeded" in self.keepalived.log, "its check")

    @property
    def is_active(self):
        return re.findall(r"Entering (\w+) STATE", self.keepalived.log)[-1:] == ["MASTER"]


def _ip(host, *commands):
    host.run("ip -batch -", input="\n".join((*commands, "")))


def _wire(lab):
    router = lab.gateway
    _ip(
        router,
        *(f"link add {bridge} up type bridge" for bridge in ("outside", "inside")),
        f"address add {OUTSIDE}.{FAR_END}/24 dev outside",
        f"route replace {plan.SERVERS.v4} via {OUTSIDE}.1",
        f"route delete {plan.SERVER.v4}",
        "link set lan master inside",
    )
    _ip(
        lab.server,
        f"address add {INSIDE}.{FAR_END}/24 dev eth0",
        *(f"route replace {network} via {INSIDE}.1 table local" for network in CLIENTS),
    )
    for number, host in enumerate(lab.spares, 2):
        host.sysctl("net.ipv4.ip_forward", 1)
        for link, bridge, network in (("wan", "outside", OUTSIDE), ("lan", "inside", INSIDE)):
            port, namespace = f"{host.name}-{link}", f"/proc/{os.getpid()}/fd/{host.namespace}"
            _ip(router, f"link add {port} up master {bridge} type veth peer name {link} netns {namespace}")
            _ip(host, f"link set {link} up", f"address add {network}.{number}/24 dev {link}")
        _ip(
            host,
            "link set lo up",
            f"route add {plan.SERVERS.v4} via {INSIDE}.{FAR_END}",
            *(f"route add {network} via {OUTSIDE}.{FAR_END}" for network in CLIENTS),
        )
        for rule in FIREWALL:
            host.iptables(rule)


@contextmanager
def two_gateways(rules):
    """Yields the lab, the active member and the one that stands by."""
    with Lab(spares=("first", "second")) as lab, ExitStack() as relays:
        _wire(lab)
        broker, members = start_broker(lab), []
        for host in lab.spares:
            with host.entered():
                relay = Relay(lambda: lab.gateway.connect("127.0.0.1", broker.port, timeout=30), broker.port)
            relays.enter_context(relay)
            member = Member(host, f"{rules}\n{broker.rules}name = '{host.name}'")
            member.inline.start()
            member.start_keepalived()
            members.append(member)
            wait_for(lambda: sum(each.is_active for each in members) == 1, "one gateway to be active")
        yield lab, *sorted(members, key=lambda each: not each.is_active)


def cut_power(lab, member):
    """Its links go dead, so it says nothing more."""
    _ip(lab.gateway, *(f"link set {member.host.name}-{link} nomaster" for link in ("lan", "wan")))
