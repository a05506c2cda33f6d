"""The services of IPVS, the kernel's load balancer, as /proc/net/ip_vs lists them."""

import functools
import ipaddress
import re
from typing import NamedTuple

from inline.kernel.firewall.iptables import PROC_NET

# A service, or one of its real servers with its forwarding method. The weights and counts are left out.
ROW = re.compile(r"^ *(TCP|UDP|SCTP|FWM|->) +([\da-fA-F:\[\]]+) +(\S+)", re.MULTILINE)
NAT = "Masq"


class End(NamedTuple):
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int  # 0 is any

    def __str__(self) -> str:
        host = f"[{self.address}]" if self.address.version == 6 else str(self.address)
        return f"{host}:{self.port or '*'}"


class VirtualService(NamedTuple):
    protocols: tuple[str, ...]
    virtual: End | None  # None where a firewall mark chooses the packets
    mark: int = 0
    translated: frozenset[End] = frozenset()  # real servers in NAT mode
    direct: frozenset[End] = frozenset()  # those that answer the client themselves: routed or tunnelled

    def __str__(self) -> str:
        return f"{self.protocols[0]} {self.virtual}" if self.virtual else f"fwmark {self.mark}"

    def on_the_wire(self) -> frozenset[End]:
        """What its packets are addressed to, or come from, on this host."""
        return self.translated | {self.virtual} if self.virtual else self.translated

    def ends(self) -> frozenset[End]:
        return self.on_the_wire() | self.direct


Services = frozenset[VirtualService]


def services() -> Services:
    try:
        return parse((PROC_NET / "ip_vs").read_text())
    except FileNotFoundError:  # the module is not loaded
        return frozenset()


def parse(listing: str) -> Services:
    return _services_in(tuple(ROW.findall(listing)))


@functools.lru_cache(maxsize=1)
def _services_in(rows: tuple[tuple[str, str, str], ...]) -> Services:
    found: list[tuple[VirtualService, dict[End, str]]] = []
    for kind, where, method in rows:
        if kind == "FWM":
            found.append((VirtualService(("tcp", "udp"), None, int(where, 16)), {}))
        elif kind != "->":
            found.append((VirtualService((kind.lower(),), _end(where)), {}))
        elif found:
            found[-1][1][_end(where)] = method
    return frozenset(
        service._replace(
            translated=frozenset(end for end in reals if reals[end] == NAT),
            direct=frozenset(end for end in reals if reals[end] != NAT),
        )
        for service, reals in found
    )


def _end(text: str) -> End:
    host, _, port = text.rpartition(":")
    return End(ipaddress.ip_address(host[1:-1] if ":" in host else int(host, 16)), int(port, 16))
