"""Packets that a block must spare, and packets that only resemble them."""

from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6EchoRequest,
    ICMPv6MLQuery,
    ICMPv6MLReport2,
    ICMPv6ND_NS,
    ICMPv6ND_RA,
    ICMPv6PacketTooBig,
    ICMPv6TimeExceeded,
    IPv6,
    IPv6ExtHdrHopByHop,
    RouterAlert,
)

from tests.packets import CLIENT, CLIENT6, SERVER, SERVER6, ip

ROUTER, ROUTER6, LINK_LOCAL = "203.0.113.1", "2001:db8:7::1", "fe80::2"
# To addresses that send nothing back in the lab.
SENT, SENT6 = (
    ip(*ends) / UDP(sport=7, dport=7) for ends in ((SERVER, "198.19.0.7"), (SERVER6, "2001:db8:8000::7"))
)
ALERT = IPv6ExtHdrHopByHop(options=[RouterAlert()])

SPARED = {
    "too big": ip(ROUTER, SERVER) / ICMP(type=3, code=4, nexthopmtu=1300) / SENT,
    "too big, IPv6": ip(ROUTER6, SERVER6) / ICMPv6PacketTooBig(mtu=1300) / SENT6,
    "unreachable": ip(ROUTER, SERVER) / ICMP(type=3, code=1) / SENT,
    "unreachable, IPv6": ip(ROUTER6, SERVER6) / ICMPv6DestUnreach() / SENT6,
    "time exceeded": ip(ROUTER, SERVER) / ICMP(type=11) / SENT,
    "time exceeded, IPv6": ip(ROUTER6, SERVER6) / ICMPv6TimeExceeded() / SENT6,
    "DHCP renewal's answer": ip(ROUTER, "192.0.2.1") / UDP(sport=67, dport=68),
    "DHCPv6 reply": ip(ROUTER6, "2001:db8:1::1") / UDP(sport=547, dport=546),
    "neighbour probe": IPv6(src=ROUTER6, dst="2001:db8:1::1", hlim=255) / ICMPv6ND_NS(tgt="2001:db8:1::9"),
}
# These have addresses that the lab does not send to.
SPARED_ON_THE_LINK = {
    "DHCP discover": ip("0.0.0.0", "255.255.255.255") / UDP(sport=68, dport=67),
    "router advertisement": IPv6(src=LINK_LOCAL, dst="ff02::1", hlim=255) / ICMPv6ND_RA(routerlifetime=0),
    "duplicate address check": IPv6(src="::", dst="ff02::1", hlim=255) / ICMPv6ND_NS(tgt="2001:db8:1::9"),
    "MLD query": IPv6(src=LINK_LOCAL, dst="ff02::1", hlim=1) / ALERT / ICMPv6MLQuery(),
    "MLD report": IPv6(src=LINK_LOCAL, dst="ff02::1", hlim=1) / ALERT / ICMPv6MLReport2(),
    "IGMP": IP(src=ROUTER, dst="224.0.0.1", proto=2, ttl=1) / bytes(8),
    "VRRP": IP(src=ROUTER, dst="224.0.0.18", proto=112, ttl=255) / bytes(20),
    "OSPF, IPv6": IPv6(src=LINK_LOCAL, dst="ff02::1", nh=89, hlim=1) / bytes(16),
}
BLOCKED = {
    "ping": ip(ROUTER, SERVER) / ICMP(),
    "ping, IPv6": ip(ROUTER6, SERVER6) / ICMPv6EchoRequest(),
    "an error about a stranger's packet": ip(ROUTER, SERVER) / ICMP(type=3) / ip(ROUTER, CLIENT) / UDP(),
    "the same, IPv6": ip(ROUTER6, SERVER6) / ICMPv6DestUnreach() / ip(ROUTER6, CLIENT6) / UDP(),
    "DNS from DHCP's port": ip(ROUTER, SERVER) / UDP(sport=67, dport=53),
    "neighbour discovery from afar": IPv6(src=ROUTER6, dst=SERVER6, hlim=60) / ICMPv6ND_NS(tgt=SERVER6),
    "VRRP to a server": IP(src=ROUTER, dst=SERVER, proto=112) / bytes(20),
}
