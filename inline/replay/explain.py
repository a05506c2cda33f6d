"""One frame's verdict, step by step. Everything before it is replayed, since verdicts depend on the past."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from inline.capture import frame as kinds
from inline.capture.decap import MAX_DEPTH, NFLOG, RAW
from inline.capture.frame import Frame
from inline.capture.merge import Captures
from inline.capture.pipeline import Pipeline
from inline.engine.outcome import ACCEPT, ACCEPTED, REASONS, VERDICTS, Outcome
from inline.errors import BadInputError
from inline.replay.dissect import dissect
from inline.replay.judge import Judge
from inline.replay.warnings import EXCERPT, unsupported
from inline.rules import Rules
from inline.text import counted, printable
from inline.units import SECOND, time_text

UNJUDGED = {
    kinds.NOT_IP: "this frame holds no IP packet",
    kinds.DUPLICATE: "this is a second copy of a packet that was judged in an earlier frame",
    kinds.UNKNOWN_LINK: "its link type is not supported",
    kinds.TOO_DEEP: f"it is nested deeper than the limit of {MAX_DEPTH} headers",
    kinds.TOO_SHORT: "its link or IP header is cut short or malformed",
}


@dataclass(frozen=True)
class Explanation:
    frame: Frame
    dissection: list[str]
    steps: list[str]
    outcome: Outcome

    def to_json(self) -> dict[str, Any]:
        reason = REASONS.get(self.outcome.reason or "")
        return {
            "frame": self.frame.number,
            "time": self.frame.time / SECOND,
            "verdict": VERDICTS[self.outcome.verdict],
            "reason": self.outcome.reason,
            "rule": reason.rule if reason else None,
            "steps": self.steps,
            "dissection": self.dissection,
        }

    def render(self) -> str:
        frame = self.frame
        captured = frame.end - frame.start
        size = counted(frame.size, "byte") + (f", {captured:,} captured" if captured < frame.size else "")
        seconds, nanoseconds = divmod(int(frame.time), SECOND)
        return "\n".join(
            [
                f"Frame {frame.number}: {size}, at {time_text(seconds, nanoseconds // 1000)}",
                "",
                *self.dissection,
                "",
                *(f"{number}. {printable(step, 2000)}" for number, step in enumerate(self.steps, 1)),
                "",
                *self._verdict(),
            ]
        )

    def _verdict(self) -> list[str]:
        verdict, reason = VERDICTS[self.outcome.verdict], REASONS.get(self.outcome.reason or "")
        if reason is None:
            return [f"Verdict: {verdict}"]
        only = ", reported only" if self.outcome.verdict == ACCEPT and reason.rule else ""
        rule = [f"Rule: {reason.rule}"] if reason.rule else []
        return [f"Verdict: {verdict} ({reason.name}{only})", reason.meaning, *rule]


def explain(
    captures: Captures,
    number: int,
    rules: Rules,
    parser: str = "fast",
    progress: Callable[[Captures], None] | None = None,
) -> Explanation:
    judge = Judge(rules, parser, 0, [])
    wanted: Frame | None = None
    with closing(captures):
        for arrived, ready in judge.prepared(Pipeline(captures).rounds()):
            if arrived and arrived[0].number <= number <= arrived[-1].number:
                wanted = arrived[number - arrived[0].number]
            leader = _leader_of(wanted) if wanted else None
            if wanted and leader in ready:
                judge.judge_all(ready[: ready.index(leader)])
                return _explained(judge, wanted, leader)
            judge.judge_all(ready)
            if progress:
                progress(captures)
    causes = "".join(f"\n{warning}" for warning in captures.warnings)
    raise BadInputError(
        f"there is no frame {number}: the capture has {counted(captures.frames, 'frame')}{causes}"
    )


def _leader_of(frame: Frame) -> Frame:
    """The frame at which this one's datagram is judged."""
    return _leader_of(frame.leader) if frame.leader else frame


def _explained(judge: Judge, wanted: Frame, leader: Frame) -> Explanation:
    journal = judge.engine.journal
    journal.explaining = True
    judge.judge(leader)
    judged = journal.steps or ["no rule covers this packet"]
    dissection = dissect(wanted.raw(), wanted.link)
    if leader.is_stray_fragment():
        stray = "the other fragments of its datagram are missing or overlap, so it is judged by itself"
        return Explanation(wanted, dissection, [stray, *judged], leader.outcome or ACCEPTED)
    if leader.kind == kinds.UNKNOWN_TYPE:
        return Explanation(wanted, dissection, [f"not judged: {unsupported(leader.ether_type)}"], ACCEPTED)
    if leader.kind != kinds.DATAGRAM:
        return Explanation(wanted, dissection, [f"not judged: {UNJUDGED[leader.kind]}"], ACCEPTED)
    steps = [EXCERPT] * judge.was_led_in + judged
    if leader.ip_data is not leader.data:
        steps.insert(0, f"this is a fragment; its datagram is judged whole, at frame {leader.number}")
        dissection += ["", "Reassembled:", *dissect(leader.ip(), RAW)]
    elif leader.link == NFLOG:  # which Scapy does not know
        dissection = dissect(leader.ip(), RAW)
    return Explanation(wanted, dissection, steps, leader.outcome or ACCEPTED)
