import dns.edns
import dns.flags
import dns.message
import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6

from inline.wire.fast import FastReader
from inline.wire.packet import Packet
from inline.wire.slip import emptied_query, truncated_reply, truncated_response
from tests.packets import CLIENT, CLIENT6, SERVER, datagram, nxdomain, query, reply, response, server_for

COOKIE = bytes(range(24))
both_families = pytest.mark.parametrize("client", [CLIENT, CLIENT6])


def read(data):
    reader, packet = FastReader(), Packet()
    reader.read(packet, b"link" + data, 4, 4 + len(data))
    reader.read_dns(packet)
    return packet


def dissect(data):
    """The datagram and its message, after Scapy has confirmed every length and checksum."""
    ipv4 = data[0] >> 4 == 4
    header = (IP if ipv4 else IPv6)(data[: 20 if ipv4 else 40])
    udp, wire = UDP(data[len(header) :][:8]), data[len(header) + 8 :]
    redone = header.copy()
    for field in ("len", "chksum") if ipv4 else ("plen",):
        delattr(redone, field)
    assert bytes(redone / UDP(sport=udp.sport, dport=udp.dport) / wire) == data
    return (header.src, udp.sport, header.dst, udp.dport), dns.message.from_wire(wire)


@both_families
@pytest.mark.parametrize("name", ["a.Test", "aB.tEst", "abC.teSt", "AbcD.tesT"])
def test_a_slip_keeps_the_question_in_its_own_case_and_nothing_else(client, name):
    ends, message = dissect(truncated_response(read(nxdomain(name, client=client, id=77))))
    assert ends == (server_for(client), 53, client, 40000)
    assert (message.id, message.rcode(), dns.flags.to_text(message.flags)) == (77, 3, "QR AA TC RD")
    assert message.question[0].name.to_text() == f"{name}."
    assert (message.answer, message.authority, message.edns) == ([], [], -1)


@both_families
@pytest.mark.parametrize("cookie", [None, COOKIE], ids=["dnsdist 4857", "blocky 2252"])
def test_a_slip_keeps_opt_and_the_cookie_but_no_other_option(client, cookie):
    padded = response(client=client, cookie=cookie, options=[dns.edns.GenericOption(12, bytes(300))])
    _, message = dissect(truncated_response(read(padded)))
    assert (message.edns, message.payload, message.ednsflags) == (0, 1232, dns.flags.DO)
    assert [option.to_wire() for option in message.options] == ([cookie] if cookie else [])


@both_families
@pytest.mark.parametrize(("cookie", "echoed"), [(None, []), (COOKIE[:8], []), (COOKIE, [COOKIE])])
def test_a_reply_to_a_query_is_one_that_its_sender_accepts(client, cookie, echoed):
    asked = query("rAndom.example.test", client=client, edns=True, cookie=cookie)
    answer = truncated_reply(read(asked))
    ends, message = dissect(answer)
    assert ends == (server_for(client), 53, client, 40000)
    assert dissect(asked)[1].is_response(message)
    assert dns.flags.to_text(message.flags) == "QR AA TC RD"
    assert [option.to_wire() for option in message.options] == echoed
    assert len(answer) <= len(asked)


@pytest.mark.parametrize(("flags", "slipped"), [("QR", "QR AA TC"), ("QR RD RA", "QR TC RD RA")])
def test_a_slip_never_looks_like_a_lame_servers_reply(flags, slipped):
    original = reply()
    original.flags = dns.flags.from_text(flags)
    _, message = dissect(truncated_response(read(datagram(SERVER, CLIENT, original.to_wire()))))
    assert dns.flags.to_text(message.flags) == slipped


@both_families
def test_an_emptied_query_has_a_wrong_checksum(client):
    sound, made = (
        datagram(client, server_for(client), b"", 40000, 53),
        emptied_query(read(query(client=client))),
    )
    assert made[:-2] == sound[:-2]
    assert made[-2:] not in (sound[-2:], bytes(2))


def test_a_checksum_of_zero_is_sent_as_all_ones():
    # The ID is a word of the sum, so adding the checksum to a zero ID makes the new checksum zero.
    checksum = int.from_bytes(truncated_response(read(response(id=0)))[26:28])
    wire = response(id=checksum)[28:]
    assert truncated_response(read(datagram(SERVER, CLIENT, wire)))[26:28] == b"\xff\xff"
