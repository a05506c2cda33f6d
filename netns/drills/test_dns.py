"""Response rate limiting in front of a real BIND whose own limiting is off."""

import time

import dns.flags
import dns.message

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood, Link, addresses, parts, send
from inline.lab.stamp import packed
from netns import forged
from netns.lookups import BYSTANDER, FLOODED, NEIGHBOUR, ask, exchange, run_into_debt
from netns.servers import dig, start_bind

ALWAYS_SLIP = "dns = { responses_per_second = 1, window = 3600, slip = 1 }"


def is_truncated(packet):
    return bool(int.from_bytes(parts(packet)[2][10:12]) & dns.flags.TC)


def test_a_flood_is_cut_while_a_neighbour_uses_tcp_and_a_bystander_loses_nothing(lab, run_inline, version):
    server = plan.SERVER.of(version)
    start_bind(lab.server)
    inline = run_inline("dns = { responses_per_second = 10 }\ntcp = {}")
    queries = forged.queries(2000, "large.example.test", "TXT", server, sources=FLOODED.of(version))

    with Link(lab.client) as tap, Flood(lab.client, queries, rate=2000, seconds=60) as flood:
        wait_for(lambda: inline.verdicts(verdict="drop") > 500, "the flood to be cut")
        for _ in range(10):
            assert ask(lab.client, "large.example.test", "TXT", BYSTANDER.of(version)).answer
            time.sleep(0.12)
        # Half of the limited responses are dropped, so dig may have to ask more than once.
        options = ("-b", NEIGHBOUR.of(version), "+tries=25", "+time=1")
        printed = dig(lab.client, *options, "large.example.test", "TXT", server=server)
        sent = flood.stop()
        arrived = tap.take()

    assert "Truncated, retrying in TCP mode" in printed
    assert "ANSWER: 4" in printed
    bystander = packed(BYSTANDER.of(version))
    reflected = [each for each in arrived if parts(each)[0] == 17 and addresses(each)[1] != bystander]
    whole = [each for each in reflected if not is_truncated(each)]
    assert sent > 2000
    # The flood may begin just before a second ends, and so draw two allowances.
    assert 10 <= len(whole) <= 20
    assert sum(map(len, reflected)) < 0.8 * sent * len(queries[0])


def test_a_fragmented_response_is_judged_whole_and_slips_as_one_packet_behind_dnat_too(lab, run_inline):
    start_bind(lab.server)
    public = lab.dnat(53)
    inline = run_inline(ALWAYS_SLIP)
    for version in (4, 6):
        reply = ask(lab.client, "huge.example.test", "TXT", BYSTANDER.of(version), public.of(version))
        assert len(reply.answer[0]) == 15
        run_into_debt(lab, inline, "huge.example.test", "TXT", version)
        for server in (plan.SERVER.of(version), public.of(version)):
            with Link(lab.client) as tap:
                reply = ask(lab.client, "huge.example.test", "TXT", NEIGHBOUR.of(version), server)
                assert reply.flags & dns.flags.TC
                assert not reply.answer
                assert max(map(len, tap.take())) < 200


def test_slips_of_every_length_reach_a_real_socket_byte_for_byte(lab, run_inline):
    start_bind(lab.server)
    inline = run_inline(ALWAYS_SLIP)
    for version in (4, 6):
        run_into_debt(lab, inline, "????????.example.test", "A", version)
        for length in range(1, 9):
            wire = dns.message.make_query(f"{'xYxYxYxY'[:length]}.exAMPle.test", "A", flags=0).to_wire()
            # The query's id and question, under QR, AA, TC and NXDOMAIN.
            slip = wire[:2] + bytes.fromhex("8603") + wire[4:]
            assert exchange(lab.client, wire, NEIGHBOUR.of(version)) == slip


def test_the_drops_in_the_metrics_are_the_errors_that_did_not_arrive(lab, run_inline):
    start_bind(lab.server)
    inline = run_inline("dns = { responses_per_second = 10 }")
    with Link(lab.client) as tap:
        send(lab.client, forged.queries(100, "????.elsewhere.test", sources="198.19.0.0/24"), rate=2000)
        wait_for(lambda: inline.metric("inline_dns_responses_total", category="error") == 100, "the verdicts")
        arrived = tap.take()
    assert not any(map(is_truncated, arrived))
    assert 100 - len(arrived) == inline.metric("inline_verdicts_total", reason="dns_error_rate") > 0
