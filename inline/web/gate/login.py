"""Password-protected paths.

The password page sends the password in a header, because nginx gives the gate no request bodies. The right
one is answered with a signed cookie, bound to the client, the host and the stored hash. Checking a password
is slow on purpose, so it is done in a thread, and each client has only so many guesses.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from inline.web.gate.answers import NO_CACHE, Answer, Reason, deny, grant, text
from inline.web.gate.http_server import Reply
from inline.web.gate.pages import Page
from inline.web.gate.passwords import MAX_PASSWORD_BYTES, password_matches
from inline.web.gate.request import GateRequest
from inline.web.gate.sites import Sites
from inline.web.gate.state import GateState
from inline.web.gate.tokens import TOKEN_LENGTH, Signer
from inline.web.messages import FAILED_PASSWORD, PASSED
from inline.web.setup import Setup

LOGIN_COOKIE = "deflect_password3"
PASSWORD_HEADER = "x-inline-password"
MAX_PASSWORDS_WAITING = 4
# One thread, so that guessing can take neither the event loop nor more than one hash's memory.
HASHING = ThreadPoolExecutor(1, "password")


class Realm(NamedTuple):
    """Whose password a login proves."""

    host: str
    password_hash: str
    reason: Reason

    def facts(self, request: GateRequest) -> str:
        """The hash is among them, so a new password ends every login."""
        return f"{self.password_hash}\n{request.client.name}\n{self.host}"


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
        site = request.site
        # First, so that a password is never granted onwards to the origin.
        if PASSWORD_HEADER in request.headers:
            return self._guess(request)
        for token in request.tokens(LOGIN_COOKIE):
            for realm in self._realms(request):
                if self._signer.is_valid(token, realm.facts(request), request.now, self._lifetime(request)):
                    return grant(realm.reason)
        if site.rules.protected_paths and site.is_password_exception(request.target):
            return grant(Reason.PASSWORD_EXCEPTION)
        if not site.protects(request.target):
            return None
        if self._state.count_failure(
            request, self._http, FAILED_PASSWORD, counts=not request.is_sub_request()
        ):
            return deny(Reason.TOO_MANY_FAILED_PASSWORDS)
        return self._page.answer(401, Reason.PASSWORD_PAGE, host=request.host)

    def _realms(self, request: GateRequest) -> list[Realm]:
        own, parent = request.site.rules.password_hash, request.site.rules.password_from
        realms = [Realm(request.host, own, Reason.LOGGED_IN)] if own else []
        if parent and (inherited := self._sites.get(parent).rules.password_hash):
            realms.append(Realm(parent, inherited, Reason.LOGGED_IN_AT_PARENT if own else Reason.LOGGED_IN))
        return realms

    def _lifetime(self, request: GateRequest) -> int:
        return request.site.rules.login_lifetime or self._rules.lifetime

    def _guess(self, request: GateRequest) -> Reply:
        state, rules = self._state, self._rules
        if state.passwords_waiting >= MAX_PASSWORDS_WAITING:
            return text(429, "too many passwords are being checked", Reason.TOO_MANY_GUESSES)
        if state.guesses.hit(self._guesser(request), request.now, rules.guess_interval) > rules.max_guesses:
            return self._refused(request, text(429, "too many guesses", Reason.TOO_MANY_GUESSES))
        state.passwords_waiting += 1
        return self._check(request)

    def _guesser(self, request: GateRequest) -> tuple[str, str]:
        """By site and not by host, or each name under a wildcard would bring new guesses."""
        return request.client.name, request.site.rules.password_from or request.site.rules.names[0]

    async def _check(self, request: GateRequest) -> Answer:
        sent = unquote_to_bytes(request.headers[PASSWORD_HEADER].encode("latin-1"))
        password = sent[: MAX_PASSWORD_BYTES + 1].decode(errors="replace")
        loop = asyncio.get_running_loop()
        try:
            for realm in self._realms(request):
                if await loop.run_in_executor(HASHING, password_matches, password, realm.password_hash):
                    return self._logged_in(request, realm)
        finally:
            self._state.passwords_waiting -= 1
        return self._refused(request, text(401, "wrong password", Reason.WRONG_PASSWORD))

    def _refused(self, request: GateRequest, answer: Answer) -> Answer:
        is_too_many = self._state.count_failure(request, self._http, FAILED_PASSWORD)
        return deny(Reason.TOO_MANY_FAILED_PASSWORDS) if is_too_many else answer

    def _logged_in(self, request: GateRequest, realm: Realm) -> Answer:
        self._state.guesses.refund(self._guesser(request))
        self._state.failures.forget(request.client.name)
        self._state.pending.report(PASSED, request.client, request.host)
        earlier = [each for each in request.tokens(LOGIN_COOKIE) if _looks_like_token(each)]
        value = ".".join([self._signer.issue(realm.facts(request), request.now), *earlier[:1]])
        domain = request.host if request.host in self._parents else ""
        cookie = request.set_cookie(LOGIN_COOKIE, value, self._lifetime(request), domain)
        return Answer(204, NO_CACHE + cookie, b"", Reason.RIGHT_PASSWORD)


def _looks_like_token(text: str) -> bool:
    return len(text) == TOKEN_LENGTH and text.isascii() and text.isalnum()
