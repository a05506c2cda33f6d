"""The kinds of traffic that can be generated, and their defaults."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    # Attacks through the server, with its answers.
    REFLECTION = "reflection"
    RANDOM_SUBDOMAIN = "random-subdomain"
    WILDCARD = "wildcard"
    ERROR = "error"
    REQUEST = "request"
    SYN = "syn"
    SYN_ACK = "syn-ack"
    UDP_REQUEST = "udp-request"
    UDP_AMPLIFICATION = "udp-amplification"
    # Floods at the server, as they arrive.
    FORGED_SYN = "forged-syn"
    FORGED_SYN_ECN = "forged-syn-ecn"
    ONE_HOST_SYN = "one-host-syn"
    SYN_WITH_DATA = "syn-with-data"
    SYN_ACK_REFLECTION = "syn-ack-reflection"
    DNS_REFLECTION = "dns-reflection"
    DNS_FRAGMENTS = "dns-fragments"
    SNMP_REFLECTION = "snmp-reflection"
    ISAKMP_REFLECTION = "isakmp-reflection"
    BACNET_REFLECTION = "bacnet-reflection"
    NTP_REFLECTION = "ntp-reflection"
    UDP_REFLECTION = "udp-reflection"
    UDP = "udp"
    UDP_RANDOM_PORTS = "udp-random-ports"
    SYN_RANDOM_PORTS = "syn-random-ports"
    ACK = "ack"
    RST = "rst"
    FRAGMENTS = "fragments"
    ICMP = "icmp"
    IP_PROTOCOL = "ip-protocol"
    SYN_CARPET = "syn-carpet"
    UDP_CARPET = "udp-carpet"
    CHANGING = "changing"
    # Honest traffic.
    ORDINARY = "ordinary"
    DAY = "day"
    GAME = "game"
    NTP = "ntp"
    DOWNLOAD = "download"
    UPSTREAM = "upstream"


class Defaults(NamedTuple):
    rate: float = 2000
    seconds: float = 10
    prefixes: int = 1


_KINDS = tuple(Kind)
ATTACK_KINDS = _KINDS[: _KINDS.index(Kind.ORDINARY)]
FLOOD_KINDS = ATTACK_KINDS[_KINDS.index(Kind.FORGED_SYN) :]
PUBLISHED_KINDS = FLOOD_KINDS[: FLOOD_KINDS.index(Kind.NTP_REFLECTION)]  # shaped after real captures
CARPET_KINDS = (Kind.SYN_CARPET, Kind.UDP_CARPET)
MAX_PREFIXES = 256

DEFAULTS = dict.fromkeys(Kind, Defaults()) | {
    **dict.fromkeys(FLOOD_KINDS, Defaults(rate=30_000)),
    Kind.SYN: Defaults(prefixes=MAX_PREFIXES),
    Kind.SYN_ACK: Defaults(prefixes=MAX_PREFIXES),
    Kind.UDP_REQUEST: Defaults(prefixes=MAX_PREFIXES),
    Kind.ORDINARY: Defaults(rate=200, seconds=60),
    Kind.DAY: Defaults(rate=5, seconds=86_400),
    Kind.GAME: Defaults(rate=1000),
    Kind.NTP: Defaults(rate=10),
    Kind.DOWNLOAD: Defaults(rate=1000),
    Kind.UPSTREAM: Defaults(rate=200),
}
