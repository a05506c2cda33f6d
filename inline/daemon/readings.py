"""What the daemon reads back from the kernel: what missed a queue or was blocked, and its tables."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator

from inline.daemon.bypass_watch import BypassWatch
from inline.daemon.enforce import Enforcement
from inline.daemon.faults import Faults
from inline.daemon.kernel_tables import KernelTables
from inline.daemon.pool import WorkerPool
from inline.daemon.worker_messages import ReceiveSamples
from inline.daemon.xdp import FastPath
from inline.errors import InlineError
from inline.kernel.enforcer import Growth
from inline.kernel.firewall.fragment_chains import drops_unfinished
from inline.kernel.firewall.install import BLOCKED_PACKETS, Firewall, blocked_so_far
from inline.kernel.firewall.pause import only_watches
from inline.kernel.firewall.steering import SAMPLING_GUARD
from inline.kernel.nfqueue.counters import worker_counters
from inline.metrics import MetricSample
from inline.tasks import until_next

# However many ask for figures, the chains' counters are read no more often than this.
FRESH_SECONDS = 0.2
# Unasked, they are read only after so many packets. A queue that has overflowed gives its worker more.
WORTH_COUNTING = 512
SAMPLE_SECONDS = 0.25


class Readings:
    def __init__(self, pool: WorkerPool, leases: Enforcement, fast_path: FastPath, faults: Faults) -> None:
        self.firewall: Firewall | None = None  # the one that is in the kernel
        self.counted_at = 0.0
        self._pool = pool
        self._leases = leases
        self._fast_path = fast_path
        self._tables = KernelTables(faults)
        self._bypass_watch = BypassWatch(faults)
        self._counting = asyncio.Lock()
        self._activity_counted = 0
        self._blocked = Counter[str]()  # by the chains, for each of the metric's actions
        self._growth = Growth[str]()

    @contextlib.asynccontextmanager
    async def while_chains_change(self) -> AsyncIterator[None]:
        """New chains count from zero, so they are read before and again after."""
        async with self._counting:
            await self._count_unjudged()
            is_first = self.firewall is None
            yield
            await self._count_unjudged()
            if is_first:  # chains that outlived an earlier daemon still hold its count
                with contextlib.suppress(InlineError):
                    await self._count_blocked()
                self._blocked = Counter(dict.fromkeys(self._blocked, 0))

    async def count(self) -> None:
        """Bring the figures up to the moment of this call."""
        asked_at = time.monotonic()
        async with self._counting:
            if self.counted_at < asked_at:
                await asyncio.sleep(self.counted_at + FRESH_SECONDS - time.monotonic())
                self.counted_at = time.monotonic()
                await self._count_unjudged()
                with contextlib.suppress(InlineError):
                    await self._count_blocked()
                    await self._leases.count()

    async def count_if_busy(self) -> None:
        """Counting runs programs, which an idle daemon should not."""
        if self.firewall is None:
            return
        activity = self._pool.activity() + blocked_so_far()
        least = min(WORTH_COUNTING, self.firewall.rules.gateway.queue_length)
        if abs(activity - self._activity_counted) >= least or not all(
            each.process for each in self._pool.slots
        ):
            self._activity_counted = activity
            await self.count()

    async def check_tables(self) -> None:
        if firewall := self.firewall:
            rules = firewall.rules
            await self._tables.check(firewall.own_tracking, drops_unfinished(rules), only_watches(rules))

    async def check_for_bypass(self) -> None:
        if self.firewall:
            await self._bypass_watch.check(self.firewall.rules)

    async def relay_samples(self) -> None:
        """Of what the fast path drops. Quickly while there are any, since the flood guard waits for them."""
        await self._fast_path.is_attached.wait()
        while self._fast_path.maps and self._fast_path.is_attached.is_set():
            samples = self._fast_path.maps.take_samples()
            for slot in self._pool.slots if samples else ():
                if slot.kind == SAMPLING_GUARD and slot.process:
                    slot.process.offer(ReceiveSamples(samples))
            await asyncio.sleep(SAMPLE_SECONDS if samples else until_next(2 * SAMPLE_SECONDS))

    def metrics(self) -> list[MetricSample]:
        samples = [
            *self._pool.metrics(),
            *self._leases.metrics(),
            *self._fast_path.metrics(),
            *self._tables.metrics(),
        ]
        by_bpf = Counter(drop=self._fast_path.dropped["blocked"])
        return samples + [
            BLOCKED_PACKETS.sample(count + by_bpf[each], each) for each, count in self._blocked.items()
        ]

    async def _count_blocked(self) -> None:
        for _, (action,), packets in await asyncio.to_thread(self.firewall.metrics) if self.firewall else ():
            gains = self._growth.read(self._growth.last | {action: (int(packets), 0)})
            self._blocked[action] += sum(gained for _, gained, _ in gains)

    async def _count_unjudged(self) -> None:
        firewall, pool = self.firewall, self._pool
        if not (firewall and pool.slots):
            return
        before = await pool.poll(with_metrics=True)
        with contextlib.suppress(InlineError):  # `Dataplane.repair` reports a firewall that cannot be read
            sent = await asyncio.to_thread(firewall.queued)
            counters = worker_counters()
            for slot, after in (await pool.poll(with_metrics=False)).items():
                if slot in before and slot.queue in sent:
                    slot.read_kernel(counters.get(slot.queue))
                    missed = slot.missed.growth(before[slot], sent[slot.queue], after)
                    slot.count_unjudged(missed, firewall.rules.gateway.fail_open)
