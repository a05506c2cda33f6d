import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inline.rules.load import parse_rules
from inline.web.logs.formats import LogLine, read_line

TIME = 971211336
TEXT = "GET example.test GET /a HTTP/1.1 Mozilla/5.0 (X11) | 200"
COMBINED = '192.0.2.1 - frank [10/Oct/2000:13:55:36 -0700] "GET /a HTTP/1.1" 200 23 "-" "Mozilla/5.0 (X11)"'
NGINX_JSON = {
    "msec": f"{TIME}.000",
    "remote_addr": "192.0.2.1",
    "host": "Example.test",
    "status": "200",
    "request": "GET /a HTTP/1.1",
    "http_user_agent": "Mozilla/5.0 (X11)",
}
SPLIT_JSON = {
    "time_iso8601": "2000-10-10T22:55:36+02:00",
    "remote_addr": "192.0.2.1",
    "status": 200,
    "request_method": "GET",
    "request_uri": "/a",
    "server_protocol": "HTTP/1.1",
    "http_user_agent": "Mozilla/5.0 (X11)",
}
BANJAX_JSON = {
    "time_local": "10/Oct/2000:13:55:36 -0700",
    "client_ip": "192.0.2.1",
    "client_request_method": "GET",
    "client_request_host": "example.test",
    "http_response_code": 200,
    "http_request_version": "HTTP/1.1",
    "client_ua": "Mozilla/5.0 (X11)",
    "client_url": "/a",
    "querystring": "",
}
CADDY_JSON = {
    "ts": TIME,
    "status": 200,
    "request": {
        "remote_ip": "192.0.2.1",
        "proto": "HTTP/1.1",
        "method": "GET",
        "host": "example.test:443",
        "uri": "/a",
        "headers": {"User-Agent": ["Mozilla/5.0 (X11)"]},
    },
}


@pytest.mark.parametrize(
    "line",
    [
        f"{TIME}.000 192.0.2.1 {TEXT}",
        f"{TIME} 192.0.2.1 {TEXT}\r",
        COMBINED,
        f"\ufeff {COMBINED} ",
        COMBINED + ' "203.0.113.9" 0.002',
        f"example.test:443 {COMBINED}",
        f"example.test {COMBINED}",
        f"<190>Oct 10 13:55:36 edge1 nginx: {COMBINED}",
        f"<190>Oct  1 13:55:36 nginx: {TIME} 192.0.2.1 {TEXT}",
        f"2000-10-10T13:55:36.123456-07:00 edge1 nginx[7]: {json.dumps(NGINX_JSON)}",
        json.dumps({"log": f"{COMBINED}\n", "stream": "stdout", "time": "2000-10-10T20:55:37.1Z"}),
        json.dumps({"log": f"{json.dumps(NGINX_JSON)}\n", "stream": "stdout"}),
        f"2000-10-10T20:55:37.123456789Z stdout F {COMBINED}",
        f"web-1  | {COMBINED}",
        json.dumps(BANJAX_JSON),
        json.dumps(SPLIT_JSON | {"status": 200.0, "request_method": " get ", "remote_addr": "192.0.2.1 "}),
        *map(json.dumps, [NGINX_JSON, SPLIT_JSON, CADDY_JSON, NGINX_JSON | {"msec": TIME * 1000}]),
    ],
)
def test_every_format_looks_the_same_to_rules(line):
    read = read_line(line.encode(), "example.test")
    assert read == LogLine(TIME, "192.0.2.1", "example.test", TEXT)
    assert read.request() == ("GET", "/a", "Mozilla/5.0 (X11)")


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("GET example.test GET /a?b HTTP/1.1 curl", "example.test"),
        ("example.test GET /a?b HTTP/1.1 curl", "example.test"),
        ("GET /a?b HTTP/1.1 curl", "-"),
    ],
)
def test_banjaxs_earlier_formats_are_shown_as_they_are(text, host):
    read = read_line(f"1.5 2001:db8::1 {text}".encode())
    assert read == LogLine(1.5, "2001:db8::1", host, text)
    assert read.request() == ("GET", "/a?b", "curl")


@pytest.mark.parametrize(
    ("request_line", "shown"),
    [
        ("GET /x/..//%77p-login.php?a=%20 HTTP/1.1", "GET - GET /wp-login.php?a=%20 HTTP/1.1"),
        ("GET http://a.test/wp-login.php HTTP/1.1", "GET - GET /wp-login.php HTTP/1.1"),
        ("GET   /a HTTP/1.1", "GET - GET /a HTTP/1.1"),
        (r"GET /%0a%c3%a9\xC3\xA9 HTTP/1.1", r"GET - GET /\x0A\xC3\xA9\xC3\xA9 HTTP/1.1"),
        (r"\x16\x03", r"\x16\x03 - \x16\x03 - -"),
        ("", "- - - - -"),
    ],
)
def test_paths_are_spelt_as_in_banjaxs_format(request_line, shown):
    line = COMBINED.replace("GET /a HTTP/1.1", request_line)
    assert read_line(line.encode()).text == f"{shown} Mozilla/5.0 (X11) | 200"


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"client_url": "/100%41?/b c", "querystring": "q=%41"}, "/100%41?/b c?q=%41"),
        ({"client_url": "/a/%2e%2e/b", "querystring": "-"}, "/a/%2e%2e/b"),
        ({"uri": "/%41", "client_url": "", "args": "q"}, "/%41?q"),
        ({"uri": "/%41?q", "client_url": "", "args": "q"}, "/A?q"),
        ({"request_uri": "/%41?q", "args": "rewritten"}, "/A?q"),
    ],
)
def test_a_path_that_nginx_has_decoded_is_not_decoded_again_and_keeps_its_query(fields, shown):
    assert f"GET {shown} HTTP/1.1" in read_line(json.dumps(BANJAX_JSON | fields).encode()).text


@pytest.mark.parametrize(
    ("before", "address", "captured", "target", "host"),
    [
        ("", "192.0.2.1", "", "/a", "-"),
        ("Oct 10 20:55:36 lb haproxy[14389]: ", "2001:db8::1", "{a.test|x [y]} ", "/a", "-"),
        ("", "::ffff:192.0.2.1", "", "https://example.test/a", "example.test"),
    ],
)
def test_haproxys_format(before, address, captured, target, host):
    middle = "web~ app/one 0/0/-1/3/+3 200 512 - - ---- 1/1/0/0/0 0/0"
    line = f'{before}{address}:50000 [10/Oct/2000:20:55:36.000] {middle} {captured}"GET {target} HTTP/2.0"'
    assert read_line(line.encode()) == LogLine(TIME, address, host, f"GET {host} GET /a HTTP/2.0 - | 200")


@pytest.mark.parametrize("target", ["/büro", "/b%C3%BCro", r"/b\xC3\xBCro", "/?q=/b%c3%bcro"])
def test_a_rule_with_an_accent_matches_however_the_log_spells_it(target):
    rules = r"""http.rule = [{ regex = '/bü+ro [^ü\]]', decision = "deny" }]"""
    patterns = parse_rules(rules).http.patterns()
    texts = [read_line(COMBINED.replace("/a ", f"{each} ").encode()).text for each in (target, "/buro")]
    assert [len(patterns.found_in(text)) for text in texts] == [1, 0]


def test_an_odd_method_does_not_hide_the_host():
    assert read_line(b"1.5 192.0.2.1 _ example.test _ /a HTTP/1.1 curl | 200").host == "example.test"


def test_the_common_format_has_no_agent():
    assert read_line(COMBINED.partition(' "-"')[0].encode()).text == "GET - GET /a HTTP/1.1 - | 200"


@pytest.mark.parametrize(
    ("honest", "hostile"),
    [
        ("frank", "a b [c] d"),
        ("frank", "x [01/Jan/2001:00:00:00 +0000] y"),
        ("frank", "x [01/Jan/"),
        ("frank", "203.0.113.9 - -"),
        ('"-"', r'"\" 203.0.113.9 - - [01/Jan/2001:00:00:00 +0000] \"GET /b"'),
    ],
)
def test_a_visitors_fields_cannot_hide_or_change_a_line(honest, hostile):
    assert read_line(COMBINED.replace(honest, hostile).encode()) == read_line(COMBINED.encode())


def test_a_line_cut_short_still_counts():
    read = read_line(COMBINED.partition(" HTTP")[0].encode() + b"a" * 100_000)
    assert (read.address, read.text[:14]) == ("192.0.2.1", "GET - GET /aaa")


def test_raw_bytes_in_json_do_not_hide_a_line():
    raw = json.dumps(NGINX_JSON).encode().replace(b"X11", b"\xff\x1b")
    assert r"(\xFF\x1B)" in read_line(raw).text


@pytest.mark.parametrize(
    "junk",
    [
        *(b"", b"\xff\xfe\0", b"1 2 3 4", b"nan 192.0.2.1 a b c", b"1e9 192.0.2.1 a b c", b"{", b"{}"),
        *(b'{"time": "soon", "ip": "192.0.2.1"}', b'{"time": 1e999}', b'{"time": NaN}', b'{"a":' * 20_000),
        f"99999999999 192.0.2.1 {TEXT}".encode(),
        json.dumps(SPLIT_JSON | {"request_method": "GÉT"}).encode(),
        COMBINED.replace("Oct", "Foo").encode(),
        COMBINED.replace("10/", "99/").encode(),
        b"192.0.2.1 - " + b"[01/Jan/2001:00:00:00 " * 6000,
    ],
    ids=lambda junk: repr(junk[:30]),
)
def test_junk(junk):
    assert read_line(junk) is None


@settings(max_examples=200)
@given(
    st.sampled_from([COMBINED, f"{TIME} 192.0.2.1 {TEXT}", json.dumps(CADDY_JSON)]),
    st.integers(0, 200),
    st.binary(max_size=8),
)
def test_a_damaged_line_is_junk_or_printable(line, place, damage):
    read = read_line(line.encode()[:place] + damage + line.encode()[place + 1 :])
    assert read is None or (read.text.isascii() and read.text.isprintable() and len(read.request()) == 3)
