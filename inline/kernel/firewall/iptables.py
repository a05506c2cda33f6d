"""Reading and changing the ruleset of one address family.

Other tools, such as Tailscale, put native nftables rules in the tables that iptables uses. iptables then
refuses to print such a table, but it can still print and change each chain that is Inline's alone. So these
are read one by one, and the jumps to them are found, and deleted, through netlink.
"""

import ctypes
import socket
import time
from contextlib import suppress
from pathlib import Path

from inline.errors import InlineError
from inline.kernel.firewall import nftables
from inline.kernel.firewall.chains import CHAIN_PREFIX, FAMILIES, IPV4, Family
from inline.kernel.firewall.save_restore import Chains, Ruleset, SavedRule, Table, jump_changes, parse, script
from inline.kernel.tools import find_tool, run

# `/proc/net` shows the main thread's namespace, which need not be the caller's.
PROC_NET = Path("/proc/thread-self/net")
LOCK_WAIT_SECONDS = "5"
LEGACY_LOOK_SECONDS = 30
TABLES = ("raw", "mangle", "nat", "filter", "security")
NATIVE_RULE = "(native)"
# The legacy back end's socket option that describes a table, and the size of its answer.
GET_INFO, INFO_BYTES = 64, 84

_libc = ctypes.CDLL(None)


def families() -> tuple[Family, ...]:
    """IPv6 is left out on a kernel that was built or booted without it."""
    return FAMILIES if (PROC_NET / "if_inet6").exists() else (IPV4,)


def uses_nf_tables() -> bool:
    return "nf_tables" in run("iptables-save", "--version")


def read(family: Family, table: str | None = None) -> Ruleset:
    try:
        found = parse(run(f"{family.tool}-save", "--counters", *(("--table", table) if table else ())))
    except InlineError as error:
        if "Parsing nftables rule failed" not in str(error):
            raise
        if table:
            return {table: _read_among_native_rules(family, table)}
        present = nftables.tables(nftables.FAMILY_OF[family.version])
        return {name: read(family, name)[name] for name in present if name in TABLES}
    return {
        name: each if each.readable else _read_among_native_rules(family, name)
        for name, each in found.items()
    }


def counted(family: Family, table: str, chains: Chains) -> list[SavedRule]:
    """The rules of some chains that Inline has written, with their counts.

    A flood is counted every second, and a program to do that would cost as much as a thousand verdicts. So
    nf_tables is asked directly, unless it does not hold as many rules as were written.
    """
    rules = []
    with suppress(OSError, ValueError):
        for chain, specs in chains.items():
            native = nftables.native_rules(nftables.FAMILY_OF[family.version], table, chain)
            rules += [
                SavedRule(spec, each.packets, each.size) for spec, each in zip(specs, native, strict=True)
            ]
        return rules
    found = read(family, table).get(table, Table())
    return [rule for chain in chains for rule in found.chains.get(chain, ())]


def _read_among_native_rules(family: Family, name: str) -> Table:
    native_family = nftables.FAMILY_OF[family.version]
    policies = nftables.policies(native_family, name)
    table = Table({chain: [] for chain in policies}, policies, readable=False)
    for rule in nftables.native_rules(native_family, name):
        spec = f"-j {rule.jump}" if rule.jump.startswith(CHAIN_PREFIX) else NATIVE_RULE
        table.chains.setdefault(rule.chain, []).append(SavedRule(spec, rule.packets, rule.size))
    for chain in table.ours():
        # One that iptables cannot print has been tampered with, and will not be found equal to the plan.
        with suppress(InlineError):
            lines = run(family.tool, "--table", name, "--list-rules", chain).splitlines()[1:]
            specs = (line.removeprefix(f"-A {chain}").strip() for line in lines)
            rules = zip(table.chains[chain], specs, strict=False)
            table.chains[chain] = [rule._replace(spec=spec) for rule, spec in rules]
    return table


def fingerprint(*of: Family) -> object:
    """Changes when the ruleset does, and takes no program to read."""
    legacy = [_legacy_outline(each, name) for each in of for name in legacy_tables(each)]
    return nftables.generation(), legacy, legacy and time.monotonic() // LEGACY_LOOK_SECONDS


def _legacy_outline(family: Family, table: str) -> bytes:
    """The table's size and number of rules. An edit may change neither, so it is also read now and then."""
    kind, level = (
        (socket.AF_INET, socket.IPPROTO_IP) if family is IPV4 else (socket.AF_INET6, socket.IPPROTO_IPV6)
    )
    # Python's own getsockopt cannot send the name that this option needs.
    info = ctypes.create_string_buffer(table.encode(), INFO_BYTES)
    with socket.socket(kind, socket.SOCK_DGRAM) as anchor:
        _libc.getsockopt(anchor.fileno(), level, GET_INFO, info, ctypes.byref(ctypes.c_uint(INFO_BYTES)))
    return info.raw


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
    for name, table in found.items():
        if not table.readable:
            surplus, _ = jump_changes(found, name, wanted.get(name, {}))
            for rule in list(nftables.native_rules(nftables.FAMILY_OF[family.version], name)):
                if (rule.chain, f"-j {rule.jump}") in surplus:
                    with suppress(FileNotFoundError):
                        nftables.delete_rule(rule)
    if changes := script(found, wanted):
        run(f"{family.tool}-restore", "--noflush", "--counters", "--wait", LOCK_WAIT_SECONDS, script=changes)


def try_out(family: Family, found: Ruleset, wanted: dict[str, Chains]) -> None:
    """Fail as `write` would, and change nothing."""
    if changes := script(found, wanted):
        run(f"{family.tool}-restore", "--test", "--noflush", "--counters", script=changes)
