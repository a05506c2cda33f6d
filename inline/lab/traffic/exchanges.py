"""What a gateway sees of one lookup or one connection. Times are microseconds."""

from collections.abc import Iterator
from random import Random

from inline.lab import plan
from inline.lab.stamp import Endpoint, packed, tcp, udp
from inline.lab.traffic.messages import Question, Reply

MICROSECONDS_PER_SECOND = 1_000_000
SERVER_DELAY = 200
DNS_PORT = 53
NTP_PORT = 123
GAME_PORTS = (7777, 19132, 25565, 27015, 28015, 30120)
LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789"

# The time and the IP packet.
Timed = tuple[int, bytes]

_SERVER_BY_SIZE = {len(address): address for address in map(packed, plan.SERVER)}


def any_port(random: Random) -> int:
    return 1024 + random.getrandbits(16) % 64512


def game_port(seed: int) -> int:
    """Where a seed's players connect, and where its floods aim if they aim at the game."""
    return GAME_PORTS[seed % len(GAME_PORTS)]


def evenly(rate: float, start: int, end: int) -> Iterator[int]:
    numbers = range(round((end - start) * rate / MICROSECONDS_PER_SECOND))
    return (start + int(number * MICROSECONDS_PER_SECOND / rate) for number in numbers)


def ends(client: bytes, port: int, random: Random) -> tuple[Endpoint, Endpoint]:
    """A fresh port of the client, and the server's `port` in the client's family."""
    return (client, any_port(random)), (_SERVER_BY_SIZE[len(client)], port)


def label(random: Random, size: int = 10) -> str:
    return "".join(random.choices(LETTERS, k=size))


def lookup(
    at: int, client: Endpoint, server: Endpoint, question: Question, reply: Reply, server_cookie: bytes = b""
) -> list[Timed]:
    return [
        (at, udp(client, server, question.query())),
        (at + SERVER_DELAY, udp(server, client, question.response(reply, server_cookie))),
    ]


def connection(
    at: int, client: Endpoint, server: Endpoint, talk: tuple[bytes, bytes], round_trip: int, random: Random
) -> list[Timed]:
    """A handshake, a request and its response, and a close. One client in ten resets instead."""
    request, response = talk
    ours, theirs = random.getrandbits(32), random.getrandbits(32)
    asked, answered = ours + 1 + len(request), theirs + 1 + len(response)
    opened = at + SERVER_DELAY + round_trip
    closed = opened + round_trip + 2 * SERVER_DELAY
    packets = [
        (at, tcp(client, server, "S", ours)),
        (at + SERVER_DELAY, tcp(server, client, "SA", theirs, ours + 1)),
        (opened, tcp(client, server, "A", ours + 1, theirs + 1)),
        (opened + 1, tcp(client, server, "PA", ours + 1, theirs + 1, request)),
        (opened + SERVER_DELAY, tcp(server, client, "PA", theirs + 1, asked, response)),
    ]
    if random.random() < 0.1:
        return [*packets, (closed, tcp(client, server, "RA", asked, answered))]
    return [
        *packets,
        (closed, tcp(client, server, "FA", asked, answered)),
        (closed + SERVER_DELAY, tcp(server, client, "FA", answered, asked + 1)),
        (closed + SERVER_DELAY + round_trip, tcp(client, server, "A", asked + 1, answered + 1)),
    ]
