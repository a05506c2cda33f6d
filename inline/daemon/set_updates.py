"""Carries the workers' orders to the ipsets, and the kernel's counts back to whoever gave them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable

from inline.daemon.worker_slot import WorkerSlot
from inline.engine.events import SetUpdate
from inline.kernel.firewall import address_sets

OFFLOAD_SETS = "inline-dns-"
MAX_UPDATES = 65536
# An entry's last packets are counted a little after it has lapsed.
GRACE_SECONDS = 1

Entry = tuple[str, str]  # an ipset and a member


class SetUpdates:
    def __init__(self) -> None:
        self._waiting: dict[Entry, SetUpdate] = {}
        self._arrived = asyncio.Event()
        self._offloads: dict[Entry, tuple[WorkerSlot, float]] = {}

    def take(self, slot: WorkerSlot, orders: Iterable[SetUpdate]) -> None:
        for order in orders:
            entry = order.ipset, order.member
            if len(self._waiting) < MAX_UPDATES:
                self._waiting[entry] = order
            if order.ipset.startswith(OFFLOAD_SETS) and len(self._offloads) < MAX_UPDATES:
                self._offloads[entry] = slot, time.monotonic() + order.seconds + GRACE_SECONDS
            self._arrived.set()

    async def obey(self) -> None:
        """Wait for orders, and carry out all that have come, in one call to the kernel."""
        await self._arrived.wait()
        self._arrived.clear()
        orders, self._waiting = list(self._waiting.values()), {}
        await asyncio.to_thread(address_sets.obey, orders)

    async def charge_offloads(self) -> None:
        now = time.monotonic()
        self._offloads = {entry: held for entry, held in self._offloads.items() if held[1] > now}
        if not self._offloads:
            return
        charges = defaultdict(list)
        for ipset, member, packets, _ in await asyncio.to_thread(address_sets.take_offload_counts):
            if held := self._offloads.get((ipset, member)):
                charges[held[0]].append((ipset, member, packets))
        for slot, counts in charges.items():
            if slot.process:
                slot.process.tell("charge", counts=counts)
