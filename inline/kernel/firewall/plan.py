"""The chains that a rules file calls for. docs/firewall.md follows a packet through them."""

from inline.engine.guards import guards_in
from inline.kernel.firewall.chains import JUDGING, SIDES, Family, Plan, queue_chain
from inline.kernel.firewall.conntrack import starts_tracking
from inline.kernel.firewall.dns_chains import plan_dns, plan_untracking
from inline.kernel.firewall.flood_chains import plan_filters, plan_floods
from inline.kernel.firewall.steering import SAMPLING_GUARD, queue_rules
from inline.kernel.firewall.tcp_chains import plan_tcp
from inline.rules import Rules

BLOCK = "INLINE-BLOCK"
BLOCKED = "INLINE-BLOCKED"
NEIGHBOUR_DISCOVERY = (133, 134, 135, 136)


def lay_out(rules: Rules, family: Family, *, may_untrack: bool, has_nat: bool = False) -> Plan:
    plan = Plan(family)
    plan.add_list("servers", rules.gateway.servers)
    _plan_blocks(plan, rules)
    if any(server.version == family.version for server in rules.gateway.servers):
        _plan_guards(plan, rules, has_nat)
    if rules.floods or rules.filter:
        plan_filters(plan)
    if may_untrack and starts_tracking(plan):
        plan_untracking(plan, rules.dns)
    return plan


def _plan_guards(plan: Plan, rules: Rules, has_nat: bool) -> None:
    if rules.dns:
        plan_dns(plan, rules.dns, rules.gateway.nat64())
    plan_tcp(plan, rules)
    _plan_queues(plan, rules)
    if rules.floods:
        plan_floods(plan, rules, has_nat=has_nat)


def _plan_blocks(plan: Plan, rules: Rules) -> None:
    """Blocks come before conntrack and routing, so they cost little and cover local traffic too."""
    family = plan.family
    plan.add("raw", "PREROUTING", f"{family.member('block', 'src')} -j {BLOCK}")
    # However wide the block, it must not cut the gateway off from itself, its servers or its link.
    spared = [
        family.allowed("src"),
        "-i lo",
        f"{family.server('src')} -m set ! --match-set {family.set('servers')} dst",
        *(
            f"-p ipv6-icmp -m icmp6 --icmpv6-type {kind}"
            for kind in NEIGHBOUR_DISCOVERY
            if family.version == 6
        ),
    ]
    plan.add("raw", BLOCK, *(f"{match} -j RETURN" for match in spared), f"-j {BLOCKED}")
    plan.add("raw", BLOCKED, "-j RETURN" if rules.only_reports(rules.decisions) else "-j DROP")


def _plan_queues(plan: Plan, rules: Rules) -> None:
    for guard in guards_in(rules):
        for client in () if guard == SAMPLING_GUARD else SIDES:
            plan.add(JUDGING, queue_chain(guard, client), *queue_rules(rules, plan.family, guard, client))
