"""The result of a replay."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from inline.capture.frame import DATAGRAM, DUPLICATE, FRAGMENT, TOO_DEEP, TOO_SHORT, UNKNOWN_LINK
from inline.capture.pipeline import Traffic
from inline.engine.engine import FAULT
from inline.engine.events import Episode, Event
from inline.engine.outcome import OUTCOMES, VERDICTS
from inline.replay.judge import Judge
from inline.replay.warnings import warnings_about
from inline.rules import Rules
from inline.units import SECOND
from inline.wire.packet import CATEGORIES


@dataclass(frozen=True)
class Summary:
    frames: int
    seen: dict[str, int]
    categories: dict[str, int]
    verdicts: dict[str, int]
    sizes: dict[str, int]  # bytes on the wire of the frames with each verdict
    outcomes: dict[tuple[str, str], int]  # frames by reason and verdict
    delayed: int  # dropped SYNs whose handshakes complete in the capture
    duplicates: int
    unreadable: int
    start: int  # nanoseconds since 1970, on the replay's clock
    end: int
    events: list[Event]
    heaviest: list[Episode]
    warnings: list[str]

    @property
    def reasons(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for (reason, _), frames in self.outcomes.items():
            totals[reason] += frames
        return dict(totals.most_common())

    @property
    def reported(self) -> int:
        """Frames that passed only because of `report_only`."""
        return sum(
            self.outcomes.get((reason, "accept"), 0) for reason in self.reasons if reason != FAULT.name
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "frames": self.frames,
            "seen": self.seen,
            "categories": self.categories,
            "verdicts": self.verdicts,
            "reasons": self.reasons,
            "bytes": self.sizes,
            "reported": self.reported,
            "delayed": self.delayed,
            "duplicates": self.duplicates,
            "unreadable": self.unreadable,
            "start": self.start / SECOND if self.frames else None,
            "end": self.end / SECOND if self.frames else None,
            "events": [event._asdict() | {"at": event.at / SECOND} for event in self.events],
            "most_limited": [
                episode._asdict() | {"first": episode.first / SECOND, "last": episode.last / SECOND}
                for episode in self.heaviest
            ],
            "warnings": self.warnings,
        }


def summarise(traffic: Traffic, judge: Judge, rules: Rules) -> Summary:
    judge.collect_events()
    counts, kinds = judge.counts, list(judge.kinds)
    verdicts, sizes, outcomes = dict.fromkeys(VERDICTS, 0), dict.fromkeys(VERDICTS, 0), {}
    for outcome, frames, size in zip(OUTCOMES, judge.outcomes, judge.sizes, strict=False):
        verdict = VERDICTS[outcome.verdict]
        verdicts[verdict] += frames
        sizes[verdict] += size
        if frames and outcome.reason:
            outcomes[outcome.reason, verdict] = frames
    unreadable = kinds[UNKNOWN_LINK] + kinds[TOO_DEEP] + kinds[TOO_SHORT]
    return Summary(
        frames=traffic.captures.frames,
        seen={
            "ip": kinds[DATAGRAM] + kinds[FRAGMENT] + kinds[DUPLICATE] + kinds[TOO_DEEP],
            "dns_queries": counts.queries,
            "dns_responses": counts.responses,
            "tcp": counts.tcp,
            "tcp_syns": counts.syns,
        },
        categories=dict(zip(CATEGORIES, counts.categories, strict=True)),
        verdicts=verdicts,
        sizes=sizes,
        outcomes=outcomes,
        delayed=judge.delayed,
        duplicates=kinds[DUPLICATE],
        unreadable=unreadable + counts.cut_headers + traffic.reassembly.headless,
        start=max(judge.first, 0),
        end=judge.now,
        events=judge.events,
        heaviest=judge.engine.journal.history.heaviest(0),
        warnings=[*traffic.captures.warnings, *warnings_about(traffic, judge, rules)],
    )
