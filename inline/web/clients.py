"""Who counts as one client: an IPv4 address, or an IPv6 prefix."""

from functools import lru_cache, partial
from typing import NamedTuple

from inline.decisions.index import DecisionIndex
from inline.decisions.prefix import Prefix, PrefixSet
from inline.rules import Rules
from inline.rules.http import HttpRules
from inline.wire.address import address_of, address_text
from inline.wire.nat64 import Nat64

REMEMBERED = 16384


class Client(NamedTuple):
    address: Prefix
    network: Prefix
    name: str  # the network, as text
    translated: Prefix | None = None  # the IPv6 address under which NAT64 showed this IPv4 client


class ClientCache:
    def __init__(self, rules: Rules, http: HttpRules) -> None:
        self.at = lru_cache(REMEMBERED)(partial(_client_at, rules.gateway.nat64(), http.ipv6_prefix_length))


def _client_at(nat64: Nat64, ipv6_prefix_length: int, text: str) -> Client:
    """Raises ValueError unless the text is one address."""
    if "/" in text:
        raise ValueError("a network is not a client")
    seen = Prefix.parse(text)
    address = Prefix.parse(address_text(nat64.client(address_of(text)))) if seen.version == 6 else seen
    network = address.widened(ipv6_prefix_length) if address.version == 6 else address
    return Client(address, network, str(network), None if address == seen else seen)


def trusted_proxies(http: HttpRules) -> PrefixSet:
    return PrefixSet(map(Prefix.of, http.trusted_proxies))


def is_allowed(index: DecisionIndex, client: Client, host: str, now: float) -> bool:
    """An operator may have listed a translated client in either form."""
    return any(index.is_allowed(each, host, now) for each in (client.address, client.translated) if each)
