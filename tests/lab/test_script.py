"""What `lab replay` would send. Nothing here sends it."""

from collections import Counter
from ipaddress import ip_address, ip_network
from random import Random

import pytest
from scapy.layers.inet import ICMP, IP, UDP, IPOption_LSRR
from scapy.layers.l2 import GRE

from inline.errors import BadInputError
from inline.lab import plan
from inline.lab.link import addresses, quoted, require_lab_addresses
from inline.lab.mapping import AddressMap
from inline.lab.script import NOT_CROSSING, NOT_IP, UNSAFE, Script
from inline.lab.stamp import packed, tcp, udp
from inline.lab.traffic import messages
from inline.lab.traffic.generate import flood_packets, write_capture
from inline.replay.run import replay
from inline.rules import parse_rules
from pcaps import CASES
from tests.shared import shared_path

QUESTION = messages.Question(1, "www.example.test")
QUERY, RESPONSE = QUESTION.query(), QUESTION.response(messages.WWW)
SERVER, CLIENT = ("10.0.0.53", 53), ("172.16.0.9", 4000)


def script_of(rules, *packets):
    script = Script(rules)
    for frame, packet in enumerate(packets, 1):
        script.add(frame, 0, packet)
    return script


@pytest.mark.parametrize(("size", "lengths"), [(4, (16, 24, 28, 32)), (16, (48, 56, 64, 128))])
def test_clients_share_a_prefix_after_mapping_only_if_they_did_before(size, lengths):
    key = f"ipv{4 if size == 4 else 6}_prefix_length"
    zones = "".join(f'[[dns.zone]]\nnames = ["z{length}"]\n{key} = {length}\n' for length in lengths)
    mapping = AddressMap(parse_rules(zones))
    random = Random(0)
    clients = [bytes(random.choice((1, 2, 77, 255)) for _ in range(size)) for _ in range(2000)]
    for length in lengths:
        pairs = {
            tuple(int.from_bytes(each) >> 8 * size - length for each in (client, mapping.client(client)))
            for client in clients
        }
        before, after = map(set, zip(*pairs, strict=True))
        assert len(before) == len(after) == len(pairs)


def test_the_spare_ranges_take_what_the_others_cannot():
    mapping = AddressMap(parse_rules(""))
    clients = [ip_address(mapping.client((number << 8).to_bytes(4))) for number in range(513)]
    assert (clients[511], clients[512]) == (ip_address("198.19.255.0"), ip_address("240.0.0.0"))
    servers = [str(ip_address(mapping.server(number.to_bytes(4)))) for number in range(300)]
    assert (servers[0], servers[-1]) == (plan.SERVER.v4, "254.0.0.47")
    assert len({*servers, plan.GATEWAY_LAN.v4}) == 301


def test_prefixes_that_do_not_fit_are_refused():
    mapping = AddressMap(parse_rules("dns = { ipv4_prefix_length = 8 }"))
    for number in range(14):
        assert ip_address(mapping.client(bytes([number, 0, 0, 1]))) not in ip_network(plan.SPARE_SERVERS)
    with pytest.raises(
        BadInputError, match="do not fit in the lab, which holds 14 IPv4 prefixes of length 8"
    ):
        mapping.client(bytes([14, 0, 0, 1]))


def test_without_servers_the_end_on_a_listed_port_is_the_server():
    peer = ("172.16.0.9", 53)
    script = script_of(
        "",
        udp(CLIENT, SERVER, QUERY),
        udp(SERVER, CLIENT, RESPONSE),
        udp(peer, SERVER, QUERY),
        udp(SERVER, peer, RESPONSE),
        tcp(SERVER, CLIENT, "SA"),
        tcp(CLIENT, ("10.0.0.53", 22), "S"),
    )
    assert [packet.from_server for packet in script.packets] == [False, True, False, True, True]
    assert addresses(script.packets[0].data) == (packed("198.18.0.9"), packed(plan.SERVER.v4))
    assert script.left_out == {NOT_CROSSING: 1}


def test_nothing_that_could_hold_an_original_address_is_sent():
    ours, theirs = IP(src=SERVER[0], dst=CLIENT[0]), IP(src=CLIENT[0], dst=SERVER[0])
    secret = packed(SERVER[0]) + packed(CLIENT[0])
    routed = IP(src=CLIENT[0], dst=SERVER[0], options=[IPOption_LSRR(routers=[SERVER[0]])]) / UDP() / QUERY
    sent = [
        routed,
        ours / ICMP(type=3) / theirs / UDP(sport=4000) / secret,
        theirs / ICMP(type=8) / secret,
        theirs / GRE() / ours / UDP(),
        IP(src=CLIENT[0], dst=SERVER[0], proto=17, frag=100) / secret,
    ]
    left_out = [ours / ICMP(type=3) / routed, ours / ICMP(type=5, gw=SERVER[0]) / theirs / UDP(), b"\x45\0"]
    script = script_of('gateway.servers = ["10.0.0.0/8"]', *map(bytes, sent + left_out))
    query, error, *others = (packet.data for packet in script.packets)
    assert query[28:] == QUERY
    assert addresses(quoted(error)) == addresses(query) and quoted(error)[20:22] == (4000).to_bytes(2)
    assert list(map(len, others)) == list(map(len, sent[2:]))
    assert not any(secret[at : at + 4] in packet.data for packet in script.packets for at in (0, 4))
    assert script.left_out == {UNSAFE: 2, NOT_IP: 1}


@pytest.mark.parametrize("kind", ["snmp-reflection", "fragments", "ip-protocol"])
def test_a_flood_from_anywhere_is_sent_whole_to_the_victim_that_it_shows(tmp_path, kind):
    strangers, victim = plan.Pair("32.0.0.0/3", "2400::/8"), plan.Pair("10.0.0.9", "fd00::9")
    flood = flood_packets(kind, 200, versions=(4, 6), target=victim, sources=strangers)
    write_capture(tmp_path / "flood.pcap", enumerate(flood))
    script = Script("")
    script.read([tmp_path / "flood.pcap"], seconds=5)
    assert Counter(addresses(each.data)[1] for each in script.packets) == dict.fromkeys(
        map(packed, plan.SERVER), 100
    )
    for packet in script.packets:
        require_lab_addresses(packet.data)


def test_a_tunnel_to_a_server_is_sent_without_the_addresses_inside_it(tmp_path):
    inner = udp(("9.9.9.9", 9), ("8.8.8.8", 9), b"")
    vxlan = udp(CLIENT, (SERVER[0], 4789), b"\x08" + bytes(19) + b"\x08\x00" + inner)
    write_capture(tmp_path / "tunnel.pcap", [(0, vxlan)])
    script = Script('gateway.servers = ["10.0.0.0/8"]')
    script.read([tmp_path / "tunnel.pcap"], seconds=5)
    [packet] = script.packets
    assert len(packet.data) == len(vxlan) and packet.data.endswith(bytes(len(inner)))


def test_a_filter_follows_the_addresses_that_it_covers():
    rules = 'filter = [{ to = "10.0.0.0/8", protocol = "udp" }, { from = "9.9.9.9", protocol = "udp" }]'
    [kept] = parse_rules(script_of(rules, udp(CLIENT, SERVER, QUERY)).lab_rules()).filter
    assert kept.to == ip_network(plan.SERVER.v4)


def test_the_labs_rules_keep_the_limits_map_the_lists_and_leave_the_rest():
    rules = """
        dns = { responses-per-second = 7 }
        decisions = { allow = ["172.16.0.8/29"], block = ["172.17.0.0/16", "172.30.0.0/16"] }
        http = { access_log = "/var/log/nginx/inline.log" }
    """
    clients = ("172.16.0.9", "172.16.0.20", "172.17.5.5")
    lab = parse_rules(script_of(rules, *(udp((each, 9), SERVER, QUERY) for each in clients)).lab_rules())
    assert (lab.dns.responses_per_second, lab.http) == (7, None)
    assert lab.decisions.allow == (ip_network("198.18.0.9"),)
    assert lab.decisions.block == (ip_network("198.18.1.5"),)


def test_a_long_capture_and_a_short_snap_length_are_warned_of(tmp_path):
    response = udp(SERVER, CLIENT, RESPONSE)
    write_capture(tmp_path / "cut.pcap", [(second * 10**9, response[:50]) for second in (1, 2, 9)])
    script = Script("")
    script.read([tmp_path / "cut.pcap"], seconds=5)
    assert [len(packet.data) for packet in script.packets] == [len(response)] * 2
    assert "only the first 2 frames" in script.warnings[0]
    assert "cut 2 packets short" in script.warnings[1]


def test_every_packet_of_other_projects_captures_gets_lab_addresses():
    captures = sorted(shared_path("captures").glob("*.pcap*"))
    sent = Counter()
    for capture in captures:
        script = Script("")
        script.read([capture], seconds=3600)
        for packet in script.packets:
            require_lab_addresses(packet.data)
            sent[capture] += 1
    assert len(sent) > len(captures) * 3 // 4


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_mapping_changes_no_verdict(case, tmp_path):
    script = Script(case.rules.read_text())
    script.read([case.capture], seconds=60)
    write_capture(tmp_path / "mapped.pcap", [(packet.time, packet.data) for packet in script.packets])
    summary = replay([tmp_path / "mapped.pcap"], parse_rules(script.lab_rules()))
    expected = case.expected()
    wanted = Counter(
        (reason, verdict) for verdict, reason in (expected[packet.frame - 1] for packet in script.packets)
    )
    assert summary.outcomes == {outcome: count for outcome, count in wanted.items() if outcome[0]}
