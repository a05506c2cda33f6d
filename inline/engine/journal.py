"""Everything that the guards have to say besides a verdict. The shell collects it; all of it is capped."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr, u64

from inline.engine.events import Event, FilterUpdate, PeerUpdate, Saved, SetUpdate
from inline.engine.history import History
from inline.engine.outcome import Reason
from inline.wire.address import Address

MAX_ATTACKS: Final = 256
MAX_UNCOLLECTED: Final = 1024


@mypyc_attr(allow_interpreted_subclasses=True)
class Meter:
    """Watches every charge to an account, limited or not. Tuning and reports attach one."""

    def measure(
        self, reason: Reason, account: u64, client: Address, subject: bytes, rate: i64, limit: i64, now: i64
    ) -> None:
        """`rate` is what the account has spent in this whole second, this charge included."""
        raise NotImplementedError


@final
class Journal:
    def __init__(self) -> None:
        self.history = History()
        self.meter: Meter | None = None
        self.attacks: dict[tuple[str, str], Event] = {}  # under way, by kind and target
        self.explaining = False  # check this before building the text for `trace`
        self.steps: list[str] = []
        self._events: list[Event] = []
        self._filter_updates: list[FilterUpdate] = []
        self._peer_updates: list[PeerUpdate] = []
        self._set_updates: list[SetUpdate] = []
        self._saved: list[Saved] = []

    def trace(self, step: str) -> None:
        """Add a line to the explanation, if one is wanted. Test `explaining` before formatting a line."""
        if self.explaining:
            self.steps.append(step)

    def record(self, event: Event) -> None:
        if len(self._events) < MAX_UNCOLLECTED:
            self._events.append(event)

    def attack_started(self, kind: str, target: str, detail: str, now: i64) -> None:
        if (kind, target) not in self.attacks and len(self.attacks) < MAX_ATTACKS:
            self.attacks[kind, target] = Event(now, "attack_started", kind, target, detail)
            self.record(self.attacks[kind, target])

    def attack_ended(self, kind: str, target: str, detail: str, now: i64) -> None:
        if self.attacks.pop((kind, target), None) is not None:
            self.record(Event(now, "attack_ended", kind, target, detail))

    def has_room_for_peers(self) -> bool:
        return len(self._peer_updates) < MAX_UNCOLLECTED

    def announce(self, news: PeerUpdate) -> None:
        if self.has_room_for_peers():
            self._peer_updates.append(news)

    def save(self, entry: Saved) -> None:
        """Keep this for `Guard.restore` in the next worker. Nothing collects it in replay."""
        if len(self._saved) < MAX_UNCOLLECTED:
            self._saved.append(entry)

    def take_saved(self) -> list[Saved]:
        saved, self._saved = self._saved, []
        return saved

    def update_set(self, update: SetUpdate) -> None:
        if len(self._set_updates) < MAX_UNCOLLECTED:
            self._set_updates.append(update)

    def update_filter(self, update: FilterUpdate) -> None:
        if len(self._filter_updates) < MAX_UNCOLLECTED:
            self._filter_updates.append(update)

    def take_filter_updates(self) -> list[FilterUpdate]:
        updates, self._filter_updates = self._filter_updates, []
        return updates

    def is_urgent(self) -> bool:
        """Whether an event or a set update is waiting, which should not wait for the next heartbeat."""
        return len(self._events) + len(self._filter_updates) + len(self._set_updates) > 0

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def take_peer_updates(self) -> list[PeerUpdate]:
        news, self._peer_updates = self._peer_updates, []
        return news

    def take_set_updates(self) -> list[SetUpdate]:
        updates, self._set_updates = self._set_updates, []
        return updates
