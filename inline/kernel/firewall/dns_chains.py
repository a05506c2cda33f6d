"""Which UDP packets go to the DNS workers, and which the kernel settles alone."""

from typing import NamedTuple

from inline.engine.dns.policy import WATCHED_SIZE, differing_hosts, traffic_needed
from inline.engine.hosts import Hosts
from inline.engine.leases import MAX_HELD, Action
from inline.kernel.drop_log import LOG_DROP
from inline.kernel.firewall.chains import (
    CHAIN_PREFIX,
    JUDGING,
    MAX_LISTED,
    Plan,
    Ports,
    Side,
    port_matches,
    queue_chain,
)
from inline.kernel.firewall.set_writer import STEMS
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.wire.slip import JUDGED_HOP_LIMIT

DNS = "INLINE-DNS"
EXEMPT = "dns-exempt"
DIFFERING = "dns-hosts"
REASSEMBLE = "INLINE-REASSEMBLE"

# The code and length of an EDNS option that holds a client cookie and an RFC 9018 server cookie.
COOKIE = '-m string --hex-string "|000a0018|" --algo bm'
# Responses share the queue, and would pass unjudged if queries filled it. The excess goes on to the server.
MOST_QUEUED = (
    "-m hashlimit --hashlimit-upto 100000/second --hashlimit-burst 4000 --hashlimit-htable-size 1"
    " --hashlimit-name inline-dns"
)


class DnsRoute(NamedTuple):
    """One way that a DNS packet can be going."""

    chain: str
    server: Side
    client: Side
    dns_port: Ports


RESPONSE = DnsRoute("INLINE-DNS-RESPONSE", "src", "dst", "sports")
QUERY = DnsRoute("INLINE-DNS-QUERY", "dst", "src", "dports")
# A protected host's own lookups, where the remote server stands in the client's place.
UPSTREAM_QUERY = DnsRoute("INLINE-DNS-UPSTREAM-TO", "src", "dst", "dports")
UPSTREAM_ANSWER = DnsRoute("INLINE-DNS-UPSTREAM-FROM", "dst", "src", "sports")


def plan_dns(plan: Plan, rules: Rules, dns: DnsRules) -> None:
    """The exemptions and offloads are for the usual hosts. The workers judge for those that differ."""
    variants = [each.dns or dns for each in rules.variants("dns")]
    anywhere, offloads = traffic_needed(variants), any(each.offload for each in variants)
    needed = anywhere._replace(all_queries=traffic_needed([dns]).all_queries)
    if dns.exempt:
        plan.add_list(EXEMPT, rules.gateway.nat64().with_translations(dns.exempt))
    if len(variants) > 1:
        plan.add_list(DIFFERING, differing_hosts(Hosts(rules)).exceptions())
    # Loading the socket match makes the kernel reassemble, without conntrack. No packet need meet it.
    plan.add("raw", REASSEMBLE, "-m socket")
    plan.judge(f"-p udp -j {DNS}")
    upstream = (UPSTREAM_QUERY, UPSTREAM_ANSWER) if needed.inbound_responses else ()
    for route in (RESPONSE, QUERY, *upstream):
        # By goto, so that a packet between two DNS ports takes one route, and an allow is final.
        for ports in port_matches(route.dns_port, dns.ports):
            plan.add(JUDGING, DNS, f"-p udp {ports} {plan.family.server(route.server)} -g {route.chain}")
        plan.add(JUDGING, route.chain, f"{plan.family.allowed(route.client)} -j RETURN")
        queue = f"-j {queue_chain('dns', route.client)}"
        usual = f" -m set ! --match-set {plan.family.set(DIFFERING)} {route.server}" * (len(variants) > 1)
        if dns.exempt:
            exempt = plan.family.member(EXEMPT, route.client) + usual
            if route is RESPONSE:  # so that a reflection at them is named
                plan.add(JUDGING, route.chain, f"{exempt} -m length --length {WATCHED_SIZE}:65535 {queue}")
            plan.add(JUDGING, route.chain, f"{exempt} -j RETURN")
        if route is RESPONSE:
            hop_limit = "-m ttl --ttl-eq" if plan.family.version == 4 else "-m hl --hl-eq"
            plan.add(JUDGING, route.chain, f"{hop_limit} {JUDGED_HOP_LIMIT} -j RETURN")
        if dns.offload and route not in upstream:
            _plan_offload(plan, dns, route, usual)
        if route is QUERY and anywhere.all_queries and not needed.all_queries:
            plan.add(JUDGING, route.chain, f"{plan.family.member(DIFFERING, route.server)} {queue}")
        if offloads and route is QUERY and not needed.all_queries:
            _plan_leased_queries(plan)
        if route is not QUERY or needed.all_queries:
            plan.add(JUDGING, route.chain, queue)
        elif needed.cookie_queries:
            plan.add(JUDGING, route.chain, f"{COOKIE} {queue}")
        if route is QUERY and upstream and not needed.all_queries:
            # It may be the answer to a lookup that a protected host made from its own DNS port.
            plan.add(
                JUDGING, route.chain, *(f"-p udp {m} {queue}" for m in port_matches("sports", dns.ports))
            )


def plan_untracking(plan: Plan, dns: DnsRules | None) -> None:
    """Keep the servers' DNS out of conntrack, which a flood from random ports would fill.

    Their own lookups stay tracked, because only conntrack tells the answers from a reflection.
    """
    for route in (QUERY, RESPONSE):
        for ports in port_matches(route.dns_port, (dns or DnsRules()).ports):
            for hook in ("PREROUTING", "OUTPUT"):
                plan.add("raw", hook, f"-p udp {ports} {plan.family.server(route.server)} -j CT --notrack")


def _plan_offload(plan: Plan, dns: DnsRules, route: DnsRoute, usual: str) -> None:
    """Drop for the prefixes that the engines have handed over. Their sets count only what is dropped."""
    stem = STEMS[Action.DROP_QUERIES if route is QUERY else Action.DROP_RESPONSES]
    chain = CHAIN_PREFIX + stem.upper()
    member = plan.family.member(stem, route.client)
    plan.add_set(stem, "hash:net", f"maxelem {MAX_HELD} timeout 0 counters")
    plan.add(JUDGING, route.chain, f"{member} ! --update-counters{usual} -j {chain}")
    # Only the engine can tell a query from a response between two DNS ports, or a good cookie from a bad.
    far_port: Ports = "dports" if route.dns_port == "sports" else "sports"
    unsure = [f"-p udp {ports}" for ports in port_matches(far_port, dns.ports)]
    unsure += [COOKIE] if dns.exempt_cookies else []
    unsure += [plan.family.server(route.client)] if route is RESPONSE else []  # which meets no total
    plan.add(JUDGING, chain, *(f"{match} -j RETURN" for match in unsure), LOG_DROP, f"{member} -j DROP")


def _plan_leased_queries(plan: Plan) -> None:
    """Queue the queries of the prefixes that the engines ask for."""
    stem = STEMS[Action.QUEUE_QUERIES]
    plan.add_set(stem, "hash:net", f"maxelem {MAX_LISTED} timeout 0")
    member, queue = plan.family.member(stem, QUERY.client), queue_chain("dns", QUERY.client)
    plan.add(JUDGING, QUERY.chain, f"{member} {MOST_QUEUED} -j {queue}")
