"""The DNS and TCP guards at hosts whose rules differ."""

from collections import Counter

import pytest

from inline.engine.leases import Action
from inline.wire.packet import BEFORE_ROUTING
from tests.engine.tcp.talk import CHALLENGE, RETRY, Call, Gateway, both_modes
from tests.packets import CLIENT, nxdomain, query, response
from tests.script import ACCEPT, Script, drop, ms, reported, rules_of, slip

ACME, BETA, OTHER = "198.51.100.20", "198.51.100.21", "198.51.100.22"
DNS = "[dns]\nresponses_per_second = 2\nslip = 0\n"
LIMITED = drop("dns_response_rate")


def host(keys, name="acme", address=ACME):
    return f"[[host]]\nname = '{name}'\naddresses = ['{address}']\n{keys}\n"


def verdicts(script, packet, count, now=0):
    return Counter(script.judge(now, packet) for _ in range(count))


def at(server, calls):
    for call in calls:
        call.server = server, call.server[1]
    return calls


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ("dns.responses_per_second = 7", {ACCEPT: 7, LIMITED: 3}),
        ("dns.exempt = ['192.0.2.0/24']", {ACCEPT: 10}),
        ("report_only = true", {ACCEPT: 2, reported("dns_response_rate"): 8}),
        ("dns.slip = 1", {ACCEPT: 2, slip("dns_response_rate"): 8}),
    ],
)
def test_a_hosts_responses_meet_its_own_rules_and_spend_no_others_account(keys, wanted):
    script = Script(DNS + host(keys) + host(keys, "beta", BETA))
    assert verdicts(script, response(server=ACME), 10) == wanted
    assert verdicts(script, response(server=BETA), 10) == wanted
    assert verdicts(script, response(server=OTHER), 10) == {ACCEPT: 2, LIMITED: 8}


def test_a_table_that_only_names_a_host_gives_a_reflector_no_second_account():
    script = Script(DNS + "[tcp]\n" + host("tcp.max_half_open = 9"))
    assert verdicts(script, response(server=ACME), 2) == {ACCEPT: 2}
    assert verdicts(script, response(server=OTHER), 2) == {LIMITED: 2}


def test_a_hosts_exemptions_take_the_place_of_the_tables():
    script = Script(DNS + f"exempt = ['{CLIENT}']\n" + host("dns.exempt = []"))
    assert verdicts(script, response(server=OTHER), 5) == {ACCEPT: 5}
    assert verdicts(script, response(server=ACME), 5) == {ACCEPT: 2, LIMITED: 3}


def test_a_zone_overrides_its_hosts_keys():
    zone = "[[dns.zone]]\nnames = ['a.test']\nresponses_per_second = 4\n"
    script = Script(DNS + zone + host("dns.responses_per_second = 7\ndns.slip = 1"))
    assert verdicts(script, response("a.test", server=ACME), 9) == {ACCEPT: 4, slip("dns_response_rate"): 5}


def test_an_account_outlasts_a_reload_that_moves_its_hosts_table():
    acme = host("dns.responses_per_second = 3")
    script = Script(DNS + acme)
    assert verdicts(script, response(server=ACME), 2) == {ACCEPT: 2}
    script.front.apply(rules_of(DNS + host("dns.slip = 1", "beta", BETA) + acme))
    assert verdicts(script, response(server=ACME), 2) == {ACCEPT: 1, LIMITED: 1}


def test_a_zone_surges_at_one_host_alone_and_goes_on_in_the_next_worker():
    toml = "[dns]\nnxdomain_surge_per_second = 5\n" + host("dns.surge_action = 'drop'")
    first, second = Script(toml, live=True), Script(toml, live=True)
    for number in range(6):
        first.judge(0, nxdomain(f"n{number}.example.test", server=ACME))
    for saved in first.engine.journal.take_saved():
        second.engine.guards["dns"].restore(saved, 0)
    for script in (first, second):
        script.play(
            (ms(1), query("new.example.test", client="203.0.113.9", server=ACME), drop("dns_nxdomain_surge")),
            (ms(1), query("new.example.test", client="203.0.113.9", server=OTHER), ACCEPT),
        )


def test_a_total_is_left_to_the_kernel_only_at_the_usual_hosts():
    script = Script("[dns]\nrequests_per_second = 5\n" + host("dns.slip = 1"), live=True)
    for server, leases in ((ACME, 0), (OTHER, 1)):
        verdicts(script, query(server=server), 600)
        assert script.engine.leases.count(Action.DROP_QUERIES) == leases


@both_modes
@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ("tcp.max_half_open = 64", {ACCEPT: 64, RETRY: 36}),
        ("tcp.syn_retry = 'off'", {ACCEPT: 100}),
        ("tcp.syn_challenge = 'auto'", {ACCEPT: 16, CHALLENGE: 84}),
    ],
)
def test_a_hosts_syns_meet_its_own_rules(keys, wanted, live):
    gateway = Gateway(host(keys), live=live)
    assert gateway.offer(at(ACME, gateway.strangers(100))) == wanted
    assert gateway.offer(at(OTHER, gateway.strangers(100))) == {ACCEPT: 16, RETRY: 84}


def test_a_syn_flood_at_a_host_that_only_reports_is_recorded_and_leases_nothing():
    gateway, seen = Gateway(host("report_only = true")), {ACME: Counter(), OTHER: Counter()}
    for _ in range(30):
        for server, counts in seen.items():
            counts += gateway.offer(at(server, gateway.strangers(10)))
        gateway.wait(0.1)
    assert set(seen[ACME]) == {ACCEPT, reported("tcp_syn_retry")}
    assert seen[OTHER][RETRY] > 250
    assert gateway.log().count("attack_started syn_flood") == 2
    assert {str(each.match.to) for each in gateway.engine.leases.take_unsent()} == {f"{OTHER}/32"}


def test_a_carpet_on_a_hosts_network_alerts_no_other_host():
    gateway = Gateway(host("report_only = true", address="198.51.100.128/25"))
    for number in range(128, 256):
        gateway.offer(at(f"198.51.100.{number}", gateway.strangers(2)))
    assert gateway.log() == ["defence_on syn_retry"]
    for number in range(1, 13):
        assert gateway.offer(at(f"198.51.100.{number}", gateway.strangers(1))) == {ACCEPT: 1}


@pytest.mark.parametrize(
    ("key", "reason"), [("max_open_per_client", "tcp_max_open"), ("connection_burst", "tcp_connection_rate")]
)
def test_a_client_that_fills_one_hosts_cap_keeps_its_share_of_the_others(key, reason):
    rate = {"connections_per_second": 1} if key == "connection_burst" else {}
    gateway = Gateway(host(f"tcp.{key} = 5"), **{key: 3}, **rate)
    for server, admitted in ((ACME, 5), (OTHER, 3)):
        calls = at(server, [Call(port=port) for port in range(2000, 2008)])
        assert gateway.offer(calls, finish=True) == {ACCEPT: admitted, drop(reason): 8 - admitted}


def test_an_answer_that_was_queued_before_dnat_is_never_let_past_the_firewall():
    keys = "report_only = false\ntcp.syn_challenge = 'always'"
    gateway = Gateway(host(keys), report_only="true")
    [call] = at(ACME, gateway.strangers(1))
    assert gateway.send(call.syn()) == CHALLENGE
    number = int.from_bytes(gateway.engine.reply()[28:32])
    [public] = at("203.0.113.1", [Call(*call.client, first=number - 1)])
    assert gateway.send(public.to_server("R"), BEFORE_ROUTING) == drop("tcp_challenge_answer")


def test_explain_names_the_host():
    script = Script(DNS + "[tcp]\n" + host("report_only = true"))
    for packet in (response(server=ACME), at(ACME, [Call()])[0].syn()):
        assert 'the rules of host "acme" apply' in script.explain(0, packet)[1]
