"""Which hosts and ports are taken for the servers."""

import pytest
import tomli

from inline.lab.stamp import udp
from inline.rules.values import parse_network
from inline.tune.services import MAX_SERVICES
from tests.packets import CLIENT, CLIENT6, SERVER, SERVER6, datagram, message, query, reply, response, segment
from tests.replay.files import TOP, spaced
from tests.tune.traffic import SMALL_DNS, SMALL_TCP, Tuned, capture, generated

UPSTREAM = "203.0.113.53"


def lookup(client=CLIENT, server=SERVER, port=53):
    return [
        datagram(client, server, message().to_wire(), 40000, port),
        datagram(server, client, reply().to_wire(), port, 40000),
    ]


def handshake(port, client=CLIENT, server=SERVER):
    return [
        segment("S", client, server, dport=port, seq=1),
        segment("SA", server, client, sport=port, dport=40000, seq=9, ack=2),
        segment("A", client, server, dport=port, seq=2, ack=10),
    ]


def tuned(folder, packets, original="", **options):
    return Tuned(capture(folder, spaced(packets)), original, **options)


def test_servers_and_ports_are_those_that_answered(tmp_path):
    scanned = [segment("S", dport=23), query(server="198.51.100.99")]
    multicast = lookup(server="224.0.0.251", port=5353)
    packets = [*lookup(), *lookup(CLIENT6, SERVER6, 5300), *handshake(8443), *handshake(50000), *scanned]
    found = tuned(tmp_path, packets + multicast).json
    assert found["servers"] == ["198.51.100.53/32", "2001:db8:53::53/128"]
    assert found["ports"] == {"dns": [53, 5300], "tcp": [8443]}


def test_the_hosts_that_our_server_asks_are_named_but_not_protected(tmp_path):
    found = tuned(tmp_path, [*lookup(), *lookup(SERVER, UPSTREAM), *handshake(25, SERVER, UPSTREAM)])
    assert (found.json["servers"], found.json["ports"]) == (["198.51.100.53/32"], {"dns": [53]})
    assert f"are not protected: {UPSTREAM}/32" in found.warnings


def test_a_capture_of_responses_alone_is_enough(tmp_path):
    assert tuned(tmp_path, [response()]).json["servers"] == ["198.51.100.53/32"]


def test_a_capture_taken_at_a_client_is_questioned(tmp_path):
    assert "taken at a client" in tuned(tmp_path, [*lookup(), *lookup(server=UPSTREAM)]).warnings


def test_the_users_servers_and_ports_are_kept(tmp_path):
    original = f'[gateway]\nservers = ["198.51.100.0/24"]\n{SMALL_DNS}ports = [53]\n'
    found = tuned(tmp_path, [*lookup(port=5300), *lookup(server=UPSTREAM)], original)
    assert (found.json["servers"], found.json["ports"]) == (["198.51.100.0/24"], {"dns": [53]})
    assert "dns.ports does not list: 5300" in found.warnings


def test_servers_can_be_named(tmp_path):
    found = tuned(tmp_path, [*lookup(), *lookup(server=UPSTREAM)], servers=(parse_network(UPSTREAM),))
    assert (found.json["servers"], found.tuning.ordinary.responses) == ([f"{UPSTREAM}/32"], 1)


def test_reflectors_of_a_flood_are_not_servers_however_many(tmp_path):
    answer, victim = reply().to_wire(), (bytes([198, 51, 100, 53]), 40000)
    flood = [udp((bytes([198, 18, *divmod(n, 256)]), 53), victim, answer) for n in range(MAX_SERVICES + 100)]
    assert tuned(tmp_path, lookup() + flood, SMALL_DNS).json["servers"] == ["198.51.100.53/32"]


def test_a_capture_taken_at_a_victim_protects_the_victim_and_no_reflector():
    found = Tuned(TOP / "tests/replay/captures/dns-reflection-at-victim.pcap.gz")
    assert found.json["servers"] == ["198.51.100.10/32"]
    assert "Other hosts" not in found.warnings and not found.json["recursive_resolvers"]


def test_a_game_server_is_found_and_its_players_are_not(tmp_path):
    game = generated("game", rate=300, seconds=1, versions=(4,))
    assert Tuned(capture(tmp_path, game[1:])).json["servers"] == ["198.51.100.53/32"]


@pytest.mark.parametrize(
    ("written", "served", "ports"),
    [
        ('"all"', [8443], "all"),
        ("[22]", [8443, 8444, 8445], [22, "8443-8445"]),
        ("[22]", range(1000, 1040, 2), "all"),
    ],
)
def test_every_tcp_service_is_covered(tmp_path, written, served, ports):
    packets = [packet for port in served for packet in handshake(port)]
    found = tuned(tmp_path, packets, f"{SMALL_TCP}ports = {written}\n")
    assert found.json["ports"]["tcp"] == ports == tomli.loads(found.text)["tcp"]["ports"]
