"""What becomes of the workers' events: a line in the log, and a capture when an attack starts."""

import asyncio
import base64
import contextlib
import logging
import time

from inline.child import ChildGoneError
from inline.daemon.evidence import Evidence
from inline.daemon.worker_messages import GetPackets
from inline.daemon.worker_slot import WorkerSlot
from inline.engine.events import Event
from inline.errors import InlineError
from inline.rules import Rules
from inline.text import printable
from inline.units import SECOND

SAMPLE_SECONDS = 5
DELIVERY_SECONDS = 30
MAX_CAPTURES_AT_ONCE = 4
OPENED_BY = {"attack_ended": "attack_started", "defence_off": "defence_on"}
CLOSED_BY = {"attack_started": "attack_ended", "defence_on": "defence_off"}
MAX_OPEN = 4096

log = logging.getLogger(__name__)


class OpenEvents:
    """Attacks and defences across workers: each starts with the first to see it, and ends with the last."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, str, str], tuple[Event, set[str]]] = {}

    def receive(self, worker: str, event: Event) -> bool:
        """Whether the event is new for the gateway as a whole."""
        key = OPENED_BY.get(event.what, event.what), event.kind, event.target
        _, workers = self._open.get(key, (event, set()))
        if event.what in CLOSED_BY:
            is_first = not workers
            if is_first and len(self._open) < MAX_OPEN:
                self._open[key] = event, workers
            workers.add(worker)
            return is_first
        if event.what in OPENED_BY:
            workers.discard(worker)
            if not workers:
                self._open.pop(key, None)
        return not workers

    def forget(self, worker: str, now: int) -> list[Event]:
        """End what only this worker knew of. Its successor finds again whatever still goes on."""
        endings = [
            event._replace(at=now, what=CLOSED_BY[event.what], detail=f"worker {worker} ended")  # type: ignore[arg-type]
            for event, workers in self._open.values()
            if worker in workers
        ]
        return [event for event in endings if self.receive(worker, event)]

    def attacks(self) -> list[Event]:
        return [event for event, _ in self._open.values() if event.what == "attack_started"]

    def defences(self) -> list[Event]:
        return [event for event, _ in self._open.values() if event.what == "defence_on"]


class EventLog:
    def __init__(self, rules: Rules) -> None:
        self.open = OpenEvents()
        self._rules = rules
        self._captures: set[asyncio.Task[None]] = set()

    def apply(self, rules: Rules) -> None:
        self._rules = rules

    def hear(self, slot: WorkerSlot, event: Event) -> None:
        if not self.open.receive(slot.name, event):
            return
        _log(event)
        has_room = len(self._captures) < MAX_CAPTURES_AT_ONCE
        if event.what == "attack_started" and self._rules.evidence.packets and has_room:
            capture = asyncio.create_task(self._capture(slot, event))
            self._captures.add(capture)
            capture.add_done_callback(self._captures.discard)

    def forget(self, slot: WorkerSlot) -> None:
        for event in self.open.forget(slot.name, time.monotonic_ns()):
            _log(event)

    async def _capture(self, slot: WorkerSlot, event: Event) -> None:
        if slot.process is None:
            return
        count, deadline = self._rules.evidence.packets, time.monotonic_ns() + SAMPLE_SECONDS * SECOND
        try:
            with contextlib.suppress(ChildGoneError):
                rows = await slot.process.ask(GetPackets(count, deadline), DELIVERY_SECONDS)
                sample = [(at, base64.b64decode(datagram), size) for at, datagram, size in rows]
                if path := await asyncio.to_thread(Evidence(self._rules).save, event, sample):
                    log.info("saved a sample of the %s on %s in %s", event.kind, event.target, path)
        except InlineError as error:
            log.error("%s", error)


def _log(event: Event) -> None:
    level = logging.WARNING if event.what in ("attack_started", "defence_on") else logging.INFO
    subject = " ".join(filter(None, (event.kind, event.target)))
    line = ": ".join(filter(None, (event.what.replace("_", " "), subject, event.detail)))
    log.log(level, "%s", printable(line, 500))
