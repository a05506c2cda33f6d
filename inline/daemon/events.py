"""What becomes of the workers' events: a line in the log, and the list of defences that are on.

Their `attack_started` and `attack_ended` are one guard's view. The log takes attacks from the merged record.
"""

import logging
import time

from inline.daemon.faults import Faults
from inline.daemon.worker_slot import WorkerSlot
from inline.engine.events import Event
from inline.text import printable

MAX_DEFENCES = 4096
FAULT_SECONDS = 30

log = logging.getLogger(__name__)


class Defences:
    """Each is on from when the first worker switches it on until the last switches it off."""

    def __init__(self) -> None:
        self._on: dict[tuple[str, str], tuple[Event, set[str]]] = {}

    def receive(self, worker: str, event: Event) -> bool:
        """Whether the event changes anything for the gateway as a whole."""
        key = event.kind, event.target
        _, workers = self._on.get(key, (event, set()))
        if event.what == "defence_on":
            is_first = not workers
            if is_first and len(self._on) < MAX_DEFENCES:
                self._on[key] = event, workers
            workers.add(worker)
            return is_first
        workers.discard(worker)
        if not workers:
            self._on.pop(key, None)
        return not workers

    def forget(self, worker: str, now: int) -> list[Event]:
        """End what only this worker knew of. Its successor finds again whatever still goes on."""
        endings = [
            event._replace(at=now, what="defence_off", detail=f"worker {worker} ended")
            for event, workers in self._on.values()
            if worker in workers
        ]
        return [event for event in endings if self.receive(worker, event)]

    def on(self) -> list[Event]:
        return [event for event, _ in self._on.values()]


class EventLog:
    def __init__(self, faults: Faults) -> None:
        self.defences = Defences()
        self._faults = faults

    def receive(self, slot: WorkerSlot, event: Event) -> None:
        match event.what:
            case "fault":
                self._faults.report(event.kind, event.detail, event.target, FAULT_SECONDS)
            case "notice":
                _log(event)
            case "defence_on" | "defence_off" if self.defences.receive(slot.name, event):
                _log(event)

    def forget(self, slot: WorkerSlot) -> None:
        for event in self.defences.forget(slot.name, time.monotonic_ns()):
            _log(event)


def _log(event: Event) -> None:
    subject = " ".join(filter(None, (event.kind, event.target)))
    line = ": ".join(filter(None, (event.what.replace("_", " "), subject, event.detail)))
    log.log(logging.WARNING if event.what == "defence_on" else logging.INFO, "%s", printable(line, 500))
