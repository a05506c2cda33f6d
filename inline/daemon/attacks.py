"""Attacks in the daemon: the merger's records go to the log, the store, the evidence and the receivers.

An attack is announced `SETTLING_SECONDS` after its detection. By then its first figures and filters are in,
and a carpet's many reports have become one record.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from copy import deepcopy
from dataclasses import replace

from inline.attacks import words
from inline.attacks.merger import MAX_RESUMABLE, Change, Merger
from inline.attacks.notify import Receivers
from inline.attacks.record import Attack, Json, Network, covering, network_of
from inline.attacks.store import AttackStore, stored_form
from inline.daemon.faults import Fault
from inline.engine.attack_counter import AttackReport
from inline.engine.floods.record_health import Health
from inline.engine.hosts import Hosts
from inline.errors import InlineError
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.tasks import repeat
from inline.text import printable
from inline.units import MEBIBYTE, SECOND
from inline.wire.address import address_of

SETTLING_SECONDS = 0.6
RESTART_SECONDS = 15  # for so long, an earlier daemon's attack may go on with nobody told of a break
PRUNING_SECONDS = 3600
PARTING_SECONDS = 5
MAX_UNSAVED = 1024
MAX_WATCHED = 16  # attacks at whose services the flood guard looks in one second
FLOWING_SECONDS = 2.5  # since an attack's last packet on record; its reports come late

UNDER_WAY = gauge("inline_attacks", "Attacks under way.")
AT_HOSTS = gauge(
    "inline_host_attacks", "Attacks under way on one `[[host]]`; absent while it has none.", "host"
)
STARTED = counter("inline_attacks_total", "Attacks that have started, or come back after their end.")
PEAK_PACKETS = gauge("inline_attack_peak_packets_per_second", "The highest peak of the attacks under way.")
PEAK_BYTES = gauge("inline_attack_peak_bytes_per_second", "The highest peak of the attacks under way.")
WOULD_FILTER = counter(
    "inline_would_filter_packets_total",
    "Packets that automatic filters would drop but for report-only; an estimate.",
)
SAVING = gauge("inline_attack_store_up", "0 while the records of attacks cannot be saved.")

log = logging.getLogger(__name__)

AddEvidence = Callable[[str, Attack], Awaitable[None]]
HealthAt = Callable[[list[Network]], Awaitable[list[list[Health]]]]


class AttackService:
    def __init__(self, rules: Rules, add_evidence: AddEvidence, health_at: HealthAt) -> None:
        """`add_evidence` adds to a new attack what only the kernel and the worker that saw it can tell."""
        self.receivers = Receivers()
        self._rules = rules
        self._hosts = Hosts(rules)
        self._add_evidence = add_evidence
        self._health_at = health_at
        self._merger = Merger()
        self._store = AttackStore(rules.gateway.state_dir)
        self._settling: dict[str, float] = {}  # when each new attack is to be announced
        self._interrupted: dict[str, tuple[Attack, float]] = {}  # and when each is taken to be over
        self._unsaved: dict[str, Attack] = {}
        self.store_fault: str | None = None
        self._started = self._would_filter = 0
        self._busy, self._to_save, self._to_prune = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._saving = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        await self.apply(self._rules)
        try:
            recent = await asyncio.to_thread(self._store.read, log.warning, newest=MAX_RESUMABLE)
        except InlineError as error:
            log.error("%s", error)
            recent = []
        for attack in recent:
            if attack.ended is None:
                self._take_over(attack)
            self._merger.remember(attack)
        self._start_tasks()

    def _start_tasks(self) -> None:
        self._tasks |= {
            repeat(self._tick, 3600, self._busy, rest=0.2),
            repeat(self._look_at_services, 1),
            repeat(self._save, 3600, self._to_save, rest=0.5),
            repeat(self._prune, PRUNING_SECONDS, self._to_prune, rest=1),
        }

    async def apply(self, rules: Rules) -> None:
        self._rules, self._hosts = rules, Hosts(rules)
        self._to_prune.set()
        await self.receivers.apply(rules.notify, only_reports=self._only_reports)

    async def pause(self) -> None:
        """Leave the attacks open in the store, for the next daemon to carry on."""
        async with self._saving:  # a write that is cancelled would go on in its thread
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._unsaved |= {each.id: each for each in self._merger.under_way()}
        for attack, _ in self._interrupted.values():
            self._unsaved[attack.id] = replace(attack, ended=None)
        try:
            await self._save()
        except InlineError as error:
            log.error("%s", error)

    def resume(self) -> None:
        self._changed(attack for attack, _ in self._interrupted.values())
        self._start_tasks()

    async def stop(self, *, for_good: bool = True) -> None:
        """Otherwise it has been paused, and another daemon has the store."""
        if for_good:
            self._note(self._merger.finish())
            self._end_interrupted(float("inf"))
            await self.pause()
        await self.receivers.close(PARTING_SECONDS)

    def receive(self, worker: str, reports: list[AttackReport]) -> None:
        if not reports:
            return
        now = time.monotonic_ns()
        if not self._merger.under_way():  # so that a step of the wall clock stretches no attack
            self._merger.epoch = time.time_ns() - now
        self._would_filter += sum(row[-1] for report in reports if report.sees_all for row in report.rows)
        changes = self._merger.receive(worker, reports, now)
        changed = list(filter(None, (self._merger.attack_of(worker, report) for report in reports)))
        for attack in changed:
            attack.host = self._host_of(attack)
        self._note(changes)
        for what, attack in changes:
            if what == "attack_started":
                task = asyncio.create_task(self._look_into(worker, attack))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        self._changed(changed)
        self._busy.set()

    def fault(self, fault: Fault) -> None:
        for receiver in self.receivers.all:
            receiver.fault(fault._asdict())

    def under_way(self) -> list[Attack]:
        return self._merger.under_way()

    def recent(self) -> list[Attack]:
        return self._merger.recent()

    async def since(self, moment: float) -> list[Attack]:
        """Copies, so that a thread can read them."""
        newer = deepcopy([*self._unsaved.values(), *self.under_way()])
        return await asyncio.to_thread(self._store.history, log.warning, newer, since=moment)

    async def unsaved(self) -> Json:
        """For `inline attacks`: all that may be newer than the store."""
        attacks = self._unsaved | {each.id: each for each in self.under_way()}
        return {"attacks": [stored_form(each) for each in attacks.values()]}

    def metrics(self) -> list[MetricSample]:
        attacks = [each.to_json() for each in self.under_way()]
        at_hosts = Counter(each["host"] for each in attacks if each["host"])
        return [
            UNDER_WAY.sample(len(attacks)),
            *(AT_HOSTS.sample(count, host) for host, count in at_hosts.items()),
            STARTED.sample(self._started),
            PEAK_PACKETS.sample(max((each["peak_packets_per_second"] for each in attacks), default=0)),
            PEAK_BYTES.sample(max((each["peak_bits_per_second"] for each in attacks), default=0) // 8),
            WOULD_FILTER.sample(self._would_filter),
            SAVING.sample(self.store_fault is None),
            *self.receivers.metrics(),
        ]

    def _host_of(self, attack: Attack) -> str | None:
        networks = attack.own_networks()
        names = {self._hosts.name_of(address_of(each[end])) for each in networks for end in (0, -1)}
        return names.pop() or None if len(names) == 1 else None

    def _only_reports(self, attack: Json) -> bool:
        network = network_of(attack["vectors"][0]["server"] or attack["target"]) if attack["host"] else None
        rules = self._hosts.rules_of(address_of(network[0])) if network else self._rules
        return rules.only_reports(rules.floods)

    async def _look_at_services(self) -> None:
        now = (time.monotonic_ns() + self._merger.epoch) / SECOND
        flowing = [each for each in self.under_way() if now - each.last_seen < FLOWING_SECONDS]
        flowing.sort(key=lambda each: -each.peak_packets_per_second)
        watched = [(each, own) for each in flowing if (own := covering(each.own_networks()))][:MAX_WATCHED]
        if watched:
            answers = await self._health_at([network for _, network in watched])
            for (attack, _), services in zip(watched, answers, strict=False):
                for health in services:
                    attack.add_health(health)

    def _take_over(self, attack: Attack) -> None:
        for receiver in self.receivers.all:
            receiver.assume_told(attack.to_json())
        attack.end(cut_short=True)
        self._interrupted[attack.id] = attack, time.monotonic() + RESTART_SECONDS
        self._changed([attack])

    async def _tick(self) -> None:
        now = time.monotonic()
        self._note(self._merger.tick(time.monotonic_ns()))
        self._end_interrupted(now)
        for attack in self.under_way():
            if self._settling.get(attack.id, now) <= now:
                self._announce(attack)
        if self.under_way() or self._interrupted:
            self._busy.set()

    def _note(self, changes: list[Change]) -> None:
        for what, attack in changes:
            self._changed([attack])
            if what == "attack_ended":
                self._announce_end(attack)
            elif self._interrupted.pop(attack.id, None):
                _log(logging.WARNING, "attack goes on", attack.to_json(), "it began before this start")
            else:
                self._settling[attack.id] = time.monotonic() + SETTLING_SECONDS
                self._to_prune.set()

    def _announce(self, attack: Attack) -> None:
        is_new = self._settling.pop(attack.id, None) is not None
        if not (is_new or self.receivers.all):
            return
        record = attack.to_json()
        if is_new:
            self._started += 1
            _log(logging.WARNING, "attack started", record, record["detail"])
        for receiver in self.receivers.all:
            receiver.attack_goes_on(record)

    def _announce_end(self, attack: Attack) -> None:
        if attack.merged_into and self._settling.pop(attack.id, None):
            return
        if not attack.merged_into:
            self._announce(attack)  # it may have ended before it had settled, or just have grown large enough
        record = attack.to_json()
        detail = f"it is part of {attack.merged_into}" if attack.merged_into else words.figures(record)
        _log(logging.INFO, "attack ended", record, detail)
        for receiver in self.receivers.all:
            receiver.attack_ended(record)

    def _end_interrupted(self, now: float) -> None:
        for attack, over_at in list(self._interrupted.values()):
            if over_at <= now:
                del self._interrupted[attack.id]
                self._announce_end(attack)

    async def _look_into(self, worker: str, attack: Attack) -> None:
        try:
            await self._add_evidence(worker, attack)
        except InlineError as error:
            log.error("%s", error)
        if whole := next((each for each in self.recent() if each.id == attack.merged_into), None):
            whole.evidence += [path for path in attack.evidence if path not in whole.evidence]
        self._changed([whole or attack])

    def _changed(self, attacks: Iterable[Attack]) -> None:
        self._unsaved |= {each.id: each for each in attacks}
        while len(self._unsaved) > MAX_UNSAVED:
            del self._unsaved[next(iter(self._unsaved))]
        self._to_save.set()

    async def _save(self) -> None:
        async with self._saving:
            records = {name: stored_form(each) for name, each in self._unsaved.items()}
            try:
                await asyncio.to_thread(self._store.write, list(records.values()))
            except InlineError as error:
                self.store_fault = str(error)
                self._to_save.set()
                raise
            self.store_fault = None
            # What changed during the write stays.
            self._unsaved = {
                name: each for name, each in self._unsaved.items() if records.get(name) != stored_form(each)
            }

    async def _prune(self) -> None:
        limits = self._rules.attacks
        await asyncio.to_thread(self._store.prune, limits.keep, limits.quota_mib * MEBIBYTE)


def _log(level: int, what: str, attack: Json, detail: str) -> None:
    line = ": ".join(filter(None, (what, words.title(attack), detail)))
    log.log(level, "%s [%s]", printable(line, 500), attack["id"])
