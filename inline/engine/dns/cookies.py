"""Server cookies (RFC 7873): a query that returns one comes from whoever holds its address.

A cookie in a response proves nothing, since a forged query earns one too. So the query is checked: its cookie
must verify with the server's secret, or have been seen on its way to that very address. Then the exchange
(address, port, ID and name) is remembered, and its one response is spared. A cookie that failed is
remembered with its exchange too, so that a server which merely echoes it does not make it valid.
"""

from typing import Final, final

from librt.strings import read_u32_be, read_u64_le
from mypy_extensions import i64, u64

from inline.engine.events import Event
from inline.engine.guard import Context
from inline.engine.ttl_set import TtlSet
from inline.metrics import MetricSample
from inline.throttle import Throttle
from inline.units import SECOND
from inline.wire.address import Address, address_text
from inline.wire.hashing import mix, mix_address, mix_bytes
from inline.wire.packet import Packet
from inline.wire.siphash import siphash

# RFC 9018's form: client cookie (8), version (1), reserved (3), time (4), hash (8). The chains queue only
# the queries that have an option of this size, so that the others never leave the kernel.
COOKIE_SIZE: Final = 24
VALID_PAST: Final = 3600
VALID_AHEAD: Final = 300
ANSWER_WAIT: Final = 10 * SECOND
MAX_EXCHANGES: Final = 16_384  # queries that await their response
NOTICE_SECONDS: Final = 3600
NEEDS_SECRET: Final = (
    "it returned a cookie unchanged, as NSD and PowerDNS do with a valid one; clients with such cookies are"
    " limited until dns.cookie_secrets has the server's secret"
)


@final
class Cookies:
    def __init__(self, context: Context, capacity: i64) -> None:
        self._context = context
        self._issued = TtlSet("dns_cookies", capacity, VALID_PAST * SECOND)
        self._exchanges = TtlSet("dns_cookie_queries", min(capacity, MAX_EXCHANGES), ANSWER_WAIT)
        self._echo_notices = Throttle(NOTICE_SECONDS)

    def vouch_for_query(self, query: Packet, secrets: list[bytes], now: i64) -> bool:
        """Whether the query has a valid cookie. If so, its one response is vouched for as well."""
        cookie = query.dns.cookie
        if len(cookie) != COOKIE_SIZE:
            return False
        exchange = self._exchange(query, query.source, query.source_port)
        if self._is_signed(query, secrets, now) or self._issued.holds(self._key(query.source, cookie), now):
            self._exchanges.add(exchange, now)
            return True
        self._exchanges.add(mix_bytes(exchange, cookie), now)
        return False

    def vouch_for_response(self, response: Packet, now: i64) -> bool:
        """Whether the response's query had a valid cookie."""
        if len(response.dns.cookie) != COOKIE_SIZE or self._exchanges.is_empty():
            return False
        exchange = self._exchange(response, response.destination, response.destination_port)
        if not self._exchanges.holds(exchange, now):
            return False
        self._exchanges.forget(exchange)
        return True

    def learn(self, response: Packet, vouched: bool, now: i64) -> None:
        """Note a cookie that is on its way to a client."""
        cookie = response.dns.cookie
        if len(cookie) != COOKIE_SIZE or response.dns.truncated:
            return
        if vouched or not self._is_echo(response, now):
            self._issued.add(self._key(response.destination, cookie), now, vouched)
        elif self._echo_notices.allows("", now / SECOND):
            server = address_text(response.source)
            self._context.journal.record(Event(now, "notice", "cookie_secrets", server, NEEDS_SECRET))

    def metrics(self) -> list[MetricSample]:
        return self._issued.metrics() + self._exchanges.metrics()

    def _is_echo(self, response: Packet, now: i64) -> bool:
        if self._exchanges.is_empty():
            return False
        exchange = self._exchange(response, response.destination, response.destination_port)
        return self._exchanges.holds(mix_bytes(exchange, response.dns.cookie), now)

    def _is_signed(self, query: Packet, secrets: list[bytes], now: i64) -> bool:
        cookie = query.dns.cookie
        if not secrets or cookie[8] != 1:
            return False
        wall_clock = (now + self._context.epoch) // SECOND
        age = (wall_clock - i64(read_u32_be(cookie, 12)) + VALID_AHEAD) & 0xFFFF_FFFF  # serial arithmetic
        if age > VALID_PAST + VALID_AHEAD:
            return False
        first, last = (12, 16) if query.version == 4 else (8, 24)
        signed = cookie[:16] + query.data[query.start + first : query.start + last]
        return any(siphash(secret, signed) == read_u64_le(cookie, 16) for secret in secrets)

    def _key(self, client: Address, cookie: bytes) -> u64:
        return mix_bytes(mix_address(self._context.seed, client), cookie)

    def _exchange(self, packet: Packet, client: Address, port: i64) -> u64:
        key = mix(mix_address(self._context.seed, client), u64(port << 16 | packet.dns.id))
        return mix_bytes(mix(key, read_u64_le(packet.dns.cookie, 0)), packet.dns.name)
