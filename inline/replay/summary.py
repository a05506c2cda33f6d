"""The result of a replay."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from inline.attacks.record import Attack
from inline.capture.frame import (
    DATAGRAM,
    DUPLICATE,
    FRAGMENT,
    TOO_DEEP,
    TOO_SHORT,
    UNKNOWN_LINK,
    UNKNOWN_TYPE,
)
from inline.capture.pipeline import Pipeline
from inline.engine.dns.guard import DnsGuard
from inline.engine.engine import FAULT
from inline.engine.events import Episode, Event
from inline.engine.outcome import OUTCOMES, VERDICTS
from inline.replay.advice import Advice, Adviser
from inline.replay.counts import Counts
from inline.replay.judge import Judge
from inline.replay.warnings import warnings_about
from inline.rules.filters import PROTOCOLS
from inline.rules.values import IPNetwork
from inline.units import SECOND
from inline.wire.packet import CATEGORIES

NOTABLE_SHARE = 0.01
NOTABLE_PACKETS = 4


@dataclass(frozen=True)
class Summary:
    frames: int
    seen: dict[str, int]
    protocols: dict[str, dict[str, int]]  # the frames and bytes of each, the commonest first
    servers: list[IPNetwork]  # that were found, if the rules list none
    targets: list[IPNetwork]  # those of them at which the traffic converges
    categories: dict[str, int]
    verdicts: dict[str, int]
    sizes: dict[str, int]  # bytes on the wire of the frames with each verdict
    outcomes: dict[tuple[str, str], int]  # frames by reason and verdict
    delayed: int  # dropped SYNs whose handshakes complete in the capture
    intercepted: int  # limited DNS responses whose queries a gateway would have kept from the server
    duplicates: int
    unreadable: int
    incomplete_fragments: int
    start: int  # nanoseconds since 1970, on the replay's clock
    end: int
    attacks: list[Attack]
    advice: list[Advice]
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
            "protocols": self.protocols,
            "servers_found": list(map(str, self.servers)),
            "categories": self.categories,
            "verdicts": self.verdicts,
            "reasons": self.reasons,
            "bytes": self.sizes,
            "reported": self.reported,
            "delayed": self.delayed,
            "intercepted": self.intercepted,
            "duplicates": self.duplicates,
            "unreadable": self.unreadable,
            "incomplete_fragments": self.incomplete_fragments,
            "start": self.start / SECOND if self.frames else None,
            "end": self.end / SECOND if self.frames else None,
            "attacks": [attack.to_json() for attack in self.attacks],
            "advice": [each._asdict() | {"text": each.text} for each in self.advice],
            "events": [event._asdict() | {"at": event.at / SECOND} for event in self.events],
            "most_limited": [
                episode._asdict() | {"first": episode.first / SECOND, "last": episode.last / SECOND}
                for episode in self.heaviest
            ],
            "warnings": self.warnings,
        }


def summarise(pipeline: Pipeline, judge: Judge, adviser: Adviser) -> Summary:
    judge.kernel.tick(judge.now, is_last=True)  # so that the last packets are counted in their attack
    judge.collect_events()
    last_reports = judge.engine.journal.take_attack_reports(judge.now, at_once=True)
    attacks = judge.attacks.finish(last_reports, judge.now)
    counts, kinds = judge.counts, list(judge.kinds)
    verdicts, sizes, outcomes = dict.fromkeys(VERDICTS, 0), dict.fromkeys(VERDICTS, 0), {}
    for outcome, frames, size in zip(OUTCOMES, judge.outcomes, judge.sizes, strict=False):
        verdict = VERDICTS[outcome.verdict]
        verdicts[verdict] += frames
        sizes[verdict] += size
        if frames and outcome.reason:
            outcomes[outcome.reason, verdict] = frames
    unreadable = kinds[UNKNOWN_LINK] + kinds[UNKNOWN_TYPE] + kinds[TOO_DEEP] + kinds[TOO_SHORT]
    dns = judge.engine.guards.get("dns")
    return Summary(
        frames=pipeline.captures.frames,
        seen={
            "ip": kinds[DATAGRAM] + kinds[FRAGMENT] + kinds[DUPLICATE] + kinds[TOO_DEEP],
            "dns_queries": counts.queries,
            "dns_responses": counts.responses,
            "tcp": counts.tcp,
            "tcp_syns": counts.syns,
        },
        protocols=_protocols(counts),
        servers=judge.finder.servers() if judge.finder else [],
        targets=judge.finder.targets if judge.finder else [],
        categories=dict(zip(CATEGORIES, counts.categories, strict=True)),
        verdicts=verdicts,
        sizes=sizes,
        outcomes=outcomes,
        delayed=judge.delayed,
        intercepted=dns.intercepted if isinstance(dns, DnsGuard) else 0,
        duplicates=kinds[DUPLICATE],
        unreadable=unreadable + counts.cut_headers + pipeline.reassembly.headless,
        incomplete_fragments=pipeline.reassembly.incomplete,
        start=max(judge.first, 0),
        end=judge.now,
        attacks=attacks,
        advice=adviser.advise(judge.rules, attacks),
        events=judge.events,
        heaviest=[each for each in judge.engine.journal.history.heaviest(0) if _stands_out(each, outcomes)],
        warnings=[*pipeline.captures.warnings, *warnings_about(pipeline, judge)],
    )


def _protocols(counts: Counts) -> dict[str, dict[str, int]]:
    names = {number: name for name, number in PROTOCOLS.items()}
    seen = sorted(enumerate(zip(counts.frames, counts.sizes, strict=True)), key=lambda item: -item[1][0])
    return {
        names.get(number, str(number)): {"frames": frames, "bytes": size}
        for number, (frames, size) in seen
        if frames
    }


def _stands_out(episode: Episode, outcomes: dict[tuple[str, str], int]) -> bool:
    """Among forged sources the heaviest is only the luckiest, and naming it would blame a stranger."""
    if episode.rule.startswith("dns.") and episode.limit:
        return True  # it was limited for its own rate
    total = sum(frames for (reason, _), frames in outcomes.items() if reason == episode.reason)
    return episode.packets >= max(NOTABLE_SHARE * total, min(total, NOTABLE_PACKETS))
