"""What the allow and block ipsets should hold, and putting it there."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from inline.decisions.index import DecisionIndex
from inline.decisions.model import Decision, DecisionType
from inline.decisions.prefix import Prefix
from inline.decisions.static_lists import StaticLists
from inline.kernel.firewall import address_sets, ipset
from inline.kernel.firewall.iptables import families

# Allows go in first, so that an allowed address inside a blocked network is never cut off.
SETS: dict[DecisionType, address_sets.Kind] = {
    DecisionType.ALLOW: "allow",
    DecisionType.BLOCK: "block",
}


class Member(NamedTuple):
    kind: DecisionType
    address: Prefix


Expiries = dict[Member, float]  # infinite for a static member; in the past for one that must go


def members_of(decisions: Iterable[Decision]) -> set[Member]:
    return {Member(each.type, each.address) for each in decisions if each.address and each.for_packets}


def all_expiries(lists: StaticLists, decisions: Iterable[Decision]) -> Expiries:
    expiries: Expiries = {Member(kind, address): math.inf for kind in SETS for address in lists.listed[kind]}
    for decision in decisions:
        if decision.address and decision.for_packets:
            member = Member(decision.type, decision.address)
            expiries[member] = max(decision.expires, expiries.get(member, 0))
    return expiries


def expiries_of(members: Iterable[Member], index: DecisionIndex, now: float) -> Expiries:
    """Several decisions can stand behind one member, which stays until the last of them ends."""
    expiries: Expiries = {}
    for member in members:
        kind, address = member
        ends = (
            each.expires for each in index.exactly(address, now) if each.type is kind and each.for_packets
        )
        expiries[member] = math.inf if address in index.global_lists.listed[kind] else max(ends, default=0)
    return expiries


def last_expiries(expiries: Expiries) -> dict[str, float]:
    """For each set, by name, when its last member goes."""
    last: dict[tuple[DecisionType, int], float] = {}
    for (kind, address), expires in expiries.items():
        if expires > last.get((kind, address.version), 0):
            last[kind, address.version] = expires
    return {family.set(kind): last.get((kind, family.version), 0) for family in families() for kind in SETS}


def emptied(last: dict[str, float], now: float) -> set[str]:
    """The sets that are empty before their time. Blocks; raises InlineError."""
    expected = {name for name, expires in last.items() if expires > now + 1}
    return expected and expected - {name for name, size in ipset.sizes().items() if size}


def needs_refill(members: Iterable[Member]) -> bool:
    """The kernel holds a /0 as its two halves, which other decisions may name too."""
    return any(member.address.length <= 1 for member in members)


def update_if_present(changed: Iterable[Decision], index: DecisionIndex, now: float) -> bool:
    """Change the sets that a dead daemon left behind. False if there are none."""
    members = members_of(changed)
    if not members or not address_sets.add("block", []):
        return False
    if needs_refill(members):
        refill(all_expiries(index.global_lists, index), now)
    else:
        update(expiries_of(members, index, now), now)
    return True


def refill(expiries: Expiries, now: float) -> None:
    """Blocks; raises InlineError."""
    for kind, name in SETS.items():
        address_sets.replace(name, _entries(expiries, kind, now))


def update(expiries: Expiries, now: float) -> None:
    """Blocks; raises InlineError."""
    for kind, name in SETS.items():
        if entries := _entries(expiries, kind, now):
            address_sets.add(name, entries)
    for kind, name in reversed(SETS.items()):
        ended = [member for member, expires in expiries.items() if member.kind is kind and expires <= now]
        if ended:
            address_sets.remove(name, [member.address for member in ended])


def _entries(expiries: Expiries, kind: DecisionType, now: float) -> list[address_sets.Entry]:
    return [
        (member.address, expires - now)
        for member, expires in expiries.items()
        if member.kind is kind and expires > now
    ]
