"""Which filters the BPF program can judge, and the rows that say so.

The chains see a packet after conntrack and NAT, and the program sees it before. It must drop nothing that
they would pass, so it takes only filters of TCP, UDP and ICMP that have no limit, and only these:

| The host has | A static or manual filter drops                       | An automatic one drops |
|--------------|-------------------------------------------------------|------------------------|
| no NAT       | every packet                                          | unsolicited packets    |
| SNAT alone   | unsolicited packets                                   | the same               |
| DNAT         | those, if DNAT cannot change whether a packet fits    | nothing                |

Behind DNAT one public address may lead to several hosts, of which the chains filter only one. So any filter
is also taken there if no client's first packet can fit it: one of ICMP errors, of SYN-ACKs, or of packets
from a well-known port.

A filter that it cannot take still gets rows, which pass, because the first filter that fits a packet decides.
"""

from collections.abc import Iterable, Iterator
from ipaddress import ip_network
from itertools import product
from operator import attrgetter

from inline.engine.floods.filter import Filter, Match
from inline.engine.floods.sampling import DHCP_ANSWER_PORTS
from inline.kernel.enforcer import Held
from inline.kernel.firewall.conntrack import Outlook
from inline.kernel.firewall.steering import EVERYTHING
from inline.kernel.xdp.layout import Row, RowAction
from inline.rules import Rules
from inline.rules.values import IPNetwork
from inline.wire.packet import ACK, ICMP, ICMPV6, SYN, TCP, UDP

ANY = ((0, 0xFFFF),)
WELL_KNOWN = 1023
ECHO_REQUESTS = {8, 128}
FEW_SPARED = 8  # senders, each of which takes a row


def rows_for(filters: Iterable[Held], rules: Rules, host: Outlook) -> Iterator[tuple[Held, Row]]:
    """The operator's filters must come first."""
    servers = rules.gateway.servers
    for each in filters:
        match = each.filter.match
        # A ration comes after every other filter, so it needs no rows that pass.
        if match.fragments or each.filter.shares or match.protocol not in (None, TCP, UDP, ICMP, ICMPV6):
            continue
        action = _action(each, servers, host)
        places = [match.to] if match.to else [EVERYTHING[match.source.version]] if match.source else servers
        if each.is_automatic and match.to and match.to.num_addresses > 1:
            places = protected_parts(match.to, servers)  # the chains show it no other address
        for to in (*places, *filter(None, [each.lease.public])):
            spared = _spared(to, each.filter, action) if each.is_automatic else ()
            yield from ((each, row) for row in (*spared, *_rows(action, to, match)))


def protected_parts(network: IPNetwork, servers: Iterable[IPNetwork]) -> list[IPNetwork]:
    return [max(network, each, key=attrgetter("prefixlen")) for each in servers if each.overlaps(network)]


def _action(each: Held, servers: Iterable[IPNetwork], host: Outlook) -> RowAction:
    match, spared = each.filter.match, each.filter.spared
    spares_many = any(spared._replace(senders=())) or len(spared.senders) > FEW_SPARED
    if each.only_reports or each.filter.limit or spares_many:
        return RowAction.PASS
    if not (each.is_automatic or host.has_nat):
        return RowAction.DROP
    is_safe = not host.has_dnat or _fits_no_client(match)
    if not (is_safe or each.is_automatic or match.ports):
        # The chains look for an operator's public address in conntrack, and find it there.
        ends = [network for network in (match.to, match.source) if network]
        is_safe = bool(ends) and not any(end.overlaps(server) for end in ends for server in servers)
    return RowAction.DROP_UNSOLICITED if is_safe and host.follows_every_flow else RowAction.PASS


def _fits_no_client(match: Match) -> bool:
    if match.icmp_types:
        return ECHO_REQUESTS.isdisjoint(match.icmp_types)
    is_from_a_server = bool(match.source_ports) and match.source_ports[-1][1] <= WELL_KNOWN
    return is_from_a_server or match.flags_set & (SYN | ACK) == SYN | ACK


def _spared(to: IPNetwork, filter: Filter, action: RowAction) -> Iterator[Row]:
    """Its spared senders, and DHCP's answers where the match could catch them."""
    match, port = filter.match, DHCP_ANSWER_PORTS[to.version][1]
    for sender in map(ip_network, () if action is RowAction.PASS else filter.spared.senders):
        if sender.version == to.version:
            yield from _rows(RowAction.PASS, to, Match(source=sender))
    if match.protocol in (None, UDP) and any(first <= port <= last for first, last in match.ports or ANY):
        yield from _rows(RowAction.PASS, to, Match(protocol=UDP, ports=((port, port),)))


def _rows(action: RowAction, to: IPNetwork, match: Match) -> Iterator[Row]:
    source, ports = match.source or EVERYTHING[to.version], match.ports or [(t, t) for t in match.icmp_types]
    protocols = [match.protocol] if match.protocol else [TCP, UDP] if ports or match.source_ports else [0]
    for fields in product(protocols, ports or ANY, match.source_ports or ANY, match.length or ANY):
        yield Row(action, to, source, *fields, match.flags_set, match.flags_clear)
