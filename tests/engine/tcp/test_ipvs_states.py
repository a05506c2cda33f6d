"""IPVS's state tables, and the sequence numbers that decide what they get to see."""

import pytest

from inline.engine.tcp import ipvs_states
from tests.engine.tcp.talk import Call, Gateway, both_modes
from tests.packets import CLIENT, CLIENT6


def test_the_secure_table_differs_only_where_ipvs_says():
    columns = [f"{side} {event}" for side in ("in", "out", "only") for event in ("SYN", "ACK", "FIN", "RST")]
    cells = [f"{names[0]} {column}" for names in ipvs_states.STATES for column in columns]
    changed = {
        cell: ipvs_states.STATES[secure][0]
        for cell, normal, secure in zip(cells, ipvs_states.NORMAL, ipvs_states.SECURE, strict=True)
        if normal != secure
    }
    assert changed == {
        **{f"{state} only SYN": "SA" for state in ("NO", "SA", "FW", "CW", "LA", "TW", "CL", "LI")},
        "SR in ACK": "SR",
        "SR out SYN": "SA",
        "SA in RST": "CL",
        **dict.fromkeys(("SA in SYN", "SA in ACK", "SA in FIN", "SA out SYN"), "SA"),
    }


@both_modes
@pytest.mark.parametrize("parser", ["fast", "scapy"])
@pytest.mark.parametrize("client", [CLIENT, CLIENT6])
@pytest.mark.parametrize(("secure_tcp", "answered"), [(0, "syn_recv"), (3, "synack")])
def test_a_connection_from_start_to_end(live, parser, client, secure_tcp, answered):
    gateway, call = Gateway(secure_tcp=secure_tcp, live=live, parser=parser), Call(client)
    for packet, state in [
        (call.syn(), "syn_recv"),
        (call.syn_ack(), answered),
        (call.ack(), "established"),
        (call.to_server("FA", 300, 10**9), "close_wait"),
        (call.to_client("FA", 10**9, 301), "time_wait"),
    ]:
        gateway.passes(packet)
        assert gateway.states() == {state: 1}


@both_modes
@pytest.mark.parametrize("is_answered", [True, False])
def test_a_blind_ack_establishes_in_the_normal_table_and_never_under_secure_tcp(live, is_answered):
    normal, secure, call = Gateway(secure_tcp=0, live=live), Gateway(secure_tcp=3, live=live), Call()
    for gateway in (normal, secure):
        gateway.passes(call.syn(), *[call.syn_ack()] * is_answered, call.blind_ack())
        assert gateway.metric("inline_table_entries", "tcp_known_good") == 0
    assert normal.states() == {"established": 1}
    assert secure.states() == {"synack" if is_answered else "syn_recv": 1}
    secure.wait(10)
    assert secure.states() == {}


def test_a_challenge_ack_from_the_server_establishes_nothing():
    gateway, call = Gateway(secure_tcp=3), Call()
    gateway.passes(call.syn(), call.syn_ack(), call.blind_ack(), call.to_client("A"))
    assert gateway.states() == {"synack": 1}


@pytest.mark.parametrize(
    "packets",
    [
        lambda call: [call.syn("SEC"), call.to_client("SAE", -1), call.ack()],
        lambda call: [call.syn(), call.syn_ack(), call.to_server("PA", payload=b"GET")],
        lambda call: [call.syn(payload=b"GET"), call.syn_ack(3), call.to_server("A", 3, 2000)],
        lambda call: [call.syn(payload=b"GET"), call.syn_ack(), call.to_server("PA", payload=b"GET")],
        lambda call: [call.syn(), call.syn_ack(), call.syn(), call.to_client("SA", 77_000_000), call.ack()],
    ],
    ids=["ecn", "third packet lost", "fast open", "fast open declined", "answered twice with cookies"],
)
@pytest.mark.parametrize("answer", [5_000_000, 2**32 - 1])
def test_unusual_handshakes_are_proven(packets, answer):
    gateway = Gateway(secure_tcp=3)
    gateway.passes(*packets(Call(first=2**32 - 1, answer=answer)))
    assert gateway.states() == {"established": 1}
    assert gateway.metric("inline_tcp_handshakes_total", "proven") == 1


def test_an_ack_that_is_off_by_one_is_no_proof():
    gateway, call = Gateway(secure_tcp=3), Call()
    gateway.passes(
        call.syn(), call.syn_ack(), call.to_server("A", received=1), call.to_server("A", received=-1)
    )
    assert gateway.metric("inline_tcp_handshakes_total", "proven") == 0


@both_modes
@pytest.mark.parametrize("flags", ["R", "RA", "F", "FA", "S", "SA"])
def test_a_blind_packet_cannot_close_an_entry(live, flags):
    gateway, call = Gateway(live=live), Call()
    gateway.connect(call)
    gateway.passes(call.blind(flags), call.to_client("R", 900_000_000))
    assert gateway.states() == {"established": 1}
    gateway.passes(call.to_server("R", 300))
    assert gateway.states() == {"close": 1}


def test_ports_of_a_connection_whose_end_was_missed_can_be_used_again():
    gateway = Gateway(secure_tcp=3)
    gateway.connect(Call())
    gateway.connect(Call(first=70_000_000, answer=90_000_000))
    assert gateway.states() == {"established": 1}
    assert gateway.metric("inline_tcp_handshakes_total", "proven") == 2


def test_a_connection_that_the_server_opens():
    gateway, call = Gateway(), Call()
    gateway.passes(call.to_client("S", -1))
    assert gateway.states() == {"syn_sent": 1}
    gateway.passes(call.to_server("SA", -1))
    assert gateway.states() == {"established": 1}


@pytest.mark.parametrize(
    ("key", "state", "packets"),
    [
        ("synrecv", "syn_recv", lambda call: [call.syn()]),
        ("synack", "synack", lambda call: [call.syn(), call.syn_ack()]),
        ("synsent", "syn_sent", lambda call: [call.to_client("S")]),
        ("established", "established", lambda call: [call.syn(), call.syn_ack(), call.ack()]),
        ("finwait", "fin_wait", lambda call: [call.syn(), call.syn_ack(), call.ack(), call.to_client("FA")]),
        ("closewait", "close_wait", lambda call: [call.syn(), call.syn_ack(), call.to_server("FA")]),
        ("timewait", "time_wait", lambda call: [call.syn(), call.to_client("FA")]),
        ("close", "close", lambda call: [call.syn(), call.to_client("RA")]),
    ],
)
def test_each_state_has_its_own_timeout(key, state, packets):
    gateway = Gateway(f"[tcp.timeouts]\n{key} = 7", secure_tcp=3)
    gateway.passes(*packets(Call()))
    gateway.wait(6.9)
    assert gateway.states() == {state: 1}
    gateway.wait(0.1)
    assert gateway.states() == {}


def test_other_ports_other_servers_and_allowed_clients_are_not_tracked():
    gateway = Gateway('[decisions]\nallow = ["203.0.113.0/24"]', syn_retry=3)
    elsewhere = Call()
    elsewhere.server = ("192.0.2.80", 80)
    gateway.passes(Call(server_port=22).syn(), elsewhere.syn(), Call("203.0.113.9").syn())
    assert gateway.states() == {}
    assert gateway.engine.matched() == 1


@both_modes
@pytest.mark.parametrize("port", [80, 50000])
def test_with_all_ports_one_protected_host_can_call_another(live, port):
    gateway, call = Gateway(ports='"all"', live=live), Call("198.51.100.9", server_port=port)
    gateway.connect(call)
    assert gateway.metric("inline_tcp_handshakes_total", "proven") == 1
    gateway.passes(call.to_client("FA"))
    assert gateway.states() == {"fin_wait": 1}
