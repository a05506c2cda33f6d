"""Who counts as one client: an IPv4 address, or an IPv6 prefix."""

from functools import lru_cache
from typing import NamedTuple

from inline.decisions.index import DecisionIndex
from inline.decisions.prefix import Prefix
from inline.rules import Rules
from inline.rules.http import HttpRules
from inline.wire.address import address_of, address_text

REMEMBERED = 16384


class Client(NamedTuple):
    address: Prefix
    network: Prefix
    name: str  # the network, as text
    translated: Prefix | None = None  # the IPv6 address under which NAT64 showed this IPv4 client


class Clients:
    def __init__(self, rules: Rules, http: HttpRules) -> None:
        self._nat64 = rules.gateway.nat64()
        self._ipv6_prefix_length = http.ipv6_prefix_length
        self.at = lru_cache(REMEMBERED)(self._at)

    def _at(self, text: str) -> Client:
        """Raises ValueError unless the text is one address."""
        if "/" in text:
            raise ValueError("a network is not a client")
        seen = Prefix.parse(text)
        address = (
            Prefix.parse(address_text(self._nat64.client(address_of(text)))) if seen.version == 6 else seen
        )
        network = address.widened(self._ipv6_prefix_length) if address.version == 6 else address
        return Client(address, network, str(network), None if address == seen else seen)


def is_allowed(index: DecisionIndex, client: Client, host: str, now: float) -> bool:
    """An operator may have listed a translated client in either form."""
    return any(index.is_allowed(each, host, now) for each in (client.address, client.translated) if each)
