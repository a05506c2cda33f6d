"""Attacks through the server. Each function gives a forged packet, and the server's answer if it has one."""

from collections.abc import Callable, Iterator
from ipaddress import ip_network
from itertools import cycle, islice
from random import Random

from inline.lab import plan
from inline.lab.stamp import address_in, tcp, udp
from inline.lab.traffic import messages
from inline.lab.traffic.exchanges import (
    DNS_PORT,
    SERVER_DELAY,
    Timed,
    ends,
    evenly,
    label,
    lookup,
)
from inline.lab.traffic.messages import TXT, ZONE, A, Question, Reply

WEB_PORT = 80
STATUS_PORT = 27020
PREFIX_LENGTH = {4: 24, 6: 56}

Attack = Callable[[int, bytes, Random], list[Timed]]


def _asking(at: int, source: bytes, random: Random, name: str, kind: int, reply: Reply) -> list[Timed]:
    return lookup(at, *ends(source, DNS_PORT, random), Question(random.getrandbits(16), name, kind), reply)


def reflection(at: int, source: bytes, random: Random) -> list[Timed]:
    return _asking(at, source, random, f"large.{ZONE}", TXT, messages.LARGE)


def random_subdomain(at: int, source: bytes, random: Random) -> list[Timed]:
    return _asking(at, source, random, f"{label(random)}.{ZONE}", A, messages.NO_NAME)


def wildcard(at: int, source: bytes, random: Random) -> list[Timed]:
    labels = ".".join([label(random, 6) for _ in range(random.randint(1, 3))])
    return _asking(at, source, random, f"{labels}.wild.{ZONE}", TXT, messages.LARGE)


def error(at: int, source: bytes, random: Random) -> list[Timed]:
    return _asking(at, source, random, f"{label(random)}.elsewhere.test", A, messages.REFUSAL)


def request(at: int, source: bytes, random: Random) -> list[Timed]:
    question = Question(random.getrandbits(16), f"host{random.randrange(500)}.{ZONE}")
    return [(at, udp(*ends(source, DNS_PORT, random), question.query()))]


def syn(at: int, source: bytes, random: Random) -> list[Timed]:
    client, server = ends(source, WEB_PORT, random)
    sequence = random.getrandbits(32)
    answer = tcp(server, client, "SA", random.getrandbits(32), sequence + 1)
    return [(at, tcp(client, server, "S", sequence)), (at + SERVER_DELAY, answer)]


def syn_ack(at: int, source: bytes, random: Random) -> list[Timed]:
    client, server = ends(source, WEB_PORT, random)
    return [(at, tcp(client, server, "SA", random.getrandbits(32), random.getrandbits(32)))]


def udp_request(at: int, source: bytes, random: Random) -> list[Timed]:
    """The service has room for a quarter of them."""
    return _status(at, source, random, 48)[: 1 + (random.random() < 0.25)]


def udp_amplification(at: int, source: bytes, random: Random) -> list[Timed]:
    return _status(at, source, random, 1400)


def _status(at: int, source: bytes, random: Random, answer_size: int) -> list[Timed]:
    client, server = ends(source, STATUS_PORT, random)
    return [
        (at, udp(client, server, b"status?")),
        (at + SERVER_DELAY, udp(server, client, bytes(answer_size))),
    ]


def forged_prefixes(versions: tuple[int, ...], count: int) -> list[str]:
    """The first `count` prefixes of each family among the addresses that never answer."""
    families = [ip_network(plan.SILENT.of(each)).subnets(new_prefix=PREFIX_LENGTH[each]) for each in versions]
    return [str(prefix) for turn in islice(zip(*families, strict=False), count) for prefix in turn]


def flood(
    attack: Attack, prefixes: list[str], rate: float, start: int, end: int, random: Random
) -> Iterator[list[Timed]]:
    """Evenly spaced attacks from each prefix in turn, so that a count can be worked out by arithmetic."""
    for at, prefix in zip(evenly(rate, start, end), cycle(prefixes)):
        yield attack(at, address_in(prefix, random), random)
