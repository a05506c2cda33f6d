"""The rules that drop blocked sources."""

from collections.abc import Iterable, Iterator

from inline.engine.control_traffic import CONTROL_TRAFFIC, ON_LINK_HOP_LIMIT, Control
from inline.engine.hosts import Hosts, blocks_only_report
from inline.kernel.firewall.chains import Family, Plan, port_matches
from inline.rules import Rules

BLOCK = "INLINE-BLOCK"
BLOCKED = "INLINE-BLOCKED"
OTHER_MODE = "blockhosts"  # the set of the hosts whose `report_only` is not that of `[decisions]`

ICMP = {4: "-p icmp -m icmp", 6: "-p ipv6-icmp -m icmp6"}
ICMP_TYPE = {4: "--icmp-type", 6: "--icmpv6-type"}
TOO_BIG = {4: "3/4", 6: "2"}
MULTICAST = {4: "224.0.0.0/4", 6: "ff00::/8"}


def plan_blocks(plan: Plan, rules: Rules, ssh_ports: Iterable[int]) -> None:
    """Blocks come before conntrack and routing, so they cost little and cover local traffic too."""
    family = plan.family
    control = [match for each in CONTROL_TRAFFIC[family.version] for match in matches_for(each, family)]
    udp = [match for match in control if match.startswith("-p udp")]
    _plan_block(plan, rules, "raw", "")
    # Most of a flood is settled by the first few of these.
    plan.add("raw", BLOCK, *(f"{match} -j RETURN" for match in udp))
    plan.add("raw", BLOCK, f"-p udp -g {BLOCKED}")
    # An operator's open session goes on. With its SYN dropped, a blocked source can begin no other.
    for ports in port_matches("dports", ssh_ports):
        plan.add(
            "raw", BLOCK, f"-p tcp --tcp-flags SYN,ACK ACK {ports} -m addrtype --dst-type LOCAL -j RETURN"
        )
    plan.add("raw", BLOCK, f"-p tcp -g {BLOCKED}")
    plan.add("raw", BLOCK, *(f"{match} -j RETURN" for match in control if match not in udp), f"-j {BLOCKED}")


def plan_forged_errors(plan: Plan, rules: Rules) -> None:
    """Where conntrack runs anyway, it can tell a blocked source's forged errors from real ones.

    "Too big" always passes, because it may be about a DNS response that is not tracked.
    """
    version = plan.family.version
    error = f"{ICMP[version]} ! {ICMP_TYPE[version]} {TOO_BIG[version]}"
    _plan_block(plan, rules, "mangle", f"{error} -m conntrack --ctstate INVALID ")
    plan.add("mangle", BLOCK, f"-j {BLOCKED}")


def _plan_block(plan: Plan, rules: Rules, table: str, match: str) -> None:
    family = plan.family
    plan.add(table, "PREROUTING", f"{match}{family.member('block', 'src')} -j {BLOCK}")
    # However wide the block, it must not cut the gateway off from itself or its servers.
    outbound = f"{family.server('src')} -m set ! --match-set {family.set('servers')} dst"
    plan.add(table, BLOCK, *(f"{spared} -j RETURN" for spared in (family.allowed("src"), "-i lo", outbound)))
    only_reports = blocks_only_report(Hosts(rules))
    usual, other = ("-j RETURN", "-j DROP") if only_reports.default else ("-j DROP", "-j RETURN")
    if hosts := only_reports.exceptions():
        plan.add_list(OTHER_MODE, hosts)
        plan.add(table, BLOCKED, f"{family.member(OTHER_MODE, 'dst')} {other}")
    plan.add(table, BLOCKED, usual)


def matches_for(control: Control, family: Family) -> Iterator[str]:
    version = family.version
    to = f"-d {MULTICAST[version]} " if control.scope == "multicast" else ""
    on_link = f" -m hl --hl-eq {ON_LINK_HOP_LIMIT}" if control.scope == "on_link" else ""
    if control.ports:
        yield "-p udp -m udp --sport {0}:{1} --dport {0}:{1}".format(*control.ports)
    elif control.icmp_types:
        yield from (
            f"{to}{ICMP[version]} {ICMP_TYPE[version]} {kind}{on_link}" for kind in control.icmp_types
        )
    else:
        yield f"{to}-p {control.protocol}"
