"""Under report-only, a conntrack table that only Inline needs must neither overflow nor lose a flow."""

from collections.abc import Collection

from inline.kernel.firewall import ipset
from inline.kernel.firewall.chains import FAMILIES, Plan
from inline.kernel.firewall.timers import EVERYTHING
from inline.rules import Rules
from inline.rules.root import remembered

PAUSED = "untracked"  # holds every address while tracking is paused


@remembered
def only_watches(rules: Rules) -> bool:
    names = [name for name in ("tcp", "floods") if getattr(rules, name)]
    return all(each.only_reports(getattr(each, name)) for name in names for each in rules.variants(name))


def plan_pause(plan: Plan, rules: Rules) -> None:
    if only_watches(rules):
        plan.add_set(PAUSED, "hash:net", "hashsize 64 timeout 0")
        for hook in ("PREROUTING", "OUTPUT"):
            plan.add("raw", hook, f"{plan.family.member(PAUSED, 'dst')} -j CT --notrack")


def pause_tracking(versions: Collection[int], seconds: int) -> None:
    ipset.restore(
        f"add {family.set(PAUSED)} {half} timeout {seconds}"
        for family in FAMILIES
        if family.version in versions
        for half in ipset.written(EVERYTHING[family.version])
    )
