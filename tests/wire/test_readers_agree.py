"""The fast reader finds what Scapy finds, and neither raises, whatever the bytes."""

from random import Random

import dns.edns
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import TCP, UDP, IPOption_NOP
from scapy.layers.inet6 import IPv6ExtHdrDestOpt, IPv6ExtHdrFragment, IPv6ExtHdrHopByHop

from inline.engine.engine import make_reader
from inline.engine.outcome import SLIP
from inline.wire.packet import Packet
from tests import packets
from tests.packets import CLIENT, CLIENT6, SERVER, SERVER6, SOA, datagram, ip, reply, response, rrsig
from tests.script import Script

PACKET_FACTS = """start end size version is_fragment source destination protocol transport_at source_port
    destination_port payload_size flags sequence acknowledgement ip_protocol header_at"""
MESSAGE_FACTS = """has_header is_response truncated recursive records malformed id opcode rcode questions
    name qtype qclass question_end category owner wildcard answer_digest opt_at cookie has_tsig"""
READERS = [make_reader("fast"), make_reader("scapy")]
WIRE = reply().to_wire()
SAMPLES = [
    packets.query(cookie=bytes(24)),
    packets.query(client=CLIENT6, edns=True),
    response("WwW.Example.Test", cookie=bytes(range(24)), options=[dns.edns.GenericOption(12, b"pad")]),
    response("a.b.wild.example.test", answer=["@ A 192.0.2.1", rrsig(3)], client=CLIENT6),
    response("x.old.example.test", answer=["old.example.test. DNAME new.test.", "@ CNAME x.new.test."]),
    response(qtype="MX", answer=["@ MX 10 mail.example.test.", f'@ TXT "{"t" * 80}"']),
    response(authority=["example.test. NS ns.example.test.", SOA]),
    response(authority=[SOA, "@ NSEC \\000.www.example.test. RRSIG NSEC TYPE128"]),
    response(authority=[SOA, "@ NSEC3 1 0 0 AB 2T7B4G4VSA5SMI47K61MV5BV1A22BOJR TYPE128"]),
    response(rcode="BADVERS", edns=True),
    packets.nxdomain("no.example.test"),
    packets.segment("S", options=[("MSS", 1460)]),
    bytes(ip(CLIENT6, SERVER6) / IPv6ExtHdrHopByHop() / IPv6ExtHdrDestOpt() / TCP(dport=80) / b"data"),
    bytes(ip(SERVER6, CLIENT6) / IPv6ExtHdrFragment(m=1) / UDP(sport=53, len=900) / WIRE),
    bytes(ip(SERVER, CLIENT, options=[IPOption_NOP()] * 4) / UDP(sport=53) / WIRE),
]
STRICT = """
[dns]
responses_per_second = 1
requests_per_second = 500
nxdomain_surge_per_second = 1
slip = 1
drop_unsolicited = true
wildcards = ["wild.example.test"]
cookie_secrets = ["000102030405060708090a0b0c0d0e0f"]
[tcp]
"""


def facts(reader, data):
    packet = Packet()
    reader.read(packet, b"link" + data + b"beyond the end", 4, 4 + len(data))
    reader.read_dns(packet)
    return {name: getattr(packet, name) for name in PACKET_FACTS.split()} | {
        name: getattr(packet.dns, name) for name in MESSAGE_FACTS.split()
    }


def assert_agreement(data):
    fast, scapy = (facts(reader, data) for reader in READERS)
    assert fast == scapy, data.hex()
    return fast


def damaged(random):
    data = bytearray(random.choice(SAMPLES))
    for _ in range(random.randint(1, 4)):
        # These values make pointers, empty names, extension headers and long labels.
        data[random.randrange(len(data))] = random.choice(
            [0, 1, 12, 41, 44, 63, 64, 192, random.randrange(256)]
        )
    return bytes(data[: random.randrange(len(data))] if random.random() < 0.1 else data)


@pytest.mark.parametrize("sample", range(len(SAMPLES)))
def test_on_every_length_of_a_good_packet(sample):
    for length in range(len(SAMPLES[sample]) + 1):
        assert not assert_agreement(SAMPLES[sample][:length])["malformed"]


def test_on_damaged_packets():
    random = Random(1)
    seen = [assert_agreement(damaged(random)) for _ in range(6000)]
    assert {each["malformed"] for each in seen} == {True, False}
    assert {each["category"] for each in seen} == set(range(5))


@settings(max_examples=300)
@given(st.sampled_from([b"", b"\x45", b"\x60", SAMPLES[0][:28], SAMPLES[2][:40]]), st.binary(max_size=120))
def test_on_arbitrary_bytes(beginning, rest):
    assert_agreement(beginning + rest)


@settings(max_examples=300)
@given(st.binary(max_size=80))
def test_on_arbitrary_records(records):
    assert_agreement(datagram(SERVER, CLIENT, WIRE[:6] + b"\0\1\0\1\0\1" + WIRE[12:34] + records))


def test_the_engine_judges_anything_and_every_slip_is_sound():
    engine, random, slips = Script(STRICT, live=True).engine, Random(2), 0
    for count in range(20_000):
        data = damaged(random) if count % 10 else random.randbytes(random.randrange(100))
        outcome = engine.judge(data, 0, len(data), count * 1_000_000)
        assert outcome.reason != "internal_error", data.hex()
        if outcome.verdict == SLIP:
            slips += 1
            truncated = engine.slip()
            assert len(truncated) <= len(data), data.hex()
            assert facts(READERS[0], truncated)["truncated"], data.hex()
    assert slips > 1000
