"""Where the leases for SYNs and for DNS questions go in the program's maps.

A service's own lease comes before any wider one, and a service that is spared has an entry that has lapsed.
Behind DNAT a lease for a host or a network is left to the workers, since its ports may lead to other hosts.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from ipaddress import ip_network
from itertools import islice
from typing import NamedTuple

from inline.engine.hosts import ByHost, Hosts
from inline.engine.leases import Action, Lease
from inline.kernel.enforcer import Held
from inline.kernel.xdp import layout
from inline.kernel.xdp.filter_rows import protected_parts
from inline.kernel.xdp.loader import MAX_LEASES, MAX_PLACES
from inline.rules import Rules
from inline.rules.values import IPNetwork

EVERY_PORT = 0
CARPETED_PORTS = 8


class Taken(NamedTuple):
    held: Held
    may_challenge: bool


Place = tuple[str, bytes]  # a map's name, and a key
Places = dict[Place, Taken | None]  # None is for what is spared


def hosts_apart(rules: Rules) -> list[IPNetwork]:
    """Those whose own rules judge their SYNs."""
    return ByHost(Hosts(rules), ("tcp",), lambda each: (each.tcp, each.report_only)).exceptions()


def places_for(
    leases: Iterable[Held], servers: Iterable[IPNetwork], apart: Iterable[IPNetwork], has_dnat: bool
) -> Places:
    """Leases that do not fit are left to the workers."""
    own: Places = {}
    listed: Places = {}
    spared: Places = {}
    wide: Places = {}
    for each in islice(leases, MAX_LEASES):
        lease, to = each.lease, each.lease.match.to
        assert to is not None
        taken = Taken(each, lease.action is Action.CHALLENGE_SYNS)
        if lease.is_for_one_service:
            own |= dict.fromkeys(_own_places(each), taken)
        elif not has_dnat:
            listed |= {_service(*service): taken for service in lease.services}
            spared |= {_service(*service): None for service in lease.spared.ports}
            inside = [host for host in apart if host.overlaps(to) and host.prefixlen > to.prefixlen]
            protected = protected_parts(to, servers)
            covered = [part for part in protected if not any(_holds(host, part) for host in inside)]
            # A challenge stands in for a SYN-ACK, which the other addresses are not known to send.
            others = Taken(each, False) if lease.services else taken
            for port in _ports_of(lease):
                wide |= {_place(part, port): others for part in covered}
                spared |= {_place(host, port): None for host in inside}
    places = spared | wide | spared | listed | own  # the first gives the order, and the last the value
    return places if len(places) <= MAX_PLACES else own


def _ports_of(lease: Lease) -> list[int]:
    """Those that it covers throughout its network."""
    if not lease.services:
        return [EVERY_PORT]
    is_one_host = lease.match.to is None or lease.match.to.num_addresses == 1
    commonest = Counter(port for _, port in lease.services).most_common(0 if is_one_host else CARPETED_PORTS)
    return [port for port, _ in commonest]


def _own_places(held: Held) -> Iterator[Place]:
    source = held.lease.match.source
    for address, port in held.endpoints:
        if source:
            yield "questions", layout.question_key(layout.endpoint(address[0], port), source)
        else:
            yield _place(address, port)


@lru_cache(maxsize=1 << 13)  # each renewal brings them all again
def _service(address: str, port: int) -> Place:
    return _place(ip_network(address), port)


def _place(network: IPNetwork, port: int) -> Place:
    return "services", layout.service_key(network, port)


def _holds(outer: IPNetwork, inner: IPNetwork) -> bool:
    return outer.overlaps(inner) and outer.prefixlen <= inner.prefixlen
