"""One attack as a page for a customer or an upstream. It names no inner address or path."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from inline.attacks import words
from inline.attacks.record import Json, is_within, network_of
from inline.html import render
from inline.html.charts import Buckets, Chart, Span, stacked_chart
from inline.units import SECOND

MAX_BUCKETS = 720
# What may be an address, a network, or an address with a port.
ADDRESS = re.compile(r"\[[0-9a-f:.]+\]:\d+|[0-9a-f]*[:.][0-9a-f:.]*[0-9a-f](::)?(/\d+)?")


class Capture(NamedTuple):
    size: int | None  # None if it is no longer kept
    digest: str


def attack_page(attack: Json) -> str:
    chart, step = _chart(attack)
    is_inbound = not any(each["server"] for each in attack["vectors"])
    victim = attack["public_address"] if words.is_translated(attack) else attack["target"].split(" from ")[0]
    details = (_without_addresses(each["detail"], attack) for each in attack["vectors"][:10])
    return render(
        "attack.html",
        attack=attack,
        victim=victim,
        names_hosts=is_inbound and not words.is_translated(attack),
        details=[each for each in dict.fromkeys(details) if each],
        timeline=chart,
        step=step,
        captures=[_capture(Path(path)) for path in attack["evidence"]],
        words=words,
    )


def _without_addresses(detail: str, attack: Json) -> str:
    """A guard's detail is for the operator, and may name clients or the inner address."""

    def replace(found: re.Match[str]) -> str:
        if not (network := network_of(found[0])):
            return found[0]
        return attack["public_address"] if is_within(attack["target"], network) else "(withheld)"

    return ADDRESS.sub(replace, detail)


def _chart(attack: Json) -> tuple[Chart, int]:
    """The chart, and the seconds that each of its steps averages over."""
    rows, step = attack["timeline"]["rows"], attack["timeline"]["step"]
    start, end = int(attack["started"]), int(attack["last_seen"])
    step *= (end - start) // step // MAX_BUCKETS + 1
    margin = 1 + (end - start) // step // 30
    buckets = Buckets(start // step - margin, step * SECOND, end // step - start // step + 1 + 2 * margin)
    layers = {name: [0.0] * buckets.used for name in ("accepted", "reported", "dropped")}
    for second, packets, _, dropped, reported in rows:
        if 0 <= (index := second // step - buckets.first) < buckets.used:
            for name, count in zip(layers, (packets - dropped - reported, reported, dropped), strict=True):
                layers[name][index] += max(0, count) / step
    spans = [
        Span("attack", each["name"], "", round(each["started"] * SECOND), round(each["last_seen"] * SECOND))
        for each in attack["vectors"]
    ]
    return stacked_chart(buckets, layers, spans), step


def _capture(path: Path) -> Capture:
    try:
        with path.open("rb") as file:
            return Capture(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())
    except OSError:
        return Capture(None, "")
