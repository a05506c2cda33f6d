"""Keeps a worker at every queue, and sends commands to them all."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from inline.child import START_SECONDS, Child, ChildGoneError, keep_running
from inline.daemon.restart import Inheritance, OldDaemon
from inline.daemon.saved_state import SavedState
from inline.daemon.stats import UnjudgedCounter, WorkerMetrics
from inline.daemon.worker_messages import (
    WORKER,
    Apply,
    Beat,
    Command,
    GetCounts,
    Ping,
    ReceivePeerUpdates,
    Release,
    Resume,
    SetTracking,
    Start,
    TakeOver,
    WorkerProcess,
)
from inline.daemon.worker_slot import WorkerSlot
from inline.errors import InlineError
from inline.kernel.firewall.install import queue_numbers
from inline.kernel.firewall.steering import SAMPLING_GUARD
from inline.kernel.nfqueue.counters import worker_counters
from inline.kernel.xdp.maps import SharedCache
from inline.metrics import MetricSample
from inline.rules import Rules
from inline.tasks import cancel_all

ANSWER_SECONDS = 0.5
# Packets wait this long for a lost worker's successor. After that, new ones follow `fail_open`.
HOLD_SECONDS = 0.5
RESUME_TRIES = 20
RESUME_PAUSE_SECONDS = 0.05

log = logging.getLogger(__name__)


class WorkerPool:
    def __init__(
        self,
        rules: Rules,
        parser: str,
        on_beat: Callable[[WorkerSlot, Beat], None],
        on_loss: Callable[[WorkerSlot], None],
    ) -> None:
        self.slots: list[WorkerSlot] = []
        self._rules = rules
        self._parser = parser
        self._on_beat = on_beat
        self._on_loss = on_loss
        self.saved = SavedState(rules.gateway.state_dir.absolute())
        self._metrics = WorkerMetrics()
        self._keepers: dict[WorkerSlot, asyncio.Task[None]] = {}
        self._hold_timers: dict[WorkerSlot, asyncio.TimerHandle] = {}
        self._old: tuple[OldDaemon, Inheritance] | None = None
        self._spares: list[WorkerProcess] = []
        self._host_uses_conntrack = True
        self._syn_cache: SharedCache | None = None

    async def start(self, rules: Rules) -> None:
        """Bind every queue that these rules need and that is not bound yet; on a fault, none of them."""
        bound = {slot.queue for slot in self.slots}
        slots = [slot for slot in _slots_for(rules) if slot.queue not in bound]
        results = await asyncio.gather(*(self._fill(slot, rules) for slot in slots), return_exceptions=True)
        if faults := [result for result in results if isinstance(result, BaseException)]:
            await asyncio.gather(*map(self._close, slots))
            raise faults[0]
        self.slots += slots
        self._start_keeping(slots)

    @contextlib.contextmanager
    def taking_over(self, old: OldDaemon | None, inheritance: Inheritance) -> Iterator[None]:
        """Within this, `start` takes each queue from the old daemon's worker."""
        self._old = (old, inheritance) if old else None
        yield
        self._old = None
        for descriptor in inheritance.queues.values():  # the new rules have no use for these
            os.close(descriptor)

    async def require_healthy(self) -> None:
        """Raises InlineError if any worker has failed so far."""
        answers = await self.ask_all(Ping(), START_SECONDS)
        for slot in self.slots:
            if slot not in answers or slot.restarts.total():
                raise InlineError(f"worker {slot.name} failed at once; the log may say why")

    async def pause(self) -> None:
        """Replace no worker, because a new daemon is about to."""
        await self._stop_keeping(self.slots)
        for slot in list(self._hold_timers):
            self._stop_holding(slot)

    async def release(self, name: str) -> None:
        """That worker stops reading. One that does not say so in time is killed, and replaced by `resume`."""
        for slot in self.slots:
            if slot.name == name and slot.process:
                try:
                    await slot.process.ask(Release(), WORKER.hung_seconds)
                except ChildGoneError:
                    await slot.process.reap()

    async def resume(self) -> None:
        await asyncio.gather(*map(self._resume, self.slots))
        self._start_keeping(self.slots)

    async def leave(self) -> None:
        """The new daemon has the queues now, and the defences that our workers knew of have not ended."""
        for slot in self.slots:
            if slot.process:
                await slot.process.reap()
            slot.close()
        await self._reap_spares()

    def queues(self) -> dict[int, int]:
        """The descriptor of each bound queue."""
        return {slot.queue: slot.link.fileno() for slot in self.slots if slot.link}

    def activity(self) -> int:
        """Grows with every packet that a worker takes from a queue. A sample has no verdict to miss."""
        return sum(slot.taken(slot.received) for slot in self.slots if slot.kind != SAMPLING_GUARD)

    async def apply(self, rules: Rules) -> None:
        """Give the workers new rules, and stop those that the rules leave without work."""
        needed = {queue for queues in queue_numbers(rules).values() for queue in queues}
        await self.stop_slots([slot for slot in self.slots if slot.queue not in needed])
        self._rules = rules
        await asyncio.gather(*map(self._send_rules, self.slots))

    async def share_syn_cache(self, cache: SharedCache | None) -> None:
        """A worker can be given it only as it starts, so those that are at work are replaced."""
        before, self._syn_cache = self._syn_cache, cache
        if cache is None or cache is before:
            return
        for slot in [each for each in self.slots if each.kind == "tcp"]:
            await self._stop_keeping([slot])
            try:
                await self._fill(slot, self._rules)
            finally:
                self._start_keeping([slot])

    def set_tracking(self, host_uses_conntrack: bool) -> None:
        self._host_uses_conntrack = host_uses_conntrack
        for slot in self.slots:
            if slot.process:
                slot.process.send(SetTracking(host_uses_conntrack))

    async def stop_slots(self, slots: list[WorkerSlot]) -> None:
        self.slots = [slot for slot in self.slots if slot not in slots]
        await self._stop_keeping(slots)
        await asyncio.gather(*map(self._close, slots))
        if not self.slots:
            await self._reap_spares()

    async def stop(self) -> None:
        await self.stop_slots(self.slots)

    async def add_spares(self, rules: Rules) -> None:
        """One for each worker of these rules. Returns once they have done their imports."""
        self._spares += [await Child.spawn(WORKER) for _ in _slots_for(rules)]
        await asyncio.gather(*(spare.ask(Ping(), START_SECONDS) for spare in self._spares))

    async def keep_a_spare(self) -> None:
        """A process that has done its imports takes over a queue in a fraction of the time."""
        if self.slots and all(spare.is_gone for spare in self._spares):
            await self._reap_spares()
            self._spares.append(await Child.spawn(WORKER))

    async def ask_all(self, command: Command, within: float = ANSWER_SECONDS) -> dict[WorkerSlot, Any]:
        """The answers of those who gave one in time."""
        answers = {}

        async def ask(slot: WorkerSlot, process: WorkerProcess) -> None:
            with contextlib.suppress(ChildGoneError):
                answers[slot] = await process.ask(command, within)

        await asyncio.gather(*(ask(slot, slot.process) for slot in self.slots if slot.process))
        return answers

    async def poll(self, *, with_metrics: bool) -> dict[WorkerSlot, int]:
        """How many packets each queue has taken in, for each one whose figure is certain just now."""
        vacant = [slot for slot in self.slots if slot.process is None]
        counters = worker_counters() if vacant else {}
        taken = {slot: slot.taken(counters[slot.queue].waiting) for slot in vacant if slot.queue in counters}
        for slot, report in (await self.ask_all(GetCounts(with_metrics))).items():
            if slot.process:
                taken[slot] = slot.taken(report["received"] + report["waiting"])
                slot.received = max(slot.received, report["received"])
                if with_metrics:
                    self._metrics.update(slot.name, _as_samples(report["metrics"]))
        return taken

    def metrics(self) -> list[MetricSample]:
        counters = worker_counters() if self.slots else {}
        samples = self._metrics.metrics()
        for slot in self.slots:
            slot.read_kernel(counters.get(slot.queue))
            samples += slot.metrics(self._rules)
        return samples

    async def _send_rules(self, slot: WorkerSlot) -> None:
        if slot.process:
            # One that hangs is replaced, and its successor starts with these rules.
            with contextlib.suppress(ChildGoneError):
                await slot.process.ask(Apply(slot.share_of(self._rules)), START_SECONDS)
        elif slot not in self._hold_timers:
            slot.stop_holding(self._rules.gateway.fail_open)

    async def _resume(self, slot: WorkerSlot) -> None:
        """A worker that binds for itself is refused until the killed daemon's worker has quite ended."""
        slot.missed = UnjudgedCounter()  # that worker's packets were judged, though not by ours
        if process := slot.process:
            for _ in range(RESUME_TRIES):
                with contextlib.suppress(InlineError):
                    await process.ask(Resume(), WORKER.hung_seconds)
                    return
                if process.is_gone:
                    return
                await asyncio.sleep(RESUME_PAUSE_SECONDS)
            process.signal(signal.SIGKILL)

    def _start_keeping(self, slots: list[WorkerSlot]) -> None:
        for slot in slots:
            reap, replace = functools.partial(self._reap, slot), functools.partial(self._replace, slot)
            self._keepers[slot] = asyncio.create_task(keep_running(slot.process, reap, replace))

    async def _stop_keeping(self, slots: list[WorkerSlot]) -> None:
        await cancel_all([self._keepers.pop(slot) for slot in slots])

    async def _reap_spares(self) -> None:
        while self._spares:
            await self._spares.pop().reap()

    async def _fill(self, slot: WorkerSlot, rules: Rules) -> WorkerProcess:
        """The engine is built first, so that packets wait only while the queue itself changes hands."""
        old, inheritance = self._old if self._old and slot not in self.slots else (None, Inheritance())
        spare = self._spares.pop() if self._spares and not self._spares[-1].is_gone else None
        process = spare or await Child.spawn(WORKER)
        process.signal(signal.SIGCONT)  # whatever stopped the last worker may have stopped the spare too
        process.on_beat = functools.partial(self._receive_beat, slot)
        saved = self.saved.entries(slot.kind, inheritance.saved_at)
        start = Start(slot.kind, slot.queue, slot.share_of(rules), self.saved.seed, self._parser, saved)
        try:
            await process.ask(start, START_SECONDS)
            if slot.process:
                await self.poll(with_metrics=True)
                await slot.process.stop()
                self._vacate(slot)
            async with old.releasing(slot.name) if old else contextlib.nullcontext():
                if slot.link is None:
                    slot.bind(rules.gateway.fail_open, inheritance.queues.pop(slot.queue, None))
                await self._give_queue(slot, process)
        except BaseException as error:
            await process.reap()
            if isinstance(error, ChildGoneError):
                raise InlineError(f"worker {slot.name} did not start: {error}") from None
            raise
        slot.process = process
        process.send(SetTracking(self._host_uses_conntrack))
        return process

    async def _give_queue(self, slot: WorkerSlot, process: WorkerProcess) -> None:
        if self._parser == "scapy":  # netfilterqueue binds for itself
            slot.close()
        cache = self._syn_cache if slot.kind == "tcp" else None
        process.share([*([slot.link.fileno()] if slot.link else []), *(cache[:1] if cache else [])])
        self._cancel_hold_timer(slot)  # or it could undo the length that the worker sets
        try:
            await process.ask(TakeOver(cache.size if cache else 0), START_SECONDS)
            await process.ask(Ping(), START_SECONDS)
        except InlineError:
            if slot in self.slots:
                self._stop_holding(slot)
            raise

    async def _replace(self, slot: WorkerSlot) -> WorkerProcess:
        rules = self._rules
        try:
            process = await self._fill(slot, rules)
        except InlineError as error:
            raise InlineError(f"worker {slot.name} could not be replaced: {error}") from None
        if rules is not self._rules:  # a reload came while it was starting
            await self._send_rules(slot)
        log.info("worker %s is judging again", slot.name)
        return process

    async def _reap(self, slot: WorkerSlot, process: WorkerProcess) -> None:
        slot.restarts["hung" if process.has_hung else "crashed"] += 1
        loop = asyncio.get_running_loop()
        self._hold_timers[slot] = loop.call_later(HOLD_SECONDS, self._stop_holding, slot)
        process.on_beat = None
        self._vacate(slot)
        ending = await asyncio.shield(process.reap())
        log.error("worker %s (process %d) %s; starting another", slot.name, process.pid, ending)

    def _stop_holding(self, slot: WorkerSlot) -> None:
        self._cancel_hold_timer(slot)
        slot.stop_holding(self._rules.gateway.fail_open)

    def _cancel_hold_timer(self, slot: WorkerSlot) -> None:
        if timer := self._hold_timers.pop(slot, None):
            timer.cancel()

    async def _close(self, slot: WorkerSlot) -> None:
        self._cancel_hold_timer(slot)
        if slot.process:
            await slot.process.stop()
        self._vacate(slot)
        slot.close()

    def _vacate(self, slot: WorkerSlot) -> None:
        slot.vacate()
        self._metrics.retire(slot.name)
        self._on_loss(slot)

    async def _receive_beat(self, slot: WorkerSlot, beat: Beat) -> None:
        slot.received = beat.received
        self.saved.save(slot.kind, beat.saved, time.monotonic())
        if beat.peer_updates:
            for other in self.slots:
                if other is not slot and other.process:
                    other.process.offer(ReceivePeerUpdates(beat.peer_updates))
        self._on_beat(slot, beat)


def _slots_for(rules: Rules) -> list[WorkerSlot]:
    numbers = queue_numbers(rules).items()
    return [WorkerSlot(kind, index, queue) for kind, queues in numbers for index, queue in enumerate(queues)]


def _as_samples(rows: Iterable[tuple[str, list[str], float]]) -> list[MetricSample]:
    return [MetricSample(metric, tuple(labels), value) for metric, labels, value in rows]
