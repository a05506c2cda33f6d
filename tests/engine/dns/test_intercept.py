"""A flood of one question is kept from the server, and every client gets what it would have got."""

from collections import Counter
from random import Random

import dns.edns
import dns.flags
import dns.message
import pytest

from inline.engine.dns.intercept import MAX_QUESTIONS, REPEATS
from inline.engine.leases import NEW_PER_SECOND, Action, Lease
from inline.wire.address import address_of
from tests.packets import CLIENT, CLIENT6, SERVER, datagram, message, nodata, nxdomain, query, response
from tests.script import ACCEPT, Script, drop, from_prefix, ms, rules_of, sec, slip

RULES = "[dns]\nresponses_per_second = 5\n"
INTERCEPTED = "inline_dns_intercepted_queries_total"
SLIP, DROP = slip("dns_response_rate"), drop("dns_response_rate")
REFERRAL = ["sub.example.test. NS ns.elsewhere.test."]
LARGE = [f'@ TXT "{letter * 250}"' for letter in "abcdef"]
CLIENT_COOKIE, COOKIE = bytes(8), bytes(24)


def flooded(toml=RULES, answer=None, **options):
    """The server has answered one question 100 times, so that the next answer would be dropped."""
    script = Script(toml, live=True, **options)
    for _ in range(100):
        script.judge(0, answer or response())
    return script


def exchanges(toml, steps, can_reply=True):
    """What each client gets, and how many queries reach the server."""
    script, got, served = Script(toml, live=True), [], 0
    script.engine.context.can_reply = can_reply
    for now, asked, answer in steps:
        if (verdict := script.judge(now, asked)) == ACCEPT:
            served += 1
            verdict = script.judge(now, answer)
        got.append(verdict)
    return got, served


@pytest.mark.parametrize("parser", ["fast", "scapy"])
def test_a_query_gets_the_verdict_of_its_response_until_the_second_ends(parser):
    script = flooded(parser=parser).play(
        (ms(1), query(), DROP),
        (ms(2), query("WwW.eXample.test", client="192.0.2.99"), SLIP),
        (ms(999), query(), DROP),
        (sec(1), query(), ACCEPT),
        (sec(1), response(), SLIP),
        (sec(1), query(), DROP),
        # It has not been a flood for a whole second.
        (sec(2), response(), SLIP),
        (sec(2), query(), ACCEPT),
    )
    assert script.metric(INTERCEPTED) == 4
    assert script.metric("inline_dns_responses_exceeded_total") == 95 + 2 + 4
    [episode] = script.engine.journal.history.about(address_of(CLIENT))
    assert (episode.subject, episode.packets) == ("www.example.test", 95 + 2 + 4)


@pytest.mark.parametrize(
    "more",
    [
        "",
        "slip_by = 'client'\nbytes_per_second = 3000",
        "slip = 0\nwindow = 1",
        "slip = 3\nall_per_second = 280",
        "nxdomain_surge_per_second = 90\nwindow = 2",
    ],
)
@pytest.mark.parametrize("can_reply", [True, False])
def test_clients_get_the_same_as_when_every_response_is_built(more, can_reply):
    random, steps = Random(1), []
    kinds = [
        (query(), response()),
        (query(client="192.0.2.8"), response(client="192.0.2.8")),
        (query(client=CLIENT6, cookie=CLIENT_COOKIE), response(client=CLIENT6, cookie=COOKIE)),
        (query("no.example.test"), nxdomain("no.example.test")),
        (query(qtype="AAAA"), nodata("www.example.test")),
        (query("other.example.test"), response("other.example.test")),
    ]
    for start, count in ((0, 1200), (3, 40), (20, 1000)):
        times = sorted(sec(start) + random.randrange(sec(2)) for _ in range(count))
        steps += [(now, *random.choices(kinds, [5, 5, 10, 10, 10, 1])[0]) for now in times]
    got, served = exchanges(RULES + more, steps, can_reply)
    usual, usually_served = exchanges(f"{RULES}{more}\noffload = false", steps)
    assert got == usual
    assert served < usually_served - 200


@pytest.mark.parametrize(
    ("asked", "answer"),
    [
        (query("WWW.example.test", id=9), response("WWW.example.test", id=9)),
        (query(client=CLIENT6, edns=True), response(client=CLIENT6, edns=True, flags="RA")),
        (query("no.example.test"), nxdomain("no.example.test")),
        (query("a.sub.example.test"), response("a.sub.example.test", authority=REFERRAL)),
    ],
    ids=["answer", "ipv6", "nxdomain", "referral"],
)
def test_the_slip_is_the_one_that_the_response_would_have_made(asked, answer):
    script, slips = flooded(RULES + "slip = 1", answer), []
    for packet in (asked, answer):
        assert script.judge(0, packet).startswith("slip")
        slips.append(script.engine.slip())
    addresses = 12 if asked[0] >> 4 == 4 else 8
    assert slips[0][addresses:] == slips[1][addresses:]


def changed(**changes):
    asked = message(edns=True)
    asked.flags ^= changes.pop("flags", 0)
    asked.use_edns(**{"edns": 0, "ednsflags": dns.flags.DO, "payload": 4096, **changes})
    return datagram(CLIENT, SERVER, asked.to_wire(), 40000, 53)


@pytest.mark.parametrize(
    "other",
    [
        pytest.param(query("ftp.example.test", edns=True), id="name"),
        pytest.param(query(qtype="MX", edns=True), id="type"),
        pytest.param(query(client="192.0.3.7", edns=True), id="prefix"),
        pytest.param(query(server="198.51.100.54", edns=True), id="server"),
        pytest.param(query(edns=True, opcode="NOTIFY"), id="opcode"),
        pytest.param(query(), id="no EDNS"),
        pytest.param(query(cookie=CLIENT_COOKIE), id="cookie"),
        pytest.param(changed(flags=dns.flags.RD), id="RD"),
        pytest.param(changed(flags=dns.flags.CD), id="CD"),
        pytest.param(changed(ednsflags=0), id="DO"),
        pytest.param(changed(edns=1), id="EDNS version"),
        pytest.param(changed(options=[dns.edns.ECSOption("192.0.2.0", 24)]), id="option"),
    ],
)
def test_a_query_that_may_get_another_response_reaches_the_server(other):
    flooded(answer=response(edns=True)).play((0, other, ACCEPT), (0, changed(), DROP))


def test_a_query_with_no_room_for_the_answer_goes_on_to_get_its_truncated_reply():
    script = flooded(answer=response(answer=LARGE, edns=True))
    script.play((0, changed(payload=1232), ACCEPT), (0, changed(payload=4096), DROP))


def test_an_answer_that_changes_is_let_through_from_the_next_second():
    flooded(answer=nxdomain("new.example.test")).play(
        (ms(900), query("new.example.test"), drop("dns_nxdomain_rate")),
        (sec(1), query("new.example.test"), ACCEPT),
        (sec(1), response("new.example.test"), ACCEPT),
        (sec(1), query("new.example.test"), ACCEPT),
    )


def test_a_client_with_a_cookie_gets_the_servers_with_its_slip_and_is_then_spared():
    flooded(answer=response(cookie=b"f" * 24)).play(
        (0, query(cookie=CLIENT_COOKIE, id=1), DROP),
        (0, query(cookie=CLIENT_COOKIE, id=2), ACCEPT),
        (0, query(cookie=b"f" * 8, id=3), DROP),
        (0, response(cookie=COOKIE, id=2), SLIP),
        (0, query(cookie=COOKIE, id=4), ACCEPT),
        (0, response(cookie=COOKIE, id=4), ACCEPT),
    )


def test_an_exempt_client_in_the_prefix_reaches_the_server():
    script = flooded(RULES + "exempt = ['192.0.2.8']")
    script.play((0, query(client="192.0.2.8"), ACCEPT), (0, query(), DROP))


@pytest.mark.parametrize(
    ("toml", "answer"),
    [
        (RULES + "offload = false", response()),
        (RULES + "report_only = true", response()),
        (RULES.replace("5", str(101 - REPEATS)), response()),
        (RULES, response(rcode="FORMERR")),
        ("[dns]\nbytes_per_second = 100", response()),
    ],
    ids=["off", "report-only", "too few", "error", "another account"],
)
def test_nothing_is_intercepted_or_queued(toml, answer):
    script = flooded(toml, answer).play((ms(100), query(), ACCEPT))
    assert script.engine.leases.take_unsent() == []


def test_random_names_are_not_intercepted_and_hide_no_question_that_floods():
    script, template, answer = Script(RULES, live=True), nxdomain("####.example.test"), response()
    for number in range(MAX_QUESTIONS + 100):
        script.judge(0, template.replace(b"####", b"%04d" % number))
    script.play((ms(100), query("4000.example.test"), ACCEPT), (ms(100), query(), ACCEPT))
    assert script.engine.leases.take_unsent() == []
    for _ in range(100):
        script.judge(ms(100), answer)
    script.play((ms(100), query(), DROP))


def test_new_rules_end_it():
    script = flooded()
    script.engine.apply(rules_of(RULES + "report_only = true"))
    script.play((0, query(), ACCEPT))


def test_the_kernel_is_asked_for_the_prefixs_queries_for_as_long_as_it_floods():
    asked, answer = query(client="64:ff9b::192.0.2.7"), response(client="64:ff9b::192.0.2.7")
    script, updates = Script(RULES, live=True), {}
    for now in range(0, sec(20), ms(10)):
        script.wait_until(now)
        if now < sec(12) and script.judge(now, asked) == ACCEPT:
            script.judge(now, answer)
        updates |= {now // sec(1): each for each in script.engine.leases.take_unsent()}
    assert list(updates) == [0, 4, 8]
    assert set(updates.values()) == {Lease(Action.QUEUE_QUERIES, from_prefix("64:ff9b::c000:200/120"), 10)}


def test_many_prefixes_go_to_the_kernel_in_one_capped_batch():
    script, template = Script("dns = { responses_per_second = 1, slip = 0 }", live=True), response()
    for prefix in range(NEW_PER_SECOND + 10):
        answer = template[:17] + prefix.to_bytes(2) + template[19:]
        for _ in range(REPEATS + 1):
            script.judge(0, answer)
    script.wait_until(ms(100))
    assert len(script.engine.leases.take_unsent()) == NEW_PER_SECOND


def test_replay_gives_the_response_the_verdict_and_counts_what_a_gateway_would_intercept():
    steps = [(ms(10 * number), query(), response()) for number in range(300)]
    live, served = exchanges(RULES, steps)
    script = Script(RULES)
    replayed = [(script.judge(now, asked), script.judge(now, answer)) for now, asked, answer in steps]
    assert replayed == [(ACCEPT, verdict) for verdict in live]
    assert script.metric(INTERCEPTED) == 300 - served == 300 - 5 - REPEATS - 2
    assert Counter(live) == {ACCEPT: 5, SLIP: 148, DROP: 147}
    answer = response()
    assert "never reaches the server" in script.explain(ms(2999), answer)[1][-1]
