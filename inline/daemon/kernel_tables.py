"""Watches the two kernel tables that a flood can fill: conntrack's, and the memory for fragments.

Where only Inline's rules need conntrack, a full table would be Inline's doing, so it makes room, or under
report-only stops tracking. Where the host's own rules need it, no flow is Inline's to delete, and it raises
the alarm.
"""

import asyncio
import contextlib
import logging
import re
from collections.abc import Collection
from pathlib import Path

from inline.daemon.faults import Faults
from inline.kernel import conntrack_table
from inline.kernel.conntrack_table import Usage
from inline.kernel.firewall import fragments
from inline.kernel.firewall.iptables import PROC_NET
from inline.kernel.firewall.pause import pause_tracking
from inline.metrics import MetricSample, counter, gauge
from inline.throttle import Throttle

# Shares of conntrack's capacity. If half of a full table is not assured, the kernel still finds room.
CROWDED = 0.75
MOST_ASSURED = 0.5
ASSURED_AFTER_EVICTION = 0.35
FULL = 0.9
FAULT_SECONDS = 10
FRAGMENT_CHECK_SECONDS = 3.5  # it only raises an alarm, and a full memory stays full for half a minute
FRAGMENT_LIMIT = Path("/proc/sys/net/ipv4/ipfrag_high_thresh")

FLOWS = gauge("inline_conntrack_entries", "Flows in the kernel's conntrack table.")
FLOW_CAPACITY = gauge("inline_conntrack_capacity", "Flows that the conntrack table can hold.")
EVICTIONS = counter(
    "inline_conntrack_evictions_total", "Flows that Inline deleted to make room in conntrack."
)
FRAGMENT_BYTES = gauge("inline_fragment_memory_bytes", "Memory held by IPv4 fragments awaiting reassembly.")
FRAGMENT_CAPACITY = gauge("inline_fragment_memory_capacity_bytes", "Memory that such fragments may hold.")
UNFINISHED = counter(
    "inline_unfinished_fragments_total",
    "Fragments in floods in which no datagram completed. They are dropped if `[floods]` enforces.",
)

log = logging.getLogger(__name__)


class KernelTables:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._evictions = 0
        self._unfinished: int | None = None  # the kernel's count, which may have begun under another daemon
        self._unfinished_here = 0
        self._throttle = Throttle()
        self._fragment_checks = Throttle(FRAGMENT_CHECK_SECONDS)

    async def check(
        self, own_tracking: Collection[int], drops_unfinished: bool, only_watches: bool = False
    ) -> None:
        """`own_tracking` holds the IP versions that conntrack follows only for Inline."""
        if self._fragment_checks.allows("fragments"):
            self._check_fragments(drops_unfinished)
        flows = conntrack_table.usage()
        if flows.used > CROWDED * flows.capacity > 0:
            with contextlib.suppress(OSError):  # a kernel that cannot list its flows
                await self._make_room(flows, own_tracking, only_watches)
            self._check_flows(flows, own_tracking)

    async def _make_room(self, flows: Usage, own_tracking: Collection[int], only_watches: bool) -> None:
        if not own_tracking:
            return
        assured = await asyncio.to_thread(conntrack_table.count_assured, flows.capacity)
        if assured > MOST_ASSURED * flows.capacity and only_watches:
            await asyncio.to_thread(pause_tracking, own_tracking, FAULT_SECONDS)
            detail = (
                "conntrack's table is crowded, and report-only deletes no flow, so Inline has stopped"
                " tracking and sees less; raise net.netfilter.nf_conntrack_max"
            )
            self._faults.report("conntrack_full", detail, seconds=FAULT_SECONDS)
        elif assured > MOST_ASSURED * flows.capacity:
            surplus = int(assured - ASSURED_AFTER_EVICTION * flows.capacity)
            self._evictions += await asyncio.to_thread(conntrack_table.evict, surplus, own_tracking)
            if self._throttle.allows("evicted"):
                log.warning("conntrack's table is crowded, so Inline is deleting flows to make room")

    def metrics(self) -> list[MetricSample]:
        flows, memory = conntrack_table.usage(), fragment_memory()
        return [
            FLOWS.sample(flows.used),
            FLOW_CAPACITY.sample(flows.capacity),
            EVICTIONS.sample(self._evictions),
            FRAGMENT_BYTES.sample(memory.used),
            FRAGMENT_CAPACITY.sample(memory.capacity),
            UNFINISHED.sample(self._unfinished_here),
        ]

    def _check_flows(self, flows: Usage, own_tracking: Collection[int]) -> None:
        if flows.used >= FULL * flows.capacity and not own_tracking:
            detail = (
                f"conntrack holds {flows.used:,} of {flows.capacity:,} flows, so new connections may be"
                " dropped; this host's own rules need it, so raise net.netfilter.nf_conntrack_max"
            )
            self._faults.report("conntrack_full", detail, seconds=FAULT_SECONDS)

    def _check_fragments(self, drops_unfinished: bool) -> None:
        before, self._unfinished = self._unfinished, fragments.unfinished()
        growth = 0 if before is None else max(0, self._unfinished - before)
        self._unfinished_here, is_flooded = self._unfinished_here + growth, growth > 0
        memory = fragment_memory()
        if memory.used >= FULL * memory.capacity > 0 or (is_flooded and not drops_unfinished):
            detail = (
                "fragments that never complete are filling the kernel's memory for reassembly, so large"
                " datagrams may be lost; a filter with `fragments = true` stops them"
            )
            self._faults.report("fragment_memory_full", detail, seconds=FAULT_SECONDS)
        elif is_flooded and self._throttle.allows("unfinished"):
            log.warning("strangers' fragments are coming fast and none completes, so they are being dropped")


def fragment_memory() -> Usage:
    """In bytes, for IPv4. The kernel does not show IPv6's."""
    with contextlib.suppress(OSError):
        if used := re.search(rb"FRAG: inuse \d+ memory (\d+)", (PROC_NET / "sockstat").read_bytes()):
            return Usage(int(used[1]), int(FRAGMENT_LIMIT.read_bytes()))
    return Usage(0, 0)
