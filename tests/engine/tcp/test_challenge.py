"""`syn_challenge`: who is challenged, what the challenge looks like, and what an answer is worth."""

import pytest
from scapy.layers.inet import IP, TCP
from scapy.layers.inet6 import IPv6

from inline.engine.leases import Action, Lease
from inline.lab.stamp import tcp
from inline.wire.packet import BEFORE_ROUTING
from tests.engine.tcp.talk import CHALLENGE, RETRY, Call, Gateway, both_modes
from tests.network.pf import Pf
from tests.packets import CLIENT, CLIENT6, SERVER
from tests.script import ACCEPT, drop, reported, rules_of, service

ANSWER = drop("tcp_challenge_answer")


def flooded(**keys):
    gateway = Gateway(**{"syn_challenge": 1, **keys})
    gateway.offer(gateway.strangers(16) + gateway.strangers(16, 6))
    return gateway


def challenge(gateway, call):
    assert gateway.send(call.syn()) == CHALLENGE
    return gateway.engine.reply()


def answer(call, challenge, off_by=0, to=None):
    return tcp(call.client, to or call.server, "R", int.from_bytes(challenge[-12:-8]) + off_by)


def answers(gateway, call):
    assert gateway.send(answer(call, challenge(gateway, call))) == ANSWER


@pytest.mark.parametrize(("client", "layer"), [(CLIENT, IP), (CLIENT6, IPv6)])
@pytest.mark.parametrize("first", [0, 2**32 - 1])
def test_a_challenge_is_a_bare_ack_whose_number_is_far_too_low(client, layer, first):
    call = Call(client, first=first)
    built = challenge(flooded(), call)
    read = layer(built)
    assert ((read.src, read.sport), (read.dst, read.dport)) == (call.server, call.client)
    assert (read[TCP].flags, read[TCP].options, len(read[TCP])) == ("A", [], 20)
    assert 2**20 <= (first - read[TCP].ack) % 2**32 < 2**30
    del read[TCP].chksum, read.chksum
    assert bytes(read) == built


@both_modes
@pytest.mark.parametrize("client", [CLIENT, CLIENT6])
def test_only_the_right_number_admits_the_next_syn(live, client):
    gateway, call = flooded(live=live), Call(client)
    sent = challenge(gateway, call)
    gateway.passes(answer(call, sent, off_by=1), answer(Call("203.0.113.1"), sent))
    assert gateway.send(call.syn()) == CHALLENGE
    assert gateway.send(answer(call, sent)) == ANSWER
    gateway.passes(call.syn(), call.syn_ack())
    # An answer admits one connection, and only its handshake makes the source known-good.
    assert gateway.send(Call(client, 40001).syn()) == CHALLENGE
    gateway.passes(call.ack(), Call(client, 40002).syn())


def test_the_answer_counts_at_any_public_address_and_other_early_resets_go_no_further():
    gateway, call = flooded(), Call()
    sent = challenge(gateway, call)
    assert gateway.engine.leases.take_unsent() == [Lease(Action.QUEUE_RESETS, service(SERVER), 30)]
    assert gateway.send(answer(call, sent, 1, to=("203.0.113.80", 8080)), BEFORE_ROUTING) == drop("tcp_stray")
    assert gateway.send(answer(call, sent, to=("203.0.113.80", 8080)), BEFORE_ROUTING) == ANSWER
    gateway.connect(call)


@pytest.mark.parametrize(
    "changed", [{"port": 50000, "first": 7}, {"first": 90_000_000}], ids=["port", "number"]
)
def test_a_firewall_may_change_the_port_or_the_number_of_the_next_syn(changed):
    gateway = flooded()
    answers(gateway, Call(first=7))
    gateway.connect(Call(**changed))


def test_pf_answers_for_its_client_and_then_lets_the_real_server_in():
    gateway, call, pf = flooded(), Call(), Pf()
    pf.from_client(call.syn(), 0)
    (), [reset] = pf.from_outside(challenge(gateway, call), 0)
    assert gateway.send(reset) == ANSWER
    gateway.wait(1)
    gateway.connect(call)
    assert pf.from_outside(call.syn_ack(), 0).onward


def test_a_nat_may_give_the_next_syn_another_address_once_for_each_answer():
    gateway = flooded()
    answers(gateway, Call(first=7))
    assert gateway.send(Call(CLIENT6, first=7).syn()) == CHALLENGE
    gateway.connect(Call("203.0.113.1", 50000, first=7))
    assert gateway.send(Call("203.0.113.2", 50000, first=7).syn()) == CHALLENGE


def test_a_syn_whose_answer_is_lost_beyond_such_a_nat_is_still_a_repeat():
    gateway = flooded()
    challenge(gateway, Call("203.0.113.1", first=7))
    challenge(gateway, Call("203.0.113.2", first=7))
    gateway.wait(1)
    gateway.connect(Call("203.0.113.3", first=7))


def test_one_real_host_cannot_answer_for_the_addresses_that_it_forges():
    gateway = flooded()
    gateway.offer(forged := gateway.strangers(50))
    for call in forged:
        own = Call(first=call.first)
        gateway.passes(answer(call, challenge(gateway, own)))
    forged = gateway.strangers(50)
    for call in forged:
        answers(gateway, Call(port=2000 + forged.index(call), first=call.first))
    # They pass for one client's moves, within a quota, and their own repeats have proven nothing.
    assert [gateway.offer(forged) for _ in range(2)] == [{ACCEPT: 4, CHALLENGE: 46}] * 2


def test_a_client_that_never_hears_the_challenge_gets_in_by_repeating():
    gateway, call = flooded(), Call()
    challenge(gateway, call)
    gateway.wait(1)
    gateway.connect(call)


def test_first_syns_have_a_budget_but_repeats_and_known_sources_do_not():
    gateway = Gateway(syn_challenge=1, challenges_per_second=40, known_good_budget=0)
    gateway.connect(Call())
    gateway.offer(gateway.strangers(16))
    assert gateway.offer(flood := gateway.strangers(100)) == {CHALLENGE: 10, RETRY: 90}
    assert gateway.send(Call(port=40001).syn()) == CHALLENGE
    gateway.wait(1)
    assert gateway.offer(flood) == {ACCEPT: 4, CHALLENGE: 96}


def test_a_repeat_that_has_ignored_a_challenge_gets_another_at_every_second_try():
    gateway, counts = flooded(), []
    flood = gateway.strangers(100)
    for _ in range(6):
        counts.append(gateway.offer(flood)[CHALLENGE])
        gateway.wait(1)
    assert [count > 80 for count in counts] == [True, True, False, True, False, True]
    assert counts[2] == counts[4] == 0


@pytest.mark.parametrize("reply", ["", "RA"], ids=["silent", "closed"])
def test_nothing_is_sent_for_a_service_that_has_never_accepted(reply):
    gateway, calls = Gateway(syn_challenge=1), Gateway().strangers(40)
    assert [gateway.send(call.syn()) for call in calls].count(RETRY) == 24
    gateway.passes(*(call.to_client(reply) for call in calls[:16] if reply))
    gateway.wait(1)
    assert CHALLENGE not in {gateway.send(call.syn()) for call in calls}


def test_a_real_host_that_answers_and_never_finishes_has_a_budget():
    gateway, calls = flooded(), [Call(port=port) for port in range(2000, 2070)]
    for call in calls:
        answers(gateway, call)
    assert gateway.offer(calls) == {ACCEPT: 64, CHALLENGE: 6}


@pytest.mark.parametrize(("pause", "admitted"), [(0, 100), (1, 32)], ids=["prompt", "late"])
def test_a_host_that_answers_for_a_forger_keeps_its_own_way_in(pause, admitted):
    gateway, forged, passed = flooded(), [Call(port=port) for port in range(2000, 2100)], 0
    for call in forged:
        answers(gateway, call)
    gateway.offer(repeating := gateway.strangers(4))
    gateway.wait(pause)
    gateway.offer(repeating)
    for call in forged:
        if gateway.send(call.syn()) == ACCEPT:
            gateway.passes(call.syn_ack(), call.to_server("R"))
            passed += 1
    assert passed == admitted
    answers(gateway, Call())
    gateway.connect(Call())


def test_report_only_only_says_what_it_would_do():
    assert flooded(report_only="true").send(Call().syn()) == reported("tcp_syn_challenge")


@pytest.mark.parametrize(
    ("keys", "mode"), [("", 1), ("syn_retry = 0", 0), ("syn_retry = 0\nsyn_challenge = 'auto'", 1)]
)
def test_it_is_automatic_unless_an_older_file_switched_syn_retry_off(keys, mode):
    assert rules_of(f"[tcp]\n{keys}").tcp.syn_challenge == mode
