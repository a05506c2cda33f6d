"""Feeds, from real servers on loopback and from files."""

import asyncio
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from inline.decisions.feeds import download, sync
from inline.decisions.feeds.cache import Cache
from inline.decisions.feeds.changes import template_of, update_of
from inline.decisions.index import DecisionIndex
from inline.decisions.model import DecisionType
from inline.decisions.prefix import Prefix
from inline.decisions.record import Record
from inline.decisions.safeguards import Safeguards
from inline.errors import BadInputError, InlineError
from inline.rules.load import parse_rules
from tests.decisions.builders import NOW, manual, metric_value, rules_in, serving, step_clock, summary, until

ME, OTHER = "203.0.113.7", "203.0.113.8"
KEY = "not-a-real-key"


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.headers)
        etag = f'"{hash(server.body)}"'
        is_known = server.status == 200 and self.headers["If-None-Match"] == etag
        server.may_answer.wait(60)
        with suppress(OSError):
            self.send_response(304 if is_known else server.status, f"for {self.path}")
            for name, value in ({"ETag": etag, "Content-Length": len(server.body)} | server.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if is_known else server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.status, server.headers, server.body, server.requests = 200, {}, ME.encode(), []
        server.may_answer = threading.Event()
        server.may_answer.set()
        server.url = f"http://reader:{KEY}@127.0.0.1:{server.server_port}/list?key={KEY}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


@pytest.fixture
def fetch(monkeypatch, tmp_path):
    """What the child process does, here, where no privilege must be given up."""
    monkeypatch.setattr(download.privileges, "keep_only", lambda: None)

    def fetch(url, keys=""):
        rules = feed(url, keys)
        return [
            str(Prefix(*row[:3]))
            for row in download.read(rules, download.fetch(rules, Cache(tmp_path, rules)))
        ]

    return fetch


def table(url, keys=""):
    return f"[[decisions.feed]]\nname = 'drop'\nurl = '{url}'\n{keys}\n"


def feed(url="/list", keys=""):
    return parse_rules(table(url, keys)).decisions.feed[0]


def test_a_feed_follows_its_list_and_keeps_it_through_a_failure_and_a_restart(server, tmp_path, caplog):
    rules = "gateway.servers = ['198.51.100.0/24']\n" + table(server.url, "every = '1s'")

    async def story():
        async with serving(tmp_path, rules) as service:
            await until(lambda: len(server.requests) > 1)
            assert summary(service.in_force()) == [f"block {ME}"]
            assert [bool(each["If-None-Match"]) for each in server.requests[:2]] == [False, True]
            assert server.requests[0]["Authorization"].startswith("Basic ")
            server.body = f"{OTHER} ; SBL1\n198.51.0.0/16".encode()
            await until(lambda: service.status()["feeds"][0]["skipped"])
            assert [(each.subject, each.origin, each.reason) for each in service.in_force()] == [
                (OTHER, "feed:drop", "SBL1")
            ]
        server.status = 503
        async with serving(tmp_path, rules) as service:
            await until(lambda: metric_value(service, "inline_feed_up", "drop") == 0)
            assert "keeps its old list: the server answered 503" in service.status()["feeds"][0]["fault"]
            assert summary(service.in_force()) == [f"block {OTHER}"]
            await service.apply(rules_in(tmp_path))
            assert (service.in_force(), service.status()["feeds"]) == ([], [])

    asyncio.run(story())
    assert "198.51.0.0/16, which covers a protected server" in caplog.text
    assert "503" in caplog.text and KEY not in caplog.text


def test_a_restart_does_not_fetch_an_unchanged_list_again(server, tmp_path):
    async def story():
        for _ in range(2):
            async with serving(tmp_path, table(server.url)) as service:
                await until(lambda: service.status()["feeds"][0]["refreshed"])
                assert summary(service.in_force()) == [f"block {ME}"]
        async with serving(tmp_path):
            assert list((tmp_path / "feeds").iterdir()) == []

    asyncio.run(story())
    assert [bool(each["If-None-Match"]) for each in server.requests] == [False, True]


@pytest.mark.parametrize("suffix", ["json", "list"])
def test_a_damaged_cache_costs_a_download(server, fetch, tmp_path, suffix):
    fetch(server.url)
    next(tmp_path.glob(f"feeds/*.{suffix}")).write_text(OTHER)
    assert fetch(server.url) == [ME]


@pytest.mark.parametrize("is_date", [False, True])
def test_the_server_is_left_alone_for_as_long_as_it_asks(server, fetch, monkeypatch, is_date):
    server.status = 429
    server.headers = {"Retry-After": formatdate(time.time() + 3600, usegmt=True) if is_date else 3600}
    with pytest.raises(InlineError, match="429"):
        fetch(server.url)
    server.status = 200
    step_clock(monkeypatch, 3500)
    with pytest.raises(InlineError, match="left alone for another 1m"):
        fetch(server.url)
    step_clock(monkeypatch, 101)
    assert (fetch(server.url), len(server.requests)) == ([ME], 2)


def test_a_server_that_never_answers_is_given_up(server, tmp_path, monkeypatch):
    async def story():
        async with serving(tmp_path, table(server.url)) as service:
            await until(lambda: "did not answer" in (service.status()["feeds"][0]["fault"] or ""))

    monkeypatch.setattr(sync, "DOWNLOAD_SECONDS", 0.3)
    server.may_answer.clear()
    asyncio.run(story())


BAD_ANSWERS = {
    "answered 403 Forbidden": {"status": 403},
    "answered 304": {"status": 304},
    "cut short": {"headers": {"Content-Length": 999}},
    "holds no address": {"body": b"# nothing today\n"},
    "larger than the limit of 1 MiB": {"body": b"#" * (2 << 20)},
    "1 bad line, first at line 1": {"body": f"<p>{KEY} has run out</p>".encode()},
    "first at line 2": {"body": f'{ME}\n{{"ip": "0.0.0.0/0", "type": "allow"}}'.encode()},
    "redirects to an address that is not https": {"status": 302, "headers": {"Location": "ftp://127.0.0.1/"}},
}


@pytest.mark.parametrize("cause", BAD_ANSWERS)
def test_a_bad_download_is_named_without_its_key(server, fetch, cause):
    vars(server).update(BAD_ANSWERS[cause])
    with pytest.raises(InlineError, match=cause) as raised:
        fetch(server.url, "max_mib = 1")
    assert KEY not in str(raised.value)


def test_tls_is_verified(server, fetch, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=feed"
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key],
        check=True,
        capture_output=True,
    )
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(cert, key)
    server.get_request = lambda: (tls.wrap_socket(server.socket.accept()[0], server_side=True), ("", 0))
    url, trust = server.url.replace("http", "https"), f"tls_ca = '{cert}'"
    assert fetch(url, trust) == [ME]
    for wrong in ((url, ""), (url.replace("127.0.0.1", "localhost"), trust)):
        with pytest.raises(InlineError, match="certificate is not trusted"):
            fetch(*wrong)
    server.status, server.headers = 302, {"Location": server.url}
    with pytest.raises(InlineError, match="not https"):
        fetch(url, trust)


def test_a_file_is_a_feed_too(fetch, tmp_path):
    (tmp_path / "a list").write_text(f"{ME}\nnonsense", "utf-16")
    for url in (tmp_path / "a list", (tmp_path / "a list").as_uri()):
        assert fetch(url, "skip_invalid = true") == [ME]


def hosts(count):
    return [Prefix(4, (198 << 24) + number, 32) for number in range(count)]


def update(old, new, keys="", age=0, room=10**6):
    before, template = (template_of(feed(keys=keys), at) for at in (NOW, NOW + age))
    records = [Record.after(None, before._replace(address=address), NOW) for address in old]
    safeguards = Safeguards(parse_rules(""), (), {Prefix.parse("192.0.2.53"): "a resolver"})
    return update_of(template, dict.fromkeys(new, ""), records, safeguards, room, expect_change=False)


def test_only_what_has_changed_or_is_half_spent_is_written():
    found = update(hosts(3), [*hosts(4)[1:], Prefix.parse("192.0.2.0/24")])
    assert (summary(found.new), [key[0] for key in found.gone]) == (["block 198.0.0.3"], hosts(1))
    assert found.skipped == ["192.0.2.0/24, which covers a resolver, 192.0.2.53"]
    assert len(update(hosts(3), hosts(3), age=46 * 86400).new) == 3


@pytest.mark.parametrize(
    ("old", "new", "options", "cause"),
    [
        (hosts(10), hosts(300), {}, "from 10 entries to 300"),
        (hosts(300), hosts(1), {}, "from 300 entries to 1"),
        (hosts(10), [Prefix.parse("0.0.0.0/2")], {}, "suddenly covers 25.00% of all IPv4"),
        ([], [Prefix.parse("2000::/3")], {"keys": "type = 'allow'"}, "would allow 12.50% of all IPv6"),
        ([], hosts(10), {"room": 9}, "no room"),
    ],
)
def test_a_list_that_cannot_be_believed_is_not_taken(old, new, options, cause):
    with pytest.raises(InlineError, match=cause):
        update(old, new, **options)


def test_an_allow_at_the_gate_only_lifts_a_challenge_and_no_block_in_the_kernel():
    (allow,) = update([], [Prefix.parse(ME)], "type = 'allow'\ngate_only = true").new
    index = DecisionIndex(parse_rules("decisions.challenge = ['0.0.0.0/0']"))
    for decision in (allow, manual("challenge", "0.0.0.0/0", site="example.org")):
        index.add(decision)
    assert index.ruling(allow.address, "example.org", "", NOW).type is DecisionType.ALLOW
    assert index.is_allowed(allow.address, "", NOW)
    assert not (allow.for_packets or index.is_allowed(allow.address, "", NOW, in_kernel=True))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table(f"ftp://example.org/{KEY}"), "must be an https, http or file URL"),
        (table(f"https://example.org:{KEY}/"), "must be an https, http or file URL"),
        (table(f"https://example.org/{KEY}'"), "not valid TOML"),
        (table("/list") * 2, "two feeds named drop"),
        (table("/list", "every = '1h'\nduration = '1h'"), "more than twice"),
    ],
)
def test_settings_that_cannot_work_are_refused(text, cause):
    with pytest.raises(BadInputError, match=cause) as raised:
        parse_rules(text)
    assert KEY not in str(raised.value)
