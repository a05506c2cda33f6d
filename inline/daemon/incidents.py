"""Attacks and defences across workers: each starts with the first that sees it, and ends with the last."""

from inline.engine.events import Event

OPENED_BY = {"attack_ended": "attack_started", "defence_off": "defence_on"}
CLOSED_BY = {"attack_started": "attack_ended", "defence_on": "defence_off"}
MAX_OPEN = 4096


class OpenEvents:
    def __init__(self) -> None:
        self._open: dict[tuple[str, str, str], tuple[Event, set[str]]] = {}

    def hear(self, worker: str, event: Event) -> bool:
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
        return [event for event in endings if self.hear(worker, event)]

    def attacks(self) -> list[Event]:
        return [event for event, _ in self._open.values() if event.what == "attack_started"]

    def defences(self) -> list[Event]:
        return [event for event, _ in self._open.values() if event.what == "defence_on"]
