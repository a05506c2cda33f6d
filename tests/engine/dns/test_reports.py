"""Faults that users of other rate limiters reported. Two about slips are in tests/wire/test_slip.py."""

from collections import Counter
from random import Random

import pytest

from inline.lab.stamp import udp
from tests.packets import SERVER, reply, response, rrsig
from tests.script import ACCEPT, Script, drop, ms, slip

TEN = "[dns]\nresponses_per_second = 10\n"


def flood(script, packets, per_second=100):
    return [script.judge(ms(1000 * count / per_second), packet) for count, packet in enumerate(packets)]


def random_names(pattern, count, client="192.0.2.7", **more):
    """Each `?` is a random digit."""
    random, blank = Random(1), "zzzzzz"
    wire = reply(pattern.replace("?", blank), **more).to_wire()
    for _ in range(count):
        payload = wire.replace(blank.encode(), random.randbytes(3).hex().encode())
        yield udp((SERVER, 53), (client, 40000), payload)


@pytest.mark.parametrize(
    "pattern", ["?.wild.example.test", "x.?.wild.example.test"], ids=["rrl 33", "BIND 3459"]
)
@pytest.mark.parametrize(
    ("listed", "answer", "whole"),
    [("[]", None, 50), ("['wild.example.test']", None, 10), ("[]", ["@ A 192.0.2.1", rrsig(3)], 10)],
    ids=["unlisted", "listed", "signed"],
)
def test_names_under_a_wildcard_share_an_account(pattern, listed, answer, whole):
    verdicts = flood(Script(f"{TEN}wildcards = {listed}"), random_names(pattern, 500, answer=answer))
    assert verdicts.count(ACCEPT) == whole


def test_rrl_38_a_full_table_keeps_the_flood_limited_and_answers_the_rest():
    script, wire, victim = Script(TEN + "max_table_size = 1024\nslip = 0"), reply().to_wire(), response()
    others = [udp((SERVER, 53), ((240 << 24 | count << 8).to_bytes(4), 1), wire) for count in range(5000)]
    verdicts = flood(script, [packet for other in others for packet in (victim, other)], per_second=2000)
    assert verdicts[0::2].count(ACCEPT) == 10
    assert set(verdicts[1::2]) == {ACCEPT}
    assert script.metric("inline_table_entries", "dns_accounts") == 1024
    assert script.metric("inline_table_evictions_total", "dns_accounts") > 5000


@pytest.mark.parametrize(("slip_by", "shared"), [("account", False), ("client", True)])
def test_rrl_32_a_neighbour_in_the_flooded_prefix_is_sent_to_tcp(slip_by, shared):
    pair = [response(client="192.0.2.7"), response(client="192.0.2.8")]
    verdicts = flood(Script(f"{TEN}slip_by = '{slip_by}'"), pair * 145, 1000)[-80:]
    slips = [verdicts[client::2].count(slip("dns_response_rate")) for client in (0, 1)]
    assert slips == ([20, 20] if shared else [40, 0])


def test_sharing_slips_does_not_let_every_random_name_slip():
    verdicts = flood(Script(TEN + "slip_by = 'client'"), random_names("?.example.test", 4000), 2000)[2000:]
    assert 900 < verdicts.count(slip("dns_same_answer_rate")) < 1050


def test_bind_3545_slip_1_drops_nothing():
    assert Counter(flood(Script(TEN + "slip = 1"), [response()] * 50)) == {
        ACCEPT: 10,
        slip("dns_response_rate"): 40,
    }


def test_referrals_to_the_root_are_limited():
    upward = random_names("?.?", 100, authority=[". NS a.root.test."])
    assert Counter(flood(Script(TEN + "slip = 0"), upward)) == {ACCEPT: 10, drop("dns_referral_rate"): 90}


@pytest.mark.parametrize("rcode", ["REFUSED", "SERVFAIL"], ids=["BIND's statistics", "rrl 40"])
def test_the_first_errors_arrive_and_the_rest_are_dropped_and_counted(rcode):
    script = Script(TEN)
    assert (
        flood(script, random_names("?.test", 100, rcode=rcode))
        == [ACCEPT] * 10 + [drop("dns_error_rate")] * 90
    )
    assert script.metric("inline_verdicts_total", "drop", "dns_error_rate") == 90
    assert script.metric("inline_dns_responses_exceeded_total", "error") == 90


def test_technitium_1181_an_exempt_address_gets_everything_and_is_not_charged():
    script = Script(TEN + "[decisions]\nallow = ['192.0.2.8']")
    verdicts = flood(script, [response(client="192.0.2.8"), response(client="192.0.2.7")] * 50)
    assert set(verdicts[0::2]) == {ACCEPT}
    assert verdicts[1::2].count(ACCEPT) == 10
