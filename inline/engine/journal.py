"""Everything that the guards have to say besides a verdict. The shell collects it; all of it is capped."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr, u64

from inline.engine.attack_counter import AttackCounter, AttackReport
from inline.engine.drops import DropCounter
from inline.engine.events import Event, PeerUpdate, Saved
from inline.engine.history import History
from inline.engine.outcome import Reason
from inline.units import SECOND
from inline.wire.address import Address

MAX_ATTACKS: Final = 256
MAX_UNCOLLECTED: Final = 1024
REPORT_EVERY: Final = SECOND // 2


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
        self.drops = DropCounter()
        self.meter: Meter | None = None
        self.attacks: dict[tuple[str, str], AttackCounter] = {}  # under way, by kind and target
        self.explaining = False  # check this before building the text for `trace`
        self.steps: list[str] = []
        self._reports: list[AttackReport] = []
        self._reports_due: i64 = 0
        self._events: list[Event] = []
        self._peer_updates: list[PeerUpdate] = []
        self._saved: list[Saved] = []

    def trace(self, step: str) -> None:
        """Add a line to the explanation, if one is wanted. Test `explaining` before formatting a line."""
        if self.explaining:
            self.steps.append(step)

    def record(self, event: Event) -> None:
        if len(self._events) < MAX_UNCOLLECTED:
            self._events.append(event)

    def start_attack(self, counter: AttackCounter, detail: str, now: i64) -> None:
        """Report the counter from now on, beginning with what it has counted. A repeat does nothing."""
        if (counter.kind, counter.target) not in self.attacks and len(self.attacks) < MAX_ATTACKS:
            self.attacks[counter.kind, counter.target] = counter
            counter.detail = detail
            self._reports_due = now
            self.record(Event(now, "attack_started", counter.kind, counter.target, detail))

    def end_attack(self, counter: AttackCounter, detail: str, now: i64) -> None:
        """Does nothing if the counter was never started."""
        if self.attacks.get((counter.kind, counter.target)) is counter:
            del self.attacks[counter.kind, counter.target]
            if len(self._reports) < MAX_UNCOLLECTED:
                self._reports.append(counter.report(now, is_over=True))
            self.record(Event(now, "attack_ended", counter.kind, counter.target, detail))

    def take_attack_reports(self, now: i64, at_once: bool = False) -> list[AttackReport]:
        """`at_once` takes all that is counted, for the end of a capture."""
        reports, self._reports = self._reports, []
        if self.attacks and (at_once or now >= self._reports_due):
            self._reports_due = now + REPORT_EVERY
            reports += [counter.report(now + SECOND if at_once else now) for counter in self.attacks.values()]
        return reports

    def announce(self, news: PeerUpdate) -> None:
        if len(self._peer_updates) < MAX_UNCOLLECTED:
            self._peer_updates.append(news)

    def save(self, entry: Saved) -> None:
        """Keep this for `Guard.restore` in the next worker."""
        if len(self._saved) < MAX_UNCOLLECTED:
            self._saved.append(entry)

    def take_saved(self) -> list[Saved]:
        saved, self._saved = self._saved, []
        return saved

    def has_events(self) -> bool:
        return len(self._events) > 0

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def take_peer_updates(self) -> list[PeerUpdate]:
        news, self._peer_updates = self._peer_updates, []
        return news
