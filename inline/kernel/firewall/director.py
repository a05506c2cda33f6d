"""How Inline fits an IPVS director, and what it cannot do there.

IPVS takes a request out of INPUT and sends it on through OUTPUT, and in NAT mode it rewrites the reply in
FORWARD. The legacy back end's `security` table comes before both steps, and nf_tables' comes after, so in
neither do the two directions bear the same address. A balanced service is therefore judged somewhere else:
its requests at the end of `mangle` INPUT, and its replies at the end of `mangle` POSTROUTING. There every
packet bears the virtual address, and a request that is dropped has not yet cost IPVS an entry.

IPVS also keeps its flows out of conntrack, so nothing here may ask conntrack about a request.
"""

import ipaddress
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from inline.engine.address_set import AddressSet
from inline.kernel.firewall import tcp_chains
from inline.kernel.firewall.chains import (
    CHAIN_PREFIX,
    JUDGING,
    MAX_LISTED,
    SIDES,
    Plan,
    Side,
    last_in,
    port_matches,
    queue_chain,
)
from inline.kernel.firewall.dns_chains import DNS
from inline.kernel.firewall.flood_chains import OPERATORS, TABLE
from inline.kernel.firewall.save_restore import planned
from inline.kernel.ipvs import End, Services, VirtualService
from inline.rules import Rules
from inline.wire.address import address_of

REQUESTS = "INLINE-IPVS-IN"
REPLIES = "INLINE-IPVS-OUT"
TCP_REQUESTS = "INLINE-IPVS-TCP"
ENDS = "balanced"
HOSTS = "balanced-hosts"  # of the services that take any port
HANDLED = "-m ipvs --ipvs"  # IPVS has sent the packet on, or has rewritten it
TARGET = re.compile(rf"-[jg] ({CHAIN_PREFIX}\S+)$")
MOST_NAMED = 3

Matches = dict[Side, list[str]]  # what finds a balanced service's packets, by the side that it is on


class Gap(NamedTuple):
    """A defence that the rules ask for, and that some services do not get."""

    detail: str
    fix: str
    is_fault: bool = False  # a change to the rules would close it

    def __str__(self) -> str:
        return f"{self.detail}; {self.fix}"


def for_director(rules: Rules, services: Services) -> Rules:
    """The rules as a director needs them: a virtual address is protected if one of its real servers is."""
    protected = protected_services(rules, services)
    servers = AddressSet(rules.gateway.servers)
    added = {each.virtual.address for each in protected if each.virtual and not _holds(servers, each.virtual)}
    if added:
        networks = map(ipaddress.ip_network, sorted(added, key=str))
        rules = rules.with_servers((*rules.gateway.servers, *networks))
    if rules.tcp and rules.tcp.symmetric and any(each.direct for each in tcp_services(rules, services)):
        rules = rules.but(tcp=rules.tcp.but(symmetric=False))  # or no handshake would ever seem to finish
    return rules


def protected_services(rules: Rules, services: Services) -> list[VirtualService]:
    """A mark may stand for any address."""
    servers = AddressSet(rules.gateway.servers)
    return [each for each in services if each.mark or any(_holds(servers, end) for end in each.ends())]


def tcp_services(rules: Rules, services: Services) -> list[VirtualService]:
    return _serving(protected_services(rules, services), "tcp", rules.tcp.ports) if rules.tcp else []


def plan_director(plan: Plan, rules: Rules, services: Services) -> None:
    """Call this last: it puts rules ahead of the guards' own, and copies their chains."""
    matches = _matches(plan, services)
    if not matches["dst"]:
        return
    ahead, tables = Plan(plan.family), planned(plan)
    if OPERATORS in tables.get(TABLE, {}):
        _pass_flood_guard(ahead, rules, matches)
    if CHAIN_PREFIX + "INPUT" in tables.get(JUDGING, {}) and (rules.dns or (rules.tcp and rules.tcp.ports)):
        ahead.judge(*(f"{match} -j RETURN" for match in (HANDLED, *matches["src"])))
        ahead.add(JUDGING, "INPUT", *(f"{match} -j RETURN" for match in matches["dst"]))
        _plan_judging(plan, rules, matches)
        _copy_chains(plan)
    if tcp_chains.ANSWERS in tables.get(TABLE, {}):
        # Conntrack calls every reset invalid, and not only a challenge's answer. No mark is set this early.
        local = ("-m addrtype --dst-type LOCAL" if "--mark" in match else match for match in matches["dst"])
        ahead.add(TABLE, "PREROUTING", *(f"-p tcp {match} -j RETURN" for match in dict.fromkeys(local)))
    plan.rules[:0] = ahead.rules


def gaps(rules: Rules, services: Services) -> Iterator[Gap]:
    protected = protected_services(rules, services)
    if rules.dns:
        dns = _serving(protected, "udp", rules.dns.ports)
        yield from _unlisted_ports(dns, "dns.ports", rules.dns.ports)
        if not rules.dns.requests_per_second and (direct := [each for each in dns if each.direct]):
            yield Gap(
                f"the responses of {_named(direct)} do not cross this director, so they cannot be limited",
                "set dns.requests_per_second, which limits the queries",
                is_fault=True,
            )
    if rules.tcp:
        tcp = tcp_services(rules, services)
        yield from _unlisted_ports(tcp, "tcp.ports", rules.tcp.ports)
        if direct := [each for each in tcp if each.direct]:
            yield Gap(
                f"the replies of {_named(direct)} do not cross this director, so no handshake is proven",
                "keep SYN cookies on in the real servers, against a flood that follows each SYN with an ACK",
            )
    if protected and (rules.floods or (rules.tcp and rules.tcp.drop_strays)):
        yield Gap(
            f"conntrack cannot see the flows of {_named(protected)}, so strays and UDP floods pass there",
            "`inline filters add` works on the virtual address, and the other ports are guarded as usual",
        )
    if marked := [each for each in protected if each.mark]:
        yield Gap(f"the addresses of {_named(marked)} are not known", "list them in gateway.servers")


def _matches(plan: Plan, services: Services) -> Matches:
    family = plan.family
    ours = [each for each in services if any(end.address.version == family.version for end in each.ends())]
    ends = {
        (end, protocol)
        for service in ours
        for end in service.on_the_wire()
        for protocol in service.protocols
        if end.address.version == family.version
    }
    matches: Matches = {side: [] for side in SIDES}
    if members := sorted(f"{end.address},{protocol}:{end.port}" for end, protocol in ends if end.port):
        plan.add_set(ENDS, "hash:ip,port", f"maxelem {MAX_LISTED}")
        plan.listed[plan.sets[-1]] = members
        for side in SIDES:
            matches[side].append(family.member(ENDS, f"{side},{side}"))
    if hosts := {ipaddress.ip_network(end.address) for end, _ in ends if not end.port}:
        plan.add_list(HOSTS, sorted(hosts, key=str))
        for side in SIDES:
            matches[side].append(family.member(HOSTS, side))
    matches["dst"] += [f"-m mark --mark {mark}" for mark in sorted({each.mark for each in ours if each.mark})]
    return matches


def _pass_flood_guard(ahead: Plan, rules: Rules, matches: Matches) -> None:
    """Every packet would look unsolicited, and only a SYN is sure to be."""
    if rules.floods:
        not_syn = ("! -p tcp", tcp_chains.NOT_SYN)
        requests = [f"{kind} {match}" for match in matches["dst"] for kind in not_syn]
        ahead.add(TABLE, "INPUT", *(f"{match} -g {OPERATORS}" for match in (*requests, *matches["src"])))
        ahead.add(TABLE, "FORWARD", *(f"{match} -g {OPERATORS}" for match in matches["src"]))
    # A request that has met a filter's limit in INPUT must not be charged again.
    ahead.add(TABLE, "OUTPUT", f"{HANDLED} -j RETURN")


def _plan_judging(plan: Plan, rules: Rules, matches: Matches) -> None:
    plan.add(TABLE, last_in("INPUT"), *(f"! -i lo {match} -g {REQUESTS}" for match in matches["dst"]))
    plan.add(
        TABLE,
        last_in("POSTROUTING"),
        *(f"{match} -j RETURN" for match in ("-o lo", *matches["dst"])),
        *(f"{match} -g {REPLIES}" for match in (HANDLED, *matches["src"])),
    )
    if rules.dns:
        for chain in (REQUESTS, REPLIES):
            plan.add(TABLE, chain, f"-p udp -j {DNS}")
    if rules.tcp and rules.tcp.ports:
        family, ports = plan.family, rules.tcp.ports
        for match in port_matches("dports", ports):
            plan.add(TABLE, REQUESTS, f"-p tcp {match} {family.server('dst')} -j {TCP_REQUESTS}")
        for match in port_matches("sports", ports):
            plan.add(TABLE, REPLIES, f"-p tcp {match} {family.server('src')} -j {tcp_chains.FROM_SERVER}")
        # The set stands in for conntrack: the first ACK after a SYN is the one that finishes the handshake.
        seen = f"{family.set(tcp_chains.SEEN)} src,src,dst"
        plan.add(
            TABLE,
            TCP_REQUESTS,
            f"{family.allowed('src')} -j RETURN",
            f"{tcp_chains.SYN} -g {tcp_chains.OPENING}",
            f"{tcp_chains.FLAGGED} -j {queue_chain('tcp', 'src')}",
            f"{tcp_chains.PLAIN_ACK} -m set ! --match-set {seen} -j {tcp_chains.INVALID}",
        )


def _copy_chains(plan: Plan) -> None:
    """A rule can lead only to a chain of its own table."""
    judging = planned(plan)[JUDGING]
    while True:
        ours = planned(plan)[TABLE]
        targets = {found[1] for specs in ours.values() for spec in specs if (found := TARGET.search(spec))}
        if not (missing := sorted(targets & judging.keys() - ours.keys())):
            return
        for chain in missing:
            plan.add(TABLE, chain, *judging[chain])


def _unlisted_ports(services: list[VirtualService], key: str, ports: Collection[int]) -> Iterator[Gap]:
    virtual = {each.virtual.port for each in services if each.virtual}
    for port in sorted(virtual - {0, *ports}):
        yield Gap(
            f"clients call IPVS on port {port}, and Inline meets them before that is translated",
            f"add {port} to {key}",
            is_fault=True,
        )


def _serving(services: list[VirtualService], protocol: str, ports: Collection[int]) -> list[VirtualService]:
    wanted = {0, *ports}
    return [
        each for each in services if protocol in each.protocols and {end.port for end in each.ends()} & wanted
    ]


def _holds(servers: AddressSet, end: End) -> bool:
    return servers.holds(address_of(end.address.packed), end.address.version)


def _named(services: list[VirtualService]) -> str:
    names = sorted(map(str, services))
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return f"the IPVS service{'s' * (len(names) > 1)} {', '.join(names[:MOST_NAMED])}{more}"
