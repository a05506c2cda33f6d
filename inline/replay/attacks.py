"""The attacks in a capture or an access log, kept in the same record as a gateway's."""

from inline.attacks.merger import Change, Merger
from inline.attacks.record import Attack
from inline.engine.attack_counter import AttackReport
from inline.units import SECOND

MAX_ATTACKS = 1000


class AttackList:
    def __init__(self) -> None:
        self.is_full = False
        self._merger = Merger()
        self._attacks: dict[str, Attack] = {}

    def tick(self, reports: list[AttackReport], now: int) -> None:
        if reports:
            self._keep(self._merger.receive("", reports, now))
        if self._merger.under_way():
            self._merger.tick(now)

    def finish(self, reports: list[AttackReport], now: int) -> list[Attack]:
        self._keep(self._merger.receive("", reports, now))
        self._merger.finish()
        attacks = [attack for attack in self._attacks.values() if not attack.merged_into]
        for attack in attacks:
            _scale_brief_peak(attack, now / SECOND)
        return sorted(attacks, key=lambda attack: attack.started)

    def _keep(self, changes: list[Change]) -> None:
        for _, attack in changes:
            if len(self._attacks) < MAX_ATTACKS:
                self._attacks[attack.id] = attack
            self.is_full |= attack.id not in self._attacks


def _scale_brief_peak(attack: Attack, end: float) -> None:
    """A peak is a whole second's count, which is too low if the capture ends within the attack's first."""
    if attack.cut_short and 0 < (length := end - attack.started) < 1:
        packets, size, *_ = attack.timeline.totals()
        attack.peak_packets_per_second = round(packets / length)
        attack.peak_bits_per_second = round(8 * size / length)
