"""Generated traffic, read back by Scapy and dnspython."""

from collections import Counter
from ipaddress import ip_address, ip_network

import dns.message
import dns.rcode
import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6

from inline.errors import BadInputError, InlineError
from inline.lab import plan
from inline.lab.link import addresses, quoted, require_lab_addresses
from inline.lab.stamp import packed, port_unreachable, udp
from inline.lab.traffic.generate import EPOCH, flood_packets, generate
from inline.lab.traffic.kinds import Kind
from inline.wire.fast import FastReader
from inline.wire.packet import Packet

SERVERS = {ip_address(address).packed for address in plan.SERVER}


def dissect(packet):
    return (IP if packet[0] >> 4 == 4 else IPv6)(packet)


def message(packet):
    return dns.message.from_wire(packet[28 if packet[0] >> 4 == 4 else 48 :])


def small(kind, **options):
    return list(generate(kind, rate=20, seconds=2, **options))


def seconds(at):
    return (at - EPOCH * 1000) / 1e9


@pytest.mark.parametrize("kind", Kind)
def test_scapy_would_fill_in_the_same_lengths_and_checksums(kind):
    packets = [packet for _, packet in small(kind)]
    assert {packet[0] >> 4 for packet in packets} == {4, 6}
    for packet in packets:
        require_lab_addresses(packet)
        rebuilt = dissect(packet)
        is_fragment = packet[6:8] != bytes(2) if packet[0] >> 4 == 4 else packet[6] == 44
        is_known = _is(TCP, packet) or _is(UDP, packet) or quoted(packet) or kind == "icmp"
        for layer in (rebuilt, rebuilt.payload) if is_known and not is_fragment else (rebuilt,):
            for field in ("len", "plen", "chksum", "cksum"):
                layer.fields.pop(field, None)
            layer.raw_packet_cache = None
        assert bytes(rebuilt) == packet


@pytest.mark.parametrize("kind", Kind)
def test_a_seed_fixes_the_bytes_and_time_never_goes_back(kind):
    packets = small(kind, seed=1)
    assert packets == small(kind, seed=1) != small(kind, seed=2)
    assert packets == sorted(packets, key=lambda timed: timed[0])


@pytest.mark.parametrize(
    ("kind", "names", "rcode", "answers"),
    [
        ("reflection", 1, "NOERROR", True),
        ("random-subdomain", 40, "NXDOMAIN", False),
        ("wildcard", 40, "NOERROR", True),
        ("error", 40, "REFUSED", False),
    ],
)
def test_each_query_of_a_dns_attack_gets_its_response(kind, names, rcode, answers):
    messages = [message(packet) for _, packet in small(kind)]
    queries, responses = messages[::2], messages[1::2]
    assert all(map(dns.message.Message.is_response, queries, responses))
    assert len({query.question[0].name for query in queries}) == names
    assert {(dns.rcode.to_text(each.rcode()), bool(each.answer)) for each in responses} == {(rcode, answers)}


def test_an_attack_comes_from_as_many_silent_prefixes_as_asked():
    sources = [addresses(packet)[0] for _, packet in small("request", versions=(4,), prefixes=7)]
    assert len({source[:3] for source in sources}) == 7
    assert all(ip_address(source) in ip_network(plan.SILENT.v4) for source in sources)


def test_ordinary_traffic_surrounds_a_mixed_attack():
    silent = [ip_network(network) for network in plan.SILENT]
    attack, ordinary = [], []
    for at, packet in small("syn-ack", mix=50, calm=3):
        forged = any(ip_address(addresses(packet)[0]) in network for network in silent)
        (attack if forged else ordinary).append(seconds(at))
    assert (len(attack), attack[0], attack[-1]) == (40, 3, 4.95)
    assert ordinary[0] < 1
    assert ordinary[-1] > 7


def test_ordinary_traffic_has_every_kind_of_answer_and_whole_connections():
    packets = [packet for _, packet in generate("ordinary", rate=100, seconds=5)]
    answers = [message(packet) for packet in packets if addresses(packet)[0] in SERVERS and _is(UDP, packet)]
    shapes = {
        (each.rcode(), bool(each.answer), *(part.rdtype for part in each.authority)) for each in answers
    }
    assert shapes == {(0, True), (0, False, 6), (3, False, 6), (0, False, 2), (5, False)}
    flags = Counter(str(dissect(packet)[TCP].flags) for packet in packets if _is(TCP, packet))
    assert flags["S"] == flags["SA"] == flags["FA"] / 2 + flags["RA"] > 20


def test_a_day_has_a_busy_afternoon_and_a_few_heavy_resolvers():
    asked = [
        (seconds(at), addresses(packet)[0][:3])
        for at, packet in generate("day", rate=0.1, versions=(4,))
        if _is(UDP, packet) and addresses(packet)[1] in SERVERS
    ]
    quarters = Counter((at - 3600) % 86_400 // 21_600 for at, _ in asked)
    assert quarters[2] > 2.5 * quarters[0]
    heaviest = Counter(prefix for _, prefix in asked).most_common()
    assert len(heaviest) > 200
    assert sum(count for _, count in heaviest[:10]) > 0.4 * len(asked)


def facts(kind, seed, count=4000):
    """Each packet as the fast reader sees it."""
    reader, packet = FastReader(), Packet()
    for data in flood_packets(kind, count, seed=seed):
        reader.read(packet, data, 0, len(data))
        what = {6: f"tcp {packet.flags:#x}", 17: f"udp {packet.source_port}"}.get(packet.protocol)
        yield what or ("fragment" if packet.is_fragment else "icmp"), packet.destination_port, len(data)


@pytest.mark.parametrize(
    ("kind", "shares"),
    [
        ("forged-syn-ecn", {"tcp 0xc2": 0.98, "tcp 0x4": 0.02}),
        ("syn-ack-reflection", {"tcp 0x12": 0.83, "tcp 0x14": 0.13, "icmp": 0.02}),
        ("dns-reflection", {"udp 53": 0.95, "icmp": 0.05}),
        ("dns-fragments", {"udp 53": 0.44, "fragment": 0.56}),
        ("snmp-reflection", {"udp 161": 0.93, "icmp": 0.07}),
        ("bacnet-reflection", {"udp 47808": 0.64, "udp 37810": 0.34, "icmp": 0.02}),
    ],
)
def test_a_published_shape_has_about_its_mix(kind, shares):
    seen = Counter(what for what, _, _ in facts(kind, seed=1))
    assert {what: seen[what] / 4000 for what in shares} == pytest.approx(shares, rel=0.45)


def test_a_seed_moves_the_ports_and_the_sizes():
    one, other = ({port for _, port, _ in facts("snmp-reflection", seed, 99) if port} for seed in (1, 2))
    assert len(one) == len(other) == 3 and not one & other
    [one], [other] = ({size for _, _, size in facts("isakmp-reflection", seed, 99)} for seed in (1, 2))
    assert one != other


def test_a_flood_changes_its_vector_twice():
    kinds = [what for what, _, _ in facts("changing", seed=3, count=300)]
    assert len({Counter(kinds[at : at + 100]).most_common(1)[0][0] for at in (0, 100, 200)}) == 3


@pytest.mark.parametrize("ends", [("192.0.2.9", "10.0.0.1"), ("2001:db8::9", "fd00::1")])
def test_a_strangers_address_is_refused_inside_an_icmp_error_too(ends):
    error = port_unreachable(udp((ends[0], 9), (ends[1], 9), b""))
    lab = packed(ends[0])
    disguised = error.replace(packed(ends[1]), lab, 1)
    assert addresses(disguised) == (lab, lab)
    with pytest.raises(InlineError, match=f"with {ends[1]}: no lab host holds it"):
        require_lab_addresses(disguised)


@pytest.mark.parametrize(
    ("kind", "options", "complaint"),
    [
        ("syn", {"rate": 0}, "--rate must be from 0.001 to 1,000,000, not 0"),
        ("syn", {"seconds": float("nan")}, "--seconds must be"),
        ("syn", {"rate": 1e6, "seconds": 51}, "the limit is 50,000,000"),
        ("syn", {"prefixes": 257}, "--prefixes must be from 1 to 256"),
        ("syn", {"calm": 5}, "needs --mix"),
        ("udp", {"beside": ["icmp"]}, "`icmp` is an attack"),
        ("udp", {"prefixes": 2}, "takes no --prefixes"),
        ("day", {"mix": 5}, "`day` is not one"),
    ],
)
def test_bad_options_are_refused_before_anything_is_made(kind, options, complaint):
    with pytest.raises(BadInputError, match=complaint):
        generate(kind, **options)


def _is(protocol, packet):
    return packet[9 if packet[0] >> 4 == 4 else 6] == (6 if protocol is TCP else 17)
