import pytest

from inline.web.gate.answers import GateReason
from inline.web.gate.http_server import HttpRequest
from tests.web.offline import AWAY, HASH, HOME, MARKUP, NOW, OfflineGate, header

SITE = '[[http.site]]\nnames = ["example.test"]\n'
PROTECTED = f'{SITE}protected_paths = ["wp-admin/"]\npassword_hash = "{HASH}"\n'


def test_a_stranger_is_granted_in_banjax_terms():
    answer = OfflineGate().get()
    assert (answer.status, answer.body) == (200, b"")
    assert header(answer, "X-Accel-Redirect") == "@access_granted"
    assert header(answer, "X-Banjax-Decision") == "NoMention"


def test_a_denial_is_in_banjax_terms():
    answer = OfflineGate(f'decisions.block = ["{HOME}"]').get()
    assert answer.status == 403
    assert header(answer, "X-Accel-Redirect") == "@access_denied"
    assert header(answer, "X-Banjax-Decision") == "GlobalBlock"
    assert header(answer, "Cache-Control") == "no-cache,no-store"


def door_with(site=None, site_agent=None, everywhere=None, agent=None, runtime=None, wide="off"):
    def entry(kind, value):
        return f'{kind} = ["{value}"]' if kind else ""

    gate = OfflineGate(f"""
        [decisions]
        {entry(everywhere, "192.0.2.0/24")}
        [[decisions.site]]
        names = ["example.test"]
        {entry(site, HOME)}
        [http.user_agents]
        {entry(agent, "Fire")}
        {SITE}
        challenge = "{wide}"
        [http.site.user_agents]
        {entry(site_agent, "^F.*x$")}
    """)
    if runtime:
        gate.decide(runtime, origin="log")
    return gate


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"site": "allow", "site_agent": "deny", "everywhere": "block"}, "PerSiteAccessGranted"),
        ({"site": "deny", "site_agent": "allow", "everywhere": "allow"}, "PerSiteBlock"),
        ({"site": "challenge", "site_agent": "allow"}, "ChallengePage"),
        ({"site_agent": "deny", "everywhere": "allow"}, "PerSiteUABlock"),
        ({"site_agent": "allow", "everywhere": "challenge", "agent": "deny"}, "PerSiteUAAccessGranted"),
        ({"everywhere": "allow", "agent": "deny", "runtime": "block"}, "GlobalAccessGranted"),
        ({"agent": "allow", "runtime": "challenge"}, "GlobalUAAccessGranted"),
        ({"agent": "deny", "runtime": "allow"}, "GlobalUABlock"),
        ({"agent": "challenge"}, "ChallengePage"),
        ({"runtime": "allow", "wide": "block"}, "ExpiringAccessGranted"),
        ({"wide": "no_block"}, "ChallengePage"),
        # Where Banjax's order is not kept:
        ({"site_agent": "allow", "everywhere": "deny"}, "GlobalBlock"),
        ({"agent": "allow", "runtime": "deny"}, "ExpiringBlock"),
        ({"everywhere": "challenge", "runtime": "block"}, "ExpiringBlock"),
        ({"site": "challenge", "runtime": "deny"}, "ExpiringBlock"),
    ],
    ids=str,
)
def test_precedence(lists, expected):
    assert door_with(**lists).says() == expected


def test_a_sites_lists_leave_other_sites_alone():
    assert door_with(site="deny", site_agent="deny", wide="block").says(host="other.test") == "NoMention"


def test_the_harshest_agent_list_wins_and_case_matters():
    gate = OfflineGate('[http.user_agents]\nallow = ["bot"]\ndeny = ["Badbot", "^$", "é"]')
    assert gate.says(agent="a Badbot/1") == GateReason.GLOBAL_AGENT_DENY
    assert gate.says(agent="a badbot/1") == GateReason.GLOBAL_AGENT_ALLOW
    assert gate.says(agent=None) == GateReason.GLOBAL_AGENT_DENY
    assert gate.says(agent="\xff Badbot") == GateReason.GLOBAL_AGENT_DENY
    assert gate.says(agent="é".encode().decode("latin-1")) == GateReason.GLOBAL_AGENT_DENY


def test_a_run_time_decision_ends_on_time():
    gate = OfflineGate()
    gate.decide("deny")
    assert [gate.says(at=59), gate.says(at=60), gate.says(ip=AWAY)] == [
        "ExpiringBlock",
        "NoMention",
        "NoMention",
    ]


@pytest.mark.parametrize(("ignore", "expected"), [("true", "NoMention"), ("false", "ExpiringBlock")])
def test_ignoring_baskerville_goes_by_the_value(ignore, expected):
    gate = OfflineGate(f"{SITE}ignore_baskerville = {ignore}")
    gate.decide("deny", origin="baskerville")
    gate.decide("deny", AWAY, origin="log")
    assert (gate.says(), gate.says(ip=AWAY)) == (expected, "ExpiringBlock")


@pytest.mark.parametrize("host", ["EXAMPLE.test", "example.test.", "example.test:8443", "Example.Test.:80"])
def test_host_spellings(host):
    assert OfflineGate(PROTECTED).says("/wp-admin/", host=host) == GateReason.PASSWORD_PAGE


def test_an_exact_host_wins_and_then_the_longest_wildcard():
    gate = OfflineGate("""
        [http]
        site = [
            { names = ["*.example.test"], challenge = "block" },
            { names = ["*.open.example.test", "www.example.test"] },
        ]
    """)
    hosts = ["a.b.example.test", "x" * 300 + ".example.test", "a.open.example.test", "www.example.test"]
    assert [gate.get(host=host).status for host in hosts] == [429, 429, 200, 200]


@pytest.mark.parametrize(
    "path",
    [
        *("/wp-admin", "/wp-admin2", "/wp-admin/x?y", "//wp-admin/", "/./wp-admin", "/WP-Admin/"),
        *("/%77p-admin/x", "/a/../wp-admin/x", "/a/%2e%2e/wp-admin", "/a%2f..%2fwp-admin", "/%2fwp-admin"),
        *("/../wp-admin", "/a//b/../../wp-admin", "wp-admin", "/wp-admin#/../", "/wp-admin?/../.."),
        *("/a/..;/wp-admin", "/;x/wp-admin", "/\\wp-admin", "/a%5c..%5cwp-admin", "/wp-admin/\xff%zz%00"),
        # None of these is the exception.
        *("/wp-admin/ajax.php/../x", "/wp-admin/ajax.php/x", "/wp-admin/x?/wp-admin/ajax.php"),
        *("/wp-admin/ajax.phpx", "/wp-admin/x#/../ajax.php", "/wp-admin/x\\y/../ajax.php"),
        "/wp-admin/x/..%2fajax.php",
    ],
)
def test_every_spelling_of_a_protected_path_needs_the_password(path):
    gate = OfflineGate(f'{PROTECTED}protected_path_exceptions = ["wp-admin/ajax.php"]')
    assert gate.says(path) == GateReason.PASSWORD_PAGE


@pytest.mark.parametrize("path", ["/wp-admin/ajax.php", "/wp-admin//%61jax.php/?a=1/../"])
def test_spellings_of_an_exception(path):
    gate = OfflineGate(f'{PROTECTED}protected_path_exceptions = ["/wp-admin/ajax.php/"]')
    assert gate.says(path) == GateReason.PASSWORD_EXCEPTION


@pytest.mark.parametrize("path", ["/", "/blog/wp-admin", "/?/wp-admin", "/%2577p-admin", "/a;b/../c"])
def test_other_paths_are_open(path):
    assert OfflineGate(PROTECTED).says(path) == GateReason.NO_MENTION


def test_a_configured_path_is_spelt_as_requests_are():
    gate = OfflineGate(f'{SITE}protected_paths = ["/café", "/a%20b"]')
    assert [gate.get(path).status for path in ("/caf%C3%A9/x", "/caf\xc3\xa9", "/a b", "/cafe")] == [
        401
    ] * 3 + [200]


def test_challenge_exceptions_spare_run_time_and_site_wide_challenges_but_no_listed_address():
    gate = OfflineGate(
        f'decisions.challenge = ["198.18.0.1"]\n{SITE}challenge = "block"\nchallenge_exceptions = ["/feed/"]'
    )
    gate.decide("challenge")
    assert gate.says("/%66eed/rss") == GateReason.CHALLENGE_EXCEPTION
    assert gate.says("/feed/rss", ip=AWAY) == GateReason.SITE_WIDE_EXCEPTION
    assert gate.says("/feed/rss", ip="198.18.0.1") == GateReason.CHALLENGE_PAGE
    for path in ("/feed/../search", "/feed/%2e%2e/search", "/feed/..;/search", "/feed/..\\search", "/feeds"):
        assert (gate.says(path), gate.says(path, ip=AWAY)) == (GateReason.CHALLENGE_PAGE,) * 2


def test_other_headers_cannot_choose_the_path_or_the_client():
    gate = OfflineGate(
        f'decisions.allow = ["{AWAY}"]\n{SITE}challenge = "block"\nchallenge_exceptions = ["/feed"]'
    )
    claims = {
        "x_original_uri": "/feed",
        "x_forwarded_uri": "/feed",
        "x_forwarded_for": AWAY,
        "x_real_ip": AWAY,
    }
    assert gate.says("/search", **claims) == GateReason.CHALLENGE_PAGE


@pytest.mark.parametrize("address", [None, "", "unix:", "192.0.2.0/24", "192.0.2.1, 192.0.2.2", MARKUP])
def test_without_an_address_the_gate_says_why_and_fails_open_but_not_on_a_protected_path(address):
    gate = OfflineGate(PROTECTED)
    answer = gate.get(ip=address)
    assert (answer.status, header(answer, "X-Accel-Redirect")) == (500, "@fail_open")
    assert "proxy_set_header X-Client-IP $remote_addr" in header(answer, "X-Banjax-Error")
    answer = gate.get("/wp-admin/", ip=address)
    assert (answer.status, header(answer, "X-Accel-Redirect")) == (403, "@access_denied")


def test_a_request_that_might_be_for_a_protected_path_fails_closed(caplog):
    gate = OfflineGate(f'decisions.deny = ["{AWAY}"]\n{PROTECTED}{SITE.replace("example", "other")}')
    assert gate.says(None) == gate.says("/wp-admin", host=None) == GateReason.FAILED_CLOSED
    assert gate.says("/", host=None) == gate.says(None, host="other.test") == GateReason.NO_MENTION
    assert gate.says("/", host=None, ip=AWAY) == GateReason.GLOBAL_DENY
    assert [message.partition("proxy_set_header ")[2] for message in caplog.messages] == [
        "X-Requested-Path $request_uri",
        "X-Requested-Host $host",
    ]


def test_a_bug_fails_open_but_not_on_a_protected_path(caplog):
    gate = OfflineGate(PROTECTED)
    gate.state.index.global_lists = object()
    assert [gate.says("/"), gate.says("/wp-admin")] == [GateReason.FAILED_OPEN, GateReason.FAILED_CLOSED]
    assert caplog.text.count("a bug in Inline") == 1


@pytest.mark.parametrize("target", ["/info", "/unban", "/decision_lists", "/"])
def test_the_gate_has_no_admin_routes(target):
    assert OfflineGate().gate.answer(HttpRequest("GET", target, "HTTP/1.1", {}), NOW).status == 404


def test_report_only_grants_all_but_protected_paths():
    gate = OfflineGate(f'report_only = true\ndecisions.deny = ["{AWAY}"]\n{PROTECTED}challenge = "block"')
    assert {gate.says(ip=ip) for ip in (HOME, AWAY)} == {GateReason.REPORT_ONLY}
    assert {gate.says("/wp-admin", ip=ip) for ip in (HOME, AWAY) * 50} == {GateReason.PASSWORD_PAGE}
    told = gate.message()
    assert (told["counts"]["ReportOnly"], told["bans"]) == (2, [])


def test_a_session_is_issued_once_and_bound_to_client_and_host():
    gate = OfflineGate()
    first = gate.get()
    session = header(first, "X-Deflect-Session")
    assert header(first, "X-Deflect-Session-New") == "true"
    assert header(first, "Set-Cookie").startswith(
        f"deflect_session={session}; Path=/; Max-Age=3600; HttpOnly"
    )

    def is_new(**details):
        answer = gate.get(cookie=f"a=b; deflect_session={session}", **details)
        return header(answer, "X-Deflect-Session-New") == "true"

    assert [is_new(), is_new(ip=AWAY), is_new(host="other.test"), is_new(at=3600)] == [
        False,
        True,
        True,
        True,
    ]


def test_a_session_decision_spares_the_neighbours_and_follows_the_cookie():
    gate = OfflineGate()
    sessions = [header(gate.get(), "X-Deflect-Session") for _ in range(2)]
    gate.decide("deny", None, session=sessions[0])
    assert [gate.get(cookie=f"deflect_session={each}").status for each in sessions] == [403, 200]
    assert gate.get(cookie=f"deflect_session={sessions[0]}", ip=AWAY).status == 403


@pytest.mark.parametrize("decided", ["a+b/c==", "a%2Bb%2Fc%3D%3D"])
@pytest.mark.parametrize("sent", ["a+b/c==", "a%2Bb%2Fc%3D%3D", "a b/c=="])
def test_a_session_id_matches_escaped_or_plain(decided, sent):
    gate = OfflineGate("[http.session]\nverify = false")
    gate.decide("deny", None, session=decided)
    answer = gate.get(cookie=f"deflect_session={sent}")
    assert (answer.status, header(answer, "X-Deflect-Session")) == (403, "a+b/c==")


def test_a_mild_session_decision_does_not_hide_a_harsh_one_on_the_address():
    gate = OfflineGate()
    gate.decide("challenge", None, session="abc")
    gate.decide("block")
    assert gate.says(cookie="deflect_session=abc") == GateReason.RUNTIME_DENY


@pytest.mark.parametrize("value", [MARKUP, "a%0d%0aX-Accel-Redirect:%20/x", "a" * 5000, "%ff%00"])
def test_a_hostile_session_cookie_is_never_echoed(value):
    answer = OfflineGate("[http.session]\nverify = false").get(cookie=f"deflect_session={value}")
    assert header(answer, "X-Deflect-Session-New") == "true"
    assert header(answer, "X-Deflect-Session").isalnum()


def test_sessions_can_be_off_and_are_secure_over_https():
    assert "ession" not in OfflineGate("[http.session]\nenabled = false").get().headers
    assert header(OfflineGate().get(x_forwarded_proto="https"), "Set-Cookie").endswith("; Secure")
    assert "Secure" not in header(OfflineGate().get(), "Set-Cookie")


@pytest.mark.parametrize("path", ["/", "/wp-admin/"])
def test_markup_stays_text_in_both_pages(path):
    gate = OfflineGate('[[http.site]]\nnames = ["*"]\nchallenge = "block"\nprotected_paths = ["wp-admin"]')
    answer = gate.get(path + MARKUP, host=MARKUP, agent=MARKUP, cookie=f"deflect_challenge3={MARKUP}")
    page = answer.body.decode()
    assert "&lt;script&gt;alert(&quot;x&quot;)&lt;/script&gt;&#x27;$host&amp;" in page
    assert page.count("alert(") == page.count("<script") == 1
    assert "alert" not in answer.headers
