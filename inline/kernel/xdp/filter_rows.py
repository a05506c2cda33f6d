"""Which filters the XDP program can judge, and the rows that say so.

The chains see a packet after conntrack and DNAT, and the program sees it before. It must drop nothing that
they would pass, so it takes only filters of TCP, UDP and ICMP that have no limit and spare
nobody, and only these:

| Filter           | On a host without NAT          | With NAT                                             |
|------------------|--------------------------------|------------------------------------------------------|
| static or manual | every packet                   | unsolicited packets, unless DNAT may change its port |
| automatic        | unsolicited packets            | those, if it names a source, its ports or ICMP types |

Behind DNAT one public address may lead to several servers. A filter that names the source's ports can be
applied to them all, since real clients do not call from a reflector's port.

A filter that it cannot take still gets rows, which pass, because the first filter that fits a packet decides.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from inline.engine.floods.filter import Match
from inline.engine.floods.sampling import DHCP_ANSWER_PORTS
from inline.kernel.enforcer import Held
from inline.kernel.firewall.steering import EVERYTHING
from inline.kernel.xdp.layout import Row, RowAction
from inline.rules import Rules
from inline.rules.values import IPNetwork
from inline.wire.packet import ICMP, ICMPV6, TCP, UDP

ANY = ((0, 0xFFFF),)


class Host(NamedTuple):
    has_nat: bool
    knows_flows: bool  # the program can ask conntrack, and conntrack follows every flow


def rows_for(filters: Iterable[Held], rules: Rules, host: Host) -> Iterator[tuple[Held, Row]]:
    """The operator's filters must come first."""
    servers = rules.gateway.servers
    for each in filters:
        match = each.filter.match
        if match.fragments or match.protocol not in (None, TCP, UDP, ICMP, ICMPV6):
            continue
        action = _action(each, servers, host)
        places = [match.to] if match.to else [EVERYTHING[match.source.version]] if match.source else servers
        for to in (*places, *filter(None, [each.lease.public])):
            spared = _never_unsolicited(to, match) if each.is_automatic else ()
            yield from ((each, row) for row in (*spared, *_rows(action, to, match)))


def _action(each: Held, servers: Iterable[IPNetwork], host: Host) -> RowAction:
    match = each.filter.match
    if each.only_reports or each.filter.limit or any(each.filter.spared):
        return RowAction.PASS
    if each.is_automatic:
        is_safe = not host.has_nat or bool(match.source or match.source_ports or match.icmp_types)
    elif host.has_nat:
        is_safe = not match.ports or any(
            match.to.overlaps(s) if match.to else not match.source for s in servers
        )
    else:
        return RowAction.DROP
    return RowAction.DROP_UNSOLICITED if is_safe and host.knows_flows else RowAction.PASS


def _never_unsolicited(to: IPNetwork, match: Match) -> Iterator[Row]:
    """DHCP's answers, where the match could catch them."""
    port = DHCP_ANSWER_PORTS[to.version][1]
    if match.protocol in (None, UDP) and any(first <= port <= last for first, last in match.ports or ANY):
        yield from _rows(RowAction.PASS, to, Match(protocol=UDP, ports=((port, port),)))


def _rows(action: RowAction, to: IPNetwork, match: Match) -> Iterator[Row]:
    source, ports = match.source or EVERYTHING[to.version], match.ports or [(t, t) for t in match.icmp_types]
    protocols = [match.protocol] if match.protocol else [TCP, UDP] if ports or match.source_ports else [0]
    for fields in product(protocols, ports or ANY, match.source_ports or ANY, match.length or ANY):
        yield Row(action, to, source, *fields, match.flags_set, match.flags_clear)
