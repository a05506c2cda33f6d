"""The model of pf does what FreeBSD's own tracker was seen to do with each kind of challenge."""

import pytest

from inline.lab.stamp import tcp
from tests.engine.tcp.talk import Call
from tests.network.pf import Pf
from tests.packets import CLIENT, CLIENT6
from tests.script import sec


def passes(way, packet, now=0):
    return way(packet, now) == ([packet], [])


@pytest.mark.parametrize("client", [CLIENT, CLIENT6])
@pytest.mark.parametrize("first", [1000, 2**32 - 2])
def test_a_clients_connection_passes_and_nothing_else_does(client, first):
    pf, call = Pf(), Call(client, first=first)
    assert not passes(pf.from_outside, call.syn_ack())
    assert passes(pf.from_client, call.syn())
    assert passes(pf.from_client, call.syn())
    assert passes(pf.from_outside, call.syn_ack())
    assert passes(pf.from_client, call.to_server("PA", payload=b"GET"))
    assert passes(pf.from_outside, call.to_client("FA", received=3, payload=b"hello"))
    assert not passes(pf.from_outside, call.to_client("R", 1000))
    assert not passes(pf.from_client, call.blind("PA"))


def test_an_unanswered_call_is_forgotten():
    pf, call = Pf(), Call()
    pf.from_client(call.syn(), 0)
    assert not passes(pf.from_outside, call.syn_ack(), sec(31))


@pytest.mark.parametrize("flags", ["SA", "A"])
def test_a_near_challenge_is_believed_and_shuts_the_real_server_out(flags):
    pf, call = Pf(), Call()
    number = call.first - 60_000
    pf.from_client(call.syn(), 0)
    assert passes(pf.from_outside, tcp(call.server, call.client, flags, ~number, number))
    assert pf.from_client(tcp(call.client, call.server, "R", number), 0) == ([], [])
    assert passes(pf.from_client, call.syn())
    assert pf.from_outside(call.syn_ack(), 0) == ([], [])


@pytest.mark.parametrize("flags", ["SA", "A"])
def test_a_far_challenge_is_answered_by_pf_itself_and_forgotten(flags):
    pf, call = Pf(), Call()
    number = call.first - 2**20
    pf.from_client(call.syn(), 0)
    challenge, reset = (
        tcp(call.server, call.client, flags, ~number, number),
        tcp(call.client, call.server, "R", number),
    )
    assert pf.from_outside(challenge, 0) == ([], [reset])
    assert passes(pf.from_client, call.syn())
    assert passes(pf.from_outside, call.syn_ack())
