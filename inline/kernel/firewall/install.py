"""Putting Inline's chains and sets into the kernel, watching over them, and taking them out again."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from inline.errors import InlineError
from inline.kernel.firewall import address_sets, fragments, ipset, iptables, nftables, timers
from inline.kernel.firewall.block_chains import BLOCKED
from inline.kernel.firewall.chains import Family, IpSet, Plan
from inline.kernel.firewall.conntrack import other_user, reassembly_of, starts_tracking, uses_nat
from inline.kernel.firewall.flood_chains import ANSWERED, FILTER_PREFIX, OPERATORS, TABLE
from inline.kernel.firewall.fragment_chains import fragment_table
from inline.kernel.firewall.plan import lay_out
from inline.kernel.firewall.save_restore import (
    MADE_TABLE,
    Chains,
    Ruleset,
    closed_hooks,
    entrances,
    jumps_are_right,
    planned,
    queue_of,
)
from inline.kernel.firewall.steering import first_queue_of, queue_numbers
from inline.kernel.firewall.synproxy import proxy_obstacle, require_proxy_can_work
from inline.kernel.ipvs import Services
from inline.kernel.sshd import ssh_ports
from inline.kernel.tools import LeftoverError
from inline.kernel.xdp import tc
from inline.metrics import MetricSample, counter
from inline.rules import Rules
from inline.rules.tcp import Mode

__all__ = ["Condition", "Firewall", "blocked_so_far", "plan_for_host", "queue_numbers", "remove_firewall"]

BLOCKED_PACKETS = counter(
    "inline_blocked_packets_total",
    "Packets from blocked addresses that the kernel dropped, or only counted under report-only.",
    "action",
)


class Condition(Enum):
    INTACT = auto()  # the kernel holds what `install` would put there now
    OUTDATED = auto()  # it holds what was put there, but the operator's own rules now call for other chains
    DAMAGED = auto()


class Firewall:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.balanced: Services = frozenset()
        self.notes: list[str] = []
        self.dns_is_tracked = True  # whether a rule of the operator's needs conntrack to follow DNS
        self.own_tracking: set[int] = set()  # the IP versions that conntrack follows for Inline alone
        self._plans: list[Plan] = []
        self._installed: dict[Family, dict[str, Chains]] = {}  # in iptables-save's own words
        self._listed: list[bytes] = []
        self._fragment_table = ""
        self._fragment_shape: fragments.Shape | None = None
        self._checked: object = None  # the ruleset's fingerprint when it was last found intact

    def install(self, allowed: Sequence[address_sets.Entry] = ()) -> None:
        """Replace whatever chains Inline has in the kernel. If that fails, the old ones stay.

        The `allowed` go into their sets first, so that the new chains never limit them.
        """
        found = {family: iptables.read(family) for family in iptables.families()}
        if not self._plans:
            require_proxy_can_work(self.rules)
        plans = [plan_for_host(self.rules, family, self.balanced) for family in found]
        wanted = {plan.family: self._wanted(plan, found[plan.family]) for plan in plans}
        sets_before = ipset.existing()
        try:
            ipset.create(each for plan in plans for each in sets_of(plan))
            if allowed:
                address_sets.add("allow", allowed)
            for family in found:
                iptables.write(family, found[family], wanted[family])
            self._fill_sets(plans)
        except InlineError:
            with suppress(InlineError):
                _revert(found, sets_before)
            raise
        if not self._plans:
            _drop_unused_sets(plans)
        self._plans = plans
        self._installed = {family: _ours_but_filters(iptables.read(family)) for family in found}
        self._listed = self._read_listed()
        self._checked = None
        shared = {family.version for family in found if other_user(family)}
        self.dns_is_tracked = bool(shared)
        self.own_tracking = {plan.family.version for plan in plans if starts_tracking(plan)} - shared
        self.notes = [note for plan in plans for note in _notes(self.rules, plan, found[plan.family])]
        self._install_fragment_table()

    def try_out(self) -> None:
        """Fail as `install` would if the kernel cannot take the chains, but leave those that it has."""
        require_proxy_can_work(self.rules)
        for family in iptables.families():
            found, plan = iptables.read(family), plan_for_host(self.rules, family, self.balanced)
            ipset.create(sets_of(plan))
            iptables.try_out(family, found, self._wanted(plan, found))

    def check(self) -> Condition:
        with suppress(InlineError):
            if self._plans and self._read_listed() == self._listed:
                return self._check_chains()
        return Condition.DAMAGED

    def queued(self) -> dict[int, int]:
        """Packets that the rules sent to each queue, judged or not. A flush restarts the count."""
        counts = Counter({queue: 0 for queues in queue_numbers(self.rules).values() for queue in queues})
        for family, tables in self._installed.items():
            for name, chains in tables.items():
                queueing = {chain: specs for chain, specs in chains.items() if any(map(queue_of, specs))}
                for rule in iptables.counted(family, name, queueing):
                    if (queue := queue_of(rule.spec)) is not None:
                        counts[first_queue_of(queue)] += rule.packets
        return dict(counts)

    def metrics(self) -> list[MetricSample]:
        counted = (
            rule
            for family, installed in self._installed.items()
            for name, chains in installed.items()
            if BLOCKED in chains
            for rule in iptables.counted(family, name, {BLOCKED: chains[BLOCKED]})
        )
        packets = Counter({"report" if self.rules.only_reports(self.rules.decisions) else "drop": 0})
        for rule in counted:
            packets["drop" if rule.spec.endswith("DROP") else "report"] += rule.packets
        return [BLOCKED_PACKETS.sample(count, action) for action, count in packets.items()]

    def _wanted(self, plan: Plan, found: Ruleset) -> dict[str, Chains]:
        wanted = planned(plan)
        if OPERATORS in wanted.get(TABLE, {}):
            held = _ours(found).get(TABLE, {})
            kept = {ANSWERED} & wanted[TABLE].keys() | {
                each for each in held if each.startswith(FILTER_PREFIX)
            }
            wanted[TABLE] |= {chain: specs for chain, specs in held.items() if chain in kept}
        known = (_ours(found), self._installed.get(plan.family, {}))
        marked = {name for tables in known for name, chains in tables.items() if MADE_TABLE in chains}
        for name in marked | (wanted.keys() - found.keys()):
            wanted.setdefault(name, {})[MADE_TABLE] = []
        return wanted

    def _fill_sets(self, plans: list[Plan]) -> None:
        for plan in plans:
            # The servers come last, since nothing is limited until they are there.
            for listed, networks in reversed(plan.listed.items()):
                ipset.refill(listed, (member for each in networks for member in ipset.written(each)))

    def _install_fragment_table(self) -> None:
        """A host without nftables is protected all the same, except for its fragments."""
        self._fragment_table = fragments_for_host(self.rules, self._plans)
        try:
            fragments.install(self._fragment_table, self._fragment_shape)
        except InlineError as error:
            self.notes.append(f"floods of fragments are neither seen nor guarded against: {error}")
        self._fragment_shape = fragments.shape()

    def _read_listed(self) -> list[bytes]:
        return [ipset.fingerprint(each.name) for plan in self._plans for each in plan.listed]

    def _check_chains(self) -> Condition:
        # Reading the ruleset takes programs, and a large one takes long.
        fingerprint = [iptables.fingerprint(plan.family) for plan in self._plans]
        if fingerprint == self._checked:
            return Condition.INTACT
        for plan in self._plans:
            found, installed = iptables.read(plan.family), self._installed[plan.family]
            if _ours_but_filters(found) != installed or not jumps_are_right(found, planned(plan)):
                return Condition.DAMAGED
        if fragments.shape() != self._fragment_shape:
            return Condition.DAMAGED
        fitting = [plan_for_host(self.rules, plan.family, self.balanced) for plan in self._plans]
        if fitting != self._plans or fragments_for_host(self.rules, fitting) != self._fragment_table:
            return Condition.OUTDATED
        self._checked = fingerprint
        return Condition.INTACT


def blocked_so_far() -> int:
    """Roughly what `Firewall.metrics` would say, with no program run. The legacy back end always gives 0."""
    with suppress(OSError):
        return sum(rule.packets for rule in nftables.native_rules(table="raw", chain=BLOCKED))
    return 0


def plan_for_host(rules: Rules, family: Family, balanced: Services = frozenset()) -> Plan:
    """The plan, fitted round the operator's own rules as they are now."""
    if rules.tcp and proxy_obstacle(rules, family):
        rules = rules.but(tcp=rules.tcp.but(syn_proxy=Mode.OFF))
    has_nat = rules.floods is not None and uses_nat(family)
    lay_out_here = partial(lay_out, rules, family, has_nat=has_nat, balanced=balanced, ssh_ports=ssh_ports())
    plan = lay_out_here(may_untrack=False)
    if starts_tracking(plan) and other_user(family) is None:
        return lay_out_here(may_untrack=True)
    return plan


def fragments_for_host(rules: Rules, plans: Sequence[Plan]) -> str:
    return fragment_table(rules, {plan.family.version: reassembly_of(plan) for plan in plans})


def sets_of(plan: Plan) -> list[IpSet]:
    return [
        *(address_sets.list_set(kind, plan.family) for kind in address_sets.KINDS),
        *plan.sets,
    ]


def remove_firewall() -> bool:
    """Take out every chain, set, table and tc filter that Inline added. False if there was none."""
    found = {family: iptables.read(family) for family in iptables.families()}
    had_filters, had_table = tc.remove_filters(), fragments.remove()
    faults = []
    for family, ruleset in found.items():
        for name, table in ruleset.items():
            try:
                iptables.write(family, {name: table}, {})
            except InlineError as error:
                # Another tool's rule may lead into our chains. Empty, they are harmless.
                faults.append(error)
                _empty_chains(family, name)
        _delete_tables(family, {name for name, table in ruleset.items() if MADE_TABLE in table.chains})
    names = ipset.existing()
    ipset.destroy(names)
    if faults:
        raise LeftoverError(f"some of Inline's chains could only be emptied: {faults[0]}")
    return had_filters or had_table or bool(names) or any(map(_ours, found.values()))


def _drop_unused_sets(plans: list[Plan]) -> None:
    """Those of an earlier version, or of a daemon that crashed under other rules."""
    used = {each.name for plan in plans for each in sets_of(plan)}
    with suppress(LeftoverError):
        ipset.destroy(name for name in ipset.existing() - used if not name.startswith(timers.PREFIX))


def _empty_chains(family: Family, name: str) -> None:
    found = iptables.read(family, name)
    iptables.write(family, found, {name: {chain: [] for chain in found[name].ours()}})


def _revert(found: dict[Family, Ruleset], sets_before: set[str]) -> None:
    for family, before in found.items():
        now = iptables.read(family)
        iptables.write(family, now, _ours(before))
        _delete_tables(family, _ours(now).keys() - before.keys())
    ipset.destroy(ipset.existing() - sets_before)


def _delete_tables(family: Family, names: set[str]) -> None:
    """The legacy back end cannot unload a table, so there an empty one stays."""
    if names and iptables.uses_nf_tables():
        for name, table in iptables.read(family).items():
            if name in names and table.is_bare():
                nftables.delete_if_empty(nftables.FAMILY_OF[family.version], name)


def _ours(ruleset: Ruleset) -> dict[str, Chains]:
    return {name: chains for name, table in ruleset.items() if (chains := table.ours())}


def _ours_but_filters(ruleset: Ruleset) -> dict[str, Chains]:
    """The filters' chains have a writer of their own, which also watches over them."""
    return {
        name: {
            chain: [] if chain == ANSWERED else specs
            for chain, specs in chains.items()
            if not chain.startswith(FILTER_PREFIX)
        }
        for name, chains in _ours(ruleset).items()
    }


def _notes(rules: Rules, plan: Plan, found: Ruleset) -> list[str]:
    tool = plan.family.tool
    notes = [
        f"{tool}: nothing is judged in {name} {hook}, where a verdict would overrule the DROP policy"
        for name, chains in planned(plan).items()
        for hook, _, is_last in entrances(name, chains)
        if is_last and hook in closed_hooks(found, name)
    ]
    if obstacle := proxy_obstacle(rules, plan.family):
        notes.append(f"tcp.syn_proxy is off for now: {obstacle}")
    if starts_tracking(plan):
        user = other_user(plan.family)
        notes.append(
            f"{tool}: DNS stays in conntrack, because this host has {user}; `inline doctor` checks the room"
            if user
            else f"{tool}: DNS is kept out of conntrack, because this host has no NAT and no stateful rule"
        )
    return notes
