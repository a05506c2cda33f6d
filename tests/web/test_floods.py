"""The challenge that a flood turns on, or an operator. Times are seconds on the gate's clock."""

import pytest

from inline.decisions.model import Decision
from inline.units import SECOND
from inline.web.floods import EVERYONE, SITE_CHALLENGE
from inline.web.gate.answers import GateReason
from tests.web.offline import AWAY, BROWSER, HOME, NOW, OfflineGate, header

OPEN, PAGE, SPARED = GateReason.NO_MENTION, GateReason.CHALLENGE_PAGE, GateReason.EARLIER_VISITOR
BOTS = [f"198.18.0.{number}" for number in range(200)]


def watching(top="", challenge="auto"):
    return OfflineGate(f"""{top}
        [http.challenge]
        difficulty = 2
        [[http.site]]
        names = ["example.test", "*.example.test"]
        challenge = "{challenge}"
        challenge_exceptions = ["/feed"]
        auto_requests_per_second = 20
    """)


def session(gate, ip=HOME, at=0, path="/"):
    return f"deflect_session={header(gate.get(path, ip=ip, at=at), 'X-Deflect-Session')}"


def flood(gate, start, seconds, rate, bots=BOTS, jars=None, path="/random"):
    """The time and the answer of each request. With `jars`, the bots keep their cookies."""
    answers = []
    for number in range(int(seconds * rate)):
        at, ip = start + number / rate, bots[number % len(bots)]
        answer = gate.get(f"{path}{number}", ip=ip, at=at, agent=BROWSER, cookie=(jars or {}).get(ip))
        if jars is not None:
            jars[ip] = f"deflect_session={header(answer, 'X-Deflect-Session')}"
        answers.append((at - start, answer.reason))
    return answers


def reports(gate, at):
    return gate.state.floods.reports(NOW + at)


@pytest.mark.parametrize(("rate", "noticed"), [(21, 2), (40, 1), (200, 0.2)])
def test_a_flood_is_challenged_soon_and_from_then_on(rate, noticed):
    answers = flood(watching(), 10, 5, rate, jars={})
    first = next(at for at, reason in answers if reason == PAGE)
    assert noticed - 0.1 < first <= noticed + 1e-6
    assert {reason for at, reason in answers if at >= first} == {PAGE}


def test_steady_traffic_under_the_threshold_and_a_pages_burst_start_nothing():
    gate = watching()
    answers = flood(gate, 0, 30, 19) + flood(gate, 31, 0.1, 400, [HOME])
    assert ({reason for _, reason in answers}, reports(gate, 32)) == ({OPEN}, [])


def test_the_challenge_covers_the_whole_site_and_no_other_and_ends_after_the_flood():
    gate = watching()
    flood(gate, 10, 4, 100)
    assert [gate.says(host=host, at=14) for host in ("a.example.test", "other.test")] == [PAGE, OPEN]
    assert {gate.get(path, at=14).status for path in ("/feed", "/robots.txt")} == {200}
    assert gate.says(cookie=gate.solve(at=14), at=14) == GateReason.CHALLENGE_PASSED

    (during,), (after,) = reports(gate, 43), reports(gate, 45)
    assert (during.kind, during.target, during.is_over, after.is_over) == (
        "http_flood",
        "example.test",
        False,
        True,
    )
    assert [each / SECOND - NOW for each in (during.first, during.last)] == pytest.approx([10, 14], abs=0.25)
    assert [sum(row[column] for row in during.rows) for column in (1, 3)] == [405, 362]
    assert (gate.says(at=45), reports(gate, 46)) == (OPEN, [])


def test_whoever_was_browsing_before_goes_on_but_not_with_a_borrowed_or_made_up_session():
    gate = watching("http.session.verify = false")
    earlier = session(gate, at=9.9)
    flood(gate, 10, 2, 100)
    later = session(gate, AWAY, at=12)
    assert {gate.says(cookie=earlier, at=12 + n / 100) for n in range(150)} == {SPARED}
    for cookie in (later, earlier, "deflect_session=" + "0" * 56):
        assert gate.says(cookie=cookie, ip=AWAY, at=14) == PAGE


def test_one_bot_that_was_there_first_is_stopped_alone():
    gate = watching()
    earlier, jars = session(gate), {AWAY: session(gate, AWAY)}
    answers = flood(gate, 10, 12, 90, [AWAY], jars)
    assert {reason for at, reason in answers if at > 8} == {PAGE}
    assert gate.says(cookie=earlier, at=22) == SPARED


def test_many_bots_that_collected_sessions_first_are_not_spared():
    gate, jars = watching(), {}
    flood(gate, 0, 20, 10, jars=jars)
    assert {reason for at, reason in flood(gate, 30, 5, 100, jars=jars) if at > 1.1} == {PAGE}


def test_a_flood_that_the_challenge_cannot_stop_is_reported_as_that():
    gate = watching()
    flood(gate, 0, 2, 100, path="/feed")
    assert "not challenged" in reports(gate, 2)[0].detail
    flood(gate, 2, 2, 100)
    assert "must solve" in reports(gate, 4)[0].detail


def test_allowed_and_denied_addresses_start_nothing():
    gate = watching(f'decisions = {{ allow = ["{BOTS[0]}"], deny = ["{BOTS[1]}"] }}')
    flood(gate, 0, 3, 100, BOTS[:2])
    assert gate.says(at=3) == OPEN


def test_report_only_records_the_flood_and_challenges_nobody():
    gate = watching("report_only = true")
    assert {reason for _, reason in flood(gate, 0, 2, 100)} == {OPEN, GateReason.REPORT_ONLY}
    (report,) = reports(gate, 3)
    assert [sum(row[column] for row in report.rows) for column in (3, 4)] == [0, 160]


def test_a_clock_that_is_set_back_starts_no_flood_and_prolongs_none():
    gate = watching()
    flood(gate, 10_000, 1, 100)
    assert reports(gate, 0)[0].is_over
    assert {reason for _, reason in flood(gate, 0, 5, 10)} == {OPEN}


def ask_for_challenge(gate, at, seconds=60):
    for everyone in EVERYONE.values():
        made = {"now": NOW + at, "seconds": seconds, "origin": SITE_CHALLENGE, "site": "example.test"}
        gate.state.index.add(Decision.make(everyone, "challenge", **made))


@pytest.mark.parametrize("challenge", ["off", "auto"])
def test_an_operators_challenge_spares_earlier_visitors_and_lapses(challenge):
    gate = watching(challenge=challenge)
    earlier = session(gate, at=5.1)
    ask_for_challenge(gate, 5.2)
    later = session(gate, AWAY, at=5.3)
    assert gate.says(cookie=later, ip=AWAY, at=5.4) == gate.says(ip="2001:db8::1", at=6) == PAGE
    assert gate.says(host="www.example.test", at=6) == PAGE
    assert gate.says(cookie=earlier, at=6) == SPARED
    assert gate.says("/feed", at=6) == GateReason.SITE_WIDE_EXCEPTION
    assert gate.says(host="other.test", at=6) == gate.says(at=67) == OPEN


@pytest.mark.parametrize("path", ["/", "/feed", "/robots.txt"])
@pytest.mark.parametrize("first", ["asked", "flood"])
@pytest.mark.parametrize(("second", "at"), [("asked", 20), ("asked", 200), ("flood", 200)])
def test_a_session_from_one_challenge_is_not_spared_the_next(path, first, second, at):
    """The next one extends the first, follows a flood, or comes after a pause."""
    gate = watching()
    start = {"asked": lambda at: ask_for_challenge(gate, at), "flood": lambda at: flood(gate, at, 1, 100)}
    earlier = session(gate)
    start[first](10)
    unsolved = session(gate, AWAY, at=12, path=path)
    start[second](at)
    for later in (at + 1, at + 25):
        assert gate.says(cookie=unsolved, ip=AWAY, at=later) == PAGE
        assert gate.says(cookie=earlier, at=later) == SPARED


def browse(gate, cookie, times):
    """The answers to a visitor who keeps each new cookie, and the last of those."""
    reasons = set()
    for at in times:
        answer = gate.get(cookie=cookie, at=at, agent=BROWSER)
        cookie = (header(answer, "Set-Cookie") or cookie).partition(";")[0]
        reasons.add(answer.reason)
    return reasons, cookie


def test_a_page_that_polls_is_spared_for_as_long_as_it_does():
    gate = watching()
    idle = session(gate)
    _, cookie = browse(gate, session(gate), range(0, 3590, 30))
    ask_for_challenge(gate, 3590, seconds=20_000)
    assert browse(gate, cookie, range(3600, 15_000, 30))[0] == {SPARED}
    assert gate.says(cookie=idle, at=15_000) == PAGE


def test_whoever_browses_between_two_challenges_is_spared_the_second():
    gate = watching()
    ask_for_challenge(gate, 0)
    reasons, cookie = browse(gate, "", [1, 100])
    ask_for_challenge(gate, 200)
    assert (reasons, gate.says(cookie=cookie, at=201)) == ({PAGE, OPEN}, SPARED)


def test_a_session_that_a_decision_names_is_not_renewed():
    gate = watching("http.session.lifetime = 80")
    cookie = session(gate)
    gate.decide("allow", None, session=cookie.partition("=")[2])
    assert browse(gate, cookie, [50]) == ({GateReason.RUNTIME_ALLOW}, cookie)


@pytest.mark.parametrize(("visitors", "spared"), [(2, 1200), (20, 4800)])
def test_earlier_visitors_at_one_address_each_have_an_allowance_up_to_a_cap(visitors, spared):
    gate = watching()
    cookies = [session(gate) for _ in range(visitors)]
    ask_for_challenge(gate, 1)
    asked = [cookie for _ in range(min(620, 5000 // visitors)) for cookie in cookies]
    answers = [gate.says(cookie=each, agent=BROWSER, at=2 + n / 100) for n, each in enumerate(asked)]
    assert answers.count(SPARED) == spared


@pytest.mark.parametrize("decision", ["deny", "challenge"])
def test_a_flood_lasts_while_its_senders_are_refused_but_no_longer_challenges_others(decision):
    gate = watching()
    flood(gate, 0, 5, 100)
    for bot in BOTS:
        gate.decide(decision, bot, origin="log")
    flood(gate, 5, 40, 100)
    assert gate.says(at=44.99) == OPEN
    (during,), (after,) = reports(gate, 46), reports(gate, 80)
    assert (during.is_over, after.is_over) == (False, True)
    assert during.last / SECOND - NOW == pytest.approx(45, abs=0.25)
    assert sum(during.reasons.values()) == 4500 - 40
    assert during.reasons[decision] >= 4000
