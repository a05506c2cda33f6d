"""The live page, from made-up answers. netns/drills/test_dashboard.py opens a daemon's."""

import pytest
from scapy.layers.inet import ICMP, IP

from inline.dashboard.page import STEP_SECONDS, STEPS, Traffic, headline, live_page
from inline.errors import BadInputError
from inline.rules import parse_rules
from tests.attacks.samples import NOON, attack
from tests.browser import DESKTOP, PHONE, chromium, overflowing
from tests.daemon.samples import status
from tests.engine.floods.test_guard import sample
from tests.engine.floods.victim import Victim, answer, junk, newcomer, stream
from tests.packets import SERVER
from tests.script import sec

HOSTILE = "<img src=x onerror=alert(1)>\N{RIGHT-TO-LEFT OVERRIDE}" + "a" * 500
SERVICE = {
    "address": "2001:db8:1111:2222:3333:4444:5555:6666",
    "protocol": "udp",
    "port": 65535,
    "usual_packets_per_second": 12_345,
    "packets_per_second": 123_456,
    "answered": 1,
    "state": "answering",
    "is_failing": False,
    "is_rough": False,
}
SERVED, RETRY, UNSERVED = (
    "Clients are being served",
    "Some clients may have to retry",
    "Some clients are not being served",
)


def busy_traffic(seconds):
    traffic = Traffic()
    for second in range(NOON - seconds, NOON + 1):
        rate = 1e5 + second * 7919 % 1e6
        rates = {"accept": 2 * rate, **dict.fromkeys(("slip", "drop", "unjudged", "would_drop"), rate)}
        traffic.add(rates, second)
    return traffic


def test_the_most_that_a_flood_can_put_on_the_page_is_small_fits_and_stays_text():
    record = attack(HOSTILE, public="").to_json() | {"detail": HOSTILE}
    record["filters"] = [record["filters"][0] | {"in_force": True}] * 32
    event = {"kind": "syn_retry", "target": HOSTILE, "detail": HOSTILE, "since": NOON}
    filter = {
        "match": HOSTILE,
        "origin": "manual",
        "limit": 9,
        "enforced": False,
        "reason": HOSTILE,
        "packets": 1,
    }
    crowded = status(
        attacks=[record] * 256, defences=[event] * 999, faults=[event] * 64, filters=[filter] * 999
    )
    html = live_page(crowded, {"count": 9999, "first": [SERVICE] * 8}, [record] * 8, busy_traffic(1000), NOON)
    assert len(html.encode()) < 100_000 and "\N{RIGHT-TO-LEFT OVERRIDE}" not in html
    with chromium() as browser:
        page = browser.new_page(java_script_enabled=False)
        page.set_content(html)
        assert page.locator("img").count() == 0 and "<img" in page.inner_text("#attacks")
        assert "And 248 more" in page.inner_text("#attacks")
        for viewport in (PHONE, DESKTOP):
            page.set_viewport_size(viewport)
            assert overflowing(page) == []


def refusal(packet):
    return bytes(IP(src=SERVER, dst=IP(packet).src) / ICMP(type=3, code=3) / packet[:28])


@pytest.mark.parametrize(
    ("host", "junk_rate", "expected"),
    [
        (lambda at, name, packet: answer(packet), 0, SERVED),
        (lambda at, name, packet: answer(packet), 600, SERVED),
        (lambda at, name, packet: name == "clients" and answer(packet), 600, RETRY),
        (lambda at, name, packet: at < 20 and answer(packet), 0, UNSERVED),
        (lambda at, name, packet: answer(packet) if at < 20 else refusal(packet), 0, UNSERVED),
        (None, 0, "No attack"),
    ],
    ids=["calm", "a crowd", "much goes unanswered", "it hangs", "it dies", "it never answers"],
)
def test_the_heading_says_what_the_flood_guard_sees_of_a_service(host, junk_rate, expected):
    streams = stream("clients", newcomer(30), 40, 0, 22), stream("junk", junk(30, 30), junk_rate, 20, 22)
    services = Victim(host=host).send(*streams).engine.guards["floods"].services
    assert headline(status(), services.health(8, sec(22))).text == expected


@pytest.mark.parametrize(("rate", "weight", "expected"), [(1, 512, SERVED), (32, 16, RETRY)])
def test_one_heavy_sample_of_a_small_service_raises_no_alarm(rate, weight, expected):
    victim = Victim("[floods]", host=lambda at, name, packet: answer(packet))
    victim.send(stream("client", newcomer(30), 1, 0, 3))
    sample(victim, stream("unanswered", junk(30, 30), rate, 20, 21), weight)
    assert headline(status(), victim.engine.guards["floods"].services.health(8, sec(21))).text == expected


def test_the_heading_never_claims_more_than_is_known():
    well, attacked = {"count": 1, "first": [SERVICE]}, status(attacks=[attack().to_json()])
    assert headline(attacked, well)[:2] == ("warning", "Under attack, and clients are being served")
    assert headline(attacked, None)[:2] == ("warning", "Under attack")
    attacked["attacks"][0]["vectors"][0]["protocol"] = "http"
    assert headline(attacked, well).text == "Under attack"
    assert headline(status(), None)[:2] == ("", "No attack")
    assert headline(status(faults=[{}]), well)[:2] == ("bad", "Inline has a fault")


def test_traffic_keeps_ten_minutes_and_counts_a_reported_packet_once():
    assert len(busy_traffic(1000)) == STEPS == 600 / STEP_SECONDS
    traffic = Traffic()
    traffic.add({"accept": 10, "would_drop": 4, "slip": 1, "drop": 2, "unjudged": 3}, 0)
    assert traffic == {0: (6, 3, 4, 1, 2)}


def test_report_only_is_said_in_the_heading():
    mixed = status(mode="mixed", modes={"dns": "report_only", "tcp": "enforcing"})
    assert "Report only for dns:" in live_page(mixed, None, [], {}, NOON)
    assert "Report only" not in live_page(status(), None, [], {}, NOON)


def test_the_page_listens_only_on_loopback():
    assert parse_rules("").dashboard is None
    assert str(parse_rules("[dashboard]").dashboard.listen) == "127.0.0.1:9154"
    assert parse_rules('dashboard.listen = "[::1]:80"').dashboard.listen.host == "::1"
    with pytest.raises(BadInputError, match=r"dashboard\.listen.*: must be a loopback address.*ssh -L"):
        parse_rules('dashboard.listen = "0.0.0.0:9154"')
