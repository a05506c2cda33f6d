"""The doctor's checks of what Inline shares the packet path with: routing, conntrack and other firewalls."""

import ipaddress
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inline.kernel import bypass, ipvs
from inline.kernel.doctor.findings import Finding, fail, ok, warning
from inline.kernel.firewall import director, iptables, nftables, saved_rulesets
from inline.kernel.firewall.chains import ARRIVED, JUDGING, Family
from inline.kernel.firewall.conntrack import other_user, starts_tracking
from inline.kernel.firewall.plan import lay_out
from inline.kernel.firewall.save_restore import Ruleset, Table, closed_hooks, queue_of
from inline.kernel.firewall.show import in_kernel
from inline.kernel.firewall.steering import is_inline_queue
from inline.kernel.firewall.synproxy import proxy_obstacle
from inline.kernel.tools import run
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.rules.tcp import TcpRules

FORWARDING = {4: "net.ipv4.ip_forward", 6: "net.ipv6.conf.all.forwarding"}
CONNTRACK_MAX = "net.netfilter.nf_conntrack_max"
UDP_TIMEOUT = "net.netfilter.nf_conntrack_udp_timeout"
LOOKS = 2
CROWDED = 0.75
PLANNED_FLOOD_PER_SECOND = 100_000
SHORT_UDP_TIMEOUT = 10
UNTRACKS = re.compile(r"-j (?:CT --notrack|NOTRACK)")
PORTS = re.compile(r"(?<!! )--d?ports? ([\d,:]+)")

MANAGERS = {"ufw": "ufw", "DOCKER": "Docker", "KUBE-": "Kubernetes", "cali-": "Calico", "f2b-": "fail2ban"}


def forwarding(rules: Rules) -> Iterator[Finding]:
    if not rules.gateway.servers:
        yield warning(
            "no server is protected", "set gateway.servers in the rules file, or use `run --server`"
        )
        return
    links = json.loads(run("ip", "-json", "-details", "address"))
    own = [ipaddress.ip_address(each["local"]) for link in links for each in link.get("addr_info", ())]
    own += [end.address for service in ipvs.services() for end in service.direct]  # IPVS reaches these itself
    for version, name in FORWARDING.items():
        servers = [server for server in rules.gateway.servers if server.version == version]
        elsewhere = [server for server in servers if not any(address in server for address in own)]
        wider = [server for server in servers if server.num_addresses > 1 and not server.is_loopback]
        fix = f"sysctl -w {name}=1, and set it in /etc/sysctl.d"
        if not servers:
            continue
        is_routing = bool(_sysctl(name))
        if bridged := list(_bridges(links, version, is_the_way=bool(elsewhere or wider) and not is_routing)):
            yield from bridged
        if is_routing:
            yield ok(f"IPv{version} forwarding is on")
        elif bridged:
            continue
        elif elsewhere:
            yield fail(f"IPv{version} forwarding is off, and {elsewhere[0]} is not on this host", fix)
        elif wider:
            yield warning(f"IPv{version} forwarding is off, so only this host is reached in {wider[0]}", fix)
        else:
            yield ok(f"IPv{version} forwarding is off, and the servers are on this host")


def _bridges(links: list[dict[str, Any]], version: int, is_the_way: bool) -> Iterator[Finding]:
    """`is_the_way` says that nothing but a bridge could carry packets to the servers."""
    tool = "iptables" if version == 4 else "ip6tables"
    setting = f"net.bridge.bridge-nf-call-{tool}"
    is_on, ports = _sysctl(setting), Counter(link.get("master") for link in links)
    for link in links:
        name, kind = link["ifname"], link.get("linkinfo", {})
        if kind.get("info_kind") != "bridge" or ports[name] < 2:
            continue
        if is_on or (is_on is not None and kind["info_data"].get(f"nf_call_{tool}")):
            yield ok(f"the bridge {name} shows its IPv{version} packets to Inline")
        else:
            yield (fail if is_the_way else warning)(
                f"IPv{version} packets that the bridge {name} passes from port to port do not meet Inline",
                f"modprobe br_netfilter && sysctl -w {setting}=1, and set both in /etc/modules-load.d and"
                " /etc/sysctl.d; this host's own FORWARD rules will then apply to those packets too",
            )


def load_balancer(rules: Rules) -> Iterator[Finding]:
    if services := ipvs.services():
        protected = director.protected_services(rules, services)
        yield ok(f"gateway.servers covers {len(protected):,} of the {len(services):,} IPVS services")
        for gap in director.gaps(rules, services):
            yield (fail if gap.is_fault else warning)(gap.detail, gap.fix)


def arrival(rules: Rules) -> Iterator[Finding]:
    rules = director.for_director(rules, ipvs.services())
    is_counting = (installed := in_kernel()) and any(line.chain == ARRIVED for line in installed.lines)
    if is_counting and all(found := [bypass.find(rules) for _ in range(LOOKS)]):
        yield fail(
            str(found[0]),
            "mend any bridge, flowtable or rule that is named here; or look for a tc redirect, Open vSwitch,"
            " or VLANs on a bridge without net.bridge.bridge-nf-filter-vlan-tagged=1",
        )


def conntrack(rules: Rules) -> Iterator[Finding]:
    count, room = _sysctl("net.netfilter.nf_conntrack_count"), _sysctl(CONNTRACK_MAX)
    if count is None or not room:
        yield ok("conntrack is not loaded, or has no limit")
        return
    yield conntrack_room(count, room)
    for family in iptables.families():
        if not any(server.version == family.version for server in rules.gateway.servers):
            continue
        if rules.dns:
            yield _dns_tracking(rules, rules.dns, family, room)
        if rules.tcp:
            yield from _tcp_tracking(rules, rules.tcp, family)


def conntrack_room(count: int, room: int) -> Finding:
    used = f"{count:,} of {room:,} entries are in use"
    return warning(used, f"sysctl -w {CONNTRACK_MAX}={4 * room}") if count >= CROWDED * room else ok(used)


def _dns_tracking(rules: Rules, dns: DnsRules, family: Family, room: int) -> Finding:
    subject = f"IPv{family.version} DNS"
    user = other_user(family)
    if user is None:
        ours = starts_tracking(lay_out(rules, family, may_untrack=False))
        return ok(f"Inline keeps {subject} out of conntrack" if ours else f"nothing tracks {subject}")
    if _untracked_ports(family, "udp").issuperset(dns.ports):
        return ok(f"a rule in the raw table keeps {subject} out of conntrack")
    rate = room // (_sysctl(UDP_TIMEOUT) or 1)
    detail = f"{subject} is tracked, because this host has {user}; {rate:,} queries a second fill the table"
    if rate >= PLANNED_FLOOD_PER_SECOND:
        return ok(detail)
    return warning(
        detail,
        f"sysctl -w {CONNTRACK_MAX}={max(room, PLANNED_FLOOD_PER_SECOND * SHORT_UDP_TIMEOUT)}"
        f" {UDP_TIMEOUT}={SHORT_UDP_TIMEOUT}; or, if DNS needs no NAT, accept it without a state match"
        f" and untrack both directions: {family.tool} -t raw -A PREROUTING -p udp -d SERVER"
        f" --dport {min(dns.ports, default=53)} -j CT --notrack, and the same with -s and --sport",
    )


def _tcp_tracking(rules: Rules, tcp: TcpRules, family: Family) -> Iterator[Finding]:
    if ports := _untracked_ports(family, "tcp").intersection(tcp.ports):
        yield warning(
            f"{family.tool} raw untracks TCP port {min(ports)}, and so hides finished handshakes",
            "delete that rule, or take the port out of tcp.ports",
        )
    if obstacle := proxy_obstacle(rules, family):
        yield fail(f"tcp.syn_proxy cannot work here: {obstacle}", "set syn_proxy = 0, and rely on syn_retry")


def _untracked_ports(family: Family, protocol: str) -> set[int]:
    """The ports that the operator's own rules name, to keep them out of conntrack."""
    specs = (spec for _, spec in iptables.read(family).get("raw", Table()).theirs())
    untracking = (spec for spec in specs if f"-p {protocol} " in spec and UNTRACKS.search(spec))
    spans = (
        span.split(":") for spec in untracking for ports in PORTS.findall(spec) for span in ports.split(",")
    )
    return {port for span in spans for port in range(int(span[0]), int(span[-1]) + 1)}


def other_firewalls(rules: Rules) -> Iterator[Finding]:
    rulesets = {family: iptables.read(family) for family in iptables.families()}
    native = [rule for rule in nftables.native_rules() if not rule.is_ours]
    for family, ruleset in rulesets.items():
        yield from _conflicts(family, ruleset)
    if flowtable := next((rule for rule in native if "flow_offload" in rule.uses), None):
        yield warning(
            f"the flowtable in {flowtable.family} {flowtable.table} carries flows past Inline and its blocks",
            "leave the protected servers out of its `flow add` rule",
        )
    for path in saved_rulesets.found():
        yield fail(
            f"{path} was saved while Inline ran; it will not load at boot, when Inline's sets are absent",
            f"inline firewall strip {path}",
        )
    chains = {chain for ruleset in rulesets.values() for table in ruleset.values() for chain in table.chains}
    others = {name for start, name in MANAGERS.items() if any(chain.startswith(start) for chain in chains)}
    others |= {f"nftables {rule.family} {rule.table}" for rule in native if rule.table not in iptables.TABLES}
    yield ok(
        f"found {', '.join(sorted(others))}; what they drop stays dropped" if others else "found no other"
    )


def _conflicts(family: Family, ruleset: Ruleset) -> Iterator[Finding]:
    for hook in closed_hooks(ruleset):
        yield fail(
            f"the policy of {family.tool} {JUDGING} {hook} is DROP, so Inline judges nothing there",
            "move that policy and its rules to the filter table",
        )
    for name, table in ruleset.items():
        for chain, spec in table.theirs():
            where = f"{family.tool} {name} {chain}"
            if (queue := queue_of(spec)) is not None and is_inline_queue(queue):
                yield fail(f"a rule in {where} uses Inline's queue {queue}", "give it another number")
            elif name == JUDGING and ("-j ACCEPT" in spec or "-j NFQUEUE" in spec):
                yield warning(
                    f"a rule in {where} passes packets before Inline sees them", "move it to filter"
                )


def _sysctl(name: str) -> int | None:
    try:
        return int(Path("/proc/sys", *name.split(".")).read_text())
    except FileNotFoundError:
        return None
