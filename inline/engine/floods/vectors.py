"""What kind of flood a packet belongs to, in the words that operators use."""

from collections import Counter
from typing import Final

from inline.engine.floods.sampling import ABSENT, Sample, packets_in
from inline.rules.filters import MAX_VALUES, OTHER_PROTOCOLS, PROTOCOLS
from inline.wire.packet import ACK, ICMP, ICMPV6, RST, SYN, TCP, UDP

# UDP services that answer a forged request, by the port that they answer from.
REFLECTORS: Final = {
    7: "Echo",
    17: "QOTD",
    19: "CharGEN",
    53: "DNS",
    69: "TFTP",
    111: "Portmap",
    123: "NTP",
    137: "NetBIOS",
    161: "SNMP",
    177: "XDMCP",
    389: "CLDAP",
    427: "SLP",
    443: "DTLS or QUIC",
    500: "ISAKMP",
    520: "RIP",
    623: "IPMI",
    1194: "OpenVPN",
    1434: "MS SQL",
    1701: "L2TP",
    1900: "SSDP",
    3283: "ARMS",
    3389: "RDP",
    3478: "STUN",
    3702: "WS-Discovery",
    4500: "ISAKMP",
    5060: "SIP",
    5093: "Sentinel",
    5351: "NAT-PMP",
    5353: "mDNS",
    5683: "CoAP",
    10001: "Ubiquiti",
    10074: "TP240",
    11211: "Memcached",
    27015: "Steam",
    27960: "Quake",
    32414: "Plex",
    33848: "Jenkins",
    37810: "DVR camera",
    47808: "BACnet",
}
REFLECTIONS: Final = {port: f"{service} reflection" for port, service in REFLECTORS.items()}
ECHO_REQUESTS: Final = ((ICMP, 8), (ICMPV6, 128))
PROTOCOL_NAMES: Final = {number: name.upper() for name, number in PROTOCOLS.items()}

SYN_FLOOD: Final = "SYN flood"
SYN_ACK_REFLECTION: Final = "SYN-ACK reflection"
RST_FLOOD: Final = "RST flood"
ACK_FLOOD: Final = "ACK flood"
ODD_TCP_FLOOD: Final = "TCP flag flood"
UDP_FLOOD: Final = "UDP flood"
QUERY_FLOOD: Final = "DNS query flood"
PROTOCOL_FLOOD: Final = "IP protocol flood"
PING_FLOOD: Final = "ICMP echo flood"
ICMP_FLOOD: Final = "ICMP flood"
FRAGMENT_FLOOD: Final = "fragment flood"
MIXED_FLOOD: Final = "multi-vector flood"  # of many, none of which is a fair part of it
# Nobody opens a conversation with these.
NEVER_FIRST: Final = (SYN_ACK_REFLECTION, RST_FLOOD, ODD_TCP_FLOOD, ICMP_FLOOD, FRAGMENT_FLOOD)

# The flags that must be set, and those that must be clear. A segment takes the first row that fits.
TCP_VECTORS: Final = {
    RST_FLOOD: (RST, 0),
    SYN_ACK_REFLECTION: (SYN | ACK, RST),
    SYN_FLOOD: (SYN, ACK | RST),
    ACK_FLOOD: (ACK, SYN | RST),
    ODD_TCP_FLOOD: (0, SYN | ACK | RST),
}


def is_from_reflector(sample: Sample) -> bool:
    """The peers of NTP, IKE and SIP talk from the port that they talk to, so those may be requests."""
    may_be_request = sample.source_port == sample.port and not sample.is_response
    return sample.protocol == UDP and sample.source_port in REFLECTORS and not may_be_request


def name(sample: Sample) -> None:
    """Say in the sample which vector it would belong to, and whether it is a reply."""
    sample.vector = FRAGMENT_FLOOD if sample.is_fragment else vector_of(sample)
    sample.is_reply = sample.vector in NEVER_FIRST or is_from_reflector(sample)


def vector_of(sample: Sample) -> str:
    if is_from_reflector(sample):
        return REFLECTIONS[sample.source_port]
    if sample.is_fragment:
        return FRAGMENT_FLOOD
    if sample.port != ABSENT and sample.protocol == TCP:
        for vector, flags in TCP_VECTORS.items():
            if sample.flags & (flags[0] | flags[1]) == flags[0]:
                return vector
    if sample.icmp_type != ABSENT:
        return PING_FLOOD if (sample.protocol, sample.icmp_type) in ECHO_REQUESTS else ICMP_FLOOD
    if sample.is_query:
        return QUERY_FLOOD
    word = PROTOCOL_NAMES.get(sample.protocol)
    return f"{word} flood" if word else PROTOCOL_FLOOD


def all_but_pings(protocol: int) -> list[tuple[int, ...]]:
    """Every other ICMP type, in lists that a filter can hold."""
    types = [each for each in range(256) if (protocol, each) not in ECHO_REQUESTS]
    return [tuple(types[at : at + MAX_VALUES]) for at in range(0, len(types), MAX_VALUES)]


def family_of(protocol: int) -> int:
    """The protocols that have no name are judged as one, or each would be too light to notice."""
    return protocol if protocol in PROTOCOL_NAMES else OTHER_PROTOCOLS


def vectors_in(samples: list[Sample]) -> list[tuple[str, list[Sample]]]:
    """Each vector with its samples, the one with the most packets first."""
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(vector_of(sample), []).append(sample)
    # Only a datagram's first fragment has ports, so the later ones are named after the first ones.
    heads = Counter([vector_of(each) for each in samples if each.is_fragment and each.port != ABSENT])
    for vector, count in heads.most_common(1):
        if vector != FRAGMENT_FLOOD and 50 * count >= len(groups.get(FRAGMENT_FLOOD, [])):
            groups[vector] += groups.pop(FRAGMENT_FLOOD, [])
    return sorted(groups.items(), key=lambda each: packets_in(each[1]), reverse=True)


def protocol_word(protocol: int) -> str:
    return "icmp" if protocol == ICMPV6 else PROTOCOL_NAMES.get(protocol, str(protocol)).lower()


def kind_of(vector: str) -> str:
    """The vector as a word for programs, such as "ntp_reflection"."""
    return vector.lower().replace("-", "_").replace(" ", "_")
