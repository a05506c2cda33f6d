"""What passes between the supervisor and the web process: commands down, and beats up.

The web process handles hostile input, so the supervisor does not trust it. A message is JSON, every list and
text in it is bounded, and it holds requests for bans, never decisions: `penalties` checks and makes those.
"""

from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from inline.child import Role
from inline.decisions import model
from inline.decisions.model import Decision, host_or_nothing
from inline.engine.attack_counter import AttackCounter, AttackReport
from inline.rules.http import HttpRules, LogRule, RuleDecision
from inline.text import printable
from inline.web import floods
from inline.web.clients import Client
from inline.web.windows import Windows

MESSAGE_SECONDS = 0.025  # the least time between two messages
BEAT_SECONDS = 0.25  # and the most, unless the process is idle
IDLE_AFTER_SECONDS = 2  # with no request and no line of the log
IDLE_BEAT_SECONDS = 3
MAX_WAITING_BANS = 20_000
MAX_ITEMS = 250  # of each kind in one message
MAX_TEXT = 255
# Until its decision comes back from the supervisor, a client's ban would be asked for again and again.
REPEAT_SECONDS = 1.0

FAILED_CHALLENGE = "failed challenge sha_inv"
FAILED_PASSWORD = "failed challenge password"
PASSED, FAILED = "ip_passed_challenge", "ip_failed_challenge"

Text = Annotated[str, Field(max_length=MAX_TEXT)]
Number = Annotated[int, Field(ge=0, lt=1 << 53)]
Time = Annotated[int, Field(ge=-1, lt=1 << 62)]


class Configure(NamedTuple):
    """The first command, and the one for each reload."""

    setup: bytes  # a pickle of its own, so that the web process can leave the reading of it to a thread


class MirrorDecisions(NamedTuple):
    added: list[Decision]
    removed: list[Decision]


class Listen(NamedTuple):
    """All the decisions have been sent, so requests can be answered."""


class Penalty(NamedTuple):
    """What the rules prescribe for one kind of misbehaviour."""

    trigger: Text  # a rule's label, or the kind of failure
    from_log: bool
    decision: RuleDecision
    seconds: Number

    @classmethod
    def of_rule(cls, http: HttpRules, rule: LogRule) -> "Penalty":
        return cls(rule.label[:MAX_TEXT], True, rule.decision, http.duration_of(rule))

    @classmethod
    def of_failure(cls, http: HttpRules, trigger: str, decision: RuleDecision) -> "Penalty":
        return cls(trigger, False, decision, http.block_duration)

    def decision_on(self, client: Client, host: str, now: float) -> Decision:
        return Decision.make(
            client.network,
            self.decision.value,
            now=now,
            seconds=self.seconds,
            origin=model.LOG if self.from_log else model.FAILED_CHALLENGE,
            reason=self.trigger,
            seen_on=site_name(host),
        )


class BanRequest(NamedTuple):
    """A penalty, and the request that earned it."""

    penalty: Penalty
    address: Text
    host: Text
    method: Text
    path: Text
    agent: Text


class FloodReport(NamedTuple):
    """The fields of an `AttackReport` that the gate fills. Times are nanoseconds since 1970."""

    target: Text
    detail: Text
    first: Time
    last: Time
    rows: Annotated[list[tuple[Time, Number, Number, Number, Number]], Field(max_length=MAX_ITEMS)]
    reasons: dict[Literal["challenge", "deny"], Number]
    is_over: bool
    senders: Annotated[dict[Text, Number], Field(max_length=MAX_ITEMS)]

    def attack_report(self, shift: int) -> AttackReport:
        """`shift` turns its times into those of the reader's clock."""
        first, last = (each + shift if each >= 0 else each for each in (self.first, self.last))
        rows = [[at + shift, *counts] for at, *counts in self.rows]
        return (
            AttackCounter(floods.KIND, self.target, floods.PROTOCOL)
            .report(0, self.is_over)
            ._replace(
                detail=printable(self.detail),
                first=first,
                last=last,
                rows=rows,
                reasons={str(reason): count for reason, count in self.reasons.items()},
                senders={printable(address): count for address, count in self.senders.items()},
            )
        )


class WebBeat(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    bans: list[BanRequest] = Field([], max_length=MAX_ITEMS)
    reports: list[tuple[Literal["ip_passed_challenge", "ip_failed_challenge"], Text, Text]] = Field(
        [], max_length=MAX_ITEMS
    )
    unbans: list[Text] = Field([], max_length=MAX_ITEMS)
    floods: list[FloodReport] | None = Field(None, max_length=MAX_ITEMS)  # None between two counts
    counts: dict[Text, Number] = Field({}, max_length=MAX_ITEMS)  # since the last message
    tables: dict[Text, Number] = Field({}, max_length=MAX_ITEMS)  # entries in use


WEB = Role(
    "web process",
    "inline.web.main",
    WebBeat.model_validate_json,
    hung_seconds=5,
    max_bytes=4 << 20,
    rest_seconds=MESSAGE_SECONDS / 2,
)


class MessageBuffer:
    """What gathers between two beats."""

    def __init__(self, capacity: int) -> None:
        self.counts: Counter[str] = Counter()
        self.wants_reports = False
        self.report_only = False
        self._bans: list[BanRequest] = []
        self._reports: list[tuple[str, str, str]] = []
        self._unbans: list[str] = []
        self._recent = Windows(capacity)

    @property
    def is_urgent(self) -> bool:
        return bool(self._bans or self._reports or self._unbans)

    def request_ban(self, penalty: Penalty, client: Client, request: tuple[str, ...], now: float) -> None:
        """`request` is the host, method, path and User-Agent of the request that earned it."""
        pause = penalty.seconds if self.report_only else REPEAT_SECONDS
        if len(self._bans) >= MAX_WAITING_BANS:
            self.counts["lost_offences"] += 1
        elif self._recent.hit((client.name, penalty, self.report_only), now, pause) == 1:
            self._bans.append(
                BanRequest(penalty, str(client.address), *(each[:MAX_TEXT] for each in request))
            )

    def report(self, name: str, client: Client, host: str) -> None:
        if not self.wants_reports:
            return
        if len(self._reports) < MAX_ITEMS:
            self._reports.append((name, str(client.address), host[:MAX_TEXT]))
        else:
            self.counts["lost_reports"] += 1

    def unban(self, client: Client) -> None:
        self._unbans = [*self._unbans, str(client.address)][:MAX_ITEMS]

    def take(self) -> dict[str, Any]:
        """The fields of the next message."""
        message = {
            "bans": self._bans[:MAX_ITEMS],
            "reports": self._reports,
            "unbans": self._unbans,
            "counts": dict(self.counts),
        }
        del self._bans[:MAX_ITEMS]
        self._reports, self._unbans = [], []
        self.counts.clear()
        return message


def site_name(host: str) -> str:
    """Empty unless the text is a host name. A log writes `-` for none."""
    return "" if host == "-" else host_or_nothing(host)
