import base64
import hashlib
import json

import pytest

from inline.web.clients import ClientCache
from inline.web.gate.answers import GateReason
from tests.web.offline import (
    AWAY,
    BROWSER,
    HASH,
    HOME,
    MARKUP,
    NOW,
    OfflineGate,
    attempts,
    header,
    solution_to,
    zero_bits,
)

PAGE, PASSED = GateReason.CHALLENGE_PAGE, GateReason.CHALLENGE_PASSED


def challenging(keys="", site='challenge = "block"', top="", difficulty=6, **options):
    rules = f"""{top}
        [http.challenge]
        difficulty = {difficulty}
        {keys}
        [[http.site]]
        names = ["example.test", "other.test"]
        {site}
    """
    return OfflineGate(rules, **options)


def test_the_page_is_small_self_contained_and_sets_no_challenge_cookie():
    answer = challenging().get()
    page = answer.body.decode()
    assert (answer.status, header(answer, "Cache-Control")) == (429, "no-cache,no-store")
    assert header(answer, "X-Accel-Redirect") is header(answer, "X-Banjax-Decision") is None
    assert "deflect_challenge3" not in answer.headers
    assert "<noscript>" in page
    assert "://" not in page
    assert len(page) < 10_000


def test_a_solution_passes_until_it_expires():
    gate = challenging("lifetime = 100")
    cookie = gate.solve()
    assert [gate.says(cookie=cookie, at=at) for at in (0, 99, 100)] == [PASSED, PASSED, PAGE]


def test_a_solution_cannot_be_replayed_elsewhere():
    cookie, gate = challenging().solve(), challenging()
    assert gate.says(cookie=cookie, agent="another browser") == PASSED
    assert gate.says(cookie=cookie, ip=AWAY) == PAGE
    assert gate.says(cookie=cookie, host="other.test") == PAGE
    assert challenging(secret="another secret").says(cookie=cookie) == PAGE


def test_a_solution_holds_across_one_ipv6_prefix():
    gate = challenging()
    cookie = gate.solve(ip="2001:db8:0:1::1")
    assert gate.says(cookie=cookie, ip="2001:db8:0:1:ffff::2") == PASSED
    assert gate.says(cookie=cookie, ip="2001:db8:0:2::1") == PAGE


def test_the_client_cannot_choose_the_difficulty():
    easy_page = challenging(difficulty=1).get().body.decode()
    hard_enough = next(each for each in attempts(easy_page) if zero_bits(each) >= 6)
    assert challenging().says(cookie=f"deflect_challenge3={hard_enough}") == PAGE


@pytest.mark.parametrize(("bits", "expected"), [(0, PAGE), (5, PAGE), (6, PASSED), (7, PASSED)])
def test_the_work_is_counted_in_bits(bits, expected):
    gate = challenging()
    attempt = next(each for each in attempts(gate.get().body.decode()) if zero_bits(each) == bits)
    assert gate.says(cookie=f"deflect_challenge3={attempt}") == expected


def test_a_changed_digit_of_the_puzzle_is_refused_even_with_the_work_done_again():
    gate = challenging("max_failures = 0", difficulty=2)
    page = gate.get().body.decode()
    puzzle = solution_to(page)[:-8]
    for place, digit in enumerate(puzzle):
        forged = f"{puzzle[:place]}{int(digit, 16) ^ 1:x}{puzzle[place + 1 :]}"
        assert gate.says(cookie=f"deflect_challenge3={solution_to(page.replace(puzzle, forged))}") == PAGE


@pytest.mark.parametrize("junk", ["", "..", "0" * 64, "é" * 64, "z" * 64, "0" * 10_000, MARKUP])
def test_junk_cookies_get_the_page_and_do_not_hide_a_good_one(junk):
    gate = challenging()
    good = gate.solve()
    assert gate.says(cookie=f"deflect_challenge3={junk}") == PAGE
    assert gate.says(cookie=f"deflect_challenge3={junk}; {good}") == PASSED


def test_no_cookie_stands_in_for_another_kind():
    gate = challenging(site=f'challenge = "block"\nprotected_paths = ["wp-admin"]\npassword_hash = "{HASH}"')
    answer = gate.get()
    puzzle = solution_to(page := answer.body.decode())[:-8]
    session, login = header(answer, "X-Deflect-Session"), gate.log_in().partition("=")[2]
    for token in (puzzle, session):
        assert gate.says("/wp-admin", cookie=f"deflect_password3={token}") == GateReason.PASSWORD_PAGE
    for token in (session, login):
        assert gate.says(cookie=f"deflect_challenge3={solution_to(page.replace(puzzle, token))}") == PAGE


@pytest.mark.parametrize(("bind", "moved", "changed"), [("true", PASSED, PAGE), ("false", PAGE, PASSED)])
def test_binding_to_the_user_agent_goes_by_the_value(bind, moved, changed):
    gate = challenging(site=f'challenge = "block"\nbind_to_user_agent = {bind}')
    cookie = gate.solve()
    assert (gate.says(cookie=cookie, ip=AWAY), gate.says(cookie=cookie, agent="curl")) == (moved, changed)


def test_one_puzzle_carries_only_so_many_requests_however_it_is_solved():
    gate = challenging("max_requests_per_minute = 3")
    page = gate.get().body.decode()
    cookies = [f"deflect_challenge3={solution_to(page, skip)}" for skip in range(5)]
    assert [gate.says(cookie=cookie) for cookie in cookies] == [PASSED] * 3 + [PAGE] * 2
    assert gate.says(cookie=gate.solve()) == PASSED
    assert gate.says(cookie=cookies[0], at=61) == PASSED


def test_too_many_failures_earn_one_denial():
    gate = challenging("max_failures = 6\nfailure_interval = 10")
    assert [gate.get("/a/../b?c", agent=MARKUP).status for _ in range(9)] == [429] * 6 + [403] * 3
    assert gate.says() == "TooManyFailedChallenges"
    assert gate.message()["bans"] == [
        (
            ("failed challenge sha_inv", False, "deny", 300),
            HOME,
            "example.test",
            "GET",
            "/b",
            MARKUP,
        )
    ]
    assert gate.says(ip=AWAY) == gate.says(at=11) == PAGE


def test_failures_are_counted_by_ipv6_prefix():
    gate = challenging("max_failures = 2")
    addresses = ["2001:db8::1", "2001:db8::2", "2001:db8::3", "2001:db8:0:1::1"]
    assert [gate.get(ip=ip).status for ip in addresses] == [429, 429, 403, 429]


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/photo", {"accept": "image/avif,image/webp,*/*;q=0.8"}),
        ("/style", {"accept": "text/css,*/*;q=0.1"}),
        ("/script", {"accept": "*/*", "referer": "http://example.test/"}),
        ("/api", {"accept": "*/*", "sec_fetch_dest": "empty"}),
        ("/frame", {"accept": "text/html", "sec_fetch_dest": "iframe"}),
        ("/next", {"accept": "text/html", "sec_fetch_dest": "document", "sec_purpose": "prefetch"}),
        ("/favicon.ico?v=2", {}),
        ("/tab", {"accept": "text/html"}),
        ("/api", {"accept": "*/*", "agent": BROWSER}),
    ],
)
def test_a_puzzle_served_to_a_browser_is_not_a_failure(path, headers):
    gate = challenging("max_failures = 3")
    assert {gate.says(path, **headers) for _ in range(50)} == {PAGE}
    assert gate.says(accept="text/html") == PAGE
    assert gate.message()["bans"] == []


@pytest.mark.parametrize("headers", [{}, {"accept": "*/*"}, {"accept": "application/rss+xml"}])
def test_a_puzzle_served_to_a_program_is_one(headers):
    gate = challenging("max_failures = 1")
    assert [gate.get(**headers).status for _ in range(2)] == [429, 403]


def test_a_feed_readers_denial_touches_nobody_else_at_its_address():
    gate = challenging("max_failures = 3", 'challenge = "block"\nchallenge_exceptions = ["/feed"]')
    solved = gate.solve(agent=BROWSER)
    assert [gate.get("/rss").status for _ in range(5)] == [429] * 3 + [403] * 2
    assert gate.impose() == [("deny", HOME)]
    assert gate.says(cookie=solved) == gate.says(cookie=gate.solve(agent=BROWSER)) == PASSED
    assert {gate.get(path).status for path in ("/feed", "/robots.txt")} == {200}
    assert gate.says(host="unchallenged.test") == "NoMention"
    assert gate.says("/rss", at=299) == "TooManyFailedChallenges"
    assert gate.says("/rss", at=301) == PAGE


def test_only_a_high_rate_earns_a_block_whatever_the_client_claims_to_be():
    gate = challenging("block_requests_per_second = 20")
    solved = gate.solve(agent=BROWSER, at=-20)
    assert {gate.says(agent=BROWSER, at=n / 19) for n in range(400)} == {PAGE}
    assert gate.impose() == []
    assert [gate.get(agent=BROWSER, at=40).status for _ in range(201)] == [429] * 200 + [403]
    assert gate.impose() == [("block", HOME)]
    # Behind a CDN the kernel cannot drop it, and the gate still tells its visitors apart.
    assert (gate.says(agent=BROWSER, at=60), gate.says(cookie=solved, at=60)) == ("ExpiringBlock", PASSED)


@pytest.mark.parametrize("way_in", ["solution", "login", "earlier visit"])
@pytest.mark.parametrize("agent", [BROWSER, "curl"])
def test_a_client_over_the_rate_has_no_visitor_at_its_address_blocked(way_in, agent):
    site = f'challenge = "auto"\nprotected_paths = ["wp-admin"]\npassword_hash = "{HASH}"'
    gate = challenging("auto_requests_per_second = 20", site)
    cookie = f"deflect_session={header(gate.get(at=-60), 'X-Deflect-Session')}"
    for _ in range(50):
        gate.get(ip=AWAY)
    cookie = {"solution": gate.solve, "login": gate.log_in, "earlier visit": lambda: cookie}[way_in]()
    assert gate.get(cookie=cookie).status == 200
    assert {gate.get(agent=agent, at=n / 300).status for n in range(1500)} <= {429, 403}
    assert gate.impose() == ([] if agent == BROWSER else [("deny", HOME)])
    assert gate.get(cookie=cookie, at=5).status == 200
    assert gate.says(cookie=gate.solve(agent=BROWSER, at=5), at=5) == PASSED


def test_one_solution_does_not_let_a_client_swamp_the_gate():
    gate = challenging()
    assert gate.says(cookie=gate.solve(at=-20)) == PASSED
    assert [gate.get(agent=BROWSER).status for _ in range(20_001)] == [429] * 20_000 + [403]
    assert gate.impose() == [("block", HOME)]


def test_a_log_rules_denial_spares_solved_visitors_until_a_second_program_trips_it():
    gate = challenging()
    solved = gate.solve()
    client = ClientCache(gate.setup.rules, gate.setup.http).at(HOME)
    gate.decide("deny", origin="log")
    assert gate.says(cookie=solved, agent=BROWSER) == "ExpiringBlock"
    gate.state.note_offender(client, "x HTTP/1.1 FeedReader/2", 60, NOW)
    assert gate.says(cookie=solved, agent=BROWSER) == PASSED
    assert gate.get("/robots.txt", agent=BROWSER).status == 200
    assert gate.says(agent=BROWSER) == "ExpiringBlock"
    assert {gate.says(cookie=solved, agent=each) for each in ("FeedReader/2", "", 'a"b')} == {"ExpiringBlock"}
    gate.state.note_offender(client, "Disguise/1", 60, NOW)
    assert gate.says(cookie=solved, agent=BROWSER) == "ExpiringBlock"


def test_an_operators_denial_spares_nobody_even_beside_an_automatic_one():
    gate = challenging()
    solved = gate.solve()
    gate.decide("block", origin="failed_challenge")
    gate.decide("deny")
    assert gate.says(cookie=solved) == gate.says("/robots.txt") == "ExpiringBlock"


@pytest.mark.parametrize(
    "rules",
    [{}, {"site": "", "top": f'decisions.challenge = ["{HOME}"]'}, {"site": 'user_agents.challenge = ["."]'}],
)
def test_paths_meant_for_programs_are_exempt_from_every_challenge(rules):
    gate = challenging(**rules)
    assert {gate.get(path).status for path in ("/robots.txt", "/.well-known/acme-challenge/x_Y")} == {200}
    assert {gate.says(path) for path in ("/robots.txt2", "/robots.txt/../a", "/.well-known/..;/a")} == {PAGE}
    assert challenging("exceptions = []", **rules).says("/robots.txt") == PAGE


def test_a_flood_cannot_hide_in_those_paths():
    gate = challenging()
    statuses = [gate.get(f"/.well-known/{n}", agent=BROWSER).status for n in range(200)]
    assert statuses == [200] * 120 + [429] * 80  # 60 for each of the site's names
    assert gate.get("/robots.txt", ip=AWAY).status == gate.get("/robots.txt", at=61).status == 200


def test_translated_clients_count_as_their_ipv4_selves():
    gate = challenging("max_failures = 1", top='decisions.deny = ["64:ff9b::192.0.2.66", "192.0.2.67"]')
    solved = gate.solve(ip=f"64:ff9b::{HOME}")
    assert (gate.says(cookie=solved), gate.says(cookie=solved, ip=f"64:ff9b::{AWAY}")) == (PASSED, PAGE)
    assert gate.says(ip=f"64:ff9b::{AWAY}") == "TooManyFailedChallenges"
    assert gate.impose() == [("deny", AWAY)]
    assert {gate.says(ip=f"64:ff9b::192.0.2.{n}") for n in (66, 67)} == {"GlobalBlock"}


@pytest.mark.parametrize(
    "gate",
    [
        challenging("max_failures = 1", site='challenge = "no_block"'),
        challenging("max_failures = 0"),
        challenging("max_failures = 1", 'user_agents.challenge = ["."]', f'decisions.allow = ["{HOME}"]'),
    ],
    ids=["no_block", "no limit", "allow-listed"],
)
def test_who_is_never_blocked(gate):
    assert {gate.says() for _ in range(30)} == {PAGE}
    assert gate.message()["bans"] == []


def test_people_behind_one_address_are_not_blocked_for_arriving_together():
    gate = challenging("max_failures = 3")
    assert {gate.says(cookie=gate.solve()) for _ in range(10)} == {PASSED}


def test_each_checked_request_is_reported():
    gate = challenging()
    gate.get(cookie=gate.solve())
    assert gate.message()["reports"] == [
        ("ip_failed_challenge", HOME, "example.test"),
        ("ip_passed_challenge", HOME, "example.test"),
    ]


def test_a_flood_of_clients_is_remembered_and_reported_within_bounds():
    gate = OfflineGate('[http]\nmax_table_size = 16\nsite = [{ names = ["*"], challenge = "block" }]')
    for number in range(1000):
        gate.get(ip=f"198.18.{number >> 8}.{number & 255}")
    told = gate.message()
    assert len(gate.state.failures) == 16
    assert (len(told["reports"]), told["counts"]["lost_reports"]) == (250, 750)


def test_an_operators_page_surrounds_the_solver():
    answer = challenging(challenge_page="<h2>$5 café</h2><!-- inline --><hr>").get()
    page = answer.body.decode()
    assert page.startswith("<h2>$5 café</h2><div")
    assert page.endswith("</script><hr>")
    assert header(answer, "Content-Security-Policy") is None


DESKTOP = {
    "platform": "Linux",
    "timezone": "UTC",
    "language": "en",
    "languages": ["en", "fr"],
    "cpu": 8,
    "memory": 8,
    "colorDepth": 24,
    "langLength": 2,
    "screen": {"width": 1920, "height": 1080},
    "gpuRenderer": "Radeon",
    "canvasFp": "c",
    "webglFp": "w",
    "mathFp": "m",
    "webdriver": False,
    "hasPlugins": True,
    "webcam": True,
    "window": {"innerWidth": 1900, "innerHeight": 900},
}


def scored(payload):
    gate = challenging("bot_score = true")
    value = base64.b64encode(json.dumps(payload).encode()).decode()
    answer = gate.get(cookie=gate.solve() + (f"; deflect_integrity={value}" if payload else ""))
    assert answer.reason == PASSED
    return answer


@pytest.mark.parametrize(
    ("payload", "score", "factor"),
    [
        (DESKTOP, 0, ""),
        (DESKTOP | {"webdriver": True, "gpuRenderer": "Google SwiftShader"}, 17 / 31, "webdriver"),
        (DESKTOP | {"cpu": 2, "colorDepth": 16}, 3 / 31, "low_cpu"),
        (None, 1, "no_payload"),
        ([1], 1, "err_payload"),
        (DESKTOP | {"cpu": "many"}, 1, "err_payload"),
        (DESKTOP | {"platform": "x" * 1500}, 1, "err_payload"),
    ],
)
def test_the_bot_score_is_reported_and_decides_nothing(payload, score, factor):
    answer = scored(payload)
    assert float(header(answer, "X-Banjax-Bot-Score")) == pytest.approx(score, abs=1e-5)
    assert header(answer, "X-Banjax-Bot-Score-Top-Factor") == factor


def test_the_fingerprint_is_banjaxs_and_cannot_add_a_header():
    joined = b"Linux|UTC|en|en,fr|8|8|24|2|1920x1080|Radeon|c|w|m|false|true|true"
    assert header(scored(DESKTOP), "X-Banjax-Bot-Fingerprint") == hashlib.sha256(joined).hexdigest()
    hostile = DESKTOP | {"platform": "\r\nX-Accel-Redirect: /secret\r\n☃"}
    answer = scored(hostile)
    assert json.loads(header(answer, "X-Banjax-Bot-Fingerprint-Full")) == hostile
    assert header(answer, "X-Accel-Redirect") == "@access_granted"
