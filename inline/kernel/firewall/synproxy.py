"""Whether SYNPROXY can work on this host.

The proxy comes after the operator's filter, so no drop there is passed by. But its SYNs are untracked, its
cookies arrive as invalid or new packets, and it speaks through OUTPUT. Rules that mind any of that, and
NAT, would either be fooled or cut the service off just when it is attacked.
"""

import ipaddress
import socket
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inline.errors import InlineError
from inline.kernel import ipvs
from inline.kernel.firewall import iptables, nftables
from inline.kernel.firewall.chains import Family
from inline.kernel.firewall.conntrack import QUOTED, STATEFUL, extensions
from inline.kernel.firewall.director import tcp_services
from inline.kernel.firewall.save_restore import Ruleset, Table
from inline.kernel.firewall.tcp_chains import uses_proxy
from inline.kernel.tools import run
from inline.rules import Rules
from inline.rules.values import IPNetwork
from inline.text import printable

REDIRECTS = {"DNAT", "REDIRECT", "NETMAP"}
NATIVE_OBSTACLES = {"ct", "nat", "redir"}
SETTLED_STATES = {"ESTABLISHED", "RELATED"}
ALWAYS_TRUE = {"-p", "-m", "--comment", "-j", "-g", "--reject-with"}
TOWARDS = ("-d", "--dport", "--dports")
BACK = ("-s", "--sport", "--sports")


@dataclass(frozen=True)
class ProxiedServices:
    networks: list[IPNetwork]
    ports: tuple[int, ...]  # in order

    def overlap(self, network: str) -> bool:
        try:
            wanted = ipaddress.ip_network(network, strict=False)
        except ValueError:  # such as a mask with holes in it
            return True
        return any(wanted.overlaps(each) for each in self.networks)

    def use_port(self, ranges: str) -> bool:
        spans = [part.replace("-", ":").split(":") for part in ranges.split(",")]
        return any(
            bisect_left(self.ports, int(span[0])) < bisect_right(self.ports, int(span[-1])) for span in spans
        )


class OperatorRule:
    """One rule as iptables-save prints it. Negated options are left out, so it seems to match more."""

    def __init__(self, chain: str, spec: str) -> None:
        self.text = printable(f"-A {chain} {spec}")
        self.is_stateful = bool(extensions(spec) & STATEFUL)
        # A comment can hold any text, and one with a line break arrives here with its quote still open.
        words = QUOTED.sub("text", spec).split()
        triples = zip(["", *words], words, [*words[1:], ""], strict=False)
        self.options = {word: value for before, word, value in triples if word[:1] == "-" and before != "!"}
        self.is_catch_all = "!" not in words and self.options.keys() <= ALWAYS_TRUE
        self.target = self.options.get("-j") or self.options.get("-g", "")

    def may_match(self, services: ProxiedServices, side: tuple[str, str, str]) -> bool:
        """Whether it could match the first packets of a connection to one of the services."""
        address, port, ports = map(self.options.get, side)
        states = self.options.get("--ctstate") or self.options.get("--state")
        return (
            self.options.get("-p", "tcp") in ("tcp", "6")
            and "lo" not in (self.options.get("-i"), self.options.get("-o"))
            and not (states and set(states.split(",")) <= SETTLED_STATES)
            and (address is None or services.overlap(address))
            and all(services.use_port(each) for each in (port, ports) if each)
        )

    def redirects_to(self, services: ProxiedServices) -> bool:
        if self.options.get("-p", "tcp") != "tcp":
            return False
        host, port = _split_endpoint(self.options.get("--to-destination") or self.options.get("--to", ""))
        port = port or self.options.get("--to-ports") or self.options.get("--dport", "")
        return (not host or services.overlap(host)) and (not port or services.use_port(port))


def require_proxy_can_work(rules: Rules) -> None:
    for family in iptables.families():
        if reason := proxy_obstacle(rules, family):
            raise InlineError(f"tcp.syn_proxy cannot work here: {reason}; syn_retry needs none of this")


def proxy_obstacle(rules: Rules, family: Family) -> str | None:
    """Why `syn_proxy` would fail for this family's servers; None if it would work, or is not wanted."""
    networks = [each for each in rules.gateway.servers if each.version == family.version]
    if rules.tcp is None or not uses_proxy(rules) or not networks:
        return None
    if tcp_services(rules, ipvs.services()):
        return "the proxy cannot hand a connection to IPVS"
    services, found = ProxiedServices(networks, rules.tcp.ports), iptables.read(family)
    hooks = {hook for network in networks for hook in _hooks_of(network)}
    reasons = [
        *obstacles(found, services, hooks),
        *obstacles(iptables.read_legacy(family), services, hooks),
        *_native_obstacles(family, found),
        *(
            ["the proxy cannot answer across a bridge"]
            if "FORWARD" in hooks and _only_bridges(family)
            else []
        ),
    ]
    return f"{family.tool}: {reasons[0]}" if reasons else None


def obstacles(ruleset: Ruleset, services: ProxiedServices, hooks: set[str]) -> Iterator[str]:
    """`hooks` holds FORWARD for servers behind this host, and INPUT for servers on it."""
    for chain, spec in ruleset.get("nat", Table()).theirs():
        line = OperatorRule(chain, spec)
        if line.target in REDIRECTS and (line.redirects_to(services) or line.may_match(services, TOWARDS)):
            yield f"the proxy needs untracked SYNs, which `{line.text}` could not translate"
    table = ruleset.get("filter", Table())
    # A network of servers that merely includes the gateway's own address needs no way in to the gateway.
    entrance = "FORWARD" if "FORWARD" in hooks else "INPUT"
    for hook, side in [*((each, TOWARDS) for each in sorted(hooks)), ("OUTPUT", TOWARDS), ("OUTPUT", BACK)]:
        lines = list(_path(table, hook, services, side))
        for line in lines:
            if line.is_stateful:
                yield f"the proxy's untracked handshake would bypass, or be stopped by, `{line.text}`"
        if hook in (entrance, "OUTPUT") and _is_closed(lines, table.policies.get(hook, "ACCEPT")):
            lost = "its own packets" if hook == "OUTPUT" else "every SYN before it reaches the proxy"
            yield f"filter {hook} would drop {lost}"


def _path(
    table: Table, chain: str, services: ProxiedServices, side: tuple[str, str, str]
) -> Iterator[OperatorRule]:
    """The rules that the packets may meet, in order. Each chain is visited once."""
    visited = set()

    def walk(name: str, is_certain: bool) -> Iterator[OperatorRule]:
        visited.add(name)
        for line in (OperatorRule(name, spec) for spec in table.specs(name)):
            if line.may_match(services, side):
                line.is_catch_all &= is_certain
                is_certain &= line.target != "RETURN"
                yield line
                if line.target in table.chains and line.target not in visited:
                    yield from walk(line.target, line.is_catch_all)

    for line in walk(chain, True):
        yield line
        if line.is_catch_all and line.target in ("ACCEPT", "DROP", "REJECT"):
            return


def _is_closed(lines: list[OperatorRule], policy: str) -> bool:
    if any(line.target == "ACCEPT" for line in lines):
        return False
    return policy != "ACCEPT" or any(
        line.is_catch_all and line.target in ("DROP", "REJECT") for line in lines
    )


def _native_obstacles(family: Family, found: Ruleset) -> Iterator[str]:
    applies = ("inet", "ip" if family.version == 4 else "ip6")
    with suppress(OSError):  # a kernel without nf_tables
        for rule in nftables.native_rules():
            was_read = rule.family != "inet" and rule.table in found and found[rule.table].readable
            is_foreign = rule.family in applies and not was_read and not rule.is_ours
            if is_foreign and NATIVE_OBSTACLES & set(rule.uses):
                where = printable(f"{rule.family} {rule.table} {rule.chain}")
                yield f"the nftables chain `{where}` uses NAT or connection state"


def _only_bridges(family: Family) -> bool:
    """Whether this host has a bridge, and does not route."""
    forwarding = Path(
        "/proc/sys/net", "ipv4/ip_forward" if family.version == 4 else "ipv6/conf/all/forwarding"
    )
    return not int(forwarding.read_text()) and bool(run("ip", "link", "show", "type", "bridge"))


def _hooks_of(network: IPNetwork) -> set[str]:
    """Connecting a UDP socket sends nothing, and shows which of this host's addresses is nearest."""
    kind = socket.AF_INET if network.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(kind, socket.SOCK_DGRAM) as probe:
        probe.connect((str(network[min(1, network.num_addresses - 1)]), 9))
        if ipaddress.ip_address(probe.getsockname()[0]) in network:
            return {"INPUT"} if network.num_addresses == 1 else {"INPUT", "FORWARD"}
    return {"FORWARD"}


def _split_endpoint(text: str) -> tuple[str, str]:
    """The two parts of `address:port`, either of which may be a range or absent."""
    if text.startswith("["):
        host, _, port = text[1:].partition("]")
        return host, port.removeprefix(":").partition("/")[0]
    if text.count(":") == 1:
        host, _, port = text.partition(":")
        return host, port.partition("/")[0]
    return text, ""
