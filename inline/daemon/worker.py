"""A worker process: one queue, one engine, and a loop that waits for nothing but packets.

The supervisor runs this module with one end of a socket pair. The process does its slow imports,
then idles as a spare until the `Start` command says which queue it is for. It builds its engine, and only
then is given the queue, so that packets never wait for that.
"""

import contextlib
import gc
import mmap
import os
import select
import signal
import sys
import time
from typing import Any

from inline.child import Parent
from inline.daemon.overload import Overload
from inline.daemon.packet_sampler import QueueSampler
from inline.daemon.stats import Turns
from inline.daemon.worker_messages import (
    Apply,
    Beat,
    Charge,
    Command,
    GetCounts,
    GetEpisodes,
    GetHealth,
    GetHealthAt,
    GetHeaviest,
    GetPackets,
    GetServices,
    Ping,
    ReceivePeerUpdates,
    ReceiveSamples,
    Release,
    Resume,
    SetTracking,
    Start,
)
from inline.daemon.worker_slot import queues_of
from inline.engine.engine import Engine
from inline.engine.events import Saved
from inline.engine.floods.guard import FloodGuard
from inline.engine.floods.record_health import health_at
from inline.engine.guards import GUARDS
from inline.engine.tcp.guard import TcpGuard
from inline.errors import InlineError
from inline.kernel import privileges
from inline.kernel.enforcer import offered
from inline.kernel.nflog import PacketLog
from inline.kernel.nfqueue.binding import Limit
from inline.kernel.nfqueue.callback_queue import CallbackQueue
from inline.kernel.nfqueue.counters import worker_counters
from inline.kernel.nfqueue.queue import BATCH, BaseQueue, Queue
from inline.kernel.privileges import Capability
from inline.units import MILLISECOND, SECOND
from inline.wire.address import address_of
from inline.wire.packet import UDP

TICK_NS = SECOND // 10
# With no packet for a while, it wakes less often, so that an idle gateway costs next to nothing.
IDLE_AFTER_NS = 2 * SECOND
IDLE_TICK_NS = SECOND
LAST_DRAIN_NS = SECOND // 2
# Waking costs as much as judging ten packets. So in a flood the next ones gather for a moment.
GATHER_SECONDS = 0.0005


class Worker:
    def __init__(self, parent: Parent, start: Start, engine: Engine, queue: BaseQueue | PacketLog) -> None:
        self._parent = parent
        self._number = start.queue
        self._engine = engine
        self._queue = queue
        self._poll = select.poll()
        self._poll.register(queue, select.POLLIN)
        self._poll.register(parent, select.POLLIN)
        self._sampler = QueueSampler(queue)
        self._turns = Turns(time.thread_time_ns())
        self._overload = Overload(start.rules, has_strangers=len(queues_of(start.kind, start.queue)) > 1)
        self._active_at = self._started_at = time.monotonic_ns()
        self._is_released = False
        self._stopping = False
        self._has_chains = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._stop_soon)
        self._limit_queues(time.monotonic_ns())
        try:
            self._loop()
            deadline = time.monotonic_ns() + LAST_DRAIN_NS
            while self._drain() and time.monotonic_ns() < deadline:
                pass
        finally:
            self._queue.close()

    def _stop_soon(self, *_: object) -> None:
        self._stopping = True

    def _loop(self) -> None:
        engine, parent = self._engine, self._parent
        ticked_at = time.monotonic_ns()
        wait_ms = waited = judged = 0
        while not self._stopping:
            asleep_at = time.monotonic_ns()
            if 0 < judged < BATCH and engine.journal.attacks and self._overload.may_gather(asleep_at):
                time.sleep(GATHER_SECONDS)
            ready, judged = self._poll.poll(wait_ms), 0
            waited += time.monotonic_ns() - asleep_at
            for descriptor, _ in ready:
                if descriptor == parent.fileno():
                    for ticket, command in parent.receive():
                        self._apply(ticket, command)
                else:
                    judged = self._drain()
                    self._active_at = time.monotonic_ns()
            now = time.monotonic_ns()
            if isinstance(queue := self._queue, BaseQueue):
                self._overload.end_turn(queue.full_batches, queue.received, time.thread_time_ns(), now)
                if queue.full_batches:
                    self._limit_queues(now)
            interval = TICK_NS if now - self._active_at < IDLE_AFTER_NS else IDLE_TICK_NS
            # On multiples of the interval, where the supervisor is awake anyway.
            if ticked := now // interval > ticked_at // interval:
                self._tick(now - ticked_at, waited, now)
                ticked_at, waited = now, 0
            has_unsent = self._send(ticked or engine.is_urgent())
            wait_ms = 5 if has_unsent else (interval - now % interval) // MILLISECOND + 1
            self._turns.end(time.thread_time_ns(), now)

    def _drain(self) -> int:
        if self._is_released:
            return 0
        if isinstance(self._queue, PacketLog):
            return self._queue.drain(self._engine)
        return self._queue.drain(self._engine, self._overload.most_replies)

    def _limit_queues(self, now: int) -> None:
        if isinstance(self._queue, BaseQueue) and not self._is_released:
            self._queue.set_limits(self._overload.limits(now))

    def _tick(self, elapsed: int, waited: int, now: int) -> None:
        queue, overload = self._queue, self._overload
        self._sampler.collect(now)
        if self._is_released:  # the guards would take the quiet for the end of every flood
            return
        self._engine.context.is_behind = overload.is_behind
        # The flood guard takes what it finds at its first tick for usual, so that must follow the chains.
        if self._has_chains or queue.received or isinstance(queue, BaseQueue):
            self._engine.tick(now)
        if overload.may_overflow(now) and (counters := worker_counters().get(self._number)):
            overload.note_overflow(elapsed, counters.dropped_queue_full)
        if isinstance(queue, BaseQueue) and queue.has_local_packets:
            queue.has_local_packets = False
            overload.note_local_packets(elapsed, waited, now)
        self._limit_queues(now)

    def _send(self, beat_is_due: bool) -> bool:
        """Whether more is waiting to be sent. While nobody reads, it waits in the capped journal."""
        if not self._parent.flush():
            return True
        if beat_is_due:
            self._parent.beat(self._beat())
        elif self._sampler.finished:
            self._parent.answer(*self._sampler.next_piece())
        return bool(self._sampler.finished) or not self._parent.flush()

    def _beat(self) -> Beat:
        journal = self._engine.journal
        return Beat(
            self._queue.received,
            journal.take_events(),
            self._engine.leases.take_unsent(),
            self._engine.take_peer_updates(),
            journal.take_saved(),
            journal.take_attack_reports(time.monotonic_ns()),
            journal.drops.take(),
        )

    def _apply(self, ticket: int, command: Command) -> None:
        engine, now = self._engine, time.monotonic_ns()
        answer: object = None
        match command:
            case Release() if not self._is_released:
                self._poll.unregister(self._queue)
                self._queue.detach()
                self._is_released = True
            case Resume() if self._is_released:
                try:
                    self._queue.attach()
                except InlineError as error:
                    self._parent.refuse(ticket, str(error))
                    return
                self._poll.register(self._queue, select.POLLIN)
                self._is_released = False
            case Apply(rules):
                engine.apply(rules)
                if not self._has_chains:
                    self._has_chains = True
                    engine.tick(now)
                self._overload.apply(rules)
                self._limit_queues(now)
            case SetTracking(host_uses_conntrack) if isinstance(self._queue, BaseQueue):
                self._queue.host_uses_conntrack = host_uses_conntrack
            case ReceivePeerUpdates(updates):
                for update in updates:
                    engine.receive(update, now)
            case Charge(counts):
                for dropped in counts:
                    engine.charge(dropped, now)
            case ReceiveSamples(samples) if isinstance(self._queue, PacketLog):
                self._active_at = now
                for sample in samples:
                    self._queue.read_dropped(engine, sample)
            case GetCounts(with_metrics):
                answer = self._counts(with_metrics)
            case GetHeaviest(since, most):
                answer = engine.journal.history.heaviest(since, most)
            case GetEpisodes(address):
                history = engine.journal.history
                episodes = history.about(engine.context.nat64.client(address_of(address)))
                answer = episodes, self._started_at, history.evicted_until
            case GetServices() if isinstance(guard := engine.guards.get("floods"), FloodGuard):
                answer = guard.list_services(now)
            case GetHealth(most) if isinstance(guard := engine.guards.get("floods"), FloodGuard):
                answer = guard.services.health(most, now)
            case GetHealthAt(networks) if isinstance(guard := engine.guards.get("floods"), FloodGuard):
                answer = [health_at(each, guard.services, now) for each in networks]
            case GetPackets(wanted, deadline, only_limited):
                self._active_at = now
                self._sampler.request(ticket, wanted, deadline, now, only_limited=only_limited)
                return  # answered once the packets have come
        self._parent.answer(ticket, answer)

    def _counts(self, with_metrics: bool) -> dict[str, Any]:
        """Between two drains no packet is half answered, so `waiting` and `received` never overlap."""
        counters = worker_counters().get(self._number)
        return {
            "received": self._queue.received,
            "waiting": counters.waiting if counters else 0,
            "metrics": [*self._engine.metrics(), self._turns.sample()] if with_metrics else None,
        }


def _build_engine(start: Start) -> Engine:
    rules = start.rules
    engine = Engine(rules, offered, start.seed, start.parser, rules.gateway.workers, only=start.kind)
    guard, now = engine.guards[start.kind], time.monotonic_ns()
    try:
        for entry in start.saved:
            guard.restore(Saved(*entry), now)
    except Exception as error:  # an entry that stopped this worker would stop every successor too
        print(f"the saved state could not all be restored: {error!r}", file=sys.stderr)
    start.saved.clear()
    # Left to the collector, everything imported so far would be walked in one long pause.
    gc.freeze()
    return engine


def _open_queue(start: Start, descriptors: list[int]) -> BaseQueue | PacketLog:
    numbers, gateway = queues_of(start.kind, start.queue), start.rules.gateway
    limit = Limit(gateway.queue_length, gateway.fail_open)
    whole_datagrams = GUARDS[start.kind].protocol == UDP
    if not numbers:
        return PacketLog()
    if descriptors:
        return Queue(numbers, limit, whole_datagrams, *descriptors)
    return CallbackQueue(numbers, limit, whole_datagrams)


def serve(parent: Parent) -> None:
    ticket, start = parent.wait_for_command()
    if isinstance(start, Ping):
        parent.answer(ticket)
        ticket, start = parent.wait_for_command()
    try:
        engine = _build_engine(start)
        parent.answer(ticket)
        descriptors = parent.wait_for_descriptors(most=2)
        ticket, take_over = parent.wait_for_command()
        if take_over.syn_cache_size and isinstance(guard := engine.guards[start.kind], TcpGuard):
            guard.share_syn_cache(
                memoryview(mmap.mmap(descriptors.pop(), take_over.syn_cache_size)).cast("q")
            )
        worker = Worker(parent, start, engine, _open_queue(start, descriptors))
    except MemoryError:
        parent.refuse(ticket, "no memory for the tables; lower max_table_size")
    except InlineError as error:
        parent.refuse(ticket, str(error))
    else:
        privileges.keep_only(Capability.NET_ADMIN)  # the kernel checks it at every verdict
        privileges.name_process(f"inline-{start.kind}")
        parent.answer(ticket)
        worker.run()
        os._exit(0)  # at once, because a successor may be waiting to take over the queue


def main() -> None:
    privileges.die_with_parent()
    privileges.keep_only(Capability.NET_ADMIN, Capability.NET_RAW)
    privileges.name_process("inline-spare")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.set_blocking(sys.stderr.fileno(), False)
    with contextlib.suppress(ConnectionError):
        serve(Parent())


if __name__ == "__main__":
    main()
