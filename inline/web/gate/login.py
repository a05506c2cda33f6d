"""Password-protected paths."""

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
from inline.web.outbox import FAILED_PASSWORD, PASSED
from inline.web.settings import Setup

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

    def facts(self, visit: GateRequest) -> str:
        """The hash is among them, so a new password ends every login."""
        return f"{self.password_hash}\n{visit.client.name}\n{self.host}"


class Logins:
    def __init__(self, setup: Setup, state: GateState, sites: Sites) -> None:
        self._http, self._rules = setup.http, setup.http.login
        self._state = state
        self._sites = sites
        self._parents = {site.password_from for site in setup.http.site}
        self._signer = Signer(setup.secret, "login")
        self._page = Page("Password required", "login.html", ["login.js"], setup.login_page)

    def answer(self, visit: GateRequest) -> Reply | None:
        """None if passwords have no bearing on the request."""
        site = visit.site
        # First, so that a password is never granted onwards to the origin.
        if PASSWORD_HEADER in visit.headers:
            return self._guess(visit)
        for token in visit.tokens(LOGIN_COOKIE):
            for realm in self._realms(visit):
                if self._signer.is_valid(token, realm.facts(visit), visit.now, self._lifetime(visit)):
                    return grant(realm.reason)
        if site.rules.protected_paths and site.is_password_exception(visit.target):
            return grant(Reason.PASSWORD_EXCEPTION)
        if not site.protects(visit.target):
            return None
        if self._state.fail(visit, self._http, FAILED_PASSWORD, counts=not visit.is_sub_request()):
            return deny(Reason.TOO_MANY_FAILED_PASSWORDS)
        return self._page.answer(401, Reason.PASSWORD_PAGE, host=visit.host)

    def _realms(self, visit: GateRequest) -> list[Realm]:
        own, parent = visit.site.rules.password_hash, visit.site.rules.password_from
        realms = [Realm(visit.host, own, Reason.LOGGED_IN)] if own else []
        if parent and (inherited := self._sites.get(parent).rules.password_hash):
            realms.append(Realm(parent, inherited, Reason.LOGGED_IN_AT_PARENT if own else Reason.LOGGED_IN))
        return realms

    def _lifetime(self, visit: GateRequest) -> int:
        return visit.site.rules.login_lifetime or self._rules.lifetime

    def _guess(self, visit: GateRequest) -> Reply:
        state, rules = self._state, self._rules
        if state.passwords_waiting >= MAX_PASSWORDS_WAITING:
            return text(429, "too many passwords are being checked", Reason.TOO_MANY_GUESSES)
        if state.guesses.hit(self._guesser(visit), visit.now, rules.guess_interval) > rules.max_guesses:
            return self._refused(visit, text(429, "too many guesses", Reason.TOO_MANY_GUESSES))
        state.passwords_waiting += 1
        return self._check(visit)

    def _guesser(self, visit: GateRequest) -> tuple[str, str]:
        """By site and not by host, or each name under a wildcard would bring new guesses."""
        return visit.client.name, visit.site.rules.password_from or visit.site.rules.names[0]

    async def _check(self, visit: GateRequest) -> Answer:
        sent = unquote_to_bytes(visit.headers[PASSWORD_HEADER].encode("latin-1"))
        password = sent[: MAX_PASSWORD_BYTES + 1].decode(errors="replace")
        loop = asyncio.get_running_loop()
        try:
            for realm in self._realms(visit):
                if await loop.run_in_executor(HASHING, password_matches, password, realm.password_hash):
                    return self._logged_in(visit, realm)
        finally:
            self._state.passwords_waiting -= 1
        return self._refused(visit, text(401, "wrong password", Reason.WRONG_PASSWORD))

    def _refused(self, visit: GateRequest, answer: Answer) -> Answer:
        is_too_many = self._state.fail(visit, self._http, FAILED_PASSWORD)
        return deny(Reason.TOO_MANY_FAILED_PASSWORDS) if is_too_many else answer

    def _logged_in(self, visit: GateRequest, realm: Realm) -> Answer:
        self._state.guesses.refund(self._guesser(visit))
        self._state.failures.forget(visit.client.name)
        self._state.outbox.report(PASSED, visit.client, visit.host)
        earlier = [each for each in visit.tokens(LOGIN_COOKIE) if _looks_like_token(each)]
        value = ".".join([self._signer.issue(realm.facts(visit), visit.now), *earlier[:1]])
        domain = visit.host if visit.host in self._parents else ""
        cookie = visit.set_cookie(LOGIN_COOKIE, value, self._lifetime(visit), domain)
        return Answer(204, NO_CACHE + cookie, b"", Reason.RIGHT_PASSWORD)


def _looks_like_token(text: str) -> bool:
    return len(text) == TOKEN_LENGTH and text.isascii() and text.isalnum()
