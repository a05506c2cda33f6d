"""Gives a `[[host]]` to each server that differs, so that its traffic does not loosen the others' limits."""

from ipaddress import ip_network

from inline.engine.hosts import NO_HOST, Hosts
from inline.rules import Rules
from inline.rules.host import HostRules
from inline.tune.limits import HOST_PACKETS, fitted
from inline.tune.peaks import Peaks
from inline.wire.address import Address, address_text, ip_of

MAX_HEAVY = 8
HEAVIER = 10  # times any other server


def with_tables(rules: Rules, servers: list[Address], name: str) -> tuple[Rules, list[int]]:
    """Those that have no table get one together. Returns the places of all their tables."""
    hosts = Hosts(rules)
    places = {int(hosts.index_of(each)) for each in servers}
    if NO_HOST not in places:
        return rules, sorted(places)
    addresses = [ip_network(ip_of(each)) for each in servers if hosts.index_of(each) == NO_HOST]
    taken = {each.lower() for each in hosts.names}
    free = next(
        each for n in range(len(taken) + 1) if (each := f"{name}-{n + 1}" if n else name) not in taken
    )
    new = HostRules(name=free, addresses=tuple(addresses))
    return rules.but(host=(*rules.host, new)), sorted(places - {NO_HOST} | {len(rules.host)})


def name_for(server: Address) -> str:
    return "host-" + address_text(server).replace(":", "-").replace(".", "-")


def heavy_servers(rules: Rules, unsolicited: Peaks, headroom: float) -> list[Address]:
    """The few that are sent far more than the rest, and enough to raise the threshold for all."""
    leaders = unsolicited.leaders()
    rates = [int(each.rate) for each in leaders[: MAX_HEAVY + 1]] + [0] * (len(leaders) <= MAX_HEAVY)
    servers, heavy = sum(each.num_addresses for each in rules.gateway.servers), 0
    for count in range(1, min(len(rates), servers)):
        raises = fitted(rates[count - 1], headroom, HOST_PACKETS.floor) > HOST_PACKETS.floor
        if raises and rates[count - 1] >= HEAVIER * rates[count]:
            heavy = count
    return [each.who for each in leaders[:heavy]]
