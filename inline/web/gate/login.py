"""Password-protected paths.

The password page sends the password in a header, because nginx gives the gate no request bodies. The right
one is answered with a signed cookie, bound to the client, the host and the stored hash. Each client has only
so many guesses. Whatever a login grants is marked private, so that no cache gives it to anyone else.
"""

import asyncio
from collections.abc import Hashable
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from inline.web.denial_references import denial
from inline.web.gate.answers import NO_CACHE, GateAnswer, GateReason, grant, text
from inline.web.gate.http_server import Reply
from inline.web.gate.pages import Page
from inline.web.gate.passwords import MAX_PASSWORD_BYTES, Check
from inline.web.gate.request import PLAIN_HTTP, GateRequest, tokens_in
from inline.web.gate.sites import Sites
from inline.web.gate.state import GateState
from inline.web.gate.tokens import TOKEN_LENGTH, Signer
from inline.web.messages import FAILED, FAILED_PASSWORD, PASSED
from inline.web.setup import Setup

LOGIN_COOKIE = "deflect_password3"
PASSWORD_HEADER = "x-inline-password"
IS_LOGGED_IN = "%?"  # in that header; no escaped password looks like it
WAIT_SECONDS = 1.5  # the shipped config waits for 2
WAITING = text(
    202, "the password is waiting to be checked; send it again", GateReason.PASSWORD_WAITING
).with_headers("Retry-After: 1\r\n")
NO_PRIVATE_LOCATION = text(
    403,
    "This site cannot show protected pages yet. Its nginx needs Inline's @access_private, and private=yes.",
    GateReason.FAILED_CLOSED,
)


class Realm(NamedTuple):
    """Whose password a login proves."""

    host: str
    password_hash: str
    reason: GateReason

    def facts(self, request: GateRequest) -> str:
        """The hash is among them, so a new password ends every login."""
        return f"{self.password_hash}\n{request.visitor.client.name}\n{self.host}"


class Logins:
    def __init__(self, setup: Setup, state: GateState, sites: Sites) -> None:
        self._http, self._rules = setup.http, setup.http.login
        self._state = state
        self._sites = sites
        self._parents = {site.password_from for site in setup.http.site}
        self._signer = Signer(setup.secret, "login")
        self._page = Page("Password required", "login.html", ["login.js"], setup.login_page)

    def answer(self, request: GateRequest) -> Reply | None:
        """None if passwords have no bearing on the request."""
        site, realm = request.visitor.site, self.login_of(request)
        # First, so that a password is never granted onwards to the origin.
        if request.headers.get(PASSWORD_HEADER) == IS_LOGGED_IN:
            return GateAnswer(204 if realm else 412, NO_CACHE, b"", GateReason.LOGIN_CHECK)
        if PASSWORD_HEADER in request.headers:
            return self._guess(request)
        if realm:
            self._state.note_pass(request)
            return _private_grant(request, realm.reason)
        if site.rules.protected_paths and site.is_password_exception(request.target):
            return grant(GateReason.PASSWORD_EXCEPTION)
        if not site.protects(request.target):
            return None
        return self._refused(
            request, self._page.answer(request, 401, GateReason.PASSWORD_PAGE), is_guess=False
        )

    def login_of(self, request: GateRequest) -> Realm | None:
        for token in tokens_in(request.visitor.cookies, LOGIN_COOKIE):
            for realm in self._realms(request):
                issued = self._signer.issued_at(token, realm.facts(request))
                if issued is not None and request.now < issued + self._lifetime(request):
                    return realm
        return None

    def _realms(self, request: GateRequest) -> list[Realm]:
        own, parent = request.visitor.site.rules.password_hash, request.visitor.site.rules.password_from
        realms = [Realm(request.visitor.host, own, GateReason.LOGGED_IN)] if own else []
        if parent and (inherited := self._sites.get(parent).rules.password_hash):
            realms.append(
                Realm(parent, inherited, GateReason.LOGGED_IN_AT_PARENT if own else GateReason.LOGGED_IN)
            )
        return realms

    def _lifetime(self, request: GateRequest) -> int:
        return request.visitor.site.rules.login_lifetime or self._rules.lifetime

    def _guess(self, request: GateRequest) -> Reply:
        checks, rules = self._state.password_checks, self._rules
        sent = unquote_to_bytes(request.headers[PASSWORD_HEADER].encode("latin-1"))
        password = sent[: MAX_PASSWORD_BYTES + 1].decode(errors="replace")
        hashes = tuple(realm.password_hash for realm in self._realms(request))
        key = self._guesser(request), password, hashes
        if check := checks.find(key):
            return self._verdict_on(request, key, check)
        guesses = self._state.guesses.hit(self._guesser(request), request.now, rules.guess_interval)
        if guesses > rules.max_guesses:
            return self._refused(request, text(429, "too many guesses", GateReason.TOO_MANY_GUESSES))
        if not checks.has_room():
            self._state.guesses.refund(self._guesser(request))
            return WAITING
        return self._verdict_on(request, key, checks.start(key, Check(password, hashes), guesses))

    def _guesser(self, request: GateRequest) -> tuple[str, str]:
        """By password and not by host, or each name that it opens would bring new guesses."""
        realms = self._realms(request)
        return request.visitor.client.name, realms[-1].password_hash if realms else ""

    async def _verdict_on(self, request: GateRequest, key: Hashable, check: Check) -> GateAnswer:
        await asyncio.wait([asyncio.wrap_future(check.matched)], timeout=WAIT_SECONDS)
        if not check.matched.done() or check.matched.cancelled():
            return WAITING
        is_first = self._state.password_checks.finish(key)
        for realm in self._realms(request):
            if realm.password_hash == check.matched.result():
                if is_first:
                    self._state.guesses.refund(self._guesser(request))
                return self._logged_in(request, realm)
        return self._refused(request, text(401, "wrong password", GateReason.WRONG_PASSWORD))

    def _refused(self, request: GateRequest, answer: GateAnswer, *, is_guess: bool = True) -> GateAnswer:
        self._state.pending.report(FAILED, request.visitor.client, request.visitor.host)
        if self._state.count_refusal(request, self._http, FAILED_PASSWORD, is_guess=is_guess):
            return denial(GateReason.TOO_MANY_FAILED_PASSWORDS, request.visitor.client.address, request.now)
        return answer

    def _logged_in(self, request: GateRequest, realm: Realm) -> GateAnswer:
        self._state.failures.forget(request.visitor.client.name)
        self._state.pending.report(PASSED, request.visitor.client, request.visitor.host)
        earlier = [
            each for each in tokens_in(request.visitor.cookies, LOGIN_COOKIE) if _looks_like_token(each)
        ]
        value = ".".join([self._signer.issue(realm.facts(request), request.now), *earlier[:1]])
        domain = request.visitor.host if request.visitor.host in self._parents else ""
        is_plain = request.headers.get("x-forwarded-proto") == "http"
        names = (LOGIN_COOKIE, LOGIN_COOKIE + PLAIN_HTTP) if is_plain else (LOGIN_COOKIE,)
        cookies = "".join(request.set_cookie(name, value, self._lifetime(request), domain) for name in names)
        return GateAnswer(204, NO_CACHE + cookies, b"", GateReason.RIGHT_PASSWORD)


def _private_grant(request: GateRequest, reason: GateReason) -> GateAnswer:
    """nginx copies the gate's Cache-Control into the origin's answer."""
    if not request.visitor.site.protects(request.target):
        return grant(reason).with_headers("Cache-Control: private\r\n")
    # A config without the location could cache the page. Sent there, nginx would fail, and then fail open.
    if not request.asked.endswith("private=yes"):
        return NO_PRIVATE_LOCATION
    return grant(reason, "@access_private").with_headers("Cache-Control: private, no-store\r\n")


def _looks_like_token(text: str) -> bool:
    return len(text) == TOKEN_LENGTH and text.isascii() and text.isalnum()
