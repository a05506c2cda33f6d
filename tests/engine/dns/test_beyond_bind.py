"""The accounts for floods that are spread over many names, and the messages that must keep working."""

from random import Random

import dns.tsig
import pytest

from inline.lab.stamp import udp
from tests.packets import CLIENT, SERVER, SOA, datagram, nodata, reply, response, rrsig
from tests.script import ACCEPT, Script, drop, ms, play, sec, slip

ONE = "[dns]\nresponses_per_second = 1\n"


def test_a_wildcard_flood_of_any_depth_passes_almost_nothing_whole():
    script, random = Script("[dns]\nresponses_per_second = 10"), Random(1)
    wires = [reply("zzzzzz." * depth + "wild.example.test").to_wire() for depth in (1, 2, 3)]
    payloads = (
        random.choice(wires).replace(b"zzzzzz", random.randbytes(3).hex().encode()) for _ in range(4000)
    )
    verdicts = [
        script.judge(ms(n / 2), udp((SERVER, 53), (CLIENT, 1), each)) for n, each in enumerate(payloads)
    ]
    assert verdicts.count(ACCEPT) == 50
    assert verdicts.count(slip("dns_same_answer_rate")) == 1975


def test_different_answers_do_not_share_an_account():
    play(ONE, *[(0, response(f"h{n}.example.test", answer=[f"@ A 192.0.2.{n}"]), ACCEPT) for n in range(20)])


def test_a_signature_for_the_name_itself_is_no_wildcard():
    play(
        ONE,
        *[
            (0, response(f"h{n}.example.test", answer=[f"@ A 192.0.2.{n}", rrsig(3)]), ACCEPT)
            for n in range(3)
        ],
    )


def test_names_under_a_dname_share_an_account():
    def alias(label):
        records = ["old.example.test. DNAME new.test.", f"@ CNAME {label}.new.test."]
        return response(f"{label}.old.example.test", answer=records)

    play(ONE, (0, alias("a"), ACCEPT), (0, alias("b.c"), slip("dns_wildcard_rate")))


def test_compact_denial_is_nxdomain():
    def denial(name):
        return nodata(name, authority=[SOA, f"@ NSEC \\000.{name}. RRSIG NSEC TYPE128"])

    play(ONE, (0, denial("a.example.test"), ACCEPT), (0, denial("b.example.test"), slip("dns_nxdomain_rate")))


def test_nodata_for_random_names_meets_the_zones_backstop():
    play(
        ONE,
        *[(0, nodata(f"n{n}.example.test"), ACCEPT) for n in range(10)],
        (0, nodata("n10.example.test"), slip("dns_zone_nodata_rate")),
    )


def test_bytes_are_counted_across_names_and_the_excess_slips():
    def large(name, **more):
        return response(name, "TXT", answer=[f'@ TXT "{"x" * 250}"'], **more)

    play(
        f"[dns]\nbytes_per_second = {2 * len(large('a.test'))}",
        (0, large("a.test"), ACCEPT),
        (0, large("b.test"), ACCEPT),
        (0, large("c.test"), slip("dns_byte_rate")),
        (0, large("d.test"), drop("dns_byte_rate")),
        (0, large("d.test", client="192.0.3.7"), ACCEPT),
        (sec(2), large("d.test"), ACCEPT),
    )


@pytest.mark.parametrize(
    "packet",
    [
        pytest.param(response("example.test", "SOA", opcode="NOTIFY", answer=[]), id="NOTIFY"),
        pytest.param(response("example.test", "SOA", opcode="UPDATE", answer=[]), id="UPDATE"),
        pytest.param(
            response("example.test", "SOA", opcode="UPDATE", rcode="NXRRSET"), id="UPDATE's prerequisite"
        ),
        pytest.param(response(None, cookie=bytes(24)), id="cookie probe"),
        pytest.param(response(flags="TC", answer=[]), id="truncated"),
        pytest.param(response(flags="TC", answer=[], edns=True), id="truncated, with OPT"),
        pytest.param(response(rcode="BADCOOKIE", cookie=bytes(24)), id="BADCOOKIE"),
        pytest.param(response(rcode="BADVERS", edns=True), id="BADVERS"),
    ],
)
def test_only_the_total_counts_what_a_client_needs_to_go_on(packet):
    play(ONE + "all_per_second = 20", *[(0, packet, ACCEPT)] * 20, (0, packet, drop("dns_all_rate")))


@pytest.mark.parametrize(
    ("records", "reason"),
    [
        ({"answer": ["@ TXT left-in"]}, "dns_response_rate"),
        ({"authority": ["example.test. NS ns.test."]}, "dns_referral_rate"),
    ],
)
def test_a_truncated_reply_with_records_in_it_is_charged_and_emptied(records, reason):
    packet = response(flags="TC", edns=True, **records)
    script = play(ONE + "slip = 1", (0, packet, ACCEPT), (0, packet, slip(reason)))
    assert script.engine.slip() == response(flags="TC", edns=True, answer=[])


def test_any_other_response_without_a_question_is_an_error():
    play(ONE, (0, response(None, rcode="FORMERR"), ACCEPT), (0, response(None), drop("dns_error_rate")))


def test_a_response_with_tsig_is_dropped_rather_than_rewritten():
    signed = reply()
    signed.use_tsig(dns.tsig.Key("key.", b"secret"))
    packet = datagram(SERVER, CLIENT, signed.to_wire())
    play(ONE + "slip = 1", (0, packet, ACCEPT), (0, packet, drop("dns_response_rate")))
