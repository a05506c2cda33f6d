"""The session cookie, by which a decision can name one visitor among many at an address."""

import re

from inline.decisions.model import session_id
from inline.web.gate.request import SESSION_COOKIE, GateRequest
from inline.web.gate.tokens import TICKS, Signer, issued_at
from inline.web.setup import Setup

SAFE_TO_ECHO = re.compile(r"[A-Za-z0-9+/=._-]{1,128}")


class Sessions:
    def __init__(self, setup: Setup) -> None:
        self._rules = setup.http.session
        self._signer = Signer(setup.secret, "session")

    def began_before(self, request: GateRequest, session: str, moment: float) -> bool:
        is_ours = self._signer.is_valid(session, _facts(request), request.now, self._rules.lifetime)
        return is_ours and issued_at(session) + 1 / TICKS <= moment

    def identify(self, request: GateRequest) -> tuple[str, str]:
        """The session that the visitor presented, and headers that name or start a valid one.

        One that does not verify is still looked up, so a denied session stays denied at another address.
        """
        rules = self._rules
        if not rules.enabled:
            return "", ""
        presented = session_id(request.cookies.get(SESSION_COOKIE, ""))
        facts = _facts(request)
        if (
            self._signer.is_valid(presented, facts, request.now, rules.lifetime)
            if rules.verify
            else SAFE_TO_ECHO.fullmatch(presented)
        ):
            return presented, f"X-Deflect-Session: {presented}\r\nX-Deflect-Session-New: false\r\n"
        new = self._signer.issue(facts, request.now)
        cookie = request.set_cookie(SESSION_COOKIE, new, rules.lifetime)
        return presented, f"X-Deflect-Session: {new}\r\nX-Deflect-Session-New: true\r\n{cookie}"


def _facts(request: GateRequest) -> str:
    return f"{request.client.name}\n{request.host}"
