"""Verdicts and their reasons. Each pair is made once, at import, so judging allocates nothing."""

from typing import Final, final

from mypy_extensions import i64

ACCEPT: Final = 0
SLIP: Final = 1
DROP: Final = 2
VERDICTS: Final = ("accept", "slip", "drop")


@final
class Outcome:
    def __init__(self, verdict: i64, reason: str | None, index: i64, is_tolerated: bool = False) -> None:
        self.verdict = verdict  # an index into VERDICTS
        self.reason = reason
        self.index = index  # in OUTCOMES
        self.is_tolerated = is_tolerated  # over a limit, but by too little to be a sign of an attack

    def tolerated(self) -> "Outcome":
        """A twin that is counted as this one is."""
        return Outcome(self.verdict, self.reason, self.index, True)

    def __repr__(self) -> str:
        name = VERDICTS[self.verdict]
        return f"{name}({self.reason})" if self.reason else name


ACCEPTED: Final = Outcome(ACCEPT, None, 0)
OUTCOMES: Final[list[Outcome]] = [ACCEPTED]
REASONS: Final[dict[str, "Reason"]] = {}


def _register(verdict: i64, reason: str) -> Outcome:
    OUTCOMES.append(Outcome(verdict, reason, len(OUTCOMES)))
    return OUTCOMES[-1]


@final
class Reason:
    """Why a packet is limited. Declare each at module level, beside the code that gives it."""

    def __init__(self, name: str, rule: str, meaning: str, slips: bool = False) -> None:
        self.name = name
        self.rule = rule  # the key that an operator would change, such as "dns.errors_per_second"
        self.meaning = meaning
        self.dropped = _register(DROP, name)
        self.slipped = _register(SLIP, name) if slips else self.dropped
        self.reported = _register(ACCEPT, name)  # what report-only gives instead
        REASONS[name] = self


# The kernel gives these two by the operator's word, and no guard has a say.
BLOCKED: Final = Reason("blocked", "decisions.block", "The source is on the block list.")
OPERATORS_FILTER: Final = Reason("filter", "filter", "The packet fits one of the operator's filters.")
