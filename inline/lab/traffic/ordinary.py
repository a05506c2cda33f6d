"""A site's honest traffic: a few resolvers and names take most of it, and it comes in bursts."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from random import Random

from inline.lab.stamp import address_in
from inline.lab.traffic import messages
from inline.lab.traffic.exchanges import (
    DNS_PORT,
    MICROSECONDS_PER_SECOND,
    Timed,
    connection,
    ends,
    label,
    lookup,
)
from inline.lab.traffic.messages import AAAA, CHILD, HTTPS, MX, TXT, ZONE, A, Question, Reply

PREFIXES = {4: 250, 6: 100}
HOSTS = 500
WEB_SHARE = 0.12
DNS_OVER_TCP_SHARE = 0.01
# Burst sizes follow Pareto's law, cut off where a resolver's own cache would take over.
BURST_SHAPE = 1.7
LARGEST_BURST = 60
MEAN_BURST = sum(size**-BURST_SHAPE for size in range(1, LARGEST_BURST + 1))
# A day's busiest hour has four times the traffic of its quietest.
DAILY_SWING = 0.6

WEB_TALK = (
    f"GET / HTTP/1.1\r\nHost: www.{ZONE}\r\n\r\n".encode(),
    b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nhello\n",
)


@dataclass(frozen=True)
class ClientNetwork:
    """The clients in one prefix."""

    addresses: list[bytes]
    round_trip: int
    edns: bool
    mixes_case: bool
    uses_cookies: bool


def _zipf(count: int) -> list[float]:
    return list(accumulate(1 / rank for rank in range(1, count + 1)))


def _networks(versions: tuple[int, ...]) -> list[ClientNetwork]:
    """The site's clients, heaviest first. They are the same for every seed, as on a real site's next day."""
    random = Random(0)
    forms = {4: "198.18.{}.0/24", 6: "2001:db8:100:{:x}00::/56"}
    prefixes = [forms[version].format(number) for version in versions for number in range(PREFIXES[version])]
    random.shuffle(prefixes)
    return [
        ClientNetwork(
            addresses=[address_in(prefix, random) for _ in range(2 + 40 // rank)],
            round_trip=random.randint(2_000, 150_000),
            edns=random.random() < 0.93,
            mixes_case=random.random() < 0.3,
            uses_cookies=random.random() < 0.25,
        )
        for rank, prefix in enumerate(prefixes, 1)
    ]


@cache
def _reply(host: int, kind: int) -> Reply:
    if kind == A:
        # Sites put many names on one address.
        return messages.address(f"198.51.100.{10 + host % 100}")
    if kind == AAAA and host % 3 == 0:
        return messages.address(f"2001:db8:53::{10 + host % 100}")
    if kind == TXT and host % 5 == 0:
        return messages.texts(1 + host % 3, 180, f"{host}-")
    return messages.MAIL if kind == MX and host < 20 else messages.NO_DATA


class OrdinaryTraffic:
    def __init__(self, versions: tuple[int, ...], random: Random) -> None:
        self._random = random
        self._networks = _networks(versions)
        self._network_weights = _zipf(len(self._networks))
        self._host_weights = _zipf(HOSTS)
        self._server_cookies: dict[bytes, bytes] = {}

    def traffic(self, rate: float, start: int, end: int, *, daily: bool) -> Iterator[list[Timed]]:
        """About `rate` lookups and connections a second. With `daily`, they rise and fall as over a day."""
        random, swing = self._random, DAILY_SWING * daily
        at = float(start)
        # Draw arrivals at the peak rate, and thin them to the rate of the hour.
        while (
            at := at + random.expovariate(rate * (1 + swing) / MEAN_BURST) * MICROSECONDS_PER_SECOND
        ) < end:
            busy = 1 - swing * math.cos(2 * math.pi * ((at - start) / (end - start) - 1 / 6))
            if random.random() * (1 + swing) < busy:
                yield self._burst(int(at))

    def _burst(self, at: int) -> list[Timed]:
        random = self._random
        size = min(int(random.paretovariate(BURST_SHAPE)), LARGEST_BURST)
        times = [
            at,
            *(at + random.randrange(MICROSECONDS_PER_SECOND + size * 40_000) for _ in range(size - 1)),
        ]
        if random.random() < WEB_SHARE:
            network = random.choice(self._networks)
            return [packet for time in times for packet in self._visit(time, network)]
        [network] = random.choices(self._networks, cum_weights=self._network_weights)
        # When a popular record expires, many of a provider's resolvers ask for it at once.
        expired = self._topic() if random.random() < 0.3 else None
        return [packet for time in times for packet in self._ask(time, network, *expired or self._topic())]

    def _visit(self, at: int, network: ClientNetwork) -> list[Timed]:
        random = self._random
        client, server = ends(random.choice(network.addresses), random.choice((80, 443, 443)), random)
        return connection(at, client, server, WEB_TALK, network.round_trip, random)

    def _topic(self) -> tuple[str, int, Reply]:
        random = self._random
        draw = random.random()
        if draw < 0.07:
            return f"{label(random, 7)}.{ZONE}", A, messages.NO_NAME
        if draw < 0.10:
            return f"www.{CHILD}", A, messages.REFERRAL
        if draw < 0.11:
            return "www.elsewhere.test", A, messages.REFUSAL
        [host] = random.choices(range(HOSTS), cum_weights=self._host_weights)
        [kind] = random.choices((A, AAAA, HTTPS, TXT, MX), cum_weights=(58, 84, 93, 97, 100))
        return f"host{host}.{ZONE}" if host else f"www.{ZONE}", kind, _reply(host, kind)

    def _ask(self, at: int, network: ClientNetwork, name: str, kind: int, reply: Reply) -> list[Timed]:
        random = self._random
        resolver = random.choice(network.addresses)
        if network.mixes_case:
            name = "".join([char.upper() if random.getrandbits(1) else char for char in name])
        cookie, server_cookie = self._cookies(resolver) if network.uses_cookies else (b"", b"")
        question = Question(random.getrandbits(16), name, kind, network.edns, cookie)
        client, server = ends(resolver, DNS_PORT, random)
        if random.random() >= DNS_OVER_TCP_SHARE:
            return lookup(at, client, server, question, reply, server_cookie)
        talk = _framed(question.query()), _framed(question.response(reply, server_cookie))
        return connection(at, client, server, talk, network.round_trip, random)

    def _cookies(self, resolver: bytes) -> tuple[bytes, bytes]:
        """What the query carries, and the server's half. A resolver's first query has only its own half."""
        own = (resolver * 2)[-8:]
        if known := self._server_cookies.get(resolver):
            return own + known, known
        self._server_cookies[resolver] = self._random.randbytes(16)
        return own, self._server_cookies[resolver]


def _framed(message: bytes) -> bytes:
    return struct.pack("!H", len(message)) + message
