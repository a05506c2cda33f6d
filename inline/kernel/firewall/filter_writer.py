"""Keeps the filters' chains in the kernel as they should be, and reads what they have dropped.

Filters change far more often than the rules do, and must not wait for the whole firewall to be checked. So
their chains have this writer of their own, and `install` leaves them as it finds them.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from inline.kernel.firewall import ipset, iptables
from inline.kernel.firewall.chains import Family
from inline.kernel.firewall.conntrack import uses_nat
from inline.kernel.firewall.filter_chains import KernelFilter, filter_chains
from inline.kernel.firewall.flood_chains import (
    AUTOMATIC,
    EMPTY,
    FILTER_PREFIX,
    LEASED,
    OPERATORS,
    TABLE,
)
from inline.kernel.firewall.fragments import FragmentFilters
from inline.kernel.firewall.save_restore import Chains, SavedRule, Table
from inline.kernel.firewall.timers import Timers
from inline.rules.values import IPNetwork

NO_FILTERS: Chains = {OPERATORS: [EMPTY], AUTOMATIC: [EMPTY]}


class Counts(NamedTuple):
    """By the id of the filter."""

    packets: Counter[str]
    size: Counter[str]


class FilterWriter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._families = [_FamilyWriter(family) for family in iptables.families()]
        self._fragments = FragmentFilters()
        self._counts = Counts(Counter(), Counter())

    def finds_chains(self) -> bool:
        """Whether the kernel has Inline's chains for filters."""
        return any(
            OPERATORS in iptables.read(each.family).get(TABLE, Table()).chains for each in self._families
        )

    def fit(self, servers: Sequence[IPNetwork]) -> None:
        """Call at first, and whenever the rules or the host's own firewall have changed."""
        with self._lock:
            for each in self._families:
                each.servers, each.has_nat = servers, uses_nat(each.family)

    def sync(self, filters: Sequence[KernelFilter]) -> bool:
        """Make these the only filters. False if some have no chains of Inline's to go into."""
        with self._lock:
            written = [each.sync(filters, self._counts) for each in self._families]
            has_nat = any(each.has_nat for each in self._families)
            counted = self._fragments.sync([each for each in filters if each.filter.match.fragments], has_nat)
            for total, more in zip(self._counts, counted, strict=True):
                total.update(more)
        return all(written)

    def wait_until_idle(self) -> None:
        with self._lock:
            return

    def take_counts(self) -> Counts:
        """What each filter has dropped, or would have, up to the last `sync` and since the last call."""
        with self._lock:
            counts, self._counts = self._counts, Counts(Counter(), Counter())
        return counts


class _FamilyWriter:
    def __init__(self, family: Family) -> None:
        self.family = family
        self.servers: Sequence[IPNetwork] = ()
        self.has_nat = False
        self._written: Chains = {}  # in our words
        self._saved: Chains = {}  # the same chains in iptables-save's
        self._counted: dict[str, SavedRule] = {}  # the last rule of each chain, when last read
        self._leases: dict[str, float] = {}
        self._timers = Timers(family)

    def sync(self, filters: Sequence[KernelFilter], counts: Counts) -> bool:
        wanted = filter_chains(filters, self.family, self.servers, has_nat=self.has_nat)
        if wanted == self._written == NO_FILTERS:
            return True
        table = self._read(counts)
        missing = [chain for chain in NO_FILTERS if chain not in table.chains]
        if any(wanted[chain] != [EMPTY] for chain in missing):
            return False
        timed = (each for each in filters if each.chain in wanted and not each.is_automatic)
        with self._timers.only({each.id: each.expires for each in timed if each.expires}, time.time()):
            self._write(table, {name: specs for name, specs in wanted.items() if name not in missing}, counts)
        self._written = wanted
        self._renew_leases([each for each in filters if each.is_automatic and each.chain in wanted])
        return True

    def _write(self, table: Table, wanted: Chains, counts: Counts) -> None:
        """A chain that is still right is left alone, so that its limit and its count go on undisturbed."""
        found = table.ours()
        chains = {chain: specs for chain, specs in found.items() if not chain.startswith(FILTER_PREFIX)}
        for chain, specs in wanted.items():
            is_right = specs == self._written.get(chain) and found.get(chain, []) == self._saved.get(chain)
            chains[chain] = found[chain] if is_right else specs
        if chains != found:
            iptables.write(self.family, {TABLE: table}, {TABLE: chains})
            self._counted = {
                name: rule for name, rule in self._counted.items() if chains.get(name) == found[name]
            }
            found = self._read(counts).ours()
        self._saved = found

    def _read(self, counts: Counts) -> Table:
        table = iptables.read(self.family, TABLE).get(TABLE, Table())
        before, prefix = self._counted, f"{FILTER_PREFIX}-"
        self._counted = {
            name: rules[-1] for name, rules in table.chains.items() if name.startswith(prefix) and rules
        }
        for name, rule in self._counted.items():
            earlier = before.get(name)
            if earlier is None or earlier.packets > rule.packets:  # it is new, or somebody has zeroed it
                earlier = SavedRule(rule.spec)
            counts.packets[name.removeprefix(prefix)] += rule.packets - earlier.packets
            counts.size[name.removeprefix(prefix)] += rule.size - earlier.size
        return table

    def _renew_leases(self, automatic: Sequence[KernelFilter]) -> None:
        leases: dict[str, float] = {}
        for each in automatic:
            if (to := each.filter.match.to) and each.expires:
                leases |= {member: max(each.expires, leases.get(member, 0)) for member in ipset.written(to)}
        ipset.restore(
            f"add {self.family.set(LEASED)} {member} timeout {max(1, math.ceil(expires - time.time()))}"
            for member, expires in leases.items()
            if expires != self._leases.get(member)
        )
        self._leases = leases
