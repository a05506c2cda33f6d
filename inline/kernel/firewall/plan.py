"""The chains that a rules file calls for. docs/firewall.md follows a packet through them."""

from collections.abc import Iterable, Iterator

from inline.engine.guards import guards_in
from inline.kernel.firewall.block_chains import plan_blocks, plan_forged_errors
from inline.kernel.firewall.chains import ARRIVED, JUDGING, SIDES, Family, Plan, port_matches, queue_chain
from inline.kernel.firewall.conntrack import starts_tracking
from inline.kernel.firewall.director import plan_director
from inline.kernel.firewall.dns_chains import plan_dns, plan_untracking
from inline.kernel.firewall.flood_chains import plan_filters, plan_floods
from inline.kernel.firewall.pause import plan_pause
from inline.kernel.firewall.steering import SAMPLING_GUARD, queue_rules
from inline.kernel.firewall.tcp_chains import HANDSHAKE_SEEN, UNFLAGGED, plan_tcp, spared_by_filters
from inline.kernel.ipvs import Services
from inline.kernel.sshd import USUAL_PORT
from inline.rules import Rules

FEW_NETWORKS = 8  # so many are compared sooner than a set is asked


def lay_out(
    rules: Rules,
    family: Family,
    *,
    may_untrack: bool,
    has_nat: bool = False,
    balanced: Services = frozenset(),
    ssh_ports: Iterable[int] = (USUAL_PORT,),
) -> Plan:
    plan = Plan(family)
    plan.add_list("servers", rules.gateway.servers)
    plan_blocks(plan, rules, ssh_ports)
    has_servers = any(server.version == family.version for server in rules.gateway.servers)
    if has_servers:
        _plan_guards(plan, rules, has_nat)
    if rules.floods or rules.filter:
        plan_filters(plan)
    if starts_tracking(plan):
        plan_forged_errors(plan, rules)
        if may_untrack:
            plan_untracking(plan, rules.dns)
            plan_pause(plan, rules)
    plan_director(plan, rules, balanced)
    if has_servers:
        _plan_counting(plan, rules)
    return plan


def _plan_counting(plan: Plan, rules: Rules) -> None:
    """In the last table, where a flood that is dropped costs nothing, but ahead of any other rule there.

    What no rule there could want leaves at once.
    """
    ahead, family = Plan(plan.family), plan.family
    for match in _unwanted(rules) if starts_tracking(plan) else ():
        ahead.add(JUDGING, "INPUT", f"! -i lo {match} -j RETURN")
        ahead.add(JUDGING, "FORWARD", f"{match} -g {ARRIVED}")
    for hook in ("FORWARD", "OUTPUT"):
        ahead.add(JUDGING, hook, f"-j {ARRIVED}")
    servers = [f"-d {each}" for each in rules.gateway.servers if each.version == family.version]
    matches = servers if len(servers) <= FEW_NETWORKS else [family.server("dst")]
    ahead.add(JUDGING, ARRIVED, *(f"{match} -j RETURN" for match in matches))
    plan.rules[:0] = ahead.rules


def _unwanted(rules: Rules) -> Iterator[str]:
    """Matches for the bulk of an ordinary day."""
    not_dns = port_matches("ports", rules.dns.ports if rules.dns else (), negated=True)
    yield " ".join(("-p udp", *not_dns, "-m conntrack --ctstate ESTABLISHED"))
    if rules.tcp and rules.tcp.ports:
        yield f"{UNFLAGGED} {HANDSHAKE_SEEN}"


def _plan_guards(plan: Plan, rules: Rules, has_nat: bool) -> None:
    if rules.dns:
        plan_dns(plan, rules, rules.dns)
    plan_tcp(plan, rules)
    _plan_queues(plan, rules)
    if rules.floods:
        plan_floods(plan, rules, has_nat=has_nat, spared=spared_by_filters(plan, rules))


def _plan_queues(plan: Plan, rules: Rules) -> None:
    for guard in guards_in(rules):
        for client in () if guard == SAMPLING_GUARD else SIDES:
            plan.add(JUDGING, queue_chain(guard, client), *queue_rules(rules, plan.family, guard, client))
