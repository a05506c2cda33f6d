"""Keeps a worker at every queue, and sends commands to them all."""

import asyncio
import contextlib
import functools
import logging
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from inline.child import START_SECONDS, Child, ChildGoneError, keep_running
from inline.daemon.restart import Inheritance
from inline.daemon.saved_state import SavedState
from inline.daemon.stats import WorkerMetrics
from inline.daemon.worker_messages import (
    WORKER,
    Apply,
    Beat,
    Command,
    GetCounts,
    ReceivePeerUpdates,
    SetTracking,
    Start,
    TakeOver,
    WorkerProcess,
)
from inline.daemon.worker_slot import WorkerSlot, open_queue
from inline.errors import InlineError
from inline.kernel.firewall.install import queue_numbers
from inline.kernel.firewall.steering import SAMPLING_GUARD
from inline.kernel.nfqueue.counters import worker_counters
from inline.kernel.xdp.maps import SharedCache
from inline.metrics import MetricSample
from inline.rules import Rules

ANSWER_SECONDS = 0.5
# Packets wait this long for a lost worker's successor. After that, new ones follow `fail_open`.
HANDOVER_SECONDS = 0.5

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
        self._handovers: dict[WorkerSlot, asyncio.TimerHandle] = {}
        self._inheritance = Inheritance()
        self._spare: WorkerProcess | None = None
        self._dns_is_tracked = True
        self._syn_cache: SharedCache | None = None

    def inherit(self, inheritance: Inheritance) -> None:
        """Each queue will be taken over from the worker that has it now."""
        self._inheritance = inheritance

    async def start(self, rules: Rules) -> None:
        """Bind every queue that these rules need and that is not bound yet; on a fault, none of them.

        A worker that has replaced an inherited one stays all the same, since there is no going back.
        """
        inherited = set(self._inheritance.children)
        bound = {slot.queue for slot in self.slots}
        slots = [slot for slot in _slots_for(rules) if slot.queue not in bound]
        results = await asyncio.gather(*(self._fill(slot, rules) for slot in slots), return_exceptions=True)
        faults = [result for result in results if isinstance(result, BaseException)]
        kept = [slot for slot in slots if not faults or (slot.process and slot.name in inherited)]
        await asyncio.gather(*(self._release(slot) for slot in slots if slot not in kept))
        self.slots += kept
        self._keepers |= {slot: asyncio.create_task(self._keep(slot)) for slot in kept}
        if faults:
            raise faults[0]

    async def rehearse(self, rules: Rules) -> Rules:
        """Fail as `start` would, but take no queue.

        Returns the rules as near as the old workers can serve them: with no more workers than there are, and
        failing open if they have a guard that no worker runs yet.
        """
        slots = _slots_for(rules)
        for slot in {slot.kind: slot for slot in slots}.values():
            await (await self._prepare(slot, rules)).reap()
        queued = [slot for slot in slots if slot.kind != SAMPLING_GUARD]
        added = [slot for slot in queued if slot.queue not in self._inheritance.queues]
        for slot in added:
            open_queue(slot.kind, slot.queue, rules.gateway, None).close()
        running = Counter(slot.kind for slot in queued if slot not in added)
        has_new_guard = any(slot.kind not in running for slot in added)
        workers, fail_open = max(running.values(), default=1), rules.gateway.fail_open or has_new_guard
        return rules.but(gateway=rules.gateway.but(workers=workers, fail_open=fail_open))

    async def bequeath(self, inheritance: Inheritance) -> None:
        """Leave the workers at work and the queues bound, for the program that this one will execute."""
        await self._stop_keeping(self.slots)
        if self._spare:
            await self._spare.reap()
        inheritance.queues |= self.queues()
        inheritance.saved_at = time.monotonic()
        inheritance.children |= {slot.name: slot.process.bequeath() for slot in self.slots if slot.process}

    def queues(self) -> dict[int, int]:
        """The descriptor of each bound queue."""
        return {slot.queue: slot.binding.fileno() for slot in self.slots if slot.binding}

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
                self._keepers[slot] = asyncio.create_task(self._keep(slot))

    def set_tracking(self, dns_is_tracked: bool) -> None:
        self._dns_is_tracked = dns_is_tracked
        for slot in self.slots:
            if slot.process:
                slot.process.send(SetTracking(dns_is_tracked))

    async def stop_slots(self, slots: list[WorkerSlot]) -> None:
        self.slots = [slot for slot in self.slots if slot not in slots]
        await self._stop_keeping(slots)
        await asyncio.gather(*map(self._release, slots))
        if not self.slots and (spare := self._spare):
            self._spare = None
            await spare.reap()

    async def stop(self) -> None:
        await self.stop_slots(self.slots)

    async def keep_a_spare(self) -> None:
        """A process that has done its imports takes over a queue in a fraction of the time."""
        if self.slots and (self._spare is None or self._spare.is_gone):
            if dead := self._spare:
                await dead.reap()
            self._spare = await Child.spawn(WORKER)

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
        if slot.binding:
            slot.binding.set_fail_open(self._rules.gateway.fail_open)
        # One that does not answer is replaced, and its successor starts with these rules.
        with contextlib.suppress(ChildGoneError):
            if slot.process:
                await slot.process.ask(Apply(slot.share_of(self._rules)), WORKER.hung_seconds)

    async def _stop_keeping(self, slots: list[WorkerSlot]) -> None:
        keepers = [self._keepers.pop(slot) for slot in slots]
        for keeper in keepers:
            keeper.cancel()
        await asyncio.gather(*keepers, return_exceptions=True)

    async def _prepare(self, slot: WorkerSlot, rules: Rules) -> WorkerProcess:
        """A process that has built the slot's engine, and waits for the queue."""
        spare, self._spare = self._spare, None
        process = spare if spare and not spare.is_gone else await Child.spawn(WORKER)
        process.signal(signal.SIGCONT)  # whatever stopped the last worker may have stopped the spare too
        is_inherited = slot.name in self._inheritance.children
        saved = self.saved.entries(
            slot.kind, self._inheritance.saved_at if is_inherited else time.monotonic()
        )
        start = Start(slot.kind, slot.queue, slot.share_of(rules), self.saved.seed, self._parser, saved)
        async with _starting(slot, process):
            await process.ask(start, START_SECONDS)
        return process

    async def _fill(self, slot: WorkerSlot, rules: Rules) -> WorkerProcess:
        process = await self._prepare(slot, rules)
        process.on_beat = functools.partial(self._receive_beat, slot)
        async with _starting(slot, process):
            # As late as can be, because from here packets wait until the new worker reads them.
            await self._inheritance.retire(slot.name)
            if slot.process:
                await self.poll(with_metrics=True)
                await slot.process.stop()
                self._vacate(slot)
            if slot.kind != SAMPLING_GUARD and slot.binding is None:
                inherited = self._inheritance.queues.pop(slot.queue, None)
                slot.binding = open_queue(slot.kind, slot.queue, rules.gateway, inherited)
            cache = self._syn_cache if slot.kind == "tcp" else None
            process.share([*([slot.binding.fileno()] if slot.binding else []), *(cache[:1] if cache else [])])
            await process.ask(TakeOver(cache.size if cache else 0), START_SECONDS)
        if handover := self._handovers.pop(slot, None):
            handover.cancel()
        slot.set_length(rules.gateway.queue_length)
        slot.process = process
        self.set_tracking(self._dns_is_tracked)
        return process

    async def _keep(self, slot: WorkerSlot) -> None:
        reap, replace = functools.partial(self._reap, slot), functools.partial(self._replace, slot)
        await keep_running(slot.process, reap, replace)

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
        self._handovers[slot] = asyncio.get_running_loop().call_later(HANDOVER_SECONDS, self._give_up, slot)
        process.on_beat = None
        self._vacate(slot)
        ending = await asyncio.shield(process.reap())
        log.error("worker %s (process %d) %s; starting another", slot.name, process.pid, ending)

    def _give_up(self, slot: WorkerSlot) -> None:
        if slot.binding:
            slot.binding.set_fail_open(self._rules.gateway.fail_open)  # the strangers' queue may not have
        slot.set_length(0)

    async def _release(self, slot: WorkerSlot) -> None:
        self._handovers.pop(slot, None)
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


@contextlib.asynccontextmanager
async def _starting(slot: WorkerSlot, process: WorkerProcess) -> AsyncIterator[None]:
    """Whatever goes wrong, the process is not left behind."""
    try:
        yield
    except BaseException as error:
        await process.reap()
        if isinstance(error, ChildGoneError):
            raise InlineError(f"worker {slot.name} did not start: {error}") from None
        raise


def _as_samples(rows: Iterable[tuple[str, list[str], float]]) -> list[MetricSample]:
    return [MetricSample(metric, tuple(labels), value) for metric, labels, value in rows]
