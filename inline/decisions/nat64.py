"""The two spellings of a client behind NAT64: its IPv4 address, and the IPv6 one that packets carry."""

import copyreg
from ipaddress import IPv4Network

from inline.decisions.prefix import Prefix
from inline.rules import Rules
from inline.wire.address import is_ipv4
from inline.wire.nat64 import Nat64, translated

# The web process gets the index as a pickle, and a compiled class cannot be made without its arguments.
copyreg.pickle(Nat64, lambda nat64: (Nat64, (nat64.prefixes,)))


class Translations:
    def __init__(self, rules: Rules) -> None:
        self._nat64 = rules.gateway.nat64()
        self._prefixes = [Prefix.of(prefix) for prefix in self._nat64.prefixes]

    def outer(self, address: Prefix) -> list[Prefix]:
        """An IPv4 network as it looks under each translator's prefix. An IPv6 one has no such form."""
        if address.version == 6:
            return []
        return [
            # The usual length is done in integers, because a long list comes through here.
            Prefix(6, prefix.first | address.first, 96 + address.length)
            if prefix.length == 96
            else Prefix.of(translated(network, IPv4Network(address[1:])))
            for prefix, network in zip(self._prefixes, self._nat64.prefixes, strict=True)
        ]

    def inner(self, address: Prefix) -> list[Prefix]:
        """The IPv4 network that this one is the translation of, if any."""
        if address.version == 4:
            return []
        inside = self._nat64.client((address.first >> 64, address.first & (1 << 64) - 1))
        if not is_ipv4(inside):
            return []
        client = Prefix(4, inside[1] & 0xFFFF_FFFF, 32)
        networks = [each for each in client.and_wider() if address in self.outer(each)]
        return networks or ([client] if address.is_single else [])

    def spellings(self, address: Prefix) -> list[Prefix]:
        return [address, *self.outer(address), *self.inner(address)]
