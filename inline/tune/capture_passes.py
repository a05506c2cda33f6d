"""Tuning reads its captures several times, and keeps little of any reading."""

from collections.abc import Callable, Container, Sequence
from pathlib import Path

from inline.capture.merge import Captures
from inline.capture.source import STANDARD_INPUT
from inline.errors import BadInputError
from inline.replay.judge import Observer
from inline.replay.run import replay
from inline.replay.summary import Summary
from inline.rules import Rules
from inline.rules.floods import FloodRules
from inline.text import printable
from inline.tune.attack_filter import AttackFilter
from inline.tune.limits import HOST_PACKETS, MEGABITS, NETWORK_PACKETS
from inline.tune.survey import Survey
from inline.tune.suspects import Suspect, arm, is_busy_stub, suspects_in, threshold
from inline.wire.address import Address

Progress = Callable[[Captures, str], None]  # also given which pass it is
# A large attack hides a small one, so the search is repeated on what is left.
MAX_ROUNDS = 4


class Passes:
    def __init__(self, paths: Sequence[Path], progress: Progress | None, name: str = "pass") -> None:
        for path in paths:
            if path == STANDARD_INPUT or path.is_fifo() or path.is_char_device():
                raise BadInputError(
                    f"{printable(str(path))}: tuning reads a capture several times, so it needs a file,"
                    " not a pipe"
                )
        Captures(paths).close()  # a bad file is refused before any work is done
        self._paths = paths
        self._progress = progress
        self._name = name
        self._count = 0

    def replay(self, rules: Rules, observers: list[Observer], without: Sequence[Suspect] = ()) -> Summary:
        self._count += 1
        show, stage = self._progress, f"{self._name} {self._count}, "
        progress = (lambda captures: show(captures, stage)) if show else None
        ordinary = AttackFilter(list(without), rules).ordinary
        return replay(
            self._paths, rules, advise=False, observers=observers, progress=progress, select=ordinary
        )

    def survey(self, survey: Survey, without: Sequence[Suspect] = ()) -> Summary:
        summary = self.replay(survey.rules, [survey], without)
        survey.end_second()
        return summary

    def separate(
        self, rules: Rules, whole: Survey, stubs: Container[Address] = ()
    ) -> tuple[Survey, list[Suspect]]:
        """Given a survey of everything: a survey of the ordinary traffic, and what was left out of it.

        `stubs` are the prefixes of a recursive resolver's clients.
        """
        survey = whole
        suspects: list[Suspect] = []
        for _ in range(MAX_ROUNDS):
            found = [each for each in self._search(rules, survey, suspects) if not is_busy_stub(each, stubs)]
            found = self._confirmed(rules, found)
            if not found:
                break
            suspects += found
            survey = Survey(rules)
            self.survey(survey, suspects)
        return survey, suspects

    def _confirmed(self, rules: Rules, suspects: list[Suspect]) -> list[Suspect]:
        """A rate of unsolicited packets proves nothing, so the flood guard is asked about each."""
        if all(each.limit.scope != "target" for each in suspects):
            return suspects
        levels = {each.key: each.suspicious for each in (HOST_PACKETS, NETWORK_PACKETS, MEGABITS)}
        watching = rules.but(tcp=None, filter=(), floods=FloodRules.model_validate(levels))
        attacks = self.replay(watching, []).attacks
        return [
            each
            for each in suspects
            if each.limit.scope != "target" or any(each.is_in(one) for one in attacks)
        ]

    def _search(self, rules: Rules, survey: Survey, known: list[Suspect]) -> list[Suspect]:
        levels = [threshold(peaks, survey) for peaks in survey.rates]
        if not any(levels):
            return []
        armed = Survey(rules)
        for peaks, level in zip(armed.rates, levels, strict=True):
            arm(peaks, level)
        self.survey(armed, known)
        return suspects_in(armed)
