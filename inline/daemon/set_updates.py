"""Carries the workers' set updates to the kernel, and the kernel's counts back to whoever asked."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable

from inline.daemon.worker_messages import Charge
from inline.daemon.worker_slot import WorkerSlot
from inline.engine.events import Action, SetUpdate
from inline.kernel.firewall.set_updates import COUNTING, OFFLOADS, SetWriter

MAX_UPDATES = 65536
# An entry's last packets are counted a little after it has lapsed.
GRACE_SECONDS = 1


class SetUpdates:
    def __init__(self) -> None:
        self._writer = SetWriter()
        self._waiting: dict[tuple[Action, str, int], SetUpdate] = {}
        self._arrived = asyncio.Event()
        self._counted: dict[tuple[Action, str, int], tuple[WorkerSlot, float]] = {}  # who asked, until when
        self._defences: dict[tuple[Action, str, int], tuple[SetUpdate, float]] = {}  # and when each lapses

    def receive(self, slot: WorkerSlot, updates: Iterable[SetUpdate]) -> None:
        now = time.monotonic()
        for update in updates:
            if len(self._waiting) < MAX_UPDATES:
                self._waiting[update.action, update.prefix, update.port] = update
            if update.action in COUNTING and len(self._counted) < MAX_UPDATES:
                until = now + update.seconds + GRACE_SECONDS
                self._counted[update.action, update.prefix, update.port] = slot, until
            if update.action not in OFFLOADS and len(self._defences) < MAX_UPDATES:
                self._defences[update.action, update.prefix, update.port] = update, now + update.seconds
            self._arrived.set()

    async def prolong(self, seconds: int) -> None:
        """Keep the defences on while nobody renews them. If an offload lapses, a worker takes over."""
        live = [
            update._replace(seconds=seconds)
            for update, until in self._defences.values()
            if until > time.monotonic()
        ]
        if live:
            await asyncio.to_thread(self._writer.apply, live)

    async def apply(self) -> None:
        """Wait for updates, and apply all that have come, in one call to the kernel."""
        await self._arrived.wait()
        self._arrived.clear()
        updates, self._waiting = list(self._waiting.values()), {}
        await asyncio.to_thread(self._writer.apply, updates)

    async def charge_offloads(self) -> None:
        now = time.monotonic()
        self._defences = {entry: held for entry, held in self._defences.items() if held[1] > now}
        self._counted = {entry: held for entry, held in self._counted.items() if held[1] > now}
        if not self._counted:
            return
        charges = defaultdict(list)
        for dropped in await asyncio.to_thread(self._writer.take_counts):
            if held := self._counted.get((dropped.action, dropped.prefix, dropped.port)):
                charges[held[0]].append(dropped)
        for slot, counts in charges.items():
            if slot.process:
                slot.process.offer(Charge(counts))
