"""What the live page shows. Every list is cut short, so that no flood makes the page large."""

import socket
from typing import NamedTuple

from inline.attacks import words
from inline.attacks.record import Json
from inline.engine.floods.rates import FAR_ABOVE
from inline.filters.lines import action_text
from inline.html import render
from inline.html.charts import Buckets, Chart, stacked_chart
from inline.text import counted
from inline.top.attention import attention
from inline.units import SECOND

LISTED = 8
STEP_SECONDS = 3  # the daemon's rates are averages over so long
STEPS = 200
STRAINED_STATES = ("behind", "challenged", "down", "limited", "rationed")
FLOODED = 100  # packets a second; below that, a burst at a quiet service means little
FAILING = "A service gives fewer answers than usual, though it is still asked."
STRAINED = "A service is asked far more than it answers, and newcomers may be among the rest."
LAYERS = ("accepted", "unjudged", "reported", "slipped", "dropped")


class Traffic(dict[int, tuple[float, ...]]):
    """The rate of each of `LAYERS`, by the step of time."""

    def add(self, rates: Json, now: float) -> None:
        if rates:
            accepted = max(0, rates["accept"] - rates["would_drop"])
            others = (rates[name] for name in ("unjudged", "would_drop", "slip", "drop"))
            self[int(now) // STEP_SECONDS] = accepted, *others
        if len(self) > STEPS:
            del self[next(iter(self))]


class Headline(NamedTuple):
    level: str  # "good", "warning", "bad", or "" for unknown
    text: str
    note: str


def live_page(
    status: Json,
    services: Json | None,
    history: list[Json],
    traffic: dict[int, tuple[float, ...]],
    now: float,
) -> str:
    return render(
        "live.html",
        scripts=("page.js", "live.js"),
        gateway=socket.gethostname(),
        status=status,
        headline=headline(status, services),
        services=services,
        level_of=level_of,
        problems=[*(each["detail"] for each in status["faults"]), *attention(status)],
        attacks=sorted(status["attacks"], key=lambda each: -each["peak_packets_per_second"]),
        history=history,
        timeline=_chart(traffic, now),
        filter_action=action_text,
        listed=LISTED,
        now=now,
        words=words,
    )


def headline(status: Json, services: Json | None) -> Headline:
    """The answer to "are real clients being served?". It claims no more than Inline has seen."""
    levels = {level_of(each) for each in services["first"]} if services else set()
    count = len(status["attacks"])
    attacks = f"{counted(count, 'attack')} under way." if count else "No attack is under way."
    level = "warning" if count else "good"
    if "bad" in levels:
        return Headline("bad", "Some clients are not being served", f"{attacks} {FAILING}")
    if status["faults"]:
        return Headline("bad", "Inline has a fault", attacks)
    if "warning" in levels:
        return Headline("warning", "Some clients may have to retry", f"{attacks} {STRAINED}")
    if any(words.unit(each) == "request" for each in status["attacks"]):
        return Headline(level, "Under attack", f"{attacks} Handshakes do not show how a flooded site fares.")
    if "good" in levels:
        text = "Under attack, and clients are being served" if count else "Clients are being served"
        return Headline(level, text, f"{attacks} No service has fallen behind its usual answers.")
    cause = "it has seen no service answer" if services else "only a working [floods] guard can"
    unknown = f"Inline cannot tell how clients fare: {cause}."
    return Headline(level if count else "", "Under attack" if count else "No attack", unknown)


def level_of(service: Json) -> str:
    """A service that never answers, such as a receiver of logs, shows nothing of how it fares."""
    if service["is_failing"]:
        return "bad"
    is_flooded = service["packets_per_second"] > max(FLOODED, FAR_ABOVE * service["usual_packets_per_second"])
    share = None if service["is_rough"] else service["answered"]
    if service["state"] in STRAINED_STATES or (is_flooded and share is not None and share < 0.5):
        return "warning"
    return "good" if service["state"] == "answering" and share != 0 else ""


def _chart(traffic: dict[int, tuple[float, ...]], now: float) -> Chart:
    """Until the daemon has run for long, it shows less time."""
    last = int(now) // STEP_SECONDS
    last -= last not in traffic
    steps = range(last + 1 - max(len(traffic), STEPS // 5), last + 1)
    rows = (traffic.get(step, (0,) * len(LAYERS)) for step in steps)
    layers = dict(zip(LAYERS, zip(*rows, strict=True), strict=True))
    return stacked_chart(Buckets(steps[0], STEP_SECONDS * SECOND, len(steps)), layers, ())
