"""The allow and block lists in the kernel."""

import math
from collections.abc import Iterable
from typing import Literal

from inline.errors import InlineError
from inline.kernel.firewall import ipset
from inline.kernel.firewall.chains import Family, IpSet
from inline.kernel.firewall.iptables import families

Kind = Literal["allow", "block"]
Entry = tuple[ipset.SetNetwork, float | None]  # and its seconds left; None is for ever
SetId = tuple[Kind, int]  # and the IP version

KINDS: tuple[Kind, ...] = ("allow", "block")
MAX_ENTRIES = 1 << 21  # of each kind and family
# The kernel's limit, 24.8 days. A longer entry is cut to this, so its owner must renew it in time.
MAX_TIMEOUT = 2_147_483
FOR_EVER = math.inf


def list_set(kind: Kind, family: Family) -> IpSet:
    return IpSet(family.set(kind), f"hash:net family {family.ipset_name} maxelem {MAX_ENTRIES} timeout 0")


def name_of(set_id: SetId) -> str:
    kind, version = set_id
    return next(family.set(kind) for family in families() if family.version == version)


def empty() -> set[SetId]:
    """The sets that hold nothing, or are gone."""
    return {(kind, each.version) for kind in KINDS for each in families() if ipset.is_empty(each.set(kind))}


def holds_nothing(kind: Kind) -> bool:
    return {(kind, family.version) for family in families()} <= empty()


def replace(kind: Kind, entries: Iterable[Entry]) -> None:
    """Make these the whole list, in one step for each family. Creates the sets if need be."""
    members = _members(entries)
    for family in families():
        if len(members[family.version]) > MAX_ENTRIES:
            raise InlineError(
                f"the kernel's {kind} list holds {MAX_ENTRIES:,} IPv{family.version} entries at most"
            )
    for family in families():
        ipset.refill(list_set(kind, family), members[family.version])


def add(kind: Kind, entries: Iterable[Entry]) -> bool:
    """Add entries, or give them new timeouts. False if Inline has no sets in this kernel."""
    return _change("add", kind, _members(entries))


def remove(kind: Kind, networks: Iterable[ipset.SetNetwork]) -> bool:
    """False if Inline has no sets in this kernel. A /0 and its two halves share their entries."""
    members: dict[int, list[str]] = {4: [], 6: []}
    for network in networks:
        members[network.version] += ipset.written(network)
    return _change("del", kind, members)


def _change(verb: str, kind: Kind, members: dict[int, list[str]]) -> bool:
    present = ipset.existing()
    names = {family.version: family.set(kind) for family in families() if family.set(kind) in present}
    ipset.restore(f"{verb} {name} {member}" for version, name in names.items() for member in members[version])
    return bool(names)


def _members(entries: Iterable[Entry]) -> dict[int, list[str]]:
    """Each family's members with their timeouts. Of two entries for one network, the longer wins."""
    longest: dict[int, dict[str, float]] = {4: {}, 6: {}}
    for network, seconds in entries:
        left, known = FOR_EVER if seconds is None else seconds, longest[network.version]
        for member in ipset.written(network):
            # This also leaves out what has expired, for which a timeout of 0 would mean for ever.
            if left > known.get(member, 0):
                known[member] = left
    return {
        version: [f"{member} timeout {timeout_of(left)}" for member, left in known.items()]
        for version, known in longest.items()
    }


def timeout_of(seconds: float) -> int:
    return 0 if seconds == FOR_EVER else min(math.ceil(seconds), MAX_TIMEOUT)
