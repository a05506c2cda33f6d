"""The view, from made-up answers. netns/drills/test_top.py runs it against a daemon."""

import base64
import io

import pytest
from rich.console import Console

from inline.top.figures import Figures
from inline.top.screen import frame
from tests.daemon.samples import status
from tests.packets import nxdomain, response, segment

ATTACK = {"kind": "dns_flood", "target": "[red]x[/red]", "detail": "\x1b[2J", "since": 940}
RECORD = ATTACK | {
    "vector": "DNS flood",
    "address": None,
    "public_address": None,
    "packets": 0,
    "ended": None,
}
EPISODE = {"network": "192.0.2.0/24", "subject": "a." * 100, "reason": "dns_response_rate"}
EPISODE |= {"packets": 12345, "peak_rate": 900, "limit": 20}


def sample(*packets):
    return {
        "packets": [[0, base64.b64encode(packet).decode(), len(packet)] for packet in packets],
        "nat64_prefixes": ["64:ff9b::/96"],
    }


def drawn(figures, width=100, height=24, unicode=True):
    console = Console(file=io.StringIO(), width=width)
    console.print(frame(figures, width, height, 1000, unicode))
    return console.file.getvalue().splitlines()


def rows(figures):
    return [" ".join(line.split()) for line in drawn(figures)]


def test_rates_are_differences_and_talkers_are_shares():
    figures = Figures()
    figures.update(status(1000), sample(response(), response(), b"junk"), 10)
    missing = nxdomain("x.example.test", client="2001:db8:1::7")
    figures.update(status(3000), sample(response(), missing, segment("S", "203.0.113.5")), 12)
    assert {
        "accept 4,000 12,000 █",
        "slip 1,000 3,000 ▂",
        "unjudged 2,000 6,000 ▄",
        "by reason 2,000 6,000 dns_response_rate",
        "75% 192.0.2.0/24 75% www.example.test 100% 203.0.113.0/24",
        "25% 2001:db8:1::/56 25% *.example.test NXDOMAIN",
    } <= set(rows(figures))


def test_forged_sources_are_no_top_talkers_and_a_translated_client_is_itself():
    figures = Figures()
    forged = [segment("S", f"198.18.{n}.1") for n in range(90)]
    figures.update(status(), sample(*forged, *[segment("S", "64:ff9b::203.0.113.5")] * 10), 10)
    assert rows(figures)[-2:] == ["10% 203.0.113.0/24", "90% spread over 90"]


def test_a_restarted_daemon_is_not_compared_with_the_last_one():
    figures = Figures()
    figures.update(status(1), sample(), 10)
    figures.update(status(5000, pid=9), sample(), 11)
    assert figures.to_json()["rates"]["accept"] == 0


def test_outside_text_stays_text_and_faults_stand_out():
    figures = Figures()
    down = [{"name": "dns-0", "pid": None, "waiting": 0}]
    figures.update(
        status(attacks=[RECORD], defences=[ATTACK], workers=down), sample(response(r"\027[2J[red]x.test")), 10
    )
    assert {r"DEFENCE dns_flood on [red]x[/red] for 1m \x1b[2J", "dns-0 is down"} <= set(rows(figures))
    assert "ATTACK DNS flood on [red]x[/red] not measured yet" in rows(figures)
    assert "\x1b" not in "".join(drawn(figures))


@pytest.mark.parametrize(("width", "height", "unicode"), [(80, 24, True), (40, 24, False), (200, 60, True)])
def test_a_crowded_frame_fits_the_terminal(width, height, unicode):
    figures = Figures()
    crowded = status(9, attacks=[RECORD] * 200, defences=[ATTACK] * 200, heaviest=[EPISODE] * 10)
    figures.update(crowded, sample(*(response(client=f"198.18.{n}.1") for n in range(50))), 10)
    lines = drawn(figures, width, height, unicode)
    assert len(lines) == height and max(map(len, lines)) <= width
    assert unicode or "".join(lines).isascii()
