"""Floods at a victim, as its gateway would see them arrive.

Each shape is a function that gives an endless stream of packets. The first ten follow published captures of
real attacks. A seed picks the ports, and moves every size, share and count of hosts a little, so that no
defence can be fitted to one file.
"""

from collections.abc import Callable, Iterator, Sequence
from ipaddress import ip_network
from itertools import accumulate, chain, count, islice, repeat
from random import Random
from socket import IPPROTO_UDP

from inline.lab import stamp
from inline.lab.stamp import address_in
from inline.lab.traffic import messages
from inline.lab.traffic.exchanges import DNS_PORT, NTP_PORT, any_port, game_port
from inline.lab.traffic.kinds import Kind

Packets = Iterator[bytes]

SPREAD = 0.3  # how far a seed moves a figure, either way
LARGEST_PAYLOAD = 1400
GRE = 47
OTHER_PROTOCOLS = (GRE, 50, 103, 132, 253)  # ESP, PIM, SCTP, and one for experiments
# The port of each service, and the sizes of its replies: chargen, portmap, CLDAP, SSDP, Apple's remote
# desktop, WS-Discovery, mDNS and memcached.
AMPLIFIERS = {
    19: (200, 1400),
    111: (400, 1100),
    389: (1200, 1400),
    1900: (270, 400),
    3283: (1006, 1006),
    3702: (700, 1300),
    5353: (100, 500),
    11211: (1400, 1400),
}
VECTORS_IN_TURN = 3


class Attacker:
    """The choices of one flood in one family. `length` is how many packets will be taken from it."""

    def __init__(self, kind: Kind, seed: int, target: str, sources: str, length: int) -> None:
        self.length = length
        self.game_port = game_port(seed)
        self.target = target
        # Both families make the same choices, so that together they are one attack.
        self.choices = Random(f"{kind} {seed}")
        self._random = Random(f"{kind} {seed} {target}")
        self._sources = sources
        self._noise = self._random.randbytes(2 * LARGEST_PAYLOAD)

    def about(self, figure: float) -> float:
        return figure * self.choices.uniform(1 - SPREAD, 1 + SPREAD)

    def forged(self) -> Iterator[bytes]:
        return map(address_in, repeat(self._sources), repeat(self._random))

    def hosts(self, about: int) -> Iterator[bytes]:
        return self.among(list(islice(self.forged(), round(self.about(about)))))

    def among(self, values: Sequence[bytes]) -> Iterator[bytes]:
        return map(self._random.choice, repeat(values))

    def ports(self, *listed: int) -> Iterator[int]:
        """Those listed, or else any."""
        return map(self._random.choice, repeat(listed)) if listed else map(any_port, repeat(self._random))

    def some_ports(self, how_many: float) -> Iterator[int]:
        return self.ports(*self.choices.sample(range(1024, 65536), round(how_many)))

    def payloads(self, least: int, most: int, head: bytes = b"") -> Iterator[bytes]:
        """Noise after `head`, of `least` to `most` bytes in all."""
        scale, random = self.about(1), self._random
        least, most = (min(max(round(size * scale), len(head)), LARGEST_PAYLOAD) for size in (least, most))
        while True:
            at = int(random.random() * LARGEST_PAYLOAD)
            yield head + self._noise[at : at + least - len(head) + int(random.random() * (most - least + 1))]

    def mixed(self, main: Packets, *others: tuple[float, Packets]) -> Packets:
        """Each of `others` has about its share of the packets."""
        shares = [self.about(share) for share, _ in others]
        streams = [main, *(stream for _, stream in others)]
        weights = list(accumulate([1 - sum(shares), *shares]))
        while True:
            yield from map(next, self._random.choices(streams, cum_weights=weights, k=256))

    def targets(self) -> Iterator[bytes]:
        if "/" not in self.target:
            return repeat(stamp.packed(self.target))
        # A carpet spares the network's first and last addresses, and the gateway's.
        return self.among(
            [stamp.packed(str(host)) for host in islice(ip_network(self.target).hosts(), 1, 254)]
        )

    def udp(
        self,
        sources: Iterator[bytes],
        from_ports: Iterator[int],
        to_ports: Iterator[int],
        data: Iterator[bytes],
    ) -> Packets:
        return map(stamp.udp, zip(sources, from_ports, strict=False), self._ends(to_ports), data)

    def tcp(
        self,
        flags: str,
        sources: Iterator[bytes],
        from_ports: Iterator[int],
        to_ports: Iterator[int],
        data: Iterator[bytes] | None = None,
    ) -> Packets:
        """Only a reflector's SYN+ACK comes from a real stack, so only that has options."""
        number = self._random.getrandbits
        ends = zip(sources, from_ports, self._ends(to_ports), data or repeat(b""), strict=False)
        for source, port, victim, payload in ends:
            ack = number(32) if "A" in flags else 0
            yield stamp.tcp((source, port), victim, flags, number(32), ack, payload, options=flags == "SA")

    def unreachable(self, sources: Iterator[bytes], port: int, to_ports: Iterator[int]) -> Packets:
        """From hosts that were sent a forged request, and no longer run the service."""
        for source, victim in zip(sources, self._ends(to_ports), strict=False):
            yield stamp.port_unreachable(stamp.udp(victim, (source, port), self._noise[:20]))

    def reflected(
        self, hosts: int, port: int, to_ports: Iterator[int], data: Iterator[bytes], errors: float = 0.01
    ) -> Packets:
        replies = self.udp(self.hosts(hosts), repeat(port), to_ports, data)
        return self.mixed(replies, (errors, self.unreachable(self.hosts(hosts // 10), port, to_ports)))

    def _ends(self, ports: Iterator[int]) -> Iterator[stamp.Endpoint]:
        return zip(self.targets(), ports, strict=False)


def forged_syn(attacker: Attacker, flags: str = "S") -> Packets:
    syns, resets = (
        attacker.tcp(each, attacker.forged(), attacker.ports(), repeat(attacker.game_port))
        for each in (flags, "R")
    )
    return attacker.mixed(syns, (0.02, resets))


def forged_syn_ecn(attacker: Attacker) -> Packets:
    return forged_syn(attacker, "SEC")


def one_host_syn(attacker: Attacker) -> Packets:
    return attacker.tcp("S", attacker.hosts(1), attacker.ports(), attacker.some_ports(attacker.about(8450)))


def syn_with_data(attacker: Attacker) -> Packets:
    port = attacker.choices.choice((80, 443, attacker.game_port))
    return attacker.tcp("S", attacker.hosts(1), attacker.ports(), repeat(port), attacker.payloads(100, 100))


def syn_ack_reflection(attacker: Attacker) -> Packets:
    servers, web, anywhere = attacker.hosts(7000), attacker.ports(80, 443), attacker.ports()
    return attacker.mixed(
        attacker.tcp("SA", servers, web, anywhere),
        (0.13, attacker.tcp("RA", servers, web, anywhere)),
        (0.02, attacker.udp(servers, anywhere, anywhere, attacker.payloads(20, 200))),
        (0.02, attacker.unreachable(servers, 443, anywhere)),
    )


def dns_reflection(attacker: Attacker) -> Packets:
    """Most resolvers now refuse, or answer briefly, so few of the replies are large."""
    small = [_answer(attacker, messages.REFUSAL) for _ in range(20)]
    small += [_answer(attacker, messages.WWW) for _ in range(20)]
    answers = attacker.among([*small, _answer(attacker, messages.LARGE)])
    return attacker.reflected(3400, DNS_PORT, attacker.ports(), answers, errors=0.05)


def dns_fragments(attacker: Attacker) -> Packets:
    """Answers in two fragments, and about one in four in three."""
    two, three = (attacker.among([_answer(attacker, messages.texts(records, 220))]) for records in (10, 15))
    answers = attacker.mixed(two, (0.27, three))
    datagrams = attacker.udp(attacker.hosts(180), repeat(DNS_PORT), attacker.ports(), answers)
    return chain.from_iterable(map(stamp.fragments, datagrams, count(1)))


def snmp_reflection(attacker: Attacker) -> Packets:
    head = b"\x30\x26\x02\x01\x01\x04\x06public\xa2"
    replies = attacker.mixed(attacker.payloads(26, 62, head), (0.1, attacker.payloads(200, 1400, head)))
    return attacker.reflected(4300, 161, attacker.some_ports(3), replies, errors=0.07)


def isakmp_reflection(attacker: Attacker) -> Packets:
    replies = attacker.payloads(204, 204, head=bytes(4))
    return attacker.udp(attacker.hosts(2800), repeat(4500), attacker.ports(), replies)


def bacnet_reflection(attacker: Attacker) -> Packets:
    """Building controllers and Dahua's cameras together, at the port that the players use."""
    game = repeat(attacker.game_port)
    controllers = attacker.reflected(
        4000, 47808, game, attacker.payloads(100, 1200, b"\x81\x0a"), errors=0.02
    )
    cameras = attacker.reflected(2300, 37810, game, attacker.payloads(650, 800, b" \0\0\0DHIP"), errors=0.02)
    return attacker.mixed(controllers, (0.35, cameras))


def ntp_reflection(attacker: Attacker) -> Packets:
    monlist = b"\xd7\x00\x03\x2a\x00\x06\x00\x48".ljust(440, b"\0")
    return attacker.reflected(2000, NTP_PORT, attacker.some_ports(attacker.about(40)), repeat(monlist))


def udp_reflection(attacker: Attacker) -> Packets:
    port = attacker.choices.choice(list(AMPLIFIERS))
    return attacker.reflected(3000, port, attacker.ports(), attacker.payloads(*AMPLIFIERS[port]))


def udp(attacker: Attacker) -> Packets:
    game = repeat(attacker.game_port)
    return attacker.udp(attacker.forged(), attacker.ports(), game, attacker.payloads(400, 600))


def udp_random_ports(attacker: Attacker) -> Packets:
    return attacker.udp(attacker.forged(), attacker.ports(), attacker.ports(), attacker.payloads(16, 700))


def syn_random_ports(attacker: Attacker) -> Packets:
    return attacker.tcp("S", attacker.forged(), attacker.ports(), attacker.ports())


def ack(attacker: Attacker, flags: str = "A") -> Packets:
    port = attacker.choices.choice((80, 443, attacker.game_port))
    return attacker.tcp(flags, attacker.forged(), attacker.ports(), repeat(port))


def rst(attacker: Attacker) -> Packets:
    return ack(attacker, "R")


def fragments(attacker: Attacker) -> Packets:
    """Each is the last of a datagram whose first never comes."""
    pieces = zip(attacker.forged(), attacker.targets(), attacker.payloads(100, 900), count(1))
    return (
        stamp.fragment(source, victim, IPPROTO_UDP, piece, number, offset=1480, more=False)
        for source, victim, piece, number in pieces
    )


def icmp(attacker: Attacker) -> Packets:
    return map(stamp.echo_request, attacker.forged(), attacker.targets(), attacker.payloads(60, 200))


def ip_protocol(attacker: Attacker) -> Packets:
    """GRE carries a packet between two strangers, as the Mirai botnet's does. The others carry noise."""
    protocol, data = attacker.choices.choice(OTHER_PROTOCOLS), attacker.payloads(100, 500)
    if protocol == GRE:
        ends = zip(attacker.forged(), attacker.ports(), strict=False)
        header = b"\0\0\x86\xdd" if ":" in attacker.target else b"\0\0\x08\x00"
        data = (header + inner for inner in map(stamp.udp, ends, ends, data))
    return map(stamp.datagram, attacker.forged(), attacker.targets(), repeat(protocol), map(bytearray, data))


def syn_carpet(attacker: Attacker) -> Packets:
    return attacker.tcp("S", attacker.forged(), attacker.ports(), repeat(80))


def changing(attacker: Attacker) -> Packets:
    """Three vectors in turn, each for a third of the time."""
    shapes = [ntp_reflection, snmp_reflection, isakmp_reflection, udp_reflection, syn_ack_reflection, icmp]
    *first, last = (shape(attacker) for shape in attacker.choices.sample(shapes, VECTORS_IN_TURN))
    return chain(*(islice(vector, attacker.length // VECTORS_IN_TURN) for vector in first), last)


def _answer(attacker: Attacker, reply: messages.Reply) -> bytes:
    name = "x" * attacker.choices.randint(11, 22) + ".test"
    return messages.Question(attacker.choices.getrandbits(16), name, messages.ANY).response(reply)


SHAPES: dict[Kind, Callable[[Attacker], Packets]] = {
    Kind.FORGED_SYN: forged_syn,
    Kind.FORGED_SYN_ECN: forged_syn_ecn,
    Kind.ONE_HOST_SYN: one_host_syn,
    Kind.SYN_WITH_DATA: syn_with_data,
    Kind.SYN_ACK_REFLECTION: syn_ack_reflection,
    Kind.DNS_REFLECTION: dns_reflection,
    Kind.DNS_FRAGMENTS: dns_fragments,
    Kind.SNMP_REFLECTION: snmp_reflection,
    Kind.ISAKMP_REFLECTION: isakmp_reflection,
    Kind.BACNET_REFLECTION: bacnet_reflection,
    Kind.NTP_REFLECTION: ntp_reflection,
    Kind.UDP_REFLECTION: udp_reflection,
    Kind.UDP: udp,
    Kind.UDP_RANDOM_PORTS: udp_random_ports,
    Kind.SYN_RANDOM_PORTS: syn_random_ports,
    Kind.ACK: ack,
    Kind.RST: rst,
    Kind.FRAGMENTS: fragments,
    Kind.ICMP: icmp,
    Kind.IP_PROTOCOL: ip_protocol,
    Kind.SYN_CARPET: syn_carpet,
    Kind.UDP_CARPET: udp_reflection,
    Kind.CHANGING: changing,
}
