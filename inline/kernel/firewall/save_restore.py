"""Reading what iptables-save prints, and writing the iptables-restore script that changes only our part."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from inline.kernel.firewall.chains import CHAIN_PREFIX, HOOKS, JUDGING, Plan, last_in

# An empty chain that tells a later `remove`, even after a crash, that the table was not there before.
MADE_TABLE = f"{CHAIN_PREFIX}MADE-THIS-TABLE"

SAVED_RULE = re.compile(r"(?:\[(\d+):(\d+)\] )?-A (\S+) ?(.*)")
UNREADABLE = re.compile(r"# Table `(\w+)' (?:is incompatible|contains incompatible)")
OUR_JUMP = re.compile(rf"(?:^| )-[jg] {CHAIN_PREFIX}\S+$")
QUEUE_NUMBER = re.compile(r"-j NFQUEUE --queue-num (\d+)")

Chains = dict[str, list[str]]


class SavedRule(NamedTuple):
    spec: str
    packets: int = 0
    size: int = 0


@dataclass
class Table:
    chains: dict[str, list[SavedRule]] = field(default_factory=dict)
    policies: dict[str, str] = field(default_factory=dict)
    # False if it holds native nftables rules. Then only Inline's own chains and jumps are known in words.
    readable: bool = True

    def specs(self, chain: str) -> list[str]:
        return [rule.spec for rule in self.chains.get(chain, ())]

    def ours(self) -> Chains:
        return {chain: self.specs(chain) for chain in self.chains if chain.startswith(CHAIN_PREFIX)}

    def theirs(self) -> Iterator[tuple[str, str]]:
        """The chain and text of each rule that is not Inline's."""
        for chain in self.chains:
            if not chain.startswith(CHAIN_PREFIX):
                yield from ((chain, spec) for spec in self.specs(chain) if not OUR_JUMP.search(spec))

    def jumps(self) -> list[tuple[str, str]]:
        """The chain and text of each rule that leads into Inline's chains from outside."""
        outside = (chain for chain in self.chains if not chain.startswith(CHAIN_PREFIX))
        return [(chain, spec) for chain in outside for spec in self.specs(chain) if OUR_JUMP.search(spec)]

    def is_bare(self) -> bool:
        return not any(self.chains.values()) and set(self.policies.values()) <= {"ACCEPT"}


Ruleset = dict[str, Table]


def parse(saved: str) -> Ruleset:
    tables: Ruleset = {}
    table = Table()
    for line in saved.split("\n"):
        if line.startswith("*"):
            table = tables.setdefault(line[1:], Table())
        elif line.startswith(":") and " " in line:
            chain, policy, *_ = line[1:].split(" ")
            table.chains[chain] = []
            table.policies[chain] = policy
        elif found := SAVED_RULE.fullmatch(line):
            rule = SavedRule(found[4], int(found[1] or 0), int(found[2] or 0))
            table.chains.setdefault(found[3], []).append(rule)
        elif found := UNREADABLE.match(line):
            tables.setdefault(found[1], Table()).readable = False
    return tables


def planned(plan: Plan) -> dict[str, Chains]:
    """The plan's rules by table and chain."""
    tables: dict[str, Chains] = {}
    for table, chain, spec in plan.rules:
        tables.setdefault(table, {}).setdefault(chain, []).append(spec)
    return tables


def entrances(name: str, chains: Chains) -> Iterator[tuple[str, str, bool]]:
    """Each hook of a table, the jump from it to one of these chains, and whether that must come last."""
    for hook in HOOKS:
        for chain, is_last in ((CHAIN_PREFIX + hook, name == JUDGING), (last_in(hook), True)):
            if chain in chains:
                yield hook, f"-j {chain}", is_last


def closed_hooks(ruleset: Ruleset, name: str = JUDGING) -> list[str]:
    """Hooks of a table that drop by policy. An accept from the queue would overrule that."""
    policies = ruleset.get(name, Table()).policies
    return [hook for hook in HOOKS if policies.get(hook, "ACCEPT") != "ACCEPT"]


def script(found: Ruleset, wanted: dict[str, Chains]) -> str:
    """Input for `iptables-restore --noflush --counters` that makes `wanted` Inline's only chains.

    iptables cannot find a rule among native ones, so the caller deletes the jumps of an unreadable table.
    """
    lines = []
    for name in sorted(found.keys() | wanted.keys()):
        table, chains = found.get(name, Table()), wanted.get(name, {})
        stale = [chain for chain in table.ours() if chain not in chains]
        # A chain that is already right is left alone, and so keeps its counters exactly.
        changed = [
            chain for chain in chains if chain not in table.chains or table.specs(chain) != chains[chain]
        ]
        surplus, additions = jump_changes(found, name, chains)
        changes = [
            *(f":{chain} - [0:0]" for chain in changed + stale),
            *(line for chain in changed for line in _refill(table, chain, chains[chain])),
            *(f"-D {chain} {spec}" for chain, spec in surplus if table.readable),
            *additions,
            *(f"-X {chain}" for chain in stale),
        ]
        if changes:
            lines += [f"*{name}", *changes, "COMMIT"]
    return "".join(f"{line}\n" for line in lines)


def jumps_are_right(found: Ruleset, wanted: dict[str, Chains]) -> bool:
    return not any(any(jump_changes(found, name, chains)) for name, chains in wanted.items())


def queue_of(spec: str) -> int | None:
    found = QUEUE_NUMBER.search(spec)
    return int(found[1]) if found else None


def _refill(table: Table, chain: str, specs: list[str]) -> Iterator[str]:
    """A queue's count carries over, because packets that passed unjudged are reckoned from it."""
    packets: Counter[int | None] = Counter()
    sizes: Counter[int | None] = Counter()
    for rule in table.chains.get(chain, ()):
        packets[queue_of(rule.spec)] += rule.packets
        sizes[queue_of(rule.spec)] += rule.size
    for spec in specs:
        queue = queue_of(spec)
        carries_over = queue is not None and queue in packets
        counters = f"[{packets.pop(queue)}:{sizes[queue]}] " if carries_over else ""
        yield f"{counters}-A {chain} {spec}"


def jump_changes(found: Ruleset, name: str, chains: Chains) -> tuple[list[tuple[str, str]], list[str]]:
    """The chain and text of each jump that must go, and the lines that add those that are missing."""
    table, closed = found.get(name, Table()), closed_hooks(found, name)
    surplus, additions = table.jumps(), []
    for hook, jump, is_last in entrances(name, chains):
        specs = table.specs(hook)
        if is_last and hook in closed:
            continue
        if specs.count(jump) == 1 and (not is_last or specs[-1] == jump):
            surplus.remove((hook, jump))
        else:
            additions.append(f"-A {hook} {jump}" if is_last else f"-I {hook} 1 {jump}")
    return surplus, additions
