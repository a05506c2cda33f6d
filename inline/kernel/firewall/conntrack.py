"""Whether anything on this host, apart from Inline, relies on conntrack."""

import re
from collections.abc import Iterator

from inline.kernel.firewall import iptables, nftables
from inline.kernel.firewall.chains import CHAIN_PREFIX, Family, Plan

NAT = {"DNAT", "SNAT", "MASQUERADE", "REDIRECT", "NETMAP", "nat", "masq", "redir"}
STATEFUL = {
    *("conntrack", "state", "connbytes", "connlabel", "connlimit", "connmark", "helper", "cluster", "ipvs"),
    *("CT", "CONNMARK", "CONNSECMARK", "SYNPROXY", "ct", "flow_offload", "synproxy"),
}
QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
EXTENSION = re.compile(r"(?:^| )-[mj] (?!CT --notrack)(\w+)")


def extensions(spec: str) -> set[str]:
    """The matches and the target that a rule uses."""
    return set(EXTENSION.findall(QUOTED.sub("", spec)))


def starts_tracking(plan: Plan) -> bool:
    """One rule that asks about connections makes the kernel track every flow of its family."""
    return any(extensions(rule.spec) & STATEFUL for rule in plan.rules)


def other_user(family: Family) -> str | None:
    """Names a rule that untracked DNS would break, or None if there is none."""
    return next(_other_users(family), None)


def uses_nat(family: Family) -> bool:
    return any(user.startswith("NAT") for user in _other_users(family))


def _other_users(family: Family) -> Iterator[str]:
    applies = ("inet", "bridge", "ip" if family.version == 4 else "ip6")
    try:
        for rule in nftables.native_rules():
            ours = rule.chain.startswith(CHAIN_PREFIX)
            if rule.family in applies and not ours and (kind := _kind(set(rule.uses))):
                yield f"{kind} in {rule.family} {rule.table} {rule.chain}"
    except OSError as error:
        yield f"rules that could not be read ({error.strerror})"
    for name, table in iptables.read_legacy(family).items():
        for chain, spec in table.theirs():
            if kind := _kind(extensions(spec)):
                yield f"{kind} in {family.tool}-legacy {name} {chain}"


def _kind(uses: set[str]) -> str | None:
    return "NAT" if uses & NAT else "a stateful rule" if uses & STATEFUL else None
