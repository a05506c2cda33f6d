"""IPv4 clients that a translator shows as IPv6 addresses (RFC 6052) count as themselves.

Otherwise the whole IPv4 Internet would be one /64, and so one client. The IPv4 address comes right after the
translator's prefix, which is 32, 40, 48, 56, 64 or 96 bits long. It steps over bits 64 to 71, and the rest is
zero. So 192.0.2.33 is 64:ff9b::c000:221 under 64:ff9b::/96, and 2001:db8:1:c0:0:221:: under 2001:db8:1::/56.
"""

from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network
from typing import Final, final

from mypy_extensions import i64, u64

from inline.wire.address import ALL, MAPPED, Address, address_of, is_ipv4, prefix_of, prefix_text, same

WELL_KNOWN: Final = IPv6Network("64:ff9b::/96")
LOCAL_USE: Final = IPv6Network("64:ff9b:1::/48")  # RFC 8215: operators cut their prefixes from it
LOCAL_USE_BITS: Final[u64] = 0x0064_FF9B_0001
PREFIX_LENGTHS: Final = (32, 40, 48, 56, 64, 96)


@final
class _Start:
    """A prefix in machine words. A tuple in a list would be unpacked from Python's integers at each use."""

    def __init__(self, prefix: IPv6Network) -> None:
        self.address = address_of(prefix[0])
        self.length: i64 = prefix.prefixlen


@final
class Nat64:
    def __init__(self, prefixes: Iterable[IPv6Network]) -> None:
        self.prefixes = sorted(set(prefixes), key=lambda prefix: (-prefix.prefixlen, int(prefix[0])))
        self._starts = [_Start(prefix) for prefix in self.prefixes]

    def client(self, address: Address) -> Address:
        """The IPv4 client that a translated address stands for. Any other address is its own client."""
        length = self._prefix_length(address)
        if length == 0:
            return address
        if length == 96:
            return 0, MAPPED | (address[1] & 0xFFFF_FFFF)
        after_32 = (address[0] << 32) | (address[1] >> 24 & 0xFFFF_FFFF)  # without bits 64 to 71
        return 0, MAPPED | (after_32 >> u64(64 - length) & 0xFFFF_FFFF)

    def prefix_on_the_wire(self, address: Address, client_length: i64) -> str:
        """The network that the kernel must match for the first `client_length` bits of this client."""
        length = self._prefix_length(address)
        return prefix_text(address, translated_length(length, client_length) if length else client_length)

    def with_translations(
        self, networks: Iterable[IPv4Network | IPv6Network]
    ) -> list[IPv4Network | IPv6Network]:
        """A list of clients, and also each of its IPv4 networks as it looks under each listed prefix."""
        listed = list(networks)
        ipv4 = [each for each in listed if isinstance(each, IPv4Network)]
        return [*listed, *(translated(prefix, each) for prefix in self.prefixes for each in ipv4)]

    def _prefix_length(self, address: Address) -> i64:
        """The length of the translator's prefix, or 0 if the address is not translated."""
        if is_ipv4(address):
            return 0
        for start in self._starts:
            if same(prefix_of(address, start.length), start.address):
                return start.length
        if address[0] >> 16 != LOCAL_USE_BITS:
            return 0
        # The operator has not said which length is in use, but the zeros after the IPv4 address show it.
        low = address[1]
        return 96 if low & (ALL >> 40) else 64 if low & (ALL >> 32) else 56 if low & (ALL >> 24) else 48


def translated_length(prefix_length: i64, ipv4_length: i64) -> i64:
    """The length that an IPv4 network has under a translator's prefix."""
    length = prefix_length + ipv4_length
    return length + 8 if prefix_length <= 64 < length else length


def translated(prefix: IPv6Network, network: IPv4Network) -> IPv6Network:
    bits = int(network.network_address)
    if prefix.prefixlen < 96:
        before, after = divmod(bits << 88 - prefix.prefixlen, 1 << 56)
        bits = before << 64 | after
    length = int(translated_length(prefix.prefixlen, network.prefixlen))
    return IPv6Network((int(prefix.network_address) | bits, length))
