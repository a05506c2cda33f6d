"""The lab's addresses. All are reserved for benchmarks or documentation, and a lab host holds each.

client                        gateway                          server
192.0.2.2     eth0 --- wan    192.0.2.1                        198.51.100.53
2001:db8:1::2                 2001:db8:1::1                    2001:db8:53::53
                               198.51.100.1    lan --- eth0
holds CLIENT_RANGES          2001:db8:53::1                    holds SERVER_RANGES
"""

from typing import NamedTuple


class Pair(NamedTuple):
    """One address or network in each family."""

    v4: str
    v6: str

    def of(self, version: int) -> str:
        return self.v4 if version == 4 else self.v6


CLIENT = Pair("192.0.2.2", "2001:db8:1::2")
GATEWAY_WAN = Pair("192.0.2.1", "2001:db8:1::1")
GATEWAY_LAN = Pair("198.51.100.1", "2001:db8:53::1")
SERVER = Pair("198.51.100.53", "2001:db8:53::53")
SERVERS = Pair("198.51.100.0/24", "2001:db8:53::/48")

# The client holds these but never answers for them: no RST and no ICMP, as with a forged source.
SILENT = Pair("198.19.0.0/16", "2001:db8:8000::/33")

# Only for a capture that has more prefixes, or more servers, than the other ranges hold.
SPARE_CLIENTS = "240.0.0.0/4"
SPARE_SERVERS = "254.0.0.0/16"

# IPv4 clients as a translator shows them: 198.18.0.0/15 under the well-known prefix, and the local-use one.
TRANSLATED = ("64:ff9b::c612:0/111", "64:ff9b:1::/48")

CLIENT_RANGES = (
    "192.0.2.0/24",
    "203.0.113.0/24",
    "198.18.0.0/15",
    SPARE_CLIENTS,
    "2001:db8::/32",
    *TRANSLATED,
)
SERVER_RANGES = (*SERVERS, SPARE_SERVERS)

# Each link joins two interfaces, so every link can use the same two hardware addresses.
HOST_MAC = "02:00:00:00:00:02"
GATEWAY_MAC = "02:00:00:00:00:01"
