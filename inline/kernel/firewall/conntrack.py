"""Whether anything on this host, apart from Inline, relies on conntrack, or on reassembly."""

import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from inline.kernel import ipvs
from inline.kernel.firewall import iptables, nftables
from inline.kernel.firewall.chains import Family, Plan
from inline.kernel.firewall.fragment_chains import Reassembly

DNAT = {"DNAT", "REDIRECT", "NETMAP", "nat", "redir"}  # nftables has one name for both kinds
NAT = {*DNAT, "SNAT", "MASQUERADE", "masq"}
STATEFUL = {
    *("conntrack", "state", "connbytes", "connlabel", "connlimit", "connmark", "helper", "cluster", "ipvs"),
    *("CT", "CONNMARK", "CONNSECMARK", "SYNPROXY", "ct", "flow_offload", "synproxy"),
}
REASSEMBLING = {*NAT, *STATEFUL, "socket", "TPROXY", "tproxy"}
UNTRACKING = {"CT", "NOTRACK", "notrack"}
QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
EXTENSION = re.compile(r"(?:^| )-[mj] (?!CT --notrack|ipvs --ipvs -[jg] )(\w+)")


class Outlook(NamedTuple):
    has_nat: bool
    has_dnat: bool
    follows_every_flow: bool  # conntrack is sure to, and expects none that a helper has seen coming


def extensions(spec: str) -> set[str]:
    """The matches and the target that a rule uses."""
    bare = QUOTED.sub("", spec)
    return {*EXTENSION.findall(bare), *(["NOTRACK"] if "-j CT --notrack" in bare else [])}


def starts_tracking(plan: Plan) -> bool:
    """One rule that asks about connections makes the kernel track every flow of its family."""
    return any(extensions(rule.spec) & STATEFUL for rule in plan.rules)


def other_user(family: Family) -> str | None:
    """Names a rule that untracked DNS would break, or None if there is none."""
    return next((f"{kind} in {where}" for where, uses in _other_rules(family) if (kind := _kind(uses))), None)


def uses_nat(family: Family) -> bool:
    return any(uses & NAT for _, uses in _other_rules(family))


def outlook() -> Outlook:
    uses = {name for family in iptables.families() for _, each in _other_rules(family) for name in each}
    return Outlook(bool(uses & NAT), bool(uses & DNAT), not uses & UNTRACKING and not ipvs.services())


def reassembly_of(plan: Plan) -> Reassembly:
    ours = {name for rule in plan.rules for name in extensions(rule.spec)}
    theirs = {name for _, uses in _other_rules(plan.family) for name in uses}
    return Reassembly(bool(ours & REASSEMBLING), bool(theirs & REASSEMBLING), bool(theirs & NAT))


def _other_rules(family: Family) -> Iterator[tuple[str, Set[str]]]:
    """Where each rule that is not Inline's stands, and what it uses."""
    applies = ("inet", "bridge", nftables.FAMILY_OF[family.version])
    try:
        for rule in nftables.native_rules():
            if rule.family in applies and not rule.is_ours:
                yield f"{rule.family} {rule.table} {rule.chain}", rule.uses
    except OSError as error:
        yield f"nftables, for all that can be read of it ({error.strerror})", STATEFUL
    for name, table in iptables.read_legacy(family).items():
        for chain, spec in table.theirs():
            yield f"{family.tool}-legacy {name} {chain}", extensions(spec)


def _kind(uses: Set[str]) -> str | None:
    return "NAT" if uses & NAT else "a stateful rule" if uses & STATEFUL else None
