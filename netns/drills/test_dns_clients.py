"""Real clients inside a flooded prefix, and the parts of DNS that must outlive a limit."""

import re
from base64 import b64encode

import dns.edns
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.tsig
import dns.update
import pytest

from inline.lab import plan
from inline.lab.host import wait_for
from netns.lookups import BYSTANDER, NEIGHBOUR, ask, exchange, run_into_debt
from netns.servers import dig, start_bind, start_knot, start_nsd

ALWAYS_SLIP = "[dns]\nresponses_per_second = 1\nwindow = 3600\nslip = 1\n"
SECRET = "00112233445566778899aabbccddeeff"
CLIENT_COOKIE = "0102030405060708"
KEY = dns.tsig.Key("lab.", b"a key for the drills only", "hmac-sha256")
KEY_CLAUSE = f'key lab {{ algorithm hmac-sha256; secret "{b64encode(KEY.secret).decode()}"; }};'


def dig_www(lab, source, cookie, *options):
    """The flags, the number of answers and the cookie of dig's first reply."""
    server = plan.SERVER.of(6 if ":" in source else 4)
    words = ("-b", source, f"+cookie={cookie}", "+ignore", "+nobadcookie", *options, "www.example.test")
    printed = dig(lab.client, *words, server=server)
    flags, answers = re.search(r"flags: ([a-z ]*);.*ANSWER: (\d+)", printed).groups()
    return "tc" in flags.split(), int(answers), re.search(r"COOKIE: (\w{48})", printed)[1]


def spoilt(cookie):
    return cookie[:-1] + ("1" if cookie[-1] == "0" else "0")


def test_a_cookie_seen_going_to_a_client_exempts_that_client_alone(lab, run_inline):
    start_bind(lab.server)
    inline = run_inline(ALWAYS_SLIP)
    for version in (4, 6):
        client = NEIGHBOUR.of(version)
        *_, cookie = dig_www(lab, client, CLIENT_COOKIE)
        run_into_debt(lab, inline, "www.example.test", "A", version)
        assert dig_www(lab, client, cookie)[:2] == (False, 1)
        assert dig_www(lab, client, spoilt(cookie))[:2] == (True, 0)
        assert dig_www(lab, f"{client}1", cookie)[:2] == (True, 0)


def test_a_client_that_first_asks_during_a_flood_earns_a_cookie_from_its_slip(lab, run_inline):
    start_bind(lab.server)
    inline = run_inline(ALWAYS_SLIP)
    run_into_debt(lab, inline, "www.example.test", "A", 4)
    truncated, _, cookie = dig_www(lab, NEIGHBOUR.v4, CLIENT_COOKIE)
    assert truncated
    assert cookie.startswith(CLIENT_COOKIE)
    assert dig_www(lab, NEIGHBOUR.v4, cookie)[:2] == (False, 1)


@pytest.mark.parametrize("software", ["BIND", "Knot", pytest.param("NSD", marks=pytest.mark.long)])
def test_the_servers_secret_proves_a_cookie_that_inline_never_saw(lab, run_inline, software):
    if software == "BIND":
        start_bind(lab.server, options=f'cookie-secret "{SECRET}";')
    else:
        (start_knot if software == "Knot" else start_nsd)(lab.server, cookie_secret=SECRET)
    cookies = {client: dig_www(lab, client, CLIENT_COOKIE)[2] for client in NEIGHBOUR}
    inline = run_inline(f'{ALWAYS_SLIP}cookie_secrets = ["{SECRET}"]')
    for version in (4, 6):
        client = NEIGHBOUR.of(version)
        run_into_debt(lab, inline, "www.example.test", "A", version)
        assert dig_www(lab, client, cookies[client])[:2] == (False, 1)
        assert dig_www(lab, client, spoilt(cookies[client]))[1] == 0
    wait_for(lambda: inline.metric("inline_dns_cookie_exemptions_total") == 2, "both exemptions")


def test_the_rest_of_the_protocol_works_while_the_prefix_is_over_every_limit(lab, run_inline):
    allowed = "allow-update { key lab; 198.18.5.5; }; allow-transfer { any; };"
    start_bind(lab.server, options="require-server-cookie yes;", zone_options=allowed, extra=KEY_CLAUSE)
    inline = run_inline(f"{ALWAYS_SLIP}bytes_per_second = 100\n[tcp]")
    client = NEIGHBOUR.v4
    # Random names get past the accounts for one name, and spend the prefix's bytes.
    run_into_debt(lab, inline, "????????.wild.example.test", "TXT", 4)
    run_into_debt(lab, inline, "????????.example.test", "A", 4)
    run_into_debt(lab, inline, "????????.elsewhere.test", "A", 4)
    assert ask(lab.client, "www.example.test", "A", client).flags & dns.flags.TC

    def reply_to(message):
        wire = exchange(lab.client, message.to_wire(), client)
        assert wire, f"no reply to {message}"
        reply = dns.message.from_wire(wire, keyring=message.keyring, request_mac=message.mac)
        assert not reply.flags & dns.flags.TC
        return reply

    notify = dns.message.make_query("example.test", "SOA", flags=dns.flags.AA)
    notify.set_opcode(dns.opcode.NOTIFY)
    assert reply_to(notify).rcode() == dns.rcode.NOERROR

    for name, keyring in (("plain", None), ("signed", KEY)):
        update = dns.update.UpdateMessage("example.test", keyring=keyring)
        update.add(name, 300, "A", "198.51.100.99")
        reply = reply_to(update)
        assert (reply.rcode(), reply.had_tsig) == (dns.rcode.NOERROR, bool(keyring))

    transfer = dig(lab.client, "-b", client, "example.test", "AXFR", "+time=20")
    assert transfer.count("198.51.100.99") == 2
    assert "XFR size" in transfer

    assert reply_to(dns.message.make_query("example.test", "SOA", use_edns=1)).rcode() == dns.rcode.BADVERS

    cookie = [dns.edns.CookieOption(bytes.fromhex(CLIENT_COOKIE), b"")]
    probe = dns.message.QueryMessage()
    probe.use_edns(0, options=cookie)
    assert len(reply_to(probe).options[0].server) == 16

    printed = dig(lab.client, "-b", client, "+cookie", "+ignore", "www.example.test")
    assert "BADCOOKIE, retrying" in printed
    assert "ANSWER: 1" in printed


def test_a_response_signed_with_tsig_is_never_rewritten(lab, run_inline):
    start_bind(lab.server, extra=KEY_CLAUSE)
    inline = run_inline(ALWAYS_SLIP)
    run_into_debt(lab, inline, "example.test", "SOA", 4)

    def poll(source, timeout):
        query = dns.message.make_query("example.test", "SOA")
        query.use_tsig(KEY)
        wire = exchange(lab.client, query.to_wire(), source, timeout=timeout)
        return wire and dns.message.from_wire(
            wire, keyring=KEY, request_mac=query.mac
        )  # Checks the signature.

    assert poll(BYSTANDER.v4, 5).had_tsig
    assert poll(NEIGHBOUR.v4, 0.5) is None  # dropped, although every other response would slip


def test_a_reply_that_the_server_truncated_passes_as_it_is_only_if_it_is_empty(lab, run_inline):
    start_bind(lab.server, options="rrset-order { order none; };")
    # With EDNS, BIND sends an empty reply. Without, it leaves in as many records as fit.
    query = dns.message.make_query("large.example.test", "TXT", use_edns=0, payload=512).to_wire()
    plain = dns.message.make_query("large.example.test", "TXT").to_wire()
    truncated, filled = (exchange(lab.client, each, NEIGHBOUR.v4) for each in (query, plain))
    replies = [dns.message.from_wire(each) for each in (truncated, filled)]
    assert [(each.flags & dns.flags.TC, len(each.answer)) for each in replies] == [
        (dns.flags.TC, 0),
        (dns.flags.TC, 1),
    ]
    inline = run_inline("dns = { responses_per_second = 1, window = 3600, slip = 0 }")
    run_into_debt(lab, inline, "large.example.test", "TXT", 4)
    assert [exchange(lab.client, query, NEIGHBOUR.v4) for _ in range(5)] == [truncated] * 5
    assert exchange(lab.client, plain, NEIGHBOUR.v4, timeout=0.3) is None
