"""One queue and its counts. Worker processes come and go; the slot, and what it has counted, stay."""

from collections import Counter
from typing import Any

from inline.daemon.stats import Odometer, Shortfall
from inline.daemon.worker_messages import WorkerProcess
from inline.engine.guards import GUARDS
from inline.kernel.nfqueue.counters import QueueCounters
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules

WORKER_UP = gauge("inline_worker_up", "1 while the worker is judging packets.", "worker")
RESTARTS = counter("inline_worker_restarts_total", "Workers replaced: crashed or hung.", "worker", "cause")
DEPTH = gauge("inline_queue_depth_packets", "Packets waiting for a verdict.", "worker")
CAPACITY = gauge("inline_queue_capacity_packets", "Packets that may wait for a verdict.", "worker")
RECEIVED = counter("inline_queue_received_packets_total", "Packets read from the queue.", "worker")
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


class WorkerSlot:
    def __init__(self, kind: str, index: int, queue: int) -> None:
        self.kind = kind
        self.name = f"{kind}-{index}"
        self.queue = queue
        self.process: WorkerProcess | None = None
        self.is_up = False
        self.received = 0  # by the present process
        self.restarts = Counter(crashed=0, hung=0)
        self.unjudged = Counter(passed=0, dropped=0)
        self.shortfall = Shortfall()
        self._waiting = 0
        self._received_earlier = 0
        self._abandoned = 0
        self._kernel_drops = {"queue_full": Odometer(), "socket_full": Odometer()}

    def share_of(self, rules: Rules) -> Rules:
        """The rules without what the worker never sees, so that a reload is quick however long the lists."""
        return rules.but(
            **{guard: None for guard in GUARDS if guard != self.kind},
            decisions=Rules().decisions,
            http=None,
            kafka=None,
        )

    def taken(self, by_present_process: int) -> int:
        """Every packet that this queue has ever taken in."""
        return self._received_earlier + self._abandoned + by_present_process

    def read_kernel(self, counters: QueueCounters | None) -> None:
        self._waiting = counters.waiting if counters else 0
        if counters and self.is_up:
            self._kernel_drops["queue_full"].read(counters.dropped_queue_full)
            self._kernel_drops["socket_full"].read(counters.dropped_socket_full)

    def vacate(self) -> None:
        """The process is ending, and the kernel drops what it still holds."""
        self.unjudged["dropped"] += self._waiting
        self._abandoned += self._waiting
        self._received_earlier += self.received
        self.process, self.is_up = None, False
        self.received = self._waiting = 0
        for odometer in self._kernel_drops.values():
            odometer.restart()

    def metrics(self, rules: Rules) -> list[MetricSample]:
        return [
            WORKER_UP.sample(self.is_up, self.name),
            DEPTH.sample(self._waiting, self.name),
            CAPACITY.sample(rules.gateway.queue_length, self.name),
            RECEIVED.sample(self._received_earlier + self.received, self.name),
            *(RESTARTS.sample(count, self.name, cause) for cause, count in self.restarts.items()),
            *(UNJUDGED.sample(count, self.name, fate) for fate, count in self.unjudged.items()),
            *(KERNEL_DROPS.sample(each.total, self.name, why) for why, each in self._kernel_drops.items()),
        ]

    def status(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "pid": self.process.pid if self.process and self.is_up else None,
            "queue": self.queue,
            "waiting": self._waiting,
            "restarts": self.restarts.total(),
        }
