"""A site's whole life behind the gate, in real browsers, through nginx with the shipped config.

Each test is run in two browsers, over both schemes, with Inline's pages and with an operator's own. One of
those eight is quick, and the others are long.
"""

import itertools
import json
from contextlib import ExitStack

import pytest

from inline.lab.host import wait_for
from tests.browser import chromium
from tests.web.offline import HASH, PASSWORD
from tests.web.stack import Stack
from tests.web.tabs import ChromiumTab, firefox_tab

CHALLENGED, PROTECTED = "/news", "/wp-admin/news"
BOTH_PAGES = pytest.mark.parametrize("path", [CHALLENGED, PROTECTED])
RULES = f"""
    challenge.difficulty = 8
    challenge.max_failures = 3
    [[http.site]]
    names = ["*.example.test"]
    challenge = "block"
    challenge_exceptions = ["/open"]
    protected_paths = ["/wp-admin"]
    password_hash = "{HASH}"
"""
NUMBERS = itertools.count()


def ways(scheme="http", pages="built-in"):
    every = itertools.product(("chromium", "firefox"), ("http", "https"), ("built-in", "custom"))
    marks = {("chromium", scheme, pages): ()}
    cases = [pytest.param(each, id="-".join(each), marks=marks.get(each, pytest.mark.long)) for each in every]
    return pytest.mark.parametrize("visitor", cases, indirect=True)


class Site(Stack):
    """other.test is served as well, with no gate."""

    def config(self, port, gate, origin, log):
        self.ports = {"http": port, "https": self.https}
        return f"""
            {self.shipped_config(port, gate, origin, log)}
            server {{
                listen 127.0.0.1:{port}; listen 127.0.0.1:{self.https} ssl; server_name other.test;
                ssl_certificate fullchain.pem; ssl_certificate_key privkey.pem;
                location / {{ proxy_pass http://inline_origin; }}
            }}
        """

    def use_pages(self, pages):
        page = self.folder / "own.html"
        page.write_text("<!DOCTYPE html><link rel=icon href=data:,><h2>Our own page</h2><!-- inline -->")
        own = f'challenge.page = "{page}"\nlogin.page = "{page}"\n' if pages == "custom" else ""
        self.reload(own + RULES)


class Visitor:
    """Comes to a host of its own, so it has no cookies there."""

    def __init__(self, site, tab, scheme):
        self.site, self.tab, self.scheme = site, tab, scheme
        self.host = f"site{next(NUMBERS)}.example.test"

    def url(self, path, host=None, scheme=None):
        scheme = scheme or self.scheme
        return f"{scheme}://{host or self.host}:{self.site.ports[scheme]}{path}"

    def open(self, path, **where):
        self.tab.go(self.url(path, **where))
        self.passes(path)
        self.tab.shows("The origin")

    def passes(self, path):
        if path.startswith(PROTECTED):
            self.tab.wait_until("document.getElementById('inline-form')?.hidden === false")
            self.tab.type("#inline-password", f"{PASSWORD}\n")

    def finds(self, markup):
        self.tab.run(f"document.body.innerHTML = {json.dumps(markup)}")

    def submits(self, path, file=None):
        encoding = 'enctype="multipart/form-data"' if file else ""
        fields = "<input name=order value=tea><input type=file name=file><button>Send</button>"
        self.finds(f'<form method=post action="{self.url(path)}" {encoding}>{fields}</form>')
        if file:
            self.tab.choose_file("[type=file]", file)
        self.tab.click("button")

    def arrived(self, path):
        """The method, headers and body of each request for the path that the origin has seen."""
        seen = list(self.site.seen)
        return [
            (verb, head, body) for verb, to, head, body in seen if (head["Host"], to) == (self.host, path)
        ]

    def has_strict_cookie(self):
        self.open("/open")
        self.tab.run("document.cookie = 'mine=1; Path=/; SameSite=Strict'")


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        yield site.start(RULES).start_nginx(site.config)


@pytest.fixture(scope="module")
def tabs():
    """Each browser starts when it is first wanted."""
    started = {}

    def tab_in(browser):
        if browser == "chromium" and browser not in started:
            page = stack.enter_context(chromium()).new_page(ignore_https_errors=True)
            started[browser] = ChromiumTab(page)
        elif browser not in started:
            started[browser] = stack.enter_context(firefox_tab())
        return started[browser]

    with ExitStack() as stack:
        yield tab_in


@pytest.fixture
def visitor(request, site, tabs):
    browser, scheme, pages = request.param
    site.use_pages(pages)
    yield Visitor(site, tabs(browser), scheme)
    assert site.decisions.in_force() == []


@ways()
@BOTH_PAGES
def test_the_sites_own_upload_arrives_whole_and_once(visitor, path, tmp_path):
    photo = tmp_path / "photo.bin"
    photo.write_bytes(bytes(range(256)) * 2000)
    visitor.open("/open")
    visitor.submits(path, photo)
    visitor.passes(path)
    visitor.tab.shows("The origin")
    ((method, headers, body),) = visitor.arrived(path)
    assert (method, headers["Origin"]) == ("POST", visitor.url(""))
    assert photo.read_bytes() in body


@ways()
@pytest.mark.parametrize("path", [f"{CHALLENGED}/download", f"{CHALLENGED}/slow", f"{PROTECTED}/download"])
def test_a_form_whose_answer_brings_no_page_is_not_sent_twice(visitor, path):
    visitor.open("/open")
    visitor.submits(path)
    visitor.passes(path)
    wait_for(lambda: visitor.arrived(path) or visitor.tab.answer_prompts(), "the form", 30)
    visitor.tab.stop()
    visitor.tab.shows("Your form is on its way")
    visitor.tab.run("new Promise(done => setTimeout(done, 50))")
    visitor.tab.reload()
    visitor.tab.shows("The origin")
    assert [method for method, _, _ in visitor.arrived(path)] == ["POST", "GET"]


@ways("http", "custom")
def test_a_form_from_a_page_that_hides_its_address_arrives_too(visitor):
    visitor.open("/open")
    visitor.tab.run("document.head.innerHTML = '<meta name=referrer content=no-referrer>'")
    visitor.submits(CHALLENGED)
    visitor.tab.shows("The origin")
    ((method, headers, body),) = visitor.arrived(CHALLENGED)
    assert (method, body) == ("POST", b"order=tea&file=")
    assert visitor.scheme == "https" or headers["Origin"] == "null"


@ways("http", "custom")
@BOTH_PAGES
@pytest.mark.parametrize(
    ("sender", "policy"),
    [
        ("other.test", "origin"),
        pytest.param("other.test", "no-referrer", marks=pytest.mark.long),
        pytest.param("sibling.example.test", "origin", marks=pytest.mark.long),
    ],
)
def test_another_sites_form_is_never_sent_as_the_sites_own(visitor, path, sender, policy):
    visitor.has_strict_cookie()
    visitor.open("/open", host=sender)
    visitor.tab.run(f"document.head.innerHTML = '<meta name=referrer content={policy}>'")
    visitor.submits(path)
    visitor.passes(path)
    visitor.tab.shows("Your form was not sent")
    assert visitor.tab.run("document.getElementById('inline-link').href") == visitor.url("/")
    visitor.tab.run("location.reload()")
    visitor.tab.shows("The origin")
    assert [(method, body) for method, _, body in visitor.arrived(path)] == [("GET", b"")]


@ways("https")
def test_another_sites_form_gets_through_as_what_it_is_when_sent_again(visitor):
    visitor.has_strict_cookie()
    visitor.open("/open", host="other.test")
    visitor.submits(CHALLENGED)
    visitor.tab.shows("go back and send it again")
    visitor.tab.click("#inline-button")
    visitor.tab.wait_until("location.hostname == 'other.test' && document.readyState == 'complete'")
    visitor.submits(CHALLENGED)
    visitor.tab.shows("The origin")
    ((method, headers, _),) = visitor.arrived(CHALLENGED)
    assert (method, headers["Origin"]) == ("POST", visitor.url("", "other.test"))
    assert "mine" not in headers["Cookie"]


@ways("https")
@BOTH_PAGES
@pytest.mark.parametrize("is_own", [True, False], ids=["own", "foreign"])
def test_a_link_opens_at_its_fragment_and_stays_whose_it_was(visitor, path, is_own):
    visitor.has_strict_cookie()
    if not is_own:
        visitor.open("/open", host="other.test")
    visitor.finds(f'<a href="{visitor.url(path)}?a=1#end">Read</a>')
    visitor.tab.click("a")
    visitor.passes(path)
    visitor.tab.shows("The origin")
    visitor.tab.wait_until("scrollY > innerHeight")
    assert visitor.tab.run("location.href") == visitor.url(f"{path}?a=1#end")
    ((_, headers, _),) = visitor.arrived(f"{path}?a=1")
    assert ("mine" in headers["Cookie"]) == is_own
    assert headers["Referer"] == (visitor.url("/open") if is_own else None)
    relation = "same-origin" if is_own else "cross-site"
    assert headers["Sec-Fetch-Site"] == (relation if visitor.scheme == "https" else None)


@ways()
@pytest.mark.parametrize("count", [4, pytest.param(30, marks=pytest.mark.long)])
def test_many_tabs_at_once_all_open(visitor, count):
    visitor.open("/open")
    visitor.tab.run(f"window.tabs = Array.from({{ length: {count} }}, () => open('/news')), 0")
    try:
        wait_for(lambda: len(visitor.arrived(CHALLENGED)) == count, "every tab", 100)
    finally:
        visitor.tab.run("tabs.forEach(tab => tab.close())")


@ways()
def test_fetches_and_websockets_are_refused_without_penalty_and_work_once_passed(visitor):
    fetches = """Promise.all(Array.from({ length: 24 }, (_, n) => fetch(`/api${n}`,
        n % 2 ? { referrerPolicy: 'no-referrer' } : { headers: { Accept: 'text/html' } })
        .then(answer => answer.status)))"""
    greeting = """new Promise(done => Object.assign(new WebSocket(origin.replace('http', 'ws') + '/live'),
        { onmessage: message => done(message.data), onclose: () => done('closed') }))"""
    visitor.open("/open")
    assert (set(visitor.tab.run(fetches)), visitor.tab.run(greeting)) == ({429}, "closed")
    visitor.open(CHALLENGED)
    assert visitor.tab.run("fetch('/api').then(r => r.status)") == 200
    assert visitor.tab.run(greeting) == "hello"


@ways("https")
@BOTH_PAGES
def test_the_other_scheme_works_next(visitor, path):
    other = {"http": "https", "https": "http"}[visitor.scheme]
    visitor.open(path)
    if other == "https":  # what plain HTTP has earned is sent over both
        visitor.tab.go(visitor.url(path, scheme=other))
        visitor.tab.shows("The origin")
    else:
        visitor.open(path, scheme=other)
    assert [headers["X-Forwarded-Proto"] for _, headers, _ in visitor.arrived(path)] == [
        visitor.scheme,
        other,
    ]


@ways("https")
@pytest.mark.parametrize("parent", [None, "other.test"])
def test_a_frame_opens_or_offers_a_tab_of_its_own(visitor, parent):
    visitor.open("/open", host=parent)
    visitor.finds(f'<iframe src="{visitor.url(CHALLENGED)}" width=600 height=600></iframe>')
    link = "document.querySelector('#inline-link[target=_blank]')?.href"
    wait_for(lambda: visitor.arrived(CHALLENGED) or visitor.tab.in_frame(link), "the frame", 60)
    # Only over plain HTTP can another site's frame have no cookie.
    if not visitor.arrived(CHALLENGED):
        assert (visitor.scheme, parent, visitor.tab.in_frame(link)) == (
            "http",
            "other.test",
            visitor.url(CHALLENGED),
        )
