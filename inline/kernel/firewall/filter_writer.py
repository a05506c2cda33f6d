"""Enforces filters: keeps their chains in the kernel as they should be, and reads what they have dropped.

Filters change far more often than the rules do, and must not wait for the whole firewall to be checked. So
their chains have this writer of their own, and `install` leaves them as it finds them.
"""

import math
import time
from collections.abc import Iterator, Sequence

from inline.engine.floods.filter import Filter
from inline.engine.leases import Action, Lease
from inline.kernel.enforcer import Dropped, Growth, Held
from inline.kernel.firewall import ipset, iptables
from inline.kernel.firewall.chains import Family
from inline.kernel.firewall.conntrack import uses_nat
from inline.kernel.firewall.filter_chains import chain_of, filter_chains
from inline.kernel.firewall.flood_chains import (
    ANSWERED,
    AUTOMATIC,
    EMPTY,
    FILTER_PREFIX,
    HEAVY,
    LEASED,
    OPERATORS,
    RATIONS,
    SPARED_PORTS,
    SPARED_SENDERS,
    TABLE,
    answered_rules,
)
from inline.kernel.firewall.fragments import FragmentFilters
from inline.kernel.firewall.save_restore import Chains, Table
from inline.kernel.firewall.timers import Timers
from inline.rules import Rules
from inline.rules.filters import OTHER_PROTOCOLS
from inline.rules.values import IPNetwork


class FilterWriter:
    def __init__(self) -> None:
        self._families = [_FamilyWriter(family) for family in iptables.families()]

    def fit(self, rules: Rules) -> None:
        for each in self._families:
            each.servers, each.has_nat, each.is_known = rules.gateway.servers, None, False

    def takes(self, lease: Lease) -> bool:
        return lease.action in (Action.FILTER, Action.WATCH_SERVICE) and not lease.match.fragments

    def sync(self, held: Sequence[Held], now: float) -> list[Dropped]:
        """Filters that have no chains of Inline's to go into wait for the next call."""
        return [dropped for each in self._families for dropped in each.sync(held, now)]


def finds_chains() -> bool:
    """Whether the kernel has Inline's chains for filters."""
    return any(OPERATORS in iptables.read(each).get(TABLE, Table()).chains for each in iptables.families())


def write_filters(rules: Rules, filters: Sequence[Held]) -> None:
    """Make these the only filters, once, where no daemon keeps them up."""
    for writer in (FilterWriter(), FragmentFilters()):
        writer.fit(rules)
        writer.sync([each for each in filters if writer.takes(each.lease)], time.time())


class _FamilyWriter:
    def __init__(self, family: Family) -> None:
        self.family = family
        self.servers: Sequence[IPNetwork] = ()
        self.has_nat: bool | None = None  # until a filter needs it known
        self.is_known = False  # what the kernel holds; a new daemon that failed may have left its own filters
        self._idle: Chains = {name: [EMPTY] for name in (OPERATORS, AUTOMATIC, RATIONS)}
        self._idle[ANSWERED] = answered_rules(family, is_watching=False, has_filters=False)
        self._written: Chains = {}  # in our words
        self._saved: Chains = {}  # the same chains in iptables-save's
        self._growth = Growth[str]()  # of each chain's last rule
        self._dropped: list[Dropped] = []
        self._leases: dict[str, float] = {}  # when each member of a set lapses, by the set and the member
        self._timers = Timers(family)

    def sync(self, held: Sequence[Held], now: float) -> list[Dropped]:
        filters = [each for each in held if each.lease.action is Action.FILTER]
        watched = (each.lease.match.to for each in held if each.lease.action is Action.WATCH_SERVICE)
        is_watching = any(host and host.version == self.family.version for host in watched)
        if filters and self.has_nat is None:
            self.has_nat = uses_nat(self.family)
        wanted = filter_chains(filters, self.family, self.servers, has_nat=bool(self.has_nat))
        has_filters = wanted[OPERATORS] != [EMPTY]
        wanted[ANSWERED] = answered_rules(self.family, is_watching=is_watching, has_filters=has_filters)
        if self.is_known and wanted == self._written == self._idle:
            return []
        table = self._read()
        missing = [chain for chain in self._idle if chain not in table.chains]
        if all(wanted[chain] == self._idle[chain] for chain in missing if chain != ANSWERED):
            own = [each for each in filters if chain_of(each) in wanted]
            # First, so that no filter meets a packet that it should spare.
            self._renew([each for each in own if each.is_automatic], now)
            timed = {each.id: each.expires for each in own if each.expires and not each.is_automatic}
            with self._timers.only(timed, now):
                self._write(table, {chain: specs for chain, specs in wanted.items() if chain not in missing})
            self._written = wanted
        dropped, self._dropped = self._dropped, []
        return dropped

    def _write(self, table: Table, wanted: Chains) -> None:
        """A chain that is still right is left alone, so that its limit and its count go on undisturbed."""
        found = table.ours()
        chains = {chain: specs for chain, specs in found.items() if not chain.startswith(FILTER_PREFIX)}
        for chain, specs in wanted.items():
            is_right = specs == self._written.get(chain) and found.get(chain, []) == self._saved.get(chain)
            chains[chain] = found[chain] if is_right else specs
        if chains != found:
            iptables.write(self.family, {TABLE: table}, {TABLE: chains})
            kept = (name for name in self._growth.last if chains.get(name) == found[name])
            self._growth.last = {name: self._growth.last[name] for name in kept}
            found = self._read().ours()
        self._saved = found

    def _read(self) -> Table:
        table, prefix = iptables.read(self.family, TABLE).get(TABLE, Table()), f"{FILTER_PREFIX}-"
        last_rules = {
            name: rules[-1] for name, rules in table.chains.items() if name.startswith(prefix) and rules
        }
        gains = self._growth.read({name: (rule.packets, rule.size) for name, rule in last_rules.items()})
        self._dropped += [Dropped(name.removeprefix(prefix), packets, size) for name, packets, size in gains]
        return table

    def _renew(self, automatic: Sequence[Held], now: float) -> None:
        leases: dict[str, float] = {}
        for each in automatic:
            for member in self._members(each.filter):
                leases[member] = max(each.expires or 0, leases.get(member, 0))
        renewed = (
            f"add {member} timeout {max(1, math.ceil(expires - now))}"
            for member, expires in leases.items()
            if expires != self._leases.get(member)
        )
        # Harm may have been traced to a sender that was spared. A lifted filter's members can just lapse.
        unspared = (f"del {member}" for member in self._leases.keys() - leases.keys() if automatic)
        ipset.restore([*renewed, *(each for each in unspared if self.family.set(LEASED) not in each)])
        self._leases = leases

    def _members(self, filter: Filter) -> Iterator[str]:
        """Each with the name of its set."""
        name, match = self.family.set, filter.match
        yield from (f"{name(LEASED)} {each}" for each in (ipset.written(match.to) if match.to else ()))
        if shares := filter.shares:
            heavy = (*shares.flows, *((network, match.ports[0][0]) for network in shares.networks))
            yield from (f"{name(HEAVY)} {source},udp:{port}" for source, port in heavy)
        yield from (f"{name(SPARED_SENDERS)} {each}" for each in filter.spared.senders)
        for host, port in filter.spared.ports:
            service = f"{port}:0" if match.protocol == OTHER_PROTOCOLS else f"{match.protocol}:{port}"
            yield f"{name(SPARED_PORTS)} {host},{service}"
