"""The chains and the workers together: the order in which they change, and what passes between them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from inline.attacks.record import Attack
from inline.daemon.attack_evidence import EvidenceCollector
from inline.daemon.attacks import AttackService
from inline.daemon.bypass_watch import BypassWatch
from inline.daemon.enforce import Enforcement
from inline.daemon.events import EventLog
from inline.daemon.faults import Faults
from inline.daemon.kernel_tables import KernelTables
from inline.daemon.pool import WorkerPool
from inline.daemon.restart import PAUSED_SECONDS, Inheritance
from inline.daemon.saved_state import Boot
from inline.daemon.worker_messages import Beat, ReceiveSamples
from inline.daemon.worker_slot import WorkerSlot
from inline.daemon.xdp import XdpService
from inline.engine.floods.flood import SAVED_FLOOD
from inline.errors import InlineError
from inline.filters.store import ManualFilters, operators_filters
from inline.kernel import ipvs
from inline.kernel.firewall import director, iptables
from inline.kernel.firewall.address_sets import Entry
from inline.kernel.firewall.filter_writer import FilterWriter
from inline.kernel.firewall.fragment_chains import drops_unfinished
from inline.kernel.firewall.fragments import FragmentFilters
from inline.kernel.firewall.install import Condition, Firewall, remove_firewall
from inline.kernel.firewall.pause import only_watches
from inline.kernel.firewall.set_writer import SetWriter
from inline.kernel.firewall.steering import SAMPLING_GUARD
from inline.kernel.nfqueue.counters import worker_counters
from inline.kernel.tools import LeftoverError
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.tasks import until_next

# However many ask for figures, the chains' counters are read no more often than this.
FRESH_SECONDS = 0.2
# Unasked, they are read only after so many packets. A queue that has overflowed gives its worker more.
WORTH_COUNTING = 512
# The kernel says cheaply whether a rule has changed, but each set must be listed.
SET_CHECK_SECONDS = 3.5
# IPVS tells nobody of a change, so its table is read every second, or less often if it is long.
SERVICES_READ_PER_SECOND = 200

XDP_SAMPLE_SECONDS = 0.25
CHOOSING_SECONDS = 1.5

REPAIRS = counter("inline_firewall_repairs_total", "Times the chains were found changed and put back.")
INTACT = gauge("inline_firewall_intact", "0 while the chains are damaged and cannot be put back.")

log = logging.getLogger(__name__)


class Dataplane:
    def __init__(self, rules: Rules, parser: str, allowed: Callable[[Rules], Awaitable[list[Entry]]]) -> None:
        self.xdp = XdpService()
        self.manual = ManualFilters(rules.gateway.state_dir)
        self.attacks = AttackService(rules, self._add_evidence)
        self.faults = Faults(self.attacks.fault)
        self.leases = Enforcement(
            rules, self.faults, [SetWriter(), FilterWriter(), FragmentFilters()], [self.xdp]
        )
        self.events = EventLog(self.faults)
        self.pool = WorkerPool(rules, parser, self._receive_beat, self.events.forget)
        self.repairs = 0
        self.is_intact = True
        self.gaps: list[director.Gap] = []
        self._rules = rules
        self._balanced: ipvs.Services = frozenset()
        self._ipvs_due = 0.0
        self._allowed = allowed
        self._evidence = EvidenceCollector()
        self._tables = KernelTables(self.faults)
        self._bypass_watch = BypassWatch(self.faults)
        self._firewall: Firewall | None = None
        self._families = iptables.families()
        self._fingerprint: object = None
        self._sets_due = 0.0
        self._activity_counted = 0
        self._counting = asyncio.Lock()
        self.counted_at = 0.0
        self._kernel_metrics: list[MetricSample] = []
        self._blocked: dict[
            tuple[str, ...], tuple[float, float]
        ] = {}  # the chains' last count, and their sum

    async def start(self, inheritance: Inheritance) -> None:
        await asyncio.to_thread(self.pool.saved.load, inheritance.saved_at, Boot.current())
        self.xdp.links.held = inheritance.xdp_links
        await self.apply(self._rules)

    async def replace_old_leases(self, inheritance: Inheritance) -> None:
        """The last step of taking over. The flood guard chooses its filters afresh, from what the chains see.

        They see nothing that the old XDP program drops, so the guard's time starts only now that it is gone.
        """
        saved = self.pool.saved.entries(SAMPLING_GUARD, inheritance.saved_at)
        if any(topic == SAVED_FLOOD for topic, *_ in saved):
            await asyncio.sleep(CHOOSING_SECONDS)
        self.leases.is_writing = True
        await self._apply_leases()

    async def pause(self) -> Inheritance:
        """Leave all at work, but unattended, while a new daemon starts."""
        await self.pool.pause()
        for step in (
            self.leases.prolong(PAUSED_SECONDS),
            self.pool.saved.write(),
        ):
            try:
                await step
            except InlineError as error:
                log.error("%s", error)
        return Inheritance(queues=self.pool.queues(), xdp_links=self.xdp.links.held)

    async def resume(self) -> None:
        """The new daemon has failed, so take back the queues, the XDP links and the chains."""
        await self.pool.resume()
        self.xdp.links.reclaim()
        await self.apply(self._rules)

    async def leave(self) -> None:
        """In place of `stop`, once the new daemon has taken over."""
        await self.pool.leave()
        await self.xdp.stop()

    async def apply(self, rules: Rules) -> None:
        """Queues are bound before a rule points at them, so one in use is found before anything changes."""
        balanced = ipvs.services()
        fitted = director.for_director(rules, balanced)
        await self.xdp.apply(fitted, self.pool.saved)
        await self.pool.share_syn_cache(self.xdp.maps.syn_cache if self.xdp.maps else None)
        await self.pool.start(fitted)
        firewall = self._firewall if self._firewall and rules is self._rules else Firewall(fitted)
        await self._fit(firewall, fitted, balanced)
        noted = self._firewall.notes if self._firewall else []
        async with self._counting:
            # New chains count from zero, so they are read before and again after.
            await self._count_unjudged()
            await asyncio.to_thread(firewall.install, await self._allowed(rules))
            self._firewall, self._rules, self._balanced = firewall, rules, balanced
            await self._apply_leases()
            self.pool.set_tracking(firewall.dns_is_tracked)
            await self.pool.apply(fitted)
            await self._count_unjudged()
        for note in firewall.notes:
            if note not in noted:
                log.info("%s", note)
        self._report_gaps(list(director.gaps(rules, balanced)))

    async def stop(self) -> None:
        """The chains go first, so that the workers can answer the last packets that were sent to them."""
        try:
            await self.xdp.stop()
            if self._firewall:
                await self.leases.stop()
                await asyncio.to_thread(remove_firewall)
        except LeftoverError as error:
            log.warning("%s", error)
        finally:
            await self.pool.stop()
            with contextlib.suppress(InlineError):  # the periodic write has said so
                await self.pool.saved.write()

    async def follow_ipvs(self) -> None:
        if time.monotonic() >= self._ipvs_due:
            self._ipvs_due = time.monotonic() + len(self._balanced) / SERVICES_READ_PER_SECOND
            if ipvs.services() != self._balanced:
                await self.apply(self._rules)
                log.info("IPVS's services have changed, and the chains with them")

    async def repair(self) -> bool:
        """Put the chains back, or fit them to the host's own new rules. Says whether either was needed."""
        fingerprint, now = iptables.fingerprint(*self._families), time.monotonic()
        if self.is_intact and fingerprint == self._fingerprint and now < self._sets_due:
            return False
        if fingerprint != self._fingerprint:
            await self.leases.refit(self.xdp, self._rules)
        self._fingerprint, self._sets_due = fingerprint, now + SET_CHECK_SECONDS
        found = await asyncio.to_thread(self._firewall.check) if self._firewall else Condition.INTACT
        if found == Condition.INTACT:
            self.is_intact = True
            return False
        if found == Condition.DAMAGED:
            self.is_intact = False
        try:
            await self.apply(self._rules)
        except InlineError as error:
            self.is_intact = False
            raise InlineError(
                f"the firewall was changed, and the chains cannot be put back: {error}"
            ) from None
        self.is_intact = True
        if found == Condition.DAMAGED:
            self.repairs += 1
            log.warning("another program changed the firewall, so Inline's chains have been put back")
        else:
            log.info("this host's own rules have changed, and Inline's chains with them")
        return True

    async def follow_the_clock(self) -> None:
        """The kernel ends a manual filter by the wall clock. The store knows how long each has left."""
        if self.manual.has_clock_stepped():
            await self.reload_filters()

    async def reload_filters(self) -> None:
        """Put a change in the store of manual filters into effect."""
        await self.manual.load()
        # The chains for filters are there only while something needs them.
        had_filters = self._firewall is not None and bool(self._firewall.rules.filter)
        if self._rules.floods or had_filters == bool(self._rules.filter or self.manual.tables()):
            await self._apply_leases()
        else:
            await self.apply(self._rules)

    async def relay_xdp_samples(self) -> None:
        """While the program is loaded. Quickly while there are any, since the flood guard waits for them."""
        while self.xdp.maps:
            samples = self.xdp.maps.take_samples()
            for slot in self.pool.slots if samples else ():
                if slot.kind == SAMPLING_GUARD and slot.process:
                    slot.process.offer(ReceiveSamples(samples))
            await asyncio.sleep(XDP_SAMPLE_SECONDS if samples else until_next(2 * XDP_SAMPLE_SECONDS))

    async def check_kernel_tables(self) -> None:
        if self._firewall:
            await self._tables.check(
                self._firewall.own_tracking, drops_unfinished(self._rules), only_watches(self._rules)
            )

    async def check_for_bypass(self) -> None:
        if self._firewall and self.is_intact:
            await self._bypass_watch.check(self._firewall.rules)

    async def count_if_busy(self) -> None:
        """Counting runs programs, which an idle daemon should not."""
        activity = self.pool.activity() + (self._firewall.blocked_so_far() if self._firewall else 0)
        is_busy = abs(activity - self._activity_counted) >= min(
            WORTH_COUNTING, self._rules.gateway.queue_length
        )
        if is_busy or not all(slot.process for slot in self.pool.slots):
            self._activity_counted = activity
            await self.count()

    async def count(self) -> None:
        """Bring the figures up to the moment of this call."""
        asked_at = time.monotonic()
        async with self._counting:
            if self.counted_at < asked_at:
                await asyncio.sleep(self.counted_at + FRESH_SECONDS - time.monotonic())
                self.counted_at = time.monotonic()
                await self._count_unjudged()
                with contextlib.suppress(InlineError):
                    if self._firewall:
                        self._kernel_metrics = await asyncio.to_thread(self._firewall.metrics)
                        await self.leases.count()

    def metrics(self) -> list[MetricSample]:
        own = [REPAIRS.sample(self.repairs), INTACT.sample(self.is_intact)]
        kernel = [*self.xdp.metrics(), *self._tables.metrics(), *self._blocked_metrics()]
        return [*self.pool.metrics(), *self.leases.metrics(), *kernel, *own]

    def _blocked_metrics(self) -> Iterator[MetricSample]:
        """A chain's count starts again with the chain, and XDP's does not, so their sum is kept here."""
        for sample in self._kernel_metrics:
            last, total = self._blocked.get(sample.labels, (0, 0))
            total += sample.value - (last if sample.value >= last else 0)
            self._blocked[sample.labels] = sample.value, total
            yield sample._replace(
                value=total + (self.xdp.dropped["blocked"] if "drop" in sample.labels else 0)
            )

    async def _fit(self, firewall: Firewall, rules: Rules, balanced: ipvs.Services) -> None:
        await self.manual.load()
        # Manual filters need the same chains to go into as static ones.
        firewall.rules = rules.but(filter=(*rules.filter, *self.manual.tables()))
        firewall.balanced = balanced

    async def _apply_leases(self) -> None:
        rules = director.for_director(self._rules, self._balanced)
        await self.leases.apply(rules, operators_filters(rules, self.manual.stored))

    def _report_gaps(self, gaps: list[director.Gap]) -> None:
        if faults := [str(gap) for gap in gaps if gap.is_fault]:
            self.faults.report("ipvs_unprotected", ". ".join(faults))
        else:
            self.faults.clear("ipvs_unprotected")
        known, self.gaps = self.gaps, [gap for gap in gaps if not gap.is_fault]
        for gap in self.gaps:
            if gap not in known:
                log.warning("%s", gap)

    async def _count_unjudged(self) -> None:
        if not (self._firewall and self.pool.slots):
            return
        before = await self.pool.poll(with_metrics=True)
        with contextlib.suppress(InlineError):  # `repair` reports a firewall that cannot be read
            sent = await asyncio.to_thread(self._firewall.queued)
            counters = worker_counters()
            for slot, after in (await self.pool.poll(with_metrics=False)).items():
                if slot in before and slot.queue in sent:
                    slot.read_kernel(counters.get(slot.queue))
                    missed = slot.shortfall.growth(before[slot], sent[slot.queue], after)
                    slot.count_unjudged(missed, self._rules.gateway.fail_open)

    def _receive_beat(self, slot: WorkerSlot, beat: Beat) -> None:
        self.leases.receive(slot, beat.leases)
        self.xdp.learn(beat.saved)
        for event in beat.events:
            self.events.receive(slot, event)
        self.attacks.receive(slot.name, beat.attacks)

    async def _add_evidence(self, worker: str, attack: Attack) -> None:
        if slot := next((each for each in self.pool.slots if each.name == worker), None):
            await self._evidence.add_evidence(attack, slot, self._rules)
