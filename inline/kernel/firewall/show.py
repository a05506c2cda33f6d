"""Inline's part of the firewall, as `inline firewall show` prints it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from inline.errors import InlineError
from inline.kernel import ipvs
from inline.kernel.enforcer import static_filters
from inline.kernel.firewall import fragments, ipset, iptables
from inline.kernel.firewall.chains import FAMILIES, Family, Plan
from inline.kernel.firewall.director import for_director
from inline.kernel.firewall.filter_chains import filter_chains
from inline.kernel.firewall.flood_chains import AUTOMATIC, RATIONS, TABLE
from inline.kernel.firewall.install import fragments_for_host, plan_for_host, sets_of
from inline.kernel.firewall.plan import lay_out
from inline.kernel.firewall.save_restore import entrances, planned
from inline.rules import Rules
from inline.text import printable

LONGEST_RULE = 1000


class Line(NamedTuple):
    tool: str
    table: str
    chain: str
    rule: str
    packets: int


@dataclass(frozen=True)
class Listing:
    installed: bool
    lines: list[Line]
    sets: dict[str, int]  # and how many entries each has
    fragments: str  # the native nftables table

    def to_json(self) -> dict[str, Any]:
        return {
            "installed": self.installed,
            "rules": [line._asdict() for line in self.lines],
            "sets": self.sets,
            "fragments": self.fragments,
        }

    def render(self) -> str:
        text = ["# In the kernel now, with counts." if self.installed else "# What `inline run` would add."]
        heading = ""
        for line in self.lines:
            if heading != (heading := f"\n# {line.tool} -t {line.table}"):
                text.append(heading)
            text.append(self._counted(line.packets, f"-A {line.chain} {printable(line.rule, LONGEST_RULE)}"))
        text += ["\n# ipset", *(self._counted(entries, name) for name, entries in self.sets.items())]
        text += ["\n# nftables, for fragments", self.fragments.rstrip()] if self.fragments else []
        return "\n".join(text)

    def _counted(self, count: int, text: str) -> str:
        return f"{count:>13,}  {text}" if self.installed else text


def in_kernel() -> Listing | None:
    lines = [line for family in iptables.families() for line in _saved_lines(family)]
    return Listing(True, lines, ipset.sizes(), fragments.listing()) if lines else None


def planned_for(rules: Rules) -> Listing:
    balanced = ipvs.services()
    rules = for_director(rules, balanced)
    plans = [_plan(rules, family, balanced) for family in FAMILIES]
    lines = [line for plan in plans for line in _planned_lines(plan, rules)]
    sets = {each.name: 0 for plan in plans for each in sets_of(plan)}
    return Listing(False, lines, sets, fragments_for_host(rules, plans))


def _plan(rules: Rules, family: Family, balanced: ipvs.Services) -> Plan:
    try:
        return plan_for_host(rules, family, balanced)
    except InlineError:
        # Without root the host's own rules cannot be read, and untracking is never assumed to be safe.
        return lay_out(rules, family, may_untrack=False, balanced=balanced)


def _planned_lines(plan: Plan, rules: Rules) -> Iterator[Line]:
    tables = planned(plan)
    if rules.filter:
        filters = filter_chains(static_filters(rules), plan.family, rules.gateway.servers, has_nat=False)
        tables[TABLE] |= {
            chain: specs for chain, specs in filters.items() if chain not in (AUTOMATIC, RATIONS)
        }
    for name, chains in sorted(tables.items()):
        jumps = [(hook, jump) for hook, jump, _ in entrances(name, chains)]
        for chain, spec in jumps + [(chain, spec) for chain, specs in chains.items() for spec in specs]:
            yield Line(plan.family.tool, name, chain, spec, 0)


def _saved_lines(family: Family) -> Iterator[Line]:
    for name, table in sorted(iptables.read(family).items()):
        ours, jumps = table.ours(), table.jumps()
        for chain, rules in table.chains.items():
            shown = (rule for rule in rules if chain in ours or (chain, rule.spec) in jumps)
            yield from (Line(family.tool, name, chain, rule.spec, rule.packets) for rule in shown)
