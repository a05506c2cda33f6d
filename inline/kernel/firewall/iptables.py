"""Reading and changing the ruleset of one address family."""

from pathlib import Path

from inline.kernel.firewall.chains import FAMILIES, IPV4, Family
from inline.kernel.firewall.save_restore import Chains, Ruleset, parse, script
from inline.kernel.tools import find_tool, run

# `/proc/net` shows the main thread's namespace, which need not be the caller's.
PROC_NET = Path("/proc/thread-self/net")
LOCK_WAIT_SECONDS = "5"


def families() -> tuple[Family, ...]:
    """IPv6 is left out on a kernel that was built or booted without it."""
    return FAMILIES if (PROC_NET / "if_inet6").exists() else (IPV4,)


def uses_nf_tables() -> bool:
    return "nf_tables" in run("iptables-save", "--version")


def read(family: Family, table: str | None = None) -> Ruleset:
    return parse(run(f"{family.tool}-save", "--counters", *(("--table", table) if table else ())))


def legacy_tables(family: Family) -> list[str]:
    """Tables that the legacy back end has loaded. Their rules run whichever back end `iptables` is."""
    try:
        return (PROC_NET / ("ip_tables_names" if family is IPV4 else "ip6_tables_names")).read_text().split()
    except OSError:
        return []


def read_legacy(family: Family) -> Ruleset:
    if not legacy_tables(family):
        return {}
    tool = f"{family.tool}-legacy-save"
    return parse(run(tool if find_tool(tool) else f"{family.tool}-save"))


def write(family: Family, found: Ruleset, wanted: dict[str, Chains]) -> None:
    """Make `wanted` Inline's only chains. Each table changes in one step, and no other rule is touched."""
    if changes := script(found, wanted):
        run(f"{family.tool}-restore", "--noflush", "--counters", "--wait", LOCK_WAIT_SECONDS, script=changes)
