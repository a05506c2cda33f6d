"""Tells the operator of each target's defence, attack and route."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.attack_counter import AttackCounter
from inline.engine.events import Event
from inline.engine.guard import Context
from inline.engine.tcp.target import ATTACKED, CALM, Target
from inline.engine.tcp.targets import Targets

SYN_SIZE: Final = 60  # taken for the SYNs that were counted but not measured
ONE_WAY: Final = (
    "clients acknowledge replies that do not cross this gateway, so its handshakes are taken on trust;"
    " syn_retry and syn_challenge still work, but syn_proxy, drop_strays and known-good sources do not."
    " If replies have no other route, these clients are forged: set tcp.symmetric = true"
)


@final
class Reporter:
    def __init__(self, context: Context, targets: Targets) -> None:
        self._journal = context.journal
        self._workers = context.workers
        self._targets = targets
        self._defences: dict[int, Event] = {}  # that were logged as on, by their target's key

    def follow_phase(self, target: Target, now: i64) -> None:
        if target.phase == CALM:
            self._end_attack(target, now)
        self._log_defence(target, now)
        if target.phase != CALM and target.alarm.counter is None:
            target.alarm.counter = _new_attack(target, now)
        if target.phase == ATTACKED:
            self._start_attack(target, now)

    def log_route(self, service: Target, now: i64) -> None:
        if service.route.is_one_way:
            self._journal.record(Event(now, "notice", "asymmetric_route", service.name(), ONE_WAY))
        else:
            detail = "replies cross this gateway again"
            self._journal.record(Event(now, "notice", "symmetric_route", service.name(), detail))

    def _start_attack(self, target: Target, now: i64) -> None:
        # A network's two targets can be under one flood, and then share its counter.
        under_way, attack = self._journal.attacks.get(("syn_flood", target.name())), target.alarm.counter
        if under_way is not None:
            target.alarm.counter = under_way
        elif attack is not None:
            attack.target, source = target.name(), target.sample.lone_source()
            detail = f"{target.unfinished.total * self._workers} recent handshakes are unfinished"
            detail += f", nearly all from {source}" if source else ""
            target.alarm.start(attack, detail, self._journal, now)

    def _end_attack(self, target: Target, now: i64) -> None:
        attack = target.alarm.counter
        if attack is not None and any(
            each is not target and each.alarm.counter is attack for each in self._targets.reviewed()
        ):
            target.alarm.counter = None
        target.alarm.end("handshakes are finishing again", self._journal, now)

    def _log_defence(self, target: Target, now: i64) -> None:
        logged = self._defences.get(target.key)
        defence = "" if target.phase == CALM else target.policy.defence_name
        defence = "syn_proxy" if target.is_proxied() else defence
        if defence == ("" if logged is None else logged.kind):
            return
        if logged is not None:
            del self._defences[target.key]
            detail = f"{defence} takes over" if defence else "it is no longer needed"
            self._journal.record(Event(now, "defence_off", logged.kind, logged.target, detail))
        if defence:
            detail = (
                f"too many handshakes are unfinished; max_half_open is {target.policy.stated_max_half_open}"
            )
            detail = "mode 2 starts on" if target.alarm.busy_at == LONG_AGO else detail
            self._defences[target.key] = Event(now, "defence_on", defence, target.name(), detail)
            self._journal.record(self._defences[target.key])


def _new_attack(target: Target, now: i64) -> AttackCounter:
    """It begins with the SYNs that raised the alert."""
    attack = AttackCounter("syn_flood", target.name(), "tcp")
    attack.vector = "SYN flood"
    since, count = max(target.rising_since, now - target.policy.memory), target.unfinished.total
    if count > 0:
        attack.add(1, SYN_SIZE, since, since)
        attack.add(count - 1, (count - 1) * SYN_SIZE, since, now)
    return attack
