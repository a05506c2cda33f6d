"""The doctor's checks of what Inline needs: privileges, tools, kernel support and its queues."""

import ctypes
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from inline.engine.floods.filter import Filter, Match
from inline.errors import InlineError
from inline.kernel import ipvs
from inline.kernel.doctor.findings import Finding, fail, ok, warning
from inline.kernel.enforcer import Held, static_filters
from inline.kernel.firewall import iptables
from inline.kernel.firewall.filter_writer import write_filters
from inline.kernel.firewall.install import Firewall, queue_numbers
from inline.kernel.firewall.show import in_kernel
from inline.kernel.firewall.steering import FIRST_QUEUE, is_inline_queue
from inline.kernel.nflog import PacketLog
from inline.kernel.nfqueue.binding import Limit
from inline.kernel.nfqueue.counters import queue_counters
from inline.kernel.nfqueue.queue import Queue
from inline.kernel.privileges import Capability, holds
from inline.kernel.tools import find_tool, run
from inline.rules import Rules
from inline.wire.packet import UDP

CAPABILITIES = {"CAP_NET_ADMIN": Capability.NET_ADMIN, "CAP_NET_RAW": Capability.NET_RAW}
WHOLE_UID_MAP = ["0", "0", "4294967295"]
CLONE_NEWNET = 0x40000000


def privileges(rules: Rules) -> Iterator[Finding]:
    missing = [name for name, capability in CAPABILITIES.items() if not holds(capability)]
    uid_map = Path("/proc/self/uid_map")
    if missing:
        yield fail(
            f"this process lacks {' and '.join(missing)}, so the firewall cannot be checked",
            "use sudo; in a container, add those capabilities",
        )
    elif uid_map.exists() and uid_map.read_text().split() != WHOLE_UID_MAP:
        yield warning(
            "in a user namespace, recent kernels discard rewritten packets, so no slipped reply arrives",
            "run Inline as real root, not in a rootless container",
        )
    else:
        yield ok(f"has {' and '.join(CAPABILITIES)}")


def tools(rules: Rules) -> Iterator[Finding]:
    names = [f"{family.tool}-{job}" for family in iptables.families() for job in ("save", "restore")]
    if missing := [name for name in (*names, "ipset") if find_tool(name) is None]:
        yield fail(f"not installed: {', '.join(missing)}", "apt install iptables ipset")
    elif find_tool("nft") is None:
        yield warning("nft is not installed, so fragments are not guarded", "apt install nftables")
    else:
        yield ok("iptables, ipset and nft are installed")


def back_end(rules: Rules) -> Iterator[Finding]:
    version = run("iptables-save", "--version").strip().replace("-save", "")
    legacy = [table for family in iptables.families() for table in iptables.read_legacy(family).values()]
    if iptables.uses_nf_tables() and any(next(table.theirs(), None) for table in legacy):
        yield warning(
            f"{version}, but the legacy back end has rules too; both apply, and `iptables -S` shows one",
            "move those rules over with iptables-legacy-save and iptables-restore, then flush them",
        )
    else:
        yield ok(version)


def kernel(rules: Rules) -> Iterator[Finding]:
    # The thread's namespace, and all that is put in it, ends with the thread.
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(_rehearse, rules, ipvs.services()).result()


def _rehearse(rules: Rules, balanced: ipvs.Services) -> Finding:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        return warning(
            f"not tried: no scratch network namespace could be made ({os.strerror(ctypes.get_errno())})",
            "run this with CAP_SYS_ADMIN",
        )
    try:
        firewall = Firewall(rules)
        firewall.balanced = balanced
        firewall.install()
        if rules.floods or rules.filter:
            _rehearse_filters(rules)
        with closing(Queue([FIRST_QUEUE["dns"]], Limit(rules.gateway.queue_length, fail_open=True))):
            return ok(
                f"Linux {os.uname().release} took the chains, the sets and a queue in a scratch namespace"
            )
    except InlineError as error:
        return fail(str(error), "install this kernel's netfilter modules; after a kernel upgrade, reboot")


def _rehearse_filters(rules: Rules) -> None:
    """Automatic and manual filters need matches that nothing else does, and a flood is late to find out."""
    match = Match(protocol=UDP, ports=((1, 2),), length=((60, 90),))
    manual = Held.of(Filter(match, 1, "manual", ""), time.time() + 1)
    write_filters(rules, [*static_filters(rules), manual])
    if rules.floods:
        write_filters(rules, [Held.of(Filter(match, 1, "automatic", ""))])
        PacketLog().close()


def queues(rules: Rules) -> Iterator[Finding]:
    bound = sorted(filter(is_inline_queue, queue_counters()))
    wanted = {number for numbers in queue_numbers(rules).values() for number in numbers}
    installed = in_kernel()
    queueing = installed and any("NFQUEUE" in line.rule for line in installed.lines)
    if queueing and not bound:
        yield fail(
            "Inline's chains are installed, but nothing reads their queues, so no packet is judged",
            "start Inline, or run `inline firewall remove`",
        )
    elif not installed and (taken := sorted(wanted.intersection(bound))):
        yield fail(
            f"another program holds queue {taken[0]}; its netlink port is {queue_counters()[taken[0]].owner}",
            "give that program another queue number",
        )
    else:
        yield ok(f"Inline is reading {', '.join(map(str, bound))}" if bound else "Inline's queues are free")
