"""What an operator should hear before a manual filter goes in."""

from collections.abc import Iterator, Sequence
from ipaddress import ip_network

from inline.engine.floods.filter import Filter, Match, Ranges
from inline.rules import Rules
from inline.rules.filters import PROTOCOLS
from inline.rules.values import IPNetwork, parse_network

End = tuple[IPNetwork, int]  # an address and a port


def covers_ssh(match: Match, connection: str, servers: Sequence[IPNetwork]) -> bool:
    """Whether the match could fit a packet, in either direction, of the connection that sshd describes so."""
    try:
        address, port, *server_address, server_port = (word.partition("%")[0] for word in connection.split())
        client = parse_network(address), int(port)
        anywhere = ip_network("0.0.0.0/0" if client[0].version == 4 else "::/0")
        server = parse_network(server_address[0]) if server_address else anywhere, int(server_port)
    except ValueError:
        return False

    def fits(source: End, destination: End) -> bool:
        to = [match.to] if match.to else [destination[0]] if match.source else servers
        return (
            any(network.overlaps(destination[0]) for network in to)
            and (match.source is None or match.source.overlaps(source[0]))
            and _is_within(match.source_ports, source[1])
            and _is_within(match.ports, destination[1])
        )

    may_be_tcp = match.protocol in (None, PROTOCOLS["tcp"]) and not match.fragments
    return may_be_tcp and (fits(client, server) or fits(server, client))


def warnings_about(added: Filter, rules: Rules) -> Iterator[str]:
    match, servers = added.match, rules.gateway.servers
    if rules.report_only:
        yield "report_only is on, so the kernel counts this filter's packets and lets them pass"
    if match.to is None and match.source is None and not servers:
        yield "without --to or --from a filter covers gateway.servers, which the rules file leaves empty"
    is_everything = match == Match(to=match.to) and not added.limit
    if is_everything and any(match.to and match.to.overlaps(server) for server in servers):
        yield f"this drops every packet to {match.to}, which takes a protected server offline"


def _is_within(ranges: Ranges, port: int) -> bool:
    return not ranges or any(first <= port <= last for first, last in ranges)
