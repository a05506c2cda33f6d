"""Real Chromium, through real nginx, under a name that is not localhost."""

import time

import pytest
from playwright.sync_api import expect

from inline.decisions.model import Decision
from inline.web.floods import EVERYONE, SITE_CHALLENGE
from tests.browser import DESKTOP, PHONE, chromium
from tests.web.offline import HASH, PASSWORD
from tests.web.stack import Stack

PATIENCE_MS = 60_000
SITES = f"""
    site = [
        {{ names = ["example.test"], protected_paths = ["wp-admin"], password_hash = "{HASH}" }},
        {{ names = ["*.example.test"], challenge = "block" }},
    ]
"""


@pytest.fixture(scope="module")
def running():
    expect.set_options(timeout=PATIENCE_MS)
    with Stack() as stack, chromium() as browser:
        yield stack.start(SITES).start_nginx(), browser


class Tab:
    def __init__(self, stack, browser):
        self.stack, self._browser, self.page = stack, browser, None

    def open(self, host, path="/", *, rules="", before=None, viewport=DESKTOP, **options):
        self.stack.reload(f"{rules}\n{SITES}")
        self.page = self._browser.new_page(viewport=viewport, **options)
        self.page.set_default_timeout(PATIENCE_MS)
        self.requests, self.errors = [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on(
            "console", lambda line: "Content Security" in line.text and self.errors.append(line.text)
        )
        if before:
            self.page.add_init_script(before)
        self.url = f"http://{host}:{self.stack.port}{path}"
        self.page.goto(self.url, wait_until="commit")
        return self.page

    def reaches_origin(self):
        expect(self.page.get_by_role("heading")).to_have_text("The origin")
        return self.page.url == self.url and not self.errors

    def cookies(self):
        return {cookie["name"]: cookie for cookie in self.page.context.cookies()}


@pytest.fixture
def tab(running):
    tab = Tab(*running)
    yield tab
    tab.page.close()


def test_a_browser_solves_the_challenge_on_plain_http_and_stays_where_it_was(tab):
    # 16 bits takes far more than the 10,000 tries at which Banjax's solver gives up.
    page = tab.open("www.example.test", "/a?next=//evil.test&b=javascript:alert(1)#c")
    assert tab.reaches_origin()
    assert page.evaluate("isSecureContext") is False
    assert tab.requests == [tab.url.partition("#")[0]] * 2


def test_late_and_cookie_less_sub_requests_neither_undo_a_solution_nor_earn_a_block(tab):
    page = tab.open("www.example.test", rules="challenge = { difficulty = 4, max_failures = 3 }")
    assert tab.reaches_origin()
    solved = tab.cookies()["deflect_challenge3"]
    page.context.clear_cookies()
    outcomes = page.evaluate("""() => {
        const load = (tag, more) => new Promise(done => document.head.append(Object.assign(
            document.createElement(tag), more, { onload: () => done("loaded"), onerror: () => done(429) })));
        return Promise.all([1, 2, 3, 4, 5].flatMap(n => [
            load("img", { src: `/photo${n}` }), load("script", { src: `/script${n}` }),
            load("link", { rel: "stylesheet", href: `/style${n}` }), fetch(`/api${n}`).then(r => r.status)]));
    }""")
    assert outcomes == [429] * 20
    # None of those answers wrote the cookie, so one that arrives late cannot overwrite it.
    assert "deflect_challenge3" not in tab.cookies()
    page.context.add_cookies([solved])
    assert page.reload().status == 200
    assert tab.stack.decisions.in_force() == []


def test_the_last_solution_is_kept_beside_a_new_one(tab):
    page = tab.open("www.example.test", rules="challenge.difficulty = 4")
    assert tab.reaches_origin()
    first = tab.cookies()["deflect_challenge3"]["value"]
    tab.stack.reload(f"challenge.difficulty = 5\n{SITES}")
    page.reload(wait_until="commit")
    assert tab.reaches_origin()
    assert tab.cookies()["deflect_challenge3"]["value"].split(".")[1:] == [first]


def test_a_long_challenge_shows_progress_and_fits_a_phone(tab):
    page = tab.open(f"{'a' * 60}.example.test", rules="challenge.difficulty = 28", viewport=PHONE)
    expect(page.get_by_role("progressbar", name="Progress of the check")).not_to_have_attribute("value", "0")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert not tab.errors


@pytest.mark.parametrize(("host", "path"), [("www.example.test", "/"), ("example.test", "/wp-admin/")])
def test_without_javascript_each_page_says_so(tab, host, path):
    page = tab.open(host, path, java_script_enabled=False)
    expect(page.locator("noscript p")).to_be_visible()
    assert "needs JavaScript" in page.locator("noscript p").inner_text()


def test_without_cookies_the_page_says_so_and_does_not_reload(tab):
    no_cookies = "Object.defineProperty(document, 'cookie', { get: () => '', set() {} })"
    page = tab.open("www.example.test", rules="challenge.difficulty = 4", before=no_cookies)
    expect(page.get_by_role("status")).to_contain_text("needs cookies")
    assert len(tab.requests) == 1


def test_a_cookie_that_never_arrives_stops_the_reloading(tab):
    lost = "let jar = ''; Object.defineProperty(document, 'cookie', { get: () => jar, set(v) { jar = v } })"
    page = tab.open("www.example.test", rules="challenge.difficulty = 4", before=lost)
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
    assert len(tab.requests) == 5


@pytest.mark.parametrize("framed", [False, True])
def test_a_login_whose_cookie_is_not_kept_says_what_to_do(tab, framed):
    no_cookies = "const send = fetch; fetch = (to, options) => send(to, { ...options, credentials: 'omit' })"
    page = tab.open(
        "other.test" if framed else "example.test", "/wp-admin/", before=not framed and no_cookies
    )
    if framed:
        page.set_content(f'<iframe src="{tab.url.replace("other", "example")}" height=600></iframe>')
        page = page.frame_locator("iframe")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Continue").click()
    expect(page.get_by_role("status")).to_contain_text("needs cookies")
    expect(page.get_by_role("link", name="Open it in a new tab")).to_have_count(int(framed))


def test_the_fingerprint_that_a_browser_writes_is_one_that_the_gate_reads(tab):
    tab.open("www.example.test", rules="challenge = { difficulty = 4, bot_score = true }")
    assert tab.reaches_origin()
    cookies = "; ".join(f"{name}={cookie['value']}" for name, cookie in tab.cookies().items())
    headers = tab.stack.ask("127.0.0.1", host="www.example.test", Cookie=cookies).headers
    assert headers["X-Banjax-Bot-Score-Top-Factor"] == "webdriver"


def test_a_browser_logs_in_by_keyboard_after_one_wrong_password(tab):
    page = tab.open("example.test", "/wp-admin/edit?id=1", viewport=PHONE)
    expect(page.get_by_label("Password")).to_be_focused()
    expect(page.get_by_text("not encrypted")).to_be_visible()
    page.keyboard.type("<b>wrong</b>\n")
    expect(page.get_by_role("alert")).to_have_text("That password is not right.")
    page.keyboard.type(f"{PASSWORD}\n")
    assert tab.reaches_origin()
    assert tab.cookies()["deflect_password3"]["httpOnly"]
    assert "horse" not in tab.stack.log.read_text() + str(tab.requests) + str(tab.stack.seen[-1][2])


def test_a_right_password_from_a_visitor_who_was_denied_meanwhile_is_answered_with_the_denial(tab):
    page = tab.open("example.test", "/wp-admin/")
    page.get_by_label("Password").fill(PASSWORD)
    tab.stack.reload(f'{SITES}\n[decisions]\ndeny = ["127.0.0.1"]')
    page.get_by_role("button", name="Continue").click()
    expect(page.get_by_role("alert")).to_contain_text("This site is refusing your requests")
    reference = page.get_by_role("alert").inner_text().split()[-1].removesuffix(".")
    assert tab.stack.run(tab.stack.web.explain(reference))["decision"] == "GlobalBlock"


@pytest.mark.long
def test_a_page_that_polls_outlasts_its_session_in_a_challenge(tab):
    page = tab.open("example.test", rules="session.lifetime = 4")
    assert tab.reaches_origin()
    everyone = Decision.make(
        EVERYONE[4], "challenge", now=time.time(), seconds=60, origin=SITE_CHALLENGE, site="example.test"
    )
    tab.stack.run(tab.stack.decisions.add([everyone]))
    tab.stack.wait_for_status(429)
    statuses = page.evaluate("""async () => {
        const statuses = [];
        const pause = () => new Promise(done => setTimeout(done, 100));
        for (const until = Date.now() + 5000; Date.now() < until; await pause())
            statuses.push((await fetch("/poll", { cache: "no-store" })).status);
        return statuses;
    }""")
    tab.stack.run(tab.stack.decisions.remove([everyone]))
    assert set(statuses) == {200}
