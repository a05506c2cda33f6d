"""The report, in a real browser."""

import pytest

from inline.html.figures import size
from inline.replay.report import Report
from inline.replay.run import replay
from inline.rules import parse_rules
from tests.browser import DESKTOP, PHONE, chromium, overflowing
from tests.packets import nxdomain, response
from tests.script import sec
from tests.tune.traffic import SMALL_DNS, SMALL_TCP, capture, generated, steady

RULES = f"{SMALL_DNS}responses_per_second = 10\n{SMALL_TCP}max_half_open = 64\n"
MARKUP = "</script><img src=x onerror=document.title=1><script>document.title=1</script>\"'"
HOSTILE_NAME = r"\060img\032src\061x\032onerror\061alert\0401\041\062." + "long" * 15 + ".example.test"
ANSWER = response(HOSTILE_NAME, "TXT", answer=[f'@ TXT "{"x" * 200}"'])


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of a replay, and fails the test if the page complains or asks for anything."""
    troubles = []

    def show(*streams, rules=RULES, viewport=DESKTOP, **options):
        loaded = parse_rules(rules)
        report = Report(loaded)
        summary = replay([capture(tmp_path, *streams)], loaded, observers=[report.observer])
        path = tmp_path / "report.html"
        path.write_text(report.page(summary, [MARKUP]), encoding="utf-8")
        page = browser.new_page(viewport=viewport, **options)
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request.url))
        page.goto(path.as_uri())
        return page

    yield show
    for context in browser.contexts:
        context.close()
    assert troubles == []


def words(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def across(page, selector, plot="#verdicts .plot"):
    """Where something begins and ends, as shares of the plot's width."""
    box, whole = page.locator(selector).first.bounding_box(), page.locator(plot).bounding_box()
    return [(x - whole["x"]) / whole["width"] for x in (box["x"], box["x"] + box["width"])]


def test_the_page_shows_what_happened_and_when(show):
    calm, flood = steady(response(client="203.0.113.1"), 2, 100), steady(ANSWER, 110, 10, start=20)
    missing = steady(nxdomain("a.example.test", client="203.0.113.1"), 3, start=40)
    page = show(calm, flood, missing, generated("syn", start=60, rate=100, seconds=3, versions=(4,)))

    assert words(page, ".tile.slipped b") == ["545"]
    assert "100% dropped or slipped" in words(page, "#attacks td")[0]
    assert words(page, ".lane b") == ["DNS reflection off this server", "SYN flood", "syn_retry"]
    assert across(page, ".lane i")[0] == pytest.approx(0.205, abs=0.01)
    assert across(page, ".lane.defence i")[0] == pytest.approx(0.605, abs=0.01)
    assert words(page, "#prefixes td")[:3] == [
        "192.0.2.0/24 victim",
        f"1,100 {1.1 * len(ANSWER):.0f} kB",
        "99.1%",
    ]
    assert words(page, "#names code")[1:] == ["www.example.test A", "*.example.test NXDOMAIN"]
    assert words(page, "#services code") == ["198.51.100.53:53 udp", "198.51.100.53:80 tcp"]
    assert words(page, "#rates figcaption")[:2] == [
        "responses_per_second 11.0\N{MULTIPLICATION SIGN} the limit",
        "nxdomains_per_second 30.0% of the limit",
    ]
    plot = page.locator("#verdicts .plot")
    plot.hover(position={"x": plot.bounding_box()["width"] * 0.255, "y": 50})
    assert words(page, "#tip div") == ["2023-11-14T22:13:45Z", "55 dropped", "55 slipped", "2 accepted"]
    painted = "([x, y]) => document.elementsFromPoint(x, y).find(e => e.tagName == 'path')?.classList[0]"
    box = plot.bounding_box()
    spots = [
        [box["x"] + x * box["width"], box["y"] + (1 - y) * box["height"]]
        for x, y in ((0.25, 0.1), (0.25, 0.3), (0.5, 0.1))
    ]
    assert [page.evaluate(painted, spot) for spot in spots] == ["slipped", "dropped", None]


def test_names_stay_text_and_fit_a_phone(show):
    page = show(steady(ANSWER, 110, 2), viewport=PHONE)
    assert words(page, "h1") == [MARKUP] and page.title().endswith(MARKUP)
    assert words(page, "#names code") == [f"{HOSTILE_NAME} TXT"]
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert overflowing(page) == []


def test_an_attack_of_many_vectors_fits_a_phone(show):
    rules = 'gateway.servers = ["198.51.100.53"]\nfloods.packets_per_second = 200'
    kinds = ("ntp-reflection", "snmp-reflection", "isakmp-reflection", "bacnet-reflection")
    page = show(
        *(generated(kind, rate=400, seconds=2, versions=(4,)) for kind in kinds), rules=rules, viewport=PHONE
    )
    assert words(page, "#attacks .badge")[0].count("reflection") == 4
    assert overflowing(page) == []


def test_bytes_saved_are_the_drops_and_what_slips_cut_off(show):
    page = show(steady(ANSWER, 12), java_script_enabled=False)
    answer_record = 12 + 201
    assert words(page, ".tile.saved b") == [f"{len(ANSWER) + answer_record} B"]


def test_report_only_shows_what_would_be_limited(show):
    page = show(steady(ANSWER, 110), rules=f"report_only = true\n{RULES}")
    assert words(page, ".tile.reported b") == ["100"]
    assert words(page, "#reasons .number") == ["Reported", "100"]
    assert words(page, ".legend li") == ["accepted", "reported"]


@pytest.mark.parametrize(
    "records", [[], [(0, ANSWER)], [(0, ANSWER), (sec(400 * 86400), ANSWER)]], ids=["empty", "one", "a year"]
)
def test_any_length_of_capture_has_a_page_even_without_limits(show, records):
    page = show(records, rules="")
    assert words(page, ".tile.accepted b") == [str(len(records))]
    assert page.locator("#names tbody tr").count() == bool(records)


def test_a_flood_in_both_families_is_told_as_the_json_tells_it(show, tmp_path):
    rules = 'gateway.servers = ["198.51.100.53", "2001:db8:53::53"]\nfloods.packets_per_second = 200'
    flood, calm = generated("ntp-reflection", 1, rate=1600, seconds=3), generated("ntp", seconds=20)
    page = show(flood, calm, rules=rules)
    result = replay([tmp_path / "in.pcap"], parse_rules(rules)).to_json()
    assert sorted(words(page, "#attacks td > code")) == ["198.51.100.53", "2001:db8:53::53"]
    assert words(page, "#attacks td:last-child") == ["3s", "3s"]
    for row, attack in zip(words(page, "#attacks td:first-child"), result["attacks"], strict=True):
        assert f"{attack['packets']:,} packets" in row and "source ports 123" in row
    assert words(page, ".tile.saved b") == [size(result["bytes"]["drop"])]
    assert "packets_per_second" in words(page, "#rates h3")[0]
    assert "None stands out" in words(page, "#prefixes")[0]
