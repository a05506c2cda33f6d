"""One queue and its counts. Worker processes come and go; the slot, and what it has counted, stay.

So does the queue's socket, which the supervisor holds and shares with each worker. While one worker gives way
to the next, packets wait for it. Were the queue free for even a moment, a flood would pass in that moment,
and fill a server's backlog for many seconds.
"""

import socket
from collections import Counter
from typing import Any

from inline.daemon.stats import UnjudgedCounter, WrappingCounter
from inline.daemon.worker_messages import Charge, WorkerProcess
from inline.engine.guards import GUARDS
from inline.engine.leases import Count
from inline.kernel.firewall.steering import SAMPLING_GUARD, STRANGERS_OFFSET
from inline.kernel.nfqueue import binding
from inline.kernel.nfqueue.counters import QueueCounters
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.wire.packet import UDP

WORKER_UP = gauge("inline_worker_up", "1 while the worker is judging packets.", "worker")
RESTARTS = counter("inline_worker_restarts_total", "Workers replaced: crashed or hung.", "worker", "cause")
DEPTH = gauge("inline_queue_depth_packets", "Packets waiting for a verdict.", "worker")
CAPACITY = gauge("inline_queue_capacity_packets", "Packets that may wait for a verdict.", "worker")
RECEIVED = counter("inline_queue_received_packets_total", "Packets read from the queue.", "worker")
SAMPLED = counter(
    "inline_sampled_packets_total", "Copies of unsolicited packets that the flood guard has read."
)
KERNEL_DROPS = counter(
    "inline_queue_kernel_drops_total",
    "Packets that the kernel dropped at a full queue or a full socket buffer.",
    "worker",
    "cause",
)
UNJUDGED = counter(
    "inline_unjudged_packets_total",
    "Packets sent to a queue that got no verdict, and so passed or were dropped.",
    "worker",
    "fate",
)


def queues_of(kind: str, number: int) -> list[int]:
    """A TCP worker has a second queue, for strangers' SYNs. The flood guard reads a log, and has none."""
    if kind == SAMPLING_GUARD:
        return []
    return [number] if GUARDS[kind].protocol == UDP else [number, number + STRANGERS_OFFSET]


class WorkerSlot:
    def __init__(self, kind: str, index: int, queue: int) -> None:
        self.kind = kind
        self.name = f"{kind}-{index}"
        self.queue = queue
        self.link: socket.socket | None = None  # never read here
        self.process: WorkerProcess | None = None  # only while it is judging
        self.received = 0  # by the present process
        self.restarts = Counter(crashed=0, hung=0)
        self.unjudged = Counter(passed=0, dropped=0)
        self.missed = UnjudgedCounter()
        self._waiting = 0
        self._received_earlier = 0
        self._kernel_drops = {"queue_full": WrappingCounter(), "socket_full": WrappingCounter()}

    def share_of(self, rules: Rules) -> Rules:
        """The rules without what the worker never sees, so that a reload is quick however long the lists."""
        allowed = rules.decisions.allow if self.kind == SAMPLING_GUARD else ()
        return rules.but(
            decisions=Rules().decisions.but(allow=allowed),
            filter=(),
            http=None,
            kafka=None,
            notify=(),
        )

    def taken(self, since_last_worker: int) -> int:
        """Every packet that this queue has ever taken in."""
        return self._received_earlier + since_last_worker

    def read_kernel(self, counters: QueueCounters | None) -> None:
        self._waiting = counters.waiting if counters else 0
        if counters:
            self._kernel_drops["queue_full"].read(counters.dropped_queue_full)
            self._kernel_drops["socket_full"].read(counters.dropped_socket_full)

    def count_unjudged(self, packets: int, fail_open: bool) -> None:
        """Even where queues fail open, `Overload` drops for a moment."""
        refused = sum(each.total for each in self._kernel_drops.values()) - self.unjudged["dropped"]
        dropped = min(max(refused, 0), packets) if fail_open else packets
        self.unjudged.update(passed=packets - dropped, dropped=dropped)

    def charge(self, counts: list[Count]) -> None:
        if self.process:
            self.process.offer(Charge(counts))

    def vacate(self) -> None:
        self._received_earlier += self.received
        self.process, self.received = None, 0

    def bind(self, fail_open: bool, inherited: int | None) -> None:
        """A worker will set the queues up."""
        if inherited is not None:
            self.link = socket.socket(fileno=inherited)
        elif numbers := queues_of(self.kind, self.queue):
            self.link = binding.bind(numbers, binding.Limit(0, fail_open))

    def stop_holding(self, fail_open: bool) -> None:
        """No more packets are to wait for a worker."""
        for number in queues_of(self.kind, self.queue):
            if self.link:
                binding.set_limit(self.link, number, binding.Limit(0, fail_open))

    def close(self) -> None:
        if self.link:
            self.link.close()
            self.link = None

    def metrics(self, rules: Rules) -> list[MetricSample]:
        of_process = [
            WORKER_UP.sample(self.process is not None, self.name),
            *(RESTARTS.sample(count, self.name, cause) for cause, count in self.restarts.items()),
        ]
        if self.kind == SAMPLING_GUARD:
            return [*of_process, SAMPLED.sample(self._received_earlier + self.received)]
        return [
            *of_process,
            DEPTH.sample(self._waiting, self.name),
            CAPACITY.sample(rules.gateway.queue_length, self.name),
            RECEIVED.sample(self._received_earlier + self.received, self.name),
            *(UNJUDGED.sample(count, self.name, fate) for fate, count in self.unjudged.items()),
            *(KERNEL_DROPS.sample(each.total, self.name, why) for why, each in self._kernel_drops.items()),
        ]

    def status(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "pid": self.process.pid if self.process else None,
            "queue": self.queue,
            "waiting": self._waiting,
            "restarts": self.restarts.total(),
        }
