"""Honest traffic that a careless defence would take for a flood. The server starts or answers all of it."""

from collections.abc import Callable, Iterator
from itertools import count, cycle, product
from random import Random

from inline.lab.stamp import Endpoint, address_in, tcp, udp
from inline.lab.traffic import messages
from inline.lab.traffic.exchanges import (
    DNS_PORT,
    MICROSECONDS_PER_SECOND,
    NTP_PORT,
    SERVER_DELAY,
    Timed,
    any_port,
    ends,
    game_port,
    label,
)
from inline.lab.traffic.kinds import Kind

PEERS = {4: "198.18.0.0/16", 6: "2001:db8:100::/48"}
PLAYER_RATE = 50  # packets a second, each way
SESSION_SECONDS = (2, 40)
SEGMENT = bytes(1400)
ROUND_TRIP = 20_000

# Given the start of each exchange, the families, the seed and the rate.
Flows = Callable[[Iterator[int], tuple[int, ...], int, float], Iterator[list[Timed]]]


def game(times: Iterator[int], versions: tuple[int, ...], seed: int, rate: float) -> Iterator[list[Timed]]:
    """Players who are answered at once. Each leaves after a time, and a newcomer takes the place."""
    random, port = Random(f"game {seed}"), game_port(seed)
    places = max(len(versions), round(rate / PLAYER_RATE))
    players: dict[int, tuple[int, Endpoint, Endpoint]] = {}
    for at, place in zip(times, cycle(range(places))):
        if place not in players or players[place][0] < at:
            leaves = at + random.randint(*SESSION_SECONDS) * MICROSECONDS_PER_SECOND
            players[place] = leaves, *ends(_peer(versions[place % len(versions)], random), port, random)
        _, player, server = players[place]
        yield [
            (at, udp(player, server, random.randbytes(random.randint(30, 120)))),
            (at + SERVER_DELAY, udp(server, player, random.randbytes(random.randint(60, 400)))),
        ]


def ntp(times: Iterator[int], versions: tuple[int, ...], seed: int, rate: float) -> Iterator[list[Timed]]:
    """The server asks the time, from port 123 as ntpd does, or from any as chrony does."""
    random = Random(f"ntp {seed}")
    clocks = [_peer(version, random) for _ in range(8) for version in versions]
    for at, address in zip(times, cycle(clocks)):
        _, server = ends(address, random.choice((NTP_PORT, any_port(random))), random)
        clock, stamps = (address, NTP_PORT), random.randbytes(8)
        yield [
            (at, udp(server, clock, b"\x23".ljust(40, b"\0") + stamps)),
            (at + ROUND_TRIP, udp(clock, server, b"\x24\x02".ljust(24, b"\0") + 3 * stamps)),
        ]


def upstream(
    times: Iterator[int], versions: tuple[int, ...], seed: int, rate: float
) -> Iterator[list[Timed]]:
    """The server is a resolver, and asks authoritative servers from a new port each time."""
    random = Random(f"upstream {seed}")
    authorities = [_peer(version, random) for _ in range(500) for version in versions]
    replies = (messages.WWW, messages.REFERRAL, messages.NO_DATA, messages.NO_NAME, messages.LARGE)
    for at in times:
        authority = random.choice(authorities), DNS_PORT
        _, server = ends(authority[0], any_port(random), random)
        question = messages.Question(random.getrandbits(16), f"{label(random, 7)}.{messages.ZONE}")
        [reply] = random.choices(replies, (50, 25, 15, 7, 3))
        yield [
            (at, udp(server, authority, question.query())),
            (at + random.randint(2_000, 150_000), udp(authority, server, question.response(reply))),
        ]


def download(
    times: Iterator[int], versions: tuple[int, ...], seed: int, rate: float
) -> Iterator[list[Timed]]:
    """Transfers in full segments. In each family, either end opens a connection and either end sends."""
    random = Random(f"download {seed}")
    transfers = []
    for server_opens, opener_sends, version in product((True, False), (False, True), versions):
        peer, server = ends(_peer(version, random), 443, random)
        opener, listener = ((server[0], peer[1]), (peer[0], 443)) if server_opens else (peer, server)
        transfers.append(_transfer(opener, listener, opener_sends, random))
    for at, transfer in zip(times, cycle(transfers)):
        yield list(enumerate(next(transfer), at))


def _transfer(
    opener: Endpoint, listener: Endpoint, opener_sends: bool, random: Random
) -> Iterator[list[bytes]]:
    ours, theirs = random.getrandbits(32), random.getrandbits(32)
    yield [
        tcp(opener, listener, "S", ours - 1),
        tcp(listener, opener, "SA", theirs - 1, ours),
        tcp(opener, listener, "A", ours, theirs),
    ]
    sender, receiver = (opener, listener) if opener_sends else (listener, opener)
    first, other = (ours, theirs) if opener_sends else (theirs, ours)
    for sent in count(first, 2 * len(SEGMENT)):
        yield [tcp(sender, receiver, "A", sent, other, SEGMENT)]
        yield [
            tcp(sender, receiver, "A", sent + len(SEGMENT), other, SEGMENT),
            tcp(receiver, sender, "A", other, sent + 2 * len(SEGMENT)),
        ]


def _peer(version: int, random: Random) -> bytes:
    return address_in(PEERS[version], random)


FLOWS: dict[Kind, Flows] = {Kind.GAME: game, Kind.NTP: ntp, Kind.DOWNLOAD: download, Kind.UPSTREAM: upstream}
