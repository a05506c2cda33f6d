"""Keeps the chains, the leases and the workers in step with the rules, and with the host as it changes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from inline.attacks.record import Attack
from inline.daemon.attack_evidence import EvidenceCollector
from inline.daemon.attacks import AttackService
from inline.daemon.drops import DropService
from inline.daemon.enforce import Enforcement
from inline.daemon.events import EventLog
from inline.daemon.faults import Faults
from inline.daemon.pool import ANSWER_SECONDS, WorkerPool
from inline.daemon.readings import Readings
from inline.daemon.restart import PAUSED_SECONDS, Inheritance
from inline.daemon.saved_state import Boot
from inline.daemon.worker_messages import Beat, GetHealthAt
from inline.daemon.worker_slot import WorkerSlot
from inline.daemon.xdp import FastPath
from inline.engine.floods.flood import SAVED_FLOOD
from inline.engine.floods.record_health import Health
from inline.errors import InlineError
from inline.filters.store import ManualFilters, operators_filters
from inline.kernel import ipvs
from inline.kernel.firewall import director, iptables
from inline.kernel.firewall.address_sets import Entry
from inline.kernel.firewall.filter_writer import FilterWriter
from inline.kernel.firewall.fragments import FragmentFilters
from inline.kernel.firewall.install import Condition, Firewall, remove_firewall
from inline.kernel.firewall.set_writer import SetWriter
from inline.kernel.firewall.steering import SAMPLING_GUARD
from inline.kernel.tools import LeftoverError
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.rules.values import IPNetwork

# The kernel says cheaply whether a rule has changed, but each set must be listed.
SET_CHECK_SECONDS = 3.5
# IPVS tells nobody of a change, so its table is read every second, or less often if it is long.
SERVICES_READ_PER_SECOND = 200

CHOOSING_SECONDS = 1.5

REPAIRS = counter("inline_firewall_repairs_total", "Times the chains were found changed and put back.")
INTACT = gauge("inline_firewall_intact", "0 while the chains are damaged and cannot be put back.")

log = logging.getLogger(__name__)


class Dataplane:
    def __init__(self, rules: Rules, parser: str, allowed: Callable[[Rules], Awaitable[list[Entry]]]) -> None:
        self.fast_path = FastPath()
        self.manual = ManualFilters(rules.gateway.state_dir)
        self.attacks = AttackService(rules, self._add_evidence, self._health_at)
        self.faults = Faults(self.attacks.fault)
        self.leases = Enforcement(
            rules, self.faults, [SetWriter(), FilterWriter(), FragmentFilters()], [self.fast_path]
        )
        self.events = EventLog(self.faults)
        self.pool = WorkerPool(rules, parser, self._receive_beat, self.events.forget)
        self.drops = DropService(rules, self.pool)
        self.leases.on_drops = self.drops.count_leased
        self.readings = Readings(self.pool, self.leases, self.fast_path, self.faults)
        self.repairs = 0
        self.is_intact = True
        self.gaps: list[director.Gap] = []
        self._rules = rules
        self._balanced: ipvs.Services = frozenset()
        self._ipvs_due = 0.0
        self._allowed = allowed
        self._evidence = EvidenceCollector()
        self._firewall: Firewall | None = None
        self._families = iptables.families()
        self._fingerprint: object = None
        self._sets_due = 0.0

    async def start(self, inheritance: Inheritance) -> None:
        await asyncio.to_thread(self.pool.saved.load, inheritance.saved_at, Boot.current())
        self.fast_path.links.held = inheritance.xdp_links
        await self.apply(self._rules)

    async def replace_old_leases(self, inheritance: Inheritance) -> None:
        """The last step of taking over. The flood guard chooses its filters afresh, from the sample."""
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
            self.drops.save(),
            self.pool.saved.write(),
        ):
            try:
                await step
            except InlineError as error:
                log.error("%s", error)
        self.fast_path.pause(PAUSED_SECONDS)
        return Inheritance(queues=self.pool.queues(), xdp_links=self.fast_path.links.held)

    async def resume(self) -> None:
        """The new daemon has failed, so take back the queues, the XDP links and the chains."""
        await self.pool.resume()
        self.fast_path.links.reclaim()
        await self.apply(self._rules)

    async def leave(self) -> None:
        """In place of `stop`, once the new daemon has taken over."""
        await self.pool.leave()
        await self._save_drops()
        await self.fast_path.stop(is_replaced=True)

    async def apply(self, rules: Rules) -> None:
        """Queues are bound before a rule points at them, so one in use is found before anything changes."""
        self.drops.apply(rules)
        balanced = ipvs.services()
        fitted = director.for_director(rules, balanced)
        await self.fast_path.apply(fitted, self.pool.saved)
        await self.pool.share_syn_cache(maps.syn_cache if (maps := self.fast_path.maps) else None)
        await self.pool.start(fitted)
        firewall = self._firewall if self._firewall and rules is self._rules else Firewall(fitted)
        await self._fit(firewall, fitted, balanced)
        noted = self._firewall.notes if self._firewall else []
        async with self.readings.while_chains_change():
            await asyncio.to_thread(firewall.install, await self._allowed(rules))
            self._firewall = self.readings.firewall = firewall
            self._rules, self._balanced = rules, balanced
            await self._apply_leases()
            self.pool.set_tracking(firewall.dns_is_tracked)
            await self.pool.apply(fitted)
        for note in firewall.notes:
            if note not in noted:
                log.info("%s", note)
        self._report_gaps(list(director.gaps(rules, balanced)))

    async def stop(self) -> None:
        """The chains go first, so that the workers can answer the last packets that were sent to them."""
        try:
            with contextlib.suppress(InlineError):
                await self.leases.count()
            await self._save_drops()  # while the workers still have their episodes
            await self.fast_path.stop()
            if self._firewall:
                await self.leases.stop()
                await asyncio.to_thread(remove_firewall)
        except LeftoverError as error:
            log.warning("%s", error)
        finally:
            await self.pool.stop()
            await self._save_drops()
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
            await self.leases.refit(self.fast_path, self._rules)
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
        """A manual filter's expiry is a wall time. The store knows how long each has left."""
        if self.manual.has_clock_stepped():
            await self.reload_filters()

    async def take_shared_filters(self) -> None:
        """A filter that this kernel refuses would keep every later one out too, so it is dropped here."""
        known = {each.id for each in self.manual.stored}
        try:
            await self.reload_filters()
        except InlineError as error:
            log.error("the manual filters that have just come from Kafka are left out: %s", error)
            await asyncio.to_thread(self.manual.store.delete, lambda each: each.id not in known, logged=False)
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

    async def check_for_bypass(self) -> None:
        if self.is_intact:
            await self.readings.check_for_bypass()

    def metrics(self) -> list[MetricSample]:
        return [*self.readings.metrics(), REPAIRS.sample(self.repairs), INTACT.sample(self.is_intact)]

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

    def _receive_beat(self, slot: WorkerSlot, beat: Beat) -> None:
        self.leases.receive(slot, beat.leases)
        self.fast_path.learn(beat.saved)
        for event in beat.events:
            self.events.receive(slot, event)
        self.attacks.receive(slot.name, beat.attacks)
        self.drops.receive(beat.drops)

    async def _save_drops(self) -> None:
        try:
            await self.drops.save()
        except InlineError as error:
            log.error("%s", error)

    async def _health_at(self, networks: list[IPNetwork]) -> list[list[Health]]:
        for slot in self.pool.slots:
            if slot.kind == SAMPLING_GUARD and slot.process:
                with contextlib.suppress(InlineError):
                    answer = await slot.process.ask(GetHealthAt(networks), ANSWER_SECONDS)
                    return [[Health(*row) for row in rows] for rows in answer or ()]
        return []

    async def _add_evidence(self, worker: str, attack: Attack) -> None:
        if slot := next((each for each in self.pool.slots if each.name == worker), None):
            await self._evidence.add_evidence(attack, slot, self._rules)
