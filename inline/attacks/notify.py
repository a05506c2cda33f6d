"""Who is told of which attack or fault, and the queues that carry it to them.

A receiver is told that an attack has started once the attack is large enough for it. It then always hears of
the end, so that whatever it announced is withdrawn. Each receiver has its own queue, which keeps its order.
"""

import asyncio
import contextlib
import logging
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from inline.attacks.delivery import deliver, new_event
from inline.attacks.record import Json
from inline.errors import InlineError
from inline.metrics import MetricSample, counter
from inline.rules.attacks import NotifyEvent, NotifyRules
from inline.tasks import repeat
from inline.throttle import Throttle

RETRY_SECONDS = (1, 2, 5, 15, 60)
MAX_WAITING = 256
MAX_FILTERS = 128  # in one event
LEAVING_SECONDS = 120  # for which a receiver that has left the rules is still tried
CHANGE_SECONDS = 2  # between two `attack_changed` for one attack
FAULT_SECONDS, FAULT_BURST = 1800, 3  # for each kind
RESULTS = ("sent", "retried", "failed", "overflowed", "held_back")

NOTIFICATIONS = counter(
    "inline_notifications_total",
    "Events for each `[[notify]]` table, counted from 1: sent, retried, failed, overflowed or held back.",
    "receiver",
    "result",
)

log = logging.getLogger(__name__)

OnlyReports = Callable[[Json], bool]


def _never(attack: Json) -> bool:
    return False


class Told(NamedTuple):
    attack: Json
    report_only: bool

    def essentials(self) -> object:
        """What a script acts on."""
        in_force = [each for each in self.attack["filters"] if each["in_force"]]
        kinds = {each["kind"] for each in self.attack["vectors"]}
        return self.attack["target"], self.attack["public_address"], kinds, in_force, self.report_only


class Receiver:
    def __init__(self, rules: NotifyRules, number: int) -> None:
        self.rules = rules
        self.number = number
        # If so at an attack's target, a script must do no more to the traffic than Inline does.
        self.only_reports: OnlyReports = _never
        self.results = Counter(dict.fromkeys(RESULTS, 0))
        self._last_error: str | None = None
        self._told: dict[str, Told] = {}  # for each attack that it knows of
        self._held_back: set[str] = set()
        self._starts = Throttle(3600 / (rules.max_per_hour or 1), rules.max_per_hour)
        self._changes = Throttle(CHANGE_SECONDS)
        self._faults = Throttle(FAULT_SECONDS, FAULT_BURST)
        self._waiting: deque[Json] = deque()
        self._arrived = asyncio.Event()
        self._sending = repeat(self._send_waiting, 3600, self._arrived)
        self._idle = asyncio.Event()

    def attack_goes_on(self, attack: Json) -> None:
        """Call as often as the attack may have changed."""
        attack_id = attack["id"]
        if attack_id in self._told:
            if self._is_news(attack) and self._changes.allows(attack_id):
                self._tell(NotifyEvent.ATTACK_CHANGED, attack)
        elif self._is_large_enough(attack):
            if not self.rules.max_per_hour or self._starts.allows():
                self._tell(NotifyEvent.ATTACK_STARTED, attack)
            elif attack_id not in self._held_back:
                self._held_back.add(attack_id)
                self.results["held_back"] += 1
                log.warning("notify[%d]: attack %s is held back by max_per_hour", self.number, attack_id)

    def attack_ended(self, attack: Json) -> None:
        if attack["id"] in self._told:
            self._tell(NotifyEvent.ATTACK_ENDED, attack)
            del self._told[attack["id"]]
        self._held_back.discard(attack["id"])

    def assume_told(self, attack: Json) -> None:
        """For an attack that an earlier daemon announced."""
        if self._is_large_enough(attack):
            self._told[attack["id"]] = Told(attack, self.only_reports(attack))

    def end_all(self) -> None:
        """For a receiver that has left the rules, and will hear no more."""
        for attack, _ in list(self._told.values()):
            filters = list(map(_lapsed, attack["filters"]))
            self.attack_ended(attack | {"ended": attack["last_seen"], "cut_short": True, "filters": filters})

    def inherit(self, earlier: "Receiver") -> None:
        """Take over from the same destination with other keys, so that no end is lost."""
        self._told, self._waiting = earlier._told, earlier._waiting.copy()
        earlier._sending.cancel()
        self._arrived.set()

    def fault(self, fault: Json) -> None:
        if self._faults.allows(fault["kind"]):
            self._queue(NotifyEvent.FAULT, fault=fault)
        else:
            self.results["held_back"] += NotifyEvent.FAULT in self.rules.events

    async def close(self, seconds: float) -> None:
        if self._waiting:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), seconds)
        self._sending.cancel()
        await asyncio.wait([self._sending])
        if self._waiting and seconds:
            log.error("notify[%d]: events that were never sent: %d", self.number, len(self._waiting))

    def status(self) -> Json:
        known = {"number": self.number, "method": self.rules.method, "waiting": len(self._waiting)}
        return {**known, **self.results, "last_error": self._last_error}

    def _is_large_enough(self, attack: Json) -> bool:
        sizes = (
            (attack["peak_packets_per_second"], self.rules.min_packets_per_second),
            (attack["peak_bits_per_second"], self.rules.min_megabits_per_second * 10**6),
        )
        reached = [peak >= least for peak, least in sizes if least]
        return any(reached) or not reached

    def _is_news(self, attack: Json) -> bool:
        told, now = self._told[attack["id"]], Told(attack, self.only_reports(attack))
        return NotifyEvent.ATTACK_CHANGED in self.rules.events and told.essentials() != now.essentials()

    def _tell(self, event: NotifyEvent, attack: Json) -> None:
        # A record forgets its oldest filters, and a script withdraws only those that it is shown.
        if told := self._told.get(attack["id"]):
            listed = list(map(_lapsed, attack["filters"]))
            forgotten = [each for each in map(_lapsed, told.attack["filters"]) if each not in listed]
            attack = attack | {"filters": [*attack["filters"], *forgotten][:MAX_FILTERS]}
        self._told[attack["id"]] = Told(attack, self.only_reports(attack))
        self._queue(event, attack=attack, report_only=self.only_reports(attack))

    def _queue(self, event: NotifyEvent, **subject: object) -> None:
        if event not in self.rules.events:
            return
        if len(self._waiting) >= MAX_WAITING:
            # The first is being sent, and an end may withdraw a route, so it is the last to go.
            places = range(1, len(self._waiting))
            del self._waiting[min(places, key=lambda at: self._waiting[at]["event"] == "attack_ended")]
            self.results["overflowed"] += 1
        self._waiting.append(new_event(event.value, **subject))
        self._idle.clear()
        self._arrived.set()

    async def _send_waiting(self) -> None:
        while self._waiting:
            self.results["sent" if await self._send(self._waiting[0]) else "failed"] += 1
            self._waiting.popleft()
        self._idle.set()

    async def _send(self, event: Json) -> bool:
        for pause in (*RETRY_SECONDS, None):
            try:
                await deliver(self.rules, event)
            except InlineError as error:
                if pause is None or str(error) != self._last_error:
                    outlook = "giving up" if pause is None else "trying again"
                    log.error(
                        "notify[%d]: %s was not sent: %s; %s", self.number, event["event"], error, outlook
                    )
                self._last_error = str(error)
            else:
                self._last_error = None
                return True
            if pause is not None:
                self.results["retried"] += 1
                await asyncio.sleep(pause)
        return False


class Receivers:
    def __init__(self) -> None:
        self.all: list[Receiver] = []
        self._leaving: dict[Receiver, asyncio.Task[None]] = {}

    async def apply(self, tables: tuple[NotifyRules, ...], *, only_reports: OnlyReports = _never) -> None:
        """A receiver whose table is unchanged keeps its queue and its counts, wherever it now stands."""
        old, self.all = self.all, []
        for number, table in enumerate(tables, start=1):
            if same := next((each for each in old if each.rules == table), None):
                old.remove(same)
                same.number = number
            self.all.append(same or Receiver(table, number))
            self.all[-1].only_reports = only_reports
            gone = (each for each in old if each.rules not in tables)
            if not same and (
                earlier := next((each for each in gone if _same_place(each.rules, table)), None)
            ):
                old.remove(earlier)
                self.all[-1].inherit(earlier)
        self._leaving = {each: task for each, task in self._leaving.items() if not task.done()}
        for each in old:
            each.end_all()
            self._leaving[each] = asyncio.create_task(each.close(LEAVING_SECONDS))

    async def close(self, seconds: float) -> None:
        for task in self._leaving.values():
            task.cancel()
        await asyncio.gather(*(each.close(seconds) for each in [*self.all, *self._leaving]))

    def metrics(self) -> list[MetricSample]:
        return [
            NOTIFICATIONS.sample(count, str(each.number), result)
            for each in self.all
            for result, count in each.results.items()
        ]


def _lapsed(filter_: Json) -> Json:
    return filter_ | {"in_force": False}


def _same_place(one: NotifyRules, other: NotifyRules) -> bool:
    return (one.command, one.webhook, one.url) == (other.command, other.webhook, other.url)
