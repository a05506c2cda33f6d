"""What a target is called. An attack on a host or a network is named for the part of it that is hit."""

from collections import Counter
from typing import Final, NamedTuple, final

from mypy_extensions import i64, u64

from inline.wire.address import Address, address_text, full_length, is_ipv4, prefix_of, prefix_text, same

SAMPLE_SIZE: Final = 32
OUTLIERS: Final = 2  # at each end of the sample's addresses


class Syn(NamedTuple):
    server: Address
    port: int
    client: Address


@final
class SynSample:
    """A reservoir: each SYN since it was cleared is as likely as any other to be in it."""

    def __init__(self) -> None:
        self.offered: i64 = 0  # set it to 0 to start again
        self._syns: list[Syn] = []

    def offer(self, server: Address, port: i64, client: Address, random: u64) -> None:
        if self.offered == 0:
            self._syns = []
        self.offered += 1
        if self.offered <= SAMPLE_SIZE:
            self._syns.append(Syn(server, port, client))
        elif (at := i64(random >> 1) % self.offered) < SAMPLE_SIZE:
            self._syns[at] = Syn(server, port, client)

    def narrowest(self) -> tuple[Address, int, int] | None:
        """The address, the length and the port of the smallest thing that holds nearly all of the sample."""
        if len(self._syns) < SAMPLE_SIZE // 2:
            return None
        inner = sorted(self._syns)[OUTLIERS:-OUTLIERS]
        first, last = inner[0], inner[-1]
        if same(first.server, last.server):
            return first.server, full_length(first.server), first.port if first.port == last.port else 0
        length = subnet_length(first.server)
        while not same(prefix_of(first.server, length), prefix_of(last.server, length)):
            length -= 1
        return first.server, length, 0

    def lone_source(self) -> str:
        """The address that sent over three quarters of the sample, if one did."""
        for client, count in Counter(each.client for each in self._syns).most_common(1):
            if 4 * count > 3 * len(self._syns):
                return address_text(client)
        return ""


def subnet_length(address: Address) -> i64:
    return 24 if is_ipv4(address) else 64


def target_text(address: Address, length: i64, port: i64) -> str:
    if length < full_length(address):
        return prefix_text(address, length)
    host = address_text(address)
    return host if port == 0 else f"{host}:{port}" if is_ipv4(address) else f"[{host}]:{port}"
